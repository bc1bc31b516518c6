"""Mining path rules: the bodies that join a sample of facts, and then how often each one holds."""

from __future__ import annotations

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules.adjacency import HOPS, Queries
from graphmill.kernels.cpu.rules.evidence import PRIOR_MISSES
from graphmill.kernels.cpu.rules.paths import BODY_BITS, GRADES, Bodies, RuleTable, count_rules, find_bodies
from graphmill.models.completion.facts import Facts, distinct, take
from graphmill.runtime.ranks import Ranks
from graphmill.sources.triples import Triples
from graphmill.support.threads import parallel_ranges

BODIES = 200  # for each relation and direction
_EDGES = 40_000  # that they may read for the mean query
_SEARCHED, _COSTED = 1000, 12  # queries of each
_TABLE = 1 << 17


def mine(facts: Facts, triples: Triples, ranks: Ranks | None = None) -> RuleTable:
    """From `triples`, which are among the facts. Each relation is one thread's work, so the rules are the same on any
    number of them, and of `ranks`."""
    queries, heads = facts.queries_of(triples, hide=True)[0], 2 * facts.relations
    queries = take(queries, np.argsort(queries.relations, kind="stable"))
    bounds = queries.relations.searchsorted(np.arange(heads + 1))
    order = np.argsort(-np.diff(bounds), kind="stable")[: np.count_nonzero(np.diff(bounds))]
    ranks, found = ranks or Ranks(), [no_rules(0)] * heads
    order = order[ranks.rank :: ranks.size]

    def work(at: int, _: int) -> None:
        found[order[at]] = _of_one_head(facts, take(queries, slice(*bounds[order[at] : order[at] + 2])))

    parallel_ranges(work, len(order), 1)
    own = [np.arange(heads).repeat([len(one.bodies) for one in found])]
    own += [np.concatenate([one.bodies for one in found]), np.concatenate([one.counts for one in found])]
    whose, bodies, counts = (np.concatenate(ranks.all_gather(rows)) for rows in own)
    order = np.argsort(whose, kind="stable")
    return RuleTable(whose[order].searchsorted(np.arange(heads + 1)), bodies[order], counts[order])


def no_rules(relations: int) -> RuleTable:
    counts = np.zeros((0, GRADES + 1, 2), np.float32)
    return RuleTable(np.zeros(2 * relations + 1, np.int64), np.zeros((0, HOPS), np.int32), counts)


def with_relations(rules: RuleTable, relations: int) -> RuleTable:
    """The new ones come last, and have no rules."""
    return rules._replace(starts=np.pad(rules.starts, (0, 2 * relations + 1 - len(rules.starts)), "edge"))


def confidences(rules: RuleTable) -> Array:
    """Of the entities that each rule reached from the anchors that it was counted on, the share that were answers."""
    return np.asarray(rules.counts[:, GRADES, 1] / (rules.counts[:, GRADES, 0] + PRIOR_MISSES))


def _of_one_head(facts: Facts, queries: Queries) -> RuleTable:
    """A few queries show what each body costs, and the best are kept for as long as their work is within the bound."""
    bodies, merits = _bodies(facts, take(queries, slice(_SEARCHED)))
    queries = queries._replace(hidden=np.full(len(queries.hidden), -1))
    few = take(queries, slice(_COSTED))
    costs = _counted(facts, bodies, few)[1] / len(few.anchors)
    order = np.argsort(-merits / (costs + 100), kind="stable")
    rules = _counted(facts, bodies[np.sort(order[costs[order].cumsum() <= _EDGES])], distinct(queries)[0])[0]
    holds = rules.counts[:, GRADES, 1] > 0
    return RuleTable(np.array([0, holds.sum()]), rules.bodies[holds], rules.counts[holds])


def _counted(facts: Facts, bodies: Array, queries: Queries) -> tuple[RuleTable, Array]:
    starts = len(bodies) * (np.arange(2 * facts.relations + 1) > queries.relations[0])
    rules, costs = RuleTable(starts, bodies, np.zeros((len(bodies), GRADES + 1, 2), np.float32)), np.zeros(len(bodies))
    count_rules(facts.adjacency, rules, queries, facts.work, costs)
    rules.counts[:, GRADES] = rules.counts.sum(1)
    return rules, costs


def _bodies(facts: Facts, queries: Queries) -> tuple[Array, Array]:
    """In order, with their merits: those that a walk most often follows to an answer, and that many facts have."""
    size = min(_TABLE, 1 << (2048 * len(queries.anchors)).bit_length())
    found = Bodies(np.zeros(size, np.int64), np.zeros(size, np.int32), np.zeros(size, np.int32), np.zeros(size))
    find_bodies(facts.adjacency, queries, facts.work, found)
    places = np.flatnonzero(found.support)
    keys, support = found.keys[places], found.support[places]
    merit = np.sqrt(found.weight[places] * support) * (1 - 0.8 / support)
    best = np.lexsort((keys, -merit))[:BODIES]
    keys, merit = keys[best], merit[best]
    for _ in range(HOPS - 1):  # Short bodies move to the front.
        keys = np.where(keys >> BODY_BITS * (HOPS - 1), keys, keys << BODY_BITS)
    order, shifts = np.argsort(keys), BODY_BITS * np.arange(HOPS)[::-1]
    return ((keys[order, None] >> shifts & (1 << BODY_BITS) - 1) - 1).astype(np.int32), merit[order]
