"""From rows of first scores, one for each query and candidate, to each query's likeliest answers and their signals.

First scores lie within ±`LIMIT`. Entities of another type than the relation's lie `OTHER_TYPE` lower; and those without
a fact, which only a held-out or later triple could tell of, tie below them.
"""

import numpy as np

from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.rules import evidence as of
from graphmill.kernels.cpu.rules.adjacency import (
    Adjacency,
    Queries,
    Query,
    Work,
    find_run,
    freshness,
    query_at,
    rough_log2,
    run_at,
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
        earlier = max(at - 1, 0)
        if at and queries.relations[at] == queries.relations[earlier] and queries.before[at] == queries.before[earlier]:
            for column in range(out.shape[1]):
                out[at, column] = out[earlier, column]
        else:
            _count_answers(facts, query_at(queries, at), out[at])
    for at in range(len(out)):
        _count_own_answers(facts, query_at(queries, at), recurrence, out[at])


@kernel
def _count_answers(facts: Adjacency, query: Query, row: Array) -> None:
    """From the relation's runs, or from the candidates where they are far fewer."""
    first, stop = facts.relation_start[query.relation ^ 1], facts.relation_end[query.relation ^ 1]
    are_few = 4 * len(row) < stop - first
    for at in range(len(row)):
        own = find_run(facts, facts.candidates[at], query.relation ^ 1) if are_few else -1
        row[at] = _log_count(run_stop(facts, own, query.before) - facts.run_start[own] if own >= 0 else 0)
    for place in range(first, first if are_few else stop):
        run = facts.relation_runs[place]
        column = facts.columns[facts.run_entity[run]]
        if column >= 0:
            row[column] = _log_count(run_stop(facts, run, query.before) - facts.run_start[run])


@kernel
def _count_own_answers(facts: Adjacency, query: Query, recurrence: bool, row: Array) -> None:
    back = find_run(facts, query.hidden, query.relation ^ 1) if query.hidden >= 0 and not len(facts.times) else -1
    if back >= 0:
        row[facts.columns[query.hidden]] = _log_count(facts.run_end[back] - facts.run_start[back] - 1)
    run = find_run(facts, query.anchor, query.relation)
    if recurrence and run >= 0:
        for edge in range(facts.run_start[run], run_stop(facts, run, query.before)):
            column = facts.columns[facts.neighbors[edge]]
            if column >= 0:
                score = row[column] if row[column] >= 20 else 20 + (2 + row[column]) / 1000
                row[column] = score + freshness(facts, edge, query)


@inline
def _log_count(count: int) -> np.float32:
    return np.float32(0.5) * rough_log2(count) if count else np.float32(-2)


@kernel
def demote(facts: Adjacency, queries: Queries, work: Work, rows: Array) -> None:
    """Lower the entities that are no candidates. Without times, the query's known answers become `KNOWN`."""
    for at in range(len(rows)):
        query, row = query_at(queries, at), rows[at]
        for column in range(len(row)):
            score = min(max(row[column], np.float32(-LIMIT)), np.float32(LIMIT))
            row[column] = score if facts.first_time[column] < query.before else np.float32(NO_FACTS)
        if len(work.type_marks) > 1:
            if query.before < np.inf or work.state[of.MARKED] != query.relation:
                _mark_types(facts, query, work)
            for column in range(len(row) * work.type_marks[0]):
                if not work.type_marks[facts.types[facts.candidates[column]]] and row[column] > NO_FACTS:
                    row[column] += np.float32(OTHER_TYPE)
        run = find_run(facts, query.anchor, query.relation)
        if not len(facts.times) and run >= 0:
            for edge in range(facts.run_start[run], facts.run_end[run]):
                column = facts.columns[facts.neighbors[edge]]
                if column >= 0 and facts.neighbors[edge] != query.hidden:
                    row[column] = KNOWN


@kernel
def _mark_types(facts: Adjacency, query: Query, work: Work) -> None:
    """Those of the relation's answers; and, if it has any, the lack of a type."""
    work.state[of.MARKED] = query.relation if query.before == np.inf else -1
    for kind in range(len(work.type_marks)):
        work.type_marks[kind] = 0
    for place in range(facts.relation_start[query.relation ^ 1], facts.relation_end[query.relation ^ 1]):
        run = facts.relation_runs[place]
        if query.before == np.inf or facts.times[facts.run_start[run]] < query.before:
            work.type_marks[facts.types[facts.run_entity[run]]] = work.type_marks[0] = 1


@kernel
def shortlist(
    facts: Adjacency, rules: RuleTable, queries: Queries, work: Work, rows: Array, ids: Array, signals: Array
) -> None:
    """Add the rules' word to `rows`, and fill `ids` [queries, size], which holds -1, with columns, and `signals`.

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
            own, column, work.values[slot] = work.evidence[slot], facts.columns[work.members[slot]], 0
            if column < 0:
                continue
            value = own[of.BEST] + own[of.OF_ANCHOR] + own[of.OF_ANSWER] + 0.1 * (own[of.TOTAL] + own[of.TRIPLE + 1])
            value += 0.002 * min(own[of.NEARNESS], 5)
            work.values[slot] = value if row[column] > ELIGIBLE else 0
            if row[column] > NO_FACTS:
                row[column] += np.float32(0.6) * rough_log2(1 + 300 * value)
        least, count = max(threshold(work.values[:used], size // 3, work.heap), 0.0), 0
        for slot in range(used):
            if work.values[slot] > least:
                column = facts.columns[work.members[slot]]
                ids[at, count], signals[at, count, 0], row[column] = column, row[column], KNOWN
                count += 1
        least, by_rules = max(threshold(row, size - count, work.heap), ELIGIBLE), count
        for column in range(len(row)):
            if row[column] > least:
                ids[at, count] = column
                count += 1
        for place in range(count):
            entity = facts.candidates[ids[at, place]]
            if place < by_rules:
                row[ids[at, place]], signals[at, place, 0] = signals[at, place, 0], 0
            for column in range(of.COLUMNS * (work.slot[entity] > 0)):
                signals[at, place, column] = work.evidence[work.slot[entity] - 1, column]
        for slot in range(used):
            work.slot[work.members[slot]] = 0
        _describe(facts, query, work, ids[at, :count], signals[at])


@kernel
def _describe(facts: Adjacency, query: Query, work: Work, ids: Array, signals: Array) -> None:
    """How active each entity is, and how often those that share a role with it have the role of an answer."""
    role, timed = query.relation ^ 1, len(facts.times) > 0
    first, stop = facts.relation_start[role], facts.relation_end[role]
    for other in range(len(work.role_counts)):
        work.role_counts[other] = 0
    step = max(1, -(-(stop - first) // _ROLE_SAMPLE))
    for place in range(first, first if timed else stop, step):
        holder = facts.run_entity[facts.relation_runs[place]]
        for own_run in range(facts.first_run[holder], facts.last_run[holder]):
            run = run_at(facts, own_run)
            work.role_counts[facts.run_relation[run]] += step
    hides, answers, anchor_facts = query.hidden >= 0 and not timed, 0, 0
    for own_run in range(facts.first_run[query.anchor], facts.last_run[query.anchor]):
        run = run_at(facts, own_run)
        count = run_stop(facts, run, query.before) - facts.run_start[run]
        anchor_facts += count
        answers += count * (facts.run_relation[run] == query.relation)
    for place in range(len(ids)):
        entity, own = facts.candidates[ids[place]], signals[place]
        last_hop, own[of.SUREST_END] = np.int64(own[of.SUREST_END]) - 1, 0  # It becomes the entity's facts of that hop.
        has_role, worst = find_run(facts, entity, role) >= 0, 1.0
        for own_run in range(facts.first_run[entity], facts.last_run[entity]):
            run = run_at(facts, own_run)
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
                holders = facts.relation_end[other] - facts.relation_start[other]
                share = min((max(work.role_counts[other] - has_role, 0) + 0.05) / (holders + 1), 1.0)
                own[BEST_ROLE], worst = max(own[BEST_ROLE], share), min(worst, share)
                own[MEAN_ROLE] += share
        own[WORST_ROLE], own[MEAN_ROLE] = min(worst, own[BEST_ROLE]), own[MEAN_ROLE] / max(own[ROLES], 1)
        own[IS_ANCHOR], own[ANSWERS], own[ANCHOR_FACTS] = entity == query.anchor, answers - hides, anchor_facts - hides
