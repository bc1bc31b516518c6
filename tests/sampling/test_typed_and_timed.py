"""What must never be in a batch, and what always must."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from tests.graphs import random_graph
from tests.typed_graphs import BOUGHT, BUYS, FOLLOWS, SELLS, ends_of, market, with_columns

METHODS = [{}, {"replace": True}, {"labor": True}, {"weight": "weight"}, {"weight": "weight", "replace": True}]
fanouts = st.lists(st.sampled_from([-1, 0, 1, 3, 200]), min_size=1, max_size=3)


def check_blocks(graph, batch, fanout, method, visible):
    """Each row drew as many edges as it should from `visible(edge type, its time)`, and rows chain from hop to hop."""
    for block, count in zip(batch.blocks, fanout, strict=True):
        for name, edges in graph.edge_sets.items():
            part, (sources, targets) = block.relation(name), ends_of(edges)
            (src, dst), ids, times = part.edge_index.numpy(), part.edge_ids.numpy(), part.dst_times
            assert np.array_equal(part.src_nodes.numpy()[src], sources[ids])
            assert np.array_equal(part.dst_nodes.numpy()[dst], targets[ids])
            assert times is None or torch.equal(part.src_times[src], times[dst])
            weighted = edges.columns.get("weight", 1) > 0 if "weight" in method else True
            for row, node in enumerate(part.dst_nodes.tolist()):
                allowed = visible(name, None if times is None else times[row].item()) & (targets == node) & weighted
                drawn, room = ids[dst == row], allowed.sum()
                assert allowed[drawn].all()
                if "replace" in method and count >= 0:
                    assert len(drawn) == count * bool(room)
                else:
                    assert len(set(drawn)) == len(drawn) == (room if count < 0 else min(count, room))
    for kind in graph.node_sets:
        for outer, inner in zip(batch.blocks, batch.blocks[1:], strict=False):
            assert torch.equal(outer.dst_nodes_of(kind), inner.src_nodes_of(kind))
        for block in batch.blocks:
            assert torch.equal(block.src_nodes_of(kind)[: len(block.dst_nodes_of(kind))], block.dst_nodes_of(kind))


@given(st.integers(0, 99), fanouts, st.sampled_from([*METHODS, {"temporal": "recent"}]), st.booleans())
def test_no_edge_from_the_future_at_any_hop(seed, fanout, method, strict):
    graph, random = market(seed), np.random.default_rng(seed)
    nodes, times = random.integers(20, size=4), random.integers(26, size=4) / 2
    seeds = gm.batches(nodes, 4, node_type="user", times=times, seed=seed)
    (batch,) = seeds.sample_neighbors(graph, fanout, strict=strict, **method)
    assert batch.blocks[-1].relation("follows").dst_times.tolist() == times.tolist()

    def visible(name, time):
        own = graph.edge_sets[name].columns.get("time", -1)
        return own < time if strict else own <= time

    check_blocks(graph, batch, fanout, method, visible)


@given(
    st.integers(0, 99), fanouts, st.sampled_from(METHODS), st.sampled_from([BUYS, BOUGHT, FOLLOWS]), st.integers(0, 3)
)
def test_no_target_edge_and_no_reverse_at_any_hop(seed, fanout, method, kind, flags):
    graph, timed = market(seed, by_source=flags & 1), flags & 2
    chosen, (sources, targets) = np.random.default_rng(seed).integers(150, size=5), ends_of(graph.edge_sets[kind])
    src, dst, when = sources[chosen], targets[chosen], graph.edge_sets[kind].columns["time"][chosen]
    pairs = gm.pair_batches(graph, src, dst, 5, edge_type=kind, times=when if timed else None)

    def share(batch):  # As a rank does. The other pairs' edges must still be out of sight.
        batch.pairs = batch.pairs.take([0, 3])

    (batch,) = pairs.sample_negatives(1).map(share).sample_neighbors(graph, fanout, strict=False, **method)
    hidden = {name: np.zeros(150, bool) for name in graph.edge_sets}
    for name, ends in (kind, (src, dst)), ({BUYS: BOUGHT, BOUGHT: BUYS, FOLLOWS: FOLLOWS}[kind], (dst, src)):
        edges = graph.edge_sets[name]
        same = [own[:, None] == wanted for own, wanted in zip(ends_of(edges), ends, strict=True)]
        hidden[name] |= (same[0] & same[1] & (edges.columns["time"][:, None] == when if timed else True)).any(1)

    def visible(name, time):
        return ~hidden[name] & (time is None or graph.edge_sets[name].columns.get("time", -1) <= time)

    check_blocks(graph, batch, fanout, method, visible)
    pairs, last = batch.pairs, batch.blocks[-1]
    assert torch.equal(last.dst_nodes_of(pairs.source_type)[pairs.source_rows], pairs.sources)
    assert torch.equal(last.dst_nodes_of(pairs.target_type)[pairs.target_rows], pairs.targets)
    assert torch.equal(last.dst_nodes_of(pairs.target_type)[pairs.negative_rows], pairs.negatives)
    assert not timed or torch.equal(last.relation(kind).dst_times[pairs.negative_rows[:, 0]], pairs.times)


def test_a_reverse_type_is_found_under_any_name_and_exclusion_can_be_turned_off():
    graph = market()
    graph.edge_sets["item:bought_by:user"] = graph.edge_sets.pop(BOUGHT)
    pairs = gm.pair_batches(graph, *ends_of(graph.edge_sets[BUYS]), 150, edge_type="buys")
    for options, edges in ({}, 0), ({"exclude": False}, 150), ({"reverse": []}, 150), ({"reverse": ["bought_by"]}, 0):
        (batch,) = pairs.sample_neighbors(graph, [-1], **options)
        assert batch.blocks[0].relation("bought_by").num_edges == edges


def test_large_node_numbers_are_not_packed_into_32_bits():
    count = 1 << 17  # Times a node's number, it wraps to zero.
    graph = with_columns([1 << 15, 1 << 16, 0], [7, 7, 7], count, time=[0, 0, 0])
    (batch,) = gm.pair_batches(graph, [1 << 15], [7], 1).sample_neighbors(graph, [-1])
    assert batch.blocks[0].host.neighbors.tolist() == [0, 1 << 16]
    (batch,) = gm.pair_batches(graph, [5] * 40000, [7] * 40000, 40000, times=range(40000)).sample_neighbors(graph, [1])
    assert batch.blocks[0].num_dst == 80000
    assert batch.blocks[0].dst_times[batch.pairs.target_rows].tolist() == list(range(40000))


@pytest.mark.parametrize("kind", ["int64", "float64", "datetime64[D]", "nodes"])
@pytest.mark.parametrize("order", [[-2, 0, 3], [3, -2, 0]])
def test_a_neighbour_at_the_seeds_own_time_is_left_out_by_default(kind, order):
    times = np.array(order).astype("int64" if kind == "nodes" else kind)
    columns = {"nodes": {"time": np.append(0, times)}} if kind == "nodes" else {"time": times}
    graph = with_columns([1, 2, 3], [0, 0, 0], 4, **columns)
    for strict, expected in (True, [-2]), (False, [-2, 0]):
        (batch,) = gm.batches([0], 1, times=np.zeros(1, times.dtype)).sample_neighbors(graph, [-1], strict=strict)
        assert [order[edge] for edge in batch.blocks[0].edge_ids] == expected


def test_dates_count_in_utc_and_are_not_compared_with_plain_numbers():
    graph = with_columns([1, 2], [0, 0], 3, time=np.array(["2024-05-01T09", "2024-05-01T11"], "datetime64[us]"))
    noon = pd.Series([pd.Timestamp("2024-05-01 12:00+02:00")])
    for times, edges in (noon, 1), ([noon[0].to_pydatetime().replace(tzinfo=None)], 2), ([noon[0].date()], 0):
        (batch,) = gm.batches([0], 1, times=times).sample_neighbors(graph, [-1])
        assert batch.blocks[0].num_edges == edges
    with pytest.raises(gm.InputError, match="seed 1 has no time"):
        gm.batches([0, 1], 1, times=[noon[0], pd.NaT])
    numbered = with_columns([1], [0], 2, time=[2_000_000_000])
    for batches in gm.batches([0], 1, times=noon), gm.pair_batches(numbered, [0], [1], 1, times=noon):
        with pytest.raises(gm.InputError, match="are numbers, and the seeds' are dates"):
            batches.sample_neighbors(numbered, [1])


def test_an_edge_of_unknown_time_is_never_earlier():
    for times in np.array([-np.nan, 1, np.nan]), np.array(["NaT", 1, "NaT"], "datetime64[us]"):
        graph = with_columns([1, 2, 3], [0, 0, 0], 4, time=times)
        (batch,) = gm.batches([0], 1, times=[9]).sample_neighbors(graph, [-1])
        assert batch.blocks[0].edge_column("time").tolist() == [1]


def test_a_node_has_a_row_for_each_time_and_only_one():
    graph = with_columns([2, 2, 3], [0, 1, 2], 4, time=[1, 1, 5])
    (batch,) = gm.batches([0, 1, 1, 0], 4, times=[4, 9, 4, 4]).sample_neighbors(graph, [-1, -1])
    outer, inner = batch.blocks
    assert list(zip(inner.src_nodes.tolist(), inner.src_times.tolist(), strict=True))[4:] == [(2, 4), (2, 9)]
    assert outer.dst_times[outer.edge_index[1, outer.edge_ids == 2]].tolist() == [9]


@pytest.mark.parametrize("method", [*METHODS, {"temporal": "recent"}], ids=str)
def test_repeated_and_isolated_seeds_and_an_edge_type_with_nothing_sampled(method):
    graph, times = market(), [9] * 3 if "temporal" in method else None
    seeds = gm.batches([2, 11, 2], 3, node_type="item", times=times)
    (batch,) = seeds.sample_neighbors(graph, [3], **method).fetch_by_type("feat")
    block = batch.blocks[0]
    assert block.dst_nodes_of("item").tolist() == [2, 11, 2]
    assert np.bincount(block.relation(SELLS).edge_index[1]).tolist() == [3, 0, 3]
    assert block.relation(FOLLOWS).edge_index.shape == (2, 0)
    assert batch["feat"].keys() == {"user", "item"}
    assert np.array_equal(
        batch["feat"]["user"].tensor(), graph.node_sets["user"].columns["feat"][block.hop.sources("user")]
    )


@pytest.mark.parametrize("method", [*METHODS, {"temporal": "uniform"}], ids=str)
def test_the_same_batches_for_any_threads_and_workers(method):
    random = np.random.default_rng(0)
    ends, values = random.integers(20000, size=(2, 300000)), random.random(300000, np.float32)
    graph, results = with_columns(*ends, 20000, weight=values, time=values), []
    for threads, workers in (1, 0), (3, 0), (2, 2):
        gm.set_threads(threads)
        seeds = gm.pair_batches(graph, *ends[:, :6000], 3000, times=values[:6000] if "temporal" in method else None)
        batches = seeds.sample_negatives(1).sample_neighbors(graph, [8], **method).random_walks(graph, 3, q=2)
        results.append([(b.blocks[0].edge_index.tolist(), b["walks"].tolist()) for b in batches.prefetch(workers)])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("fanout", [3, 150, -1])
def test_the_edge_ids_of_a_plain_sample_are_those_of_its_edges(fanout):
    graph = random_graph(count=30, edges=6000)
    (batch,) = gm.batches(range(30), 30).sample_neighbors(graph, [fanout])
    assert np.array_equal(graph.edges.sources[batch.blocks[0].edge_ids], batch.blocks[0].host.neighbors)


def test_items_find_each_pairs_own_data_and_to_moves_everything():
    graph, (src, dst) = market(), ends_of(market().edge_sets[BUYS])
    pairs = gm.pair_batches(graph, src, dst, 40, edge_type=BUYS, shuffle=True)
    assert all(np.array_equal(dst[batch.items], batch.pairs.targets) for batch in pairs)
    batch = next(iter(pairs.sample_neighbors(graph, [2]).fetch_by_type("feat").fetch("label").to("meta")))
    assert batch.pairs.source_rows.is_meta and batch["feat"]["user"].is_meta and batch["label"].is_meta


def users(**options):
    return gm.batches([0], 1, node_type="user", **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: gm.batches([0], 1).sample_neighbors(g, [2]), "Name one with node_type"),
        (lambda g: gm.batches([12], 1, node_type="item").sample_neighbors(g, [2]), "has no item 12"),
        (lambda g: users().sample_neighbors(g, {"buys": [2]}), "nothing for item:rev_buys:user"),
        (lambda g: users().sample_neighbors(g, {"bys": [2]}), "no edge type 'bys'"),
        (lambda g: users().sample_neighbors(g, [2], weight="wight"), "Did you mean 'weight'"),
        (lambda g: users().sample_neighbors(g, [2], labor=True, replace=True), "not both"),
        (lambda g: users().sample_neighbors(g, [2], temporal="last"), "'uniform' or 'recent'"),
        (lambda g: list(users().sample_neighbors(g, [2], temporal="recent")), "needs the seeds' times"),
        (lambda g: list(gm.batches([0], 1, times=[1]).sample_neighbors(random_graph(), [2])), "has no times"),
        (lambda g: users(times=[np.nan]), "seed 0 has no time"),
        (lambda g: users().sample_negatives(2), "pair_batches"),
        (lambda g: gm.pair_batches(g, [0], [12], 1, edge_type="buys"), "has no item 12"),
        (lambda g: gm.pair_batches(g, [0], [1, 2], 1, edge_type="buys"), "are not pairs"),
        (lambda g: next(iter(users().sample_neighbors(g, [2]))).blocks[0].edge_index, "block.relation"),
        (lambda g: gm.random_walks(g, [0], 3, edge_type="buys"), "joins two node types"),
        (lambda g: gm.random_walks(g, [0], 3, edge_type="follows", p=0), "p=0"),
        (lambda g: gm.random_walks(with_columns([0], [0], 1, w=[-1.0]), [0], 1, weight="w"), "edge 0 .* w -1"),
    ],
)
def test_misuse_is_explained(build, message):
    with pytest.raises(gm.InputError, match=message):
        build(market())


@pytest.mark.parametrize("part", ["offsets", "sources"])
@pytest.mark.parametrize("method", [*METHODS[1:4], {"temporal": "uniform"}], ids=str)
def test_a_corrupt_graph_is_an_error_and_not_a_crash(part, method):
    graph = market()
    edges = graph.edge_sets[FOLLOWS]
    graph.edge_sets[FOLLOWS] = replace(edges, **{part: getattr(edges, part) + (1 << 30)})
    with pytest.raises(gm.InputError, match="is corrupt"):
        list(users(times=[99] if "temporal" in method else None).sample_neighbors(graph, [3], **method))
    with pytest.raises(gm.InputError, match="is corrupt"):
        gm.random_walks(graph, [0], 2, edge_type=FOLLOWS)
