"""Embeddings in two dimensions, by t-SNE (van der Maaten and Hinton, 2008) on a sample.

For so few dots, all pairs in a few array operations are faster than a library's tree.
"""

import numpy as np
from threadpoolctl import threadpool_limits

from graphmill.report.experiment import Array

MAX_DOTS = 1200
_PERPLEXITY, _STEPS, _RATE = 30, 500, 200
_EARLY_STEPS, _EXAGGERATION = 200, 12  # At first neighbours pull harder, so that clusters can pass through each other.
_TILE = 64  # rows of all pairs that stay in the cache


def map_sample(count: int, seed: int, most: int = MAX_DOTS) -> Array:
    """Which of `count` rows are drawn, in ascending order."""
    return np.sort(np.random.default_rng(seed).choice(count, min(count, most), replace=False))


def project(rows: Array) -> Array:
    """[rows, 2], in which rows of a small angle between them lie together. The same rows give the same places."""
    x = np.nan_to_num(np.asarray(rows, np.float64), posinf=0, neginf=0)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)
    x -= x.mean(0)
    with threadpool_limits(1):  # Several threads would add up in no fixed order.
        left, scales, _ = np.linalg.svd(np.pad(x, ((0, 1), (0, 1))), full_matrices=False)  # so that there are two
        components: Array = (left[:-1, :2] * scales[:2]).astype(np.float32)
        if len(x) < 8 or scales[0] < 1e-9:  # too few or too alike for t-SNE
            return components
        affinities = _affinities(x)
        places: Array = components * (1e-4 / components[:, 0].std())
        velocity, gains = np.zeros_like(places), np.ones_like(places)
        for step in range(_STEPS):
            exaggeration, momentum = (_EXAGGERATION, 0.5) if step < _EARLY_STEPS else (1, 0.8)
            gradient = _gradient(affinities, places, exaggeration)
            gains = np.where(gradient * velocity < 0, gains + 0.2, gains * 0.8).clip(0.01)
            velocity = momentum * velocity - min(_RATE, len(x) / _EXAGGERATION) * gains * gradient
            places += velocity
        return places


def _affinities(x: Array) -> Array:
    """[rows, rows], symmetric, with a sum of 1. Each row's Gaussian is as wide as gives it the perplexity."""
    perplexity, squares = min(_PERPLEXITY, (len(x) - 1) / 3), (x * x).sum(1)
    distances = squares[:, None] + squares - 2 * x @ x.T
    np.fill_diagonal(distances, np.inf)
    nearest = np.argsort(distances, 1, kind="stable")[:, : int(3 * perplexity)]
    distances = np.take_along_axis(distances, nearest, 1)
    distances -= distances[:, :1]
    log_precision = np.zeros((len(x), 1))
    for halving in range(24):
        shares = np.exp(-distances * np.exp(log_precision)) + 1e-12
        shares /= shares.sum(1, keepdims=True)
        entropy = -(shares * np.log(shares)).sum(1, keepdims=True)
        log_precision += np.sign(entropy - np.log(perplexity)) * 16 / 2**halving
    affinities = np.zeros((len(x), len(x)), np.float32)
    np.put_along_axis(affinities, nearest, shares / (2 * len(x)), 1)
    return affinities + affinities.T


def _gradient(affinities: Array, places: Array, exaggeration: float) -> Array:
    ones, squares = np.ones((len(places), 1), np.float32), (places * places).sum(1, keepdims=True)
    left, right = np.hstack([-2 * places, squares + 1, ones]), np.hstack([places, ones, squares]).T.copy()
    weighed = np.hstack([places, ones])  # A product with it gives the weighted sum of the places, and of the weights.
    pull, push, total = np.empty_like(weighed), np.empty_like(weighed), -float(len(places))
    for start in range(0, len(places), _TILE):
        rows = slice(start, start + _TILE)
        closeness = 1 / (left[rows] @ right)  # 1 / (1 + distance**2)
        total += float((closeness @ ones).sum())
        pull[rows], push[rows] = (affinities[rows] * closeness) @ weighed, (closeness * closeness) @ weighed
    force = exaggeration * pull - push / total
    gradient: Array = force[:, 2:] * places - force[:, :2]
    return gradient
