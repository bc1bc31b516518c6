"""Rules and the ranker against plain Python and PyTorch."""

from collections import Counter, defaultdict

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.kernels.cpu.rules import evidence
from graphmill.kernels.cpu.rules.adjacency import threshold
from graphmill.kernels.cpu.rules.paths import GRADES
from graphmill.models.completion.completer import Completer
from graphmill.models.completion.facts import Facts
from graphmill.models.completion.ranker import Ranker, Shortlists
from graphmill.models.completion.rules import mine, no_rules
from graphmill.ranking.known import true_answers
from graphmill.sources.triples import Triples

ROWS = np.random.default_rng(0).integers([30, 2, 30, 6], size=(70, 4))


def edges_of(rows):
    out = defaultdict(set)
    for head, relation, tail, *time in rows.tolist():
        out[head].add((2 * relation, tail, *time))
        out[tail].add((2 * relation + 1, head, *time))
    return out


def reached(edges, anchor, before=np.inf):
    """The ends of each body, by paths that visit no entity twice."""
    found, paths = defaultdict(set), [((), (anchor,))]
    for _ in range(3):
        paths = [
            ((*body, relation), (*visited, end))
            for body, visited in paths
            for relation, end, *time in edges[visited[-1]]
            if end not in visited and all(one < before for one in time)
        ]
        for body, visited in paths:
            found[body].add(visited[-1])
    return found


def mined(rows, entities=30):
    triples = Triples(*rows.T[:3], times=rows[:, 3] if rows.shape[1] > 3 else None)
    facts = Facts(triples, entities, 2)
    return facts, mine(facts, triples)


@pytest.mark.parametrize("timed", [False, True])
def test_every_rule_is_found_and_counted(timed):
    rows = ROWS[:, : 3 + timed]
    edges, seen, right = edges_of(rows), Counter(), Counter()
    for anchor, head, *time in {(one, head, *time) for one in [*edges] for head, _, *time in edges[one]}:
        answers = {end for relation, end, *own in edges[anchor] if relation == head and own == time}
        for body, ends in reached(edges, anchor, *time).items():
            seen[head, body] += len(ends)
            right[head, body] += len(ends & answers) * (timed or body != (head,))
    rules = mined(rows)[1]
    heads = np.arange(4).repeat(np.diff(rules.starts)).tolist()
    found = {
        (head, tuple(body[body >= 0].tolist())): tuple(counts[GRADES].tolist())
        for head, body, counts in zip(heads, rules.bodies, rules.counts, strict=True)
    }
    assert len(found) > 30 and found == {rule: (seen[rule], hits) for rule, hits in right.items() if hits}


def test_rules_fire_where_their_paths_lead():
    (facts, rules), edges = mined(ROWS[:, :3]), edges_of(ROWS[:, :3])
    completer, fired = Completer(facts, rules), 0
    for anchor in range(0, 30, 3):
        ends, queries = reached(edges, anchor), facts.queries(np.array([anchor]))
        for answer in range(30):
            own = enumerate(rules.bodies[: rules.starts[1]])
            wanted = [rule for rule, body in own if answer in ends[tuple(body[body >= 0].tolist())]]
            assert [rule for rule in completer.trace(queries, answer)[:, 0] if rule >= 0] == wanted
            fired += len(wanted)
    assert fired > 50


@pytest.mark.parametrize("timed", [False, True])
def test_facts_that_are_added_in_pieces_give_the_same_signals(timed):
    random = np.random.default_rng(1)
    rows = np.column_stack([random.integers([25, 2, 25], size=(600, 3)), np.sort(random.integers(9, size=600))])
    rules, found = mined(rows[:, : 3 + timed])[1], []
    for pieces in [rows], [rows[rows[:, 3] == time] for time in range(9)]:
        facts = Facts(Triples(*rows[:0, :3].T, times=rows[:0, 3] if timed else None), 0, 2, unit=1.0)
        for own in pieces:
            facts.add(Triples(*own.T[:3], times=own[:, 3]), 25, 2, own[:, 3])
        found.append(Completer(facts, rules).retrieve(queries := facts.queries(np.arange(100), 7), blend=False))
    np.testing.assert_equal(*found)
    every = np.indices((25, 2, 25)).reshape(3, -1)
    assert set(zip(*every[:, facts.have(Triples(*every))], strict=True)) == set(map(tuple, rows[:, :3]))
    wanted = Completer(facts, rules).scores("recurrence" if timed else "frequency", queries)
    for some in np.array([3, 11]), np.arange(1, 25, 2):
        own = Completer(facts.among(some, 25, 2), rules).scores("recurrence" if timed else "frequency", queries)
        np.testing.assert_array_equal(own, wanted[:, some])


