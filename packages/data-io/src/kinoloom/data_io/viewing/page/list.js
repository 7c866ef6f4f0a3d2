// The list of episodes, one page at a time, so that its cost does not depend on the size of the dataset.

import { $, element, get } from "./common.js";

export class List {
  onfill = null;
  #dataset;
  #search = "";
  #starts = [0]; // Where this page began, after those that a search has passed through.
  #next = 0;
  #shown = [];
  #current = null;
  #loading = new AbortController();

  constructor(dataset, open) {
    this.#dataset = dataset;
    const input = $("search");
    const number = () => input.value.trim().match(/^#?(\d+)$/)?.[1];
    let timer;
    input.oninput = () => {
      clearTimeout(timer);
      timer = setTimeout(() => this.#find(number() ? "" : input.value.trim(), number() ?? this.#current), 200);
    };
    input.onkeydown = async (event) => {
      if (event.key === "Escape") input.blur();
      if (event.key !== "Enter") return;
      clearTimeout(timer);
      input.blur();
      if (number()) {
        const index = Number(number());
        input.value = "";
        open(index);
        await this.#find("", index);
      } else {
        await this.#find(input.value.trim(), this.#current);
        if (this.#search && this.#shown.length) open(this.#shown[0]);
      }
    };
    $("earlier").onclick = () => this.#turn(-1);
    $("later").onclick = () => this.#turn(1);
  }

  select(index) {
    this.#current = index;
    const offset = index - this.#starts[0];
    const onPage = this.#shown.length && offset >= 0 && offset < this.#dataset.pageEpisodes;
    return this.#search || onPage ? this.#highlight() : this.#find("", index);
  }

  // The episode before or after the current one; during a search, among those found.
  async neighbour(direction) {
    if (!this.#search) {
      const index = this.#current + direction;
      return index >= 0 && index < this.#dataset.episodes ? index : undefined;
    }
    const beyond = () =>
      direction > 0 ? this.#shown.find((i) => i > this.#current) : this.#shown.findLast((i) => i < this.#current);
    if (beyond() === undefined && !$(direction > 0 ? "later" : "earlier").disabled) await this.#turn(direction);
    return beyond();
  }

  #find(search, near) {
    const { episodes, pageEpisodes } = this.#dataset;
    const index = Math.max(0, Math.min(near ?? 0, episodes - 1));
    this.#search = search;
    this.#starts = [search ? 0 : index - (index % pageEpisodes)];
    return this.#load();
  }

  #turn(direction) {
    if (!this.#search) return this.#find("", this.#starts[0] + direction * this.#dataset.pageEpisodes);
    if (direction > 0) this.#starts.push(this.#next);
    else this.#starts.pop();
    return this.#load();
  }

  async #load() {
    this.#loading.abort();
    const { signal } = (this.#loading = new AbortController());
    const { episodes, pageEpisodes } = this.#dataset;
    const total = episodes.toLocaleString("en");
    this.#next = this.#starts.at(-1);
    this.#shown = [];
    $("list").replaceChildren();
    $("earlier").disabled = this.#next === 0;
    $("later").disabled = true;
    try {
      while (this.#next < episodes && this.#shown.length < pageEpisodes) {
        const page = await get(`list/${this.#next}?search=${encodeURIComponent(this.#search)}`, signal);
        const rows = page.episodes.slice(0, pageEpisodes - this.#shown.length);
        this.#next = rows.length < page.episodes.length ? rows.at(-1).index + 1 : page.next;
        this.#shown.push(...rows.map((row) => row.index));
        $("list").append(...rows.map(item));
        $("range").textContent = `searched ${this.#next.toLocaleString("en")} of ${total}`;
        this.#highlight();
        this.onfill?.();
      }
    } catch (error) {
      if (!signal.aborted) $("range").textContent = error.message;
      return;
    }
    $("later").disabled = this.#next >= episodes;
    if (!this.#shown.length) $("range").textContent = "Nothing found";
    else if (this.#search) $("range").textContent = `${this.#shown.length} found${this.#next < episodes ? ", and more may follow" : ""}`;
    else $("range").textContent = `${this.#shown[0]}–${this.#shown.at(-1)} of ${total}`;
  }

  #highlight() {
    for (const link of $("list").querySelectorAll("a")) {
      link.ariaCurrent = link.hash === `#${this.#current}` ? "true" : null;
      if (link.ariaCurrent) link.scrollIntoView({ block: "nearest" });
    }
  }
}

function item({ index, length, name, task, error }) {
  const text = error ?? (task.trim() || name || "No instruction");
  const className = error ? "task fault" : task.trim() ? "task" : "task soft";
  const link = element(
    "a",
    { href: `#${index}`, title: text },
    element("b", {}, String(index)),
    element("span", { className, dir: "auto" }, text),
    element("span", { className: "soft", title: "steps" }, String(length)),
  );
  return element("li", {}, link);
}
