"""Ranks of held-out triples, and the metrics of them.

A rank is 1, plus the candidates that score higher than the answer, plus half of those that tie with it: the mean over
every order of the ties. The answer never competes with itself.
"""

from __future__ import annotations

import logging
from functools import cached_property

import numpy as np

from graphmill.kernels.cpu.embedding.draws import shuffled_range
from graphmill.kernels.cpu.embedding.selection import count_ahead
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores import Given
from graphmill.ranking.known import NOTHING_KNOWN, Known
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.sweep import SLAB_FLOATS, TILE, Candidates, NotFinite, sweep
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.support.errors import InputError
from graphmill.support.progress import progress

METRICS = ("mrr", "mr", "hits@1", "hits@3", "hits@10")
_SLAB_PRODUCTS = 1 << 41  # Some seconds of work, after which the progress bar moves.
_SAMPLE = -14  # A stream of draws

log = logging.getLogger("graphmill")


class Ranking:
    """Both queries of each triple. It is built once, and can rank any number of models."""

    def __init__(
        self, graph: KnowledgeGraph, triples: Triples, filtered: bool, candidates: Array | None, with_test: bool = True
    ) -> None:
        """`candidates` ascend; None stands for every entity. `with_test` lets the filter know that split."""
        self.triples, self.with_test = triples, with_test
        self.graph, self.job, self.filtered, self.candidates = graph, graph.ranks, filtered, candidates
        self.rivals = max(1, graph.entities if candidates is None else len(candidates))
        keys, answers = (array.reshape(-1) for array in triples.queries(graph.entities))
        self.order = np.argsort(keys, kind="stable")  # Queries that are the same are then scored once.
        self.keys, self.answers = keys[self.order], answers[self.order]

    def filtering_test(self) -> Ranking:
        return Ranking(self.graph, self.triples, self.filtered, self.candidates)

    @cached_property
    def known(self) -> Known:
        graph, holders = self.graph, self.job if self.graph.owners else None
        known = graph.known(self.with_test)
        return Known.find(self.keys, known, graph.entities, holders) if self.filtered else NOTHING_KNOWN

    def ranks(self, embeddings: Embeddings, show: bool = False) -> Array:
        """[triples, 2]: the tail's rank, then the head's. With several processes, each counts among its own rows."""
        twice_ahead, device = np.empty(len(self.keys), np.int64), embeddings.on_device
        twice_ahead[self.order] = device.ranks(self, show) if device else self._on_cpu(embeddings, show)
        if len(twice_ahead) and twice_ahead.min() < 0:
            raise NotFinite
        return 1 + twice_ahead.reshape(-1, 2) / 2

    def _on_cpu(self, embeddings: Embeddings, show: bool) -> Array:
        candidates, known = Candidates.of(embeddings.entities, self.candidates), self.known
        slab = max(64, min(SLAB_FLOATS, _SLAB_PRODUCTS // self.rivals) // embeddings.entities.width)
        counts = np.empty(len(self.keys), np.int64)
        with progress("ranking", len(self.keys) if show else 0) as advance:
            for part in (slice(start, start + slab) for start in range(0, len(self.keys), slab)):
                counts[part] = self._count(embeddings, candidates, known, part)
                self.job.all_reduce(counts[part])
                advance(len(counts[part]))
        return counts

    def _count(self, embeddings: Embeddings, candidates: Candidates, known: Known, which: slice) -> Array:
        """Twice the rivals of each answer; far below 0 if a score is not finite, so that every process learns of it."""
        keys, answers = self.keys[which], self.answers[which]
        queries, query_of = np.unique(keys, return_inverse=True)
        blocks, answer_rows = list(embeddings.blocks(queries)), embeddings.entities.gather(answers)

        def count(block: tuple[slice, Given], part: Candidates, scratch: Scratch) -> Array:
            span, given = block
            mine = slice(*query_of.searchsorted([span.start, span.stop]))
            rows, owners = answer_rows[mine], query_of[mine] - span.start
            asked, own = embeddings.model.ask(given, scratch), np.empty(len(rows), np.float32)
            counts = np.zeros(len(rows), np.int64)
            for start in range(0, len(rows), TILE):  # By the very kernel that scores their rivals, so that ties tie.
                tile = slice(start, start + TILE)
                scores = scratch.scores("scores", len(given.slots), len(rows[tile]))
                asked.scores(rows[tile], scores, scratch)
                own[tile] = scores[owners[tile], np.arange(len(rows[tile]))]
            if not np.isfinite(own).all():
                raise NotFinite
            for scores, ids in part.scored(asked, known.of(queries[span]), scratch):
                count_ahead(scores, ids, owners, answers[mine], own, counts)
            return counts

        try:
            found = sweep(blocks, candidates, count, embeddings.model.threaded)
        except NotFinite:
            return np.full(len(keys), -(1 << 48))
        return np.concatenate([np.sum(parts, 0) for parts in found])


def metrics(ranks: Array) -> dict[str, float]:
    hits = {f"hits@{k}": float(np.mean(ranks <= k)) for k in (1, 3, 10)}
    return {"mrr": float(np.mean(1 / ranks)), "mr": float(np.mean(ranks)), **hits}


def sample(total: int, size: int | None, seed: int, stream: int) -> Array | None:
    """`size` different numbers below `total`, in ascending order. None where that would be all of them."""
    if size is None or size >= total:
        return None
    return np.sort(shuffled_range(derive_key(seed, _SAMPLE, stream), 0, size, total))


def sample_triples(triples: Triples, size: int | None, seed: int) -> Triples:
    chosen = sample(len(triples), size, seed, 0)
    return triples if chosen is None else triples[chosen]


def unseen_sample(graph: KnowledgeGraph, split: str, size: int | None, seed: int) -> tuple[Triples, int]:
    """A sample of a split without the triples that training has seen, which memory alone ranks first; and how many
    those were. Where there are times, a fact that holds again later is a new one. Every rank calls this."""
    triples = sample_triples(graph.split(split), size, seed)
    if split == "train":
        return triples, 0
    keys, answers = (array[:, 0] for array in triples.queries(graph.entities))

    def among(trained: Triples | None) -> Array:
        known = Known.find(keys, [trained] if trained else [], graph.entities, graph.ranks)
        return known.has(keys, answers, graph.entities)

    repeated, inherited = among(None if graph.has_times else graph.train), among(graph.inherited)
    if repeated.all():  # No accident does that.
        log.warning(f"{graph.name}: all its {split} triples are training triples, so their ranks show the fit alone")
        return triples, 0
    if (seen := repeated | inherited).all():
        raise InputError(
            f"{graph.name}: the run of --warm-start has learned all its {split} triples, so they can measure nothing. "
            "Hold out newer triples, or add --no-eval."
        )
    if count := int(seen.sum()):
        by = "training, or the run of --warm-start," if inherited.any() else "training"
        log.info(f"{count:,} of {len(triples):,} {split} triples are not ranked, since {by} has seen them")
    return triples[np.flatnonzero(~seen)] if count else triples, count


def sample_entities(entities: int, size: int | None, seed: int) -> Array | None:
    return sample(entities, size, seed, 1)
