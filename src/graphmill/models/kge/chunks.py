"""What each step trains on. An example is a triple with one end, the anchor, given and the other hidden, so an
epoch has two for each triple.

A batch is cut into chunks, and the examples of a chunk share their negatives. All of it follows from the seed and the
step's number.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.embedding.draws import Chunks, assemble, draw_uniform, shuffled_range
from graphmill.kernels.cpu.embedding.packing import Layout, pack_chunks
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.random import derive_key
from graphmill.settings.kge import KgeSettings
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.store import id_dtype
from graphmill.support.errors import InputError
from graphmill.support.threads import parallel_ranges

_BY_DEGREE, _ORDER, _CHUNK, _TYPED = -15, -12, -11, -10  # Streams of draws
_MOST_DRAWN = 1 << 15  # entity numbers in the chunks that are drawn at one time, if those are several


class Chunk(NamedTuple):
    """One of `Chunks`, with its arrays cut to their lengths."""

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
        self._columns = frozen(triples.heads), frozen(triples.relations), frozen(triples.tails)
        self._key = derive_key(settings.seed, _CHUNK)
        self._weights = _triple_weights(graph, triples, settings)
        self._multiplicity = graph.multiplicity if settings.loss == "softmax" else None
        self._groups = self._pools = None
        self._frequencies: Array | None = None
        self._borrowed_sides = settings.in_batch + settings.self_negatives
        self._even_bonus = 0.0
        if settings.loss == "softmax" and self._borrowed_sides:
            self._frequencies = _frequencies(triples, graph.entities)
        elif settings.loss == "softmax":
            self._even_bonus = np.log(self.entities / self.negatives)
        self.layout = Layout.of(self.per_step, self.largest, self._borrowed_sides * self.largest + self.negatives)
        self.steps_per_epoch = max(1, -(-2 * len(triples) // settings.batch_size))
        if len(triples) and (one_relation or settings.typed_negatives):
            types = graph.types.codes if settings.typed_negatives and graph.types else None
            self._groups = RelationGroups(triples, types, self.largest)
            self._pools = TypedCandidates(triples, types, graph.entities) if settings.typed_negatives else None
            self.steps_per_epoch = -(-len(self._groups.chunks) // self.per_step)

        self.most_at_once = 1 if self._groups else max(1, _MOST_DRAWN // (2 * self.largest + self.layout.candidates))

    def draw(self, step: int, number: int) -> Chunk | None:
        """Chunk `number` of a step. An epoch's last step may lack some."""
        at = step * self.per_step + number
        if not (one := self.draw_many(range(at, at + 1))):
            return None
        entities, relations = map(slice, one.sizes[0].tolist())
        ends = one.drawn, one.entities[entities], one.places, one.entity_weights[entities]
        kinds = one.relations[relations], one.slots, one.relation_weights[relations]
        return Chunk(*ends, *kinds, one.asks_head, one.weights, one.bonuses, one.keys[0])

    def pieces(self, numbers: range, threads: int) -> Iterator[range]:
        """Chunks' numbers in the run, cut for `draw_many`. Pieces shrink towards the end, so that the threads finish
        together; but not so far that many threads would queue for the GIL."""
        start, per_epoch = numbers.start, self.steps_per_epoch * self.per_step
        least = max(1, min(threads // 4, len(numbers) // (4 * threads)))
        while left := numbers.stop - start:
            size = min(
                max(least, left // (threads + threads // 2)), self.most_at_once, left, per_epoch - start % per_epoch
            )
            yield range(start, start := start + size)

    def draw_many(self, numbers: range) -> Chunks | None:
        """One of the `pieces`, without the chunks that its epoch lacks."""
        settings, (examples, bounds) = self.settings, self._examples(numbers)
        if not (count := len(examples)):
            return None
        chosen, pool, answers = self._always, None, settings.in_batch
        if self._pools:
            pool = self._pools.of(examples[0])
            typed = np.empty(round(settings.typed_negatives * self.negatives), np.int64)
            draw_uniform(derive_key(settings.seed, _TYPED, *divmod(numbers.start, self.per_step)), len(pool), typed)
            chosen = pool[typed].astype(np.int64)
        if self._groups and answers:
            key = derive_key(settings.seed, _BY_DEGREE, *divmod(numbers.start, self.per_step))
            chosen, answers = np.concatenate([self._by_degree(key, count), chosen]), False
        out = self._room(bounds, np.ones(count, np.float32) if self._weights is None else self._weights[examples >> 1])
        options = settings.reciprocal, settings.self_negatives, answers, settings.regularize_negatives
        cells = np.empty(4 * (2 * self.largest + self.layout.candidates), np.int32)
        assemble(
            self._columns, examples, options, chosen, self.entities, self._key, numbers.start, self.per_step, cells, out
        )
        self._write_bonuses(out, pool)
        return out

    def pack(self, first: int, rows: Array) -> int:
        """Fill a row of `layout` for each step from `first` on. Returns their number of examples."""
        layout, start, counts = self.layout, first * self.per_step, [0]
        rows.fill(0)
        rows[:, layout.entities : layout.entity_uses] = -1
        pieces = list(self.pieces(range(start, start + len(rows) * self.per_step), 1))

        def fill(at: int, _: int) -> None:
            if chunks := self.draw_many(pieces[at]):
                pack_chunks(layout, pieces[at].start - start, chunks, rows, rows.view(np.float32), rows.view(np.uint64))
                counts.append(len(chunks.slots))

        parallel_ranges(fill, len(pieces), 1)
        return sum(counts)

    def _room(self, bounds: list[int], weights: Array) -> Chunks:
        offered = [self._borrowed_sides * first + at * self.negatives for at, first in enumerate(bounds)]
        starts = [(first, 2 * first + many, many) for first, many in zip(bounds, offered, strict=True)]
        examples, ends, candidates = starts[-1]
        return Chunks(
            np.array(starts, np.int64),
            np.zeros((len(starts), 2), np.int64),
            np.empty(len(starts) - 1, np.uint64),
            weights,
            np.empty(examples, np.bool_),
            np.empty(examples, np.int64),
            np.empty(examples, np.int64),
            np.empty(examples, np.float32),
            np.empty(ends, np.int64),
            np.empty(ends, np.int64),
            np.empty(ends, np.int64),
            np.empty(ends, np.float32),
            np.empty(candidates, np.int64),
            np.empty(candidates, np.float32),
        )

    def _by_degree(self, key: np.uint64, count: int) -> Array:
        """In place of the answers of a chunk of one relation, which are not by degree, and are often all true."""
        out = np.empty(count, np.int64)
        draw_uniform(key, len(self.triples), out)
        out[::2], out[1::2] = self.triples.heads[out[::2]], self.triples.tails[out[1::2]]
        return out

    def _write_bonuses(self, chunks: Chunks, pool: Array | None) -> None:
        """Minus the log of how often each candidate is expected in a chunk. A softmax over a few candidates then
        estimates the one over all entities, and does not hold it against an entity that it is drawn often."""
        candidates, out = chunks.candidates, chunks.bonuses
        if self.settings.loss != "softmax" or (pool is None and self._frequencies is None):
            out.fill(self._even_bonus)
        else:
            typed = round(self.settings.typed_negatives * self.negatives)
            expected = np.full(len(candidates), (self.negatives - typed) / self.entities + 1e-30)
            if pool is not None:
                nearest = pool[np.minimum(pool.searchsorted(candidates.astype(pool.dtype)), len(pool) - 1)]
                expected += (nearest == candidates) * (typed / len(pool))
            if self._frequencies is not None:
                counts, _, many = (chunks.starts[1:] - chunks.starts[:-1]).T
                borrowed = (self._borrowed_sides * counts).astype(np.float32).repeat(many)
                expected += borrowed * self._frequencies.take(candidates)
            np.negative(np.log(expected, dtype=np.float32), out=out)
        if self._multiplicity is not None:
            out += np.log(self._multiplicity[candidates])

    def _examples(self, numbers: range) -> tuple[Array, list[int]]:
        """And where each chunk starts among them, and the last one ends."""
        epoch, first = divmod(numbers.start, self.steps_per_epoch * self.per_step)
        if self._groups:
            examples = self._groups.examples(self.settings.seed, epoch, first)
            return examples, [0, len(examples)]
        size, total = self.settings.batch_size, 2 * len(self.triples)
        bounds = sorted({min(total, at * size // self.per_step) for at in range(first, first + len(numbers) + 1)})
        examples = shuffled_range(derive_key(self.settings.seed, _ORDER, epoch), bounds[0], bounds[-1], total)
        return examples, [bound - bounds[0] for bound in bounds]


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
