// One camera. Frames come as batches of JPEGs, which works for every codec and shows exactly the step asked for.

import { element, get } from "./common.js";

const BATCHES_AHEAD = 2;

export class Stream {
  #url;
  #length;
  #batchFrames;
  #error;
  #batches = new Map();
  #closed = new AbortController();
  #canvas = element("canvas");
  #message = element("p", { className: "fault", hidden: true });

  constructor(url, { name, detail, width, height, error }, length, batchFrames) {
    [this.#url, this.#length, this.#batchFrames, this.#error] = [url, length, batchFrames, error];
    this.#canvas.classList.toggle("small", width <= 128);
    this.node = element(
      "figure",
      {},
      element("div", { className: "screen" }, this.#canvas, this.#message),
      element("figcaption", { title: `${name} ${detail ?? ""}` }, name, element("span", { className: "soft" }, detail ?? "")),
    );
    this.node.style.setProperty("--aspect", error ? 4 / 3 : width / height);
    this.#explain(error);
  }

  // Resolves once `draw(step)` can be called. A batch that fails resolves too, and is drawn as its message.
  load(step) {
    const number = Math.floor(step / this.#batchFrames);
    for (const [other, batch] of this.#batches) {
      if (other < number - 1 || other > number + BATCHES_AHEAD) this.#drop(other, batch);
    }
    return this.#error ? null : this.#batch(number).loaded;
  }

  // One after another, so that a decoder can carry on where it stopped.
  async prefetch(step) {
    const number = Math.floor(step / this.#batchFrames);
    for (let next = number + 1; next <= number + BATCHES_AHEAD; next++) {
      if (next * this.#batchFrames >= this.#length || !this.#batches.has(number)) return;
      await this.#batch(next).loaded;
    }
  }

  draw(step) {
    if (this.#error) return;
    const { frames, error } = this.#batches.get(Math.floor(step / this.#batchFrames));
    const frame = frames?.[step % this.#batchFrames];
    this.#explain(error);
    if (!frame) return;
    if (this.#canvas.width !== frame.width || this.#canvas.height !== frame.height) {
      Object.assign(this.#canvas, { width: frame.width, height: frame.height });
    }
    this.#canvas.getContext("2d").drawImage(frame, 0, 0);
  }

  close() {
    this.#closed.abort();
    for (const [number, batch] of this.#batches) this.#drop(number, batch);
  }

  #batch(number) {
    if (!this.#batches.has(number)) {
      const batch = {};
      batch.loaded = get(`${this.#url}/${number}`, this.#closed.signal)
        .then(decode)
        .then((frames) => (batch.frames = frames), (error) => (batch.error = error.message));
      this.#batches.set(number, batch);
    }
    return this.#batches.get(number);
  }

  #drop(number, batch) {
    this.#batches.delete(number);
    batch.loaded.then(() => batch.frames?.forEach((frame) => frame.close()));
  }

  #explain(error) {
    Object.assign(this.#message, { hidden: !error, textContent: error ?? "" });
  }
}

function decode(buffer) {
  const view = new DataView(buffer);
  const frames = [];
  for (let at = 0; at < buffer.byteLength; ) {
    const size = view.getUint32(at, true);
    frames.push(createImageBitmap(new Blob([new Uint8Array(buffer, at + 4, size)], { type: "image/jpeg" })));
    at += 4 + size;
  }
  return Promise.all(frames);
}
