"""A graph as the text of each format. `nodes` are ids; an edge is (source, target), then perhaps weight and time."""

from xml.sax.saxutils import escape, quoteattr


def matrix_market(nodes, edges, *, undirected=False, targets=None):
    """The nodes are 1 to n, and the `targets`, if they are another type, 1 to m. Weights are taken by default."""
    field = "real" if edges and len(edges[0]) > 2 else "pattern"
    rows = [(*sorted(edge[:2], reverse=True), *edge[2:3]) if undirected else edge[:3] for edge in edges]
    head = f"%%MatrixMarket matrix coordinate {field} {'symmetric' if undirected else 'general'}\n% a test\n"
    return head + _lines([(len(nodes), len(targets or nodes), len(edges)), *rows])


def konect(nodes, edges, *, undirected=False, targets=None):
    """As `matrix_market`; weights and times are taken by default. The file's name is free."""
    structure = "bip" if targets else "sym" if undirected else "asym"
    kind = "posweighted" if edges and len(edges[0]) > 2 else "unweighted"
    return f"% {structure} {kind}\n% {len(edges)} {len(nodes)} {len(targets or nodes)}\n" + _lines(edges)


def adjacency_list(nodes, edges):
    """Directed, without weights. For a file that ends in .adjlist."""
    rows = {node: [node] for node in nodes}
    for source, target, *_ in edges:
        rows[source].append(target)
    return _lines(rows.values())


def graphml(nodes, edges, *, undirected=False, attributes=None):
    """`attributes` maps a name to a value for each node. The edges' are `weight` and `time`, for flags to name."""
    attributes, of_edges = attributes or {}, ("weight", "time")[: len(edges[0]) - 2 if edges else 0]
    types = {int: "long", float: "double", str: "string", bool: "boolean"}
    keys = [("node", name, cells[0]) for name, cells in attributes.items()]
    keys += [("edge", name, edges[0][at]) for at, name in enumerate(of_edges, 2)]

    def data(kind, pairs):
        return "".join(f'<data key="{kind}-{name}">{escape(str(cell))}</data>' for name, cell in pairs)

    lines = ['<?xml version="1.0" encoding="UTF-8"?>', '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">']
    for kind, name, cell in keys:
        lines.append(f'<key id="{kind}-{name}" for="{kind}" attr.name="{name}" attr.type="{types[type(cell)]}"/>')
    lines.append(f'<graph edgedefault="{"undirected" if undirected else "directed"}">')
    for row, node in enumerate(nodes):
        own = data("node", ((name, cells[row]) for name, cells in attributes.items()))
        lines.append(f"<node id={quoteattr(str(node))}>{own}</node>")
    for source, target, *rest in edges:
        own = data("edge", zip(of_edges, rest, strict=True))
        lines.append(f"<edge source={quoteattr(str(source))} target={quoteattr(str(target))}>{own}</edge>")
    return "\n".join([*lines, "</graph>", "</graphml>", ""])


def gexf(nodes, edges, *, undirected=False):
    """Weights are an attribute, for --weight to name."""
    lines = ['<gexf xmlns="http://www.gexf.net/1.2draft" version="1.2">']
    lines += [f'<graph defaultedgetype="{"undirected" if undirected else "directed"}"><nodes>']
    lines += [f"<node id={quoteattr(str(node))} label={quoteattr(str(node))}/>" for node in nodes]
    lines += ["</nodes><edges>"]
    for number, (source, target, *rest) in enumerate(edges):
        weight = f' weight="{rest[0]}"' if rest else ""
        lines.append(f'<edge id="{number}" source={quoteattr(str(source))} target={quoteattr(str(target))}{weight}/>')
    return "\n".join([*lines, "</edges></graph></gexf>", ""])


def gml(nodes, edges, *, undirected=False):
    """Weights are an attribute, for --weight to name."""
    numbers = {node: number for number, node in enumerate(nodes)}
    lines = ["graph [", f"directed {int(not undirected)}"]
    lines += [f'node [ id {number} label "{escape(str(node))}" ]' for node, number in numbers.items()]
    for source, target, *rest in edges:
        weight = f"weight {rest[0]:f}" if rest else ""
        lines.append(f"edge [ source {numbers[source]} target {numbers[target]} {weight} ]")
    return "\n".join([*lines, "]", ""])


def pajek(nodes, edges, *, undirected=False):
    """Weights are taken by default."""
    numbers = {node: number for number, node in enumerate(nodes, 1)}
    vertices = [("*Vertices", len(nodes)), *((number, f'"{node}"') for node, number in numbers.items())]
    rows = [(numbers[source], numbers[target], *rest[:1]) for source, target, *rest in edges]
    return _lines([*vertices, ("*Edges" if undirected else "*Arcs",), *rows])


def turtle(triples, prefix="http://example.org/"):
    """Names are letters and digits. In the store, each has `prefix` in front."""
    return f"@prefix : <{prefix}> .\n" + "".join(f":{h} :{r} :{t} .\n" for h, r, t in triples)


def _lines(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)
