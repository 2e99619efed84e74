// Runs on the audio thread, and passes the microphone on as 16-bit PCM. Any message asks for the rest, then null.

class Capture extends AudioWorkletProcessor {
  samples = new Int16Array(Math.round(sampleRate / 10));
  count = 0;

  constructor() {
    super();
    this.port.onmessage = () => {
      this.flush();
      this.port.postMessage(null);
    };
  }

  flush() {
    if (this.count) this.port.postMessage(this.samples.slice(0, this.count));
    this.count = 0;
  }

  process([[channel = []]]) {
    for (const sample of channel) {
      this.samples[this.count++] = Math.max(-1, Math.min(1, sample)) * 0x7fff;
      if (this.count === this.samples.length) this.flush();
    }
    return true;
  }
}

registerProcessor("capture", Capture);
