// Edits the open episode. The file is the only record: the page shows an edit once the server has saved it.

import { $, count, element, get, post } from "./common.js";
import { bounded, drawParts, filled, partAt, split, within } from "./parts.js";

const UNEDITED = { drop: false, failed: false, parts: [] };
const POLL_MS = 500;

export class Editor {
  #state = { edits: {}, sources: [] };
  #proposals = {};
  #index = null;
  #player = null; // Null until the selected episode has loaded.
  #episode = null;
  #drawn = null;
  #queue = Promise.resolve();
  #waiting = 0;
  #fault = null;
  #open;

  constructor(list, open) {
    this.#open = open;
    list.onfill = () => this.#markList();
    for (const node of document.querySelectorAll(".editing")) node.hidden = false;
    for (const button of document.querySelectorAll("[data-key]")) button.onclick = () => this.#action(button.dataset.key)?.();
    $("task").onfocus = () => this.#retype();
    window.onfocus = () => this.#ask(() => get("edits"), "");
    window.onbeforeunload = (event) => (this.#waiting ? event.preventDefault() : undefined);
    this.#ask(() => get("edits"), "");
    this.#awaitProposals();
  }

  select(index) {
    if (index === this.#index) return;
    $("task").blur();
    [this.#index, this.#player] = [index, null];
    this.#draw();
  }

  attach(player, episode) {
    [this.#player, this.#episode] = [player, episode];
    player.onshow = () => this.#showTask();
    this.#draw();
  }

  // Whether the key was one of the editor's.
  press({ key = "", ctrlKey, metaKey, altKey, shiftKey, repeat }) {
    const letter = key.toLowerCase();
    const action = altKey ? null : this.#action(ctrlKey || metaKey ? { z: shiftKey ? "r" : "u", y: "r" }[letter] : letter);
    if (action && !(repeat && "df".includes(letter))) action();
    return Boolean(action);
  }

  #action(key) {
    const [step, length, proposal] = [this.#player?.step, this.#episode?.length, this.#proposals[this.#index]];
    const bound = (direction, bounds) => this.#cut((parts) => bounded(parts, partAt(parts, step, direction), bounds, length));
    const proposed = Object.keys(this.#proposals).map(Number);
    return {
      d: () => this.#change((edit) => ({ drop: !edit.drop })),
      f: () => this.#state.canFail && this.#change((edit) => ({ failed: !edit.failed })),
      i: () => bound(1, { start: step }),
      o: () => bound(-1, { stop: step + 1 }),
      s: () => this.#cut((parts) => split(parts, step)),
      w: () => this.#cut((parts) => [{ task: parts[0].task }]),
      t: () => $("task").select(),
      a: () => (proposal?.keep ? this.#cut((parts) => accepted(parts, proposal)) : proposal && this.#change(() => ({ drop: true }))),
      n: () => this.#open(proposed.find((index) => index > this.#index)),
      p: () => this.#open(proposed.findLast((index) => index < this.#index)),
      u: () => this.#ask(() => post("undo")),
      r: () => this.#ask(() => post("redo")),
    }[key];
  }

  #editOf(index) {
    return this.#state.edits[index] ?? UNEDITED;
  }

  // Each change is worked out at its turn, so that keys in quick succession build on each other.
  #change(make, episode = this.#index) {
    this.#ask(() => {
      const before = this.#editOf(episode);
      return post("edits", { episode, before, after: { ...before, ...make(before) } });
    });
  }

  #cut(make, episode = this.#player && this.#episode) {
    if (episode?.length) this.#change((edit) => ({ parts: make(filled(edit.parts, episode.length)) }), episode.index);
  }

  #ask(request, prefix = "Not saved: ") {
    if (!this.#waiting++) this.#fault = null;
    if (prefix && !this.#fault) $("saved").textContent = "Saving…";
    this.#queue = this.#queue.then(async () => {
      try {
        this.#state = await request();
      } catch (error) {
        [this.#fault, this.#drawn] = [prefix + error.message, null];
        this.#state = await get("edits").catch(() => this.#state);
      }
      this.#waiting--;
      const { file, source, changed, canUndo } = this.#state;
      $("saved").textContent = this.#fault ?? (this.#waiting ? "Saving…" : canUndo ? `Saved to ${file}` : `Edits go to ${file}`);
      $("saved").className = this.#fault ? "fault" : "soft";
      if (changed && changed[0] !== source) location.href = `/${changed[0]}/${location.search}#${changed[1]}`;
      else if (changed && !this.#fault) this.#open(changed[1]);
      this.#draw();
    });
  }

  async #awaitProposals() {
    const { episodes, notes } = await get("proposals").catch(() => ({}));
    if (!episodes) return setTimeout(() => this.#awaitProposals(), POLL_MS);
    this.#proposals = episodes;
    const totals = [count(Object.keys(episodes).length, "proposal"), notes.length && count(notes.length, "note")];
    $("proposals").firstChild.textContent = totals.filter(Boolean).join(", ");
    $("proposals").lastChild.append(...[...notes, "N and P go from one proposal to another."].map((note) => element("li", {}, note)));
    this.#draw();
  }

  // What is typed goes to the part that was in view when typing began. An empty field gives the recorded text back.
  #retype() {
    const [input, episode, step] = [$("task"), this.#player && this.#episode, this.#player?.step];
    const shown = input.value;
    this.#player?.play(false);
    input.onkeydown = ({ key, isComposing }) => {
      if (key === "Escape" && !isComposing) input.value = shown;
      if ((key === "Escape" || key === "Enter") && !isComposing) input.blur();
    };
    input.onblur = () => {
      const task = input.value.trim() || undefined;
      if (input.value === shown) return this.#showTask();
      this.#cut((parts) => parts.map((part, number) => (number === partAt(parts, step) ? { ...part, task } : part)), episode);
    };
  }

  #showTask() {
    if (document.activeElement === $("task")) return;
    $("task").disabled = !this.#player;
    const parts = filled(this.#editOf(this.#index).parts, this.#episode?.length);
    $("task").value = this.#player ? (parts[partAt(parts, this.#player.step)].task ?? $("instruction").textContent) : "";
  }

  #draw() {
    const { sources, source, canFail, canUndo, canRedo } = this.#state;
    const [edit, proposal] = [this.#editOf(this.#index), this.#proposals[this.#index]];
    if (sources.length > 1 && !$("sources").children.length) {
      const link = (name, i) => element("a", { href: `/${i}/${location.search}`, ariaCurrent: i === source ? "true" : null }, name);
      $("sources").append(...sources.map(link));
    }
    [$("drop").ariaPressed, $("fail").ariaPressed] = [String(edit.drop), String(edit.failed)];
    [$("fail").hidden, $("undo").disabled, $("redo").disabled] = [!canFail, !canUndo, !canRedo];
    document.querySelector("main").classList.toggle("dropped", edit.drop);
    $("proposal").hidden = !proposal;
    if (proposal) {
      const what = proposal.keep ? `keep steps ${proposal.keep[0]} to ${proposal.keep[1] - 1}` : "drop";
      const isMet = meets(edit, proposal, this.#player ? this.#episode.length : Infinity);
      $("proposal").firstChild.replaceChildren(element("b", {}, `${isMet ? "Done" : "Proposed"}: ${what}`), ` (${proposal.reason})`);
      $("accept").disabled = isMet;
    }
    const length = this.#player ? this.#episode.length : 0;
    const drawing = [length ? filled(edit.parts, length) : [], length && proposal?.keep, length];
    if (this.#drawn !== (this.#drawn = JSON.stringify(drawing))) { // Drawing anew would end a drag.
      const trim = (number, bounds) => this.#cut((parts) => bounded(parts, number, bounds, length));
      drawParts(...drawing, { seek: (step) => this.#player.jump(step), trim });
    }
    this.#showTask();
    this.#markList();
  }

  #markList() {
    for (const link of $("list").querySelectorAll("a")) {
      const index = Number(link.hash.slice(1));
      const [edit, proposal] = [this.#editOf(index), this.#proposals[index]];
      link.classList.toggle("dropped", edit.drop);
      link.classList.toggle("proposed", Boolean(proposal) && !meets(edit, proposal, Number(link.lastChild.textContent)));
      const parts = edit.parts.map(({ start, stop, task }) =>
        [(start || stop) && `${start ?? 0}–${stop ? stop - 1 : "end"}`, task !== undefined && `“${task}”`].filter(Boolean).join(" "));
      const summary = [edit.drop && "dropped", edit.failed && "failed", ...parts].filter(Boolean).join(" · ");
      if (summary) link.dataset.edit = summary;
      else delete link.dataset.edit;
    }
  }
}

function accepted(parts, { keep }) {
  const kept = within(parts, keep);
  return kept.length ? kept : [{ ...parts[0], start: keep[0], stop: keep[1] }];
}

function meets({ drop, parts }, { keep }, length) {
  return drop || (Boolean(keep) && filled(parts, length).every(({ start, stop }) => keep[0] <= start && stop <= keep[1]));
}
