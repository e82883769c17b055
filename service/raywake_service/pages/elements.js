// Builds elements. Whatever comes from a run enters the page as a text node, and never as markup.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const badge = (word) => html("span", { class: `badge ${word}` }, word);
const faint = (text) => html("p", { class: "faint" }, text);
const button = (label, onclick, more = {}) => html("button", { type: "button", onclick, ...more }, label);

function table(headings, rows, scrolls = false) {
  const row = (tag) => (cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  const parts = [html("thead", {}, row("th")(headings)), html("tbody", {}, rows.map(row("td")))];
  return html("div", { class: scrolls ? "table long" : "table" }, html("table", {}, parts));
}

function number(value) {
  if (value == null) return "-";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}

// A part of a page that is redrawn only when its data changes, so that a selection or a scroll position lasts.
function slot(draw) {
  const node = html("section");
  let shown;
  node.show = (...data) => {
    const text = JSON.stringify(data);
    if (text === shown) return;
    shown = text;
    node.replaceChildren();
    fill(node, {}, [draw(...data)]);
  };
  return node;
}
