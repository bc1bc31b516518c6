"""Embeddings in two dimensions, by exact t-SNE (van der Maaten and Hinton, 2008) on a sample."""

import numpy as np

from graphmill.report.experiment import Array

MOST_DOTS = 1200  # The time grows with its square: about three seconds.
_PERPLEXITY, _STEPS, _EXAGGERATED_STEPS, _EXAGGERATION = 30, 400, 120, 12


def map_sample(count: int, seed: int) -> Array:
    """Which of `count` rows are drawn, in ascending order."""
    return np.sort(np.random.default_rng(seed).choice(count, min(count, MOST_DOTS), replace=False))


def project(rows: Array) -> Array:
    """[rows, 2], in which rows of a small angle between them lie together. It starts from their principal
    components, and draws nothing at random."""
    x = np.nan_to_num(np.asarray(rows, np.float64), posinf=0, neginf=0)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)
    x -= x.mean(0)
    left, scales, _ = np.linalg.svd(np.pad(x, ((0, 1), (0, 1))), full_matrices=False)  # so that there are two
    y: Array = (left[:-1, :2] * scales[:2]).astype(np.float32)
    if len(x) < 8 or scales[0] < 1e-9:
        return y
    p = _affinities(x)
    y *= 1e-4 / y[:, 0].std()
    velocity, gains, rate = np.zeros_like(y), np.ones_like(y), max(len(x) / _EXAGGERATION / 4, 50)
    for step in range(_STEPS):
        is_early = step < _EXAGGERATED_STEPS
        gradient = _gradient(y, p, _EXAGGERATION if is_early else 1)
        gains = np.where(gradient * velocity < 0, gains + 0.2, gains * 0.8).clip(min=0.01)
        velocity = (0.5 if is_early else 0.8) * velocity - rate * gains * gradient
        y += velocity
    return y


def _affinities(x: Array) -> Array:
    """Each row's Gaussian gets the width at which it has about `_PERPLEXITY` neighbours."""
    squares = np.square(x).sum(1)
    distances = squares[:, None] + squares - 2 * x @ x.T
    np.fill_diagonal(distances, np.inf)
    near = np.argsort(distances, 1, kind="stable")[:, : min(len(x) - 1, 3 * _PERPLEXITY)]
    gaps = np.take_along_axis(distances, near, 1)
    gaps -= gaps[:, :1]
    log_precision, wanted = np.zeros((len(x), 1)), np.log(near.shape[1] / 3)
    for halving in range(24):
        weights = np.exp(-gaps * np.exp(log_precision))
        weights /= weights.sum(1, keepdims=True)
        entropy = -(weights * np.log(weights + 1e-300)).sum(1, keepdims=True)
        log_precision += np.where(entropy > wanted, 12, -12) / 2**halving
    p = np.zeros(distances.shape, np.float32)
    np.put_along_axis(p, near, weights / (2 * len(x)), 1)
    return np.asarray(p + p.T)


def _gradient(y: Array, p: Array, exaggeration: int) -> Array:
    kernel = np.square(y[:, :1] - y[:, 0])
    kernel += np.square(y[:, 1:] - y[:, 1])
    kernel += 1
    np.reciprocal(kernel, out=kernel)
    np.fill_diagonal(kernel, 0)
    force = kernel * (-1 / (exaggeration * kernel.sum()))
    force += p
    force *= kernel
    pulls = np.stack([np.einsum("ij,j->i", force, np.ascontiguousarray(column)) for column in y.T], 1)
    return np.asarray(4 * exaggeration * (force.sum(1, keepdims=True) * y - pulls))
