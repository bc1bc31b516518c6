"""`import --triples`, and the same from Python: a knowledge graph from its files."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from graphmill.ingest.formats import RdfTable
from graphmill.ingest.options import Options
from graphmill.ingest.tables import TableReader, open_table
from graphmill.ingest.tables.ntriples import NTriplesTable
from graphmill.ingest.triples import columns, entity_types
from graphmill.ingest.triples.building import build_graph
from graphmill.ingest.triples.folders import TripleFiles
from graphmill.ingest.triples.maps import count_lines, read_map
from graphmill.ingest.triples.numbering import AsWritten
from graphmill.ingest.triples.reading import Ids, Sources
from graphmill.ingest.workspace import Workspace, log, write_store
from graphmill.store import Graph, open_store


def import_triples(
    store: Path,
    files: TripleFiles,
    *,
    columns: str = "hrt",
    delimiter: str = "\t",
    numbered: bool = False,
    memory: int | None = None,
    force: bool = False,
) -> Graph:
    """Make a store of files as DGL-KE reads them, and open it.

    Every line is a triple: there is no header, comment or quoting, further columns are left out, and nothing is
    guessed. Without validation and test files, every triple trains.

    Args:
        files: With maps, triples hold the names in them; without, names are numbered as they first appear.
        columns: The order, as in `htr`. A `w` is a weight, as in `hrtw`.
        numbered: Triples hold numbers from 0, and of the maps only the lines are counted.
    """
    split = None if files.valid or files.test else "none"
    options = Options(columns=columns, delimiter=delimiter, numbered=numbered, verbatim=True, split=split)
    write_store(store, partial(read_files, files, options), memory=memory, force=force)
    return open_store(store)


def read_files(files: TripleFiles, options: Options, workspace: Workspace) -> Graph:
    if files.is_openke and options.columns is None:
        log.info(f"{files.train}: is read as OpenKE's files are: numbers of head, tail and relation")
        options = replace(options, columns="htr", numbered=options.numbered is not False)
    tables: dict[str, TableReader] = {}
    for name, path in {"train": files.train, "valid": files.valid, "test": files.test}.items():
        if path:
            tables[name] = open_triples(path, options, workspace, tables.get("train"))

    def ids(path: Path | None) -> Ids:
        if path and options.verbatim and options.numbered:
            return AsWritten(count_lines(path, options, workspace), str(path))
        return read_map(path, options, workspace) if path else None

    types = entity_types.open_types(files.types, options, workspace) if files.types else None
    sources = Sources(tables, ids(files.entity_names), ids(files.relation_names), types)
    graph = build_graph(sources, options, workspace)
    if rdf := [table for table in tables.values() if isinstance(table, NTriplesTable | RdfTable)]:
        workspace.count("literals", sum(table.literals for table in rdf), "statements with a literal (left out)")
    return graph


def open_triples(path: Path, options: Options, workspace: Workspace, train: TableReader | None = None) -> TableReader:
    """A file of held-out triples may have the header of the one for training."""

    def is_header(cells: list[str], later: list[list[str]]) -> bool:
        return bool(train and train.named and cells == train.names) or columns.is_header(options, cells, later)

    return open_table(path, "triples", options, workspace, is_header)
