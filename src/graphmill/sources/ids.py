"""From users' ids to node numbers: in lists, and from one store to another."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.edges import EDGE_ID, ROW
from graphmill.ingest.float_ids import spelled_as_floats, without_fraction
from graphmill.ingest.tables import values
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.strings import StringTable, hash_strings
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import NAMES, RunFolder
from graphmill.sources.examples import Subject
from graphmill.sources.spelling import Spellings, did_you_mean
from graphmill.store import EdgeSet, Graph, Names, NodeSet, Text
from graphmill.store.columns import names_to_arrow
from graphmill.store.tensors import read_tensors, write_tensors
from graphmill.support.errors import InputError, spelled

_FORMAT = "graphmill-names"
_KNOWN_SHARE = 0.1


def ids_of(nodes: NodeSet) -> Names:
    return np.arange(nodes.count) if nodes.ids is None else nodes.ids


def subject_ids(graph: Graph, subject: Subject, rows: Array) -> pa.Array:
    """An edge without an id goes by its row in the user's table, counted from 0. On divided edges, a collective."""
    if subject.kind == "node":
        ids = graph.node_sets[subject.name].ids
        return pa.array(rows, pa.int64()) if ids is None else names_to_arrow(ids).take(rows)
    if (own := edge_id_column(graph.edge_sets[subject.name])) is None:
        return pa.array(rows, pa.int64())
    from graphmill.sources.edge_lists import edge_listing  # These load torch, which triples do without.
    from graphmill.sources.sharding import gathered, ranks_of

    if (ranks := ranks_of(graph)).size == 1:
        return names_to_arrow(own).take(rows)
    mine, held = edge_listing(graph, subject.name).find(rows)
    return gathered_cells(ranks, names_to_arrow(own).take(held)).take(np.argsort(gathered(ranks, np.asarray(mine))))


def edge_id_column(edges: EdgeSet) -> Text | Array | None:
    own = edges.columns.get(EDGE_ID, edges.columns.get(ROW))
    return own if isinstance(own, Text | np.ndarray) else None


def gathered_cells(ranks: Ranks, cells: pa.Array) -> pa.Array:
    """One rank's after another's."""
    batch = pa.record_batch([cells], ["cells"])
    theirs = ranks.all_gather(np.frombuffer(batch.serialize(), np.uint8))
    return pa.concat_arrays([pa.ipc.read_record_batch(pa.py_buffer(one.copy()), batch.schema)[0] for one in theirs])


def merged(ranks: Ranks, table: pa.Table, places: Array) -> pa.Table:
    """The rows of all ranks, in the order of their `places`. Those of one place keep their order."""
    if ranks.size == 1:
        return table
    columns = [gathered_cells(ranks, column.combine_chunks()) for column in table.columns]
    order = np.argsort(np.concatenate(ranks.all_gather(places)), kind="stable")
    return pa.table(columns, table.column_names).take(order)


def id_hashes(graph: Graph, subject: Subject, rows: Array) -> Array:
    """Random numbers that stay with an entity when others are added."""
    return hashes_of(subject_ids(graph, subject, rows))


def hashes_of(ids: pa.Array) -> Array:
    return hash_strings(*values.string_buffers(ids.cast(pa.large_string())))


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
        found = find_trimmed(lambda some: self.find(pa.array(some, pa.large_string())), texts)
        if (found < 0).any():
            raise InputError(self.unknown(texts[int(np.argmin(found))]))
        return found

    def unknown(self, text: str) -> str:
        return unknown_id(self.what, text, self.ids)


def find_trimmed(find: Callable[[list[str]], Array], texts: list[str]) -> Array:
    """For ids that someone has typed. One that is not known is tried again without the spaces around it."""
    found = find(texts)
    if len(found) and found.min() < 0:
        padded = [at for at in np.flatnonzero(found < 0).tolist() if texts[at] != texts[at].strip()]
        if padded:
            found[padded] = find([texts[at].strip() for at in padded])
    return found


def unknown_id(what: str, text: str, ids: pa.Array) -> str:
    remedy = did_you_mean(Spellings(ids).nearest(text))
    remedy = remedy or f"Write ids as the import had them, such as {spelled(str(ids[0]))}."
    return f"no {what} has the id {spelled(text[:80])}. {remedy}"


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
