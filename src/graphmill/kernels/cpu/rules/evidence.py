"""What the rules say of each entity that they reach from a query's anchor.

Rules with a constant, such as speaks(X, French) <- lives_in(X, Paris), are too many to store. They are counted among
the facts when a query needs them, so they also know the constants of a store that no training has seen.
"""

import numpy as np

from graphmill.kernels.cpu.jit import inline, kernel
from graphmill.kernels.cpu.rules.adjacency import (
    HOPS,
    SLOTS,
    TRACED,
    Adjacency,
    Query,
    Work,
    find_run,
    freshness,
    is_hidden,
    run_at,
    run_stop,
    threshold,
)
from graphmill.kernels.cpu.rules.paths import GRADES, RuleTable, follow, grade, hops, sample_edges

# The columns of evidence. A confidence is of the rule's grade, unless it is called plain.
BEST, SECOND, THIRD, TOTAL, PLAIN_BEST, PLAIN_TOTAL, FIRED, BY_STRENGTH = range(8)
BY_HOPS = 8  # the best of each length
OF_ANCHOR, OF_ANSWER = 11, 13  # the best and the sum of the rules whose constant is the answer, and is the anchor
NEARNESS = 15  # by two hops of any relations
PAIR, TRIPLE = (
    16,
    19,
)  # the count, the summed freshness and the best freshness of the facts between the two; of that one
SUREST_STRENGTH, SUREST_END = 22, 23  # of the rule that gave PLAIN_BEST; the relation of its last hop, plus 1
COLUMNS = 24

USED, TRACES, TARGET, MARKED = range(4)  # of `Work.state`
BY_ANCHOR, BY_ANSWER = -1, -2  # in a trace, in place of a rule's number

PRIOR_MISSES = 5.0  # added to what a rule has reached, so that a few hits make no certainty
_PRIOR_HITS = 3.0  # with which a grade's confidence starts from the rule's
_TRAITS, _PEERS, _FAN = 96, 48, 24  # of a rule with a constant: bodies tried, entities counted, and edges of each
_SHARED, _HOLDERS = 64, 256  # bodies that are applied, of those that the known answers share, and entities of each
_REPEATS = 512  # edges of a run that are read for the anchor's own history


@inline
def slot_of(work: Work, entity: int) -> int:
    """Its row of evidence. Once they are used up, a spare one."""
    if not work.slot[entity]:
        row = work.state[USED]
        if row == SLOTS - 1:
            return SLOTS - 1
        work.state[USED] = work.slot[entity] = row + 1
        work.members[row] = entity
        for column in range(COLUMNS):
            work.evidence[row, column] = 0
    return work.slot[entity] - 1  # type: ignore[no-any-return]


@kernel
def _note(work: Work, rule: int, confidence: float, first: int, second: int, strength: float) -> None:
    row = work.state[TRACES]
    if row < TRACED:
        work.trace[row, 0], work.trace[row, 1], work.trace[row, 2] = rule, confidence, first
        work.trace[row, 3], work.trace[row, 4] = second, strength
        work.state[TRACES] += 1


@inline
def _add(work: Work, entity: int, column: int, confidence: float) -> None:
    row = slot_of(work, entity)
    work.evidence[row, column] = max(work.evidence[row, column], confidence)
    work.evidence[row, column + 1] += confidence


@kernel
def apply_paths(facts: Adjacency, rules: RuleTable, query: Query, work: Work) -> None:
    """A hidden answer was counted when the rules were, so it is taken out of their counts."""
    evidence, confidences = work.evidence, work.heap
    for rule in range(rules.starts[query.relation], rules.starts[query.relation + 1]):
        count = follow(facts, rules, rule, query, work)
        if not count:
            continue
        length = hops(rules, rule)
        own = grade(work.strength[query.hidden]) if query.hidden >= 0 and work.strength[query.hidden] else -1
        hits = rules.counts[rule, GRADES, 1] - (own >= 0)
        plain = np.float32(max(hits, 0.01) / (rules.counts[rule, GRADES, 0] - (own >= 0) + PRIOR_MISSES))
        for level in range(GRADES):
            reached, right = (
                rules.counts[rule, level, 0] - (own == level),
                rules.counts[rule, level, 1] - (own == level),
            )
            confidences[level] = (max(right, 0) + _PRIOR_HITS) / (max(reached, 0) + _PRIOR_HITS / plain)
        for place in range(count):
            end = work.touched[place]
            strength, work.strength[end] = work.strength[end], 0
            if hits < 1:
                continue
            row, confidence = slot_of(work, end), confidences[grade(strength)]
            best, second = evidence[row, BEST], evidence[row, SECOND]
            evidence[row, THIRD] = max(evidence[row, THIRD], min(second, confidence))
            evidence[row, BEST], evidence[row, SECOND] = max(best, confidence), max(second, min(best, confidence))
            evidence[row, TOTAL] += confidence
            if plain > evidence[row, PLAIN_BEST]:
                evidence[row, PLAIN_BEST], evidence[row, SUREST_STRENGTH] = plain, strength
                evidence[row, SUREST_END] = rules.bodies[rule, length - 1] + 1
            evidence[row, PLAIN_TOTAL] += plain
            evidence[row, FIRED] += 1
            evidence[row, BY_STRENGTH] += plain * strength
            evidence[row, BY_HOPS + length - 1] = max(evidence[row, BY_HOPS + length - 1], confidence)
            if end == work.state[TARGET]:
                _note_path(work, rule, length, confidence)


