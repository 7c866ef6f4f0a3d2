// The parts of an episode that are kept: what each edit makes of them, and their bars under the timeline.
// A part is { start, stop, task }. It ends before `stop`, and has a task only where that was retyped.

import { $, element } from "./common.js";

export const filled = (parts, length) => (parts.length ? parts : [{}]).map((part) => ({ start: 0, stop: length, ...part }));

// The part that holds a step, or else the next one (1) or the one before (-1), or else the nearest.
export function partAt(parts, step, direction = 1) {
  const holder = parts.findIndex(({ start, stop }) => start <= step && step < stop);
  if (holder >= 0) return holder;
  return direction > 0 ? (parts.findIndex(({ start }) => start > step) + 1 || parts.length) - 1 : Math.max(parts.findLastIndex(({ stop }) => stop <= step), 0);
}

// A bound that passes the part's other one takes that to the episode's edge.
export function bounded(parts, number, bounds, length) {
  const part = { ...parts[number], ...bounds };
  if (part.start >= part.stop) Object.assign(part, "start" in bounds ? { stop: length } : { start: 0 });
  return parts.with(number, part);
}

export const split = (parts, step) =>
  parts.flatMap((part) => (part.start < step && step < part.stop ? [{ ...part, stop: step }, { ...part, start: step }] : [part]));

export const within = (parts, [start, stop]) =>
  parts.map((part) => ({ ...part, start: Math.max(part.start, start), stop: Math.min(part.stop, stop) })).filter((part) => part.start < part.stop);

// Dragging a bar's end calls `seek(step)` as it moves, and `trim(number, bounds)` when it is let go.
export function drawParts(parts, suggested, length, { seek, trim }) {
  const percent = (step) => Math.max(0, Math.min(100, (100 * (step - 0.5)) / Math.max(length - 1, 1)));
  const place = (node, { start, stop }) => {
    Object.assign(node.style, { left: `${percent(start)}%`, right: `${100 - (stop < length ? percent(stop) : 100)}%` });
    node.title = `Steps ${start} to ${stop - 1}`;
    return node;
  };
  const bars = parts.map((part, number) => {
    const bar = place(element("div", { className: "part" }), part);
    for (const end of ["start", "stop"]) {
      const handle = bar.appendChild(element("span", { className: end }));
      let bounds = null;
      handle.onpointerdown = (event) => handle.setPointerCapture(event.pointerId);
      handle.onpointermove = (event) => {
        if (!handle.hasPointerCapture(event.pointerId)) return;
        const { left, width } = $("parts").getBoundingClientRect();
        const [low, high] = end === "start" ? [0, part.stop - 1] : [part.start, length - 1];
        const step = Math.max(low, Math.min(Math.round(((event.clientX - left) / width) * (length - 1)), high));
        bounds = { [end]: end === "start" ? step : step + 1 };
        place(bar, { ...part, ...bounds });
        seek(step);
      };
      handle.onlostpointercapture = () => bounds && trim(number, bounds);
    }
    return bar;
  });
  if (suggested) bars.push(place(element("div", { className: "suggested" }), { start: suggested[0], stop: suggested[1] }));
  $("parts").replaceChildren(...bars);

  // The plots veil what is cut.
  const edges = [...new Set([0, length, ...parts.flatMap(({ start, stop }) => [start, stop])])].sort((a, b) => a - b);
  const bands = edges.slice(0, -1).map((edge, i) => {
    const isKept = parts.some(({ start, stop }) => start <= edge && edge < stop);
    return `${isKept ? "transparent" : "rgb(128 128 128 / 25%)"} ${percent(edge)}% ${percent(edges[i + 1])}%`;
  });
  $("plots").style.setProperty("--cut", bands.length ? `linear-gradient(90deg, ${bands})` : "none");
}
