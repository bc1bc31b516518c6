"""What each step trains on. An example is a triple with one end, the anchor, given and the other hidden, so an
epoch has two for each triple.

A batch is cut into chunks, and the examples of a chunk share their negatives. All of it follows from the seed and the
step's number.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels.cpu.embedding.draws import assemble, draw_uniform, shuffled_range
from graphmill.kernels.cpu.embedding.packing import Layout, pack_chunk, pack_shuffled_steps
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.random import derive_key
from graphmill.settings.kge import KgeSettings
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.store import id_dtype
from graphmill.support.errors import InputError
from graphmill.support.threads import parallel_ranges

_BY_DEGREE, _ORDER, _CHUNK, _TYPED = -15, -12, -11, -10  # Streams of draws


class Chunk(NamedTuple):
    drawn: Array  # [anchors C | answers C | candidates K] entity numbers
    entities: Array  # [E] the different ones
    places: Array  # [2 C + K] where each of `drawn` is among those
    entity_weights: Array  # [E] how much each is penalised
    relations: Array  # [R] the different rows of the relations' tables
    slots: Array  # [C] places in `relations`
    relation_weights: Array  # [R]
    asks_head: Array  # [C]
    weights: Array  # [C]
    bonuses: Array  # for each candidate, what the loss adds to its score: the logQ correction
    key: np.uint64  # for dropout


class ChunkSampler:
    def __init__(self, graph: KnowledgeGraph, settings: KgeSettings, one_relation: bool) -> None:
        triples = graph.train
        self.triples, self.settings, self.entities = triples, settings, graph.entities
        self.negatives = graph.entities if settings.negatives == "all" else settings.negatives
        self.per_step = -(-settings.batch_size // settings.chunk_size)
        self.largest = -(-settings.batch_size // self.per_step)
        self._always = np.arange(self.entities if settings.negatives == "all" else 0, dtype=np.int64)
        self._ones = np.ones(self.largest, np.float32)
        self._weights = _triple_weights(graph, triples, settings)
        self._multiplicity = graph.multiplicity if settings.loss == "softmax" else None
        self._groups = self._pools = None
        self._frequencies: Array | None = None
        self._borrowed_sides = settings.in_batch + settings.self_negatives
        self._even_bonuses = np.zeros(2 * self.largest + self.negatives, np.float32)
        if settings.loss == "softmax" and self._borrowed_sides:
            self._frequencies = _frequencies(triples, graph.entities)
        elif settings.loss == "softmax":
            self._even_bonuses += np.log(self.entities / self.negatives)
        self.layout = Layout.of(self.per_step, self.largest, self._borrowed_sides * self.largest + self.negatives)
        self.steps_per_epoch = max(1, -(-2 * len(triples) // settings.batch_size))
        if len(triples) and (one_relation or settings.typed_negatives):
            types = graph.types.codes if settings.typed_negatives and graph.types else None
            self._groups = RelationGroups(triples, types, self.largest)
            self._pools = TypedCandidates(triples, types, graph.entities) if settings.typed_negatives else None
            self.steps_per_epoch = -(-len(self._groups.chunks) // self.per_step)

    def draw(self, step: int, number: int) -> Chunk | None:
        """Chunk `number` of a step. An epoch's last step may lack some."""
        settings, triples = self.settings, self.triples
        examples = self._examples(step, number)
        if not (count := len(examples)):
            return None
        key = derive_key(settings.seed, _CHUNK, step, number)
        weights = self._ones[:count] if self._weights is None else self._weights[examples >> 1]
        chosen, uniform, pool, answers = self._always, self.negatives - len(self._always), None, settings.in_batch
        if self._pools:
            pool, typed = self._pools.of(examples[0]), np.empty(round(settings.typed_negatives * uniform), np.int64)
            draw_uniform(derive_key(settings.seed, _TYPED, step, number), len(pool), typed)
            chosen, uniform = pool[typed].astype(np.int64), uniform - len(typed)
        if self._groups and answers:
            by_degree = self._by_degree(derive_key(settings.seed, _BY_DEGREE, step, number), count)
            chosen, answers = np.concatenate([by_degree, chosen]), False
        sources: tuple[Any, ...] = (
            triples.heads,
            triples.relations,
            triples.tails,
            examples,
            weights,
            settings.reciprocal,
        )
        negatives: tuple[Any, ...] = (
            settings.self_negatives,
            answers,
            chosen,
            uniform,
            key,
            self.entities,
            settings.regularize_negatives,
        )
        fields = assemble(*sources, *negatives)
        bonuses = self._bonuses(candidates := fields[0][2 * count :], count, pool)
        if self._multiplicity is not None:
            bonuses = bonuses + np.log(self._multiplicity[candidates])
        return Chunk(*fields, weights, bonuses, key)

    def pack(self, first: int, rows: Array) -> int:
        """Fill a row of `layout` for each step from `first` on, in one epoch. Returns their number of examples."""
        layout = self.layout
        rows.fill(0)
        rows[:, layout.entities : layout.entity_uses] = -1
        examples, candidates = layout.chunks * layout.size, layout.chunks * layout.candidates
        bonuses = rows.view(np.float32)[:, layout.bonuses : layout.bonuses + candidates]
        if self._groups or self._multiplicity is not None:
            for at, number in np.ndindex(len(rows), self.per_step):
                if chunk := self.draw(first + at, number):
                    pack_chunk(layout, number, chunk[:8], chunk.weights, chunk.key, rows[at])
                    bonuses[at, number * layout.candidates :][: len(chunk.bonuses)] = chunk.bonuses
        else:
            parallel_ranges(lambda start, stop: self._pack_shuffled(first + start, rows[start:stop]), len(rows), 2)
            bonuses[...] = self._even_bonuses[0]
        counts = (rows[:, layout.relations : layout.relations + examples].reshape(-1, layout.size) >= 0).sum(1)
        if self._frequencies is not None and not (self._groups or self._multiplicity is not None):
            ids = rows[:, layout.entities + 2 * examples :][:, :candidates].reshape(-1)
            bonuses[...] = self._bonuses(ids, np.repeat(counts, layout.candidates), None).reshape(len(rows), -1)
        return int(counts.sum())

    def _pack_shuffled(self, first: int, rows: Array) -> None:
        settings, triples, (epoch, batch) = self.settings, self.triples, divmod(first, self.steps_per_epoch)
        weights = frozen(self._ones[:0]) if self._weights is None else self._weights
        columns = *map(frozen, (triples.heads, triples.relations, triples.tails)), weights
        keys = derive_key(settings.seed, _ORDER, epoch), derive_key(settings.seed, _CHUNK)
        options = settings.reciprocal, settings.self_negatives, settings.in_batch, settings.regularize_negatives
        negatives = self._always, self.negatives - len(self._always), self.entities
        pack_shuffled_steps(self.layout, columns, keys, (first, batch), settings.batch_size, options, *negatives, rows)  # type: ignore[arg-type]

    def _by_degree(self, key: np.uint64, count: int) -> Array:
        """In place of the answers of a chunk of one relation, which are not by degree, and are often all true."""
        out = np.empty(count, np.int64)
        draw_uniform(key, len(self.triples), out)
        out[::2], out[1::2] = self.triples.heads[out[::2]], self.triples.tails[out[1::2]]
        return out

    def _bonuses(self, candidates: Array, count: int | Array, pool: Array | None) -> Array:
        """Minus the log of how often each candidate is expected in a chunk. A softmax over a few candidates then
        estimates the one over all entities, and does not hold it against an entity that it is drawn often."""
        if self.settings.loss != "softmax" or (pool is None and self._frequencies is None):
            return self._even_bonuses[: len(candidates)]
        typed = round(self.settings.typed_negatives * self.negatives)
        expected = np.full(len(candidates), (self.negatives - typed) / self.entities + 1e-30)
        if pool is not None:
            expected += (
                pool[np.minimum(pool.searchsorted(candidates.astype(pool.dtype)), len(pool) - 1)] == candidates
            ) * (typed / len(pool))
        if self._frequencies is not None:
            expected += count * self._borrowed_sides * self._frequencies[candidates]
        bonuses: Array = -np.log(expected, dtype=np.float32)
        return bonuses

    def _examples(self, step: int, number: int) -> Array:
        epoch, batch = divmod(step, self.steps_per_epoch)
        if self._groups:
            return self._groups.examples(self.settings.seed, epoch, batch * self.per_step + number)
        size, total = self.settings.batch_size, 2 * len(self.triples)
        start, stop = (min(total, batch * size + at * size // self.per_step) for at in (number, number + 1))
        return shuffled_range(derive_key(self.settings.seed, _ORDER, epoch), start, stop, total)


class RelationGroups:
    """Chunks whose examples have one relation and side, and with `types` one type at each end."""

    def __init__(self, triples: Triples, types: Array | None, largest: int) -> None:
        keys = [triples.relations] + ([] if types is None else [types[triples.heads], types[triples.tails]])
        self.order = np.lexsort(keys).astype(id_dtype(len(triples)))
        changes = np.logical_or.reduce([np.diff(key[self.order]) != 0 for key in keys])
        self.bounds = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(triples)]])
        sizes = np.diff(self.bounds)
        counts = -(-sizes // largest)
        group = np.repeat(np.arange(len(sizes)), counts)
        place = np.arange(len(group)) - np.repeat(np.cumsum(counts) - counts, counts)
        start, stop = (at * sizes[group] // counts[group] for at in (place, place + 1))
        self.chunks = np.concatenate([np.stack([group, group * 0 + side, start, stop], 1) for side in (0, 1)])

    def examples(self, seed: int, epoch: int, number: int) -> Array:
        if number >= len(self.chunks):
            return np.empty(0, np.int64)
        chosen = shuffled_range(derive_key(seed, _ORDER, epoch), number, number + 1, len(self.chunks))[0]
        group, side, start, stop = self.chunks[chosen].tolist()
        members = self.order[self.bounds[group] : self.bounds[group + 1]]
        places = shuffled_range(derive_key(seed, _ORDER, epoch, group, side), start, stop, len(members))
        examples: Array = 2 * members[places].astype(np.int64) + side
        return examples


class TypedCandidates:
    """The entities that could be an example's answer: those of its type, or where the graph has no types, those that
    training has at that end of the relation."""

    def __init__(self, triples: Triples, types: Array | None, entities: int) -> None:
        self.triples, self.types, self.entities = triples, types, entities
        if types is None:
            pairs = (piece.queries(entities) for piece in triples.pieces())
            self.keys = np.unique(
                np.concatenate([np.unique(keys // entities * entities + answers) for keys, answers in pairs])
            )
        else:
            self.keys = np.sort(types.astype(np.int64) * entities + np.arange(entities))
        self.members = (self.keys % entities).astype(id_dtype(entities))  # by pool, and ascending in each

    def of(self, example: int) -> Array:
        triple, side = divmod(int(example), 2)
        if self.types is None:
            pool = 2 * int(self.triples.relations[triple]) + side
        else:
            pool = int(self.types[(self.triples.tails, self.triples.heads)[side][triple]])
        start, stop = self.keys.searchsorted([pool * self.entities, (pool + 1) * self.entities])
        members: Array = self.members[start:stop]
        return members


def _frequencies(triples: Triples, entities: int) -> Array:
    """Each entity's share of the ends of the triples."""
    counts = np.zeros(entities, np.int64)
    for piece in triples.pieces():
        np.add.at(counts, piece.heads, 1)
        np.add.at(counts, piece.tails, 1)
    shares: Array = counts.astype(np.float32) / np.float32(2 * max(1, len(triples)))
    return shares


def _triple_weights(graph: KnowledgeGraph, triples: Triples, settings: KgeSettings) -> Array | None:
    weights = triples.weights if settings.use_weights else None
    if weights is not None and len(weights) and not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise InputError(
            f"{graph.name}: its weights run from {weights.min()} to {weights.max()}, and must be finite, at least 0 "
            "and not all 0. Import it with other weights, or train with --no-use-weights."
        )
    return None if weights is None else frozen(np.asarray(weights, np.float32))
