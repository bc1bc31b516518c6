"use strict";
// Elements, numbers, tables and calls to the server.
// Whatever comes from the server or the user is shown through textContent, never as markup.
const PARTS = ["head", "relation", "tail"];
const IDS = new Set(["id", "source", "target", "match", ...PARTS]); // columns that hold no quantities
const MOST_ROWS = 200;
const $ = (id) => document.getElementById(id);

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

function linkButton(text, onclick) {
  return make("button", { type: "button", className: "link", onclick }, text);
}

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// An id of 17 digits or more would be rounded as a number, and the server takes it as text too.
function parse(text) {
  const isLong = (value, source) => typeof value === "number" && /^-?\d{16,}$/.test(source ?? "");
  return JSON.parse(text, (_, value, context) => (isLong(value, context?.source) ? context.source : value));
}

function format(value) {
  const flat = (list) => list.replace(/\n\s*(?=])/, "").replace(/\[\n\s*/, "[").replace(/\n\s*/g, " ");
  return JSON.stringify(value, null, 2).replace(/\[\n(?:\s*(?:"(?:[^"\\]|\\.)*"|[-\w.+]+),?\n)+\s*]/g, flat);
}

async function call(path, body) {
  const headers = $("token").value ? { Authorization: `Bearer ${$("token").value.trim()}` } : {};
  try {
    const options = body === undefined ? { headers } : { method: "POST", body, headers };
    const response = await fetch(path, options);
    return { status: response.status, value: parse(await response.text()) };
  } catch (error) {
    return { status: 0, value: { error: `No answer from the server: ${error.message}` } };
  }
}

// Four digits that matter, or the whole number. A year gets no comma.
function short(value) {
  if (value === null || value === undefined) return "-";
  if (Array.isArray(value)) return value.map(short).join(", ");
  if (typeof value !== "number") return String(value);
  if (value && Math.abs(value) < 1e-6) return value.toExponential(1);
  const digits = Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return value.toLocaleString("en", { ...digits, useGrouping: "min2" });
}

function called(id, name) {
  return name ? `${name} (${id})` : String(id);
}

// The first `most` of the items, and a button that says how many there are and shows the rest.
function some(items, most, what, parent, draw) {
  parent.append(...items.slice(0, most).map(draw));
  if (items.length <= most) return null;
  const rest = () => (parent.append(...items.slice(most).map((item, at) => draw(item, most + at))), note.remove());
  const note = make("p", { className: "note" }, `The first ${short(most)} of ${items.length.toLocaleString("en")} ${what}. `);
  note.append(linkButton("Show all", rest));
  return note;
}

// `bars` names a column to draw, and `action` gives a row's button. On a narrow screen, a wide table's rows are cards.
function table(rows, { bars, action, ids = [] } = {}) {
  const names = [...new Set(rows.flatMap(Object.keys))], body = make("tbody");
  // An effect has a sign. Of scores only the differences mean something.
  const values = rows.map((row) => row[bars] ?? 0), extreme = (pick) => values.reduce((a, b) => pick(a, b), 0);
  const floor = bars === "score" ? 1.1 * extreme(Math.min) : 0, most = Math.max(extreme(Math.max) - floor, -extreme(Math.min)) || 1;
  const cell = (row, name) => {
    const value = row[name], isId = (IDS.has(name) || ids.includes(name)) && value !== null && value !== undefined;
    const element = make("td", { className: !isId && typeof value === "number" ? "number" : "" });
    element.dataset.name = name;
    element.append(isId ? String(value) : value === undefined ? "" : short(value));
    if (name === bars) {
      element.append(make("div", { className: value < floor ? "bar below" : "bar" }));
      element.lastChild.style.width = `${(100 * Math.abs(value - floor)) / most}%`;
    }
    return element;
  };
  const line = (row, at) =>
    make("tr", {}, ...names.map((name) => cell(row, name)), action && make("td", { className: "action" }, action(at)));
  const header = make("tr", {}, ...names.map((name) => make("th", {}, name.replaceAll("_", " "))), action && make("th"));
  const note = some(rows, MOST_ROWS, "rows", body, line), width = names.length + Boolean(action);
  const className = width > 7 ? "wide widest" : width > 4 ? "wide" : "";
  return make("div", {}, make("table", { className }, make("thead", {}, header), body), note);
}
