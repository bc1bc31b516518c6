"""How a table's columns became features. It is kept, so that later rows and stores can be encoded the same way."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from graphmill.ingest.features import take_dense
from graphmill.ingest.fields import (
    NO_ROW,
    Category,
    Field,
    Number,
    Scales,
    Uncoded,
    category_key,
    encode_cell,
    fit_numbers,
    rows_to_fit,
)
from graphmill.ingest.spelling import positions
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import Graph, SparseMatrix
from graphmill.store.manifest import ENCODING, read_manifest
from graphmill.support.documents import read_document
from graphmill.support.errors import InputError, suggest

if TYPE_CHECKING:
    from graphmill.sources.sharding import Listing

_PIECE_FLOATS = 1 << 20
_ROUNDING = 1e-3  # of a column's spread


class Encoding(Struct, omit_defaults=True):
    fields: list[Field]
    prepared: bool = False  # Numbers were standardised, so the features need no scaling.
    order: list[int] = []  # Unless prepared or in the table's order: where each feature stood among the table's.
    robust: bool = False  # Numbers with a heavy tail get a logarithmic scale.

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
                encode_cell(field, row.get(field.name), out[at, start : start + field.width], f"row {at}")
        return out

    def refit(
        self, table: Any, rows: Array, uncoded: Uncoded | None = None, listing: Listing | None = None
    ) -> Encoding:
        """This encoding as it would be had it been fitted on `rows` of the `table` that it made.

        It is `self` if that changes nothing but rounding. Categories can only become fewer. Where ranks divide the
        table's rows, each gives its own, and `listing` says where those stand.
        """
        uncoded, rows = uncoded or {}, np.sort(rows)
        rows = np.delete(rows, _without_row(uncoded, rows))
        listing = listing and listing.subset(rows)
        if not (count := listing.count if listing else len(rows)) or not (self.prepared or uncoded.keys() - {NO_ROW}):
            return self
        scales = Scales([(start, one) for start, one in self.places() if isinstance(one, Number)])
        picked = rows_to_fit(np.arange(count), len(scales.names))
        own, places = listing.find(picked) if listing else (slice(None), picked)
        used, chosen = _used_features(table, rows), rows[places]
        gaps = scales.flagged & np.append(used, False)[scales.starts + 1]
        for at, name in enumerate(scales.names):
            gaps[at] |= name in uncoded and np.isnan(uncoded[name][rows]).any()
        step = max(1, _PIECE_FLOATS // self.width)
        parts = np.split(chosen, range(step, len(chosen), step))
        sample = np.concatenate([scales.decode(_dense_rows(table, part), uncoded, part) for part in parts])
        if listing:
            sample, used, gaps = (
                listing.joined(own, sample, len(picked)),
                listing.anywhere(used),
                listing.anywhere(gaps),
            )
        numbers = iter(fit_numbers(scales.names, sample, gaps, self.prepared, self.robust))
        fields: list[Field] = []
        for start, one in self.places():
            if isinstance(one, Category):
                one = Category(one.name, [value for at, value in enumerate(one.values) if used[start + at]])
            elif isinstance(one, Number) and not _same_scale(one, fitted := next(numbers)):
                one = fitted
            fields.append(one)
        return self if fields == self.fields else msgspec.structs.replace(self, fields=fields)

    def translate(
        self, table: Any, theirs: Encoding, where: str, uncoded: Uncoded | None = None
    ) -> NDArray[Any] | SparseMatrix:
        """Features that `theirs` made, as this encoding would have made them from the same rows."""
        as_written = not (self.prepared or theirs.prepared or uncoded)  # Then no gap was filled.
        if theirs.fields == self.fields or (as_written and _layout(theirs) == _layout(self)):
            return table  # type: ignore[no-any-return]
        convert = self._converter(theirs, where, uncoded or {})
        step = max(1, _PIECE_FLOATS // max(self.width, theirs.width))
        starts = range(0, max(len(table), 1), step)
        pieces = (convert(dense_piece(table, start, step), slice(start, start + step)) for start in starts)
        if isinstance(table, SparseMatrix):
            return _sparse(pieces, self.width)
        out = np.empty((len(table), self.width), np.float32)
        for start, piece in zip(starts, pieces, strict=True):
            out[start : start + step] = piece
        return out

    def _converter(self, theirs: Encoding, where: str, uncoded: Uncoded) -> Callable[[Array, slice], Array]:
        found = {field.name: (start, field) for start, field in theirs.places()}
        numbers: list[tuple[int, Number]] = []
        others: list[tuple[int, Number]] = []
        copied: list[tuple[int, int]] = []  # A feature of ours, and the one of theirs that is the same.
        keyed: list[tuple[int, Array, Array]] = []
        for start, field in self.places():
            first, other = found.get(field.name, (0, None))
            if isinstance(field, Number) and isinstance(other, Number):
                numbers.append((start, field))
                others.append((first, other))
            elif isinstance(field, Category) and isinstance(other, Category):
                places = np.array(positions(field.values, other.values), np.int64)
                copied += [(start + at, first + place) for at, place in enumerate(places.tolist()) if place >= 0]
                held = uncoded.get(field.name) if (places < 0).any() else None
                keys = np.where(places < 0, [category_key(value) for value in field.values], np.nan)
                keyed += [] if held is None else [(start, keys, held)]
                matched = (places >= 0) | (False if held is None else np.isin(keys, held))
                _check_shared(field, other, matched, where)
            elif field == other:
                copied += [(start + at, first + at) for at in range(field.width)]
            else:
                raise InputError(
                    f"{where}: has no {type(field).__name__.lower()} feature {field.name!r}, which the run was trained "
                    "on. Import it again with that column, and with --encoding-from RUN."
                )
        to, source = np.array(copied, np.int64).reshape(-1, 2).T
        ours, scales = Scales(numbers), Scales(others)

        def convert(features: Array, rows: slice) -> Array:
            out = np.zeros((len(features), self.width), np.float32)
            ours.encode(scales.decode(features, uncoded, rows), out)
            out[:, to] = features[:, source]
            for start, keys, held in keyed:
                out[:, start : start + len(keys)] += held[rows, None] == keys
            out[_without_row(uncoded, rows)] = 0
            return out

        return convert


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
        return {ENCODING: msgspec.to_builtins(self)}


def store_encodings(graph: Graph) -> Encodings:
    """Empty where the features came as arrays, and for a graph that was not imported."""
    return Encodings.of(graph._report)


class _Run(Struct):
    model: dict[str, Any]


def earlier_encodings(path: Path | None) -> Encodings:
    """Those of the run or the store that `--encoding-from` names."""
    if path is None:
        return Encodings()
    if (path / "run.json").is_file():
        remedy = "Name the run's store instead."
        found = Encodings.of(read_document(path / "run.json", _Run, "graphmill-run", 2, remedy=remedy).model)
    else:
        found = Encodings.of(read_manifest(path).report)
    if not (found.nodes or found.edges):
        raise InputError(f"{path}: keeps no encoding, for its features were no table's columns. Leave the flag out.")
    return found


def _layout(encoding: Encoding) -> list[tuple[type, str, int]]:
    return [(type(field), field.name, field.width) for field in encoding.fields]


def _without_row(uncoded: Uncoded, rows: Array | slice) -> Array:
    """The positions among `rows` of the nodes that the table did not list. Their features are zeros."""
    return np.flatnonzero(np.isinf(next(iter(uncoded.values()))[rows]) if uncoded else [])


def _check_shared(ours: Category, theirs: Category, matched: Array, where: str) -> None:
    known, given = [value for value in ours.values if value], [value for value in theirs.values if value]
    if known and given and not any(found and value for found, value in zip(matched, ours.values, strict=True)):
        raise InputError(
            f"{where}: its column {ours.name!r} has values such as {given[0][:80]!r}, and none of those that the run "
            f"was trained on, such as {known[0][:80]!r}. Write them the same way; if all are new, import it with "
            "--encoding-from RUN."
        )


def _same_scale(old: Number, new: Number) -> bool:
    before, after = ((one.fill, one.centre, one.spread, *one.limits) for one in (old, new))
    alike = old.flagged == new.flagged and math.isclose(old.knee or 0, new.knee or 0, rel_tol=_ROUNDING)
    return alike and np.allclose(before, after, rtol=1e-6, atol=_ROUNDING * new.spread)


def _used_features(table: Any, rows: Array) -> Array:
    """[width]: whether a feature is 1 in any of `rows`. It tells of flags and categories alone."""
    used, wanted = np.zeros(table.shape[1], bool), np.zeros(len(table), bool)
    wanted[rows] = True
    cost = len(table.values) // max(1, len(table)) if isinstance(table, SparseMatrix) else table.shape[1]
    for start in range(0, len(table), step := max(1, _PIECE_FLOATS // max(1, cost))):
        if isinstance(table, SparseMatrix):
            offsets = table.offsets[start : start + step + 1]
            used[table.indices[offsets[0] : offsets[-1]][np.repeat(wanted[start : start + step], np.diff(offsets))]] = 1
        else:
            used |= (table[start : start + step][wanted[start : start + step]] > 0.5).any(0)
    return used


def _dense_rows(table: Any, rows: Array) -> Array:
    return take_dense(table, rows, Workspace()) if isinstance(table, SparseMatrix) else np.asarray(table[rows])


def dense_piece(table: NDArray[Any] | SparseMatrix, start: int, count: int) -> NDArray[Any]:
    return table.dense(start, start + count) if isinstance(table, SparseMatrix) else table[start : start + count]


def _sparse(pieces: Iterable[Array], width: int) -> SparseMatrix:
    parts = [(np.count_nonzero(rows, axis=1), np.nonzero(rows)[1], rows[rows != 0]) for rows in pieces]
    lengths, indices, values = map(np.concatenate, zip(*parts, strict=True))
    return SparseMatrix(np.concatenate([[0], np.cumsum(lengths)]), indices.astype(np.int32), values, width)
