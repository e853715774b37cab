"use strict";
// Builds elements and formats numbers. Text from a run reaches the page only as text nodes, never as markup.
const find = (selector) => document.querySelector(selector);
const distinct = (values) => [...new Set(values)];

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// A cell is a text, a node or a list of them. On a narrow screen, a stacked table repeats each heading in its cells.
function table(heads, rows, kind = "") {
  const names = heads.map((head) => head.textContent ?? head);
  const cell = (content, place) => html("td", { "data-head": names[place] }, html("div", {}, ...[content].flat()));
  return html(
    "table", { class: kind },
    html("thead", {}, html("tr", {}, ...heads.map((head) => html("th", { scope: "col" }, head)))),
    html("tbody", {}, ...rows.map((cells) => html("tr", {}, ...cells.map(cell)))),
  );
}

const counted = (number) => number.toLocaleString("en");
const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function short(value, digits = 4) {
  const size = Math.abs(value);
  if (size && (size < 0.01 || size >= 1e15)) return Number(value.toPrecision(digits)).toExponential();
  const power = size < 1e4 ? 0 : Math.floor(Math.log10(size) / 3);
  return Number((value / 1000 ** power).toPrecision(digits)) + ["", "k", "M", "B", "T"][power];
}

// Rounds a score to the first digit of its standard error, and to no fewer than two decimals.
function withError(value, stderr, digits) {
  if (value === null) return "not finite";
  if (stderr === undefined) return short(value, digits);
  if (Math.abs(value) >= 1e4) return `${short(value, 3)} ± ${short(stderr, 2)}`;
  const decimals = stderr ? Math.min(Math.max(-Math.floor(Math.log10(stderr)), 2), 8) : 2;
  return `${value.toFixed(decimals)} ± ${stderr.toFixed(decimals)}`;
}
