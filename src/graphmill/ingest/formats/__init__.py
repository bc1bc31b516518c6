"""Files that are graphs and not tables. Each is opened as a `TableReader`, so that it is imported as any other is."""

from pathlib import Path

from graphmill.ingest.formats.detection import REFUSED, detect
from graphmill.ingest.formats.graph_table import GraphTable, as_declared
from graphmill.ingest.formats.rdf import SYNTAXES, RdfTable
from graphmill.ingest.formats.text import read_head
from graphmill.ingest.options import Options
from graphmill.ingest.tables.table import TableReader
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError

__all__ = ["GraphTable", "RdfTable", "as_declared", "open_graph"]


def open_graph(path: Path, role: str | None, options: Options, workspace: Workspace) -> TableReader | None:
    """The edges, nodes or triples of a text file, as `role` asks. None if the file is an ordinary table."""
    head = read_head(path, options.encoding)
    name = detect(path.name, head)
    if name is None:
        return None
    if name in REFUSED:
        raise InputError(f"{path}: is {name}, which graphmill does not read. {REFUSED[name]}")
    if name in SYNTAXES:
        if role != "triples":
            raise InputError(f"{path}: is {name}, which holds triples. Import it with --triples.")
        return RdfTable(path, name, options.encoding, workspace)
    if role in ("edges", "nodes"):
        graph = _open_edges(path, name, head, options, workspace)
        if table := graph if role == "edges" else graph.nodes:
            return table
    raise InputError(f"{path}: is {name}, which holds a graph's edges, not its {role}. Import it with --edges.")


def _open_edges(path: Path, name: str, head: str, options: Options, workspace: Workspace) -> GraphTable:
    """Each library is loaded only for its own format."""
    if name == "Matrix Market":
        from graphmill.ingest.formats.matrix_market import MatrixMarketTable

        return MatrixMarketTable(path, options, workspace)
    if name == "a KONECT file":
        from graphmill.ingest.formats.konect import KonectTable

        return KonectTable(path, head, options, workspace)
    if name == "an adjacency list":
        from graphmill.ingest.formats.adjacency_list import AdjacencyTable

        return AdjacencyTable(path, head, options, workspace)
    from graphmill.ingest.formats.documents import open_document

    return open_document(path, name, head, options, workspace)
