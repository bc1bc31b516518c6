"""How a table's columns became features. It is kept, so that later rows and stores can be encoded the same way."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from graphmill.store import Graph, SparseMatrix
from graphmill.store.manifest import ENCODING, read_manifest
from graphmill.support.documents import read_document
from graphmill.support.errors import InputError, suggest

MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?")  # in place of a number

_PIECE_FLOATS = 1 << 22


class Number(Struct, tag="number", tag_field="kind", omit_defaults=True):
    """(value - centre) / spread, with `fill` for a missing value. If `flagged`, a second feature is 1 for those."""

    name: str
    fill: float
    centre: float = 0.0
    spread: float = 1.0
    flagged: bool = False

    @property
    def width(self) -> int:
        return 1 + self.flagged


class Category(Struct, tag="category", tag_field="kind"):
    """A feature for each of `values`, among which a blank may be. Any other value gives zeros."""

    name: str
    values: list[str]

    @property
    def width(self) -> int:
        return len(self.values)


class Vector(Struct, tag="vector", tag_field="kind"):
    """A list of numbers, as it is."""

    name: str
    width: int


Field = Number | Category | Vector


class Encoding(Struct):
    fields: list[Field]
    prepared: bool = False  # Numbers were standardised, so the features need no scaling.

    @property
    def width(self) -> int:
        return sum(field.width for field in self.fields)

    def places(self) -> Iterator[tuple[int, Field]]:
        """Each field, behind the position of its first feature."""
        start = 0
        for field in self.fields:
            yield start, field
            start += field.width

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> NDArray[np.float32]:
        """[rows, width], from values by column name. A column that a row lacks is missing there."""
        out = np.zeros((len(rows), self.width), np.float32)
        names = {field.name for field in self.fields}
        for at, row in enumerate(rows):
            if unknown := [name for name in row if name not in names]:
                raise InputError(
                    f"row {at}: {unknown[0]!r} is not a feature. {suggest(str(unknown[0]), sorted(names))}"
                )
        for start, field in self.places():
            for at, row in enumerate(rows):
                _encode_cell(field, row.get(field.name), out[at, start : start + field.width], f"row {at}")
        return out

    def translate(
        self, table: NDArray[Any] | SparseMatrix, theirs: Encoding, where: str
    ) -> NDArray[Any] | SparseMatrix:
        """Features that `theirs` made, as this encoding would have made them from the same rows."""
        if theirs == self:
            return table
        found = {field.name: (start, field) for start, field in theirs.places()}
        for field in self.fields:
            other = found.get(field.name, (0, None))[1]
            if type(other) is not type(field) or (isinstance(other, Vector) and other != field):
                raise InputError(
                    f"{where}: has no {type(field).__name__.lower()} feature {field.name!r}, which the run was trained "
                    "on. Import it again with that column, and with --encoding-from RUN."
                )
        step = max(1, _PIECE_FLOATS // max(self.width, theirs.width))
        pieces = (self._translated(dense_piece(table, start, step), found) for start in range(0, len(table), step))
        return _sparse(pieces, self.width) if isinstance(table, SparseMatrix) else np.concatenate(list(pieces))

    def _translated(self, rows: NDArray[Any], found: dict[str, tuple[int, Field]]) -> NDArray[np.float32]:
        out = np.zeros((len(rows), self.width), np.float32)
        for start, field in self.places():
            first, other = found[field.name]
            if isinstance(field, Number) and isinstance(other, Number):
                values = rows[:, first].astype(np.float64) * other.spread + other.centre
                missing = rows[:, first + 1] != 0 if other.flagged else np.zeros(len(rows), bool)
                out[:, start] = (np.where(missing, field.fill, values) - field.centre) / field.spread
                if field.flagged:
                    out[:, start + 1] = missing
            elif isinstance(field, Category) and isinstance(other, Category):
                columns = {value: first + at for at, value in enumerate(other.values)}
                shared = [at for at, value in enumerate(field.values) if value in columns]
                out[:, [start + at for at in shared]] = rows[:, [columns[field.values[at]] for at in shared]]
            else:
                out[:, start : start + field.width] = rows[:, first : first + field.width]
        return out


class Encodings(Struct, omit_defaults=True):
    """By node type and by edge type."""

    nodes: dict[str, Encoding] = {}
    edges: dict[str, Encoding] = {}

    @classmethod
    def of(cls, holder: Mapping[str, Any]) -> Encodings:
        """From a store's report or a run's model."""
        return msgspec.convert(holder.get(ENCODING, {}), cls)

    def entry(self) -> dict[str, Any]:
        """The reverse of `of`."""
        return {ENCODING: msgspec.to_builtins(self)} if self.nodes or self.edges else {}


def store_encodings(graph: Graph) -> Encodings:
    """Empty where the features came as arrays, and for a graph that was not imported."""
    return Encodings.of(graph._report)


class _Run(Struct):
    model: dict[str, Any]


def read_encodings(path: Path) -> Encodings:
    """Those of a run or a store, for `--encoding-from`."""
    if (path / "run.json").is_file():
        remedy = "Name the run's store instead."
        found = Encodings.of(read_document(path / "run.json", _Run, "graphmill-run", 1, remedy=remedy).model)
    else:
        found = Encodings.of(read_manifest(path).report)
    if not (found.nodes or found.edges):
        raise InputError(f"{path}: keeps no encoding, for its features were no table's columns. Leave the flag out.")
    return found


def category_text(value: object) -> str:
    """As a table's reader spells it. An accent is the same whether or not it is a character of its own."""
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value).strip())


def _encode_cell(field: Field, value: Any, out: NDArray[np.float32], where: str) -> None:
    if isinstance(field, Category):
        if (text := category_text(value)) in field.values:
            out[field.values.index(text)] = 1
        return
    try:
        with np.errstate(over="ignore"):
            if isinstance(field, Vector):
                out[:] = np.asarray(value, np.float64).reshape(field.width)
            else:
                word = value.strip().casefold() if isinstance(value, str) else value
                missing = word is None or word in MISSING_WORDS or word != word
                number = field.fill if missing else float({"true": 1, "false": 0}.get(word, word))
                out[0], out[1:] = (number - field.centre) / field.spread, missing
    except (TypeError, ValueError, OverflowError):
        out[0] = math.nan
    if not np.isfinite(out).all():
        wanted = "a finite number" if isinstance(field, Number) else f"a list of {field.width} finite numbers"
        raise InputError(f"{where}, feature {field.name!r}: {str(value)[:80]!r} is not {wanted}. Correct it.")


def dense_piece(table: NDArray[Any] | SparseMatrix, start: int, count: int) -> NDArray[Any]:
    return table.dense(start, start + count) if isinstance(table, SparseMatrix) else table[start : start + count]


def _sparse(pieces: Iterator[NDArray[np.float32]], width: int) -> SparseMatrix:
    parts = [(np.count_nonzero(rows, axis=1), np.nonzero(rows)[1], rows[rows != 0]) for rows in pieces]
    lengths, indices, values = map(np.concatenate, zip(*parts, strict=True))
    return SparseMatrix(np.concatenate([[0], np.cumsum(lengths)]), indices.astype(np.int32), values, width)
