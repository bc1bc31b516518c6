"""Mining path rules: the bodies that join a sample of facts, and then how often each one holds."""

from __future__ import annotations

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules.adjacency import HOPS, Queries
from graphmill.kernels.cpu.rules.evidence import PRIOR_MISSES
from graphmill.kernels.cpu.rules.paths import BODY_BITS, GRADES, Bodies, RuleTable, count_rules, find_bodies
from graphmill.models.completion.facts import Facts, distinct, take
from graphmill.sources.triples import Triples
from graphmill.support.threads import parallel_ranges

BODIES = 200  # for each relation and direction
_TABLE = 1 << 17


def mine(facts: Facts, triples: Triples) -> RuleTable:
    """From `triples`, which are among the facts. Each relation is one thread's work, so the rules are the same on any
    number of them."""
    queries, heads = facts.queries_of(triples, hide=True)[0], 2 * facts.relations
    queries = take(queries, np.argsort(queries.relations, kind="stable"))
    bounds = queries.relations.searchsorted(np.arange(heads + 1))
    order = np.argsort(-np.diff(bounds), kind="stable")[: np.count_nonzero(np.diff(bounds))]
    bodies = [np.empty((0, HOPS), np.int32)] * heads

    def own(at: int) -> Queries:
        return take(queries, slice(*bounds[order[at] : order[at] + 2]))

    def find(at: int, _: int) -> None:
        bodies[order[at]] = _bodies(facts, own(at))

    def count(at: int, _: int) -> None:
        asked = own(at)
        count_rules(facts.adjacency, rules, distinct(asked._replace(hidden=asked.hidden * 0 - 1))[0], facts.work)

    parallel_ranges(find, len(order), 1)
    starts = np.cumsum([0, *map(len, bodies)])
    rules = RuleTable(starts, np.concatenate(bodies), np.zeros((starts[-1], GRADES + 1, 2), np.float32))
    parallel_ranges(count, len(order), 1)
    rules.counts[:, GRADES] = rules.counts.sum(1)
    return subset(rules, rules.counts[:, GRADES, 1] > 0)


def no_rules(relations: int) -> RuleTable:
    counts = np.zeros((0, GRADES + 1, 2), np.float32)
    return RuleTable(np.zeros(2 * relations + 1, np.int64), np.zeros((0, HOPS), np.int32), counts)


def subset(rules: RuleTable, kept: Array) -> RuleTable:
    return RuleTable(np.append(0, kept.cumsum())[rules.starts], rules.bodies[kept], rules.counts[kept])


def confidences(rules: RuleTable) -> Array:
    """Of the entities that each rule reached from the anchors that it was counted on, the share that were answers."""
    return np.asarray(rules.counts[:, GRADES, 1] / (rules.counts[:, GRADES, 0] + PRIOR_MISSES))


def _bodies(facts: Facts, queries: Queries) -> Array:
    """Those that a walk most often follows to an answer, which favours the precise and the cheap alike."""
    size = min(_TABLE, 1 << (2048 * len(queries.anchors)).bit_length())
    found = Bodies(np.zeros(size, np.int64), np.zeros(size, np.int32), np.zeros(size, np.int32), np.zeros(size))
    find_bodies(facts.adjacency, queries, facts.work, found)
    places = np.flatnonzero(found.support)
    keys, support = found.keys[places], found.support[places]
    merit = np.sqrt(found.weight[places] * support) * (1 - 0.8 / support)
    keys = keys[np.lexsort((keys, -merit))[:BODIES]]
    for _ in range(HOPS - 1):  # Short bodies move to the front.
        keys = np.where(keys >> BODY_BITS * (HOPS - 1), keys, keys << BODY_BITS)
    shifts = BODY_BITS * np.arange(HOPS)[::-1]
    return np.asarray((np.sort(keys)[:, None] >> shifts & (1 << BODY_BITS) - 1) - 1, np.int32)
