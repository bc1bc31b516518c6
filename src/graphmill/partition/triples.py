"""Giving each triple of a knowledge graph a part by its relation, and each entity the part that uses it most."""

import heapq
from collections.abc import Iterator

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.partition.assignment import assign_triples, count_uses, place_entities
from graphmill.partition.nodes import IMBALANCE
from graphmill.partition.sweeps import check_numbers, sweep
from graphmill.store import RELATION, Categories, Graph
from graphmill.store.arrays import release_pages


class RelationShares:
    """How many of each relation's triples go to each part."""

    def __init__(self, graph: Graph, parts: int, piece: int) -> None:
        column = graph.edges.columns[RELATION]
        assert isinstance(column, Categories)
        self.graph, self.parts, self.piece, self.codes = graph, parts, piece, column.codes
        check_numbers(graph, self.codes, len(column.names), piece, "the relation of a triple")
        self.triples = np.zeros(len(column.names), np.int64)
        for start in range(0, len(self.codes), piece):
            self.triples += np.bincount(self.codes[start : start + piece], minlength=len(self.triples))
            release_pages(self.codes[start : start + piece])
        self.shares = divide_relations(self.triples, parts)
        self.owner = np.array([max(shares, key=lambda share: share[1])[0] for shares in self.shares], np.uint16)
        self.is_split = np.array([len(shares) > 1 for shares in self.shares], bool)

    def assigned(self) -> Iterator[tuple[int, int, slice, Array]]:
        """A `sweep`, with the part of each triple. A split relation is cut in the store's order, so by tail."""
        first_share = np.cumsum([0, *map(len, self.shares)])[:-1]
        flat = np.array([share for shares in self.shares for share in shares], np.int64).reshape(-1, 2)
        parts, left = flat[:, 0].copy(), flat[:, 1].copy()
        for start, stop, span in sweep(self.graph.edges, self.piece):
            out = np.empty(span.stop - span.start, np.uint16)
            assign_triples(frozen(self.codes[span]), first_share, parts, left, out)
            yield start, stop, span, out
            release_pages(self.codes[span])


def divide_relations(triples: Array, parts: int) -> list[list[tuple[int, int]]]:
    """For each relation, its (part, triples). Largest first, each goes whole to the emptiest part if it fits there.
    The others then fill the parts up to an even share."""
    even = -(-int(triples.sum()) // parts)
    emptiest = [(0, part) for part in range(parts)]
    shares: list[list[tuple[int, int]]] = [[] for _ in triples]
    order = np.argsort(-triples, kind="stable").tolist()
    for relation in order:
        (load, part), count = emptiest[0], int(triples[relation])
        if load + count <= even * (1 + IMBALANCE):
            shares[relation].append((part, count))
            heapq.heapreplace(emptiest, (load + count, part))
    for relation in order:
        left = 0 if shares[relation] else int(triples[relation])
        while left:
            load, part = emptiest[0]
            count = min(left, even - load)
            shares[relation].append((part, count))
            heapq.heapreplace(emptiest, (load + count, part))
            left -= count
    return shares


def assign_entities(shares: RelationShares, memory: int) -> Array:
    """uint16 [entities]. Uses are counted for as many entities at a time as `memory` allows, in a sweep each."""
    graph, parts = shares.graph, shares.parts
    count, offsets, sources = graph.nodes.count, graph.edges.offsets, graph.edges.sources
    owner, taken = np.empty(count, np.uint16), np.zeros(parts, np.int64)
    block = max(1024, memory // (4 * parts + 32))
    for first in range(0, count, block):
        uses = np.zeros((min(block, count - first), parts), np.uint32)
        for start, stop, span, assigned in shares.assigned():
            tails = np.repeat(np.arange(start, stop, dtype=sources.dtype), np.diff(offsets[start : stop + 1]))
            for entities in sources[span], tails:
                count_uses(frozen(entities), assigned, first, uses)
        # Where a part fills up, those who would lose most by going elsewhere have already chosen.
        order = np.argsort(uses.sum(1, np.int64) - parts * uses.max(1).astype(np.int64), kind="stable")
        so_far = first + len(uses)
        most = max(-(-so_far // parts), int(so_far * (1 + IMBALANCE) / parts))
        room = most - taken
        place_entities(uses, order, room, owner[first:so_far])
        taken = most - room
    return owner
