"""The best entities or relations that complete triples, and the scores of whole ones. All by number."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.embeddings import Embeddings
from graphmill.ranking.decoder import slabs
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.measures import EUCLIDEAN
from graphmill.ranking.sweep import top_k
from graphmill.ranking.top_k import TopK
from graphmill.sources.triples import Triples, query_keys


def best_entities(
    embeddings: Embeddings, keys: Array, k: int, exclude: CandidateLists | None = None, among: Array | None = None
) -> TopK:
    """For the queries with these keys, among all entities or an ascending list of them."""
    best = top_k(embeddings, keys, k, exclude, among)
    if embeddings.model.measure is EUCLIDEAN:
        return best.rescored(embeddings, keys)
    return TopK.of(best.numbers, best.scores) if embeddings.bias else best  # Adding gamma may round scores into ties.


def best_relations(
    embeddings: Embeddings, heads: Array, tails: Array, k: int, known: Iterable[Triples], among: Array
) -> TopK:
    """Those of `among`, which ascends, that no `known` triple has between the same ends."""
    entities = embeddings.entities.count
    pairs, pair_of = np.unique(heads.astype(np.int64) * entities + tails, return_inverse=True)
    excluded = [np.empty((2, 0), np.int64)]  # [pair, relation]
    for piece in (piece for split in known for piece in split.pieces()):
        theirs = piece.heads.astype(np.int64) * entities + piece.tails
        hits = np.flatnonzero(np.isin(theirs, pairs) & np.isin(piece.relations, among))
        excluded.append(np.stack([theirs[hits], among.searchsorted(piece.relations[hits])]))
    known_pairs, known_relations = np.concatenate(excluded, 1)
    best = TopK.empty(len(pairs), min(k, len(among)))
    for slab in slabs(len(pairs), 4 * len(among)) if len(among) else ():
        some = pairs[slab]
        numbers, (head, tail) = np.tile(among, (len(some), 1)), np.divmod(some.repeat(len(among)), entities)
        scores = triple_scores(embeddings, Triples(head, numbers.reshape(-1), tail)).reshape(numbers.shape)
        inside = np.isin(known_pairs, some)
        scores[some.searchsorted(known_pairs[inside]), known_relations[inside]] = -np.inf
        found = TopK.of(numbers, scores, k)
        best.numbers[slab], best.scores[slab] = found.numbers, found.scores
    return best[pair_of]


def triple_scores(embeddings: Embeddings, triples: Triples) -> Array:
    """With reciprocal relations, the score that the triple has when its tail is asked for."""
    keys = query_keys(triples.heads, triples.relations, False, embeddings.entities.count)
    return embeddings.pair_scores(keys, triples.tails.astype(np.int64))
