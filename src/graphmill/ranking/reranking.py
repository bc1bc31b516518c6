"""A decoder in two stages: one that is cheap retrieves from the whole catalogue, and another scores those again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.candidates import Candidates
from graphmill.ranking.decoder import BuildBlock, Decoder
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.top_k import TopK

RETRIEVED = 100  # for each query, or as many as are asked for


@dataclass(frozen=True)
class Reranked:
    """What was not retrieved stands behind all that was, in the retriever's order."""

    retriever: Decoder
    scorer: Callable[[Array, Array], Array]

    @property
    def candidates(self) -> Candidates:
        return self.retriever.candidates

    @property
    def bias(self) -> float:
        return self.retriever.bias

    @property
    def threaded(self) -> bool:
        return self.retriever.threaded

    def pair_scores(self, queries: Array, candidates: Array) -> Array:
        return self.scorer(queries, candidates)

    def blocks(self, queries: Array) -> Iterable[tuple[slice, BuildBlock]]:
        return self.retriever.blocks(queries)


def ranks_among(best: TopK, answers: CandidateLists, ranks: Array, answers_compete: bool) -> Array:
    """`ranks` of `answers.pairs()`, where those that are among the `best` have their rank there."""
    queries, places = np.nonzero(is_answer := answers.contain(best.numbers))
    scores, own = best.scores[queries], best.scores[queries, places, None]
    competes = np.arange(scores.shape[1]) != places[:, None] if answers_compete else ~is_answer[queries]
    owners, ids = answers.pairs()
    found = np.searchsorted(owners << 32 | ids, queries << 32 | best.numbers[queries, places])
    ranks[found] = 1 + (competes & (scores > own)).sum(1) + (competes & (scores == own)).sum(1) / 2
    return ranks
