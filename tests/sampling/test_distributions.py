"""Every sampler against the exact chance of each outcome. The seeds are fixed, so nothing here is flaky."""

from collections import Counter
from itertools import combinations, permutations, product

import numpy as np
import pytest
from scipy.stats import chisquare

import graphmill as gm
from tests.typed_graphs import BUYS, FOLLOWS, market, with_columns

ROWS = 6000
WEIGHTS = np.array([1, 0, 2, 40, 0.5, 3, 0], np.float32)
TIMES = np.array([5, 1, 9, 3, 7, 2, 4])


def assert_follows(outcomes, chances):
    counts, chances = Counter(outcomes), {outcome: chance for outcome, chance in chances.items() if chance > 0}
    assert set(counts) <= set(chances)
    assert sum(chances.values()) == pytest.approx(1)
    seen, expected = np.array([(counts[o], counts.total() * chance) for o, chance in chances.items()]).T
    rare = expected < 5
    if rare.any():
        seen, expected = (np.append(part[~rare], part[rare].sum()) for part in (seen, expected))
    assert len(seen) == 1 or chisquare(seen, expected * seen.sum() / expected.sum()).pvalue > 1e-4


def exact_chances(weights, count, replace):
    """Of each sorted sample, where every draw is in proportion to the weights that are left."""
    weights, chances = np.asarray(weights, np.float64), Counter()
    items = np.flatnonzero(weights).tolist()
    for order in product(items, repeat=count) if replace else permutations(items, min(count, len(items))):
        drawn = weights[list(order)]
        left = weights.sum() - (0 if replace else np.cumsum(drawn) - drawn)
        chances[tuple(sorted(order))] += np.prod(drawn / left)
    return chances


def stars(degree, **columns):
    """Each of ROWS nodes has `degree` neighbours of its own, so even LABOR's rows are independent."""
    src, dst = ROWS + np.arange(ROWS * degree), np.repeat(np.arange(ROWS), degree)
    return with_columns(src, dst, ROWS * (degree + 1), **{name: np.tile(x, ROWS) for name, x in columns.items()})


def samples(batch, degree):
    hoods = batch.blocks[0].host
    rows = np.split((hoods.neighbors - ROWS) % degree, hoods.offsets[1:-1])
    return [tuple(sorted(row.tolist())) for row, node in zip(rows, hoods.targets, strict=True) if node < ROWS]


@pytest.fixture(scope="module")
def graph():
    return stars(7, weight=WEIGHTS, time=TIMES)


@pytest.mark.parametrize("excluded", [False, True])
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("weight", [None, "weight"])
@pytest.mark.parametrize("how", [{}, {"replace": True}, {"labor": True}], ids=str)
def test_each_sample_has_its_exact_chance(graph, how, weight, timed, excluded):
    nodes, times = np.arange(ROWS), np.full(ROWS, 7) if timed else None
    weights = (WEIGHTS if weight else np.ones(7)) * (TIMES < 7 if timed else 1)
    if excluded:  # With times, only an edge at the pair's own time is, and `strict=False` would admit it.
        gone = 4 if timed else 2
        weights[gone] = 0
        seeds = gm.pair_batches(graph, ROWS + 7 * nodes + gone, nodes, ROWS, times=times)
    else:
        seeds = gm.batches(nodes, ROWS, times=times)
    (batch,) = seeds.sample_neighbors(graph, [3], weight=weight, strict=not excluded, **how)
    assert_follows(samples(batch, 7), exact_chances(weights, 3, "replace" in how))


@pytest.mark.parametrize("how", [{"replace": True}, {"labor": True}, {"weight": "weight"}, {"temporal": "uniform"}])
@pytest.mark.parametrize("fanout", [2, 140])
def test_long_lists_and_large_fanouts_favour_no_edge(how, fanout):
    graph = stars(200, weight=np.ones(200, np.float32), time=np.arange(200)[::-1])
    seeds = gm.batches(np.arange(1500), 1500, times=np.full(1500, 500) if "temporal" in how else None)
    drawn = samples(next(iter(seeds.sample_neighbors(graph, [fanout], **how))), 200)
    assert {len(row if "replace" in how else set(row)) for row in drawn} == {fanout}
    assert_follows([edge for row in drawn for edge in row], dict.fromkeys(range(200), 1 / 200))


