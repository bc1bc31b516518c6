import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphmill as gm
from graphmill.store import Text
from tests.graphs import dense_features, make_graph, random_graph


def contents(batches):
    return [
        [b.seeds.tolist(), *(block.src_nodes[block.edge_index].numpy().tobytes() for block in b.blocks)]
        for b in batches
    ]


def edges_of(block):
    src, dst = block.edge_index
    return Counter(zip(block.src_nodes[src].tolist(), block.dst_nodes[dst].tolist(), strict=True))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_blocks_chain_and_hold_edges_of_the_graph(dtype):
    graph = random_graph(dtype=dtype)
    degrees = np.diff(graph.edges.offsets)
    every = Counter(zip(graph.edges.sources.tolist(), np.repeat(np.arange(60), degrees).tolist(), strict=True))
    for batch in gm.batches(range(60), 16).sample_neighbors(graph, [2, -1, 3]):
        assert torch.equal(batch.blocks[-1].dst_nodes, batch.seeds)
        for block, fanout, inner in zip(batch.blocks, [2, 99, 3], [*batch.blocks[1:], None], strict=True):
            assert torch.equal(block.src_nodes[: block.num_dst], block.dst_nodes)
            assert inner is None or torch.equal(block.dst_nodes, inner.src_nodes)
            assert edges_of(block) <= every
            drawn = np.bincount(block.edge_index[1], minlength=block.num_dst)
            assert drawn.tolist() == np.minimum(degrees[block.dst_nodes.numpy()], fanout).tolist()


def test_the_same_batches_for_any_threads_and_workers():
    graph = random_graph(30_000, 600_000, 1)  # Large enough that a hop is split among threads.
    results = []
    for threads, workers in (1, 0), (2, 0), (7, 0), (2, 1), (2, 3):
        gm.set_threads(threads)
        pipeline = gm.batches(range(8000), 2000, shuffle=True, seed=5).sample_neighbors(graph, [10, 10])
        results.append(contents(pipeline.prefetch(workers)))
    assert all(result == results[0] for result in results)


def test_epochs_differ_cover_every_seed_and_can_be_replayed():
    pipeline = gm.batches(range(50), 8, shuffle=True).sample_neighbors(random_graph(), [2])
    first, second = contents(pipeline), contents(pipeline)
    assert len(first) == len(pipeline) == 7
    assert first != second
    assert sorted(seed for batch in second for seed in batch[0]) == list(range(50))
    assert contents(pipeline.epoch(1, start=3)) == second[3:]
    assert [len(batch.seeds) for batch in gm.batches(range(50), 20, drop_last=True)] == [20, 20]


def test_a_repeated_seed_keeps_its_rows_and_an_isolated_one_gets_no_edge():
    graph = make_graph([1, 2], [0, 0], 4)
    (batch,) = gm.batches([0, 3, 0], 3).sample_neighbors(graph, [5])
    assert batch.blocks[0].src_nodes.tolist() == [0, 3, 0, 1, 2]
    assert batch.blocks[0].edge_index.tolist() == [[3, 4, 3, 4], [0, 0, 2, 2]]


@pytest.mark.parametrize("sparse", [False, True])
def test_fetched_rows_stand_for_their_tensor(sparse):
    graph = random_graph(sparse=sparse)
    graph.columns.update(name=Text.of(f"n{node}" for node in range(60)), year=np.arange(2000, 2060))
    pipeline = gm.batches([7, 3], 2).sample_neighbors(graph, [3, 3]).fetch("feat", "label", "year")
    (batch,) = pipeline.fetch("name", for_seeds=True).to("cpu")
    nodes, rows = batch.blocks[0].src_nodes, batch["feat"]
    expected = dense_features(graph)[nodes]
    assert rows.shape == expected.shape
    for use in F.relu, lambda x: 1 - x * 2, lambda x: x[1:].sum(0), lambda x: torch.cat([x, x]), torch.nn.Linear(21, 2):
        assert torch.equal(use(rows), use(expected))
    assert batch["label"].tolist() == graph.columns["label"].codes[[7, 3]].tolist()
    assert torch.equal(batch["year"], nodes + 2000)
    assert batch["name"] == ["n7", "n3"]


def test_to_moves_what_the_batch_holds():
    (batch,) = gm.batches([1], 1).sample_neighbors(random_graph(), [3]).fetch("feat", "label").to("meta")
    assert all(x.is_meta for x in (batch.seeds, batch["feat"], batch["label"], batch.blocks[0].edge_index))


def test_own_stages_run_where_they_stand():
    def note(name):
        return lambda batch: batch.data.update({name: threading.current_thread()})

    pipeline = gm.batches(range(20), 4).map(lambda batch: replace(batch, seeds=batch.seeds + 1))
    pipeline = pipeline.sample_neighbors(random_graph(), [2]).map(note("early")).prefetch(2).map(note("late"))
    batches = list(pipeline)
    assert [batch.blocks[0].dst_nodes[0] for batch in batches] == [1, 5, 9, 13, 17]
    assert all(batch["early"] is not batch["late"] is threading.current_thread() for batch in batches)


def test_a_workers_error_reaches_the_loop_and_no_worker_outlives_it():
    with pytest.raises(ZeroDivisionError):
        list(gm.batches(range(99), 1).map(lambda batch: batch.data.update(x=1 / (batch.step - 5))).prefetch(2))
    for _ in gm.batches(range(99), 1).prefetch(2):
        break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("graphmill-worker")]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda graph: gm.batches([60], 1).sample_neighbors(graph, [1]), "no node 60"),
        (lambda graph: gm.batches([-1], 1).fetch("feat", graph=graph), "no node -1"),
        (lambda graph: gm.batches([0.5], 1), "node numbers"),
        (lambda graph: gm.batches([0], 0), "batch size"),
        (lambda graph: gm.batches([0], 1).sample_neighbors(graph, "10,10"), "not a fanout"),
        (lambda graph: gm.batches([0], 1).sample_neighbors(graph, [-2]), "not a fanout"),
        (lambda graph: gm.batches([0], 1).fetch("feat"), "does not know the graph"),
        (lambda graph: gm.batches([0], 1).fetch("feet", graph=graph), "Did you mean 'feat'"),
    ],
)
def test_misuse_is_explained(build, message):
    with pytest.raises(gm.InputError, match=message):
        list(build(random_graph()))


@pytest.mark.parametrize("part", ["sources", "offsets", "feature indices"])
def test_a_corrupt_graph_is_an_error_and_not_a_crash(part):
    graph = random_graph(sparse=True)
    {"sources": graph.edges.sources, "offsets": graph.edges.offsets}.get(part, graph.columns["feat"].indices)[3] = 2**30
    model = gm.nn.GCN(21, 4, 3, layers=1)
    with pytest.raises(gm.InputError, match="is corrupt"):
        for batch in gm.batches(range(60), 60).sample_neighbors(graph, [-1]).fetch("feat"):
            model(batch.blocks, batch["feat"])
    with pytest.raises(gm.InputError, match="is corrupt"):
        gm.infer(model, graph)
