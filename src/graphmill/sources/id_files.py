"""Users' files that list nodes, or pairs of them, by id."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.column_names import names_nodes, words_of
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
    """The ids that a table lists, known or not. So a header is told by its name."""
    with Workspace() as workspace:
        table, own = _open(path, kinds, index, None, encoding, workspace)
        (column,), pieces, first = own, list[pa.Array](), table.names[next(iter(own))] if table.named else None
        for batch, header, _ in _rows(table, own, index.what):
            first = values.texts(batch, column)[header - 1].as_py() if header else first
            pieces.append(_ids(batch, header, column))
        if first and len(table.names) == 1 and not (names_nodes(first) or plain(first) in map(plain, id_names(*kinds))):
            raise InputError(
                f"{table.path}: {first[:80]!r} may be a header or a new id. Begin the file with a line `id`."
            )
    ids = pa.concat_arrays(pieces)
    return ids[1:] if not first and names_nodes(ids[0].as_py()) and index.find(ids[:1])[0] < 0 else ids


def read_links(
    path: Path, kinds: Collection[str], sources: IdIndex, targets: IdIndex, options: Options
) -> tuple[pa.Array, pa.Array, Array | None]:
    """The ids of both ends, known or not, and the times if there are any. They are in that order, else in the rows'."""
    with Workspace() as workspace:
        table, own = _open(path, kinds, targets, sources, options.encoding, workspace, of_links=True)
        if len(own) < 2:
            raise InputError(f"{table.path}: is no table of links. Give it the columns source and target.")
        when = _time_column(table)
        clock = None if when is None else TimeColumn(table, when, options.time_format)
        if when is None and (others := [at for at in _filled_columns(table) if at not in own]):
            log.info(f"{table.path}: {table.describe(others[0])} is not used, and the last row counts as the latest")
        ends, times = list[list[pa.Array]](), list[Array]()
        for batch, header, _ in _rows(table, own, targets.what, [] if when is None else [when]):
            ends.append([_ids(batch, header, column) for column in own])
            times.append(clock.read(batch, required=True)[header:] if clock else np.zeros(len(ends[-1][0])))
    order = np.argsort(joined := np.concatenate(times), kind="stable")
    first, second = (pa.concat_arrays(side).take(order) for side in zip(*ends, strict=True))
    return first, second, joined[order] if clock else None


def _time_column(table: TableReader) -> int | None:
    """By its name or its dates; without a header, the third."""
    assert table.sample is not None
    if len(columns := _filled_columns(table)) < 3:
        return None
    if not table.named:
        return columns[2] if len(columns) == 3 else None
    named = [at for at in columns if {*words_of(table.names[at])[-1:]} & {*TIME_NAMES, "at", "ts", "when", "position"}]
    return next(iter(named or [at for at in columns if TimeColumn(table, at, None).holds_dates(table.sample)]), None)


def _filled_columns(table: TableReader) -> list[int]:
    assert table.sample is not None
    columns = [at for at in range(len(table.names)) if not table.is_row_counter(at)]
    blank = [at for at in columns[1:] if not table.named and not any(values.texts(table.sample, at).to_pylist())]
    return [at for at in columns if at not in blank]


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
    of_links: bool = False,
) -> tuple[TableReader, dict[int, IdIndex]]:
    """With its columns of ids."""
    options = Options(expected=id_names(*kinds), encoding=encoding)
    table = open_table(path, "nodes", options, workspace)
    path = table.path
    if table.sample is None:
        raise InputError(f"{path}: has no rows. Give an id in each.")
    when = _time_column(table) if of_links else None
    own = _id_columns(table, [at for at in _filled_columns(table) if at != when], index, sources)
    for column, one in own.items():
        for kind in set(kinds) - {one.what}:
            if table.named and plain(table.names[column]) in map(plain, id_names(kind)):
                raise InputError(
                    f"{path}, {table.describe(column)}: is called after the type {kind!r}, and ids of {one.what!r} "
                    "belong here. Give those, or rename the column."
                )
    telling = [*own.items()][-1 if of_links else 0 :]  # A link's source may be new.
    if table.named and all(one.find(pa.array([table.names[at]]))[0] >= 0 for at, one in telling):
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


def _id_columns(table: TableReader, columns: list[int], index: IdIndex, sources: IdIndex | None) -> dict[int, IdIndex]:
    """By their names where those tell, because the integer ids of two types would pass for each other."""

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
