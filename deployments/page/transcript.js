// The transcript on screen, tied to the player.

import { clock, element } from "./dom.js";

const DOUBTFUL_BELOW = 0.5;
const PARAGRAPH = { pause: 2, characters: 240, mostCharacters: 700 };
const SENTENCE_END = /\p{Sentence_Terminal}\p{P}*\s*$/u;

export class Transcript {
  #box;
  #player;
  /** Each has `start` and `node`, in order of time. */
  #words = [];
  #indexes = new WeakMap();
  #turns = new Map();
  #paragraph;
  #playing;
  #frame;

  constructor(box, player) {
    this.#box = box;
    this.#player = player;
    box.onclick = ({ target }) => getSelection().isCollapsed && this.#playFrom(this.#indexes.get(target));
    box.onkeydown = (event) => this.#onKey(event);
    player.onplay = player.ontimeupdate = () => this.#follow();
  }

  clear() {
    this.#box.replaceChildren();
    this.#box.lang = "";
    this.#words = [];
    this.#turns.clear();
    this.#paragraph = this.#playing = undefined;
  }

  /** Live text, which has no word times. It stays until timed text takes its place. */
  addDraft(turn, start, text) {
    const box = this.#box;
    const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 48;
    if (!this.#turns.has(turn)) this.#turns.set(turn, this.#newParagraph(start, "paragraph draft"));
    this.#turns.get(turn).append(text);
    if (atEnd) box.scrollTop = box.scrollHeight;
  }

  clearTimed() {
    if (!this.#turns.size) this.clear();
  }

  /** Words come without their spaces, and some scripts have none, so each is looked up in its segment's text. */
  add({ segments, words }) {
    if (segments.length && this.#turns.size) this.clear();
    let next = 0;
    for (const segment of segments) {
      const paragraph = this.#paragraphFor(segment);
      let taken = 0;
      for (let at; next < words.length && (at = segment.text.indexOf(words[next].word, taken)) >= 0; next++) {
        if (at > taken) paragraph.append(segment.text.slice(taken, at));
        paragraph.append(this.#newWord(words[next]));
        taken = at + words[next].word.length;
      }
      paragraph.append(segment.text.slice(taken));
    }
  }

  #paragraphFor({ start, end }) {
    const text = this.#paragraph?.node.textContent;
    const isOver =
      !this.#paragraph ||
      start - this.#paragraph.end >= PARAGRAPH.pause ||
      text.length >= (SENTENCE_END.test(text) ? PARAGRAPH.characters : PARAGRAPH.mostCharacters);
    this.#paragraph = { node: isOver ? this.#newParagraph(start, "paragraph") : this.#paragraph.node, end };
    return this.#paragraph.node;
  }

  #newParagraph(start, className) {
    const text = element("p", { dir: "auto" });
    const row = element("div", { className }, text);
    row.dataset.time = clock(start);
    this.#box.append(row);
    return text;
  }

  #newWord({ word, start, probability }) {
    const node = element("span", { className: "word" }, word);
    if (probability < DOUBTFUL_BELOW) {
      node.classList.add("doubtful");
      node.title = `${Math.round(probability * 100)}% sure`;
    }
    this.#indexes.set(node, this.#words.push({ start, node }) - 1);
    return node;
  }

  #playFrom(index) {
    if (!this.#words[index]) return;
    this.#focus(index);
    this.#player.currentTime = this.#words[index].start;
    this.#play();
  }

  #play() {
    this.#player.play().catch(() => {}); // The player's own error event tells of a format that it cannot play.
  }

  #focus(index) {
    const node = this.#words[index]?.node;
    if (!node) return;
    node.tabIndex = -1;
    node.focus();
  }

  #onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey || !this.#words.length) return;
    const at = this.#indexes.get(event.target);
    const current = at ?? this.#indexes.get(this.#playing) ?? 0;
    const right = at === undefined ? 0 : getComputedStyle(event.target).direction === "rtl" ? -1 : 1;
    const row = this.#words[current].node.closest(".paragraph");
    const focusRow = (other) => this.#focus(this.#indexes.get(other?.querySelector(".word")));
    const action = {
      ArrowRight: () => this.#focus(current + right),
      ArrowLeft: () => this.#focus(current - right),
      ArrowDown: () => focusRow(row.nextElementSibling),
      ArrowUp: () => focusRow(row.previousElementSibling),
      Home: () => this.#focus(0),
      End: () => this.#focus(this.#words.length - 1),
      Enter: () => this.#playFrom(current),
      " ": () => (this.#player.paused ? this.#play() : this.#player.pause()),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  /** On every frame, since the player's own events come too seldom for short words. */
  #follow() {
    cancelAnimationFrame(this.#frame);
    if (!this.#player.paused) this.#frame = requestAnimationFrame(() => this.#follow());
    const node = this.#wordAt(this.#player.currentTime);
    if (node === this.#playing || !node) return;
    const wasInView = !this.#playing || this.#player.seeking || !this.#overshoot(this.#playing);
    this.#playing?.removeAttribute("aria-current");
    this.#playing = node;
    node.setAttribute("aria-current", "true");
    // A reader who has scrolled away is left there.
    const overshoot = wasInView && this.#overshoot(node);
    if (overshoot) this.#box.scrollTop += overshoot + (Math.sign(overshoot) * this.#box.clientHeight) / 2;
  }

  /** Pixels below the box, or above it if negative. */
  #overshoot(node) {
    const [word, box] = [node.getBoundingClientRect(), this.#box.getBoundingClientRect()];
    return Math.max(0, word.bottom - box.bottom) || Math.min(0, word.top - box.top);
  }

  #wordAt(seconds) {
    let [low, high] = [0, this.#words.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      // A seek can land a hair before the time that was asked for.
      if (this.#words[middle].start <= seconds + 0.005) low = middle + 1;
      else high = middle;
    }
    return this.#words[low - 1]?.node;
  }
}
