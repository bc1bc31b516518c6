"""The best few candidates of each query."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.decoder import Decoder, finite
from graphmill.runtime.ranks import Ranks


@dataclass(frozen=True)
class TopK:
    """[queries, k], best first; of equal scores the lower number. Where candidates ran out, the number is -1."""

    numbers: Array
    scores: Array

    @classmethod
    def empty(cls, queries: int, k: int = 0) -> TopK:
        return cls(np.full((queries, k), -1), np.full((queries, k), -np.inf, np.float32))

    @classmethod
    def of(cls, numbers: Array, scores: Array, k: int | None = None) -> TopK:
        """From candidates in any order. A score of -inf marks none."""
        order = np.arange(len(numbers))[:, None], np.lexsort([numbers, -scores])[:, :k]
        numbers, scores = numbers[order], scores[order]
        numbers[scores == -np.inf] = -1
        return cls(numbers, scores)

    def __getitem__(self, queries: slice | Array) -> TopK:
        return TopK(self.numbers[queries], self.scores[queries])

    def first(self, k: int) -> TopK:
        return TopK(self.numbers[:, :k], self.scores[:, :k])

    def rescored(self, decoder: Decoder, queries: Array) -> TopK:
        """Pair by pair, since a distance that is expanded into products is rough."""
        found, scores = self.numbers >= 0, self.scores.copy()
        scores[found] = finite(decoder.pair_scores(queries[found.nonzero()[0]], self.numbers[found]))
        return TopK.of(self.numbers, scores)

    def joined(self, ranks: Ranks) -> TopK:
        """Of ranks that have each taken their share of the queries."""
        if ranks.size == 1:
            return self
        return TopK(np.concatenate(ranks.all_gather(self.numbers)), np.concatenate(ranks.all_gather(self.scores)))

    def merged(self, ranks: Ranks) -> TopK:
        """Of ranks that have each taken their share of the candidates."""
        numbers, scores = (np.hstack(list(ranks.all_gather_equal(own))) for own in (self.numbers, self.scores))
        return TopK.of(numbers, scores, self.numbers.shape[1])
