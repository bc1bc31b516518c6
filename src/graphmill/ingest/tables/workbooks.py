"""A sheet of a workbook. It becomes CSV, so that its titles, header and totals are found as a text table's are."""

import csv
import datetime
import re
import warnings
import zipfile
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from graphmill.ingest.array_files import require_file
from graphmill.ingest.locations import split_sheet
from graphmill.ingest.options import Options
from graphmill.ingest.tables import headings
from graphmill.ingest.tables.dialect import HeaderTest
from graphmill.ingest.tables.streams import read_lines
from graphmill.ingest.tables.table import plain
from graphmill.ingest.tables.text import TextTable
from graphmill.ingest.workspace import Workspace, log
from graphmill.support.errors import InputError, suggest
from graphmill.support.memory import format_size

_MEMORY_FACTOR = 3  # Calamine holds a sheet whole, in about that many times the size of its XML.
_EXACT = 1e15  # A spreadsheet keeps 15 digits.


class SheetTable(TextTable):
    def __init__(
        self, path: Path, role: str, options: Options, workspace: Workspace, is_header: HeaderTest | None
    ) -> None:
        self._csv = workspace.scratch_file()
        self._inner_lines: list[int] = []  # of the CSV: those that go on with a cell of the line above
        with self._csv.open("w", encoding="utf-8", newline="") as file:
            writer, line = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL), 1
            for row in _rows(path, role, workspace):
                cells = [_text(cell, "," if options.decimal == "comma" else ".") for cell in row]
                if cells and re.match("#+ ", cells[0]) and not any(cells[1:]):  # A remark, as in a text file.
                    cells = []
                writer.writerow(cells)
                breaks = "".join(cells).count("\n")
                self._inner_lines += range(line + 1, line + 1 + breaks)
                line += 1 + breaks
        usual = is_header or partial(headings.is_header, role, options)

        def has_names(cells: list[str], later: list[list[str]]) -> bool:
            return usual(cells, later) or _stands_apart(cells, later, path, role)

        super().__init__(path, role, replace(options, delimiter=",", quoted=True, verbatim=False), workspace, has_names)
        self.delimiter, self.decimal = None, options.decimal or "point"

    def _lines(self, size: int) -> Iterator[bytes]:
        return read_lines(self._csv, None, size)

    def _at(self, line: int) -> str:
        return f"{self.path}, row {line - bisect_right(self._inner_lines, line)}"


def _stands_apart(cells: list[str], later: list[list[str]], path: Path, role: str) -> bool:
    """Nearly every sheet has a header, so words that stand nowhere below are one. Triples must repeat their own."""
    below = [cell for row in later for cell in row]
    if role not in ("edges", "nodes", "features", "triples") or len(cells) < 2 or not later:
        return False
    if not all(cells) or re.search("[0-9]", "".join(cells)) or not set(cells).isdisjoint(below):
        return False
    if role == "triples" and 2 * len(set(below)) > len(below):
        return False
    log.info(f"{path}: {cells[:20]} is taken as its header. If it is a row like the others, add --no-header {role}")
    return True


def _rows(path: Path, role: str, workspace: Workspace) -> Iterator[list[Any]]:
    """From the sheet's first row, without the empty columns on its left."""
    import python_calamine as calamine

    name, wanted = split_sheet(str(path))
    require_file(file := Path(name))
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                size = _MEMORY_FACTOR * max((entry.file_size for entry in archive.infolist()), default=0)
            if size > workspace.memory:
                raise InputError(f"{file}: takes {format_size(size)} to read. Raise --memory, or save it as CSV.")
        with calamine.CalamineWorkbook.from_path(file) as book, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about an argument that earlier versions lack
            sheet = book.get_sheet_by_name(_choose_sheet(book, file, wanted, role))
        yield from sheet.iter_rows() if sheet.height else ()
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file}: cannot be read as a workbook ({error}). Save it again, or if it is text, call it .txt."
        ) from None


def _choose_sheet(book: Any, file: Path, wanted: str | None, role: str) -> str:
    """The one that is named, else that called after the role, else the only one that shows a table."""
    from python_calamine import SheetVisibleEnum

    names: list[str] = book.sheet_names
    if wanted is not None:
        found = [name for name in names if name == wanted] or [name for name in names if plain(name) == plain(wanted)]
        if len(found) != 1:
            raise InputError(f"{file}: has no sheet {wanted!r}. {suggest(wanted, names)}")
        return found[0]
    found = [name for name in names if plain(name) in (role, role.removesuffix("s"))]
    if len(names) > 1 and not found:
        shown = (one.name for one in book.sheets_metadata if one.visible == SheetVisibleEnum.Visible)
        shapes = {name: ((sheet := book.get_sheet_by_name(name)).height, sheet.width) for name in shown}
        found = [name for name in shapes if min(shapes[name]) > 1] or [name for name in shapes if shapes[name][0]]
    if len(found := found or names[:1]) != 1:
        raise InputError(f"{file}: has the sheets {found}. Name the one with the {role}, as in '{file}#{found[0]}'.")
    if len(names) > 1:
        log.info(f"{file}: the {role} are read from its sheet {found[0]!r}")
    return found[0]


def _text(cell: object, decimal_mark: str) -> str:
    if isinstance(cell, str):
        return re.sub(r"\r\n?", "\n", cell.strip(" \t")).replace("\0", "") if cell != "\\N" else ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell)) if abs(cell) < _EXACT else f"{cell:.14e}"
    if isinstance(cell, float):
        return repr(cell).replace(".", decimal_mark)
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    return str(cell).lower() if isinstance(cell, bool) else str(cell)
