"""From rows of first scores, one for each query and entity, to each query's likeliest answers and their signals.

First scores lie within ±`LIMIT`. Entities of another type than the relation's lie `OTHER_TYPE` lower; and those without
a fact, which only a held-out or later triple could tell of, tie below them.
"""

import numpy as np

from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.rules import evidence as of
from graphmill.kernels.cpu.rules.adjacency import (
    Adjacency,
    Queries,
    Query,
    Work,
    find_run,
    freshness,
    is_hidden,
    query_at,
    rough_log2,
    run_stop,
    threshold,
)
from graphmill.kernels.cpu.rules.paths import RuleTable

LIMIT, OTHER_TYPE, NO_FACTS, KNOWN = 200.0, -1000.0, -2000.0, -3000.0
ELIGIBLE = OTHER_TYPE / 2

# The columns after the evidence. An entity's *roles* are the relations and ends at which it stands.
IN_ROLE, IN_ANY = of.COLUMNS, of.COLUMNS + 3  # the count, summed freshness and best freshness of its facts
BEST_ROLE, WORST_ROLE, MEAN_ROLE, ROLES, IS_ANCHOR, ANSWERS, ANCHOR_FACTS = range(of.COLUMNS + 6, of.COLUMNS + 13)
COLUMNS = of.COLUMNS + 13

_LATEST, _ROLE_SAMPLE, _MOST_ROLES = 8, 256, 128


@kernel
def frequencies(facts: Adjacency, queries: Queries, recurrence: bool, out: Array) -> None:
    """The log of how often each entity has been an answer of the relation. With `recurrence`, the query's own earlier
    answers come first, by their summed freshness."""
    for at in range(len(out)):
        query = query_at(queries, at)
        for entity in range(out.shape[1]):
            out[at, entity] = -2
        for place in range(facts.relation_start[query.relation ^ 1], facts.relation_start[(query.relation ^ 1) + 1]):
            run = facts.relation_runs[place]
            entity, count = facts.run_entity[run], run_stop(facts, run, query.before) - facts.run_start[run]
            count -= is_hidden(facts, query, query.relation, entity)
            if count:
                out[at, entity] = np.float32(0.5) * rough_log2(count)
        run = find_run(facts, query.anchor, query.relation)
        if recurrence and run >= 0:
            for edge in range(facts.run_start[run], run_stop(facts, run, query.before)):
                entity = facts.neighbors[edge]
                score = out[at, entity] if out[at, entity] >= 20 else 20 + (2 + out[at, entity]) / 1000
                out[at, entity] = score + freshness(facts, edge, query)


@kernel
def demote(facts: Adjacency, queries: Queries, work: Work, rows: Array) -> None:
    """Lower the entities that are no candidates. Without times, the query's known answers become `KNOWN`."""
    for at in range(len(rows)):
        query, row = query_at(queries, at), rows[at]
        for entity in range(len(row)):
            score = min(max(row[entity], np.float32(-LIMIT)), np.float32(LIMIT))
            row[entity] = score if facts.first_time[entity] < query.before else np.float32(NO_FACTS)
        if len(work.type_marks) > 1:
            some = False
            for place in range(
                facts.relation_start[query.relation ^ 1], facts.relation_start[(query.relation ^ 1) + 1]
            ):
                run = facts.relation_runs[place]
                if not len(facts.times) or facts.times[facts.run_start[run]] < query.before:
                    work.type_marks[facts.types[facts.run_entity[run]]] = work.type_marks[0] = some = True
            for entity in range(len(row) * some):
                if not work.type_marks[facts.types[entity]] and row[entity] > NO_FACTS:
                    row[entity] += np.float32(OTHER_TYPE)
            for kind in range(len(work.type_marks)):
                work.type_marks[kind] = 0
        run = find_run(facts, query.anchor, query.relation)
        if not len(facts.times) and run >= 0:
            for edge in range(facts.run_start[run], facts.run_start[run + 1]):
                if facts.neighbors[edge] != query.hidden:
                    row[facts.neighbors[edge]] = KNOWN


