"""Cells that a spreadsheet would run as formulas. Writers put an apostrophe before them, and readers take it off.

Text that already looks escaped, such as `'=1`, gets another apostrophe, so every id reads back as it was.
"""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

# For Python's engine and Arrow's. A spreadsheet may strip blanks, and the quotes of a file that is not quoted.
_PAD = r'[ \t\r\n"]*'
_FORMULA = rf"(?s)^'*([\t\r]|{_PAD}([=@]|[+-].))"
_SIGNED_NUMBER = rf"^'*{_PAD}[+-][$€£]?([0-9][0-9.,]*|[.,][0-9]+)([eE][+-]?[0-9]+)?%?{_PAD}$"
MAY_BE_ESCAPED = re.compile(rf"'([\t\r]|{_PAD}[=@+-])".encode())  # A quick look at a file's bytes.

_is_formula, _is_number = re.compile(_FORMULA).match, re.compile(_SIGNED_NUMBER).match

log = logging.getLogger("graphmill")


class Escaper:
    """Escapes the cells of one command's files, and counts them."""

    def __init__(self, verbatim: bool = False) -> None:
        self.verbatim, self.count = verbatim, 0

    def cell(self, text: str) -> str:
        if self.verbatim or not _is_formula(text) or _is_number(text):
            return text
        self.count += 1
        return "'" + text

    def column(self, cells: pa.Array) -> pa.Array:
        """Of any type: only text changes."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if self.verbatim or not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
            return cells
        if not (count := pc.sum(risky := _formulas(cells)).as_py()):
            return cells
        self.count += count
        return pc.if_else(risky, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)

    def announce(self, path: Path) -> None:
        if self.count:
            log.warning(
                f"{path}: an apostrophe keeps {self.count:,} cell{'s' * (self.count > 1)} from running as a formula in "
                "a spreadsheet. graphmill reads them back without it; --verbatim leaves it out."
            )


def has_bare_formula(cells: pa.Array) -> bool:
    """A file with one was not escaped, so its apostrophes belong to its text."""
    import pyarrow.compute as pc

    return bool(pc.any(pc.and_not(_formulas(cells), pc.starts_with(cells, "'"))).as_py())


def unescape(cells: pa.Array) -> pa.Array:
    """The same array, if no cell is escaped."""
    import pyarrow.compute as pc

    if not pc.any(marked := pc.starts_with(cells, "'")).as_py():
        return cells
    escaped = pc.and_(marked, _formulas(cells))
    return pc.if_else(escaped, pc.utf8_slice_codeunits(cells, 1), cells) if pc.any(escaped).as_py() else cells


def read_back(cells: pa.Array) -> pa.Array:
    """`cells` are all of one file's."""
    restored = unescape(cells)
    return cells if restored is cells or has_bare_formula(cells) else restored


def _formulas(cells: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    found = pc.match_substring_regex(cells, _FORMULA)
    return pc.and_not(found, pc.match_substring_regex(cells, _SIGNED_NUMBER)) if pc.any(found).as_py() else found
