"""Approximate search in large tables, by FAISS's inverted lists of rows at a byte for each float.

An index only makes a shortlist, which the exact search then scores. It is built in the background when a table is
first searched, and used only if its measured recall is good.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.id_tables import IdTable
from graphmill.ranking.neighbors import nearest
from graphmill.ranking.top_k import TopK
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.serve.messages import IndexFacts
from graphmill.support.systems import openmp_runtimes_clash
from graphmill.support.threads import run_serially, thread_count

WANTED_RECALL, LEAST_RECALL, MEASURED_K = 0.97, 0.9, 10
MOST_SCANNED = 0.25  # Beyond this share of the table, the exact search is about as fast.
REBUILD_PAUSE = 10  # A stream's index is built again after this many times what its building took.
_SIMILARITIES = ("cosine", "dot", "l2")
_PIECE_ROWS, _TRAINING_ROWS_A_LIST = 1 << 15, 40

log = logging.getLogger("graphmill")


@dataclass(frozen=True)
class SearchSpace:
    """A table and the way in which queries are compared with it."""

    name: str
    similarity: str
    id_table: IdTable
    sample: Callable[[], Array]  # vectors like those of real queries


class Index:
    def __init__(self, rows: Array, ids: list[str] | None, similarity: str, stop: threading.Event) -> None:
        if openmp_runtimes_clash():
            raise ImportError("FAISS is used on Linux alone: elsewhere it can abort a process that has PyTorch")
        import faiss

        faiss.omp_set_num_threads(max(1, thread_count() // 2))  # The others go on answering.
        self._ids, self._similarity, (count, width) = ids, similarity, rows.shape
        self.lists, self.probes = max(1, int(math.sqrt(count))), 1
        self._newer_rows: WeakKeyDictionary[IdTable, Array] = WeakKeyDictionary()
        self.scanned_share = 1.0  # of the rows, by a usual query; `tune` measures it
        metric = faiss.METRIC_INNER_PRODUCT if similarity == "dot" else faiss.METRIC_L2
        self._faiss = cast(Any, faiss.index_factory(width, f"IVF{self.lists},SQ8", metric))
        self._faiss.cp.min_points_per_centroid = 1  # Or it prints advice.
        chosen = np.random.default_rng(0).permutation(count)[: self.lists * _TRAINING_ROWS_A_LIST]
        self._faiss.train(self._prepared(rows[np.sort(chosen)]))
        for start in range(0, count, _PIECE_ROWS):
            if stop.is_set():
                raise CancelledError
            self._faiss.add(self._prepared(rows[start : start + _PIECE_ROWS]))

    def shortlists(self, vectors: Array, k: int, spare: Array, id_table: IdTable) -> Iterator[Array]:
        """For each vector, rows of `id_table` in ascending order. `spare` of them may be filtered out."""
        for vector, extra in zip(vectors, spare.tolist(), strict=True):
            found = self._search(vector, k, extra)
            if self._ids is not None:
                found = np.concatenate([id_table.find([self._ids[row] for row in found]), self._newer(id_table)])
            yield np.sort(found[found >= 0])

    def _newer(self, id_table: IdTable) -> Array:
        """The rows of a stream's version whose ids came after the index. They are on every shortlist."""
        if id_table not in self._newer_rows:
            indexed = id_table.find(self._ids or [])
            self._newer_rows[id_table] = np.setdiff1d(np.arange(len(id_table.rows)), indexed)
        return self._newer_rows[id_table]

    def tune(self, rows: Array, queries: Array) -> float:
        """Scan as few lists as give the wanted recall on half of the queries. Returns the recall on the others."""
        table = EmbeddingTable(rows)
        truth = nearest(table, queries, MEASURED_K, self._similarity)

        def recall(some: range) -> float:
            hits = 0
            for at in some:
                among = np.sort(self._search(queries[at], MEASURED_K, 0))
                if len(among):  # By score, so that a row which ties with the tenth best is as good as it.
                    best = nearest(table, queries[at : at + 1], MEASURED_K, self._similarity, among=among)
                    hits += int((best.scores >= truth.scores[at, -1]).sum())
            return hits / (len(some) * int(truth.scores.shape[1]))

        while recall(range(0, len(queries), 2)) < WANTED_RECALL:
            if self._share_in(2 * self.probes, queries) > MOST_SCANNED:
                break
            self.probes *= 2
        self.scanned_share = self._share_in(self.probes, queries)
        return recall(range(1, len(queries), 2))

    def _share_in(self, probes: int, queries: Array) -> float:
        """Counted in rows, not lists: a few lists may hold most rows, and those are the ones that queries reach."""
        sizes = np.array([self._faiss.invlists.list_size(number) for number in range(self.lists)])
        reached = self._faiss.quantizer.search(self._prepared(queries), min(probes, self.lists))[1]  # [queries, probes]
        return float(np.where(reached >= 0, sizes[reached], 0).sum(1).mean() / self._faiss.ntotal)

    def _search(self, vector: Array, k: int, spare: int) -> Array:
        import faiss

        faiss.omp_set_num_threads(1)  # It is a setting of each thread.
        size, parameters = min(4 * k + 24 + spare, self._faiss.ntotal), faiss.SearchParametersIVF()
        # A long answer needs more lists: the scanned rows stay many times as many as the shortlist's.
        parameters.nprobe = min(self.lists, max(self.probes, 4 * size // self.lists))
        found: Array = self._faiss.search(self._prepared(vector[None]), size, params=parameters)[1][0]
        return found[found >= 0]

    def _prepared(self, rows: Array) -> Array:
        if self._similarity == "cosine":
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-30))
        return np.ascontiguousarray(rows, np.float32)


