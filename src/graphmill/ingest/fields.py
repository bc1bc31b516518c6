"""The fields of an `Encoding`: how one column of each kind becomes features, and how numbers are scaled."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

from graphmill.ingest.dates import cycles, parse_moment
from graphmill.ingest.moments import evenly, fit_log_scale, fit_moments
from graphmill.ingest.spelling import MISSING_WORDS, respelled, whole_numbers
from graphmill.ingest.workspace import Array
from graphmill.support.errors import InputError

Uncoded: TypeAlias = Mapping[str, Array]
"""By field, float64 [rows]: the values of a column whose features do not tell them all.

A held-out row may have a gap, an outlier or a category that training never saw, and that another encoding knows.
A gap is NaN, and a category its `category_key`. A node that had no row in the table is infinite.
"""
NO_ROW = ""  # Stands for a field in `Uncoded`, where that has nothing else to tell than which nodes had no row.

_FIT_FLOATS = 1 << 18
_DROWNED = 64  # A value this many times its size from the centre has lost two of its seven digits.


class Number(Struct, tag="number", tag_field="kind", omit_defaults=True):
    """(value - centre) / spread, with the value held between `low` and `high`, and `fill` for a missing one.

    If `flagged`, a second feature is 1 for those that are missing. With a `knee`, the value is first replaced by its
    signed logarithm, asinh(value / knee), of which `centre` and `spread` are then the moments.
    """

    name: str
    fill: float
    centre: float = 0.0
    spread: float = 1.0
    flagged: bool = False
    low: float | None = None
    high: float | None = None
    knee: float | None = None

    @property
    def width(self) -> int:
        return 1 + self.flagged

    @property
    def limits(self) -> tuple[float, float]:
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high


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


class Terms(Vector, tag="terms"):
    """Free text: its hashed words, folded into `width` buckets."""


class TextEmbedding(Vector, tag="text_embedding"):
    """Free text, as a sentence model embeds it."""

    model: str


class Cycles(Vector, tag="cycles"):
    """A row's own time: the sine and the cosine of its month, its weekday and its hour."""


Field = Number | Category | Vector | Terms | TextEmbedding | Cycles


class Scales:
    """Many `Number` fields at once. `places` gives each the position of its first feature."""

    def __init__(self, places: Sequence[tuple[int, Number]]) -> None:
        self.names = [field.name for _, field in places]
        self.starts = np.array([start for start, _ in places], np.int64)
        self.flagged = np.array([field.flagged for _, field in places], bool)
        table = np.array([(one.fill, one.centre, one.spread, *one.limits) for _, one in places], np.float64)
        self.fill, self.centre, self.spread, self.low, self.high = table.reshape(-1, 5).T
        self._skewed = np.array([at for at, (_, field) in enumerate(places) if field.knee], np.int64)
        self._knees = np.array([field.knee for _, field in places if field.knee], np.float64)

    def _compressed(self, values: Array) -> Array:
        if len(self._skewed):
            values = values.astype(np.float64)
            values[..., self._skewed] = np.arcsinh(values[..., self._skewed] / self._knees)
        return values

    def encode(self, values: Array, out: Array) -> None:
        """From [rows, fields], with NaN for a gap, into the features `out`."""
        missing = np.isnan(values)
        filled = np.where(missing, self.fill, values.clip(self.low, self.high))
        out[:, self.starts] = (self._compressed(filled) - self.centre) / self.spread
        out[:, self.starts[self.flagged] + 1] = missing[:, self.flagged]

    def decode(self, features: Array, uncoded: Uncoded, rows: Array | slice) -> Array:
        """The reverse, for the features of `rows`."""
        values: Array = features[:, self.starts].astype(np.float64) * self.spread + self.centre
        values[:, self._skewed] = np.sinh(values[:, self._skewed]) * self._knees
        missing = features[:, self.starts[self.flagged] + 1] > 0.5
        values[:, self.flagged] = np.where(missing, np.nan, values[:, self.flagged])
        for at, name in enumerate(self.names if uncoded else ()):
            if name in uncoded:
                values[:, at] = uncoded[name][rows]
        return values

    def loses(self, values: Array, small: Array) -> Array:
        """The mask of the values that `decode` would not give back. `small` [fields] is the least size."""
        scaled = self._compressed(values)
        drowned = np.abs(scaled - self.centre) > _DROWNED * np.maximum(np.abs(scaled), self._compressed(small))
        return np.asarray((np.isnan(values) & ~self.flagged) | (values < self.low) | (values > self.high) | drowned)

    def round_trip(self, values: Array) -> Array:
        features = np.zeros((len(values), int(self.starts.max(initial=0)) + 2), np.float32)
        self.encode(values, features)
        return self.decode(features, {}, slice(None))


