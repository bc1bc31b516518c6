"""Embeddings in two dimensions, by scikit-learn's t-SNE on a sample."""

import numpy as np

from graphmill.report.experiment import Array

MAX_DOTS = 1200
_PERPLEXITY, _STEPS = 30, 500


def map_sample(count: int, seed: int, most: int = MAX_DOTS) -> Array:
    """Which of `count` rows are drawn, in ascending order."""
    return np.sort(np.random.default_rng(seed).choice(count, min(count, most), replace=False))


def project(rows: Array) -> Array:
    """[rows, 2], in which rows of a small angle between them lie together. The same rows give the same places."""
    from sklearn.manifold import TSNE
    from threadpoolctl import threadpool_limits

    x = np.nan_to_num(np.asarray(rows, np.float64), posinf=0, neginf=0)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)
    x -= x.mean(0)
    with threadpool_limits(1):  # Several threads would add up in no fixed order.
        left, scales, _ = np.linalg.svd(np.pad(x, ((0, 1), (0, 1))), full_matrices=False)  # so that there are two
        components: Array = (left[:-1, :2] * scales[:2]).astype(np.float32)
        if len(x) < 8 or scales[0] < 1e-9:  # too few or too alike for t-SNE
            return components
        start = components * (1e-4 / components[:, 0].std())
        perplexity = min(_PERPLEXITY, (len(x) - 1) / 3)
        return np.asarray(TSNE(perplexity=perplexity, max_iter=_STEPS, init=start, random_state=0).fit_transform(x))
