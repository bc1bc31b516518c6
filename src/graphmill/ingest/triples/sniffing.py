"""Opening the tables of a knowledge graph.

They hold little but words and mostly have no header, so what tells a header in other tables would cost these their
first row. Here a row is a header only if its own reader knows it for one, and a row with all its fields is data.
"""

import re
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from graphmill.ingest.formats import open_graph
from graphmill.ingest.labels import NUMBER
from graphmill.ingest.options import Options
from graphmill.ingest.tables import Table, file_format, open_table
from graphmill.ingest.tables.dialect import (
    ANNOUNCED,
    COMMENT,
    Dialect,
    Row,
    choose_delimiter,
    fit_header,
    quotes_are_regular,
    split_rows,
)
from graphmill.ingest.tables.text import TextTable
from graphmill.ingest.workspace import Workspace

HeaderTest: TypeAlias = Callable[[list[str], list[list[str]]], bool]
"""Whether a row is the header, given the rows below it."""

_SAMPLE_ROWS, _MAX_TITLE_ROWS = 200, 20
_COUNT = re.compile("[0-9]{1,18}")
_SPACED_COMMENT, _ANY_COMMENT, _NO_COMMENT = "^#(?: .*)?$", f"^{COMMENT}.*", "(?!)"


class Sniffer:
    def __init__(self, options: Options, is_header: HeaderTest, header: bool | None = None) -> None:
        self._options, self._is_header, self._header = options, is_header, header
        self.count: int | None = None  # of rows, if the first line gives it, as in OpenKE's files
        self.saw_numbers = False  # Most of the first rows have a field that is a whole number.

    def open(self, path: Path, role: str, workspace: Workspace) -> Table:
        if file_format(path) == "text":
            graph = None if self._options.verbatim else open_graph(path, role, self._options, workspace)
            return graph or TextTable(path, role, self._options, workspace, self)
        return open_table(path, role, self._options, workspace)

    def __call__(self, text: str) -> Dialect:
        lines, delimiter = text.split("\n"), self._options.delimiter
        if self._options.verbatim:
            first = next(split_rows(lines, delimiter or "\t", False), Row(0, 0, []))
            return Dialect(delimiter or "\t", False, len(first.cells), comment=_NO_COMMENT)
        if announced := ANNOUNCED.fullmatch(lines[0]):
            delimiter, lines[0] = delimiter or announced[1], ""
        body = ["" if line.startswith(("#", "%")) else line for line in lines]
        body = body if any(body) else ["" if re.match(_SPACED_COMMENT, line) else line for line in lines]
        delimiter = delimiter or choose_delimiter(body[1:] if _COUNT.fullmatch(body[0].strip()) else body)
        quoted = _is_quoted(body, delimiter) if self._options.quoted is None else self._options.quoted
        rows = list(islice(split_rows(body, delimiter, quoted), _SAMPLE_ROWS))
        if not rows:
            return Dialect(delimiter, quoted, 0, len(lines))
        self.saw_numbers = 2 * sum(any(map(str.isdecimal, row.cells)) for row in rows) > len(rows)
        widths = Counter(len(row.cells) for row in rows)
        width = max(widths, key=lambda width: (widths[width], width))
        numeric = len(rows) > 2 and all(NUMBER.fullmatch(row.cells[0]) for row in rows[1:])
        comment = _ANY_COMMENT if numeric else _SPACED_COMMENT

        def found(skip_lines: int, header: list[str] | None = None, titles: int = 0) -> Dialect:
            return Dialect(delimiter, quoted, width, skip_lines, header, titles, comment=comment)

        def is_header(cells: list[str], line: int) -> bool:
            later = [row.cells for row in rows if row.line > line and row.cells != cells and len(row.cells) == width]
            return self._header is not False and len(cells) == width and self._is_header(cells, later)

        # Above the first plain row, a line that starts with # or % is a comment, a header or a row like any other.
        for number, line in enumerate(lines[: rows[0].line]):
            if is_header(_cells(line.lstrip("#% \t"), delimiter, quoted), number):
                return found(number + 1, _cells(line.lstrip("#% \t"), delimiter, quoted))
            is_comment = re.match(comment, line) or re.match(r"%([ %]|$)|#{2,}( |$)", line)
            if not is_comment and len(_cells(line, delimiter, quoted)) == width:
                return found(number)
        if rows[0].cells == ["0"] and len(rows) == 1:  # the count of no rows
            return Dialect(delimiter, quoted, 0, len(lines))
        if width > 1 and not any(rows[0].cells[1:]) and _COUNT.fullmatch(rows[0].cells[0]) and len(rows) > 1:
            self.count = int(rows.pop(0).cells[0])
        for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
            cells = fit_header(row.cells, [other.cells for other in rows[index + 1 :]], width)
            is_title = len(cells) != width or (bool(cells[0]) and sum(map(bool, cells)) <= width // 2)
            if not is_title and (self._header or is_header(cells, row.line)):
                return found(row.end, cells, index)
            if not is_title:
                break
        return found(rows[0].line)


def _cells(line: str, delimiter: str, quoted: bool) -> list[str]:
    return next(split_rows([line], delimiter, quoted), Row(0, 0, [])).cells


def _is_quoted(lines: list[str], delimiter: str) -> bool:
    """Between tabs, a quotation mark is part of a name, unless every name of the first rows is quoted."""
    if delimiter != "\t":
        return delimiter == "," or quotes_are_regular(lines, delimiter)
    cells = [cell for row in islice(split_rows(lines, delimiter, False), _SAMPLE_ROWS) for cell in row.cells[:3]]
    words = [cell for cell in cells if cell and not NUMBER.fullmatch(cell)]
    return bool(words) and all(re.fullmatch('"([^"]|"")*"', word) for word in words)
