// Joins the list to the player. The address ends in the open episode's number, so links and Back work.

import { $, count, element, get } from "./common.js";
import { Editor } from "./editor.js";
import { List } from "./list.js";
import { Player } from "./player.js";

const complain = (error) => $("errors").replaceChildren(element("p", { className: "fault" }, error.message));

const dataset = await get("dataset");
const plotted = new Map();
const list = new List(dataset, open);
const editor = dataset.isEdited ? new Editor(list, open) : null;
let player = null;
let loading = new AbortController();

// A folder such as "1.0.0" says little without the one that holds it.
const title = dataset.path.match(/[^/]*(\/[\d.]+)?$/)[0];
Object.assign($("dataset"), { textContent: title, title: dataset.path });
document.title = `${title} · kinoloom`;
$("totals").textContent = [dataset.format, dataset.robot, count(dataset.episodes, "episode"), count(dataset.frames, "step")]
  .filter(Boolean)
  .join(" · ");
$("notes").hidden = !dataset.notes.length;
$("notes").firstChild.textContent = count(dataset.notes.length, "note");
$("notes").lastChild.append(...dataset.notes.map((note) => element("li", {}, note)));

function open(index) {
  if (index === undefined) return;
  list.select(index); // At once, so that a held key goes on from here.
  editor?.select(index);
  location.hash = index;
}

async function load() {
  const index = Number(location.hash.match(/^#(\d+)$/)?.[1] ?? 0);
  loading.abort();
  const { signal } = (loading = new AbortController());
  list.select(index);
  editor?.select(index);
  const episode = await get(`episodes/${index}`, signal).catch((error) => error);
  if (signal.aborted) return;
  const keepPlaying = player?.playing ?? false;
  player?.close();
  player = null;
  $("transport").hidden = $("instruction").hidden = episode instanceof Error;
  if (episode instanceof Error) {
    $("facts").textContent = `Episode ${index}`;
    $("streams").replaceChildren();
    $("more").hidden = true;
    return complain(episode);
  }
  player = new Player(episode, dataset.batchFrames, plotted);
  player.play(keepPlaying);
  editor?.attach(player, episode);
}

$("play").onclick = () => player.play(!player.playing);
$("seek").oninput = () => player.jump($("seek").valueAsNumber);
$("speed").onchange = () => $("speed").blur();
matchMedia("(prefers-color-scheme: dark)").onchange = () => player?.repaint();

document.onkeydown = (event) => {
  const { key, target } = event;
  const isTaken = target.matches("#search, #task, select") || (key === " " && target.matches("button, summary"));
  if (!target.matches("#search, #task, select") && editor?.press(event)) return event.preventDefault();
  if (isTaken || event.ctrlKey || event.metaKey || (event.altKey && key.startsWith("Arrow"))) return;
  const stride = event.shiftKey ? 10 : 1;
  const action = {
    " ": () => player?.play(!player.playing),
    ArrowLeft: () => player?.jump(player.step - stride),
    ArrowRight: () => player?.jump(player.step + stride),
    Home: () => player?.jump(0),
    End: () => player?.jump(Infinity),
    "[": () => player?.jumpToKeyframe(-1),
    "]": () => player?.jumpToKeyframe(1),
    ArrowUp: () => list.neighbour(-1).then(open),
    ArrowDown: () => list.neighbour(1).then(open),
    "/": () => $("search").select(),
  }[key];
  if (!action) return;
  event.preventDefault();
  action();
};
// A button that was clicked would keep the focus, and take the next Space for itself.
document.onclick = (event) => event.detail && event.target.closest("button")?.blur();

window.onhashchange = load;
load();