def rows_to_fit(rows: Array, columns: int) -> Array:
    """Enough of these row numbers for `fit_numbers`."""
    return evenly(rows, min(max(columns, 16), 4096))


def fit_numbers(names: Sequence[str], sample: Array, gaps: Array, prepared: bool, robust: bool = False) -> list[Number]:
    """From [rows, fields] with NaN for a gap. `gaps` [fields] says which have any in a row that training may see."""
    step = max(1, _FIT_FLOATS // max(1, len(sample)))
    blocks = [np.array(fit_moments(sample[:, at : at + step])) for at in range(0, len(names), step)]
    moments = np.hstack(blocks).T.tolist() if blocks else []
    numbers = [
        Number(name, centre, centre, spread, bool(gap), low, high) if prepared else Number(name, centre)
        for name, gap, (low, high, centre, spread) in zip(names, gaps, moments, strict=True)
    ]
    return [_unskewed(one, sample[:, at]) for at, one in enumerate(numbers)] if robust else numbers


def _unskewed(number: Number, values: Array) -> Number:
    """On a logarithmic scale, if the values have a heavy tail."""
    if (scale := fit_log_scale(values)) is None:
        return number
    knee, (low, high, centre, spread) = scale
    return Number(number.name, knee * math.sinh(centre), centre, spread, number.flagged, low, high, knee)


def category_text(value: object) -> str:
    """As a table's reader spells it. An accent is the same whether or not it is a character of its own."""
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value).strip())


def category_key(text: str) -> float:
    """A hash that a float64 holds exactly, and that `3.0` shares with `3`."""
    return float(xxhash.xxh3_64_intdigest(whole_numbers([text])[0].encode(errors="backslashreplace")) >> 11)


def encode_cell(field: Field, value: Any, out: NDArray[np.float32], where: str) -> None:
    if isinstance(field, Category):
        text = category_text(value)
        if (text := text if text in field.values else respelled(text)) in field.values:
            out[field.values.index(text)] = 1
        return
    if isinstance(field, Terms | TextEmbedding | Cycles) and not isinstance(value, list | tuple | np.ndarray):
        out[:] = _derived_features(field, category_text(value), where)
        return
    try:
        with np.errstate(over="ignore"):
            if isinstance(field, Vector):
                out[:] = np.asarray(value, np.float64).reshape(field.width)
            else:
                number = field.fill if (missing := math.isnan(number := cell_number(value))) else number
                number = np.clip(number, *field.limits) if math.isfinite(number) else number
                number = math.asinh(number / field.knee) if field.knee else number
                out[0], out[1:] = (number - field.centre) / field.spread, missing
    except (TypeError, ValueError, OverflowError):
        out[0] = math.nan
    if not np.isfinite(out).all():
        wanted = "a finite number" if isinstance(field, Number) else f"a list of {field.width} finite numbers"
        raise InputError(f"{where}, feature {field.name!r}: {str(value)[:80]!r} is not {wanted}. Correct it.")


def cell_number(value: Any) -> float:
    """NaN for a gap."""
    word = value.strip().casefold() if isinstance(value, str) else value
    return math.nan if word is None or word in MISSING_WORDS else float({"true": 1, "false": 0}.get(word, word))


def _derived_features(field: Terms | TextEmbedding | Cycles, text: str, where: str) -> Array:
    if isinstance(field, Cycles):
        moment = parse_moment(text) if text else np.datetime64("NaT", "us")
        if not isinstance(moment, np.datetime64):
            raise InputError(f"{where}, feature {field.name!r}: {text[:80]!r} is not a time. Write it as 2024-12-31.")
        return cycles(np.array([moment])).ravel()
    import pyarrow as pa  # Training does without it.

    from graphmill.ingest.database import sentences, terms

    texts = pa.array([text.encode(errors="replace").decode()])
    if isinstance(field, Terms):
        return terms.folded(terms.hashed_terms(texts), field.width).ravel()
    return np.nan_to_num(sentences.embed(field.model, texts)).ravel()
