"""GraphML, GEXF, GML and Pajek, through NetworkX. Attributes become columns of a nodes' and an edges' table."""

import re
import warnings
from collections.abc import Callable, Iterator
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import networkx as nx
import pyarrow as pa

from graphmill.ingest.formats.graph_table import SOURCE, TARGET, AttributeTable, GraphTable
from graphmill.ingest.formats.text import read_whole
from graphmill.ingest.options import Options, parse_encoding
from graphmill.ingest.tables import values
from graphmill.ingest.tables.table import LABEL_NAMES, RowBatch, plain
from graphmill.ingest.workspace import Workspace, log
from graphmill.support.errors import InputError

_Attributes = dict[str, Any]

_UNLISTED_VERTICES = 100_000  # that a Pajek file of a few bytes may claim


class _Document(NamedTuple):
    nodes: list[tuple[Any, _Attributes]]
    edges: list[tuple[Any, Any, _Attributes]]
    undirected: bool
    weight: str | None = None


class DocumentTable(GraphTable):
    def __init__(self, path: Path, document: _Document, options: Options, workspace: Workspace) -> None:
        nodes, edges = document.nodes, document.edges
        ends = {SOURCE: _texts([edge[0] for edge in edges]), TARGET: _texts([edge[1] for edge in edges])}
        self._edges = AttributeTable(path, _table(ends, [edge[2] for edge in edges]), "edge", workspace)
        super().__init__(path, self._edges.names[2:], workspace)
        self.undirected, self.weight = document.undirected, document.weight
        self._names = _texts([node[0] for node in nodes])
        listing = _without_captions(_table({"id": self._names}, [node[1] for node in nodes]), path, options)
        self.numbered_nodes = AttributeTable(path, listing, "node", workspace) if nodes else None
        self.nodes = self.numbered_nodes if listing.num_columns > 1 else None

    def ids(self, column: int, *, shared: bool) -> Iterator[values.Keys]:
        if shared and column == 0 and len(self._names):  # Of two types, a node without edges could be either.
            yield values.keys_of(self._names)

    def _parsers(self, size: int) -> Iterator[Callable[[], RowBatch]]:
        return self._edges.parsers(size)


