"""How a text table is written, judged from its first lines: its separator, its quoting, and where its rows begin."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from graphmill.ingest.labels import NUMBER
from graphmill.ingest.tables.streams import MAX_LINE_BYTES
from graphmill.ingest.tables.table import ID_NAMES, LABEL_NAMES, SOURCE_NAMES, SPLIT_NAMES, TARGET_NAMES, plain

# What a spreadsheet leaves in a cell, such as #N/A, starts like a comment and is not one.
COMMENT = r"#(?!N/A|[A-Z/0]+[!?])"
ANNOUNCED = re.compile(r'"?sep=([\t !#-~])"?')  # Excel's way to name the delimiter, on a line above the table.
SPACE = " "  # As a delimiter, any run of spaces and tabs.

_SAMPLE_ROWS, _MAX_TITLE_ROWS = 200, 20
_HEADINGS = {*SOURCE_NAMES, *TARGET_NAMES, *ID_NAMES, *LABEL_NAMES, *SPLIT_NAMES}
_HEADINGS |= {"weight", "time", "timestamp", "date", "year", "name", "class", "category", "user", "item", "features"}
_VALUES = {"nan", "na", "null", "none", "true", "false", "inf"}  # Words that stand among numbers, not above them.

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


class Row(NamedTuple):
    line: int  # where it starts, from 0
    end: int  # the line after it
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool
    width: int
    skip_lines: int = 0  # comments, titles and the header
    header: list[str] | None = None
    titles: int = 0  # rows above the header that were passed over
    starts_with_words: bool = False  # There is no header to be sure of, but the first row could be one.
    hash_ids: bool = False  # An id could start with #, so a comment needs a space after it.
    comment: str | None = None  # A pattern for comment lines, in place of the usual ones.


def split_rows(lines: Iterable[str], delimiter: str, quoted: bool, *, strict: bool = False) -> Iterator[Row]:
    """The rows that are not blank. Slow: for samples, and for finding the line of a fault."""
    if delimiter == SPACE:
        lines = (line.replace("\t", " ").strip(" ") for line in lines)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
    line = 0
    for cells in reader:
        if any(cell.strip(" \t") for cell in cells):
            yield Row(line, reader.line_num, [cell.strip(" \t") for cell in cells])
        line = reader.line_num


def sniff(text: str, delimiter: str | None, header: bool | None, wanted: Sequence[str]) -> Dialect:
    """`delimiter` and `header` are None where the user did not say. `wanted` are the column names in the flags."""
    lines = text.split("\n")
    if announced := ANNOUNCED.fullmatch(lines[0]):
        delimiter, lines[0] = delimiter or announced[1], ""
    top = next(
        (number for number, line in enumerate(lines) if line.strip() and not re.match(f"%|{COMMENT}", line)), len(lines)
    )
    if lines[0].startswith("%%MatrixMarket") and top < len(lines):
        lines[top] = ""  # It holds the matrix's size.
    body = ["" if re.match(COMMENT, line) or number < top else line for number, line in enumerate(lines)]
    if not any(body):
        body = ["" if re.match(r"#(\s|#|$)", line) else line for line in lines]
    delimiter = delimiter or choose_delimiter(body)
    quoted = delimiter == "," or quotes_are_regular(body, delimiter)
    rows = list(islice(split_rows(body, delimiter, quoted), _SAMPLE_ROWS))
    if not rows:
        return Dialect(delimiter, quoted, 0, len(lines))
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    hash_ids = not all(NUMBER.fullmatch(row.cells[0]) for row in rows[1:] or rows) or top == len(lines)

    def found(width: int, skip_lines: int, names: list[str] | None = None, titles: int = 0) -> Dialect:
        words = names is None and not any(map(NUMBER.fullmatch, rows[0].cells))
        return Dialect(delimiter, quoted, width, skip_lines, names, titles, words, hash_ids)

    for index, row in enumerate(rows[:_MAX_TITLE_ROWS] if header is not False else []):
        later = [other.cells for other in rows[index + 1 :] if other.cells != row.cells]
        names = fit_header(row.cells, later, width)
        filled = sum(map(bool, row.cells))
        is_title = len(names) != width or (filled <= width // 2 and bool(row.cells[0]))
        if not is_title and (header or _is_header(names, later, wanted)):
            return found(width, row.end, names, index)
        if not is_title or all(NUMBER.fullmatch(cell) for cell in row.cells if cell):
            break
    first = rows[0]
    if header or (header is None and _is_header(first.cells, [row.cells for row in rows[1:]], wanted)):
        return found(len(first.cells), first.end, first.cells)  # Rows that do not fit it are reported when read.

    # No header among the rows. The last comment may be one, as in SNAP's files; and ids may start with #.
    start = first.line
    for number in reversed([number for number in range(first.line) if lines[number].strip()]):
        cells = next(split_rows([lines[number].lstrip("#% \t")], delimiter, quoted), Row(0, 0, [])).cells
        if len(cells) == width and header is not False and _names_columns(cells, wanted):
            return found(width, start, cells)
        if len(cells) != width or not hash_ids or re.match(r"[#%]([\s#%]|$)", lines[number]):
            break
        start = number
    return found(width, start)


def choose_delimiter(lines: list[str]) -> str:
    def agreement(delimiter: str) -> float:
        """The share of rows that have the commonest number of fields, if that is more than one."""
        rows = list(islice(split_rows(lines, delimiter, quotes_are_regular(lines, delimiter)), _SAMPLE_ROWS))
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)

    first = next((line for line in lines if line.strip()), "")
    scores = {delimiter: agreement(delimiter) for delimiter in "\t;,|"}
    best = max(scores, key=lambda delimiter: scores[delimiter])
    if plain(first) in ID_NAMES and first.strip('"').isidentifier() and max(scores.values()) == 0:
        return ","  # A lone column of ids, which may hold spaces.
    spaced = agreement(SPACE)
    if spaced > max(scores[best], 0.5) and (best == "\t" or scores[best] < 0.5):
        return SPACE
    return best if scores[best] >= 0.2 else ","


def quotes_are_regular(lines: list[str], delimiter: str) -> bool:
    """Tab-separated files often hold quotation marks as plain text."""
    try:
        for _ in islice(split_rows(lines, delimiter, True, strict=True), _SAMPLE_ROWS):
            pass
    except csv.Error as error:
        # A field with line breaks may be cut off by the end of the sample.
        return delimiter == "," or ("end of data" in str(error) and delimiter == ";")
    return True


def fit_header(names: list[str], later: list[list[str]], width: int) -> list[str]:
    """Allow for a delimiter at the end of the header alone, or of every row but the header."""
    if len(names) == width + 1 and not names[-1]:
        return names[:-1]
    if len(names) == width - 1 > 1 and later and not any(cells[-1] for cells in later):
        return [*names, ""]
    return names


def _names_columns(cells: list[str], wanted: Sequence[str]) -> bool:
    """Whether the names alone settle it."""
    spelled = {plain(cell) for cell in cells}
    headings = {name for name in spelled & _HEADINGS if len(name) > 1 and name.isalpha()}
    flagged = {plain(name) for name in wanted if not name.isdigit()} - {""}
    return bool(spelled & flagged) or len(headings) >= 2 or plain(cells[0]) in ("id", "nodeid")


def _is_header(cells: list[str], later: list[list[str]], wanted: Sequence[str]) -> bool:
    if _names_columns(cells, wanted):
        return True
    if len(cells) > 2 and cells[1:] == [str(n) for n in range(len(cells) - 1)]:  # A frame with numbered columns.
        shapes = {_shape(row[0]) for row in later}
        return not NUMBER.fullmatch(cells[0]) and _shape(cells[0]) not in shapes
    shapes = {_shape(cell) for row in later for cell in row}
    if any(cell and (NUMBER.fullmatch(cell) or _shape(cell) in shapes) for cell in cells):
        return False
    if any(plain(cell) in _HEADINGS for cell in cells):
        return True
    columns = ([row[column] for row in later if len(row) > column and row[column]] for column in range(len(cells)))
    return any(
        below and cell.casefold() not in _VALUES and _stands_out(cell, below)
        for cell, below in zip(cells, columns, strict=True)
        if cell
    )


def _stands_out(cell: str, below: list[str]) -> bool:
    if all(map(NUMBER.fullmatch, below)):
        return True
    return not re.search("[0-9]", cell) and len(below) > 2 and all(re.search("[0-9]", other) for other in below)


def _shape(cell: str) -> str:
    return re.sub("[0-9]+", "0", cell)
