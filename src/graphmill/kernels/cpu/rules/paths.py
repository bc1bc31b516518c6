"""Path rules, such as r(X, Y) <- s(X, A), t(A, Y): finding their bodies, following them, and counting their hits.

A path visits no entity twice, so a fact is never its own evidence. A rule reaches an entity with a *strength*: the sum
over its paths of their facts' freshness, damped by the root of each hop's fan-out. A rule is counted apart for each
power of two of that, its *grade*, since many narrow paths say more than one through a hub.
"""

from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.rules.adjacency import (
    HOPS,
    PATHS,
    Adjacency,
    Queries,
    Query,
    Work,
    find_run,
    freshness,
    is_hidden,
    query_at,
    run_at,
    run_stop,
)
from graphmill.kernels.cpu.simd import prefetch

GRADES = 16
BODY_BITS = 21  # of each relation in a body's key
_SOURCES = 192  # paths that are extended by one hop
_NEAR, _FAR = 48, 96  # edges that the search for bodies takes at the first hop, and from each entity at the second
_RUNS = 256  # of one entity


class RuleTable(NamedTuple):
    starts: Array  # int64 [2 * relations + 1]: the rules of each head, in the order of their bodies
    bodies: Array  # int32 [rules, HOPS], filled up with -1
    counts: Array  # float32 [rules, GRADES + 1, 2]: entities reached, and answers among them; last, over all grades


class Bodies(NamedTuple):
    """A hash table, of a power of two places."""

    keys: Array  # int64; 0 is free
    support: Array  # int32: the facts that have such a path
    last: Array  # int32: 1 + the latest of them
    weight: Array  # float64: the sum over the paths of the chance that a walk along the body takes them


@inline
def grade(strength: float) -> int:
    return min(max((np.float32(strength).view(np.int32) >> 23) - 127 + GRADES - 3, 0), GRADES - 1)  # type: ignore[return-value]


@inline
def hops(rules: RuleTable, rule: int) -> int:
    return 1 + (rules.bodies[rule, 1] >= 0) + (rules.bodies[rule, 2] >= 0)  # type: ignore[no-any-return]


@inline
def _prefetch_latest(facts: Adjacency, run: Any) -> None:
    if run >= 0:
        prefetch(np.int64(facts.neighbors.ctypes.data) + 4 * facts.run_end[run] - 4)
        prefetch(np.int64(facts.times.ctypes.data) + 8 * facts.run_end[run] - 8)


