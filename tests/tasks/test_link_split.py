"""No batch of a link task shows a held-out link, or the links that it is asked about."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphmill.ingest.splits import split_in_order
from graphmill.sources.edge_lists import EdgePairs
from graphmill.store import EDGE, NODE, EdgeList, Graph, NodeSet
from graphmill.support.errors import InputError
from tests.graphs import make_graph
from tests.planning import trainer_for, training_batches
from tests.typed_graphs import edge_set, ends_of

BUYS = "user:buys:item"
SHAPES = (
    "directed",
    "undirected",
    "two-sided",
    "named reverse",
    "unnamed reverse",
    "most reversed",
    "some alike",
    "beside others",
)


def make(shape, seed, timed):
    """Pairs repeat, stand reversed and tie in time. The subject's name is returned too."""
    random = np.random.default_rng(seed)
    src, dst = random.integers(14, size=(2, 120))
    columns = {"weight": random.random(120, np.float32) + 0.1, "split": random.choice(3, 120, p=[0.8, 0.1, 0.1])}
    columns |= {"time": random.integers(40, size=120)} if timed else {}
    if shape == "undirected":
        both = edge_set(np.r_[src, dst], np.r_[dst, src], 14, **{key: np.tile(one, 2) for key, one in columns.items()})
        return Graph({NODE: NodeSet(14)}, {EDGE: replace(both, undirected=True)}), EDGE
    if shape == "directed":
        return Graph({NODE: NodeSet(14)}, {EDGE: edge_set(src, dst, 14, **columns)}), EDGE
    sets = {BUYS: edge_set(src, dst, 17, ("user", "item"), **columns)}
    if shape in ("most reversed", "some alike"):  # Without times, they may have come after the links.
        ends = (
            (dst[5:], src[5:], 14, ("item", "user")) if "most" in shape else (src[:40], dst[:40], 17, ("user", "item"))
        )
        sets["{}:sold:{}".format(*ends[3])] = edge_set(*ends)
    elif "reverse" in shape:
        name = "item:rev_buys:user" if shape == "named reverse" else "item:sold_to:user"
        sets[name] = edge_set(dst, src, 14, ("item", "user"), **columns)
    if shape == "beside others":
        sets["user:knows:user"] = edge_set(*random.integers(14, size=(2, 120)), 14, ("user", "user"), **columns)
    return Graph({"user": NodeSet(14), "item": NodeSet(17)}, sets), BUYS


def task_on(graph, name, **given):
    given = {"task": "link", "edge_type": name, "hidden": 4, "batch_size": 16, "evaluate": False} | given
    trainer = trainer_for(graph, given)
    return SimpleNamespace(links=trainer.task.links, graph=trainer.source.graph, trainer=trainer)


def pair_keys(task, source_type, target_type, sources, targets):
    """As the subject's (source, target), whichever way round they stand; none for an unrelated edge type."""
    own = task.links.edges.source_type, task.links.edges.target_type
    pairs = list(zip(sources.tolist(), targets.tolist(), strict=True))
    if task.links.one_type:
        return [tuple(sorted(pair)) for pair in pairs]
    return pairs if (source_type, target_type) == own else [pair[::-1] for pair in pairs] * (source_type != target_type)


def sampled_edges(task, batch):
    """Of every hop and edge type: the pairs, and their edges' times."""
    for block in batch.blocks:
        for relation in block.hop.relations.values():
            edges, drawn = task.graph.edge_sets[relation.edge_type], relation.edge_ids
            sources, targets = (ends[drawn] for ends in ends_of(edges))
            keys = pair_keys(task, edges.source_type, edges.target_type, sources, targets)
            times = edges.columns["time"][drawn] if "time" in edges.columns else None
            yield keys, times


SAMPLERS = [{}, {"replace": True}, {"weighted": True}, {"sampler": "labor"}, {"fanout": [-1, -1]}, {"model": "rgcn"}]


@settings(max_examples=80)
@given(st.sampled_from(SHAPES), st.sampled_from(["random", "given"]), st.sampled_from(SAMPLERS), st.integers(0, 999))
def test_no_batch_shows_a_target_or_a_held_out_link(shape, split, options, seed):
    task = task_on(*make(shape, seed, False), split=split, seed=seed, **options)
    types = task.links.edges.source_type, task.links.edges.target_type
    held = {key for one in task.links.held_out.values() for key in pair_keys(task, *types, one.sources, one.targets)}
    assert held
    for edges in task.graph.edge_sets.values():
        assert held.isdisjoint(pair_keys(task, edges.source_type, edges.target_type, *ends_of(edges)))
    seen = 0
    for batch in training_batches(task.trainer, 1):
        asked = set(pair_keys(task, *types, batch.pairs.sources, batch.pairs.targets))
        assert held.isdisjoint(asked)
        assert 0 <= batch.pairs.negatives.min() <= batch.pairs.negatives.max() < task.links.candidates
        for keys, _ in sampled_edges(task, batch):
            assert (held | asked).isdisjoint(keys)
            seen += len(keys)
    assert seen


