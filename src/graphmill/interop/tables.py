"""pandas and Arrow tables."""

from __future__ import annotations

import dataclasses
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.schema import read_schema, read_two_sided
from graphmill.ingest.splits import SPLITS
from graphmill.ingest.tabular import read_tables
from graphmill.ingest.typed import TypedParts, assemble_any
from graphmill.ingest.whole_graphs import read_whole_graphs
from graphmill.ingest.workspace import Workspace, log
from graphmill.interop.building import as_array, ids_of, library, own_columns, targets_of
from graphmill.sampling.checks import edge_type_of, end_types
from graphmill.store import Categories, Column, Graph, Text
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError, suggest


def from_arrow(
    edges: Any, nodes: Any = None, *, graphs: Any = None, bipartite: bool | Sequence[str] = False, **flags: Any
) -> Graph:
    """A graph in memory, exactly as `graphmill import --edges --nodes` reads such tables. Its flags are the keywords.

    For a graph with types, `edges` is a dict by (source type, relation, target type) and `nodes` one by type. A value
    is then a table, or a dict of the `table` and the keys that a schema file gives it. `bipartite` is True, or the
    names of the two types. `graph_id`, or a table of `graphs`, makes it a set of whole graphs with their labels.
    """
    typed, sides = isinstance(edges, Mapping) and any(isinstance(key, tuple) for key in edges), _sides(bipartite)
    if sides is not None and (typed or nodes is not None):
        raise InputError("bipartite= takes one table. With tables of nodes, give edges by (source, relation, target).")
    whole = graphs is not None or flags.get("graph_id") is not None
    if whole and (typed or sides is not None):
        raise InputError("whole graphs have one type of node and of edge. Give one table of each.")
    if typed and (own := [name for name in ("time", "weight", "src", "dst", "label") if flags.get(name) is not None]):
        raise InputError(
            f"{own[0]}= is each table's own where there are types. Give {{'table': ..., {own[0]!r}: ...}}."
        )
    options, workspace = import_options(flags), Workspace()
    with temporary_files() as files:
        parts: Parts | TypedParts
        if whole:
            others = (
                None if one is None else files.write(one, title)
                for one, title in ((nodes, "nodes"), (graphs, "graphs"))
            )
            parts = read_whole_graphs(files.write(edges, "edges"), next(others), next(others), options, workspace)
        elif sides is not None:
            parts = read_two_sided(files.write(edges, "edges"), sides, options, workspace)
        elif typed:
            parts = read_schema(files.folder / "tables", _schema(edges, nodes or {}, files), options, workspace)
        else:
            listing = None if nodes is None else files.write(nodes, "nodes")
            parts = read_tables(files.write(edges, "edges"), listing, None, options, workspace)
        return assemble_any(parts, options, workspace)


def from_pandas(edges: Any, nodes: Any = None, **flags: Any) -> Graph:
    """A graph in memory from data frames, with the arguments of `from_arrow`. An index that has a name is a column."""
    return from_arrow(edges, nodes, **flags)


def to_arrow(graph: Graph, edge_type: str | None = None, node_type: str | None = None) -> tuple[pa.Table, pa.Table]:
    """(edges, nodes), with the user's ids, of one type each. Edges are directed, as stored.

    The columns are `source`, `target` and the edges' own; and `id`, the nodes' own and `split`. Vectors are lists.
    """
    edges, kind = graph.edge_sets[edge_type_of(graph, edge_type)], graph.node_type(node_type)
    sources, targets = (names_to_arrow(ids_of(graph, name)) for name in end_types(graph, edges))
    ends = {"source": sources.take(edges.sources), "target": targets.take(targets_of(edges))}
    nodes = graph.node_sets[kind]
    columns = {"id": names_to_arrow(ids_of(graph, kind))} | {
        name: _arrow(one) for name, one in own_columns(nodes).items()
    }
    if nodes.splits:
        codes = np.full(nodes.count, -1, np.int32)
        for name, members in nodes.splits.items():
            codes[members] = SPLITS.index(name)
        columns["split"] = _arrow(Categories(codes, Text.of(SPLITS)))
    return pa.table(ends | {name: _arrow(one) for name, one in own_columns(edges).items()}), pa.table(columns)


