"""`graphmill.from_triples`: a knowledge graph in memory, from arrays, lists or tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.ingest.options import Options
from graphmill.ingest.tables import RowBatch, TableReader, values
from graphmill.ingest.tables.binary import decoded, row_place, to_arrow
from graphmill.ingest.triples.building import build_graph
from graphmill.ingest.triples.columns import KEEP_ALL
from graphmill.ingest.triples.entity_types import types_of
from graphmill.ingest.triples.maps import name_map
from graphmill.ingest.triples.numbering import NameMap
from graphmill.ingest.triples.reading import Sources
from graphmill.ingest.workspace import Workspace
from graphmill.store import ENTITY_TYPE, NODE, Categories, Graph
from graphmill.support.errors import InputError

_WHERE = "from_triples"
_FREE_NUMBERS = 1 << 16  # Integers are ids, not numbers, once the highest exceeds this and 8 for each triple.


def from_triples(
    train: Any,
    valid: Any = None,
    test: Any = None,
    *,
    columns: str | None = None,
    weights: Any = None,
    entity_types: Any = None,
    entity_names: Any = None,
    relation_names: Any = None,
    split: str | None = None,
    seed: int = 0,
) -> Graph:
    """Make a knowledge graph in memory from rows of (head, relation, tail).

    Each split is an array or CPU tensor [triples, 3], a list of tuples, a dict of columns, or a pandas, Polars or Arrow
    table. Strings are numbered as they first appear. Integers are the numbers themselves, unless some are negative or
    nearly all numbers would go unused: then they are ids like any other.

    Args:
        columns: Another order, or further columns, as for `--columns`: "htr", "hrtw", "drug,effect,gene".
        weights: One for each training triple, or the name of their column.
        entity_types: A mapping from entity to type, or a type for each entity in the order of their numbers.
        entity_names: The name of each entity, in the order of their numbers. Triples then hold names or numbers.
        relation_names: The same for relations.
        split: Hold out a part of `train`: "random" (80/10/10, by `seed`), "time", or the name of a column. Without
            it, nothing is held out.
    """
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"{_WHERE}: the seed is {seed!r}. Give a whole number of at least 0.")
    for name, value in (("columns", columns), ("split", split)):
        if not isinstance(value, str | None):
            raise InputError(f'{_WHERE}: {name} is {value!r}. Give a string, such as columns="htr" or split="random".')
    workspace = Workspace()
    given = {"train": [] if train is None else train, "valid": valid, "test": test}
    tables = {name: _table(rows, name, workspace) for name, rows in given.items() if rows is not None}
    if split is None and len(tables) == 1:
        split = KEEP_ALL
    options = Options(columns=columns, split=split, seed=int(seed), no_header=("triples",))
    if isinstance(weights, str):
        options = replace(options, weight=weights)
    sources = Sources(
        dict(tables),
        _names(entity_names, "entity_names", workspace),
        _names(relation_names, "relation_names", workspace),
    )
    if _are_numbers(list(tables.values())):
        options = replace(options, numbered=True)
    if weights is not None and not isinstance(weights, str):
        options = replace(options, weight=tables["train"].add_weights(_column(weights, "weights")))
    if hasattr(entity_types, "keys") and (keys := list(entity_types.keys())) != list(range(len(keys))):
        entity_types = dict(entity_types.items())  # A pandas Series that is indexed by entity is a mapping too.
    if isinstance(entity_types, Mapping):
        pairs = {"entity": list(entity_types), "type": list(entity_types.values())}
        sources.types = _table(pairs, "entity_types", workspace) if entity_types else None
    elif entity_types is not None:
        options = replace(options, type_prefix="")
    graph = build_graph(sources, options, workspace)
    if entity_types is not None and not isinstance(entity_types, Mapping):
        graph.node_sets[NODE].columns[ENTITY_TYPE] = _types_in_order(entity_types, graph.num_nodes, workspace)
    return graph


class _MemoryTable(TableReader):
    def __init__(self, name: str, columns: dict[str, pa.Array], workspace: Workspace, *, named: bool) -> None:
        super().__init__(Path(f"{_WHERE}, {name}"), list(columns), workspace, named=named)
        self.arrays = list(columns.values())
        self.rows = len(self.arrays[0]) if self.arrays else 0
        if any(len(array) != self.rows for array in self.arrays):
            raise InputError(f"{self.path}: its columns differ in length. Give each a value for every row.")

    def add_weights(self, weights: pa.Array) -> str:
        """Returns what names their column."""
        if len(weights) != self.rows:
            raise InputError(f"{_WHERE}: has {len(weights):,} weights for {self.rows:,} triples. Give one for each.")
        self.names.append("weights")
        self.arrays.append(weights)
        return str(len(self.names))

    def _sample(self) -> RowBatch | None:
        return self._batch(range(len(self.names)), 0, 10_000) if self.rows else None

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        step = self._workspace.rows_per_piece(32)
        return (partial(self._batch, columns, start, start + step) for start in range(0, self.rows, step))

    def _batch(self, columns: Sequence[int], start: int, stop: int) -> RowBatch:
        arrays = {column: self.arrays[column][start:stop] for column in columns}
        return decoded(RowBatch(self, arrays, partial(row_place, self.path, start)))


def _table(rows: Any, name: str, workspace: Workspace) -> _MemoryTable:
    if isinstance(rows, str | Path):
        raise InputError(f"{_WHERE}, {name}: is a path. Import files with `graphmill import STORE --triples FILE`.")
    if hasattr(rows, "column_names") or hasattr(rows, "columns"):
        rows = {key: rows[key] for key in getattr(rows, "column_names", None) or rows.columns}
    if isinstance(rows, Mapping):
        named = all(isinstance(key, str) for key in rows)
        keys = list(rows) if named else map(str, range(1, len(rows) + 1))
        columns = {key: _column(column, name) for key, column in zip(keys, rows.values(), strict=True)}
        return _MemoryTable(name, columns, workspace, named=named)
    parts = _transposed(rows, name)
    columns = {str(position): _column(column, name) for position, column in enumerate(parts, 1)}
    return _MemoryTable(name, columns, workspace, named=False)


def _transposed(rows: Any, name: str) -> list[Any]:
    if hasattr(rows, "shape") or not hasattr(rows, "__iter__"):
        array = _numpy(rows, name)
        shape, parts = array.shape, list(array.T) if array.ndim == 2 else []
    else:
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
        for number, row in enumerate(rows):
            if not isinstance(row, list | tuple) or len(row) != len(rows[0]):
                raise InputError(
                    f"{_WHERE}, {name}, row {number} (counted from 0): is {str(row)[:80]}. "
                    "Give every row as (head, relation, tail), with the same number of values."
                )
        shape, parts = (len(rows), len(rows[0]) if rows else 0), list(zip(*rows, strict=True))
    if shape[:1] != (0,) and (len(shape) != 2 or shape[1] < 3 or (shape[0] == 3 and shape[1] > 6)):
        raise InputError(f"{_WHERE}, {name}: has the shape {shape}. Give a row for each triple: [triples, 3].")
    return parts


def _numpy(value: Any, name: str) -> Any:
    try:
        return np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{_WHERE}, {name}: cannot be read as an array: {error}. Give a NumPy array, a list or a CPU tensor."
        ) from error


def _column(column: Any, name: str) -> pa.Array:
    if isinstance(column, pa.ChunkedArray | pa.Array):
        return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if not isinstance(column, list | tuple):
        column = _numpy(column, name)
        if column.ndim != 1:
            raise InputError(f"{_WHERE}, {name}: has the shape {column.shape}. Give a flat list or array.")
        if column.dtype.kind in "biufM":
            return to_arrow(column)
        column = column.tolist()
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):  # Strings among numbers, or integers beyond 64 bits.
        for row, item in enumerate(column):
            if not isinstance(item, str | Integral | float | None):
                raise InputError(
                    f"{_WHERE}, {name}, row {row} (counted from 0): holds a {type(item).__name__}. "
                    "Give strings or numbers."
                ) from None
        texts = (
            None if item is None or item != item else str(item).encode(errors="backslashreplace") for item in column
        )
        return pa.array(texts, pa.binary()).cast(pa.string())


def _are_numbers(tables: list[_MemoryTable]) -> bool:
    arrays = [array for table in tables for array in table.arrays[:3] if len(array)]
    if not arrays or not all(pa.types.is_integer(array.type) and not array.null_count for array in arrays):
        return False
    limit = _FREE_NUMBERS + 8 * sum(table.rows for table in tables)
    return all(numbers.min() >= 0 and numbers.max() < limit for numbers in map(np.asarray, arrays))


def _texts(column: Any, name: str, workspace: Workspace, *, blanks: bool) -> pa.Array:
    table = _MemoryTable(name, {"1": _column(column, name)}, workspace, named=False)

    def convert(batch: RowBatch) -> pa.Array:
        if not blanks:
            values.ids(batch, 0)
        return values.texts(batch, 0).cast(pa.large_string())

    return pa.chunked_array(table.read([0], convert), pa.large_string()).combine_chunks()


def _names(names: Any, name: str, workspace: Workspace) -> NameMap | None:
    if names is None:
        return None
    return name_map(_texts(names, name, workspace, blanks=False), f"{_WHERE}, {name}", workspace)


def _types_in_order(types: Any, count: int, workspace: Workspace) -> Categories:
    texts = _texts(types, "entity_types", workspace, blanks=True)
    if len(texts) != count:
        raise InputError(
            f"{_WHERE}: has {len(texts):,} entity_types for {count:,} entities. "
            "Give one for each, or a mapping from entity to type; entity_names can add entities that are in no triple."
        )
    return types_of(texts, workspace)
