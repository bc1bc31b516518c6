"""Files of queries and of names. The model's own vocabulary settles how a file is to be read."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.ingest.dates import as_floats
from graphmill.ingest.locations import local
from graphmill.ingest.options import Options
from graphmill.ingest.tables import RowBatch, file_format, open_table, values
from graphmill.ingest.tables.binary import ArrayTable
from graphmill.ingest.tables.dialect import ANNOUNCED, COLONS, FENCE, SPACE, split_rows
from graphmill.ingest.tables.headings import HEAD_NAMES, RELATION_NAMES, TAIL_NAMES, TIME_NAMES
from graphmill.ingest.tables.streams import decode, read_lines
from graphmill.ingest.tables.table import plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.workspace import Workspace, log
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.kge.predictor import BLANK, PARTS
from graphmill.sources.vocabularies import Vocabulary
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size
from graphmill.support.spreadsheets import MAY_BE_ESCAPED, read_back

MAX_BYTES = 256 << 20
_BLANKS = ("", "?", "*")
_HEADINGS = (*HEAD_NAMES, "h"), (*RELATION_NAMES, "r"), (*TAIL_NAMES, "t")
_LIST_HEADINGS = {
    "id",
    "name",
    "names",
    "entity",
    "entities",
    "candidate",
    "candidates",
    "node",
    "nodeid",
    "entityid",
    "0",
}
_LIST_HEADINGS |= {name for names in _HEADINGS for name in names}
_SAMPLE_ROWS, _TITLE_ROWS = 50, 5


@dataclass
class _Sheet:
    path: Path
    rows: list[list[str]]
    lines: Sequence[int]
    unit: str = "line"
    header: Sequence[str] = ()

    def place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def drop(self, count: int) -> None:
        self.rows, self.lines = self.rows[count:], self.lines[count:]
        if not self.rows:
            raise InputError(f"{self.path}: has no rows of names. Give one on each line.")

    def column(self, at: int) -> list[str]:
        return [row[at] if at < len(row) else "" for row in self.rows]


def read_names(path: Path, names: Vocabulary, encoding: str | None = None) -> Array:
    """The numbers of a name on each line, or of the column of a table that holds such names."""
    sheet = _read(path, [names], encoding)
    width = max(map(len, sheet.rows[:_SAMPLE_ROWS]))
    column = int(np.argmax([_known(sheet.column(at)[:_SAMPLE_ROWS], [names]).sum() for at in range(width)]))
    top = sheet.column(column)[:_TITLE_ROWS]
    unknown = top[: int(np.argmax([*_known(top, [names]), True]))]
    sheet.drop(max((at + 1 for at, cell in enumerate(unknown) if plain(cell) in _LIST_HEADINGS), default=0))
    return names.numbers(sheet.column(column), sheet.place)


def read_queries(path: Path, names: Sequence[Vocabulary], ask: str | None, encoding: str | None = None) -> Array:
    """[queries, 3]. A row asks for the part that is blank, `?` or without a column; or every row for the part `ask`."""
    return _queries(_read(path, names[:2], encoding), names, ask)


def read_timed_queries(
    path: Path, names: Sequence[Vocabulary], ask: str | None, options: Options, dated: bool
) -> tuple[Array, Array | None]:
    """With the times in a column that is called so, or else in the fourth. A blank one is NaN."""
    queries = _queries(sheet := _read(path, names[:2], options.encoding), names, ask)
    spelled = [*map(plain, sheet.header)]
    called = [at for at, cell in enumerate(spelled) if cell.endswith(TIME_NAMES) or cell in ("at", "when", "day")]
    if not called and (others := [cell for cell in spelled if cell and not any(cell in own for own in _HEADINGS)]):
        log.warning(
            f"{path}: its column {others[0][:80]!r} is passed over. If it holds the queries' times, call it time."
        )
    if len(called) > 1:
        raise InputError(f"{path}: columns {called[0] + 1} and {called[1] + 1} may both be the time. Leave one out.")
    if not any(cells := sheet.column(called[0] if called else 3)) or (sheet.header and not called):
        return queries, None
    with Workspace() as workspace:
        table = ArrayTable(path, {"time": np.array([cell[:100] for cell in cells])}, workspace)
        batch = RowBatch(table, {0: pa.array(cells, "string")}, sheet.place)
        times = TimeColumn(table, 0, options.time_format, batch).read(batch, required=False)
    if (times.dtype.kind == "M") != dated:
        raise InputError(f"{path}: its times are not {'dates' if dated else 'numbers'}, as the store's are. Give such.")
    return queries, as_floats(times)


def _queries(sheet: _Sheet, names: Sequence[Vocabulary], ask: str | None) -> Array:
    columns = _by_header(sheet, names[1]) or _by_content(sheet, names, ask)
    queries = np.full((len(sheet.rows), 3), BLANK)
    for part, column in columns.items():
        if PARTS[part] != ask:
            blanks = [blank for blank, known in zip(_BLANKS, _known(_BLANKS, [names[part]]), strict=True) if not known]
            cells = sheet.column(column)
            rows = [row for row, cell in enumerate(cells) if cell not in blanks]
            filled = _Sheet(sheet.path, [], [sheet.lines[row] for row in rows], sheet.unit)
            queries[rows, part] = names[part].numbers([cells[row] for row in rows], filled.place)
    open_parts = (queries == BLANK).sum(1)
    if len(wrong := np.flatnonzero(open_parts != 1)):
        raise InputError(
            f"{sheet.place(int(wrong[0]))}: gives {3 - open_parts[wrong[0]]} of head, relation and tail, and a query "
            "gives two. Put ? where the answer goes, or name that part for every row with --ask."
        )
    return queries


def _by_header(sheet: _Sheet, relations: Vocabulary) -> dict[int, int] | None:
    """The column of each part."""
    for at, row in enumerate(sheet.rows[:_TITLE_ROWS]):
        columns = {
            part: column
            for part, names in enumerate(_HEADINGS)
            for column, cell in enumerate(row)
            if plain(cell) in names
        }
        if _known(row, [relations]).any() and sheet.unit == "line" and len(columns) < 3:
            return None
        if len(set(columns.values())) == len(columns) >= 2:
            sheet.header = row
            sheet.drop(at + 1)
            return columns
    return None


def _by_content(sheet: _Sheet, names: Sequence[Vocabulary], ask: str | None) -> dict[int, int]:
    sheet.drop(sheet.unit == "row")
    width = max(map(len, sheet.rows[:_SAMPLE_ROWS]))
    layouts: list[tuple[int, ...]] = [(0, 1, 2)] if width > 2 else [(0, 1), (1, 2), (0, 2)]
    if width == 2 and ask:
        layouts = [layout for layout in layouts if PARTS.index(ask) not in layout]
    fits = [
        sum(_known(sheet.column(at)[:_SAMPLE_ROWS], [names[part]]).sum() for at, part in enumerate(layout))
        for layout in layouts
    ]
    if width < 2 or fits.count(max(fits)) > 1:
        raise InputError(
            f"{sheet.path}: it is not clear which parts of a triple its columns hold. "
            "Give it a header such as head,relation, or three columns with ? where the answer goes."
        )
    return {part: at for at, part in enumerate(layouts[int(np.argmax(fits))])}


def _read(path: Path, vocabularies: Sequence[Vocabulary], encoding: str | None) -> _Sheet:
    with Workspace() as workspace:
        file = local(path, workspace)
        is_text = file_format(file, encoding) == "text"
        sheet = _read_text(file, vocabularies, encoding) if is_text else _read_table(file, encoding, workspace)
    sheet.path = path
    sheet.drop(0)
    return sheet


def _read_text(path: Path, vocabularies: Sequence[Vocabulary], encoding: str | None) -> _Sheet:
    content = bytearray()
    for block in read_lines(path, encoding, 1 << 22):
        content += block
        _limit(path, len(content))
    lines = [line + "\n" for line in decode(bytes(content), path, 1).split("\n")]
    for end in 0, len(lines) - 2:
        lines[end] = "\n" if re.fullmatch(f"({ANNOUNCED.pattern}|{FENCE})\n", lines[end]) else lines[end]
    try:
        # Of equal fits the first is taken: quotes are plain text between tabs, and quoting elsewhere.
        dialects = [("\t", False), ("\t", True), *product((",", ";", "|", COLONS, SPACE), (True, False))]
        samples = [
            [cell for row in split_rows(islice(lines, 4 * _SAMPLE_ROWS), *dialect) for cell in row.cells]
            for dialect in dialects
        ]
        restored = [cell for cells in samples for cell in _read_back(cells)]
        known = np.split(_known(restored, vocabularies), np.cumsum([*map(len, samples)]))
        # By the length of the known names, since the words of a long name may be names too.
        fits = [
            sum(len(cell) for cell, hit in zip(*pair, strict=True) if hit) for pair in zip(samples, known, strict=False)
        ]
        if not any(fits):  # Then the usual separators are believed, and the error can name a single cell.
            fits = [
                len(cells) * (delimiter not in (SPACE, COLONS))
                for cells, (delimiter, _) in zip(samples, dialects, strict=True)
            ]
        rows = list(split_rows(lines, *dialects[int(np.argmax(fits))]))
    except csv.Error as error:
        raise InputError(f"{path}: cannot be read as a table: {error}. Save it as CSV or TSV.") from error
    if MAY_BE_ESCAPED.search(content):
        cells = iter(_read_back([cell for row in rows for cell in row.cells]))
        rows = [row._replace(cells=list(islice(cells, len(row.cells)))) for row in rows]
    remarks = [row for row in rows if row.cells[0].startswith("#")]
    named = _known([row.cells[0] for row in remarks], vocabularies)
    skipped = {row.line for row, is_name in zip(remarks, named, strict=True) if not is_name}
    rows = [row for row in rows if row.line not in skipped]
    return _Sheet(path, [row.cells for row in rows], [row.line + 1 for row in rows])


def _read_back(cells: list[str]) -> list[str]:
    return list(read_back(pa.array(cells, "large_string")).to_pylist())


def _read_table(path: Path, encoding: str | None, workspace: Workspace) -> _Sheet:
    """Its first row is its columns' names."""
    table = open_table(path, "queries", Options(encoding=encoding), workspace)
    columns = [column for column in range(len(table.names)) if not table.is_row_counter(column)]
    rows, size = [[table.names[column] if table.named and len(columns) > 1 else "name" for column in columns]], 0
    for texts in table.read(columns, lambda batch: [values.texts(batch, column) for column in columns]):
        size += sum(text.nbytes for text in texts)
        _limit(path, size)
        rows += map(list, zip(*(text.to_pylist() for text in texts), strict=True))
    return _Sheet(path, rows, range(len(rows)), "row")


def _limit(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path}: holds more than {format_size(MAX_BYTES)} of names, which is the limit. Split it.")


def _known(cells: Sequence[str], vocabularies: Sequence[Vocabulary]) -> Array:
    known: Array = np.any([names.find(pa.array(cells, "large_string")) >= 0 for names in vocabularies], 0)
    return known
