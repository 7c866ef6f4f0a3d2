// One column over time, with a cursor and the values under it. A click in the legend singles a dimension out.

import { element, get } from "./common.js";

export class Plot {
  #lines = [];
  #values = [];
  #alone = null;
  #step = 0;
  #episode;
  #canvas = element("canvas");
  #ticks = element("div");
  #cursor = element("div", { className: "cursor" });
  #chart = element("div", { className: "chart" }, this.#canvas, this.#ticks, this.#cursor);
  #legend = element("div", { className: "legend" });
  #detail = element("span", { className: "soft" });
  #resized = new ResizeObserver(() => this.paint());

  constructor(episode, number, { seek, close }) {
    const { name, labels } = episode.columns[number];
    this.#episode = episode;
    this.name = name;
    const button = element("button", { ariaLabel: `Close ${name}`, onclick: close }, "×");
    const header = element("header", {}, element("h3", {}, name), this.#detail, button);
    this.node = element("article", { className: "plot" }, header, this.#chart, this.#legend);
    this.#chart.onpointerdown = this.#chart.onpointermove = (event) => {
      if (event.buttons !== 1) return;
      const { left, width } = this.#chart.getBoundingClientRect();
      this.#chart.setPointerCapture(event.pointerId);
      seek(Math.round(((event.clientX - left) / width) * (episode.length - 1)));
    };
    get(`episodes/${episode.index}/columns/${number}`).then(
      (buffer) => this.#fill(new Float64Array(buffer), labels),
      (error) => this.#chart.replaceWith(element("p", { className: "fault" }, error.message)),
    );
    this.#resized.observe(this.#chart);
  }

  show(step) {
    this.#step = step;
    this.#cursor.style.left = `${(100 * step) / Math.max(this.#episode.length - 1, 1)}%`;
    this.#values.forEach((node, i) => (node.textContent = short(this.#lines[i][step])));
  }

  close() {
    this.#resized.disconnect();
    this.node.remove();
  }

  paint() {
    const width = (this.#canvas.width = Math.round(this.#chart.clientWidth * devicePixelRatio));
    const height = (this.#canvas.height = Math.round(this.#chart.clientHeight * devicePixelRatio));
    const pen = this.#canvas.getContext("2d");
    const theme = (name) => getComputedStyle(this.node).getPropertyValue(name);
    const drawn = this.#alone === null ? [...this.#lines.keys()] : [this.#alone];
    const [low, high] = extent(drawn.map((i) => this.#lines[i]));
    const x = (step) => (step / Math.max(this.#episode.length - 1, 1)) * (width - 2) + 1;
    const y = (value) => height * (0.96 - (0.92 * (value - low)) / (high - low));

    const ticks = roundValues(low, high);
    pen.fillStyle = theme("--rule");
    for (const tick of ticks) pen.fillRect(0, Math.round(y(tick)), width, devicePixelRatio);
    this.#ticks.replaceChildren(
      ...ticks.map((tick) => {
        const label = element("span", { className: "tick" }, short(tick));
        label.style.top = `${(100 * y(tick)) / height}%`;
        return label;
      }),
    );
    pen.fillStyle = theme("--key");
    for (const step of this.#episode.keyframes) {
      for (let top = 0; top < height; top += 8) pen.fillRect(Math.round(x(step)) - 1, top, devicePixelRatio, 4);
    }

    Object.assign(pen, { lineWidth: 1.4 * devicePixelRatio, lineJoin: "round", lineCap: "round" });
    pen.fillStyle = theme("--fault");
    for (const i of drawn) {
      pen.strokeStyle = colour(i, theme("--lightness"));
      trace(pen, this.#lines[i], x, y, Math.max(1, Math.floor(this.#episode.length / (width || 1))));
    }
  }

  #fill(data, labels) {
    const [width, shown] = data;
    const length = (data.length - 2) / shown;
    this.#lines = Array.from({ length: shown }, (_, i) => data.subarray(2 + i * length, 2 + (i + 1) * length));
    this.#values = this.#lines.map(() => element("span"));
    const bad = data.reduce((total, value) => total + !Number.isFinite(value), 0);
    this.#detail.append(
      shown < width ? `first ${shown} of ${width} dimensions ` : "",
      element("span", { className: "fault" }, bad ? `${bad} NaN or infinite` : ""),
    );
    const buttons = this.#values.map((value, i) => {
      const label = labels.length === width ? labels[i] : width > 1 ? String(i) : "";
      const button = element("button", { title: label, ariaPressed: "false" }, element("span", { className: "soft" }, label), value);
      button.style.setProperty("--colour", colour(i, "var(--lightness)"));
      button.onclick = () => {
        this.#alone = this.#alone === i ? null : i;
        buttons.forEach((other, j) => (other.ariaPressed = String(j === this.#alone)));
        this.paint();
      };
      return button;
    });
    this.#legend.style.setProperty("--cell", labels.length === width ? "170px" : "92px");
    this.#legend.replaceChildren(...buttons);
    this.paint();
    this.show(this.#step);
  }
}

const colour = (i, lightness) => `hsl(${(215 + i * 137.5) % 360} 68% ${lightness})`;

function short(value) {
  if (!Number.isFinite(value) || (Number.isInteger(value) && Math.abs(value) < 1e15)) return String(value ?? "");
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e7 ? value.toExponential(1) : String(Number(value.toPrecision(4)));
}

function extent(lines) {
  let [low, high] = [Infinity, -Infinity];
  for (const line of lines) {
    for (const value of line) {
      if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  if (low > high) return [0, 1];
  return low < high ? [low, high] : [low - (Math.abs(low) || 1), high + (Math.abs(low) || 1)];
}

function roundValues(low, high) {
  const rough = (high - low) / 5;
  const gap = [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(rough))).find((g) => g >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: 6 }, (_, i) => (first + i) * gap).filter((value) => value <= high);
}

// Where many steps share a pixel, their least and greatest are drawn, so that no spike is lost.
// A value that is no number breaks the line, and leaves a mark at the top.
function trace(pen, line, x, y, stride) {
  let joined = false;
  pen.beginPath();
  for (let start = 0; start < line.length; start += stride) {
    let [low, high] = [Infinity, -Infinity];
    for (const value of line.subarray(start, start + stride)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    if (Number.isFinite(low) && Number.isFinite(high)) {
      pen[joined ? "lineTo" : "moveTo"](x(start), y(low));
      pen.lineTo(x(start) + 0.01, y(high));
    } else {
      pen.fillRect(x(start) - 1, 0, 3, 8 * devicePixelRatio);
    }
    joined = Number.isFinite(low) && Number.isFinite(high);
  }
  pen.stroke();
}