def open_document(path: Path, name: str, head: str, options: Options, workspace: Workspace) -> DocumentTable:
    parse, factor = _PARSERS[name]
    declared = re.match(r"""<\?xml[^>]*encoding=["'](?!(?i:utf))([\w-]+)""", head)
    try:
        encoding = options.encoding or (parse_encoding(declared[1]) if declared else None)
    except InputError as error:
        raise InputError(f"{path}, line 1: {error}. Name the right one with --encoding.") from None
    text = read_whole(path, encoding, name, factor, workspace)
    if name in ("GraphML", "GEXF") and (at := text.find("<!ENTITY")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise InputError(
            f"{path}, line {line}: declares an XML entity, and those can expand without bound. Write its text in place."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of ports, and of keys without a type, which are read as text
            document = parse(text)
    except Exception as error:  # NetworkX raises whatever its code runs into.
        cause = str(error) if isinstance(error, nx.NetworkXError | SyntaxError | ValueError) else repr(error)
        raise InputError(f"{path}: cannot be read as {name}: {cause[:300].rstrip('.')}. Save it again.") from None
    return DocumentTable(path, document, options, workspace)


def _parse_graphml(text: str) -> _Document:
    """NetworkX decodes the attributes. Its graph would lose nested nodes, and the edges' order and direction."""
    reader, root = nx.GraphMLReader(), ElementTree.fromstring(text.lstrip())
    ns = f"{{{reader.NS_GRAPHML}}}"
    if not root.tag.startswith(ns):  # It has no namespace, or an older one.
        own = root.tag.removesuffix("graphml")
        for element in root.iter():
            element.tag = ns + element.tag.removeprefix(own) if element.tag.startswith(own) else element.tag
    if (count := len(root.findall(f"{ns}graph"))) != 1:
        raise ValueError(f"it has {count} graphs, and a store holds one")
    if root.find(f".//{ns}hyperedge") is not None:
        raise ValueError("it has hyperedges, and an edge has two ends")
    for key in root.findall(f"{ns}key"):
        key.attrib.setdefault("attr.name", key.get("id", ""))
        if "attr.list" in key.attrib:  # Neo4j's lists, whose type is that of their items
            key.set("attr.type", "string")
        for default in key.findall(f"{ns}default"):
            if not (default.text or "").strip():
                key.remove(default)
    keys, defaults = reader.find_graphml_keys(root)
    usual = {
        kind: {keys[key]["name"]: value for key, value in defaults.items() if keys[key]["for"] in (kind, "all", None)}
        for kind in ("node", "edge")
    }

    def attributes(element: ElementTree.Element, kind: str) -> _Attributes:
        try:
            return usual[kind] | dict(reader.decode_data_elements(keys, element))
        except (ValueError, KeyError, nx.NetworkXError) as error:
            raise ValueError(f"{kind} {element.attrib} has a value that does not fit its key ({error})") from None

    nodes = [(node.get("id"), attributes(node, "node")) for node in root.iter(f"{ns}node")]
    edges, both_ways, names = [], [], []
    for graph in root.iter(f"{ns}graph"):
        directed = "true" if graph.get("edgedefault") == "directed" else "false"
        for edge in graph.findall(f"{ns}edge"):
            edges.append((edge.get("source"), edge.get("target"), attributes(edge, "edge")))
            both_ways.append(edge.get("directed", directed).lower() in ("false", "0"))
            names.append(edge.get("id"))
    if not all(both_ways) and any(both_ways):
        edges += [(v, u, data) for (u, v, data), both in zip(edges, both_ways, strict=True) if both and u != v]
    elif None not in names and len(set(names)) == len(names):  # NetworkX writes ids that repeat.
        for (_, _, data), name in zip(edges, names, strict=True):
            data.setdefault("id", name)
    return _Document(nodes, edges, all(both_ways))


def _parse_gexf(text: str) -> _Document:
    # Each edge says its own direction in some files, and NetworkX wants the graph's to agree.
    if "defaultedgetype" not in text and re.search(r"""<edge\s[^>]*\btype=["']directed""", text):
        text = re.sub(r"<graph\b", '<graph defaultedgetype="directed"', text, count=1)
    return _from_networkx(nx.read_gexf(StringIO(text.lstrip())))


def _parse_gml(text: str) -> _Document:
    """A node's label is its id, if each has one of its own."""
    if not re.search(r"\bmultigraph\s+[01]", text):  # Published files repeat edges without saying so.
        text = re.sub(r"(?m)^([ \t]*graph\s*\[)", r"\1 multigraph 1 ", text, count=1)
    graph = nx.parse_gml(text, label=None)
    labels = dict(graph.nodes(data="label"))
    if len({label for label in labels.values() if isinstance(label, str)}) == len(graph):
        graph = nx.relabel_nodes(graph, labels)
    return _from_networkx(graph)


def _parse_pajek(text: str) -> _Document:
    """A node's label is its id, if each has one of its own. NetworkX reads one section of edges alone."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("%")]
    starts = [at for at, line in enumerate(lines) if line.startswith("*")]
    sections = [lines[start:stop] for start, stop in zip(starts, [*starts[1:], len(lines)], strict=True)]
    vertices, *others = (one for one in sections if one[1:] or one[0].lower().startswith("*vertices"))
    kinds = [section[0].split()[0].lower() for section in others]
    if kinds not in ([], ["*arcs"], ["*edges"]) or len(vertices[0].split()) != 2:
        heads = ", ".join(repr(section[0]) for section in (vertices, *others))
        raise ValueError(f"it has {heads[:200]}, and only nodes of one mode with one *Arcs or *Edges are read")
    count = int(vertices[0].split()[1])
    if count > max(len(text), _UNLISTED_VERTICES):
        raise ValueError(f"it says that it has {count:,} vertices, and is too short to name them")
    listed = {int(found[1]): found[2] or found[3] for line in vertices[1:] if (found := re.match(_VERTEX, line))}
    unique = len(set(listed.values())) == count
    numbers = [vertices[0], *(f"{number} {number}" for number in range(1, count + 1))]
    graph = nx.parse_pajek(numbers + (["*Arcs", *others[0][1:]] if others else []))
    names = {str(number): label for number, label in listed.items()} if unique else {}
    weights = [data.get("weight") for *_, data in graph.edges(data=True)]
    weighted = not {None, 1}.issuperset(weights)
    edges = [
        (names.get(u, u), names.get(v, v), {"weight": data.get("weight", 1.0)} if weighted else {})
        for u, v, data in graph.edges(data=True)
    ]
    nodes: list[tuple[Any, _Attributes]] = [(names.get(node, node), {}) for node in graph]
    return _Document(nodes, edges, kinds == ["*edges"], "weight" if weighted else None)


_VERTEX = r'(\d+)\s+(?:"([^"]+)"|(\S+))'
# With each, how many times its text the parser may take in memory.
_PARSERS = {"GraphML": (_parse_graphml, 25), "GEXF": (_parse_gexf, 50), "GML": (_parse_gml, 50)}
_PARSERS["a Pajek file"] = _parse_pajek, 150


def _from_networkx(graph: Any) -> _Document:
    of_nodes, of_edges = graph.graph.get("node_default", {}), graph.graph.get("edge_default", {})
    nodes = [(node, of_nodes | data) for node, data in graph.nodes(data=True)]
    for node, data in nodes:
        if data.get("label") == node:
            del data["label"]
    return _Document(nodes, [(u, v, of_edges | data) for u, v, data in graph.edges(data=True)], not graph.is_directed())


def _table(ids: dict[str, pa.Array], rows: list[_Attributes]) -> pa.Table:
    """An attribute that is called like one of the `ids` gets another name. Nested ones, as for drawing, are dropped."""
    columns = dict(ids)
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [None if (cell := row.get(name)) == "" else cell for row in rows]
        if any(isinstance(cell, dict) for cell in cells) or cells.count(None) == len(cells):
            continue
        try:
            column = pa.array(cells)
        except (pa.ArrowException, OverflowError):
            column = _texts(cells)
        columns[f"attribute {name}" if name.lower() in ids else name] = column
    return pa.table(columns)


def _texts(cells: list[Any]) -> pa.Array:
    return pa.array(["" if cell is None else str(cell) for cell in cells], pa.string())


def _without_captions(nodes: pa.Table, path: Path, options: Options) -> pa.Table:
    """Gephi and yEd call a node's caption its label, and Neo4j its type, as in `:Person`. Neither is a class."""
    for name in nodes.column_names if options.label is None else ():
        if plain(name) in LABEL_NAMES and pa.types.is_string(nodes[name].type):
            filled = nodes[name].drop_null().to_pylist()
            if len(set(filled)) >= 0.9 * len(filled) or all(cell.startswith(":") for cell in filled):
                log.info(f"{path}: the nodes' {name!r} names them, and is not taken for a class (see --label)")
                nodes = nodes.drop_columns(name)
    return nodes