def test_recent_takes_the_latest_edges_before_the_seed(graph):
    seeds = gm.batches([0, 0, 0, 0], 4, times=[7, 8, 2, 1])
    (batch,) = seeds.sample_neighbors(graph, [2], temporal="recent")
    assert samples(batch, 7) == [(0, 6), (0, 4), (1,), ()]


def test_each_edge_type_has_its_own_fanout_and_independent_draws():
    graph, outcomes = market(edges=60), []
    sets = [graph.edge_sets[name] for name in (FOLLOWS, "item:rev_buys:user")]
    user = int(np.argmin(sum(abs(np.diff(edges.offsets) - 3.4) for edges in sets)))
    fanout = {"follows": [1], "rev_buys": [2], BUYS: [5], "sells": [5]}
    for batch in gm.batches([user] * 600, 1, node_type="user").sample_neighbors(graph, fanout):
        drawn = (batch.blocks[0].relation(name).edge_ids.tolist() for name in ("follows", "rev_buys"))
        outcomes.append(tuple(tuple(sorted(ids)) for ids in drawn))
    choices = [combinations(range(*e.offsets[user : user + 2]), count) for e, count in zip(sets, (1, 2), strict=True)]
    possible = list(product(*choices))
    assert len(possible) > 4
    assert_follows(outcomes, dict.fromkeys(possible, 1 / len(possible)))


def test_labor_needs_fewer_rows_for_as_many_edges():
    random = np.random.default_rng(0)
    graph = with_columns(random.integers(2000, size=20000), np.repeat(np.arange(200), 100), 2000)
    plain, labor = (
        next(iter(gm.batches(range(200), 200).sample_neighbors(graph, [5], labor=labor))).blocks[0]
        for labor in (False, True)
    )
    assert plain.num_edges == labor.num_edges == 1000
    assert labor.num_src < 0.5 * plain.num_src


@pytest.mark.parametrize("among", [None, [1, 3, 4, 3], [1, 4]])
def test_negatives_are_uniform_over_the_other_nodes_of_the_targets_type(among):
    pairs = gm.pair_batches(market(), [0] * 500, [3] * 500, 500, edge_type="buys")
    (batch,) = pairs.sample_negatives(4, among=among)
    others = set(among or range(12)) - {3}
    assert_follows(batch.pairs.negatives.flatten().tolist(), dict.fromkeys(others, 1 / len(others)))
    (batch,) = pairs.sample_negatives(2000, shared=True)
    assert_follows(batch.pairs.negatives[0].tolist(), dict.fromkeys(range(12), 1 / 12))


@pytest.mark.parametrize("weight", [None, "weight"])
@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4), (3, 0.5), (0.001, 2)])
def test_walks_have_node2vecs_chances(p, q, weight):
    links = {(0, 1): 1, (0, 2): 3, (1, 0): 2, (1, 2): 1, (1, 3): 4, (2, 1): 2, (2, 3): 0, (2, 4): 1, (3, 1): 1}
    graph = with_columns(*zip(*links, strict=True), 5, weight=np.array([*links.values()], np.float32))
    chances = {(0,): 1.0}
    for _ in range(3):
        longer = {}
        for path, chance in chances.items():
            ways = {to: w if weight else 1 for (at, to), w in links.items() if at == path[-1]} or {path[-1]: 1}
            if len(path) > 1:
                ways = {
                    to: w / (p if to == path[-2] else 1 if (path[-2], to) in links else q) for to, w in ways.items()
                }
            longer |= {(*path, to): chance * w / sum(ways.values()) for to, w in ways.items()}
        chances = longer
    walks = gm.random_walks(graph, np.zeros(ROWS, int), 3, p=p, q=q, weight=weight)
    assert_follows(map(tuple, walks.tolist()), chances)
