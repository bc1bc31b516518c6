"""Adjacency lists, as NetworkX writes them: on each line a node, and then the targets of its edges."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.formats.detection import NETWORKX_HEADER
from graphmill.ingest.formats.graph_table import GraphTable
from graphmill.ingest.formats.text import lines_of, read_blocks
from graphmill.ingest.options import Options
from graphmill.ingest.tables import values
from graphmill.ingest.tables.table import RowBatch
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError

_COMMENT = r"(^|\s)#+(\s.*)?$"


class AdjacencyTable(GraphTable):
    def __init__(self, path: Path, head: str, options: Options, workspace: Workspace) -> None:
        super().__init__(path, [], workspace)
        self._encoding = options.encoding
        lines = head.split("\n")
        above = list(takewhile(lambda line: line.strip()[:1] in ("", "#"), lines))
        rows = [row for line in lines[len(above) :] if (row := re.sub(_COMMENT, "", line).strip())]
        of_networkx = re.match(NETWORKX_HEADER, head)
        self._separator = _separator(rows, options.delimiter)
        self._colons = bool(rows) and all(re.match(r"[^\s:]+ ?:(\s|$)", row) for row in rows)
        named = {cell for row in rows for cell in re.split(self._separator or r"\s+", row)}
        firsts = (re.split(self._separator or r"\s+", line)[0] for line in above)
        ours = next((at for at, first in enumerate(firsts) if first in named and not of_networkx), len(above))
        self._skip = 3 if of_networkx else ours
        self._alone: dict[int, pa.Array] = {}  # nodes without neighbours, by the first line of their piece

    def ids(self, column: int, *, shared: bool) -> Iterator[values.Keys]:
        for _, names in sorted(self._alone.items()) if column == 0 else ():
            yield values.keys_of(names)

    def _parsers(self, size: int) -> Iterator[Callable[[], RowBatch]]:
        self._alone.clear()
        for block, line in read_blocks(self.path, self._encoding, size, self._skip):
            yield partial(self._parse, block, line)

    def _parse(self, block: bytes, line: int) -> RowBatch:
        lines = lines_of(block, self.path, line)
        if b"#" in block:
            lines = pc.ascii_trim_whitespace(pc.replace_substring_regex(lines, _COMMENT, ""))
            self._refuse(
                pc.starts_with(lines, "#"), line, "may be a comment or a node. Put a space after a comment's #"
            )
        if b"{" in block:
            attributes = pc.match_substring_regex(lines, r"\s\{(\}|'.*\})$")
            self._refuse(attributes, line, "has an edge's attributes, as an edge list has. Save the graph as GraphML")
        if self._colons:
            lines = pc.replace_substring_regex(lines, r"^([^\s:]+) ?:(\s|$)", r"\1 ")
        cells = pc.split_pattern_regex(lines, self._separator) if self._separator else pc.ascii_split_whitespace(lines)
        names, rows = cells.flatten(), pc.list_parent_indices(cells)
        filled = pc.not_equal(names, "")
        names, rows = names.filter(filled), rows.filter(filled).to_numpy()
        is_first = np.diff(rows, prepend=-1) != 0
        firsts = np.flatnonzero(is_first)
        degrees = np.diff(firsts, append=len(rows)) - 1
        if not degrees.all():
            self._alone[line] = names.take(firsts[degrees == 0])
        rows = rows[~is_first]
        ends = {0: names.take(np.repeat(firsts, degrees)), 1: names.filter(pa.array(~is_first))}
        return RowBatch(self, ends, lambda row: f"{self.path}, line {line + rows[row]}")

    def _refuse(self, wrong: pa.Array, line: int, message: str) -> None:
        if (row := values.first_true(wrong)) is not None:
            raise InputError(f"{self.path}, line {line + row}: {message}.")


def _separator(rows: list[str], delimiter: str | None) -> str | None:
    """A pattern, or None for white space: the one by which most neighbours are nodes with a line of their own."""
    if delimiter:
        return None if delimiter == " " else rf" *\x{ord(delimiter):02x} *"
    text = "\n".join(rows)
    patterns: list[str | None] = [None, *(f" *{mark} *" for mark in "\t,;" if mark in text)]
    if re.search(r"\t.*\t", text):
        patterns.insert(0, patterns.pop(1))
    if re.search("[,;]", text):
        patterns.insert(0, r"[\s,;]+")

    def fit(pattern: str | None) -> tuple[float, bool]:
        cells = [re.split(pattern or r"\s+", row) for row in rows]
        firsts, others = {row[0].rstrip(":") for row in cells}, [cell for row in cells for cell in row[1:] if cell]
        return sum(cell in firsts for cell in others) / max(len(others), 1), bool(others)

    return max(patterns, key=fit)
