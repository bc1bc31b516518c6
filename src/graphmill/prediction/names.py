"""Display names for ids, from a user's table: `--names`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.options import Options
from graphmill.ingest.tables import TableReader, open_table, values
from graphmill.ingest.tables.table import ID_NAMES, id_names, plain
from graphmill.ingest.workspace import Workspace
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.ids import IdIndex, id_texts
from graphmill.store.records import as_text
from graphmill.support.errors import InputError, spelled
from graphmill.support.memory import format_size

MAX_BYTES = 1 << 30
_NAMES = ("name", "displayname", "title", "label", "names", "text", "description")
_IDS = (*ID_NAMES, "entity", "entityid", "key", "identifier")
_TYPES = ("type", "nodetype", "entitytype", "kind")


class DisplayNames:
    """Any number of threads may look names up at once."""

    def __init__(self, path: Path, ids: pa.Array, names: pa.Array, types: pa.Array | None = None) -> None:
        self.path, self._example = path, ids[0].as_py()
        self._all = _Lookup(ids, names)
        kinds = [] if types is None else pc.unique(types).to_pylist()
        masks = {plain(kind): pc.equal(types, kind) for kind in kinds} if len(kinds) <= 1000 else {}
        self._by_type = {kind: _Lookup(ids.filter(own), names.filter(own)) for kind, own in masks.items()}

    @classmethod
    def read(cls, path: str | Path, kinds: Sequence[str] = (), encoding: str | None = None) -> DisplayNames:
        """A table of ids, names and optionally types. A column may be called after one of the node types `kinds`."""
        usual_ids = [*map(plain, id_names(*kinds)), *_IDS]

        def is_header(cells: list[str], _: list[list[str]]) -> bool:
            return len(cells) > 1 and not {*map(plain, cells)}.isdisjoint((*usual_ids, *_NAMES))

        with Workspace() as workspace:
            table = open_table(path, "nodes", Options(encoding=encoding), workspace, is_header)
            columns, pieces, size = _columns(table, usual_ids, kinds), [], 0
            for texts in table.read(columns, lambda batch: [values.texts(batch, column) for column in columns]):
                if (size := size + sum(text.nbytes for text in texts)) > MAX_BYTES:
                    raise InputError(f"{path}: holds over {format_size(MAX_BYTES)} of names, the limit. Give fewer.")
                pieces.append(texts)
        ids, names, *types = (pa.concat_arrays(column).cast(pa.large_string()) for column in zip(*pieces, strict=True))
        if not pc.any(filled := pc.and_(pc.not_equal(ids, ""), pc.not_equal(names, ""))).as_py():
            raise InputError(f"{path}: has no row with both an id and a name. Fill them in.")
        if not types and table.named:  # A table of `movie_id` names no user, whose ids may be the same numbers.
            own = [kind for kind in kinds if plain(table.names[columns[0]]) in map(plain, id_names(kind))]
            types = [pa.repeat(pa.scalar(own[0], pa.large_string()), len(ids))] if own else []
        return cls(Path(path), *(column.filter(filled) for column in (ids, names, *types)))

    def of(self, ids: pa.Array | pa.ChunkedArray | Iterable[object], type: str | None = None) -> pa.Array:
        """The name of each id, or null. Where the table tells types apart, `type` is the ids' node type."""
        if not isinstance(ids, pa.Array | pa.ChunkedArray):
            ids = pa.array(id_texts(ids), pa.large_string())
        ids = (ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids).cast(pa.large_string())
        lookup = self._all if type is None or not self._by_type else self._by_type.get(plain(type))
        return pa.nulls(len(ids), pa.large_string()) if lookup is None else lookup.names(ids.fill_null(""))

    def added(self, table: pa.Table, columns: Mapping[str, str | None]) -> pa.Table:
        """With `COLUMN_name` after each of `columns`, whose values are their node types."""
        for column, type in columns.items():
            place = table.column_names.index(column) + 1
            table = table.add_column(place, f"{column}_name", self.of(table[column], type))
        return table

    def require_some(self, ids: pa.Array, type: str | None = None) -> None:
        """Refuse a table that names none of a model's `ids`."""
        if self.of(ids, type).null_count == len(ids) > 0:
            raise InputError(
                f"{self.path}: names none of the model's ids. Its own are such as {spelled(self._example[:80])}, and "
                f"the model's such as {spelled(str(ids[0])[:80])}. Put those in a column called id."
            )


class _Lookup:
    """Of an id's several names, the first counts."""

    def __init__(self, ids: pa.Array, names: pa.Array) -> None:
        coded = ids.dictionary_encode()
        firsts: Array = np.unique(coded.indices.to_numpy(), return_index=True)[1]
        self._index, self._names = IdIndex(as_text(coded.dictionary), "id"), names.take(firsts)

    def names(self, ids: pa.Array) -> pa.Array:
        rows = self._index.find(ids)
        return self._names.take(pa.array(rows, mask=rows < 0))


def _columns(table: TableReader, usual_ids: list[str], kinds: Sequence[str]) -> list[int]:
    """Of the ids, the names and perhaps the types: by their headings, and else the first two."""
    free = [column for column in range(len(table.names)) if not table.is_row_counter(column)]
    if table.sample is None or len(free) < 2:
        raise InputError(f"{table.path}: is no table of names. Give it rows of an id and a name, under id,name.")
    if not table.named:
        return free[:2]
    types = table.choose(None, "", _TYPES) if len(free) > 2 else None
    names = table.choose(None, "", [*_NAMES, *(plain(kind) + "name" for kind in kinds)])
    ids = table.choose(None, "", usual_ids, [names])
    others = (column for column in free if column not in (ids, names, types))
    ids, names = (next(others) if column is None else column for column in (ids, names))
    if types is not None:  # A catalogue's `type` may as well be a genre.
        found = {plain(text) for text in pc.unique(values.texts(table.sample, types)).to_pylist()}
        types = None if found.isdisjoint(map(plain, kinds)) else types
    return [ids, names] if types is None else [ids, names, types]
