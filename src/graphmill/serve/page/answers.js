// An answer as tables, and as a CSV file.
const MOST_LISTS = 20;

const tripleText = (triple) => PARTS.map((part) => called(triple[part] ?? "?", triple[`${part}_name`])).join(" → ");

// A whole number among predictions is a class or an id. Only a regression's, which has no score, is a quantity.
const labelColumns = (row) => ("score" in row ? ["prediction"] : []);

// `why(request)` gives a button that explains one answer, or null where the model cannot.
function answerView(value, request, why) {
  const parts = [], list = (items, what, draw) => {
    parts.push(make("div"));
    parts.push(some(items ?? [], MOST_LISTS, what, parts.at(-1), draw));
  };
  const withWhy = (explained) => (why(explained(0)) ? (at) => why(explained(at)) : null);
  if (value.predictions?.length) {
    const rows = value.predictions, pair = (row) => ({ edges: [{ source: row.source, target: row.target }] });
    const explained = (at) => (request.ids ? { ids: [rows[at].id] } : request.edges ? pair(rows[at]) : null);
    parts.push(table(rows, { action: withWhy(explained), ids: labelColumns(rows[0]) }));
  }
  list(value.explanations, "explanations", (found) => explanationView(found, false));
  list(value.embeddings, "embeddings", embeddingView);
  list(value.results, "lists", (result) => {
    const isTriple = !("id" in result), title = make("h3", {}, isTriple ? tripleText(result) : String(result.id));
    const explained = (at) => {
      const answer = result.matches[at]?.id;
      if (isTriple) return { triples: [Object.fromEntries(PARTS.map((part) => [part, result[part] ?? answer]))] };
      return request.ids && !value.unknown?.includes(result.id) ? { edges: [{ source: result.id, target: answer }] } : null;
    };
    const isScored = typeof result.score === "number";
    const rows = isScored ? [{ score: result.score }] : result.matches.map((match, at) => ({ rank: at + 1, ...match }));
    const options = { bars: isScored ? null : "score", action: rows.length ? withWhy(explained) : null };
    return make("div", {}, title, rows.length ? table(rows, options) : make("p", {}, "No candidate is left."));
  });
  if (value.unknown) parts.push(make("p", { className: "note" }, `Not known: ${value.unknown.join("; ")}`));
  const view = make("div", {}, ...parts);
  return view.textContent ? view : make("p", {}, "Nothing was asked.");
}

function embeddingView({ id, embedding }) {
  const most = embedding.reduce((a, b) => Math.max(a, Math.abs(b)), 0) || 1;
  const strip = shape("svg", { class: "strip", viewBox: `0 -1 ${embedding.length} 2`, preserveAspectRatio: "none" });
  embedding.forEach((value, x) => {
    const height = Math.abs(value) / most;
    strip.append(shape("rect", { x, y: value < 0 ? 0 : -height, width: 1, height, class: value < 0 ? "below" : "" }));
  });
  const start = embedding.slice(0, 5).map(short).join(", ") + (embedding.length > 5 ? ", …" : "");
  return make("div", {}, make("h3", {}, String(id)), strip, make("p", {}, `${short(embedding.length)} numbers: ${start}`));
}

// Every row of the answer, with all the digits.
function csvRows(value) {
  const matches = ({ matches, score, ...query }) => {
    const missing = "id" in query ? "match" : PARTS.find((part) => query[part] === null);
    return missing ? matches.map(({ id, ...rest }, at) => ({ ...query, rank: at + 1, [missing]: id, ...rest })) : [{ ...query, score }];
  };
  const numbered = ({ id, embedding }) => ({ id, ...Object.fromEntries(embedding.map((number, at) => [`dim_${at}`, number])) });
  return [
    ...(value.predictions ?? []),
    ...(value.results ?? []).flatMap(matches),
    ...(value.embeddings ?? []).map(numbered),
    ...(value.explanations ?? []).flatMap(explanationRows),
  ];
}

// As in the files of `graphmill predict`, an apostrophe keeps text from running as a formula in a spreadsheet.
function csvCell(value) {
  let text = Array.isArray(value) ? value.join(";") : String(value ?? "");
  const isFormula = /^'*([\t\r]|[ \t\r\n"]*([=@]|[+-].))/s.test(text);
  const isNumber = /^'*[ \t\r\n"]*[+-][$€£]?([0-9][0-9.,]*|[.,][0-9]+)([eE][+-]?[0-9]+)?%?[ \t\r\n"]*$/.test(text);
  if (isFormula && !isNumber) text = `'${text}`;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function download(name, rows) {
  const names = [...new Set(rows.flatMap(Object.keys))];
  const text = [names, ...rows.map((row) => names.map((column) => row[column]))].map((row) => `${row.map(csvCell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", ...text], { type: "text/csv" })); // Excel needs the mark for UTF-8.
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
