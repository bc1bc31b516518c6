// The model, the tabs, and the way of a request.
const ROUTES = {
  predict: ["Predict", "The model's prediction for each query."],
  explain: ["Explain", "What lies behind an answer."],
  links: ["Links", "The likeliest new links of each node."],
  complete: ["Complete", "Leave one part blank to find it, or give all three to score the triple."],
  similar: ["Similar", "The nearest neighbours among the embeddings."],
  embed: ["Embed", "The vector that the model holds for each id."],
};
const KINDS = { ids: "By id", triples: "A triple", edges: "A pair", nodes: "A new node", graphs: "A new graph" };
const FOLLOW_MS = 2000;
const tabs = {}; // by route: its requests by kind, which of them is shown, and its last answer
const typedIds = {}; // by type. A tab that the user has not changed starts with them.
let model, tab, timer;

const kindOf = (request) => Object.keys(KINDS).find((kind) => request[kind]);
const exampleOf = (route, kind) => model.examples[route]?.find((example) => kind in example);
const request = () => tab.requests[tab.kind];
const typeOfIds = () => request().type ?? model.forms[tab.route].types.ids[0];

// It goes on asking, since a stream publishes versions and a server may be started again with another run.
async function follow() {
  clearTimeout(timer);
  const { status, value } = document.hidden && model ? { status: 200, value: model } : await call("v1/model");
  clearTimeout(timer);
  $("login").hidden = status !== 401;
  $("notice").hidden = status === 200 || (status === 401 && !$("token").value);
  $("notice").textContent = status === 401 ? "That is not this server's token." : value.error;
  if (status !== 401) timer = setTimeout(follow, FOLLOW_MS);
  if (status === 200 && JSON.stringify(value) !== JSON.stringify(model)) showModel(value);
}

function showModel(described) {
  const outline = (one) => JSON.stringify([one?.name, one?.summary, one?.forms]), isOther = outline(described) !== outline(model);
  model = described;
  document.title = `${model.name} - graphmill`;
  $("name").textContent = model.name;
  $("summary").textContent = model.summary;
  const counted = model.types.filter((type) => type.count !== null);
  const facts = counted.map((type) => make("span", {}, `${type.name}: ${type.count.toLocaleString("en")}`));
  $("facts").replaceChildren(...facts, make("span", { id: "version" }, `version ${model.version}`));
  $("main").hidden = false;
  if (isOther) {
    const routes = Object.keys(model.examples), button = (name) => make("button", { type: "button", name, onclick: () => choose(name) }, ROUTES[name][0]);
    for (const [route, own] of Object.entries(tabs)) if (!own.isEdited || !exampleOf(route, own.kind)) delete tabs[route];
    $("routes").replaceChildren(...routes.map(button));
    choose(routes.includes(tab?.route) ? tab.route : routes[0]);
  }
  markStale();
}

function choose(route, kind) {
  const kinds = [...new Set(model.examples[route].map(kindOf))];
  tab = tabs[route] ??= { route, kind: kinds[0], requests: {}, sent: 0 };
  let isNew = !tab.shown || (kind !== undefined && kind !== tab.kind);
  tab.kind = kind ?? tab.kind;
  tab.requests[tab.kind] ??= structuredClone(exampleOf(route, tab.kind));
  const typed = typedIds[typeOfIds()];
  if (!tab.isEdited && request().ids && typed && format(typed) !== format(request().ids)) [request().ids, isNew] = [[...typed], true];
  for (const button of $("routes").children) button.ariaCurrent = button.name === route ? "true" : null;
  $("about").textContent = ROUTES[route][1];
  $("target").textContent = `POST /v1/${route}`;
  const button = (one) => Object.assign(linkButton(KINDS[one], () => choose(route, one)), { ariaPressed: one === tab.kind });
  $("kinds").replaceChildren(...(kinds.length > 1 ? kinds.map(button) : []));
  $("json").open ||= tab.kind === "graphs";
  showFields();
  showRequest();
  if (isNew) send();
  else showAnswer();
}

function showFields() {
  const form = model.forms[tab.route], names = Object.keys(OPTIONS).filter((name) => name in form.options);
  const options = (isMain) => names.filter((name) => MAIN_OPTIONS.includes(name) === isMain).map((name) => optionField(request(), form, name));
  $("fields").replaceChildren(...queryFields(request(), form, exampleOf(tab.route, tab.kind), retype), ...options(true));
  $("options").replaceChildren(...options(false));
}

// The ids of one type mean nothing in another, so it takes those typed for that one, or its first.
async function retype(type) {
  const own = request();
  Object.assign(own, { type, ids: typedIds[type] ?? [] });
  if (!own.ids.length) own.ids = (await call("v1/suggest", JSON.stringify({ type, k: 1 }))).value.suggestions?.map((one) => one.id) ?? [];
  if (own === request()) showFields(), showRequest();
}

