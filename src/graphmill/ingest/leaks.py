"""Telling a column that gives the label away from one that merely predicts it well.

A column leaks if its few values are the classes by other names, if it repeats the label's number, or if whether it is
filled tells the class. A measurement that a threshold separates, however cleanly, is honest.
"""

import math
from collections.abc import Iterator, Mapping
from typing import TypeVar

import numpy as np

from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.labels import Labels, known
from graphmill.ingest.workspace import Array
from graphmill.store import Categories

COPY = "is the label by other names, or nearly"
FILLED = "is filled for one class only"
MARKS = "marks one class of the label, as other columns mark the rest"

_Key = TypeVar("_Key")

_AGREEMENT = 0.96  # of a near copy, with the two largest classes weighted alike
_VALUES_A_CLASS = 4  # With more, a column is no recoding: a town may well tell the class.
_CHANCE = 1e-3  # at most, that a table of unrelated columns loses one
_STRAY_FILLS = 0.02
_ENOUGH_NUMBERS = 30
_SAMPLE_CELLS, _SAMPLE_ROWS = 1 << 22, (500, 5000)


class LabelSample:
    """Enough of the labelled rows of the mask `trained` to judge that many `columns`, with rare classes kept whole."""

    def __init__(self, labels: Labels, trained: Array | None, columns: int) -> None:
        rows = np.flatnonzero(known(labels) if trained is None else known(labels) & trained)
        size, stands_for = int(np.clip(_SAMPLE_CELLS // columns, *_SAMPLE_ROWS)), np.ones(len(rows))
        if len(rows) > size and isinstance(labels, Categories) and labels.codes.ndim == 1:
            counts = np.bincount(labels.codes[rows])
            stands_for = np.maximum(counts / max(size // int(np.count_nonzero(counts)), 10), 1)[labels.codes[rows]]
        elif len(rows) > size:
            stands_for *= len(rows) / size
        kept = np.random.default_rng(0).random(len(rows)) * stands_for < 1
        self.rows, self._weights, self._labels = rows[kept], stands_for[kept], labels
        self._needed = math.log(columns / _CHANCE)

    def leaks(self, columns: Mapping[_Key, tuple[Array, bool]], *, alone: bool = False) -> dict[_Key, str]:
        """Why each column that leaks does so. A column is its values in `rows`, NaN for a gap, and if they are numbers.

        With `alone`, the table has no other feature, and a curve through this one is all that there is to learn.
        """
        labels, found = self._labels, dict[_Key, str]()
        if not len(self.rows):
            return found
        if not isinstance(labels, Categories):
            numbers = labels[self.rows].astype(np.float64)
            return {key: COPY for key, column in columns.items() if _repeats_number(*column, numbers, alone)}
        codes = labels.codes[self.rows]
        if codes.ndim == 2:
            return self._of_several(columns, codes)
        names = [str(name) for name in labels.names.tolist()]
        spelled = np.array(names, np.float64) if all(map(NUMBER.fullmatch, names)) else np.arange(len(names))
        classes = _Classes(codes, self._weights, self._needed, spelled[codes])
        marks = {}
        for key, column in columns.items():
            if classes.is_plainly_honest(column[0]):
                continue
            if reason := classes.reason(*column):
                found[key] = reason
            elif (marked := classes.marked(column[0])) is not None:
                marks[key] = marked
        # One class may have a trait of its own. A column for each class is the label, one-hot.
        return found | (dict.fromkeys(marks, MARKS) if len(set(marks.values())) >= classes.count - 1 else {})

    def _of_several(self, columns: Mapping[_Key, tuple[Array, bool]], codes: Array) -> dict[_Key, str]:
        """Each column is compared with the sets of classes, and with the classes that it follows most closely."""
        sets = _Classes(np.unique(codes, axis=0, return_inverse=True)[1].ravel(), self._weights, self._needed)
        centred = (codes > 0) - (codes > 0).mean(0)
        centred = (centred / np.maximum(centred.std(0), 1e-9)).astype(np.float32)
        found: dict[_Key, str] = {}
        for key, (values, numeric) in columns.items():
            reason = sets.reason(values, False)
            nearest = {int(np.abs(mask @ centred).argmax()) for mask in _two_way_views(values, numeric)}
            for label in () if reason else sorted(nearest):
                rows, needed = codes[:, label] >= 0, self._needed + math.log(codes.shape[1])
                classes = _Classes(codes[rows, label], self._weights[rows], needed, codes[rows, label])
                reason = reason or classes.reason(values[rows], numeric)
            found |= {key: reason} if reason else {}
        return found


class _Classes:
    """`weights` are how many rows each stands for, `needed` the evidence in nats, `numbers` the labels as such."""

    def __init__(self, codes: Array, weights: Array, needed: float, numbers: Array | None = None) -> None:
        present, self._codes, self._sizes = np.unique(codes, return_inverse=True, return_counts=True)
        self.count, self._weights, self._needed, self._numbers = len(present), weights, needed, numbers

    def is_plainly_honest(self, values: Array) -> bool:
        """A quick verdict on nearly all columns of a wide table: flags that follow no class, and measurements."""
        ordered = np.sort(values)
        if np.isnan(ordered[-1]):
            return False
        ends = np.flatnonzero(ordered[1:] != ordered[:-1])
        if len(ends) < 2:
            rates = np.bincount(self._codes[values == ordered[0]], minlength=self.count) / self._sizes
            return bool(rates.max() - rates.min() < 0.5)
        commonest = max(ends[0] + 1, (ends[1:] - ends[:-1]).max(), len(values) - 1 - ends[-1])
        near = 0 if self._numbers is None else np.count_nonzero(np.abs(values - self._numbers) <= 0.25)
        many = len(ends) >= _VALUES_A_CLASS * self.count
        return bool(many and commonest < 0.9 * self._sizes.min() and near <= 0.9 * len(values))

    def reason(self, values: Array, numeric: bool) -> str | None:
        filled = ~np.isnan(values)
        if self.count < 2 or not filled.any():
            return None
        if not filled.all() and (self._tells_one_class(filled) or self._only_in_one_class(filled)):
            return FILLED
        distinct = np.unique(values[filled])
        codes = distinct.searchsorted(values[filled])
        with_gaps = np.full(len(values), len(distinct))
        with_gaps[filled] = codes
        if self._tells(with_gaps, self._codes) or (not filled.all() and self._tells(codes, self._codes, filled)):
            return COPY
        if numeric and self._numbers is not None:
            near = np.abs(values[filled] - self._numbers[filled]) <= 0.25  # such as a model's probability
            rounded = np.where(near, self._codes[filled], (self._codes[filled] + 1) % self.count)
            if near.mean() > 0.9 and self._tells(rounded, self._codes, filled):
                return COPY
        # A 0 or a "none" may stand for the blank.
        if len(distinct) > 2 and self._tells_one_class(with_gaps != np.bincount(with_gaps).argmax()):
            return FILLED
        return None

    def marked(self, values: Array) -> int | None:
        """Among several classes, the one that a column of two values singles out."""
        if self.count < 3 or len(distinct := np.unique(values)) != 2:
            return None
        return self._singled_out(values == distinct[0])

    def _tells_one_class(self, mask: Array) -> bool:
        return self._singled_out(mask) is not None

    def _singled_out(self, mask: Array) -> int | None:
        for side in (mask, ~mask)[: 1 + (self.count > 2)]:
            counts = np.bincount(self._codes[side], minlength=1)
            code = int(counts.argmax())
            inside, others = int(counts[code]), len(mask) - int(self._sizes[code])
            share, stray = inside / self._sizes[code], (int(counts.sum()) - inside) / max(others, 1)
            # Most columns end here, at little cost: the two agree in (1 + |share - stray|) / 2 of the rows.
            hopeless = abs(share - stray) < 2 * _AGREEMENT - 1.01 or (self.count > 2 and share < 0.9)
            if not hopeless and self._tells(mask.astype(np.int64), (self._codes == code).astype(np.int64)):
                return code
        return None

    def _only_in_one_class(self, filled: Array) -> bool:
        """Though perhaps not in every row of it."""
        inside = self._codes == np.bincount(self._codes[filled]).argmax()
        rare = filled[~inside].mean() <= _STRAY_FILLS * filled[inside].mean()
        mostly = self._weights[filled & inside].sum() > self._weights[filled & ~inside].sum()
        counts = np.bincount(2 * filled + inside, minlength=4)
        gain = _entropy(np.bincount(filled)) + _entropy(np.bincount(inside)) - _entropy(counts)
        return bool(rare and mostly and gain >= self._needed + math.log(self.count / _CHANCE) / 2)

    def _tells(self, values: Array, classes: Array, rows: Array | slice = slice(None)) -> bool:
        """Whether nearly all rows of each value have one class. `values` are codes, of `rows` alone."""
        classes, weights = classes[rows], self._weights[rows]
        sizes, spread = np.bincount(classes), np.bincount(values)
        count, distinct = np.count_nonzero(sizes), np.count_nonzero(spread)
        if count < 2 or not 2 <= distinct <= _VALUES_A_CLASS * count:
            return False
        keys, alike = values * len(sizes) + classes, np.minimum(1, np.sort(sizes)[-2] / np.maximum(sizes, 1))
        if (cells := len(spread) * len(sizes)) <= 4 * len(keys):  # Most columns end here, without a sort.
            table = np.bincount(keys, minlength=cells).reshape(len(spread), -1) * alike
            if table.max(1).sum() < (_AGREEMENT - 0.01) * table.sum():
                return False
        pairs, cell, counts = np.unique(keys, return_inverse=True, return_counts=True)
        value, of_class = np.divmod(pairs, len(sizes))
        mass = counts * alike[of_class]
        order = np.lexsort((mass, value))
        best = order[np.append(value[order][1:] != value[order][:-1], True)]  # each value's likeliest class
        # Where a class is rare, a flag may catch all of it and still be wrong more often than right.
        beats_majority = np.bincount(cell, weights)[best].sum() > np.bincount(classes, weights).max()
        gain = _entropy(sizes) + _entropy(spread) - _entropy(counts) - distinct * math.log(count)
        return bool(mass[best].sum() >= _AGREEMENT * mass.sum() and beats_majority and gain >= self._needed)


def _entropy(counts: Array) -> float:
    """In nats, over all rows."""
    counts = counts[counts > 0]
    return float(-(counts * np.log(counts / counts.sum())).sum())


def _two_way_views(values: Array, numeric: bool) -> Iterator[Array]:
    yield np.isnan(values).astype(np.float32)
    distinct, counts = np.unique(values, return_counts=True)
    for value in distinct[np.argsort(-counts, kind="stable")[:2]]:
        yield (values == value).astype(np.float32)
    if numeric:
        yield (values > 0.5).astype(np.float32)


def _repeats_number(values: Array, numeric: bool, labels: Array, alone: bool) -> bool:
    """Whether it is the label of a regression, in other units, on another scale or in bands."""
    filled = ~np.isnan(values)
    distinct, counts = np.unique(labels[filled], return_counts=True)
    if len(distinct) < 2:
        return False
    # Two columns that are mostly 0 agree in those rows whatever they mean.
    telling = filled & (labels != distinct[counts.argmax()])
    values, labels = values[telling].astype(np.float64), labels[telling]
    if len(labels) < _ENOUGH_NUMBERS or not (scale := np.ptp(np.quantile(labels, [0.1, 0.9]))):
        return False
    if numeric:
        ratio = np.median(labels[values != 0] / values[values != 0]) if values.any() else 1
        if any(np.mean(np.abs(values * unit - labels) <= 0.01 * scale) >= _AGREEMENT for unit in (1, ratio)):
            return True
    if alone:
        return False
    if numeric and len(np.unique(values)) > 2:
        ours, theirs = _ranks(values), _ranks(labels)
        if any(np.mean(np.abs(ranks - theirs) <= 0.01) >= _AGREEMENT for ranks in (ours, 1 - ours)):
            return True
    order = np.argsort(labels, kind="stable")
    cuts, bands = np.flatnonzero(np.diff(values[order])), len(np.unique(values))
    # Bands cut through the labels. Groups that merely differ much have gaps between them.
    dense = np.median(np.diff(labels[order])[cuts]) < 0.02 * scale if len(cuts) else False
    return bool(len(cuts) == bands - 1 and 2 < bands <= len(labels) / 5 and dense)


def _ranks(values: Array) -> Array:
    """From 0 to 1, with the mean for ties."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[codes] / len(values))
