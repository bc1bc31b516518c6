"""How a text table is written, judged from its first lines: its separator, its quoting, and where its rows begin."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Literal, NamedTuple, TypeAlias

from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.options import Options
from graphmill.ingest.tables.headings import is_number, is_typed
from graphmill.ingest.tables.streams import MAX_LINE_BYTES
from graphmill.ingest.tables.table import ID_NAMES, plain

HeaderTest: TypeAlias = Callable[[list[str], list[list[str]]], bool]
"""Whether a row is the header, given the rows below it."""

# What a spreadsheet leaves in a cell, such as #N/A, starts like a comment and is not one.
HASH_LINE = r"#(?!N/A|[A-Z/0]+[!?])"
ANNOUNCED = re.compile(r'"?sep=([\t !#-~])"?')  # Excel's way to name the delimiter, on a line above the table.
FENCE = "```[a-z]*"  # around a table that was copied from a chat or a page of Markdown
SPACE = " "  # As a delimiter, any run of spaces and tabs.
COLONS, UNIT_SEPARATOR = "::", "\x1f"  # Parsers take one character, so MovieLens' delimiter becomes the second.

_SAMPLE_ROWS, _SAMPLE_CELLS, _MAX_TITLE_ROWS = 200, 20_000, 20
_COUNT = re.compile("[0-9]{1,18}")
_OF_KNOWLEDGE_GRAPHS = ("triples", "names", "types")  # Such tables may count their rows, and their names hold quotes.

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
    header: list[str] | None = None  # It may have fewer names than the rows have cells.
    header_line: str | None = None  # as written, for files that were joined repeat it
    titles: int = 0  # rows above the header that were passed over
    units: bool = False  # A row of them stands below the header, and is passed over.
    starts_with_words: bool = False  # There is no header to be sure of, but the first row could be one.
    numeric: frozenset[int] = frozenset()  # the columns whose first rows are numbers
    count: int | None = None  # of rows, if the first line gives it, as in OpenKE's files
    has_integers: bool = False  # Most of the first rows have a cell that is a whole number.
    commented: bool = False  # It is an edge list as SNAP and NetworkX write them, where every # starts a comment.
    verbatim: bool = False  # Every line is a row, and every cell is what it spells.

    @property
    def character(self) -> str:
        return UNIT_SEPARATOR if self.delimiter == COLONS else self.delimiter

    @property
    def comment(self) -> str:
        """A pattern for the start of a line that is a comment whatever follows."""
        return r"#+(?: |$)" if self.delimiter == "\t" else r"#+(?:[ \t]|$)"

    def cells(self, line: str) -> list[str]:
        return next(split_rows([line], self.delimiter, self.quoted), Row(0, 0, [])).cells

    def could_be_row(self, line: str) -> bool:
        """Of a line that starts like a comment: whether it has the cells of a row."""
        cells = self.cells(line)
        if len(cells) != self.width or re.match(self.comment, line):
            return False
        if 0 not in self.numeric:
            return True
        others = all(is_number(cells[column], or_gap=True) for column in self.numeric - {0})
        return others and (self.width > 1 or " " not in cells[0])


def split_rows(lines: Iterable[str], delimiter: str, quoted: bool, *, strict: bool = False) -> Iterator[Row]:
    """The rows that are not blank. Slow: for samples, and for finding the line of a fault."""
    if delimiter == SPACE:
        lines = (line.replace("\t", " ").strip(" ") for line in lines)
    elif delimiter == COLONS:
        lines, delimiter = (line.replace(COLONS, UNIT_SEPARATOR) for line in lines), UNIT_SEPARATOR
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
    line = 0
    for cells in reader:
        if any(cells := [*map(str.strip, cells, repeat(" \t"))]):
            yield Row(line, reader.line_num, cells)
        line = reader.line_num


def sniff(text: str, role: str, options: Options, is_header: HeaderTest) -> Dialect:
    """`options` have what the user said of the delimiter, the quoting and the header of a table of that `role`."""
    lines, delimiter = text.split("\n"), options.delimiter
    if options.verbatim:
        first = next(split_rows(lines, delimiter or "\t", False), Row(0, 0, []))
        return Dialect(delimiter or "\t", False, len(first.cells), verbatim=True)
    if announced := ANNOUNCED.fullmatch(lines[0]):
        delimiter, lines[0] = delimiter or announced[1], ""
    lines = ["" if re.fullmatch(FENCE, line) else line for line in lines]
    # Lines that start like comments have no say in the dialect, unless there are no others.
    top = next((at for at, line in enumerate(lines) if line.strip() and not re.match(f"%|{HASH_LINE}", line)), None)
    if top is None:
        body = ["" if re.match(r"[#%]+(\s|$)", line) else line for line in lines]
    else:
        body = ["" if at < top or re.match(HASH_LINE, line) else line for at, line in enumerate(lines)]
    counted = role in _OF_KNOWLEDGE_GRAPHS and _COUNT.fullmatch(body[0].strip())
    delimiter = delimiter or _choose_delimiter(body[1:] if counted else body, role)
    quoted = _is_quoted(body, delimiter, role) if options.quoted is None else options.quoted
    rows = _first_rows(body, delimiter, quoted)
    if not rows or (counted and [row.cells for row in rows] == [["0"]]):
        return Dialect(delimiter, quoted, 0, len(lines))
    widths = Counter(len(row.cells) for row in rows)
    dialect = Dialect(delimiter, quoted, max(widths, key=lambda width: (widths[width], width)))
    if role in _OF_KNOWLEDGE_GRAPHS and dialect.width > 1 and len(rows) > 1 and _is_count(rows[0].cells):
        dialect = replace(dialect, count=int(rows.pop(0).cells[0]))
    remarks = delimiter in (SPACE, "\t") and any(re.match(r"#+ ", line) for line in lines)
    told = True if role in options.header else False if role in options.no_header else None

    def is_known(cells: list[str], later: list[list[str]]) -> bool:
        return set(cells) <= set(options.expected) or is_header(cells, later)

    if told is not False and (found := _HeaderSearch(lines, rows, dialect, is_known, forced=bool(told)).find()):
        found = replace(found, commented=remarks and (found.header_line or "").startswith("#"))
        rows = [row for row in rows if row.line >= found.skip_lines and row.cells != found.header]
        if len(rows) > 2 and _holds_units(rows[0].cells, below := _with_rows(found, rows[1:])):
            return replace(below, skip_lines=rows[0].end, units=True)
        return _with_rows(found, rows)
    dialect = _with_rows(replace(dialect, commented=remarks), rows)
    words = told is None and not any(map(NUMBER.fullmatch, rows[0].cells))
    return replace(dialect, skip_lines=_first_row(lines, rows[0].line, dialect), starts_with_words=words)


def _first_rows(lines: list[str], delimiter: str, quoted: bool) -> list[Row]:
    """Fewer of a wide table."""
    rows, cells = [], 0
    for row in islice(split_rows(lines, delimiter, quoted), _SAMPLE_ROWS):
        rows.append(row)
        if (cells := cells + len(row.cells)) > _SAMPLE_CELLS and len(rows) > _MAX_TITLE_ROWS + 2:
            break
    return rows


def _is_count(cells: list[str]) -> bool:
    return bool(_COUNT.fullmatch(cells[0])) and not any(cells[1:])


def _with_rows(dialect: Dialect, rows: list[Row]) -> Dialect:
    full = [row.cells for row in rows if len(row.cells) == dialect.width]
    columns = islice(enumerate(zip(*full, strict=True)), 64)
    numeric = frozenset(
        at for at, cells in columns if any(cells) and all(is_number(cell, or_gap=at > 0) for cell in cells)
    )
    integers = 2 * sum(any(map(str.isdecimal, row.cells)) for row in rows) > len(rows)
    return replace(dialect, numeric=numeric, has_integers=integers)


def _holds_units(cells: list[str], below: Dialect) -> bool:
    """As `-,kg,m` does, above numbers: it has no id, and no number either."""
    others = (cell for at, cell in enumerate(cells) if at == 0 or at not in below.numeric)
    fits = len(cells) == below.width and all(cell in ("", "-") for cell in others)
    units = (cell for cell in cells if cell not in ("", "-"))
    return fits and bool(below.numeric) and not any(is_number(cell, or_gap=True) for cell in units)


def _first_row(lines: list[str], first_plain: int, dialect: Dialect) -> int:
    """Ids may start with # or %, so rows may stand above the first that does not."""
    marks = "#" if 0 in dialect.numeric else ("#", "%")
    marked = (at for at, line in enumerate(lines[:first_plain]) if line.startswith(marks))
    rows = (at for at in marked if not re.match(r"%+(\s|$)", lines[at]) and dialect.could_be_row(lines[at]))
    return first_plain if dialect.count is not None else next(rows, first_plain)


