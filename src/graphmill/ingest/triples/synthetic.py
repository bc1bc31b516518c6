"""A synthetic knowledge graph with Freebase's density and skewed degrees, for measuring speed and memory at scale.

Triples are made in the store's own order, a block of tails at a time, so nothing grows with the graph but the files.
"""

import math

import numpy as np

from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import EDGE, ENTITY_TYPE, NODE, RELATION, Categories, EdgeList, EdgeSet, Graph, NodeSet

ENTITIES, RELATIONS, TYPES = 10_000_000, 1000, 50
HELD_OUT = 5000  # in each of validation and test; fewer in a small graph

_BLOCK = 1 << 15
_TAIL, _SPREAD = 1.8, 2.76  # An entity is the tail of 1 + _SPREAD * Lomax(_TAIL) triples, rounded down: 4 on average.
_MAX_DEGREE = 1 << 18
_HEAD_BITS, _RELATION_BITS = 31, 10


def generate_triples(scale: float, seed: int, workspace: Workspace) -> Graph:
    count = round(ENTITIES * scale / TYPES) * TYPES
    held_count = 2 * min(HELD_OUT, count // 25)
    random = np.random.default_rng(seed)
    head_types = random.integers(TYPES, size=RELATIONS)
    offsets, sources, codes, types = (workspace.new_array(dtype) for dtype in (np.int64, np.int32, np.int32, np.int32))
    offsets.append(np.zeros(1, np.int64))
    held, total = [], 0
    for first in range(0, count, _BLOCK):
        last = min(first + _BLOCK, count)
        triples = _block(first, last, count, head_types, random)
        # A tail's first triple always trains, so every entity does.
        spare = 1 + np.flatnonzero(np.diff(triples[0]) == 0)
        chosen = random.choice(spare, min(held_count * last // count - held_count * first // count, len(spare)), False)
        held.append(triples[:, chosen])
        tails, heads, relations = np.delete(triples, chosen, axis=1)
        offsets.append(total + np.cumsum(np.bincount(tails - first)))
        sources.append(heads)
        codes.append(relations)
        types.append(np.arange(first, last) % TYPES)
        total += len(heads)

    names = np.arange(RELATIONS)
    halves = np.array_split(random.permutation(np.hstack(held), axis=1), 2, axis=1)
    held_out = {
        name: EdgeList(heads, tails, {RELATION: Categories(relations, names)})
        for name, (tails, heads, relations) in zip(("valid", "test"), halves, strict=True)
    }
    nodes = NodeSet(count, None, {ENTITY_TYPE: Categories(types.finish(), np.arange(TYPES))})
    edges = EdgeSet(
        offsets.finish(), sources.finish(), {RELATION: Categories(codes.finish(), names)}, held_out=held_out
    )
    workspace.report["generated"] = {"like": "freebase", "scale": scale, "seed": seed}
    return Graph({NODE: nodes}, {EDGE: edges})


def _block(first: int, last: int, count: int, head_types: Array, random: np.random.Generator) -> Array:
    """int32 [3, triples]: the distinct (tail, head, relation) for these tails, sorted.

    Entity e has the type e % TYPES. A relation joins one type to one other, and its heads are mostly the popular few.
    """
    degrees = 1 + np.minimum(_SPREAD * random.pareto(_TAIL, last - first), min(_MAX_DEGREE, count // 10)).astype(int)
    tails = np.repeat(np.arange(first, last), degrees)
    relations = tails % TYPES + TYPES * _skewed(RELATIONS // TYPES, len(tails), random)
    members = count // TYPES
    scatter = next(step for step in range(int(members * 0.618), 2 * members) if math.gcd(step, members) == 1)
    heads = (_skewed(members, len(tails), random) * scatter % members) * TYPES + head_types[relations]
    keys = np.sort(((tails - first) << _HEAD_BITS | heads) << _RELATION_BITS | relations)
    keys = keys[np.diff(keys, prepend=-1) > 0]
    pairs = keys >> _RELATION_BITS
    parts = first + (pairs >> _HEAD_BITS), pairs & (1 << _HEAD_BITS) - 1, keys & (1 << _RELATION_BITS) - 1
    return np.array(parts, np.int32)


def _skewed(choices: int, size: int, random: np.random.Generator) -> Array:
    """Choice k has a chance that falls as k to the power of -2/3."""
    draws = random.random(size)
    return (choices * draws * draws * draws).astype(np.int64)
