"""RDF's N-Triples and N-Quads, as a table of subject, predicate and object."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.tables.streams import decode, read_lines
from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError

_NODE = r'<[^<>\s]+>|_:[^\s<"]*[^\s<".]'
_LITERAL = r'"(?:[^"\\]|\\.)*"(?:@[-a-zA-Z0-9]+|\^\^<[^<>\s]+>)?'
_STATEMENT = rf"^\s*(?P<s>{_NODE})\s*(?P<p><[^<>\s]+>)\s*(?:(?P<o>{_NODE})|{_LITERAL})\s*(?:{_NODE})?\s*\.\s*(?:#.*)?$"


class NTriplesTable(TableReader):
    """Names are IRIs without their angle brackets. A literal is no entity, so its statement is left out."""

    def __init__(self, path: Path, encoding: str | None, workspace: Workspace) -> None:
        super().__init__(path, ["subject", "predicate", "object"], workspace)
        self._encoding = encoding
        self._literals: dict[int, int] = {}  # by the first line of a piece, for several threads parse

    @property
    def literals(self) -> int:
        return sum(self._literals.values())

    def _sample(self) -> RowBatch | None:
        return next((batch for parse in self._parsers(256 << 10) if len(batch := parse())), None)

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        self._literals.clear()
        return self._parsers(self._workspace.piece_bytes)

    def _parsers(self, size: int) -> Iterator[Callable[[], RowBatch]]:
        line = 1
        for block in read_lines(self.path, self._encoding, size):
            yield partial(self._parse, block, line)
            line += block.count(b"\n")

    def _parse(self, block: bytes, line: int) -> RowBatch:
        lines = pc.split_pattern(pa.array([decode(block, self.path, line)]), "\n").flatten()
        parts = pc.extract_regex(lines, _STATEMENT)
        faults = pc.and_not(parts.is_null(), pc.match_substring_regex(lines, r"^\s*(#|$)"))
        if (row := pc.index(faults, True).as_py()) >= 0:
            raise InputError(
                f"{self.path}, line {line + row}: is not an N-Triples statement, such as <s> <p> <o> . "
                "Correct it; convert Turtle or RDF/XML to N-Triples first."
            )
        terms = parts.flatten()
        rows = np.flatnonzero(pc.not_equal(terms[2], "").fill_null(False).to_numpy(zero_copy_only=False))
        self._literals[line] = len(parts) - parts.null_count - len(rows)
        columns = {column: pc.ascii_trim(term.take(rows), "<>") for column, term in enumerate(terms)}
        return RowBatch(self, columns, lambda row: f"{self.path}, line {line + rows[row]}")
