"""The edges of a graph's file as a table, with what the file says of the graph besides."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.ingest.formats.text import SAMPLE_BYTES
from graphmill.ingest.options import Options
from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.workspace import Array, Workspace
from graphmill.support.errors import InputError

SOURCE, TARGET = "source", "target"


class GraphTable(TableReader):
    """Its first two columns are the ends."""

    undirected = False  # Each edge is listed once, and goes both ways.
    sides: tuple[str, str] | None = None  # the two types of node, if the ends are of different ones
    nodes: TableReader | None = None  # the nodes' attributes, if the format has any
    numbered_nodes: TableReader | None = None  # the ids in their order, if the format numbers them
    weight: str | None = None  # the column that the format itself calls the weight
    time: str | None = None

    def __init__(self, path: Path, others: list[str], workspace: Workspace) -> None:
        super().__init__(path, [SOURCE, TARGET, *others], workspace)

    @abstractmethod
    def _parsers(self, size: int) -> Iterator[Callable[[], RowBatch]]:
        """As `_pieces`, with every column, for about `size` bytes each."""

    @abstractmethod
    def ids(self, column: int, *, shared: bool) -> Iterator[Array | pa.Array]:
        """Once the edges are read: ids for that end, with all that no edge has. `shared`: the ends are one type."""

    def _sample(self) -> RowBatch | None:
        return next((batch for parse in self._parsers(SAMPLE_BYTES) if len(batch := parse())), None)

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        return self._parsers(self._workspace.piece_bytes)


class AttributeTable(TableReader):
    def __init__(self, path: Path, rows: pa.Table, row_name: str, workspace: Workspace) -> None:
        super().__init__(path, rows.column_names, workspace)
        self._rows, self._row_name = rows, row_name

    def batch(self, start: int, size: int) -> RowBatch:
        columns = {at: column.combine_chunks() for at, column in enumerate(self._rows.slice(start, size).columns)}
        return RowBatch(self, columns, lambda row: f"{self.path}, {self._row_name} {start + row + 1}")

    def parsers(self, size: int) -> Iterator[Callable[[], RowBatch]]:
        step = max(size // (8 * len(self.names)), 1000)
        for start in range(0, len(self._rows), step):
            yield lambda start=start: self.batch(start, step)  # type: ignore[misc]

    def _sample(self) -> RowBatch | None:
        return self.batch(0, 1000) if len(self._rows) else None

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        return self.parsers(self._workspace.piece_bytes)


def numbers_up_to(count: int, workspace: Workspace) -> Iterator[Array]:
    """From 1."""
    step = workspace.rows_per_piece(8)
    for start in range(1, count + 1, step):
        yield np.arange(start, min(start + step, count + 1))


def as_declared(table: TableReader, options: Options, *, two_sided: bool = False) -> Options:
    """The options with what a graph's file declares, where no flag says otherwise. `--weight ''` takes no weights."""
    if not isinstance(table, GraphTable):
        return options
    if table.undirected and two_sided and options.undirected is not False:
        raise InputError(
            f"{table.path}: is undirected, so either end of an edge may stand first, and the two are one type of node. "
            "Import it so, or add --directed to take each edge as it is written."
        )
    if options.src is None and options.dst is None:
        options = replace(options, src=SOURCE, dst=TARGET)
    named = (options.edge_label, options.label, options.edge_split, options.time, options.weight)
    taken = {table.find(name) for flag in named if flag for name in flag.split(",")}

    def chosen(given: str | None, own: str | None) -> str | None:
        return own if given is None and own and table.find(own) not in taken else given or None

    return replace(
        options,
        undirected=(table.undirected or None) if options.undirected is None else options.undirected,
        one_sided=options.one_sided or table.sides is None,
        weight=chosen(options.weight, table.weight),
        time=chosen(options.time, table.time),
    )