def to_pandas(graph: Graph, edge_type: str | None = None, node_type: str | None = None) -> tuple[Any, Any]:
    """`to_arrow` as data frames."""
    library("pandas")
    edges, nodes = (table.to_pandas(integer_object_nulls=True) for table in to_arrow(graph, edge_type, node_type))
    return edges, nodes


def import_options(flags: Mapping[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    if wrong := [name for name in flags if name not in known]:
        raise InputError(f"{wrong[0]!r} is not a flag of the import. {suggest(wrong[0], known)}")
    lists: dict[str, Any] = {
        name: ",".join(flags[name]) for name in flags if isinstance(flags[name], list) and name != "split_fractions"
    }
    if flags.get("as_of") is not None:
        lists["as_of"] = str(flags["as_of"])
    if flags.get("encoding_from") is not None:
        lists["encoding_from"] = Path(flags["encoding_from"])
    lists["fractions_given"] = "split_fractions" in flags
    return Options(**{**flags, **lists})


@contextmanager
def as_file(table: Any, title: str) -> Iterator[Path]:
    """A data frame or an Arrow table, for what reads files. Messages name it by its title."""
    with temporary_files() as files:
        yield files.write(table, title)


@contextmanager
def temporary_files() -> Iterator[_Files]:
    """Tables go through Parquet files, so that they have the one reader, with its checks and messages."""
    with tempfile.TemporaryDirectory(prefix="graphmill-") as folder:
        files = _Files(Path(folder))
        log.addFilter(files)
        try:
            yield files
        except InputError as error:
            raise InputError(files.explained(str(error))) from None
        finally:
            log.removeFilter(files)


class _Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._titles: dict[Path, str] = {}

    def write(self, table: Any, title: str) -> Path:
        path = self.folder / f"{len(self._titles)}.parquet"
        self._titles[path] = f"the table of {title}"
        if hasattr(table, "reset_index") and any(name is not None for name in table.index.names):
            table = table.reset_index(drop=all(name in table.columns for name in table.index.names))
        try:
            is_frame = hasattr(table, "reset_index")
            arrow = (
                pa.Table.from_pandas(table.rename(columns=str), preserve_index=False) if is_frame else pa.table(table)
            )
            pq.write_table(arrow, path, compression="none")
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: cannot be read: {error}. Give a table with one type in each column.") from None
        return path

    def filter(self, record: logging.LogRecord) -> bool:
        """Notices name the tables, and not their files."""
        record.msg = self.explained(str(record.msg))
        return True

    def explained(self, message: str) -> str:
        for path, title in self._titles.items():
            message = message.replace(str(path), title)
        return message.replace(str(self.folder / "tables"), "the tables")


def _sides(bipartite: bool | Sequence[str]) -> tuple[str, ...] | None:
    if isinstance(bipartite, bool):
        return () if bipartite else None
    sides = tuple(map(str.strip, bipartite.split(",") if isinstance(bipartite, str) else bipartite))
    if len(sides) != 2 or sides[0] == sides[1]:
        raise InputError(f"bipartite={bipartite!r} is not two different names. Give such as ('user', 'item'), or True.")
    return sides


def _schema(edges: Mapping[Any, Any], nodes: Any, files: _Files) -> dict[str, Any]:
    def entry(value: Any, title: str) -> dict[str, Any]:
        keys = dict(value) if isinstance(value, Mapping) and "table" in value else {"table": value}
        return {"file": files.write(keys.pop("table"), title).name} | keys

    if not isinstance(nodes, Mapping) or not all(isinstance(key, tuple) and len(key) == 3 for key in edges):
        raise InputError("with types, edges is a dict by (source, relation, target), and nodes one by type.")
    names = "source", "relation", "target"
    return {
        "nodes": {kind: entry(value, kind) for kind, value in nodes.items()},
        "edges": [dict(zip(names, key, strict=True)) | entry(value, key[1]) for key, value in edges.items()],
    }


def _arrow(column: Column) -> pa.Array:
    if isinstance(column, Text):
        return names_to_arrow(column)
    if isinstance(column, Categories) and column.codes.ndim == 1:
        return names_to_arrow(column.names).take(pa.array(column.codes, mask=column.codes < 0))
    array = as_array(column)
    if array.ndim == 1:
        return pa.array(array)
    return pa.FixedSizeListArray.from_arrays(array.reshape(-1), int(np.prod(array.shape[1:])))
