"""How far features have moved since training, by the population stability index."""

from collections.abc import Mapping

import numpy as np

from graphmill.kernels.cpu.jit import Array

NOTABLE = 0.25  # the usual mark of a large shift

_BINS = 10


def describe_features(matrix: Array) -> dict[str, Array]:
    """The deciles of each column of [examples, features], and the shares between them."""
    ordered, known = np.sort(matrix, 0), (~np.isnan(matrix)).sum(0)
    places = (np.arange(1, _BINS)[:, None] * known // _BINS).clip(max=len(matrix) - 1)
    edges = np.ascontiguousarray(np.nan_to_num(np.take_along_axis(ordered, places, 0)).T)
    return {"drift/edges": edges, "drift/shares": _shares(matrix, edges)}


def stability(reference: Mapping[str, Array], matrix: Array) -> Array:
    """[features]: 0 for no change. What a sample of that size would show by chance is taken off."""
    before, now = reference["drift/shares"], _shares(matrix, reference["drift/edges"])
    floor = 0.5 / min(len(matrix), 2000)
    index = ((now - before) * np.log((now + floor) / (before + floor))).sum(1)
    return np.asarray(np.maximum(index - (before > 0).sum(1) / len(matrix), 0))


def _shares(matrix: Array, edges: Array) -> Array:
    """[features, bins]. A value on an edge has a bin of its own, for columns that are mostly 0; and so have gaps."""
    out = np.zeros((len(edges), 2 * _BINS), np.float32)
    for shares, column, own in zip(out, matrix.T, edges, strict=True):
        bins = np.where(np.isnan(column), 2 * _BINS - 1, own.searchsorted(column) + own.searchsorted(column, "right"))
        shares[:] = np.bincount(bins, minlength=2 * _BINS) / len(matrix)
    return out
