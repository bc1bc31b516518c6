"""KONECT's `out.*` files: `% sym|asym|bip KIND`, perhaps `% EDGES SOURCES TARGETS`, then ends, weight and time."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.edges import check_node_count
from graphmill.ingest.formats.graph_table import SOURCE, TARGET, GraphTable, numbers_up_to
from graphmill.ingest.formats.text import lines_of, read_blocks, rows_of
from graphmill.ingest.options import Options
from graphmill.ingest.tables import values
from graphmill.ingest.tables.table import RowBatch
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import TIME, WEIGHT
from graphmill.support.errors import InputError

_COMMENT = r"%|#(\s|$)"


class KonectTable(GraphTable):
    def __init__(self, path: Path, head: str, options: Options, workspace: Workspace) -> None:
        lines = head.strip().split("\n")
        structure, kind, *_ = *lines[0].lower().lstrip("%").split(), "unweighted"
        if kind == "dynamic" and options.edge_label is None:
            raise InputError(
                f"{path}: is a dynamic network, whose rows with -1 remove edges. Keep the rows that you mean and "
                "delete its first line, or learn that column with --edge-label weight."
            )
        rows = [line.strip() for line in lines if line.strip() and not re.match(_COMMENT, line.strip())]
        # The Network Repository's copies may have commas.
        self._delimiter = options.delimiter or ("," if rows and len(rows[0].split()) == 1 else " ")
        cells = [row.split(self._delimiter.strip() or None) for row in rows]
        width = max([2, *map(len, cells)])
        super().__init__(path, [WEIGHT, TIME][: width - 2], workspace)
        self._encoding = options.encoding
        self.undirected = structure == "sym"
        self.sides = (SOURCE, TARGET) if structure == "bip" else None
        # Without weights, the third column is there to make room for the fourth.
        padding = kind in ("unweighted", "positive") and width == 4 and {row[2] for row in cells if row[2:]} == {"1"}
        self.weight = WEIGHT if width > 2 and not (padding and self._all_ones()) else None
        self.time = TIME if width > 3 else None
        counts = re.fullmatch(r"%\s*(\d{1,18})\s+(\d{1,18})\s+(\d{1,18})\s*", lines[1] if lines[1:] else "")
        self._edges, *sizes = map(int, counts.groups()) if counts else (0, 0, 0)
        self._counts = sizes if self.sides else [max(sizes)] * 2
        check_node_count(max(sizes), str(path))
        self._rows: dict[int, int] = {}  # by the first line of a piece, for several threads parse
        self._numbered = True  # whether the ids are numbers from 1 to the counts

    def ids(self, column: int, *, shared: bool) -> Iterator[Array]:
        if self._edges not in (0, found := sum(self._rows.values())) and column == 0:
            log.warning(f"{self.path}: has {found:,} edges, and its second line says {self._edges:,}. Is it complete?")
        return numbers_up_to(self._counts[column] if self._numbered and column < 2 else 0, self._workspace)

    def _all_ones(self) -> bool:
        blocks = read_blocks(self.path, self._encoding, self._workspace.piece_bytes)
        return all(pc.all(pc.equal(self._split(*block).columns[2], "1"), min_count=0).as_py() for block in blocks)

    def _parsers(self, size: int) -> Iterator[Callable[[], RowBatch]]:
        self._rows.clear()
        for block, line in read_blocks(self.path, self._encoding, size):
            yield partial(self._parse, block, line)

    def _parse(self, block: bytes, line: int) -> RowBatch:
        batch = self._split(block, line)
        self._rows[line] = len(batch)
        for column, count in enumerate(self._counts) if len(batch) else ():
            keys = values.ids(batch, column)
            if isinstance(keys, np.ndarray):
                batch.columns[column] = pa.array(keys)
            if not (isinstance(keys, np.ndarray) and keys.min() >= 1 and keys.max() <= count):
                self._numbered = False
        return batch

    def _split(self, block: bytes, line: int) -> RowBatch:
        rows, at = rows_of(lines_of(block, self.path, line), _COMMENT)
        spaced = self._delimiter.isspace()
        cells = pc.ascii_split_whitespace(rows) if spaced else pc.split_pattern(rows, self._delimiter)
        offsets, flat = cells.offsets.to_numpy(), cells.flatten()
        widths = np.diff(offsets)
        if (wrong := (widths < 2) | (widths > len(self.names))).any():
            row = int(wrong.argmax())
            raise InputError(
                f"{self.path}, line {line + at[row]}: has {widths[row]} fields, where the columns are "
                f"{', '.join(self.names)}. Correct it."
            )
        columns = {}
        for column in range(len(self.names)):
            taken = flat.take(pa.array(offsets[:-1] + column, mask=widths <= column))
            columns[column] = taken.fill_null("1" if column == 2 else "")
        return RowBatch(self, columns, lambda row: f"{self.path}, line {line + at[row]}")
