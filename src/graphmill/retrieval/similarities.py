"""The steps from a source's neighbours to targets, as sparse matrices with the strongest few in each row."""

from __future__ import annotations

import numpy as np
import scipy.sparse

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr, top_products
from graphmill.ranking.lists import different

# Of a hub, only the first so many neighbours are followed. So the work is at most a constant for each link.
FIRST_HOP, SECOND_HOP = 2048, 384
_STEPS = 5  # between two links of one source, for the later to follow the earlier
_SHRINK = 3.0  # is added to a degree, so that one chance meeting of two rare targets is no similarity


def degrees(matrix: Csr, width: int) -> Array:
    """Of the columns."""
    return np.bincount(matrix.columns, minlength=width).astype(np.float32)


def two_hops(first: Csr, second: Csr, k: int, scale: Array, damping: float, *, loops: bool) -> Csr:
    """Sums over the nodes in the middle, each of which counts as its degree to the power of -`damping`."""
    sizes, followed = first.sizes.astype(np.float32), first.head(FIRST_HOP)
    own = np.maximum(1, sizes / FIRST_HOP) / np.sqrt(sizes + _SHRINK * (damping < 1) + 1e-9)
    middles = np.maximum(second.sizes, 1) ** -np.float32(damping)
    left = followed.having(followed.values * own[followed.rows()] * middles[followed.columns])
    return top_products(left, second.head(SECOND_HOP), k, scale, None if loops else identity(first.count))


def together(by_target: Csr, by_source: Csr, k: int, damping: float) -> Csr:
    """Targets that share sources. With a damping of 1 it is the linear filter of GF-CF (Shen et al. 2021)."""
    scale = 1 / np.sqrt(by_target.sizes + _SHRINK * (damping < 1) + 1e-9).astype(np.float32)
    return two_hops(by_target, by_source, k, scale, damping, loops=False)


def sequences(by_source: Csr, width: int, k: int) -> tuple[Csr, Csr, Csr]:
    """What follows each target in sources' histories, what precedes it, and what is two such steps away."""
    rows, targets, counted = (
        by_source.rows(),
        by_source.columns,
        scipy.sparse.csr_array((width, width), dtype=np.float32),
    )
    scale = 1 / np.sqrt(degrees(by_source, width) + _SHRINK)
    for gap in range(1, _STEPS + 1):
        same = rows[gap:] == rows[:-gap]
        earlier, later = targets[gap:][same], targets[:-gap][same]
        counted += scipy.sparse.csr_array((scale[earlier] * scale[later] / gap, (earlier, later)), (width, width))
    follows, precedes, near = (strongest(one, k) for one in (counted, counted.T, counted + counted.T))
    near, ones = near.head(k // 2), np.ones(width, np.float32)
    return follows, precedes, top_products(near, near, k, ones, identity(width))


def ease(by_source: Csr, width: int, k: int) -> Csr:
    """The largest weights of EASE (Steck 2019): a ridge regression of each target on all the others."""
    from scipy.linalg import lapack

    linked = np.flatnonzero(degrees(by_source, width))
    if not len(linked):
        return identity(width).where(np.zeros(width, bool))
    links = as_scipy(by_source.having(np.ones(len(by_source.columns))), width)[:, linked]
    gram, by_target = np.empty((len(linked), len(linked)), np.float32), links.T.tocsr()
    for start in range(0, len(linked), 512):
        gram[start : start + 512] = (by_target[start : start + 512] @ links).toarray()
    # The best ridge of published data sets, from 50 to 500, is near this multiple of the mean degree's root.
    gram[np.diag_indices(len(linked))] += 25 * np.sqrt(links.nnz / len(linked))
    factor, _ = lapack.spotrf(gram.T, lower=True, overwrite_a=True)
    half = lapack.spotri(factor, lower=True, overwrite_c=True)[0].T  # its upper triangle
    parts, k = [], min(k, len(linked))
    for start in range(0, len(linked), 512):
        rows = (half[start : start + 512] + half[:, start : start + 512].T) / -half.diagonal()
        np.fill_diagonal(rows[:, start:], 0)
        largest = np.sort(np.argpartition(-np.abs(rows), k - 1, axis=1)[:, :k])
        parts.append((linked[largest].ravel(), np.take_along_axis(rows, largest, 1).ravel()))
    sizes = np.zeros(width, np.int64)
    sizes[linked] = k
    return Csr.of(sizes, *map(np.concatenate, zip(*parts, strict=True)))


def low_rank(by_source: Csr, width: int, rank: int) -> Array:
    """[targets, rank]: the leading singular vectors of the normalised links, times the root of each target's degree.

    Their products are the ideal low-pass filter of GF-CF, for a history whose targets weigh 1 over their degree.
    """
    from sklearn.utils.extmath import randomized_svd

    counts, out = degrees(by_source, width), np.zeros((width, rank), np.float32)
    values = 1 / np.sqrt(by_source.sizes[by_source.rows()] * counts[by_source.columns])
    linked = np.flatnonzero(counts)
    links = as_scipy(by_source.having(values), width)[np.flatnonzero(by_source.sizes)][:, linked]
    if most := min(rank, *links.shape):
        found = randomized_svd(links, most, n_oversamples=16, n_iter=4, random_state=0, transpose=False)[2]
        out[linked, :most] = found.T * np.sqrt(counts[linked, None])
    return out


def strongest(matrix: scipy.sparse.sparray, k: int) -> Csr:
    rows = matrix.tocsr()
    own = Csr.of(np.diff(rows.indptr), rows.indices, rows.data)
    return top_products(identity(own.count), own, k, np.ones(matrix.shape[1], np.float32))


def pairs_as_csr(rows: Array, ids: Array, count: int) -> Csr:
    """From pairs in any order and with repeats. Each row ascends."""
    keys = different(rows.astype(np.int64) << 32 | ids)
    return Csr.of(np.bincount(keys >> 32, minlength=count), keys & 0xFFFFFFFF, np.ones(len(keys)))


def identity(count: int) -> Csr:
    return Csr.of(np.ones(count, np.int64), np.arange(count), np.ones(count))


def as_scipy(matrix: Csr, width: int) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((matrix.values, matrix.columns, matrix.offsets), (matrix.count, width), copy=True)
