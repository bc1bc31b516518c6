"""Facts as the kernels of rules read them, and a thread's working arrays.

Each fact stands twice, once from each end. Relation 2r leads from a head to its tails, and 2r + 1 back. The edges that
leave one entity by one relation are a *run*. A run is in order of time, and without times in a random order, so its
last few edges are either the latest or a sample. That is all that is read at a hub.

Each list has a start and an end of its own, so that a stream can add to it without moving the others.
"""

from typing import NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array, inline, kernel

HOPS = 3
PATHS = 1024  # of one rule from one entity, at each hop
SLOTS = 1 << 16  # entities for which one query gathers evidence
TRACED = 4096


class Adjacency(NamedTuple):
    first_run: Array  # int64 [entities], into `entity_runs`
    last_run: Array  # the place after it
    entity_runs: Array  # int64: a run's relation << 32 | its number, ascending within an entity
    run_relation: Array  # int32 [runs]
    run_entity: Array  # int32 [runs]
    run_start: Array  # int64 [runs]
    run_end: Array
    neighbors: Array  # int32 [edges]
    reverse: Array  # int32 [edges]: the run that has the same fact from its other end
    times: Array  # float64 [edges], or empty
    relation_start: Array  # int64 [2 * relations], into `relation_runs`
    relation_end: Array
    relation_runs: Array  # int32
    types: Array  # int32 [entities]; 0 is none
    candidates: Array  # int32: the entities that are scored, which are the columns of a row of scores
    columns: Array  # int32 [entities]: its place among them, or -1
    first_time: Array  # float64 [candidates]: of its first fact; -inf without times, and inf if it has none


class Queries(NamedTuple):
    anchors: Array  # int64
    relations: Array  # int64, with their direction
    hidden: Array  # int64: an answer that is among the facts, and is to be treated as if it were not; or -1
    before: Array  # float64: only earlier facts are seen; inf without times
    now: Array  # float64: the latest time before that, from which ages count
    unit: Array  # float64: the unit of ages


class Query(NamedTuple):
    anchor: int
    relation: int
    hidden: int
    before: float
    now: float
    unit: float


class Work(NamedTuple):
    """Between calls, what is indexed by entity or run holds zeros."""

    ends: Array  # int32 [HOPS + 1, PATHS]: the paths so far, hop by hop
    parents: Array  # int32, the same: each one's place a hop earlier
    weights: Array  # float32, the same
    sizes: Array  # int64 [HOPS + 1]
    strength: Array  # float32 [entities]
    touched: Array  # int32 [SLOTS]
    slot: Array  # int32 [entities]: 1 + its row of `evidence`
    members: Array  # int32 [SLOTS]: whose each row is
    evidence: Array  # float32 [SLOTS, columns]
    values: Array  # float32 [SLOTS]
    heap: Array  # float32 [PATHS]
    run_counts: Array  # int32 [runs]
    role_counts: Array  # float32 [2 * relations]
    type_marks: Array  # uint8 [types + 1]
    # int64: the slots and the rows of `trace` in use; the entity that is traced, and the relation of `type_marks`
    state: Array
    trace: Array  # float64 [TRACED, 5]


@inline
def query_at(queries: Queries, at: int) -> Query:
    return Query(
        queries.anchors[at],
        queries.relations[at],
        queries.hidden[at],
        queries.before[at],
        queries.now[at],
        queries.unit[at],
    )


@inline
def run_at(facts: Adjacency, place: int) -> int:
    return facts.entity_runs[place] & 0xFFFFFFFF  # type: ignore[no-any-return]


@inline
def find_run(facts: Adjacency, entity: int, relation: int) -> int:
    """Or -1."""
    low, size = facts.first_run[entity], facts.last_run[entity] - facts.first_run[entity]
    if not size:
        return -1
    while size > 1:
        half = size >> 1
        low += half * (facts.entity_runs[low + half] >> 32 <= relation)
        size -= half
    return run_at(facts, low) if facts.entity_runs[low] >> 32 == relation else -1


@kernel
def find_runs(facts: Adjacency, entities: Array, relations: Array, runs: Array) -> None:
    for at in range(len(runs)):
        runs[at] = find_run(facts, entities[at], relations[at])


@kernel
def find_facts(facts: Adjacency, heads: Array, relations: Array, tails: Array, found: Array) -> None:
    """Whether each triple is among them, at any time. It reads the shorter of its two runs."""
    for at in range(len(found)):
        run, back = find_run(facts, heads[at], 2 * relations[at]), find_run(facts, tails[at], 2 * relations[at] + 1)
        found[at], other = False, tails[at]
        if run >= 0 and back >= 0:
            if facts.run_end[back] - facts.run_start[back] < facts.run_end[run] - facts.run_start[run]:
                run, other = back, heads[at]
            for edge in range(facts.run_start[run], facts.run_end[run]):
                found[at] |= facts.neighbors[edge] == other


@inline
def run_stop(facts: Adjacency, run: int, before: float) -> int:
    """The place after the last of its edges that is seen."""
    low, high = facts.run_start[run], facts.run_end[run]
    if len(facts.times) and before < np.inf:
        while low < high:
            middle = (low + high) >> 1
            if facts.times[middle] < before:
                low = middle + 1
            else:
                high = middle
    return high  # type: ignore[no-any-return]


@inline
def freshness(facts: Adjacency, edge: int, query: Query) -> np.float32:
    """1 for the latest facts, and for all without times. It falls as a power of their age."""
    return np.float32(query.unit / (query.unit + query.now - facts.times[edge]) if len(facts.times) else 1.0)


@inline
def is_hidden(facts: Adjacency, query: Query, relation: int, neighbor: int) -> bool:
    """Of an edge that leaves the anchor. With times, the answer is not yet among the facts."""
    return neighbor == query.hidden and relation == query.relation and not len(facts.times)


@inline
def rough_log2(value: float) -> np.float32:
    """Within 0.09, and never falling."""
    return np.float32(np.float32(value).view(np.int32) * 2.0**-23 - 127)


@kernel
def threshold(values: Array, count: int, heap: Array) -> float:
    """The greatest number that is not exceeded by more than `count` of `values`."""
    size = count + 1
    for at in range(size):
        heap[at] = -np.inf
    for value in values:
        if value > heap[0]:
            at, child = 0, 1
            while child < size:
                child += child + 1 < size and heap[child + 1] < heap[child]
                if heap[child] >= value:
                    break
                heap[at], at, child = heap[child], child, 2 * child + 1
            heap[at] = value
    return heap[0]  # type: ignore[no-any-return]