@kernel
def follow(facts: Adjacency, rules: RuleTable, rule: int, query: Query, work: Work) -> int:
    """Leave in `work.strength` how the rule reaches each entity, and list those in `work.touched`. Returns how many.

    The rules of a head must be followed in order, since each goes on from the hops that it shares with the one before.
    """
    shared, length = 0, 0
    while length < HOPS and rules.bodies[rule, length] >= 0:
        same = rule > rules.starts[query.relation] and rules.bodies[rule, length] == rules.bodies[rule - 1, length]
        shared += same and shared == length
        length += 1
    work.ends[0, 0], work.parents[0, 0], work.weights[0, 0], work.sizes[0] = query.anchor, 0, 1, 1
    for hop in range(shared, length):
        relation, used = rules.bodies[rule, hop], 0
        step = -(-work.sizes[hop] // _SOURCES)
        left = -(-work.sizes[hop] // max(step, 1))
        for path in range(0, work.sizes[hop], max(step, 1)):  # Ahead, so that their cache misses overlap.
            work.touched[path] = find_run(facts, work.ends[hop, path], relation)
        for path in range(0, work.sizes[hop], max(step, 1)):
            _prefetch_latest(facts, work.touched[path])
        for path in range(0, work.sizes[hop], max(step, 1)):
            entity, run, left = work.ends[hop, path], work.touched[path], left - 1
            if run < 0:
                continue
            stop = run_stop(facts, run, query.before)
            size, previous = stop - facts.run_start[run], work.ends[max(hop - 1, 0), work.parents[hop, path]]
            taken = size if size <= 4 else min(size, max(4, 4 * (PATHS - used) // (left + 4)))
            weight = work.weights[hop, path] * np.float32(step) / np.sqrt(np.float32(size))
            for edge in range(stop - 1, stop - 1 - min(taken, PATHS - used), -1):
                end = facts.neighbors[edge]
                if (end == query.anchor) | (end == entity) | (end == previous) or (
                    not hop and is_hidden(facts, query, relation, end)
                ):
                    continue
                work.ends[hop + 1, used], work.parents[hop + 1, used] = end, path
                work.weights[hop + 1, used] = weight * freshness(facts, edge, query)
                used += 1
        work.sizes[hop + 1] = used
    count = 0
    for path in range(work.sizes[length]):
        end = work.ends[length, path]
        work.touched[count] = end
        count += work.strength[end] == 0
        work.strength[end] += work.weights[length, path] + np.float32(1e-30)
    return count


@kernel
def count_rules(facts: Adjacency, rules: RuleTable, queries: Queries, work: Work, costs: Array) -> None:
    """Add to the counts of the queries' rules, and to `costs` about how many edges each one read.

    A query's answers are its facts; with times, those at its own time.
    """
    for at in range(len(queries.anchors)):
        query = query_at(queries, at)
        run = find_run(facts, query.anchor, query.relation)
        start, stop = facts.run_start[run], facts.run_end[run]
        if len(facts.times):
            start, stop = run_stop(facts, run, query.before), run_stop(facts, run, np.nextafter(query.before, np.inf))
        for edge in range(start, stop):
            work.slot[facts.neighbors[edge]] = 1
        for rule in range(rules.starts[query.relation], rules.starts[query.relation + 1]):
            for place in range(follow(facts, rules, rule, query, work)):
                end = work.touched[place]
                level, work.strength[end] = grade(work.strength[end]), 0
                rules.counts[rule, level, 0] += 1
                rules.counts[rule, level, 1] += work.slot[end]
            length = hops(rules, rule)
            costs[rule] += work.sizes[length] + 3 * min(work.sizes[length - 1], _SOURCES)
        for edge in range(start, stop):
            work.slot[facts.neighbors[edge]] = 0


@kernel
def sample_edges(facts: Adjacency, entity: Any, most: int, query: Query, work: Work, row: int) -> int:
    """About `most` of its edges, from all its runs alike. That row of `work.ends` gets the neighbours, that of
    `parents` the relations, and that of `weights` the freshness over the run's size. Returns how many."""
    first, last, used = facts.first_run[entity], facts.last_run[entity], 0
    left = last - first
    for own_run in range(first, last if query.before < np.inf else first):  # Runs that begin later must not count.
        left -= facts.times[facts.run_start[run_at(facts, own_run)]] >= query.before
    for own_run in range(first, last):
        run = run_at(facts, own_run)
        stop, relation = run_stop(facts, run, query.before), facts.run_relation[run]
        size = stop - facts.run_start[run]
        if size:
            left -= 1
            for edge in range(stop - 1, stop - 1 - min(size, max(1, 2 * (most - used) // (left + 2))), -1):
                end = facts.neighbors[edge]
                if (
                    end == query.anchor
                    or end == entity
                    or (entity == query.anchor and is_hidden(facts, query, relation, end))
                ):
                    continue
                work.ends[row, used], work.parents[row, used] = end, relation
                work.weights[row, used] = freshness(facts, edge, query) / np.float32(size)
                used += 1
            if used >= max(most, _RUNS):
                break
    return used


@kernel
def find_bodies(facts: Adjacency, queries: Queries, work: Work, found: Bodies) -> None:
    """Note the bodies of the paths from each query's anchor to its `hidden` answer. They meet next to the answer."""
    room = len(found.keys) // 2
    for at in range(len(queries.anchors)):
        query = query_at(queries, at)
        answer, last_hops = query.hidden, 0
        # The edges that reach the answer, as a chain for each neighbour: `slot` has its first, and `members` the next.
        for own_run in range(facts.first_run[answer], facts.last_run[answer]):
            run = run_at(facts, own_run)
            stop, relation = run_stop(facts, run, query.before), facts.run_relation[run] ^ 1
            for edge in range(stop - 1, max(facts.run_start[run], stop - _RUNS) - 1, -1):
                near, back = facts.neighbors[edge], facts.reverse[edge]
                if near == answer or last_hops == PATHS * 4:
                    continue
                chance = freshness(facts, edge, query) / (run_stop(facts, back, query.before) - facts.run_start[back])
                if work.slot[near] and work.evidence[work.slot[near] - 1, 0] == relation:  # It held more than once.
                    work.values[work.slot[near] - 1] += chance
                elif not (near == query.anchor and is_hidden(facts, query, relation, answer)):
                    work.touched[last_hops], work.members[last_hops] = near, work.slot[near]
                    work.evidence[last_hops, 0], work.values[last_hops] = relation, chance
                    work.slot[near] = last_hops = last_hops + 1
        room -= _meet(work, found, query.anchor, 0, 1.0, at, room)
        for first in range(sample_edges(facts, query.anchor, _NEAR, query, work, 1)):
            near = np.int64(work.ends[1, first])
            if near == answer:
                continue
            key, chance = np.int64(work.parents[1, first] + 1), np.float64(work.weights[1, first])
            room -= _meet(work, found, near, key, chance, at, room)
            for second in range(sample_edges(facts, near, _FAR, query, work, 2)):
                far = np.int64(work.ends[2, second])
                if work.slot[far]:
                    longer = key << BODY_BITS | (work.parents[2, second] + 1)
                    room -= _meet(work, found, far, longer, chance * work.weights[2, second], at, room)
        for place in range(last_hops):
            work.slot[work.touched[place]] = 0


@kernel
def _meet(work: Work, found: Bodies, entity: Any, start: Any, chance: float, fact: int, room: int) -> int:
    """End a path by each edge from `entity` to the answer. Returns how many bodies are new."""
    link, mask, new = work.slot[entity], len(found.keys) - 1, 0
    while link:
        key = start << BODY_BITS | (np.int64(work.evidence[link - 1, 0]) + 1)
        place = (key * 0x2545F4914F6CDD1D >> 40) & mask
        while found.keys[place] and found.keys[place] != key:
            place = (place + 1) & mask
        if found.keys[place] or new < room:
            new += not found.keys[place]
            found.support[place] += found.last[place] != fact + 1
            found.keys[place], found.last[place] = key, fact + 1
            found.weight[place] += chance * work.values[link - 1]
        link = work.members[link - 1]
    return new