@kernel
def _note_path(work: Work, rule: int, length: int, confidence: float) -> None:
    """The entities between the ends of the strongest path, and the number of paths."""
    best, paths = -1, 0
    for path in range(work.sizes[length]):
        if work.ends[length, path] == work.state[TARGET]:
            paths += 1
            if best < 0 or work.weights[length, path] > work.weights[length, best]:
                best = path
    last = work.parents[length, best]
    first = work.parents[2, last] if length == HOPS else last
    _note(work, rule, confidence, work.ends[min(length - 1, 1), first], work.ends[length - 1, last], paths)


@kernel
def apply_surroundings(facts: Adjacency, query: Query, work: Work) -> None:
    """What needs no rule: the anchor's own facts with each entity, and how near that is."""
    for own_run in range(facts.first_run[query.anchor], facts.last_run[query.anchor]):
        run = run_at(facts, own_run)
        stop, relation = run_stop(facts, run, query.before), facts.run_relation[run]
        for edge in range(max(facts.run_start[run], stop - _REPEATS), stop):
            if not is_hidden(facts, query, relation, facts.neighbors[edge]):
                row, fresh = slot_of(work, facts.neighbors[edge]), freshness(facts, edge, query)
                for column in range(PAIR, TRIPLE + (relation == query.relation), TRIPLE - PAIR):
                    work.evidence[row, column] += 1
                    work.evidence[row, column + 1] += fresh
                    work.evidence[row, column + 2] = max(work.evidence[row, column + 2], fresh)
    for first in range(sample_edges(facts, query.anchor, _PEERS, query, work, 1)):
        for second in range(sample_edges(facts, np.int64(work.ends[1, first]), _PEERS, query, work, 2)):
            row = slot_of(work, work.ends[2, second])
            work.evidence[row, NEARNESS] += np.sqrt(work.weights[1, first] * work.weights[2, second])


@kernel
def apply_anchor_constants(facts: Adjacency, query: Query, work: Work) -> None:
    """r(X, answer) <- s(X, c), for each s and c that the anchor has. It is counted among those X that have some r."""
    for trait in range(sample_edges(facts, query.anchor, _TRAITS, query, work, 1)):
        run = find_run(facts, work.ends[1, trait], work.parents[1, trait] ^ 1)
        stop, peers, count = facts.run_end[run], 0, 0
        for edge in range(max(facts.run_start[run], stop - _PEERS), stop):
            peer = facts.neighbors[edge]
            theirs = find_run(facts, peer, query.relation)
            if peer != query.anchor and theirs >= 0:
                peers, last = peers + 1, facts.run_end[theirs]
                for other in range(max(facts.run_start[theirs], last - _FAN), last):
                    work.touched[count] = end = facts.neighbors[other]
                    count += work.strength[end] == 0
                    work.strength[end] += 1
        for place in range(count):
            end = work.touched[place]
            hits, work.strength[end] = work.strength[end], 0
            confidence = (hits - 0.5) / (peers + PRIOR_MISSES)
            _add(work, end, OF_ANCHOR, confidence)
            if end == work.state[TARGET]:
                _note(work, BY_ANCHOR, confidence, work.parents[1, trait], work.ends[1, trait], hits)


@kernel
def apply_answer_constants(facts: Adjacency, query: Query, work: Work) -> None:
    """r(anchor, Y) <- s(Y, c), for each s and c that its known answers share."""
    known = find_run(facts, query.anchor, query.relation)
    if known < 0:
        return
    stop, count = facts.run_end[known], 0
    start = max(facts.run_start[known], stop - _PEERS)
    for edge in range(start, stop):
        answer = facts.neighbors[edge]
        if answer == query.hidden:
            continue
        for own_run in range(facts.first_run[answer], min(facts.last_run[answer], facts.first_run[answer] + _PEERS)):
            run = run_at(facts, own_run)
            last = facts.run_end[run]
            for other in range(max(facts.run_start[run], last - _FAN), last):
                if facts.neighbors[other] != query.anchor:
                    work.touched[count] = holders = facts.reverse[other]
                    count += work.run_counts[holders] == 0
                    work.run_counts[holders] += 1
    scale = (stop - facts.run_start[known]) / (stop - start)
    for place in range(count):
        holders = work.touched[place]
        size, hits = facts.run_end[holders] - facts.run_start[holders], work.run_counts[holders]
        estimate = min(hits - 0.5 + (hits - 1) * (scale - 1), size)  # One hit in a sample may be the only one.
        work.values[place] = estimate / (size + PRIOR_MISSES) * (size > hits)
    least = max(threshold(work.values[:count], _SHARED, work.heap), 0.0)
    for place in range(count):
        holders, confidence = work.touched[place], work.values[place]
        hits, work.run_counts[holders], last = work.run_counts[holders], 0, facts.run_end[holders]
        if confidence > least:
            for edge in range(max(facts.run_start[holders], last - _HOLDERS), last):
                _add(work, facts.neighbors[edge], OF_ANSWER, confidence)
                if facts.neighbors[edge] == work.state[TARGET]:
                    _note(work, BY_ANSWER, confidence, facts.run_relation[holders] ^ 1, facts.run_entity[holders], hits)