@dataclass
class _Entry:
    facts: IndexFacts
    version: int | str
    index: Index | None = None
    due: float = math.inf  # when it may be built again, for a later version


class Indexes:
    def __init__(self, least_rows: int) -> None:
        self._least, self._entries = least_rows, dict[tuple[str, int], _Entry]()
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._builder = ThreadPoolExecutor(1, "graphmill-index", initializer=run_serially)

    def get(self, space: SearchSpace, version: int | str) -> Index | None:
        """None while there is none that is good enough."""
        count, width = space.id_table.rows.shape
        if not 0 < self._least <= count or space.similarity not in _SIMILARITIES:
            return None
        with self._lock:
            entry = self._entries.get((space.name, width))
            if not entry or (entry.version != version and time.monotonic() > entry.due):
                entry = entry or _Entry(IndexFacts(space.name, "building", count), version)
                self._entries[space.name, width], entry.version, entry.due = entry, version, math.inf
                self._builder.submit(self._build, entry, *space.id_table.snapshot(), space.similarity, space.sample())
            return entry.index

    def facts(self) -> list[IndexFacts]:
        return [entry.facts for entry in list(self._entries.values())]

    def forget(self) -> None:
        """Another stream has taken the folder."""
        with self._lock:
            self._entries = {}

    def close(self) -> None:
        self._stop.set()
        self._builder.shutdown(cancel_futures=True)

    def _build(self, entry: _Entry, rows: Array, ids: list[str] | None, similarity: str, queries: Array) -> None:
        started, name = time.monotonic(), entry.facts.name
        try:
            index = Index(rows, ids, similarity, self._stop)
            recall = index.tune(rows, queries)
        except CancelledError:
            return
        except Exception as error:  # FAISS is missing or out of memory. Exact answers go on.
            log.warning(f"{name}: no index could be built, so searches stay exact: {error!r}")
            entry.facts, entry.index = IndexFacts(name, "unused", len(rows)), None
            return
        seconds, is_good = time.monotonic() - started, recall >= LEAST_RECALL
        entry.index, entry.due = index if is_good else None, time.monotonic() + REBUILD_PAUSE * seconds
        entry.facts = IndexFacts(
            name, "ready" if is_good else "unused", len(rows), recall, index.scanned_share, seconds
        )
        log.info(
            f"{name}: an index of {len(rows):,} rows, built in {seconds:.1f} s, finds {recall:.1%} of the ten best"
            + ("" if is_good else ", so searches stay exact")
        )


def best_of_each(shortlists: Iterator[Array], exactly: Callable[[slice, Array | None], TopK], k: int) -> TopK:
    """Each query's best among its shortlist. One that comes out short is searched in full."""
    numbers, scores = [], []
    for at, among in enumerate(shortlists):
        best = exactly(slice(at, at + 1), among) if len(among) >= k else None
        if best is None or best.numbers.min() < 0:
            best = exactly(slice(at, at + 1), None)
        room = (0, k - best.numbers.shape[1])
        numbers.append(np.pad(best.numbers[0], room, constant_values=-1))
        scores.append(np.pad(best.scores[0], room))
    return TopK(np.stack(numbers), np.stack(scores))
