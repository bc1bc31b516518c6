"""Users' files that list nodes, or pairs of them, by id."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.options import Options
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.headings import TIME_NAMES
from graphmill.ingest.tables.table import ID_NAMES, SOURCE_NAMES, TARGET_NAMES, id_names, plain
from graphmill.ingest.tables.times import TimeColumn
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
        table, own = _open(path, kinds, index, sources, encoding, workspace)
        pieces = []
        for batch, header, found in _rows(table, own, index.what):
            if (found < 0).any():
                row, at = np.argwhere(found < 0)[0].tolist()
                text = values.texts(batch, column := list(own)[at])[row + header].as_py()
                raise batch.fault(row + header, column, own[column].unknown(text))
            pieces.append(found)
    return list(np.concatenate(pieces).T)


def read_any_ids(path: Path, kinds: Collection[str], index: IdIndex, encoding: str | None = None) -> pa.Array:
    """The ids that a table lists, known or not."""
    with Workspace() as workspace:
        table, own = _open(path, kinds, index, None, encoding, workspace)
        return pa.concat_arrays([_ids(batch, header, *own) for batch, header, _ in _rows(table, own, index.what)])


def read_links(
    path: Path, kinds: Collection[str], sources: IdIndex, targets: IdIndex, options: Options
) -> tuple[pa.Array, pa.Array]:
    """The ids of both ends, known or not. They come in the order of the table's times, or else of its rows."""
    with Workspace() as workspace:
        table, own = _open(path, kinds, targets, sources, options.encoding, workspace)
        if len(own) < 2:
            raise InputError(f"{table.path}: is no table of links. Give it the columns source and target.")
        assert table.sample is not None
        others = [at for at in range(len(table.names)) if at not in own]
        dates = (at for at in others if TimeColumn(table, at, None).holds_dates(table.sample))
        when = table.choose(None, "", (*TIME_NAMES, "when", "position"), list(own)) if table.named else None
        clock = (
            None
            if (when := next(dates, None) if when is None else when) is None
            else TimeColumn(table, when, options.time_format)
        )
        ends, times = list[list[pa.Array]](), list[Array]()
        for batch, header, _ in _rows(table, own, targets.what, [] if when is None else [when]):
            ends.append([_ids(batch, header, column) for column in own])
            times.append(clock.read(batch, required=True)[header:] if clock else np.zeros(len(ends[-1][0])))
    order = np.argsort(np.concatenate(times), kind="stable")
    first, second = (pa.concat_arrays(side).take(order) for side in zip(*ends, strict=True))
    return first, second


def _ids(batch: RowBatch, header: int, column: int) -> pa.Array:
    texts = values.texts(batch, column)[header:].cast(pa.large_string())
    if (blank := pc.index(texts.fill_null(""), "").as_py()) >= 0:
        raise batch.fault(blank + header, column, "the id is blank. Fill it in, or remove the row.")
    return texts


def _open(
    path: Path,
    kinds: Collection[str],
    index: IdIndex,
    sources: IdIndex | None,
    encoding: str | None,
    workspace: Workspace,
) -> tuple[TableReader, dict[int, IdIndex]]:
    """With its columns of ids."""
    options = Options(expected=id_names(*kinds), encoding=encoding)
    table = open_table(path, "nodes", options, workspace)
    path = table.path
    if table.sample is None:
        raise InputError(f"{path}: has no rows. Give an id in each.")
    own = _id_columns(table, index, sources)
    for column, one in own.items():
        for kind in set(kinds) - {one.what}:
            if table.named and plain(table.names[column]) in map(plain, id_names(kind)):
                raise InputError(
                    f"{path}, {table.describe(column)}: is called after the type {kind!r}, and ids of {one.what!r} "
                    "belong here. Give those, or rename the column."
                )
    if table.named and all(one.find(pa.array([table.names[at]]))[0] >= 0 for at, one in own.items()):
        table = open_table(path, "nodes", replace(options, no_header=("nodes",)), workspace)  # It was ids.
    return table, own


def _rows(
    table: TableReader, own: dict[int, IdIndex], kind: str, others: Sequence[int] = ()
) -> Iterator[tuple[RowBatch, int, Array]]:
    """Each batch, how many of its rows are a header, and the others' node numbers [rows, columns of ids] or -1."""

    def find(batch: RowBatch) -> tuple[RowBatch, Array]:
        return batch, np.stack([one.find(values.texts(batch, column)) for column, one in own.items()], axis=1)

    is_first = True
    for batch, found in table.read([*own, *others], find):
        header = _header_rows(values.texts(batch, next(iter(own))), found, kind) if is_first and not table.named else 0
        if header:
            log.info(f"{batch.place(header - 1)}: names no {kind}, and is taken for a header")
        is_first = False
        yield batch, header, found[header:]
    if is_first:
        raise InputError(f"{table.path}: has no rows. Give an id in each.")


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
