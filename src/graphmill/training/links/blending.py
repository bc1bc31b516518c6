"""The ranker and the networks on the validation links: each alone, and their best weighted sum."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.models.ranker import RankingData, fit_linear
from graphmill.models.recommender import (
    FUSION,
    NETWORK_CANDIDATES,
    RANKER,
    Pairs,
    Recommender,
    beyond,
    blended,
    keys,
    normalised,
    union,
    with_pairs,
)
from graphmill.retrieval.signals import Signals
from graphmill.training.links.scoring import HeldOutQueries, RankedLists
from graphmill.training.links.steps import SteppedLists, SteppedQueries

_LEAST_WEIGHT = 0.1  # of the ranker, which alone knows new users
_LEAST_EFFECT = 0.02  # of a network, as a share of all


class MemberScores:
    """They are computed once, however many blends are judged."""

    def __init__(self, asked: HeldOutQueries | SteppedQueries, model: Recommender) -> None:
        self._asked, names = asked, [FUSION, RANKER, *model.networks]

        def work(signals: Signals, pairs: Pairs) -> list[Csr]:
            lists = [*model.lists(signals, max(NETWORK_CANDIDATES, asked.k)).values()]
            members = model.member_scores(signals, scored := with_pairs(union(lists), pairs))
            return [scored.having(np.column_stack([members[name] for name in names])), *lists]

        self._scored, *lists = asked.lists(work)  # all that any list has, and the pairs
        self._members = dict(zip(names, self._scored.values.T, strict=True))
        self._lists = dict(zip(names, [lists[0], *lists], strict=True))

    def ranked(self, weights: Mapping[str, float], lift: float = 0.0) -> RankedLists | SteppedLists:
        candidates, scores = self._candidates([*weights]), blended(self._members, weights)
        scores += np.float32(lift) * beyond(self._scored, candidates, self._lists[RANKER])
        ranked = normalised(self._scored.having(scores), candidates, self._asked.pairs, self._asked.index)
        return self._asked.answers(ranked.best, ranked.pair_scores)

    def best_blend(self, networks: list[str]) -> tuple[dict[str, float], float]:
        """The weights under which the answers are likeliest, and then the lift.

        The weights go by the ranker's own candidates, since its errors on others would have it count for too little.
        """
        names = [RANKER, *networks]
        if not len((own := self._examples(names, [RANKER])).sizes):
            return {RANKER: 1.0}, 0.0
        weights = fit_linear(own._replace(signals=own.signals[:, :-1]), [_LEAST_WEIGHT, *[0] * len(networks)])
        effects = weights * own.signals.std(0)[:-1]
        useful = [name for name, one in zip(networks, effects[1:], strict=True) if one >= _LEAST_EFFECT * effects.sum()]
        if useful != networks:
            return self.best_blend(useful)
        every = self._examples(names, names)
        (lift,) = fit_linear(
            every._replace(signals=every.signals[:, -1:], offsets=every.signals[:, :-1] @ weights), [-10]
        )
        return dict(zip(names, weights.tolist(), strict=True)), float(lift)

    def _examples(self, members: list[str], lists: list[str]) -> RankingData:
        """The candidates of those lists, with the members' scores and last whether the ranker's list lacks them."""
        scored, (queries, targets) = self._scored, (np.split(side, 2)[0] for side in self._asked.pairs)
        own, rows, candidates = keys(scored), scored.rows(), self._candidates(lists)
        listed = np.isin(own, keys(candidates))
        right = listed & np.isin(own, queries.astype(np.int64) << 32 | targets)
        kept = listed & ((answers := scored.sums(right)) > 0)[rows]
        scores = [*(self._members[name] for name in members), beyond(scored, candidates, self._lists[RANKER])]
        weights, sizes = right[kept] / np.sqrt(answers[rows[kept]]), scored.where(kept).sizes[answers > 0]
        return RankingData(sizes, np.column_stack(scores)[kept], weights, 0 * weights)

    def _candidates(self, names: list[str]) -> Csr:
        first, *others = (self._lists[name] for name in names)
        return union([first, *(one.head(NETWORK_CANDIDATES) for one in others)])


def calibration(pair_scores: Array) -> tuple[float, float]:
    """Platt's slope and intercept, from the scores of links and then of as many negatives."""
    from sklearn.linear_model import LogisticRegression

    if not len(pair_scores):
        return 1.0, 0.0
    fitted = LogisticRegression().fit(pair_scores[:, None], np.arange(len(pair_scores)) < len(pair_scores) // 2)
    slope = float(fitted.coef_[0, 0])
    # The order of a list never changes.
    return (slope, float(fitted.intercept_[0])) if slope > 0.01 else (0.01, -0.01 * float(np.median(pair_scores)))
