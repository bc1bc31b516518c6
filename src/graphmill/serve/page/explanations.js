// An explanation of any model: a picture of the neighbours behind the answer, and tables of what counted.
const MOST_NEIGHBOURS = 8;

// Under an answer's row it is brief: that has the figures, and the next rows should stay in sight.
function explanationView(found, isBrief) {
  const paths = pathsOf(found), rows = found.rows ?? [], lists = Object.values(listsOf(found)).filter((list) => list.length);
  const subject = found.triple ? tripleText(found.triple) : `${found.id}${found.time ? ` at ${found.time}` : ""}`;
  const answer = labelColumns(found).length ? found.prediction : short(found.prediction);
  const figures = ["rank", "probability" in found ? "probability" : "score"].filter((name) => typeof found[name] === "number");
  const ends = found.triple
    ? ["head", "tail"].map((part) => called(found.triple[part], found.triple[`${part}_name`]))
    : [String(found.id), called(found.prediction, found.prediction_name)];
  const drawn = (list) => table(list, { bars: ["effect", "confidence", "similarity"].find((name) => name in list[0]) });
  return make(
    "div",
    { className: "explanation" },
    make("h3", {}, found.triple ? subject : `${subject}: ${called(answer, found.prediction_name)}`),
    make("p", {}, [
      !isBrief && figures.length && `${capitalised(figures.map((name) => `${name} ${short(found[name])}`).join(", "))}.`,
      found.known && "The graph has this triple. It is explained as if it were missing.",
      found.effect_on && `Effects are on ${found.effect_on}: blue raises it, and orange lowers it.`,
    ].filter(Boolean).join(" ")),
    paths.length > 0 && pathsPicture(...ends, paths),
    rows.length > 0 && neighboursPicture(String(found.id), rows),
    !paths.length && !rows.length && make("p", { className: "note" }, "No neighbour accounts for this answer."),
    lists.length > 0 && make("details", { open: !isBrief || !(paths.length || rows.length) }, make("summary", {}, "All that counted"), ...lists.map(drawn)),
  );
}

function listsOf(found) {
  const cells = (row) => Object.entries(row.cells).filter(([, cell]) => cell !== null).map(([name, cell]) => `${name} ${short(cell)}`);
  const known = (line) => ("head" in line ? tripleText(line) : `${line.source} → ${line.target}`);
  const fact = (one) => tripleText(one) + (one.time ? ` (${one.time})` : "");
  return {
    column: found.columns ?? [],
    feature: (found.features ?? []).map(({ feature, value, effect }) => ({ feature, value, effect })),
    row: (found.rows ?? []).map((row) => ({ row: [`${row.table} ${row.id}`, ...cells(row)].join(", "), effect: row.effect })),
    path: (found.paths ?? []).map(({ path, rule, confidence }) => ({ path: path.map(fact).join("; "), rule, confidence })),
    support: (found.support ?? []).map((line) => ({ known_and_alike: known(line), similarity: line.similarity })),
  };
}

function explanationRows(found) {
  const about = found.triple ? Object.fromEntries(PARTS.map((part) => [part, found.triple[part]])) : { id: found.id };
  return Object.entries(listsOf(found)).flatMap(([kind, list]) =>
    list.map((line) => {
      const [[, name], ...rest] = Object.entries(line);
      return { ...about, kind, name, ...Object.fromEntries(rest) };
    }),
  );
}

// From the query down to its answer: the labels of the edges, and the nodes between. A null edge is not there.
function pathsOf(found) {
  const named = (fact, part) => fact[`${part}_name`] ?? String(fact[part]), alike = (line) => `similar, ${short(line.similarity)}`;
  const ofRule = ({ path }) => {
    const edges = [], nodes = [], { head, tail } = found.triple;
    let at = head;
    for (const fact of path) {
      if (fact.head !== at && fact.tail !== at) {
        const isDown = fact.tail === tail; // a rule about the tail alone
        return { edges: [null, `${named(fact, "relation")} ${isDown ? "↓" : "↑"}`], nodes: [named(fact, isDown ? "head" : "tail")] };
      }
      const next = fact.head === at ? "tail" : "head";
      edges.push(`${named(fact, "relation")} ${next === "tail" ? "↓" : "↑"}`);
      nodes.push(named(fact, next));
      at = fact[next];
    }
    return at === tail ? { edges, nodes: nodes.slice(0, -1) } : { edges: [...edges, null], nodes };
  };
  const ofSupport = (line) => {
    if (!("head" in line)) return { edges: ["linked", alike(line)], nodes: [String(line.target)] };
    const relation = `${named(line, "relation")} ↓`;
    if (line.head === found.triple.head) return { edges: [relation, alike(line)], nodes: [named(line, "tail")] };
    return { edges: [alike(line), relation], nodes: [named(line, "head")] };
  };
  const ofMiddle = (line) => ({ edges: [line.edge_type, `${line.relation} ↑`], nodes: [line.name ?? String(line.id)] });
  return [...(found.paths ?? []).map(ofRule), ...(found.support ?? []).map(ofSupport), ...(found.through ?? []).map(ofMiddle)];
}

// Places across are percentages and those down are pixels, so that the text has one size at any width.
function picture(height, caption) {
  const edges = shape("svg", { height }), frame = make("div", { className: "picture" }, edges);
  return {
    figure: make("figure", {}, frame, make("figcaption", {}, caption)),
    edge: (x1, y1, x2, y2, width, css = "") =>
      edges.append(shape("line", { x1: `${x1}%`, y1, x2: `${x2}%`, y2, "stroke-width": width, class: css })),
    label: (text, x, y, width, className) => {
      const element = frame.appendChild(make("span", { className, title: text }, text));
      Object.assign(element.style, { left: `${x - width / 2}%`, top: `${y}px`, width: `${width}%` });
    },
  };
}

function pathsPicture(start, end, paths) {
  const shown = paths.slice(0, innerWidth < 500 ? 2 : 3), height = 64 * Math.max(...shown.map((path) => path.edges.length)) + 28;
  const which = paths.length > shown.length ? `The first ${shown.length} of ${paths.length} paths` : "The paths";
  const { figure, edge, label } = picture(height, `${which} that lead to the answer.`), pitch = 100 / shown.length;
  shown.forEach(({ edges, nodes }, column) => {
    const x = (column + 0.5) * pitch, y = (step) => 14 + (step * (height - 28)) / edges.length;
    edges.forEach((text, step) => text !== null && (edge(x, y(step), x, y(step + 1), 2), label(text, x, y(step + 0.5), pitch - 2, "edge")));
    nodes.forEach((text, step) => label(text, x, y(step + 1), pitch - 2, "node"));
  });
  label(start, 50, 14, 98, "node asked");
  label(end, 50, height - 14, 98, "node asked");
  return figure;
}

function neighboursPicture(subject, rows) {
  const shown = rows.slice(0, MOST_NEIGHBOURS), height = 30 * shown.length, most = Math.abs(shown[0].effect);
  const which = rows.length > shown.length ? `The ${shown.length} neighbours of ${rows.length} that count most` : "The neighbours that count";
  const { figure, edge, label } = picture(height, `${which}. A thicker line is a larger effect.`);
  shown.forEach((row, at) => {
    edge(25, height / 2, 51, 30 * at + 15, 1 + (5 * Math.abs(row.effect)) / most, row.effect < 0 ? "below" : "above");
    label(`${row.table} ${row.id}`, 75, 30 * at + 15, 50, "node");
  });
  label(subject, 13, height / 2, 26, "node asked");
  return figure;
}