def test_an_answer_that_stands_twice_is_filtered_once():
    facts, asked = Facts(Triples(*np.array([(0, 0, 1), (3, 0, 1), (3, 0, 2)]).T), 4, 1), np.array([(0, 0, 2)])
    others = true_answers(Triples(*asked.T), [Triples(*np.array([(0, 0, 1), (0, 0, 1), (0, 0, 2)]).T)], 4)
    assert others[:1].pairs()[1].tolist() == [1, 2]
    assert Completer(facts, no_rules(1)).ranks("frequency", *facts.queries_of(Triples(*asked.T)), others)[0] == 1


def test_rules_with_constants_are_counted_among_the_facts():
    """0 to 5 live in 10. 0 to 3 speak 20, and 4 speaks 21."""
    rows = np.array([*((one, 0, 10) for one in range(6)), *((one, 1, 20) for one in range(4)), (4, 1, 21)])
    facts = Facts(Triples(*rows.T), 30, 2)
    completer = Completer(facts, no_rules(2))
    (what_5_speaks,) = completer.trace(facts.queries(np.array([2 * 30 + 5])), 20).tolist()
    (who_speaks_20,) = completer.trace(facts.queries(np.array([3 * 30 + 20])), 5).tolist()
    assert what_5_speaks == pytest.approx([evidence.BY_ANCHOR, 3.5 / (5 + 5), 0, 10, 4])
    assert who_speaks_20 == pytest.approx([evidence.BY_ANSWER, 3.5 / (6 + 5), 0, 10, 4])


def test_work_at_a_hub_is_bounded_and_the_same_on_any_threads():
    count = 20_000
    spokes = np.arange(2, count)
    rows = np.concatenate([np.stack([spokes, 0 * spokes + side, 0 * spokes + side], 1) for side in (0, 1)])
    triples, found = Triples(*rows.T), []
    for threads in 1, 3:
        gm.set_threads(threads)
        found.append(mine(facts := Facts(triples, count, 2), triples[::400]))
    np.testing.assert_equal(*found)
    assert len(found[0].bodies) and found[0].counts[:, GRADES, 0].max() <= 1024
    Completer(facts, found[0]).retrieve(facts.queries(np.array([count])), blend=False)
    work = facts.work
    assert 0 < work.state[evidence.USED] < count // 4
    assert not (work.slot.any() or work.strength.any() or work.run_counts.any())


@pytest.mark.parametrize("count", [0, 1, 7, 49, 60])
def test_the_threshold_of_the_best(count):
    values = np.random.default_rng(0).integers(20, size=50).astype(np.float32)
    assert threshold(values, count, np.zeros(64, np.float32)) == [*sorted(values)[::-1], *[-np.inf] * 20][count]


def test_the_rankers_scores_and_gradients():
    draws = np.random.default_rng(0)
    shapes = {name: array.shape for name, array in Ranker.create(5, 2, 0).weights.items()}
    ranker = Ranker({name: draws.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()})
    signals, labels = draws.normal(size=(40, 9, 5)).astype(np.float32), draws.integers(-1, 2, (40, 9))
    lists = Shortlists(signals, draws.integers(4, size=40), labels)
    w = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in ranker.weights.items()}
    x, own = torch.tensor(signals).double(), torch.tensor(lists.relations)
    first = (x @ w["first"] + w["first_bias"] + w["relation_bias"][own, None]).relu()
    scores = (first @ w["second"] + w["second_bias"]).relu() @ w["last"]
    scores = scores + (x * (w["direct"] + w["relation_weights"][own, None])).sum(2)
    np.testing.assert_allclose(ranker.scores(signals, lists.relations), scores.detach(), atol=1e-4)
    wrong = (scores.exp() * torch.tensor(labels == 0)).sum(1, keepdim=True)
    (((scores.exp() + wrong).log() - scores) * torch.tensor(labels == 1)).sum().backward()
    for name, gradient in ranker._gradients(lists, np.arange(40)).items():
        gradient = np.eye(4)[lists.relations].T @ gradient if name.startswith("relation") else gradient
        np.testing.assert_allclose(gradient, w[name].grad, atol=1e-3)
    wider = np.concatenate([signals, signals], 2)
    np.testing.assert_allclose(ranker.widened(10, 3).scores(wider, lists.relations), scores.detach(), atol=1e-4)
