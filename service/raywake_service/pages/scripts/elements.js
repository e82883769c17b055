// Builds elements, and updates them in place. Whatever comes from a run enters as text, and never as markup.
"use strict";

const nodesOf = (children) => children.flat(Infinity)
  .filter((child) => child != null && child !== false)
  .map((child) => (child instanceof Node ? child : document.createTextNode(child)));

function fill(node, attributes, children) {
  node.handlers = [];
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) {
      node[name] = value;
      node.handlers.push(name);
    } else if (value !== false && value != null) {
      node.setAttribute(name, value);
    }
  }
  node.append(...nodesOf(children));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Gives `parent` these children. One that it already has stays the same element, and so keeps the focus,
// the pointer, a selection and its scroll position. It is known by its data-key, or else by its tag and place.
function render(parent, ...children) {
  const present = byKey([...parent.childNodes]);
  const wanted = [...byKey(nodesOf(children))];
  arrange(parent, wanted.map(([key, fresh]) => (present.has(key) ? update(present.get(key), fresh) : fresh)));
}

function byKey(nodes) {
  const counts = new Map();
  return new Map(nodes.map((node) => {
    const kind = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    return [`${counts.get(kind)} ${kind}`, node];
  }));
}

function update(node, fresh) {
  if (node instanceof Text) {
    if (fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
    else node.data = fresh.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  for (const name of [...node.handlers, ...fresh.handlers]) node[name] = fresh[name];
  node.handlers = fresh.handlers;
  if (node.type === "checkbox") node.checked = fresh.checked;
  render(node, [...fresh.childNodes]);
  return node;
}

// Makes these very nodes the children of `parent`, and moves only those that are out of place.
function arrange(parent, nodes) {
  const focused = document.activeElement;
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) {
    if (!wanted.has(child)) child.remove();
  }
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

// A part of a page that shows `draw(...data)`.
function slot(draw) {
  const node = html("section");
  node.show = (...data) => render(node, draw(...data));
  return node;
}

// A grid of parts that have a state of their own. `show` takes [[key, data], ...], and each key keeps its part.
function gallery(makePart) {
  const node = html("div", { class: "gallery" });
  let parts = new Map();
  node.show = (items) => {
    parts = new Map(items.map(([key]) => [key, parts.get(key) ?? makePart()]));
    for (const [key, data] of items) parts.get(key).show(data);
    arrange(node, [...parts.values()]);
  };
  return node;
}

const badge = (word) => html("span", { class: `badge ${word}` }, word);
const heading = (text) => html("h2", {}, text);
const faint = (...text) => html("p", { class: "faint" }, text);
const warnings = (texts) =>
  html("div", { "data-key": "warnings" }, [...new Set(texts)].map((text) => html("p", { class: "warning" }, text)));
const button = (label, onclick, more = {}) =>
  html("button", { type: "button", "data-key": label, onclick, ...more }, label);
