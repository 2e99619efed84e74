// Records the microphone. All of it is kept here, whatever becomes of the server.

const REASONS = {
  NotAllowedError: "The microphone is blocked. Allow it in this site's settings in your browser, and try again.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone could not be started. Another program may be using it.",
};

export class Microphone {
  /** Is given each tenth of a second, as an Int16Array. */
  onSamples = () => {};
  /** Is called if the device goes away. */
  onEnded = () => {};
  #stream;
  #context;
  #port;
  #chunks = [];
  #count = 0;
  #flushed = () => {};

  async start() {
    if (!isSecureContext) {
      throw new Error("Browsers allow the microphone only over HTTPS or on localhost. Files work here all the same.");
    }
    try {
      this.#stream = await navigator.mediaDevices.getUserMedia({ audio: true });
      await this.#connect();
    } catch (error) {
      this.#release();
      throw new Error(REASONS[error.name] ?? `The microphone could not be started: ${error.message}`);
    }
  }

  get rate() {
    return this.#context.sampleRate;
  }

  get seconds() {
    return this.#count / this.rate;
  }

  /** Gives the recording as a WAV file. */
  async stop() {
    await new Promise((resolve) => {
      this.#flushed = resolve;
      this.#port.postMessage("flush");
      setTimeout(resolve, 1000); // An audio thread that the system has suspended never answers.
    });
    this.#port.onmessage = null;
    this.#release();
    return new File([wavHeader(this.rate, this.#count * 2), ...this.#chunks], "Recording.wav", { type: "audio/wav" });
  }

  async #connect() {
    let source;
    try {
      this.#context = new AudioContext({ sampleRate: 16_000 });
      source = this.#context.createMediaStreamSource(this.#stream);
    } catch {
      // Not every browser resamples a microphone.
      this.#context?.close();
      this.#context = new AudioContext();
      source = this.#context.createMediaStreamSource(this.#stream);
    }
    await this.#context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    const capture = new AudioWorkletNode(this.#context, "capture", { channelCount: 1, channelCountMode: "explicit" });
    source.connect(capture).connect(this.#context.destination); // It puts out silence.
    this.#stream.getAudioTracks()[0].onended = () => this.onEnded();
    this.#port = capture.port;
    this.#port.onmessage = ({ data }) => {
      if (!data) return this.#flushed();
      this.#chunks.push(data);
      this.#count += data.length;
      this.onSamples(data);
    };
    this.#context.resume();
  }

  #release() {
    for (const track of this.#stream?.getTracks() ?? []) track.stop();
    this.#context?.close();
  }
}

function wavHeader(rate, bytes) {
  const numbers = (...values) => Uint32Array.from(values);
  const [monoPcm, sixteenBits] = [Uint16Array.of(1, 1), Uint16Array.of(2, 16)];
  const format = ["fmt ", numbers(16), monoPcm, numbers(rate, rate * 2), sixteenBits];
  return new Blob(["RIFF", numbers(36 + bytes), "WAVE", ...format, "data", numbers(bytes)]);
}