@given(st.sampled_from(SHAPES), st.sampled_from(["recent", "uniform"]), st.integers(0, 999))
def test_split_by_time_shows_nothing_from_a_links_own_time_on(shape, temporal, seed):
    task = task_on(*make(shape, seed, True), split="time", temporal=temporal, fanout=[5, 5], batch_size=1, seed=seed)
    train, (valid, test) = task.links.train.times, (one.times for one in task.links.held_out.values())
    assert train.max() < valid.min() <= valid.max() < test.min()
    types = task.links.edges.source_type, task.links.edges.target_type
    held = {key for one in task.links.held_out.values() for key in pair_keys(task, *types, one.sources, one.targets)}
    for edges in task.graph.edge_sets.values():
        if "time" in edges.columns:
            assert edges.columns["time"].max() < valid.min()
        else:
            assert held.isdisjoint(pair_keys(task, edges.source_type, edges.target_type, *ends_of(edges)))
    seen = 0
    for _, batch in zip(range(12), training_batches(task.trainer, 0), strict=False):
        (asked,) = pair_keys(task, *types, batch.pairs.sources, batch.pairs.targets)
        for keys, times in sampled_edges(task, batch):
            assert asked not in keys if times is None else (times < batch.pairs.times.item()).all()
            seen += len(keys)
    assert seen


def test_links_that_a_layout_holds_out_leave_the_graph_that_still_has_them():
    edges = edge_set([0, 1, 1, 2, 3], [1, 0, 2, 3, 0], 4)
    edges.held_out["test"] = EdgeList(np.array([0]), np.array([1]))
    messages = task_on(Graph({NODE: NodeSet(4)}, {EDGE: edges}), EDGE).graph.edges
    assert {tuple(sorted(pair)) for pair in zip(*ends_of(messages), strict=True)} == {(1, 2), (2, 3), (0, 3)}


def test_a_given_split_in_time_keeps_a_pairs_earlier_links():
    edges = edge_set([0, 1, 0, 0, 2], [1, 0, 1, 1, 3], 4, time=[1, 7, 5, 9, 9], split=[0, 0, 2, 0, 0])
    graph = Graph({NODE: NodeSet(4)}, {EDGE: edges})
    with pytest.raises(InputError, match="1 held-out links are earlier than a training link of their source"):
        task_on(graph, EDGE)
    train = task_on(graph, EDGE, as_of="end").links.train
    assert sorted(zip(train.sources, train.times, strict=True)) == [(0, 1), (2, 9)]


@pytest.mark.parametrize(
    ("values", "codes"),
    [(range(20), [0] * 16 + [1] * 2 + [2] * 2), ([1] * 18 + [2, 3], [0] * 18 + [1, 2]), ([5] * 4, [0] * 4)],
)
def test_shares_are_met_as_far_as_ties_allow(values, codes):
    assert split_in_order(np.array(values), (0.8, 0.1, 0.1)).tolist() == codes


def test_stored_pairs_give_any_of_their_targets_without_expanding_all(monkeypatch):
    monkeypatch.setattr("graphmill.sources.edge_lists._PIECE_EDGES", 7)
    random = np.random.default_rng(0)
    graph = make_graph(random.integers(22, size=90), random.choice([3, 4, 9, 20, 21, 38], 90), 40)
    pairs, expected = EdgePairs.of(graph, "edge"), np.arange(graph.num_nodes).repeat(np.diff(graph.edges.offsets))
    count = len(expected)
    spans = [slice(start, stop) for start in range(count + 2) for stop in (start, start + 1, start + 19)]
    for rows in *spans, slice(None, None, 3), random.integers(count, size=9), np.array([-1]), expected > 9:
        assert pairs.take(rows).targets.tolist() == expected[rows].tolist()
    assert pairs.loops().tolist() == np.flatnonzero(graph.edges.sources == expected).tolist() != []
    assert not isinstance(pairs._targets, np.ndarray) and pairs.targets.tolist() == expected.tolist()
