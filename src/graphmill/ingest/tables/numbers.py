"""Numbers as people write them: with a decimal comma, and with marks between thousands.

`1.200` and `1,200` do not say which they are. The rest of their column may, or else the table's other columns.
"""

import threading
from collections.abc import Callable, Iterable
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.workspace import log

GAP = r"[' \x{a0}\x{202f}\x{2019}]"  # between thousands
POINT, COMMA = "point", "comma"

_LEAD = r"^[-+]?[1-9][0-9]{0,2}"
_EITHER = rf"{_LEAD}[.,][0-9]{{3}}$"
_WITH = {  # by the decimal mark: a number that is written with it
    POINT: r"^[-+]?(([0-9]*|[1-9][0-9]{0,2}(,[0-9]{3})+)\.[0-9]+([eE][-+]?[0-9]+)?|[1-9][0-9]{0,2}(,[0-9]{3})+)$",
    COMMA: r"^[-+]?(([0-9]*|[1-9][0-9]{0,2}(\.[0-9]{3})+),[0-9]+([eE][-+]?[0-9]+)?|[1-9][0-9]{0,2}(\.[0-9]{3})+)$",
}
# With two points and no comma, it is as likely an address or a version as millions, so it speaks only for its column.
_MILLIONS = rf"{_LEAD}((\.[0-9]{{3}}){{2,}}|(,[0-9]{{3}}){{2,}})$"


def normalised(cells: pa.Array) -> pa.Array:
    """With a plain minus, and no padding, currency or gaps between thousands. True is 1, and a blank is NaN."""
    spelled = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\u2212", "-")
    signs = [sign for sign in "$€£" if has_byte(spelled, sign.encode()[-1:]) and _any(spelled)(f"[{sign}]")]
    if len(signs) == 1:  # Amounts in several currencies cannot be compared.
        spelled = pc.replace_substring_regex(
            spelled, rf"^(-?)[{signs[0]}] ?([0-9])|([0-9])\pZ?[{signs[0]}]$", r"\1\2\3"
        )
    for word, value in (("true", "1"), ("false", "0"), ("", "nan")):
        spelled = pc.if_else(pc.equal(spelled, word), value, spelled)
    grouped = pc.match_substring_regex(spelled, rf"^[-+]?[0-9]{{1,3}}({GAP}[0-9]{{3}})+([.,][0-9]*)?$")
    return pc.if_else(grouped, pc.replace_substring_regex(spelled, GAP, ""), spelled)


def with_point(cells: pa.Array, mark: str) -> pa.Array:
    """Those that have that decimal mark, as Arrow parses them. With commas, any other point spoils its number."""
    fits = pc.match_substring_regex(cells, _WITH[mark])
    if mark == POINT:
        return pc.if_else(fits, pc.replace_substring(cells, ",", ""), cells)
    plain = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
    return pc.if_else(fits, plain, pc.replace_substring(cells, ".", ".."))


def marks_in(cells: pa.Array, *, of_one_column: bool = True) -> set[str]:
    """The decimal marks that some of these cells leave no doubt of."""
    if not pa.types.is_string(cells.type) or not (has_byte(cells, b".") or has_byte(cells, b",")):
        return set()
    doubtful = _EITHER if of_one_column else f"{_EITHER}|{_MILLIONS}"
    others = cells.filter(pc.invert(pc.match_substring_regex(cells, doubtful)))
    return {mark for mark, pattern in _WITH.items() if pc.any(pc.match_substring_regex(others, pattern)).as_py()}


def first_doubtful(cells: pa.Array) -> int | None:
    """The first row such as `1.200` or `1,200`."""
    row = pc.index(pc.match_substring_regex(cells, _EITHER), True).as_py()
    return None if row < 0 else int(row)


def has_byte(cells: pa.Array, byte: bytes) -> bool:
    """A quick look at the buffer, which may be longer than the cells."""
    return bool((np.frombuffer(cells.buffers()[2] or b"", np.uint8) == ord(byte)).any())


class DecimalMarks:
    """Those of one table. The whole file is read for them only where its first rows do not tell."""

    _known: ClassVar[WeakKeyDictionary[TableReader, "DecimalMarks"]] = WeakKeyDictionary()
    _lock = threading.RLock()

    def __init__(self, table: TableReader) -> None:
        self._columns: dict[int, str | None] = {}
        self._everywhere: dict[int, set[str]] | None = None
        texts = [
            cells for cells in (table.sample.columns.values() if table.sample else ()) if cells.type == pa.string()
        ]
        self._first = marks_in(pa.concat_arrays(texts), of_one_column=False) if texts else set()

    @classmethod
    def of(cls, table: TableReader) -> "DecimalMarks":
        with cls._lock:
            if table not in cls._known:
                cls._known[table] = cls(table)
            return cls._known[table]

    @classmethod
    def are_points(cls, table: TableReader, cells: pa.Array) -> bool:
        """Whether cells without commas can be taken at Arrow's word. Nearly always, and found out quickly."""
        if table.decimal == POINT or not pa.types.is_string(cells.type) or not has_byte(cells, b"."):
            return True
        if table.decimal == COMMA:
            return False
        return cls.of(table)._first == {POINT} or first_doubtful(cells) is None

    def mark(self, batch: RowBatch, column: int, example: str) -> str | None:
        """That of a column with a cell such as `1.200`. None if it cannot be told."""
        with self._lock:
            if column not in self._columns:
                self._columns[column] = self._decide(batch.table, column, example)
            return self._columns[column]

    def _decide(self, table: TableReader, column: int, example: str) -> str | None:
        assert table.sample is not None
        first = table.sample.columns[column]
        if own := marks_in(first) or self._scanned(table).get(column):
            return min(own) if len(own) == 1 else None
        others = self._first or self._scanned(table)[-1]
        if others == {COMMA} and table.delimiter == ";":  # as spreadsheets write in countries with decimal commas
            log.info(f"{table.path}, {table.describe(column)}: {example} is read with a decimal comma, like the others")
            return COMMA
        if COMMA in others or "," in example:
            return POINT if others == {POINT} and table.delimiter == "," else None
        # Whoever writes 35 beside 1.200 does not mean decimals.
        some = _any(first) if pa.types.is_string(first.type) else lambda pattern: False
        return None if table.delimiter == ";" and some("^[1-9][0-9]{1,2}$") and some(r"\.[0-9]{2}0$") else POINT

    def _scanned(self, table: TableReader) -> dict[int, set[str]]:
        """By column, and under -1 what speaks for other columns too."""
        if self._everywhere is None:
            self._everywhere = _marks_by_column(table.scan(range(len(table.names))))
        return self._everywhere


def _any(cells: pa.Array) -> Callable[[str], bool]:
    return lambda pattern: bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _marks_by_column(batches: Iterable[RowBatch]) -> dict[int, set[str]]:
    found: dict[int, set[str]] = {-1: set()}
    for batch in batches:
        texts = {column: cells for column, cells in batch.columns.items() if pa.types.is_string(cells.type)}
        if texts and marks_in(together := pa.concat_arrays([*texts.values()])):
            found[-1] |= marks_in(together, of_one_column=False)
            for column, cells in texts.items():
                found[column] = found.get(column) or marks_in(cells)
    return found
