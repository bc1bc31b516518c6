"""Matrix Market: the entry (i, j) is an edge from i to j. SciPy parses a block of entries at a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from io import BytesIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.io

from graphmill.ingest.edges import check_node_count
from graphmill.ingest.formats.graph_table import AttributeTable, GraphTable, numbers_up_to
from graphmill.ingest.formats.text import SAMPLE_BYTES, read_blocks, read_whole
from graphmill.ingest.options import Options
from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import WEIGHT
from graphmill.support.errors import InputError

_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_DENSE_FACTOR = 20


class MatrixMarketTable(GraphTable):
    def __init__(self, path: Path, options: Options, workspace: Workspace) -> None:
        self._encoding = options.encoding
        banner, size, self._header_lines = _read_header(path, self._encoding)
        with _faults(path, self._header_lines - 2):
            rows, columns, self._entries, form, field, symmetry = scipy.io.mminfo(BytesIO(banner + size))
        check_node_count(max(rows, columns), str(path))
        if symmetry != "general" and rows != columns:
            raise InputError(f"{path}, line {self._header_lines}: a {symmetry} matrix must be square. Correct it.")
        self.weight = None if field == "pattern" else WEIGHT
        super().__init__(path, [self.weight] if self.weight else [], workspace)
        self._shape, self._dense = (rows, columns), form == "array"
        self._field = field if field in ("pattern", "complex") else "real"
        self._skew = symmetry == "skew-symmetric" and self._field == "real"
        self.undirected = symmetry != "general" and not self._skew
        self.sides = None if rows == columns else ("row", "column")
        if field == "complex":
            log.info(f"{path}: its values are complex, and the weights are their magnitudes")

    @cached_property
    def numbered_nodes(self) -> TableReader:  # type: ignore[override]
        return AttributeTable(self.path, pa.table({"id": np.arange(1, self._shape[0] + 1)}), "node", self._workspace)

    def ids(self, column: int, *, shared: bool) -> Iterator[Array]:
        return numbers_up_to(self._shape[column] if column < 2 else 0, self._workspace)

    def _parsers(self, size: int) -> Iterator[Callable[[], RowBatch]]:
        if self._dense:
            yield self._parse_dense
            return
        found = 0
        for block, line in read_blocks(self.path, self._encoding, size, self._header_lines):
            block = re.sub(rb"%.*", b"", block) if b"%" in block else block
            lines = line + _filled_lines(block)
            found += len(lines)
            yield partial(self._parse, block, line, lines)
        if found != self._entries:
            raise InputError(
                f"{self.path}: has {found:,} entries, and line {self._header_lines} says {self._entries:,}. "
                "If it was cut short, copy it again; otherwise correct that line."
            )

    def _parse(self, block: bytes, line: int, lines: Array) -> RowBatch:
        self._check_entries(block, line)
        header = f"%%MatrixMarket matrix coordinate {self._field} general\n{self._shape[0]} {self._shape[1]} "
        with _faults(self.path, line - 3):
            entries = scipy.io.mmread(BytesIO(f"{header}{len(lines)}\n".encode() + block))
        rows, columns, values = entries.row, entries.col, entries.data
        if self._skew:
            off = rows != columns
            rows, columns = np.r_[rows, columns[off]], np.r_[columns, rows[off]]
            values, lines = np.r_[values, -values[off]], np.r_[lines, lines[off]]
        return self._batch(rows, columns, values, lambda row: f"{self.path}, line {lines[row]}")

    def _parse_dense(self) -> RowBatch:
        """Its edges are the entries that are not zero."""
        text = read_whole(self.path, self._encoding, "a dense matrix", _DENSE_FACTOR, self._workspace)
        banner, size, _ = _read_header(self.path, self._encoding)
        body = "".join(line + "\n" for line in text.splitlines()[self._header_lines :]).encode()
        self._check_entries(body, self._header_lines + 1)
        with _faults(self.path, self._header_lines - 2):
            matrix = scipy.io.mmread(BytesIO(banner + size + body))
        rows, columns = np.nonzero(np.tril(matrix) if self.undirected else matrix)
        return self._batch(
            rows, columns, matrix[rows, columns], lambda at: f"{self.path}, entry ({rows[at] + 1}, {columns[at] + 1})"
        )

    def _batch(self, rows: Array, columns: Array, values: Array, place: Callable[[int], str]) -> RowBatch:
        arrays = [rows.astype(np.int64) + 1, columns.astype(np.int64) + 1]
        if self.weight:
            arrays.append(np.abs(values) if self._field == "complex" else values)
        return RowBatch(self, dict(enumerate(map(pa.array, arrays))), place)

    def _check_entries(self, block: bytes, line: int) -> None:
        """SciPy reads a number as far as it can and skips a line's rest, so `0,5` would be 0."""
        indices, numbers = 0 if self._dense else 2, {"pattern": 0, "real": 1, "complex": 2}[self._field]
        entry = r"[ \t]*(?:{}[ \t]*)?".format(r"[ \t]+".join([r"\d+"] * indices + [_NUMBER] * numbers))
        whole = pa.array([block], pa.large_binary())
        if not pc.match_substring_regex(whole, rf"^(?:{entry}\n)*{entry}$")[0].as_py():
            lines = pc.split_pattern(whole, "\n").flatten()
            at = pc.index(pc.match_substring_regex(lines, f"^{entry}$"), False).as_py()
            example = " ".join(["3", "1"][:indices] + ["-1.5e3", "0.5"][:numbers])
            raise InputError(
                f"{self.path}, line {line + at}: {lines[at].as_py()[:80].decode(errors='replace')!r} is no entry of a "
                f"{self._field} matrix, such as {example}. Correct it, or the kind of matrix in the first line."
            )


