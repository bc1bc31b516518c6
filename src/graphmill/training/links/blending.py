"""The ranker and the networks on the validation links: each alone, and their best weighted sum."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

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
from graphmill.training.links.scoring import HeldOutQueries, RankedLists
from graphmill.training.links.steps import SteppedLists, SteppedQueries

_LEAST_WEIGHT = 0.1  # of the ranker, which alone knows new users
_LEAST_EFFECT = 0.02  # of a network, as a share of all


class _Batch(NamedTuple):
    lists: dict[str, Csr]
    scored: Csr  # all that any list has, and the pairs
    members: dict[str, Array]  # their scores
    pairs: Pairs


class MemberScores:
    """They are computed once, however many blends are judged."""

    def __init__(self, asked: HeldOutQueries | SteppedQueries, model: Recommender) -> None:
        self._asked, self._batches = asked, list[_Batch]()
        for signals, pairs in asked.batches():
            lists = model.lists(signals, max(NETWORK_CANDIDATES, asked.k))
            scored = with_pairs(union([*lists.values()]), pairs)
            self._batches.append(_Batch(lists, scored, model.member_scores(signals, scored), pairs))

    def ranked(self, weights: Mapping[str, float], lift: float = 0.0) -> RankedLists | SteppedLists:
        parts = []
        for batch in self._batches:
            candidates, scores = _candidates(batch, [*weights]), blended(batch.members, weights)
            scores += np.float32(lift) * beyond(batch.scored, candidates, batch.lists[RANKER])
            parts.append(normalised(batch.scored.having(scores), candidates, batch.pairs, self._asked.index))
        return self._asked.answers(parts)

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
        parts = []
        for batch in self._batches:
            queries, targets = (np.split(side, 2)[0] for side in batch.pairs)
            own, rows, candidates = keys(batch.scored), batch.scored.rows(), _candidates(batch, lists)
            listed = np.isin(own, keys(candidates))
            right = listed & np.isin(own, queries.astype(np.int64) << 32 | targets)
            kept = listed & ((answers := batch.scored.sums(right)) > 0)[rows]
            scores = [*(batch.members[name] for name in members), beyond(batch.scored, candidates, batch.lists[RANKER])]
            weights, sizes = right[kept] / np.sqrt(answers[rows[kept]]), batch.scored.where(kept).sizes[answers > 0]
            parts.append(RankingData(sizes, np.column_stack(scores)[kept], weights, 0 * weights))
        return RankingData.joined(parts)


def _candidates(batch: _Batch, names: list[str]) -> Csr:
    lists = [batch.lists[RANKER if name == FUSION else name] for name in names]
    return union([lists[0], *(one.head(NETWORK_CANDIDATES) for one in lists[1:])])


def calibration(pair_scores: Array) -> tuple[float, float]:
    """Platt's slope and intercept, from the scores of links and then of as many negatives."""
    from sklearn.linear_model import LogisticRegression

    if not len(pair_scores):
        return 1.0, 0.0
    fitted = LogisticRegression().fit(pair_scores[:, None], np.arange(len(pair_scores)) < len(pair_scores) // 2)
    slope = float(fitted.coef_[0, 0])
    # The order of a list never changes.
    return (slope, float(fitted.intercept_[0])) if slope > 0.01 else (0.01, -0.01 * float(np.median(pair_scores)))
