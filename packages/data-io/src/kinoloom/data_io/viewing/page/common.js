export const $ = (id) => document.getElementById(id);

export const count = (number, noun) => `${number.toLocaleString("en")}\u00a0${noun}${number === 1 ? "" : "s"}`;

// Strings among the children become text nodes. Nothing on this page is ever parsed as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const get = (path, signal) => ask(path, { signal });

// The query of the page's own address holds the key that a write needs.
export const post = (path, value = {}) => ask(path + location.search, { method: "POST", body: JSON.stringify(value) });

async function ask(path, options) {
  const response = await fetch(path, options).catch((error) => {
    throw options.signal?.aborted ? error : new Error("The server does not answer. Is `episodes view` still running?");
  });
  if (!response.ok) throw new Error((await response.json()).error);
  return response.headers.get("Content-Type") === "application/json" ? response.json() : response.arrayBuffer();
}