@kernel
def shortlist(
    facts: Adjacency, rules: RuleTable, queries: Queries, work: Work, rows: Array, ids: Array, signals: Array
) -> None:
    """Add the rules' word to `rows`, and fill `ids` [queries, size], which holds -1, and `signals`, which holds zeros.

    A third of a list is the rules' best. Entities that tie at its end are all left out, so their numbers never matter.
    """
    for at in range(len(rows)):
        query, row, size = query_at(queries, at), rows[at], ids.shape[1]
        work.state[of.USED] = work.state[of.TRACES] = 0
        of.slot_of(work, query.anchor)
        of.apply_paths(facts, rules, query, work)
        if not len(facts.times):
            of.apply_anchor_constants(facts, query, work)
            of.apply_answer_constants(facts, query, work)
        of.apply_surroundings(facts, query, work)
        used = work.state[of.USED]
        for slot in range(used):
            own = work.evidence[slot]
            value = own[of.BEST] + own[of.OF_ANCHOR] + own[of.OF_ANSWER] + 0.1 * (own[of.TOTAL] + own[of.TRIPLE + 1])
            value += 0.002 * min(own[of.NEARNESS], 5)
            work.values[slot] = value if row[work.members[slot]] > ELIGIBLE else 0
            if row[work.members[slot]] > NO_FACTS:
                row[work.members[slot]] += np.float32(0.6) * rough_log2(1 + 300 * value)
        least, count = max(threshold(work.values[:used], size // 3, work.heap), 0.0), 0
        for slot in range(used):
            if work.values[slot] > least:
                entity = work.members[slot]
                ids[at, count], signals[at, count, 0], row[entity] = entity, row[entity], KNOWN
                count += 1
        least, by_rules = max(threshold(row, size - count, work.heap), ELIGIBLE), count
        for entity in range(len(row)):
            if row[entity] > least:
                ids[at, count] = entity
                count += 1
        for place in range(count):
            entity = ids[at, place]
            if place < by_rules:
                row[entity], signals[at, place, 0] = signals[at, place, 0], 0
            for column in range(of.COLUMNS * (work.slot[entity] > 0)):
                signals[at, place, column] = work.evidence[work.slot[entity] - 1, column]
        for slot in range(used):
            work.slot[work.members[slot]] = 0
        _describe(facts, query, work, ids[at, :count], signals[at])


@kernel
def _describe(facts: Adjacency, query: Query, work: Work, ids: Array, signals: Array) -> None:
    """How active each entity is, and how often those that share a role with it have the role of an answer."""
    role, timed = query.relation ^ 1, len(facts.times) > 0
    first, stop = facts.relation_start[role], facts.relation_start[role + 1]
    for other in range(len(work.role_counts)):
        work.role_counts[other] = 0
    step = max(1, -(-(stop - first) // _ROLE_SAMPLE))
    for place in range(first, first if timed else stop, step):
        holder = facts.run_entity[facts.relation_runs[place]]
        for run in range(facts.first_run[holder], facts.first_run[holder + 1]):
            work.role_counts[facts.run_relation[run]] += step
    hides, answers, anchor_facts = query.hidden >= 0 and not timed, 0, 0
    for run in range(facts.first_run[query.anchor], facts.first_run[query.anchor + 1]):
        count = run_stop(facts, run, query.before) - facts.run_start[run]
        anchor_facts += count
        answers += count * (facts.run_relation[run] == query.relation)
    for place in range(len(ids)):
        entity, own = ids[place], signals[place]
        last_hop, own[of.SUREST_END] = np.int64(own[of.SUREST_END]) - 1, 0  # It becomes the entity's facts of that hop.
        has_role, worst = find_run(facts, entity, role) >= 0, 1.0
        for run in range(facts.first_run[entity], facts.first_run[entity + 1]):
            last, other = run_stop(facts, run, query.before), facts.run_relation[run]
            count = last - facts.run_start[run] - (hides and other == role and entity == query.hidden)
            if not count:
                continue
            fresh, best = np.float32(0), freshness(facts, last - 1, query) * timed
            for edge in range(max(facts.run_start[run], last - _LATEST * timed), last):
                fresh += freshness(facts, edge, query)
            for column in range(IN_ANY if other != role else IN_ROLE, IN_ANY + 1, IN_ANY - IN_ROLE):
                own[column] += count
                own[column + 1] += fresh
                own[column + 2] = max(own[column + 2], best)
            own[ROLES] += 1
            own[of.SUREST_END] += count * (other == last_hop ^ 1)
            if other != role and not timed and own[ROLES] <= _MOST_ROLES:  # The entity itself is not counted.
                holders = facts.relation_start[other + 1] - facts.relation_start[other]
                share = min((max(work.role_counts[other] - has_role, 0) + 0.05) / (holders + 1), 1.0)
                own[BEST_ROLE], worst = max(own[BEST_ROLE], share), min(worst, share)
                own[MEAN_ROLE] += share
        own[WORST_ROLE], own[MEAN_ROLE] = min(worst, own[BEST_ROLE]), own[MEAN_ROLE] / max(own[ROLES], 1)
        own[IS_ANCHOR], own[ANSWERS], own[ANCHOR_FACTS] = entity == query.anchor, answers - hides, anchor_facts - hides
