"""`implicit`'s ALS, or EASE in NumPy: the best targets of some sources, under each of several settings.

    python run_peer.py JOB.npz als|ease K SETTINGS.json

It runs in the peer's environment, and writes the lists and the seconds of each setting beside the job.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import scipy.sparse


def als(links, **settings):
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # as its manual asks
        model = AlternatingLeastSquares(random_state=0, **settings)
        model.fit(links, show_progress=False)
    return lambda sources: model.user_factors[sources] @ model.item_factors.T


def ease(links, ridge):
    from scipy.linalg import lapack

    gram = (links.T @ links).toarray(order="F")
    gram[np.diag_indices(len(gram))] += ridge
    half = lapack.spotri(lapack.spotrf(gram, overwrite_a=True)[0], overwrite_c=True)[0]
    weights = np.ascontiguousarray((half + half.T) / -half.diagonal())
    np.fill_diagonal(weights, 0)
    return lambda sources: links[sources] @ weights


def main(path, method, k, grid):
    job, lists, seconds = np.load(path), [], []
    links = scipy.sparse.csr_matrix(
        (np.ones(len(job["sources"]), np.float32), (job["sources"], job["targets"])), job["shape"]
    )
    links.data = 1 + np.log(links.data)
    barred = scipy.sparse.csr_matrix(
        (np.ones(len(job["barred"][0]), bool), tuple(job["barred"])), (len(job["asked"]), links.shape[1])
    )
    for settings in json.loads(grid):
        started, parts = time.perf_counter(), []
        score = {"als": als, "ease": ease}[method](links, **settings)
        for start in range(0, len(job["asked"]), 1024):
            scores = score(job["asked"][start : start + 1024])
            scores[barred[start : start + 1024].nonzero()] = -np.inf
            best = np.argpartition(scores, -int(k), axis=1)[:, -int(k) :]
            parts.append(np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1))
        lists.append(np.concatenate(parts))
        seconds.append(time.perf_counter() - started)
    np.savez(Path(path).with_name("lists.npz"), lists=lists, seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
