"""A shortlist's signals as a ranker reads them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules import evidence, shortlists
from graphmill.kernels.cpu.rules.adjacency import Queries
from graphmill.models.kge.embeddings import Embeddings

# Each signal x becomes log(1 + scale * x), so that confidences of 0.01 and of 0.02 differ as counts of 3 and of 6 do.
_SCALES = np.full(shortlists.COLUMNS, 300, np.float32)
_SCALES[[evidence.FIRED, evidence.PAIR, evidence.TRIPLE, shortlists.IN_ROLE, shortlists.IN_ANY]] = 1
_SCALES[shortlists.ROLES :] = _SCALES[evidence.SUREST_END] = 1
_SCALES[[evidence.PAIR + 1, evidence.TRIPLE + 1, shortlists.IN_ROLE + 1, shortlists.IN_ANY + 1]] = 30
_AGAINST_THE_BEST = [evidence.BEST, evidence.TOTAL, evidence.OF_ANCHOR, evidence.OF_ANSWER, shortlists.IN_ROLE]
_AS_THEY_ARE = [evidence.BEST, evidence.OF_ANCHOR, evidence.OF_ANSWER]

OF_RULES = shortlists.COLUMNS + len(_AGAINST_THE_BEST) + len(_AS_THEY_ARE)
OF_AN_EMBEDDING, LOG_SHARE_UNIT = 4, 3


def of_rules(signals: Array) -> Array:
    """[queries, size, OF_RULES], from what `shortlist` wrote. All lie within a few units of 0."""
    logs = np.log(1 + signals * _SCALES) * np.float32(0.4)
    some = logs[..., _AGAINST_THE_BEST]
    return np.concatenate(
        [logs - np.float32(0.5), some - some.max(1, keepdims=True), 3 * signals[..., _AS_THEY_ARE]], 2
    )


def of_embeddings(models: Sequence[Embeddings], scores: Sequence[Array], queries: Queries, ids: Array) -> Array:
    """[queries, size, OF_AN_EMBEDDING for each model], from their `scores` of `ids`, which are -inf for those to pass
    over.

    They are the log of a candidate's share and of its rank, its share itself, and the score of the query turned round.
    """
    columns = []
    for model, own in zip(models, scores, strict=True):
        counts = own > -np.inf
        shares = log_shares(own)
        ranks = 1 + (own[:, None, :] > own[:, :, None]).sum(2, dtype=np.float32)
        columns += [np.maximum(shares, -20) / LOG_SHARE_UNIT + 2, np.log(ranks) - 3, 3 * np.exp(shares)]
        columns += [np.maximum(log_shares(_turned_round(model, queries, ids, counts)), -20) / LOG_SHARE_UNIT + 2]
    return np.stack(columns, 2)


def log_shares(scores: Array) -> Array:
    """The log of the softmax of each row. A score of -inf stays that, even in a row of nothing else."""
    shifted = scores - np.maximum(scores.max(1, keepdims=True), np.float32(-1e30))
    return np.asarray(shifted - np.log(np.maximum(np.exp(shifted).sum(1, keepdims=True), 1)))


def _turned_round(model: Embeddings, queries: Queries, ids: Array, counts: Array) -> Array:
    """With reciprocal relations it is a second opinion, and says how well the anchor suits the candidate."""
    scores, (query, place) = np.full(ids.shape, -np.inf, np.float32), counts.nonzero()
    if len(query):
        keys = (queries.relations[query] ^ 1) * model.entities.count + ids[query, place]
        scores[query, place] = model.pair_scores(keys, queries.anchors[query])
    return scores
