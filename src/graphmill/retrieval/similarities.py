"""The steps from a source's neighbours to targets, as sparse matrices with the strongest few in each row.

Of several `ranks`, each gives the rows that it has of every matrix, and gets the whole result.
"""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr, top_products
from graphmill.ranking.lists import different
from graphmill.retrieval.sharded import all_rows, spread, strongest_products, summed_rows
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.first_rank import on_first_rank
from graphmill.sources.sharding import ALONE, summed, total

# Of a hub, only the first so many neighbours are followed. So the work is at most a constant for each link.
FIRST_HOP, SECOND_HOP = 2048, 384
_STEPS = 5  # between two links of one source, for the later to follow the earlier
_SHRINK = 3.0  # is added to a degree, so that one chance meeting of two rare targets is no similarity
_OVERSAMPLES, _POWERS, _BLOCK = 16, 4, 32  # of the singular vectors
_ONE_THREAD = 4096  # targets of EASE. LAPACK rounds by its threads, and trees can tell, so it gets them only past this.
_NOISE, _JITTER, _UNIT = 1e-10, 1e-4, 2.0**-16


def degrees(matrix: Csr, width: int, ranks: Ranks = ALONE) -> Array:
    """Of the columns."""
    return summed(ranks, np.bincount(matrix.columns, minlength=width)).astype(np.float32)


def two_hops(first: Csr, second: Csr, k: int, scale: Array, damping: float, ranks: Ranks, *, loops: bool) -> Csr:
    """Sums over the nodes in the middle, each of which counts as its degree to the power of -`damping`."""
    sizes, followed = first.sizes.astype(np.float32), first.head(FIRST_HOP)
    own = np.maximum(1, sizes / FIRST_HOP) / np.sqrt(sizes + _SHRINK * (damping < 1) + 1e-9)
    middles = np.maximum(summed(ranks, second.sizes), 1) ** -np.float32(damping)
    left = followed.having(followed.values * own[followed.rows()] * middles[followed.columns])
    return strongest_products(left, second.head(SECOND_HOP), k, scale, None if loops else identity(first.count), ranks)


def together(by_target: Csr, by_source: Csr, k: int, damping: float, ranks: Ranks = ALONE) -> Csr:
    """Targets that share sources. With a damping of 1 it is the linear filter of GF-CF (Shen et al. 2021)."""
    scale = 1 / np.sqrt(summed(ranks, by_target.sizes) + _SHRINK * (damping < 1) + 1e-9).astype(np.float32)
    return two_hops(by_target, by_source, k, scale, damping, ranks, loops=False)


