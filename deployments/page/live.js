// Text while a person speaks, from /v1/realtime.

import { openRealtime } from "./api.js";

const TEXT = "conversation.item.input_audio_transcription";
const MOST_UNSENT_BYTES = 4 << 20;

export class Live {
  #socket;
  #onFailure;
  #early = [];
  #starts = new Map();

  /** `onText` is given a turn's id, its start and its new text. `onFailure` is called once at most, with the reason. */
  constructor({ model, language }, rate, onText, onFailure) {
    this.#onFailure = onFailure;
    this.#socket = openRealtime(model);
    this.#socket.onopen = () => this.#early.splice(0).forEach((message) => this.#socket.send(message));
    this.#socket.onclose = () => this.#fail("The connection to the server was lost.");
    this.#socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event.error) this.#fail(event.error.message);
      else if (event.type === "input_audio_buffer.speech_started") this.#starts.set(event.item_id, event.audio_start_ms / 1000);
      else if (event.type === `${TEXT}.delta`) onText(event.item_id, this.#starts.get(event.item_id) ?? 0, event.delta);
    };
    const input = { format: { type: "audio/pcm", rate }, transcription: { language: language || null } };
    this.#send({ type: "session.update", session: { type: "transcription", audio: { input } } });
  }

  append(samples) {
    if (this.#socket.bufferedAmount > MOST_UNSENT_BYTES) this.#fail("The connection is too slow.");
    const audio = btoa(String.fromCharCode(...new Uint8Array(samples.buffer)));
    this.#send({ type: "input_audio_buffer.append", audio });
  }

  close() {
    this.#onFailure = () => {};
    this.#socket.close();
  }

  #send(event) {
    if (this.#socket.readyState === WebSocket.CONNECTING) this.#early.push(JSON.stringify(event));
    else if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
  }

  #fail(reason) {
    this.#onFailure(reason);
    this.close();
  }
}
