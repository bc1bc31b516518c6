"""What the rules and their ranker learn from a slice. It is kept in tables, so a delta has only the rows that changed.

A rule or a relation without a row is as the run has it.
"""

from __future__ import annotations

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules.paths import GRADES, RuleTable, count_rules
from graphmill.models.completion.facts import Facts, distinct, take
from graphmill.models.completion.ranker import OF_A_RELATION, Ranker, Shortlists
from graphmill.sources.triples import Triples
from graphmill.store.tensors import prefixed, under
from graphmill.stream.model import ModelState
from graphmill.stream.subscriber import PublishedModel
from graphmill.support.threads import parallel_ranges

OF_RULES = "rules."  # ahead of the names of its tables
COUNTS = "rules.counts"  # by the rule's number

_RANKER = "ranker/"  # ahead of the names of the weights that all relations share
_EPOCHS, _RATE = 1, 5e-3
_EDGES, _FEWEST, _MOST = 20_000, 400, 10_000  # that learning reads for each triple of a slice; and its triples
_COST = "edges a triple"  # in the state: what the rules read in the last slice


def forget_rules(model: ModelState) -> None:
    """For another run's."""
    for table in (table for name, table in model.tables.items() if name.startswith(OF_RULES)):
        table.remove(np.arange(len(table)))
    model.weights = {name: one for name, one in model.weights.items() if not name.startswith(_RANKER)}


def affordable(model: ModelState, triples: int) -> int:
    """How many of a slice's triples are learned from. Paths cost more as a graph grows denser, and a sample tells as
    well how often they hold."""
    return int(np.clip(triples * _EDGES / model.state.get(_COST, np.inf), _FEWEST, _MOST))


def with_counts(model: ModelState | PublishedModel, rules: RuleTable) -> RuleTable:
    if COUNTS not in model.tables:
        return rules
    counts, ids = rules.counts.copy(), model.ids(COUNTS)
    counts[ids.astype(np.int64)] = model.lookup(COUNTS, ids).reshape(-1, GRADES + 1, 2)
    return rules._replace(counts=counts)


def count_slice(model: ModelState, facts: Facts, rules: RuleTable, triples: Triples) -> None:
    """Add how often each rule held for the queries of these facts. A relation is one thread's work."""
    new, queries = rules._replace(counts=np.zeros_like(rules.counts)), distinct(facts.queries_of(triples)[0])[0]
    bounds, costs = np.flatnonzero(np.diff(queries.relations, prepend=-1, append=-1)), np.zeros(len(rules.bodies))
    adjacency = facts.adjacency

    def work(at: int, _: int) -> None:
        count_rules(adjacency, new, take(queries, slice(*bounds[at : at + 2])), facts.work, costs)

    parallel_ranges(work, len(bounds) - 1, 1)
    new.counts[:, GRADES], model.state[_COST] = new.counts.sum(1), 1 + float(costs.sum()) / max(1, len(triples))
    changed = np.flatnonzero(new.counts[:, GRADES, 0])
    counts = (rules.counts[changed] + new.counts[changed]).reshape(len(changed), 2 * GRADES + 2)
    _write(model, COUNTS, [*map(str, changed.tolist())], counts)


def with_learned(model: ModelState | PublishedModel, ranker: Ranker, relations: list[str]) -> Ranker:
    """`ranker` is the run's, with room for those `relations`."""
    if not (shared := under(_RANKER, model.weights)):
        return ranker
    rows = _relation_rows(ranker)
    has_row = model.find(name := f"rules.ranker-{rows.shape[1]}", relations) >= 0
    rows[has_row] = model.lookup(name, relations)[has_row]
    own = np.split(rows.reshape(2 * len(relations), -1), [len(ranker.weights["first_bias"])], 1)
    return Ranker(shared | dict(zip(OF_A_RELATION, own, strict=True)))


def learn_ranker(model: ModelState, ranker: Ranker, lists: Shortlists, relations: list[str], seed: int) -> None:
    """From lists that were retrieved before anything had seen their answers, as those that it is asked about are."""
    if not len(rows := np.flatnonzero((lists.labels == 1).any(1))):
        return
    ranker = ranker.fitted(lists, rows, _EPOCHS, _RATE, seed)
    model.weights |= prefixed(_RANKER, {name: one for name, one in ranker.weights.items() if name not in OF_A_RELATION})
    changed, own = np.unique(lists.relations[rows] >> 1), _relation_rows(ranker)
    _write(model, f"rules.ranker-{own.shape[1]}", [relations[at] for at in changed.tolist()], own[changed])


def _relation_rows(ranker: Ranker) -> Array:
    """[relations, weights of both directions]"""
    rows = np.hstack([ranker.weights[name] for name in OF_A_RELATION])
    return rows.reshape(len(rows) // 2, -1)


def _write(model: ModelState, name: str, ids: list[str], rows: Array) -> None:
    table = model.table(name, rows.shape[1], scale=0.0, limited=False)
    slots = table.find(ids)
    slots[slots < 0] = table.admit(np.array(ids, object)[slots < 0], now=0)
    table.write(slots, rows)