def _read_header(path: Path, encoding: str | None) -> tuple[bytes, bytes, int]:
    """The banner, as the standard spells it; the line of the size; and that line's number."""
    banner = None
    for block, first in read_blocks(path, encoding, SAMPLE_BYTES):
        for number, line in enumerate(map(bytes.strip, block.split(b"\n")), first):
            if line and banner is None:
                if not (words := re.match(rb"%+ ?matrixmarket\s(.*)", line.lower())):
                    raise InputError(
                        f"{path}: does not start with %%MatrixMarket. Add that line; if the file is a plain list of "
                        "edges, give it another ending."
                    )
                banner = b"%%MatrixMarket " + words[1] + b"\n"
            elif banner and line and not line.startswith(b"%"):
                if not re.fullmatch(rb"\d+\s+\d+" + (rb"" if b"array" in banner else rb"\s+\d+"), line):
                    raise InputError(f"{path}, line {number}: is not the size: rows, columns and entries. Add that.")
                return banner, line + b"\n", number
    raise InputError(f"{path}: ends before the line with its size. Copy it again.")


def _filled_lines(block: bytes) -> Array:
    """Which of its lines are not blank."""
    characters = np.frombuffer(block, np.uint8)
    starts = np.r_[0, np.flatnonzero(characters[:-1] == ord("\n")) + 1]
    return np.flatnonzero(np.maximum.reduceat(characters, starts) > ord(" "))


@contextmanager
def _faults(path: Path, offset: int) -> Iterator[None]:
    """`offset` turns SciPy's line numbers into the file's."""
    try:
        yield
    except (ValueError, OverflowError, MemoryError) as error:
        if found := re.match(r"Line (\d+): (.*)", str(error)):
            line = 1 if found[1] == "1" else int(found[1]) + offset
            raise InputError(f"{path}, line {line}: {found[2].rstrip('.')}. Correct it.") from None
        raise InputError(f"{path}: is not valid Matrix Market ({error}). Correct it.") from None
