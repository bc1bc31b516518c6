"""The best answers to queries, the scores of given triples, and the rows most like a given one. All by number."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from graphmill.kernels.cpu.embedding.selection import update_top_k
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.embeddings import Embeddings, even_blocks
from graphmill.models.kge.scores import Asked, QueryVectors
from graphmill.ranking.known import Known
from graphmill.ranking.measures import Dot, Euclidean, Manhattan, Operands, square_norms
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.sweep import SLAB_FLOATS, Candidates, NotFinite, sweep
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.settings.kge import SIMILARITIES
from graphmill.sources.triples import Triples, query_keys
from graphmill.support.errors import InputError, suggest


class _Ask(Protocol):
    def __call__(self, scratch: Scratch) -> Asked: ...


@dataclass(frozen=True)
class Best:
    """[queries, k], best first; of equal scores the lower number. Where candidates ran out, the number is -1."""

    numbers: Array
    scores: Array


def best_entities(embeddings: Embeddings, keys: Array, k: int, known: Known, among: Array | None = None) -> Best:
    """For queries with these keys, among all entities or an ascending list of them, less the `known` answers."""
    queries, query_of = np.unique(keys, return_inverse=True)
    candidates, model = Candidates.of(embeddings.entities, among), embeddings.model
    found = []
    for slab in _slabs(queries, max(k, embeddings.entities.width)):
        blocks = [(partial(model.ask, given), known.of(slab[span])) for span, given in embeddings.blocks(slab)]
        found.append(_best(blocks, candidates, k, model.threaded))
    numbers = np.concatenate([best.numbers for best in found])
    scores = np.concatenate([best.scores for best in found]) + np.float32(model.gamma)
    if type(model.measure) is Euclidean:
        scores[numbers >= 0] = answer_scores(embeddings, queries[(numbers >= 0).nonzero()[0]], numbers[numbers >= 0])
    best = _in_order(numbers, scores, k)
    return Best(best.numbers[query_of], best.scores[query_of])


def best_relations(
    embeddings: Embeddings, heads: Array, tails: Array, k: int, known: Iterable[Triples], among: Array
) -> Best:
    entities, found = embeddings.entities.count, []
    pairs, pair_of = np.unique(heads.astype(np.int64) * entities + tails, return_inverse=True)
    struck = [np.empty((2, 0), np.int64)]  # [pair, relation]
    for piece in (piece for split in known for piece in split.pieces()):
        theirs = piece.heads.astype(np.int64) * entities + piece.tails
        hits = np.flatnonzero(np.isin(theirs, pairs) & np.isin(piece.relations, among))
        struck.append(np.stack([theirs[hits], among.searchsorted(piece.relations[hits])]))
    known_pairs, known_relations = np.concatenate(struck, 1)
    for slab in _slabs(pairs, 4 * len(among)):
        numbers, (head, tail) = np.tile(among, (len(slab), 1)), np.divmod(slab.repeat(len(among)), entities)
        scores = triple_scores(embeddings, Triples(head, numbers.reshape(-1), tail)).reshape(numbers.shape)
        inside = np.isin(known_pairs, slab)
        scores[slab.searchsorted(known_pairs[inside]), known_relations[inside]] = -np.inf
        found.append(_in_order(numbers, scores, k))
    return Best(*(np.concatenate([getattr(best, name) for best in found])[pair_of] for name in ("numbers", "scores")))


def triple_scores(embeddings: Embeddings, triples: Triples) -> Array:
    """With reciprocal relations, the score that the triple has when its tail is asked for."""
    keys = query_keys(triples.heads, triples.relations, False, embeddings.entities.count)
    return answer_scores(embeddings, keys, triples.tails.astype(np.int64))


def answer_scores(embeddings: Embeddings, keys: Array, answers: Array) -> Array:
    out, scratch = np.empty(len(keys), np.float32), Scratch()
    for slab in _slabs(np.argsort(keys), embeddings.entities.width):
        for span, given in embeddings.blocks(keys[slab]):
            rows = embeddings.entities.gather(answers[slab[span]])
            out[slab[span]] = embeddings.model.ask(given, scratch).pair_scores(rows, scratch)
    if not np.isfinite(out).all():
        raise NotFinite
    return out + np.float32(embeddings.model.gamma)


def most_similar(
    table: EmbeddingTable, rows: Array, k: int, similarity: str, among: Array | None = None, itself: bool = False
) -> Best:
    """The rows of the table that are most like each of `rows`. Only with `itself` may a row match itself."""
    found = []
    for slab in _slabs(rows, max(k, table.width)):
        places = np.arange(len(slab))
        found.append(nearest(table, table.gather(slab), k, similarity, (places, places + (not itself), slab), among))
    return Best(np.concatenate([best.numbers for best in found]), np.concatenate([best.scores for best in found]))


def nearest(
    table: EmbeddingTable,
    vectors: Array,
    k: int,
    similarity: str,
    left_out: tuple[Array, Array, Array],
    among: Array | None = None,
) -> Best:
    """The rows that are most like each of `vectors`. `left_out` is laid out as `Known.of` returns it."""
    starts, stops, struck = left_out
    blocks = [
        (partial(_alike, vectors[span], similarity), (starts[span], stops[span], struck))
        for span in even_blocks(0, len(vectors))
    ]
    best, scratch = _best(blocks, Candidates.of(table, among), k, True), Scratch()
    queries, places = (best.numbers >= 0).nonzero()
    for slab in _slabs(np.arange(len(queries)), table.width):  # Again, since a distance from products is rough.
        at = queries[slab], places[slab]
        asked = _alike(vectors[queries[slab]], similarity, scratch)
        best.scores[at] = asked.pair_scores(table.gather(best.numbers[at]), scratch)
    if not np.isfinite(best.scores[queries, places]).all():
        raise NotFinite
    return _in_order(best.numbers, best.scores, k)


def similarities(table: EmbeddingTable, left: Array, right: Array, similarity: str) -> Array:
    """Of row left[i] with row right[i]."""
    out, scratch = np.empty(len(left), np.float32), Scratch()
    for slab in _slabs(np.arange(len(left)), table.width):
        out[slab] = _alike(table.gather(left[slab]), similarity, scratch).pair_scores(
            table.gather(right[slab]), scratch
        )
    if not np.isfinite(out).all():
        raise NotFinite
    return out


def _alike(vectors: Array, similarity: str, scratch: Scratch) -> Asked:
    if similarity not in SIMILARITIES:
        raise InputError(f"{similarity!r} is not a similarity. {suggest(similarity, SIMILARITIES)}")
    if similarity in ("cosine", "jaccard"):
        return _Normalised(QueryVectors(vectors, Dot()), similarity == "cosine")
    return QueryVectors(vectors, Euclidean() if similarity == "l2" else Manhattan() if similarity == "l1" else Dot())


@dataclass(frozen=True)
class _Normalised:
    """x·y over ‖x‖‖y‖, or for the extended Jaccard index over x·x + y·y - x·y. With a row of zeros, 0."""

    dots: QueryVectors
    cosine: bool

    def scores(self, candidates: Array, out: Array, scratch: Scratch) -> None:
        self.dots.scores(candidates, out, scratch)
        left, right = square_norms(Operands(self.dots.vectors, candidates, out), scratch)
        self._divide(out[:, : len(candidates)], left[:, None], right)

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        out = self.dots.pair_scores(rows, scratch)
        self._divide(out, *square_norms(Operands(self.dots.vectors, rows, out), scratch))
        return out

    def _divide(self, dots: Array, left: Array, right: Array) -> None:
        with np.errstate(all="ignore"):
            dots /= np.maximum(np.sqrt(left) * np.sqrt(right) if self.cosine else left + right - dots, 1e-30)


def _best(
    blocks: Sequence[tuple[_Ask, tuple[Array, Array, Array]]], candidates: Candidates, k: int, threaded: bool
) -> Best:
    def keep(block: tuple[_Ask, tuple[Array, Array, Array]], part: Candidates, scratch: Scratch) -> Best:
        ask, known = block
        shape = len(known[0]), max(1, min(k, len(part.span)))
        best = Best(np.full(shape, -1), np.full(shape, -np.inf, np.float32))
        for scores, ids in part.scored(ask(scratch), known, scratch):
            update_top_k(scores, ids, best.scores, best.numbers)
        return best

    found = [
        _in_order(np.hstack([best.numbers for best in parts]), np.hstack([best.scores for best in parts]), k)
        for parts in sweep(blocks, candidates, keep, threaded)
    ]
    return Best(np.concatenate([best.numbers for best in found]), np.concatenate([best.scores for best in found]))


def _in_order(numbers: Array, scores: Array, k: int) -> Best:
    order = np.lexsort([numbers, -scores])[:, :k]
    numbers, scores = np.take_along_axis(numbers, order, 1), np.take_along_axis(scores, order, 1)
    return Best(np.where(scores == -np.inf, -1, numbers), scores)


def _slabs(values: Array, floats_each: int) -> list[Array]:
    size = max(1, SLAB_FLOATS // floats_each)
    return [values[start : start + size] for start in range(0, len(values), size)]
