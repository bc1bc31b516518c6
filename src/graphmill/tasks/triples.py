"""Knowledge-graph completion: which held-out triples are ranked, against what, and their ranks."""

from __future__ import annotations

import logging
from functools import cached_property
from typing import Protocol

import numpy as np

from graphmill.kernels.cpu.embedding.draws import shuffled_range
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.ranking.decoder import Decoder
from graphmill.ranking.known import known_answers, true_answers
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.sweep import sweep
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.support.errors import InputError

_SAMPLE = -14  # A stream of draws

log = logging.getLogger("graphmill")


class DeviceRanker(Protocol):
    @property
    def mode(self) -> str: ...

    def ranks(self, ranking: TripleQueries, show: bool) -> Array | None:
        """Of each of `ranking.answers`. None if it has run out of memory in every mode."""


class TripleDecoder(Decoder, Protocol):
    """Its queries are those of `query_keys`, and its candidates the entities."""

    @property
    def on_device(self) -> DeviceRanker | None:
        """What ranks in place of the CPU's sweep."""


class TripleQueries:
    """Both queries of each triple. It is built once, and can rank any number of models."""

    def __init__(
        self, graph: KnowledgeGraph, triples: Triples, filtered: bool, candidates: Array | None, with_test: bool = True
    ) -> None:
        """`candidates` ascend; None stands for every entity. `with_test` lets the filter know that split."""
        self.triples, self.with_test = triples, with_test
        self.graph, self.filtered, self.candidates = graph, filtered, candidates
        keys, answers = (array.reshape(-1) for array in triples.queries(graph.entities))
        self._order = np.argsort(keys, kind="stable")
        self.keys, self.answers = keys[self._order], answers[self._order]

    def filtering_test(self) -> TripleQueries:
        return TripleQueries(self.graph, self.triples, self.filtered, self.candidates)

    @cached_property
    def known(self) -> CandidateLists | None:
        if not self.filtered:
            return None
        graph = self.graph
        return known_answers(
            self.keys, graph.known(self.with_test), graph.entities, graph.ranks if graph.owners else None
        )

    def ranks(self, decoder: TripleDecoder, show: bool = False) -> Array:
        """[triples, 2]: the tail's rank, then the head's. With several processes, each counts among its own rows."""
        if self.filtered and self.triples.times is not None:
            return self._ranks_at_their_times(decoder, show)
        ranks = np.empty(len(self.keys))
        if decoder.on_device and (found := decoder.on_device.ranks(self, show)) is not None:
            ranks[self._order] = found
        else:
            _, ranks[self._order] = sweep(
                decoder,
                self.keys,
                answers=CandidateLists.one_each(self.answers),
                exclude=self.known,
                among=self.candidates,
                shards=self.graph.ranks,
                show=show,
            )
        return ranks.reshape(-1, 2)

    def _ranks_at_their_times(self, decoder: TripleDecoder, show: bool) -> Array:
        """A query's filter differs from one time to the next, and its scores do not. So all that holds at a triple's
        time is ranked raw, and a rank then loses the other answers that stand ahead of it."""
        graph, triples = self.graph, self.triples
        holders = graph.ranks if graph.owners else None
        query, other = true_answers(triples, graph.known(self.with_test), graph.entities, holders).pairs()
        answers = triples.queries(graph.entities)[1].ravel()
        competes = other != answers[query]
        if self.candidates is not None:
            competes &= np.isin(other, self.candidates)
        query, other = query[competes], other[competes]
        row, side = np.divmod(query, 2)
        rivals = (
            np.where(side, other, triples.heads[row]),
            triples.relations[row],
            np.where(side, triples.tails[row], other),
        )
        ranked = np.concatenate([[triples.heads, triples.relations, triples.tails], rivals], 1)
        distinct, places = np.unique(ranked, axis=1, return_inverse=True)
        raw = TripleQueries(graph, Triples(*distinct), False, self.candidates).ranks(decoder, show)[places.ravel()]
        own, theirs = raw[: len(triples)].ravel(), raw[len(triples) + np.arange(len(side)), side]
        # An answer that is no candidate is not counted by those that tie with it.
        level = own if self.candidates is None else own - 0.5 * ~np.isin(answers, self.candidates)
        ahead = np.bincount(query, (np.sign(level[query] - theirs) + 1) / 2, len(own))
        return np.reshape(own - ahead, (-1, 2))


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
        return known_answers(keys, [trained] if trained else [], graph.entities, graph.ranks).contain(answers)

    repeated, inherited = among(graph.train if triples.times is None else None), among(graph.inherited)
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
