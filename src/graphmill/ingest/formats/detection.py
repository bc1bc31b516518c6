"""Which graph format a text file is in: by how it starts, else by its name."""

import re

_CONVERT = "Convert it to GraphML or to a table of edges"
_WITH_IGRAPH = f"{_CONVERT}, as igraph or Gephi can."
REFUSED = {
    "Graphviz's DOT": f"{_CONVERT}, as `gv2gml` or Gephi can.",
    "a DIMACS file": f"{_CONVERT}: the lines that start with a or e, without that letter.",
    "a METIS file": f"{_CONVERT}, or start line i with i, drop the first line and the weights, and call it .adjlist.",
    "a multiline adjacency list": "Save it with NetworkX's write_graphml or write_adjlist.",
    "UCINET's DL": _WITH_IGRAPH,
    "GUESS's GDF": _WITH_IGRAPH,
    "Tulip's TLP": _WITH_IGRAPH,
    "an LGL file": _WITH_IGRAPH,
    "a LEDA graph": f"{_CONVERT}, as NetworkX can.",
    "graph6 or sparse6": f"{_CONVERT}, as NetworkX can.",
    "Ligra's AdjacencyGraph": f"{_CONVERT}.",
    "Trivial Graph Format": "Save the lines above its # as the nodes' table, and those below as the edges'.",
    "Cytoscape's SIF": f"{_CONVERT}, as Cytoscape can.",
    "a Harwell-Boeing matrix": "Take its Matrix Market form.",
    "a web page": "If it was downloaded, fetch the raw file instead.",
    "XML other than GraphML, GEXF and RDF/XML": f"{_CONVERT}.",
}

NETWORKX_HEADER = r"#.*\n# GMT .*\n#.*\n"  # above its adjacency lists, and not its edge lists
# Each signature can match a text in one way only, so that failing to takes no longer than reading it.
_PROLOG = r"\s*(?:(?:<\?[^>]*>|<!--(?:[^-]|-(?!->))*-->|<!DOCTYPE[^\[>]*(?:\[[^\]]*\]\s*)?>)\s*)*"
_SIGNATURES = {
    "Matrix Market": r"(?i)\s*%+ ?MatrixMarket\s",
    "a KONECT file": r"(?i)\s*% ?(sym|asym|bip)([ \t]+[a-z]+)?[ \t]*\n",
    "a multiline adjacency list": NETWORKX_HEADER + r"(.+ 0\n)*.+ \d+\n.+ \{.*\}\n",
    "an adjacency list": NETWORKX_HEADER,
    "a web page": r"(?i)\s*(<!DOCTYPE html|<html[\s>])",
    "GraphML": _PROLOG + r"<(\w+:)?graphml[\s>]",
    "GEXF": _PROLOG + r"<gexf[\s>]",
    "RDF/XML": _PROLOG + r"<(\w+:)?RDF\s",
    "XML other than GraphML, GEXF and RDF/XML": r"\s*<\?xml\s",
    "Turtle": r"(?:[ \t]*(?:#.*)?\n)*[ \t]*(@prefix\s+\S*:\s*<|@base\s*<|(?i:prefix)\s+\S*:\s*<|BASE\s+<)",
    "GML": r"(?:(?:#.*|Creator[ \t].*|Version[ \t].*)?\n)*[ \t]*graph\s*\[\s",
    "a Pajek file": r"(?i)(?:(?:%.*|\*network\b.*)?\n)*\*vertices[ \t]+\d",
    "Graphviz's DOT": r'(?:(?:#.*|//.*)?\n)*(/\*(?s:.*?)\*/\s*)?(strict\s+)?(di)?graph(\s+(\w+|"[^"]*"))?\s*\{',
    "a DIMACS file": r"(?:(?:c(?:[ \t].*)?)?\n)*p[ \t]+(edges?|col|sp|max|min|asn|tw|td)[ \t]+\d+[ \t]+\d+",
    "UCINET's DL": r"(?i)\s*dl[\s,]+n[rc]? ?=",
    "GUESS's GDF": r"\s*nodedef>",
    "Tulip's TLP": r'\s*\(tlp\s+"',
    "a LEDA graph": r"(?:#.*\n)*LEDA\.GRAPH",
    "graph6 or sparse6": r">>(graph|sparse)6<<",
    "Ligra's AdjacencyGraph": r"(Weighted)?AdjacencyGraph\n",
}
_ENDINGS = {
    "Matrix Market": "mtx",
    "an adjacency list": "adjlist",
    "GraphML": "graphml graphmlz",
    "GEXF": "gexf",
    "GML": "gml",
    "Turtle": "ttl turtle",
    "TriG": "trig",
    "N3": "n3",
    "RDF/XML": "rdf owl",
    "JSON-LD": "jsonld",
    "Graphviz's DOT": "dot gv",
    "a METIS file": "metis",
    "an LGL file": "lgl",
    "graph6 or sparse6": "g6 s6",
    "Trivial Graph Format": "tgf",
    "Cytoscape's SIF": "sif",
    "a Harwell-Boeing matrix": "hb rb rsa rua",
}
_BY_ENDING = {ending: name for name, endings in _ENDINGS.items() for ending in endings.split()}


def detect(file_name: str, head: str) -> str | None:
    """The format, as messages call it, or None for a table. `head` is the file's first lines."""
    stem = re.sub(r"\.(gz|gzip|bz2|xz|lzma|zst|zstd|lz4|zip)$", "", file_name.lower())
    ending = stem.rpartition(".")[2] if "." in stem else ""
    if head.startswith("version https://git-lfs"):  # The reader of tables says what to do.
        return None
    named = _BY_ENDING.get(ending)
    signed = next((name for name, signature in _SIGNATURES.items() if re.match(signature, head)), None)
    if signed == "Turtle" and named in ("TriG", "N3"):  # Both start as Turtle does.
        return named
    if signed is None and ending in ("graph", "adj") and (lists := _lists_of_neighbours(head)):
        return lists if ending == "graph" else "an adjacency list"
    return signed or named


def _lists_of_neighbours(head: str) -> str | None:
    """Edge lists are called .graph and .adj too, but their rows are all as long."""
    rows = [line.split() for line in head.splitlines() if not line.startswith(("%", "#"))]
    if not (rows and rows[0]):
        return None
    counts = rows[0][:2] if all(cell.isdecimal() and len(cell) < 19 for cell in rows[0]) else []
    counted = [len(rows) - 1, sum(map(len, rows[1:])) / 2] == list(map(int, counts))
    if counted or len({len(row) for row in rows[1:] if row}) > 1:
        return "a METIS file" if len(counts) == 2 and len(rows[0]) <= 4 else "an adjacency list"
    return None
