"""From a table's stored columns to the cells that `TableEncoder` makes its features of."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphmill.ingest.database.terms import FOLDED_BUCKETS, folded
from graphmill.ingest.dates import CYCLE_WIDTH, cycles
from graphmill.ingest.encoding import Encoding
from graphmill.ingest.fields import Category, Cycles, Terms, TextEmbedding, Vector
from graphmill.ingest.table_encoder import FeatureColumns, TableEncoder
from graphmill.ingest.tables import TableReader
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import Categories, Column, SparseMatrix
from graphmill.store.database import EMBEDDING, TERMS, VALUES
from graphmill.support.errors import InputError

_LARGEST = float(np.finfo(np.float32).max)


class StoredFeatures:
    """`columns` are the table's node columns, and `used` the positions of those that models may read."""

    def __init__(
        self,
        table: TableReader,
        columns: Mapping[str, Column],
        used: Sequence[int],
        own_time: tuple[int, Array] | None,
        text_model: str | None,
        workspace: Workspace,
    ) -> None:
        self._table, self._workspace = table, workspace
        self._numeric: dict[int, Array | SparseMatrix] = {}
        self._categorical: dict[int, Categories] = {}
        self._vectors: dict[int, Vector] = {}
        for column in used:
            name = table.unique_name(column)
            cells = columns.get(EMBEDDING + name, columns.get(TERMS + name, columns[VALUES + name]))
            if isinstance(cells, Categories):
                self._categorical[column] = cells
            elif isinstance(cells, SparseMatrix):
                self._numeric[column], self._vectors[column] = cells, Terms(name, FOLDED_BUCKETS)
            elif isinstance(cells, np.ndarray) and cells.ndim == 2:
                model, width = text_model if EMBEDDING + name in columns else None, cells.shape[1]
                self._vectors[column] = TextEmbedding(name, width, model) if model else Vector(name, width)
                self._numeric[column] = cells
            elif isinstance(cells, np.ndarray) and cells.dtype.kind != "M":  # Other dates may lie after an example.
                self._numeric[column] = cells
        if own_time and own_time[1].dtype.kind == "M":
            column, self._numeric[own_time[0]] = own_time
            self._vectors[column] = Cycles(table.unique_name(column), CYCLE_WIDTH)

    def encoder(self, guessed: set[int], fixed: Encoding | None) -> Callable[[], TableEncoder] | None:
        """None if there is no feature. The cells are written when it is called."""
        numeric, categorical = list(self._numeric), list(self._categorical)
        if fixed:
            numeric, categorical = self._columns_of(fixed)
        chosen = FeatureColumns(numeric, categorical, guessed, fixed, vectors=self._vectors, robust=True)
        return (lambda: self._encoder(chosen)) if chosen.used else None

    def _columns_of(self, fixed: Encoding) -> tuple[list[int], list[int]]:
        numeric, categorical = list[int](), list[int]()
        for field in fixed.fields:
            column, coded = self._table.require(field.name, "--encoding-from"), isinstance(field, Category)
            vector = field if isinstance(field, Vector) else None
            if column not in (self._categorical if coded else self._numeric) or vector != self._vectors.get(column):
                raise InputError(
                    f"{self._table.path}, {self._table.describe(column)}: is not the kind of feature that "
                    "--encoding-from has. Use the schema and the text model of that import."
                )
            (categorical if coded else numeric).append(column)
        return numeric, categorical

    def _encoder(self, chosen: FeatureColumns) -> TableEncoder:
        workspace, coded = self._workspace, [self._categorical[column] for column in chosen.categorical]
        width = sum(self._vectors[column].width if column in self._vectors else 1 for column in chosen.numeric)
        count = len([*coded, *self._numeric.values()][0])
        numbers = workspace.new_array(np.float32, (width,)) if width else None
        codes = workspace.new_array(np.int32, (len(coded),)) if coded else None
        step = workspace.rows_per_piece(4 * (width + len(coded)))
        gaps = np.zeros(len(coded), bool)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            if numbers:
                numbers.append(np.column_stack([self._numbers(column, rows) for column in chosen.numeric]))
            if codes:
                piece = np.column_stack([one.codes[rows] for one in coded])
                gaps |= (piece < 0).any(0)
                codes.append(np.where(piece < 0, [len(one.names) for one in coded], piece))
                workspace.release(*(one.codes for one in coded))
        names = ([*one.names.tolist(), *[""] * gap] for one, gap in zip(coded, gaps.tolist(), strict=True))
        texts = [{str(name): code for code, name in enumerate(own)} for own in names]
        none = np.empty((count, 0), np.float32)
        cells = numbers.finish() if numbers else none, codes.finish() if codes else none
        return TableEncoder(self._table, chosen, cells, texts, workspace, of_edges=False)

    def _numbers(self, column: int, rows: slice) -> Array:
        cells = self._numeric[column]
        if isinstance(cells, SparseMatrix):
            out = folded(cells, FOLDED_BUCKETS, rows.start, rows.stop)
            self._workspace.release(cells.offsets, cells.indices)
            return out
        if cells.dtype.kind == "M":
            out = cycles(cells[rows])
        elif cells.ndim == 2:
            out = np.nan_to_num(cells[rows])
        else:
            out = cells[rows].astype(np.float64).clip(-_LARGEST, _LARGEST).astype(np.float32)
        self._workspace.release(cells)
        return out