@dataclass
class _HeaderSearch:
    lines: list[str]
    rows: list[Row]  # the first ones that do not start like a comment
    dialect: Dialect
    is_header: HeaderTest
    forced: bool  # The user says that there is one.

    def find(self) -> Dialect | None:
        rows, width, titles = self.rows, self.dialect.width, 0
        while titles < min(len(rows) - 1, _MAX_TITLE_ROWS) and _is_title(self._names(rows[titles]), width):
            titles += 1
        first = rows[titles]
        if self._fits(first):
            return self._headed(first, titles)
        spans_groups = "" in first.cells and not _has_numbers(first.cells) and not self.forced
        for second in rows[titles + 1 : titles + 2] if spans_groups else ():
            if len(second.cells) == width and all(second.cells) and self._fits(second):
                return self._headed(second, titles + 1)
        # What looked like a title may be a header with fewer names than the rows have cells, or with too many.
        for at, row in reversed(list(enumerate(rows[:titles]))):
            several = sum(map(bool, row.cells)) > 1 or plain(row.cells[0]) in ID_NAMES
            if several and ((self.forced and _has_numbers(first.cells)) or self._fits(row)):
                return self._headed(row, at)
        return self._in_comment() or (self._headed(first, titles) if self.forced else None)

    def _in_comment(self) -> Dialect | None:
        dialect, above = self.dialect, self.lines[: self.rows[0].line]
        for at in [at for at, line in enumerate(above) if line.startswith(("#", "%"))][: -_MAX_TITLE_ROWS - 1 : -1]:
            bare, spaced = above[at].lstrip("#% "), bool(re.match(r"[#%]+\s", above[at]))
            for row in (Row(at, at + 1, dialect.cells(text)) for text in (bare.lstrip("\t"), bare)):
                if len(row.cells) != dialect.width or not _are_names(row.cells, spaced, dialect):
                    continue
                if (self.forced and not spaced) or self._fits(row):
                    return self._headed(row)
        return None

    def _below(self, row: Row) -> list[list[str]]:
        dialect = self.dialect
        if later := [one.cells for one in self.rows if one.line >= row.end and one.cells != row.cells]:
            return [cells for cells in later if len(cells) == dialect.width]
        return [*map(dialect.cells, filter(dialect.could_be_row, self.lines[row.end : row.end + _SAMPLE_ROWS]))]

    def _names(self, row: Row) -> list[str]:
        return _aligned(row.cells, self._below(row), self.dialect.width, "".join(self.lines[row.end : row.end + 1]))

    def _fits(self, row: Row) -> bool:
        names = self._names(row)
        later = [(cells + [""] * (len(names) - len(cells)))[: len(names)] for cells in self._below(row)]
        return is_typed(names) or _is_frame(names, later) or self.is_header(names, later)

    def _headed(self, row: Row, titles: int = 0) -> Dialect:
        """If it has too many names, the rows are reported when they are read."""
        names, line = self._names(row), self.lines[row.line]
        width = max(self.dialect.width, len(names))
        return replace(self.dialect, width=width, skip_lines=row.end, header=names, header_line=line, titles=titles)


