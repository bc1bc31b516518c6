"""The columns that hold the ids of one type of node, of which some may spell `3.0` where others have `3`."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import permutations

import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.float_ids import spelled_as_floats, without_fraction
from graphmill.ingest.tables import RowBatch, TableReader, values
from graphmill.ingest.workspace import log
from graphmill.store import Names, Text
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError

_ENOUGH_STRAYS, _STRAYS = 5, 1000
_EXPONENT = r"[0-9](\.[0-9]+)?[eE]\+[0-9]{1,2}"  # as a spreadsheet writes a long number
_GROUPED = "[1-9][0-9]{0,2}([,.' \u00a0][0-9]{3})+"


class IdColumns:
    """A column in which every id ends in `.0` loses that, if another has whole numbers and none has both kinds."""

    def __init__(self, gaps: Sequence[str] = ()) -> None:
        """`gaps` are the lower-case words that stand for no id."""
        self._gaps = gaps
        self._columns: list[tuple[TableReader, int]] = []
        self._trimmed: set[tuple[str, int]] = set()

    def add(self, table: TableReader, *columns: int) -> None:
        _refuse_formatted(table, columns)
        self._columns += [(table, column) for column in columns if table.sample]

    def settle(self) -> None:
        """After every `add`. Unless a column's first ids are all spelled so, nothing is read."""
        first = [
            _spelling(table.sample, column, self._gaps, table.may_have_header)
            for table, column in self._columns
            if table.sample
        ]
        if not any((floats or self._gaps) and not others for floats, others, _ in first):
            return
        floating, whole = [], False
        for table, column in self._columns:
            found = list(table.read([column], partial(_spelling, column=column, gaps=self._gaps)))
            floats, others, integers = (sum(counts) for counts in zip(*found, strict=True))
            if floats and others > table.may_have_header:
                return
            floating += [(table, column)] if floats else []
            whole |= bool(integers)
        for table, column in floating if whole else ():
            log.info(f"{table.path}, {table.describe(column)}: every id ends in .0, and is taken as the whole number")
            self._trimmed.add((str(table.path), column))

    def reserved(self, table: TableReader) -> set[int]:
        """The columns that tell of the graph which a row belongs to, and that `keys` may read."""
        return set()

    def keys(self, batch: RowBatch, column: int) -> values.Keys:
        if (str(batch.table.path), column) in self._trimmed:
            values.ids(batch, column)  # It refuses floats that are too large to be exact.
            batch = RowBatch(batch.table, {column: without_fraction(values.texts(batch, column))}, batch.place)
        return values.ids(batch, column)


def check_respelled(ids: Names, listed: int, where: str) -> None:
    """Refuse where the ids after the first `listed` are those of the table, spelled otherwise."""
    if not isinstance(ids, Text) or len(ids) - listed < _ENOUGH_STRAYS:
        return
    strays = names_to_arrow(ids)[listed : listed + _STRAYS]
    expanded = [f"{float(one):.0f}" if re.fullmatch(_EXPONENT, one) else one for one in strays.to_pylist()]
    known, loose = names_to_arrow(ids)[:listed], _loosely(pa.array(expanded, pa.large_string()))
    twins: dict[str, str] = {}
    for start in range(0, listed, 1 << 18):
        spelled = _loosely(some := known[start : start + (1 << 18)])
        found = pc.is_in(spelled, loose)
        twins |= zip(spelled.filter(found).to_pylist(), some.filter(found).to_pylist(), strict=True)
    pairs = [(one, twins[key]) for one, key in zip(strays.to_pylist(), loose.to_pylist(), strict=True) if key in twins]
    if len(pairs) >= 0.9 * len(strays):
        raise InputError(
            f"{where}: has the id {pairs[0][1][:80]!r} where the edges have {pairs[0][0][:80]!r}, and so for "
            f"{len(pairs) - 1:,} more at least. Write them the same way; if they are other nodes, give them rows there."
        )


def _refuse_formatted(table: TableReader, ends: Sequence[int]) -> None:
    """Where one end has `1.3E+03` or `1,300` throughout, and the other has `1300`."""
    firsts = {at: table.sample.columns[at][:_STRAYS] for at in ends if table.sample}
    for column, other in permutations([at for at, ids in firsts.items() if pa.types.is_string(ids.type)], 2):
        if pc.all(pc.match_substring_regex(firsts[column], f"^([0-9]{{1,3}}|{_EXPONENT}|{_GROUPED})$")).as_py():
            plainly = {_plainly(one): one for one in firsts[column].to_pylist() if one and not one.isdecimal()}
            if twin := min(plainly.keys() & set(firsts[other].to_pylist()), default=None):
                raise InputError(
                    f"{table.path}, {table.describe(column)}: has the id {plainly[twin]!r} where "
                    f"{table.describe(other)} has {twin!r}. Write them the same way."
                )


def _plainly(number: str) -> str:
    return repr(float(number)).removesuffix(".0") if "+" in number else re.sub("[^0-9]", "", number)


def _loosely(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(ids), r"^\s*0*(.+?)(\.0+)?\s*$", r"\1")


def _spelling(batch: RowBatch, column: int, gaps: Sequence[str], skip_first: bool = False) -> tuple[int, int, int]:
    """How many ids are spelled as floats, how many otherwise, and how many of those as whole numbers."""
    array = batch.columns[column]
    if not pa.types.is_string(array.type):
        return 0, len(array), len(array)
    texts = values.texts(batch, column)[int(skip_first) :]
    texts = texts.filter(pc.invert(pc.is_in(pc.ascii_lower(texts), pa.array(gaps)))) if gaps else texts
    floats = spelled_as_floats(texts)
    return floats, len(texts) - floats, int(pc.sum(pc.utf8_is_digit(texts), min_count=0).as_py())