def sequences(by_source: Csr, width: int, k: int, ranks: Ranks = ALONE) -> tuple[Csr, Csr, Csr]:
    """What follows each target in sources' histories, what precedes it, and what is two such steps away."""
    rows, targets = by_source.rows(), by_source.columns
    counted, whole = scipy.sparse.csr_array((width, width)), math.factorial(_STEPS)
    scale = 1 / np.sqrt(degrees(by_source, width, ranks) + _SHRINK)
    for gap in range(1, _STEPS + 1):  # Whole numbers have the same sum in any order.
        same = rows[gap:] == rows[:-gap]
        earlier, later = targets[gap:][same], targets[:-gap][same]
        counted += scipy.sparse.csr_array((np.full(len(later), whole / gap), (earlier, later)), (width, width))

    def strongest(matrix: scipy.sparse.csr_array) -> Csr:
        own = Csr.of(np.diff(matrix.indptr), matrix.indices, matrix.data / whole)
        return top_products(identity(width).having(scale), own, k, scale)

    forth, back = summed_rows(counted, ranks), summed_rows(counted.T, ranks)
    follows, precedes, near = strongest(forth), strongest(back), strongest(forth + back).head(k // 2)
    near = top_products(near, all_rows(near, ranks), k, np.ones(width, np.float32), identity(width))
    return all_rows(follows, ranks), all_rows(precedes, ranks), all_rows(near, ranks)


def ease(by_source: Csr, width: int, k: int, ranks: Ranks = ALONE) -> Csr:
    """The largest weights of EASE (Steck 2019): a ridge regression of each target on all the others."""
    linked = np.flatnonzero(degrees(by_source, width, ranks))
    if not len(linked):
        return identity(width).where(np.zeros(width, bool))
    links = as_scipy(by_source.having(np.ones(len(by_source.columns))), width)[:, linked]
    gram, by_target = np.empty((len(linked), len(linked) * (ranks.rank == 0)), np.float32), links.T.tocsr()
    for start in range(0, len(linked), 512):
        rows = summed(ranks, (by_target[start : start + 512] @ links).toarray())
        gram[start : start + 512] = rows[:, : gram.shape[1]]
    # The best ridge of published data sets, from 50 to 500, is near this multiple of the mean degree's root.
    ridge = 25 * np.sqrt(total(ranks, links.nnz) / len(linked))
    found = Csr(**on_first_rank(ranks, lambda: (None, _regressed(gram, ridge, min(k, len(gram)))._asdict()))[1])
    return spread(found._replace(columns=linked.astype(np.int32)[found.columns]), linked, width)


def _regressed(gram: Array, ridge: float, k: int) -> Csr:
    """It overwrites `gram`."""
    from scipy.linalg import lapack
    from threadpoolctl import threadpool_limits

    gram[np.diag_indices(len(gram))] += ridge
    with threadpool_limits(1 if len(gram) <= _ONE_THREAD else None, "blas"):
        factor, _ = lapack.spotrf(gram.T, lower=True, overwrite_a=True)
        half, parts = lapack.spotri(factor, lower=True, overwrite_c=True)[0].T, []  # its upper triangle
    for start in range(0, len(gram), 512):
        rows = (half[start : start + 512] + half[:, start : start + 512].T) / -half.diagonal()
        np.fill_diagonal(rows[:, start:], 0)
        largest = np.sort(np.argpartition(-np.abs(rows), k - 1, axis=1)[:, :k])
        parts.append((largest.ravel(), np.take_along_axis(rows, largest, 1).ravel()))
    return Csr.of(np.full(len(gram), k), *map(np.concatenate, zip(*parts, strict=True)))


def low_rank(by_source: Csr, width: int, rank: int, ranks: Ranks = ALONE) -> Array:
    """[targets, rank]: the leading singular vectors of the normalised links, times the root of each target's degree.

    Their products are the ideal low-pass filter of GF-CF, for a history whose targets weigh 1 over their degree. They
    come from subspace iteration (Halko et al. 2011), in float64 so that the order of the ranks' sums does not show.
    """
    from scipy.linalg import lu

    counts, out = degrees(by_source, width, ranks), np.zeros((width, rank), np.float32)
    if not len(linked := np.flatnonzero(counts)):
        return out
    values = 1 / np.sqrt(by_source.sizes[by_source.rows()] * counts[by_source.columns])
    links = as_scipy(by_source.having(values), width)[np.flatnonzero(by_source.sizes)][:, linked].astype(np.float64)

    def there_and_back(basis: Array) -> Array:
        blocks = (np.ascontiguousarray(basis[:, at : at + _BLOCK]) for at in range(0, basis.shape[1], _BLOCK))
        return summed(ranks, np.hstack([links.T @ (links @ block) for block in blocks]))

    basis = (draws := np.random.default_rng(0)).standard_normal((len(linked), min(rank + _OVERSAMPLES, len(linked))))
    for _ in range(_POWERS):
        basis = there_and_back(basis)
        if ranks.rank == 0:  # Another processor might choose other pivots.
            basis = np.ascontiguousarray(lu(basis, permute_l=True, overwrite_a=True, check_finite=False)[0])
        ranks.broadcast(basis)
    squares, axes = _leading(basis.T @ (reached := there_and_back(basis)))
    reached = reached @ (axes / np.sqrt(squares))  # The links' transpose, times an orthonormal basis of their range.
    apart = 1 + _JITTER * draws.standard_normal((len(linked), 1))  # Else rounding would choose among equal values.
    squares, axes = (one[..., :rank] for one in _leading(reached.T @ (reached * apart)))
    vectors = reached @ (axes / np.sqrt(squares)) * np.sqrt(counts[linked, None])
    out[linked, : len(squares)] = np.round(vectors / _UNIT) * _UNIT
    return out


def _leading(gram: Array) -> tuple[Array, Array]:
    """Its eigenvalues that are more than rounding, the largest first, and their vectors."""
    values, vectors = np.linalg.eigh(gram)
    kept = np.flatnonzero(values > values[-1] * _NOISE)[::-1]
    return values[kept], vectors[:, kept]


def pairs_as_csr(rows: Array, ids: Array, count: int) -> Csr:
    """From pairs in any order and with repeats. Each row ascends."""
    keys = different(rows.astype(np.int64) << 32 | ids)
    return Csr.of(np.bincount(keys >> 32, minlength=count), keys & 0xFFFFFFFF, np.ones(len(keys)))


def identity(count: int) -> Csr:
    return Csr.of(np.ones(count, np.int64), np.arange(count), np.ones(count))


def as_scipy(matrix: Csr, width: int) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((matrix.values, matrix.columns, matrix.offsets), (matrix.count, width), copy=True)
