"""A block of a wide text table as one array of cells.

A block has fewer rows the wider the table is, so any work for each column of each block would grow with the square of
the width. Here a column costs nothing until it is asked for, and many are taken in one call.
"""

from collections.abc import Iterator, MutableMapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

WIDE = 256  # columns

_ROW_END = b"\x1e"


class Cells(MutableMapping[int, pa.Array]):
    def __init__(self, cells: pa.Array, stride: int, columns: Sequence[int]) -> None:
        self._cells, self._starts, self._columns = cells, np.arange(0, len(cells), stride, dtype=np.int32), columns
        self._replaced: dict[int, pa.Array] = {}

    def stacked(self, columns: Sequence[int]) -> pa.Array | None:
        """One column after the other. None if some are no longer as they were written."""
        if self._replaced and not self._replaced.keys().isdisjoint(columns):
            return None
        return self._cells.take((np.array(columns, np.int32)[:, None] + self._starts).ravel())

    def __getitem__(self, column: int) -> pa.Array:
        return self._replaced[column] if column in self._replaced else self._cells.take(self._starts + column)

    def __setitem__(self, column: int, cells: pa.Array) -> None:
        self._replaced[column] = cells

    def __delitem__(self, column: int) -> None:
        raise NotImplementedError

    def __contains__(self, column: object) -> bool:
        return column in self._columns

    def __iter__(self) -> Iterator[int]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def parse(block: bytes, delimiter: bytes, quoted: bool, width: int, columns: Sequence[int]) -> Cells | None:
    """Arrow reads it with a cell on each line. None unless each line of the block is a row of that width."""
    if _ROW_END in block or b"\x1d" in block:
        return None
    pieces = block.split(b'"') if quoted else [block]
    rows = sum(piece.count(b"\n") for piece in pieces[::2])
    if rows != block.count(b"\n") or not rows:
        return None
    pieces[::2] = (
        piece.replace(b"\n", delimiter + _ROW_END + delimiter).replace(delimiter, b"\n") for piece in pieces[::2]
    )
    block = b'"'.join(pieces)
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=["cell"], use_threads=False, block_size=1 << 17),
            pyarrow.csv.ParseOptions(delimiter="\x1d", quote_char='"' if quoted else False, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types={"cell": pa.string()}, check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != rows * (width + 1):
        return None
    cells = Cells(table.column(0).combine_chunks(), width + 1, columns)
    return cells if pc.all(pc.equal(cells[width], _ROW_END.decode())).as_py() else None
