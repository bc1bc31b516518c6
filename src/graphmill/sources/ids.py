"""From users' ids to node numbers: in lists, in files, and from one store to another."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.id_columns import spelled_as_floats, without_fraction
from graphmill.ingest.options import Options
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.table import ID_NAMES, SOURCE_NAMES, TARGET_NAMES, id_names, plain
from graphmill.ingest.workspace import Workspace, log
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.strings import StringTable
from graphmill.runtime.run_folder import NAMES, RunFolder
from graphmill.store import Graph, Names, NodeSet, Text
from graphmill.store.columns import names_to_arrow
from graphmill.store.tensors import read_tensors, write_tensors
from graphmill.support.errors import InputError, spelled

_FORMAT = "graphmill-names"
_KNOWN_SHARE = 0.1


def ids_of(nodes: NodeSet) -> Names:
    return np.arange(nodes.count) if nodes.ids is None else nodes.ids


def id_texts(ids: Iterable[object]) -> list[str]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InputError(f"{str(ids)[:80]!r} is not a list of ids. Put it in one.")
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    return [str(one).encode(errors="backslashreplace").decode() for one in listed]


class IdIndex:
    """The integer 7 and the text "7" are one id. So is "7.0", if all on one side are spelled so and none on the other.

    Any number of threads may look ids up at once.
    """

    def __init__(self, ids: Names, what: str) -> None:
        """`what` is the node type, for messages."""
        self.ids, self.what, self._table = names_to_arrow(ids), what, StringTable()
        self._table.number(*values.string_buffers(self.ids.cast(pa.large_string())), add=True)

    def find(self, ids: pa.Array) -> Array:
        """int64, and -1 for an id that is not known."""
        found = self._find(texts := ids.cast(pa.large_string()))
        if (found >= 0).all():
            return found
        # A header or a blank among them is no id of another spelling.
        numbers, floats = _integers(texts), spelled_as_floats(texts)
        if floats and not numbers and not self._floats:
            return self._find(without_fraction(texts))
        if numbers and not floats and self._floats == len(self.ids):
            return self._find(pc.replace_substring_regex(texts, "^(-?[0-9]+)$", r"\1.0"))
        return found

    def _find(self, texts: pa.Array) -> Array:
        return self._table.number(*values.string_buffers(texts), add=False).astype(np.int64)

    @cached_property
    def _floats(self) -> int:
        return spelled_as_floats(self.ids) if pa.types.is_large_string(self.ids.type) else 0

    def numbers(self, ids: Iterable[object]) -> Array:
        """An id that is not known is refused."""
        texts = id_texts(ids)
        found = self.find(pa.array(texts, pa.large_string()))
        if (found < 0).any():
            raise InputError(self.unknown(texts[int(np.argmin(found))]))
        return found

    def unknown(self, text: str) -> str:
        example = spelled(str(self.ids[0]))
        return f"no {self.what} has the id {spelled(text[:80])}. Write ids as the import had them, such as {example}."


def _integers(texts: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, "^-?[0-9]+$")).as_py())


def match_rows(learned: Names, ids: Names, kind: str, where: str) -> Array:
    """For each of a new store's `ids`, its row among those that a run `learned`, or -1.

    A store may add any number of nodes, or hold few of the old. One that does both has other ids than the run.
    """
    ours, theirs = names_to_arrow(learned), names_to_arrow(ids)
    rows = IdIndex(learned, kind).find(theirs)
    if (known := np.count_nonzero(rows >= 0)) < _KNOWN_SHARE * min(len(ours), len(theirs)):
        stray = spelled(str(theirs[int(np.argmin(rows))])[:80])
        raise InputError(
            f"{where}: of its {len(theirs):,} ids of {kind!r}, such as {stray}, the run learned a row for {known:,}. "
            f"The run's are such as {spelled(str(ours[0])[:80])}. Write them the same way, or train on this store."
        )
    return rows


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


def write_row_ids(folder: RunFolder, graph: Graph, kinds: list[str]) -> None:
    """Whose the rows of each embedding table are, so that a run needs its store no more."""
    arrays: dict[str, Array] = {}
    for number, kind in enumerate(kinds):
        ids = graph.node_sets[kind].ids
        if isinstance(ids, Text):
            arrays |= {f"{number}.offsets": ids.offsets, f"{number}.utf8": ids.utf8}
        elif ids is not None:
            arrays[f"{number}.values"] = ids
    write_tensors(folder.path / NAMES, _FORMAT, arrays, [(kind, graph.node_sets[kind].count) for kind in kinds])


def read_row_ids(folder: RunFolder) -> dict[str, Names]:
    arrays, kinds = read_tensors(
        folder.path / NAMES, _FORMAT, remedy="Write it again with `train --resume`.", mapped=True
    )
    found: dict[str, Names] = {}
    for number, (kind, count) in enumerate(kinds):
        if f"{number}.utf8" in arrays:
            found[kind] = Text(arrays[f"{number}.offsets"], arrays[f"{number}.utf8"])
        else:
            found[kind] = arrays[f"{number}.values"] if f"{number}.values" in arrays else np.arange(count)
    return found
