// The inputs of a request. Each writes into the request's object, of which the JSON is only another view.
const OPTIONS = {
  k: ["How many", "number"],
  at: ["As of (blank for the latest)", "text"],
  similarity: ["Similarity", "choice"],
  candidate_type: ["Only this type of entity", "choice"],
  exclude_known: ["Leave out what is known", "flag"],
  keep_known: ["Keep links that exist", "flag"],
  skip_unknown: ["Pass over unknown ids", "flag"],
  exact: ["Exact search, without the index", "flag"],
  where: ["Conditions such as stock>0, one a line", "lines"],
  candidates: ["Choose only among these, one a line", "lines"],
};
const MAIN_OPTIONS = ["k", "at"];
const SUGGESTED = 8, TYPING_MS = 120;
let lists = 0;

const lines = (text) => text.split(/\r?\n/).filter((line) => line.trim());
const capitalised = (name) => name[0].toUpperCase() + name.slice(1);

function field(label, input, className = "") {
  return make("label", { className }, make("span", {}, label), input);
}

function textInput(name, value, write, properties = {}) {
  const input = make("input", { name, value: value ?? "", autocomplete: "off", spellcheck: false, ...properties });
  input.setAttribute("autocapitalize", "off");
  input.addEventListener("input", () => write(input.value));
  return input;
}

// One value a line, so that a value may hold commas and a column of a spreadsheet can be pasted.
function linesInput(name, values, write) {
  const input = make("textarea", { name, value: (values ?? []).join("\n"), spellcheck: false });
  const fit = () => (input.rows = Math.min(8, Math.max(2, input.value.split("\n").length)));
  input.setAttribute("autocapitalize", "off");
  input.addEventListener("input", () => (fit(), write(lines(input.value))));
  return fit(), input;
}

function choiceInput(name, values, value, write) {
  const select = make("select", { name }, ...values.map((one) => make("option", {}, one === undefined ? "any" : String(one))));
  select.selectedIndex = Math.max(0, values.indexOf(value));
  select.addEventListener("input", () => write(values[select.selectedIndex]));
  return select;
}

// A list under the input of the ids of `type()` that match what is typed: in a textarea, on the cursor's line.
function suggesting(input, type) {
  const list = make("ul", { id: `suggestions-${++lists}`, role: "listbox", hidden: true });
  let timer, asked = 0, found = [], active = -1;
  const span = () => {
    const { value, selectionStart: at } = input, end = value.indexOf("\n", at);
    return [at ? value.lastIndexOf("\n", at - 1) + 1 : 0, end < 0 ? value.length : end];
  };
  const show = (suggestions, index = -1) => {
    [found, active] = [suggestions, index];
    const item = (one, at) =>
      make("li", { id: `${list.id}-${at}`, role: "option", ariaSelected: at === active, onclick: () => take(one) }, called(one.id, one.name));
    list.replaceChildren(...found.map(item));
    list.hidden = !found.length;
    input.ariaExpanded = !list.hidden;
    input.setAttribute("aria-activedescendant", list.children[active]?.id ?? "");
  };
  const close = () => (clearTimeout(timer), asked++, show([]));
  const take = (one) => {
    input.setRangeText(String(one.id), ...span(), "end");
    input.dispatchEvent(new Event("input", { bubbles: true }));
    close();
  };
  const ask = async () => {
    const number = ++asked, text = input.value.slice(...span()).slice(0, 200);
    const { status, value } = await call("v1/suggest", JSON.stringify({ text, type: type(), k: SUGGESTED }));
    if (number === asked && status === 200 && document.activeElement === input) show(value.suggestions);
  };
  Object.assign(input, { role: "combobox", ariaAutoComplete: "list", ariaExpanded: false, onblur: close });
  input.setAttribute("aria-controls", list.id);
  input.addEventListener("input", () => (clearTimeout(timer), (active = -1), (timer = setTimeout(ask, TYPING_MS))));
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && found.length) show(found, (Math.max(active, step < 0 ? 0 : -1) + step + found.length) % found.length);
    else if (event.key === "Enter" && active >= 0) take(found[active]);
    else return void (["Escape", "Enter"].includes(event.key) && close());
    event.preventDefault();
  };
  list.onmousedown = (event) => event.preventDefault(); // The input keeps the focus, and so the list stays.
  return make("div", { className: "suggesting" }, input, list);
}

