// One open episode. A step is shown only once every camera has it, so cameras and plots never drift apart.

import { $, count, element } from "./common.js";
import { Plot } from "./plot.js";
import { Stream } from "./stream.js";

const ASSUMED_FPS = 10;

export class Player {
  step = 0; // The one asked for, which the pictures may still be catching up with.
  playing = false;
  onshow = null;
  #episode;
  #streams;
  #plots = [];
  #shown = null;
  #showing = false;
  #closed = false;
  #frame;
  #plotted;

  // `plotted` holds the names of the columns that the user has opened (true) or closed (false).
  constructor(episode, batchFrames, plotted) {
    const { index, name, length, fps, splits, streams, columns, opened, keyframes, errors } = episode;
    [this.#episode, this.#plotted] = [episode, plotted];
    const rate = fps ? `${Number(fps.toFixed(2))} fps` : `no stated rate, played at ${ASSUMED_FPS} fps`;
    const keys = keyframes.length ? count(keyframes.length, "keyframe") : null;
    $("facts").textContent = [`Episode ${index}`, ...splits, count(length, "step"), rate, keys, name].filter(Boolean).join(" · ");
    $("instruction").textContent = episode.instructions[0][1].trim();
    $("errors").replaceChildren(...errors.map((error) => element("p", { className: "fault" }, error)));
    $("position").textContent = "";
    Object.assign($("seek"), { max: Math.max(length - 1, 0), value: 0 });
    $("marks").replaceChildren(...keyframes.map((step) => this.#mark(step)));

    this.#streams = streams.map((stream, i) => new Stream(`episodes/${index}/streams/${i}`, stream, length, batchFrames));
    $("streams").replaceChildren(...this.#streams.map((stream) => stream.node));
    for (const i of new Set([...opened, ...columns.keys()])) {
      if (plotted.get(columns[i].name) ?? opened.includes(i)) this.#plot(i);
    }
    $("more").onchange = () => {
      plotted.set(columns[$("more").value].name, true);
      this.#plot(Number($("more").value)).node.scrollIntoView({ block: "nearest" });
      this.#offerColumns();
      $("more").blur();
    };
    this.#offerColumns();
    this.seek(0);
  }

  seek(step) {
    this.step = Math.max(0, Math.min(step, this.#episode.length - 1));
    $("seek").value = this.step;
    if (!this.#showing && this.#episode.length) this.#catchUp();
  }

  jump(step) {
    this.play(false);
    this.seek(step);
  }

  jumpToKeyframe(direction) {
    const { keyframes } = this.#episode;
    const step = direction > 0 ? keyframes.find((k) => k > this.step) : keyframes.findLast((k) => k < this.step);
    if (step !== undefined) this.jump(step);
  }

  play(playing) {
    const last = this.#episode.length - 1;
    cancelAnimationFrame(this.#frame);
    this.playing = playing;
    $("play").textContent = playing ? "Pause" : "Play";
    if (!playing) return;
    if (this.step >= last) this.seek(0);
    let [before, due] = [null, 0];
    const tick = (now) => {
      // Time stands still while frames load, and a hidden tab does not leap ahead.
      const seconds = this.#showing ? 0 : Math.min(now - (before ?? now), 200) / 1000;
      due += seconds * (this.#episode.fps ?? ASSUMED_FPS) * $("speed").value;
      before = now;
      if (due >= 1) this.seek(this.step + Math.floor(due));
      due %= 1;
      if (this.step >= last) this.play(false);
      else this.#frame = requestAnimationFrame(tick);
    };
    this.#frame = requestAnimationFrame(tick);
  }

  repaint() {
    for (const plot of this.#plots) plot.paint();
  }

  close() {
    this.#closed = true;
    this.play(false);
    for (const part of [...this.#streams, ...this.#plots]) part.close();
  }

  // Steps that are asked for while another loads are skipped, except for the latest.
  async #catchUp() {
    this.#showing = true;
    while (this.#shown !== this.step) {
      const step = this.step;
      await Promise.all(this.#streams.map((stream) => stream.load(step)));
      if (this.#closed) return;
      this.#show(step);
    }
    this.#showing = false;
    for (const stream of this.#streams) stream.prefetch(this.step);
  }

  #show(step) {
    const { length, fps, instructions, keyframes } = this.#episode;
    this.#shown = step;
    for (const stream of this.#streams) stream.draw(step);
    for (const plot of this.#plots) plot.show(step);
    const instruction = instructions.findLast(([start]) => start <= step)[1].trim();
    if ($("instruction").textContent !== instruction) $("instruction").textContent = instruction;
    $("position").textContent = `${step} / ${length - 1}${fps ? ` · ${(step / fps).toFixed(2)} s` : ""}`;
    $("position").classList.toggle("keyframe", keyframes.includes(step));
    this.onshow?.();
  }

  #mark(step) {
    const mark = element("button", { title: `Keyframe at step ${step}`, tabIndex: -1, onclick: () => this.jump(step) });
    mark.style.left = `${(100 * step) / Math.max(this.#episode.length - 1, 1)}%`;
    return mark;
  }

  #plot(number) {
    const close = () => {
      this.#plotted.set(plot.name, false);
      this.#plots = this.#plots.filter((other) => other !== plot);
      plot.close();
      this.#offerColumns();
    };
    const plot = new Plot(this.#episode, number, { seek: (step) => this.jump(step), close });
    plot.show(this.#shown ?? 0);
    this.#plots.push(plot);
    $("plots").append(plot.node);
    return plot;
  }

  #offerColumns() {
    const options = this.#episode.columns
      .map(({ name }, i) => new Option(name, i))
      .filter((option) => !this.#plots.some((plot) => plot.name === option.textContent));
    $("more").replaceChildren(new Option("Plot another column…", ""), ...options);
    $("more").hidden = !options.length;
  }
}