function showRequest(text = tab.unparsed ?? format(request())) {
  const quote = (words) => `'${words.replaceAll("'", "'\\''")}'`;
  const token = $("token").value ? ' -H "Authorization: Bearer $GRAPHMILL_TOKEN"' : "";
  if ($("body").value !== text) $("body").value = text;
  $("curl").textContent = `curl ${quote(new URL(`v1/${tab.route}`, location).href)}${token} --json ${quote(text.replace(/\n\s*/g, " "))}`;
}

function edited(event) {
  Object.assign(tab, { isEdited: true, unparsed: undefined });
  if (event?.target === $("body")) {
    try {
      tab.requests[tab.kind] = Object(parse($("body").value));
    } catch {
      tab.unparsed = $("body").value; // It is sent as it is, and the server says what is wrong.
    }
    showFields();
  }
  if (Array.isArray(request().ids) && request().ids.length) typedIds[typeOfIds()] = request().ids;
  showRequest(event?.target === $("body") ? $("body").value : undefined);
}

async function send() {
  const own = tab, body = $("body").value, asked = structuredClone(request()), started = performance.now(), number = ++own.sent;
  own.shown = { view: own.shown?.view ?? make("div"), status: "waiting" };
  showAnswer();
  const { status, value } = await call(`v1/${own.route}`, body);
  if (number !== own.sent) return;
  const notes = [status, `${(performance.now() - started).toFixed(0)} ms`, ...(value.exact === false ? ["approximate"] : [])];
  const view = status === 200 ? answerView(value, asked, (query) => whyButton(own.route, query, asked.at)) : errorView(value);
  own.shown = { view, value, status: notes.join(" · ") };
  if (status === 401 || (status === 200 && value.version !== model.version)) await follow();
  if (own === tab) showAnswer();
  view.querySelector(".action button")?.click();
}

function showAnswer() {
  const { view, value, status } = tab.shown;
  $("status").textContent = status;
  $("answer").replaceChildren(view);
  $("raw").textContent = value ? format(value) : "";
  $("download").hidden = !value || "error" in value;
  markStale();
}

function markStale() {
  $("stale").hidden = [undefined, model.version].includes(tab.shown?.value?.version);
}

// With the ways out: the nearest ids, and for one that holds commas, its parts.
function errorView({ error, unknown = [], nearest = [] }) {
  const wrong = String(unknown[0]), isWrong = (value) => typeof value !== "object" && String(value) === wrong;
  const replace = (ids) => {
    const within = (value, key) => {
      if (Array.isArray(value)) return value.flatMap((one) => (isWrong(one) && key !== "where" ? ids : [within(one)]));
      if (!value || typeof value !== "object") return IDS.has(key) && isWrong(value) ? ids[0] : value;
      return Object.fromEntries(Object.entries(value).map(([name, one]) => [name, ["features", "active"].includes(name) ? one : within(one, name)]));
    };
    tab.requests[tab.kind] = within(request());
    edited(), showFields(), send();
  };
  const ways = nearest.map((one) => linkButton(`Use ${called(one.id, one.name)}`, () => replace([one.id])));
  const pieces = lines(wrong.replaceAll(",", "\n")).map((piece) => piece.trim());
  if (pieces.length > 1 && request().ids?.some(isWrong)) ways.push(linkButton(`Take it as ${pieces.length} ids`, () => replace(pieces)));
  return make("div", {}, make("p", { className: "error" }, error), make("div", { className: "row" }, ...ways));
}

// It opens the explanation in a row of its own, under the answer's.
function whyButton(route, query, at) {
  const kind = query && kindOf(query);
  if (route === "similar" || !kind || !exampleOf("explain", kind)) return null;
  let opened;
  const button = linkButton("Why?", async () => {
    button.ariaExpanded = !opened;
    if (opened) return void (opened = opened.remove());
    const row = button.closest("tr"), cell = make("td", { colSpan: row.cells.length }, make("p", {}, "Explaining…"));
    row.after((opened = make("tr", { className: "why" }, cell)));
    const { status, value } = await call("v1/explain", JSON.stringify({ ...query, at, k: Math.min(10, model.limits.max_k) }));
    cell.replaceChildren(status === 200 ? explanationView(value.explanations[0], true) : make("p", { className: "note" }, `No explanation: ${value.error}`));
  });
  return Object.assign(button, { ariaExpanded: false });
}

$("login").onsubmit = (event) => (event.preventDefault(), follow());
$("query").onsubmit = (event) => (event.preventDefault(), document.activeElement.blur(), send());
$("query").addEventListener("input", edited);
$("query").addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && $("query").requestSubmit());
$("download").onclick = () => download(`${model.name}-${tab.route}.csv`, csvRows(tab.shown.value));
follow();
