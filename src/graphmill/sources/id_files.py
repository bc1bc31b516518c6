"""Users' files that list nodes, or pairs of them, by id."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.ingest.options import Options
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.table import ID_NAMES, SOURCE_NAMES, TARGET_NAMES, id_names, plain
from graphmill.ingest.workspace import Workspace, log
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.ids import IdIndex
from graphmill.support.errors import InputError


def read_id_file(
    path: Path, kinds: Collection[str], index: IdIndex, sources: IdIndex | None = None, encoding: str | None = None
) -> list[Array]:
    """The nodes that a table lists: [those of `index`], or if it has pairs of them with `sources`, [sources, those].

    `kinds` are all the graph's node types. A first row whose ids are all unknown is a header, and a nameless column
    that counts the rows is passed over.
    """
    with Workspace() as workspace:
        return _read_ids(path, kinds, index, sources, encoding, workspace)


def _read_ids(
    path: Path,
    kinds: Collection[str],
    index: IdIndex,
    sources: IdIndex | None,
    encoding: str | None,
    workspace: Workspace,
) -> list[Array]:
    options = Options(expected=id_names(*kinds), encoding=encoding)
    table = open_table(path, "nodes", options, workspace)
    path = table.path
    if table.sample is None:
        raise InputError(f"{path}: has no rows. Give an id in each.")
    own = _id_columns(table, index, sources)
    columns = list(own)
    for column, one in own.items():
        for kind in set(kinds) - {one.what}:
            if table.named and plain(table.names[column]) in map(plain, id_names(kind)):
                raise InputError(
                    f"{path}, {table.describe(column)}: is called after the type {kind!r}, and ids of {one.what!r} "
                    "belong here. Give those, or rename the column."
                )
    if table.named and all(one.find(pa.array([table.names[at]]))[0] >= 0 for at, one in own.items()):
        table = open_table(path, "nodes", replace(options, no_header=("nodes",)), workspace)  # It was ids.

    def find(batch: RowBatch) -> tuple[RowBatch, Array]:
        return batch, np.stack([one.find(values.texts(batch, column)) for column, one in own.items()], axis=1)

    pieces: list[Array] = []
    for batch, found in table.read(columns, find):
        header = 0 if pieces or table.named else _header_rows(values.texts(batch, columns[0]), found, index.what)
        if (found[header:] < 0).any():
            row, at = np.argwhere(found[header:] < 0)[0].tolist()
            text = values.texts(batch, columns[at])[row + header].as_py()
            raise batch.fault(row + header, columns[at], own[columns[at]].unknown(text))
        if header:
            log.info(f"{batch.place(header - 1)}: names no {index.what}, and is taken for a header")
        pieces.append(found[header:])
    if not pieces:
        raise InputError(f"{path}: has no rows. Give an id in each.")
    return list(np.concatenate(pieces).T)


def _id_columns(table: TableReader, index: IdIndex, sources: IdIndex | None) -> dict[int, IdIndex]:
    """By their names where those tell, because the integer ids of two types would pass for each other."""
    columns = [column for column in range(len(table.names)) if not table.is_row_counter(column)]

    def named(*names: str) -> int | None:
        return table.choose(None, "", [plain(name) for name in names]) if table.named else None

    if len(columns) == 1:
        return {columns[0]: index}
    own = named(*id_names(index.what))
    if sources:
        theirs, ours = (named(*id_names(sources.what)), own) if sources is not index else (None, None)
        first, second = (
            named(*SOURCE_NAMES) if theirs is None else theirs,
            named(*TARGET_NAMES) if ours is None else ours,
        )
        if first is not None and second is not None and first != second:
            return {first: sources, second: index}
        if len(columns) == 2:
            assert table.sample is not None
            ends_second = (index.find(values.texts(table.sample, columns[1])) >= 0).any()
            is_catalogue = ours == columns[0] or (columns[0] in (own, named(*ID_NAMES)) and not ends_second)
            if not is_catalogue:
                return {columns[0]: sources, columns[1]: index}
    if (own := named(*ID_NAMES) if own is None else own) is None:
        wanted = "1 or 2" if sources else "1"
        raise InputError(
            f"{table.path}: has {len(columns)} columns, and should have {wanted} with ids. Leave the others out, or "
            f"call the one with the ids {index.what!r} or 'id'."
        )
    log.info(f"{table.path}: the ids are in {table.describe(own)}, and the other columns are left out")
    return {own: index}


def _header_rows(texts: pa.Array, found: Array, kind: str) -> int:
    """How many of the first rows are no ids: a word, or a title and the rest down to a name for the column."""
    unknown = texts[: int(np.argmax((found >= 0).any(1)))].to_pylist()
    if unknown and plain(unknown[-1]) in (*ID_NAMES, *map(plain, id_names(kind))):
        return len(unknown)
    return int(bool(unknown) and not any(map(str.isdigit, unknown[0])))
