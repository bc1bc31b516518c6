"use strict";
// Whatever comes from the server or the user is shown through textContent, never as markup.
const ROUTES = {
  predict: ["Predict", "The model's prediction for each query."],
  explain: ["Explain", "The columns, features and rows behind a prediction, each with its effect."],
  links: ["Links", "The likeliest new links of each node."],
  complete: ["Complete", "Leave one part blank to find it, or give all three to score the triple."],
  similar: ["Similar", "The nearest neighbours among the embeddings."],
  embed: ["Embed", "The vector that the model holds for each id."],
};
const FORMS = { ids: "by id", nodes: "a new node", edges: "a pair", triples: "a triple" };
const PARTS = ["head", "relation", "tail"];
const MOST_ROWS = 200;
const $ = (id) => document.getElementById(id);
let model, route, latest = 0;

function make(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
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

async function connect() {
  const { status, value } = await call("v1/model");
  $("login").hidden = status !== 401;
  $("notice").hidden = status === 200 || (status === 401 && !$("token").value);
  $("notice").textContent = status === 401 ? "That is not this server's token." : value.error;
  if (status === 503) setTimeout(connect, 1000);
  if (status !== 200) return;
  model = value;
  document.title = `${model.name} - graphmill`;
  $("name").textContent = model.name;
  $("summary").textContent = model.summary;
  const counted = model.types.filter((type) => type.count !== null);
  const facts = counted.map((type) => make("span", `${type.name}: ${type.count.toLocaleString("en")}`));
  $("facts").replaceChildren(...facts, make("span", `version ${model.version}`, { id: "version" }));
  const routes = Object.keys(model.examples);
  const tab = (name) => make("button", ROUTES[name][0], { type: "button", name, onclick: () => choose(name) });
  $("routes").replaceChildren(...routes.map(tab));
  $("main").hidden = false;
  choose(routes[0]);
}

function choose(name) {
  route = name;
  for (const tab of $("routes").children) tab.ariaCurrent = tab.name === name ? "true" : null;
  $("about").textContent = ROUTES[name][1];
  $("target").textContent = `POST /v1/${name}`;
  const byForm = new Map([...model.examples[name]].reverse().map((example) => [Object.keys(example)[0], example]));
  const forms = Object.keys(FORMS).filter((form) => byForm.has(form));
  const link = (form) => make("button", FORMS[form], { type: "button", onclick: () => load(byForm.get(form)) });
  $("examples").replaceChildren(...(forms.length > 1 ? forms.map(link) : []));
  load(byForm.get(forms[0]));
}

function load(example) {
  $("body").value = format(example);
  showFields();
  send();
}

function request() {
  try {
    return Object(parse($("body").value));
  } catch {
    return {};
  }
}

// The usual parts of the request as plain inputs, which rewrite its JSON.
function showFields() {
  const fields = [], now = request();
  const field = (name, label, value, write, className = "") => {
    const input = make("input", "", { name, value: value ?? "", autocomplete: "off" });
    input.oninput = () => {
      const changed = request();
      write(changed, input.value);
      $("body").value = format(changed);
    };
    fields.push(make("label", label, { className }));
    fields.at(-1).append(input);
  };
  const split = (text) => text.split(",").map((id) => id.trim()).filter(Boolean);
  if (Array.isArray(now.ids) && !now.ids.some((id) => String(id).includes(","))) {
    field("ids", "Ids, with commas between", now.ids.join(", "), (to, text) => (to.ids = split(text)));
  }
  for (const [list, parts] of [["triples", PARTS], ["edges", ["source", "target"]]]) {
    for (const part of now[list]?.[0] ? parts : []) {
      const label = part[0].toUpperCase() + part.slice(1);
      field(part, label, now[list][0][part], (to, text) => (to[list][0][part] = text || undefined));
    }
  }
  if (now.ids && ["predict", "explain"].includes(route) && model.examples.predict.some((example) => "at" in example)) {
    field("at", "At (blank for the end)", now.at, (to, text) => (to.at = text.trim() || undefined));
  }
  if (!["predict", "embed"].includes(route)) {
    field("k", "How many", now.k ?? 10, (to, text) => (to.k = Number(text) || undefined), "narrow");
  }
  $("fields").replaceChildren(...fields);
}

async function send() {
  const body = $("body").value, started = performance.now(), number = ++latest;
  $("status").textContent = "waiting";
  const { status, value } = await call(`v1/${route}`, body);
  if (number !== latest) return;
  const notes = [status, `${(performance.now() - started).toFixed(0)} ms`, ...(value.exact === false ? ["approximate"] : [])];
  $("status").textContent = notes.join(" · ");
  if (status === 200) $("version").textContent = `version ${value.version}`;
  $("answer").replaceChildren(...(status === 200 ? answer(value) : [make("p", value.error, { className: "error" })]));
  $("raw").textContent = format(value);
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const token = $("token").value ? ' -H "Authorization: Bearer $GRAPHMILL_TOKEN"' : "";
  const url = new URL(`v1/${route}`, location).href;
  $("curl").textContent = `curl ${quote(url)}${token} --json ${quote(body.replace(/\n\s*/g, " "))}`;
}

function answer(value) {
  const parts = value.predictions?.length ? [table(value.predictions)] : [];
  for (const { id, time, effect_on, columns, features, rows, ...prediction } of value.explanations ?? []) {
    const cells = (row) => Object.entries(row.cells).filter(([, cell]) => cell !== null).map(([name, cell]) => `${name} ${short(cell)}`);
    const lists = [
      columns,
      features.map(({ feature, value, effect }) => ({ feature, value: value ?? "-", effect })),
      rows.map((row) => ({ row: `${row.table} ${row.id}: ${cells(row).join(", ")}`, effect: row.effect })),
    ];
    parts.push(make("h3", time ? `${id} at ${time}` : id), table([prediction]), make("p", `Effects are on ${effect_on}.`));
    parts.push(...lists.filter((list) => list.length).map((list) => table(list)));
  }
  for (const { id, embedding } of (value.embeddings ?? []).slice(0, 20)) {
    parts.push(make("h3", id), strip(embedding), make("p", `${embedding.length} numbers: ${embedding.slice(0, 5).map(short).join(", ")}, …`));
  }
  for (const result of (value.results ?? []).slice(0, 20)) {
    parts.push(make("h3", "id" in result ? result.id : PARTS.map((part) => result[part] ?? "?").join("  →  ")));
    if (typeof result.score === "number") parts.push(table([{ score: result.score }]));
    else if (!result.matches.length) parts.push(make("p", "No candidate is left."));
    else parts.push(table(result.matches.map((match, at) => ({ rank: at + 1, ...match })), true));
  }
  if (value.unknown) parts.push(make("p", `Not known: ${value.unknown.join(", ")}`));
  return parts.length ? parts : [make("p", "Nothing was asked.")];
}

function short(value) {
  return typeof value === "number" && !Number.isInteger(value) ? value.toPrecision(4) : String(value);
}

function table(rows, withBars = false) {
  const element = make("table"), names = Object.keys(rows[0]), scores = rows.map((row) => row.score);
  const low = Math.min(0, 1.1 * Math.min(...scores)), span = Math.max(...scores) - low || 1;
  element.insertRow().append(...[...names, ...(withBars ? [""] : [])].map((name) => make("th", name)));
  for (const row of rows.slice(0, MOST_ROWS)) {
    const line = element.insertRow();
    line.append(...names.map((name) => make("td", short(row[name]), { className: typeof row[name] })));
    if (withBars) {
      const bar = line.insertCell().appendChild(make("div", "", { className: "bar" }));
      bar.style.width = `${(100 * (row.score - low)) / span}%`;
    }
  }
  return element;
}

function strip(vector) {
  const element = make("div", "", { className: "strip" }), shown = vector.slice(0, 256);
  const most = Math.max(...shown.map(Math.abs)) || 1;
  for (const value of shown) {
    const bar = element.appendChild(make("span", "", { className: value < 0 ? "below" : "" }));
    bar.style.height = `${(50 * Math.abs(value)) / most}%`;
    bar.style.translate = `0 ${value < 0 ? 50 : -50}%`;
  }
  return element;
}

$("login").onsubmit = (event) => (event.preventDefault(), connect());
$("query").onsubmit = (event) => (event.preventDefault(), send());
$("body").oninput = showFields;
connect();