def _has_numbers(cells: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, cells))


def _is_title(cells: list[str], width: int) -> bool:
    if all(NUMBER.fullmatch(cell) for cell in cells if cell):
        return False
    return len(cells) != width or (bool(cells[0]) and sum(map(bool, cells)) <= width // 2)


def _are_names(cells: list[str], spaced: bool, dialect: Dialect) -> bool:
    """A remark may have as many words as the rows have cells."""
    if not spaced or dialect.delimiter == "\t":
        return True
    return all(re.fullmatch(r"[^\W\d][\w.()/-]*|", cell) for cell in cells)


def _is_frame(names: list[str], later: list[list[str]]) -> bool:
    """pandas and R leave the column of row numbers without a name."""
    index = [cells[0] for cells in later]
    nameless = len(names) > 1 and names[0] in ("", "Unnamed: 0") and all(names[1:])
    numbered = names[1:] == [*map(str, range(len(names) - 1))]
    return nameless and (numbered or not _has_numbers(names)) and bool(index) and all(map(str.isdecimal, index))


def _aligned(names: list[str], later: list[list[str]], width: int, next_line: str) -> list[str]:
    """Allow for a delimiter that ends the header alone, or all other rows; and for R's nameless row names."""
    if len(names) == width + 1 and not names[-1]:
        return names[:-1]
    if len(names) == width - 1 and later:
        if len(names) > 1 and not any(cells[-1] for cells in later):
            return [*names, ""]
        if next_line.startswith('"1"') and all(cells[0] == str(at) for at, cells in enumerate(later, 1)):
            return ["", *names]
    return names


def _choose_delimiter(lines: list[str], role: str) -> str:
    def agreement(delimiter: str) -> float:
        """The share of rows that have the commonest number of fields, if that is more than one."""
        if not any(delimiter in line or (delimiter == SPACE and "\t" in line) for line in filled):
            return 0
        rows = _first_rows(lines, delimiter, _quotes_are_regular(lines, delimiter))
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)

    filled = list(islice(filter(str.strip, lines), _SAMPLE_ROWS))
    scores = {delimiter: agreement(delimiter) for delimiter in "\x01\t;,|"}  # The first is Hive's.
    best = max(scores, key=lambda delimiter: scores[delimiter])
    if filled and plain(filled[0]) in ID_NAMES and filled[0].strip('"').isidentifier() and scores[best] == 0:
        return ","  # A lone column of ids, which may hold spaces.
    spaced, colons = agreement(SPACE), agreement(COLONS)
    # Names such as Gene::2157 hold it too, but those start with no number, and come with another delimiter or alone.
    numbered = all(re.match("[0-9]+::", line) for line in filled[1:])
    if colons > 0.9 and numbered and len(filled) > 1 and max(scores[","], scores["\t"]) < colons:
        return COLONS
    needed = role in ("edges", "triples", "features") or plain("".join(filled[:1]).partition(COLONS)[0]) in ID_NAMES
    if colons > max(scores[best], spaced, 0.9) and needed:
        return COLONS
    if spaced > max(scores[best], 0.5) and (best == "\t" or scores[best] < 0.5):
        return SPACE
    return best if scores[best] >= 0.2 else ","


def _is_quoted(lines: list[str], delimiter: str, role: str) -> bool:
    """Between a knowledge graph's tabs, a quotation mark is part of a name, unless every first name is quoted."""
    if delimiter != "\t" or role not in _OF_KNOWLEDGE_GRAPHS:
        return _quotes_are_regular(lines, delimiter)
    cells = [cell for row in _first_rows(lines, delimiter, False) for cell in row.cells[:3]]
    words = [cell for cell in cells if cell and not NUMBER.fullmatch(cell)]
    return bool(words) and all(re.fullmatch('"([^"]|"")*"', word) for word in words)


def _quotes_are_regular(lines: Sequence[str], delimiter: str) -> bool:
    """Tab-separated files often hold quotation marks as plain text."""
    if delimiter in (",", COLONS, "\x01") or not any('"' in line for line in lines):
        return delimiter not in (COLONS, "\x01")
    try:
        for _ in islice(split_rows(lines, delimiter, True, strict=True), _SAMPLE_ROWS):
            pass
    except csv.Error as error:
        return "end of data" in str(error) and delimiter == ";"  # The sample may end within a field of several lines.
    return True