// The fields of the queries. `form` is the route's, of /v1/model, and `retype` changes the type of the ids.
function queryFields(request, form, example, retype) {
  const fields = [], types = form.types.ids, typeOfIds = () => request.type ?? types[0];
  if (Array.isArray(request.ids)) {
    if (types.length > 1) fields.push(field("Type", choiceInput("type", types, typeOfIds(), retype), "narrow"));
    const input = linesInput("ids", request.ids, (ids) => (request.ids = ids));
    fields.push(field(types.length > 1 ? "Ids, one a line" : `Ids of ${types[0]}, one a line`, suggesting(input, typeOfIds), "whole"));
  }
  if (request.graphs) fields.push(make("p", { className: "note whole" }, "Write the graph's nodes and edges in the JSON below."));
  for (const [kind, parts] of [["triples", PARTS], ["edges", ["source", "target"]], ["nodes", []]]) {
    const first = request[kind]?.[0];
    if (!first || typeof first !== "object") continue;
    for (const part of parts) {
      const input = textInput(part, first[part], (text) => (first[part] = text.trim() ? text : undefined));
      fields.push(field(capitalised(part), suggesting(input, () => form.types[part]?.[0])));
    }
    fields.push(...featureFields(first), ...(kind === "nodes" ? neighborFields(first, form, example) : []));
    const more = request[kind].length - 1;
    if (more) fields.push(make("p", { className: "note whole" }, `The request's JSON has ${short(more)} more.`));
  }
  return fields;
}

// A table's columns by name, a vector, or the places of a sparse vector's ones.
function featureFields(item) {
  const numbers = (text) => text.split(/[\s,]+/).filter(Boolean).map((word) => (Number.isFinite(+word) ? +word : word));
  const vector = (holder, name, label) =>
    field(label, textInput(name, holder[name].join(" "), (text) => (holder[name] = numbers(text))), "whole");
  if (Array.isArray(item.active)) return [vector(item, "active", "The features that are 1, counted from 0")];
  if (Array.isArray(item.features)) return [vector(item, "features", "Features, with spaces between")];
  return Object.entries(item.features ?? {}).map(([name, value]) => {
    if (Array.isArray(value)) return vector(item.features, name, name);
    return field(name, textInput(name, value, (text) => (item.features[name] = text.trim() || null)));
  });
}

// A list for each type of edge into the node. The example has one neighbour of each, whose other fields are kept.
function neighborFields(node, form, example) {
  const typeOf = (one) => one?.edge_type, idOf = (one) => (typeof one === "object" ? one?.id : one);
  return (example?.nodes?.[0].neighbors ?? []).map((usual, at) => {
    const all = () => (Array.isArray(node.neighbors) ? node.neighbors : []), isOwn = (one) => typeOf(one) === typeOf(usual);
    const write = (ids) => {
      const entry = (id) => all().find((one) => isOwn(one) && String(idOf(one)) === id) ?? (typeof usual === "object" ? { ...usual, id } : id);
      node.neighbors = [...all().filter((one) => !isOwn(one)), ...ids.map(entry)];
    };
    const input = linesInput("neighbors", all().filter(isOwn).map(idOf), write);
    const label = `Its neighbours${typeOf(usual) ? ` by ${typeOf(usual)}` : ""}, one a line`;
    return field(label, suggesting(input, () => form.types.neighbors[at]), "whole");
  });
}

function optionField(request, form, name) {
  const [label, kind] = OPTIONS[name], write = (value) => (request[name] = value);
  if (kind === "flag") {
    const box = make("input", { type: "checkbox", name, checked: request[name] === true });
    box.addEventListener("input", () => write(box.checked || undefined));
    return make("label", { className: "flag" }, box, label);
  }
  if (kind === "choice") {
    const values = [...(name === "similarity" ? [] : [undefined]), ...form.options[name]];
    return field(label, choiceInput(name, values, request[name], write));
  }
  if (kind === "lines") {
    const listed = Array.isArray(request[name]) ? request[name] : [];
    const input = linesInput(name, listed, (values) => write(values.length ? values : undefined));
    const asksRelation = () => request.triples?.[0] && request.triples[0].relation === undefined;
    const type = () => (asksRelation() ? form.types.relation[0] : request.type ?? (form.types.candidates ?? form.types.ids)[0]);
    return field(label, name === "candidates" ? suggesting(input, type) : input, "whole");
  }
  if (kind === "number") {
    const input = textInput(name, request[name] ?? 10, (text) => write(Number(text) || undefined), { type: "number", min: 1 });
    return field(label, input, "narrow");
  }
  return field(label, textInput(name, request[name], (text) => write(text.trim() || undefined)));
}
