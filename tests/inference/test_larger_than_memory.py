"""Narrow features, and features on disk, give what plain ones in memory do."""

import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch.testing import assert_close

import graphmill as gm
from graphmill.inference import typed as typed_layerwise
from graphmill.kernels.cpu.sparse import Csr, multiply
from graphmill.sampling.packed_rows import read_packed
from graphmill.store import PackedMatrix
from graphmill.store.on_disk import budget_of
from graphmill.store.row_file import RowFile
from graphmill.support.memory import ResidentMemory
from tests.graphs import learnable_graph, make_graph, random_graph
from tests.typed_graphs import market

ELEMENTS = ["float32", "float16", "bfloat16", "int8"]
pytestmark = pytest.mark.usefixtures("small_is_large")


@pytest.fixture
def sweeps(monkeypatch):
    """The number of rows in each pass through a file. The process seems to take nothing, so a small limit has room."""
    seen, sweep = [], RowFile.sweep
    monkeypatch.setattr(RowFile, "sweep", lambda file, rows: seen.append(len(rows)) or sweep(file, rows))
    for module in "budget", "on_disk":
        monkeypatch.setattr(f"graphmill.store.{module}.resident_memory", lambda: ResidentMemory(0, 0))
    return seen


def on_disk(path, memory=1 << 30, **options):
    graph = gm.open(path, memory=1, **options)
    budget_of(graph).memory = memory
    return graph


def widened(graph):
    return replace(
        graph,
        node_sets={"node": replace(graph.nodes, columns=graph.columns | {"feat": np.array(graph.columns["feat"])})},
    )


def steps(model, graph, workers=0, **method):
    """Each batch's output and gradients."""
    torch.manual_seed(0)
    results, seeds = [], gm.batches(range(graph.num_nodes), 8, shuffle=True)
    for batch in seeds.sample_neighbors(graph, [3, 3], **method).fetch("feat").prefetch(workers):
        out = model(batch.blocks, batch["feat"])
        results.append([out.detach(), *torch.autograd.grad(out.square().sum(), list(model.parameters()))])
    return results


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_the_kernel_widens_every_finite_half(element):
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    bits = bits[bits.view(getattr(torch, element)).isfinite()].view(-1, 32)
    table = PackedMatrix(bits.numpy().view("f2" if element == "float16" else "u2"), element)
    assert np.array_equal(read_packed(table, [[np.arange(len(bits))]])[0], bits.view(getattr(torch, element)).float())


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("width", [1, 13, 32, 100])
def test_sums_of_packed_rows(tmp_path, monkeypatch, element, width):
    monkeypatch.setattr("graphmill.sampling.packed_rows._MOST_ENTRIES", 3000)
    random = np.random.default_rng(width)
    features, offsets = (
        random.standard_normal((5000, width), np.float32),
        np.cumsum([0, 0, *random.integers(30, size=700), 0]),
    )
    make_graph([0], [0], 5000, feat=features).save(tmp_path / "store", feature_type=element)
    table, indices = (
        on_disk(tmp_path / "store").columns["feat"],
        random.integers(5000, size=offsets[-1], dtype=np.int32),
    )
    for weights in None, random.random(len(indices), np.float32):
        matrix, own = Csr(offsets, indices, weights), indices[: len(offsets) - 1]
        expected = np.hstack([table[own], multiply(matrix, np.array(table))])
        assert np.array_equal(read_packed(replace(table, file=None), [[own, matrix]])[0], expected)
        results = []
        for threads, hot in (1, []), (3, range(7, 5000, 3)), (2, range(5000)):
            gm.set_threads(threads)
            table.file.keep(np.array(hot, np.int64))
            results.append(read_packed(table, [[own[:0]], [own, matrix]])[1])
        assert_close(results[0], expected)
        assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("kind", "options", "element"),
    [
        ("GraphSAGE", {}, "float32"),
        ("GraphSAGE", {"scaling": "standard"}, "int8"),
        ("GraphSAGE", {"scaling": "rows", "aggregation": "sum"}, "float16"),
        ("GraphSAGE", {"aggregation": "max"}, "bfloat16"),
        ("GraphSAGE", {"input_dropout": 0.3, "scaling": "rows"}, "int8"),
        ("GCN", {"scaling": "standard"}, "float32"),
        ("GIN", {}, "int8"),
        ("GAT", {}, "float16"),
    ],
    ids=str,
)
def test_models_train_and_infer_as_in_memory(tmp_path, sweeps, kind, options, element):
    random_graph().save(tmp_path / "store", feature_type=element)
    mapped, model = gm.open(tmp_path / "store"), getattr(gm.nn, kind)(21, 8, 3, layers=2, **options)
    plain, stored = widened(mapped), on_disk(tmp_path / "store", direct_io=True)
    model.scaler.fit(stored.columns["feat"])
    for graph in mapped, stored:
        assert_close(steps(model, graph), steps(model, plain), rtol=1e-3, atol=1e-4)
        for memory in None, 2000:
            assert_close(gm.infer(model, graph, memory=memory), gm.infer(model, plain), rtol=1e-4, atol=1e-4)


def test_one_pass_serves_the_batches_that_fit_and_the_results_do_not_depend_on_it(tmp_path, sweeps):
    random_graph(count=400, edges=4000).save(tmp_path / "store")
    model, results, passes = gm.nn.GraphSAGE(21, 8, 3, layers=2), [], []
    for memory, cache, workers in (1, 0, 0), (70_000, 0, 0), (80_000, 9000, 2), (1 << 30, 0, 0):
        sweeps.clear()
        results.append(steps(model, graph := on_disk(tmp_path / "store", memory, cache=cache), workers))
        passes.append(len(sweeps))
        if cache:
            hot, degrees = graph.columns["feat"].file.hot, np.bincount(graph.edges.sources, minlength=400)
            assert len(hot) == cache // (84 + 8) and degrees[hot].min() >= np.delete(degrees, hot).max()
    assert passes[0] == 50 and 8 < passes[1] < 18 and passes[3] == 3  # The first batch is served alone.
    for result in results:
        assert_close(result, results[0], rtol=0, atol=0)


def test_a_later_batchs_error_waits_for_its_turn_and_a_kept_batch_can_still_be_read(tmp_path, sweeps):
    random_graph().save(tmp_path / "store")
    graph, kept = on_disk(tmp_path / "store", cache=0), []
    batches = (
        gm.batches(range(60), 6)
        .sample_neighbors(graph, [2])
        .fetch("feat")
        .map(lambda b: b if 1 / (b.step - 5) else None)
    )
    with pytest.raises(ZeroDivisionError):
        for batch in batches:
            kept.append(batch)
            assert batch.step == 3 or len(batch["feat"].tensor())
    assert len(kept) == 5 and len(sweeps) == 2
    for batch in kept:
        assert batch.data.keys() == {"feat"}
        assert np.array_equal(batch["feat"].tensor(), random_graph().columns["feat"][batch.blocks[0].src_nodes])


def test_the_room_is_what_the_steps_were_seen_to_leave(tmp_path, monkeypatch):
    random_graph().save(tmp_path / "store")
    graph, memory = on_disk(tmp_path / "store", 10_000, cache=0), [ResidentMemory(1000, 1000)]
    monkeypatch.setattr("graphmill.store.budget.resident_memory", lambda: memory[0])
    budget, file = budget_of(graph), graph.columns["feat"].file

    def room_after(before, after):
        memory[0] = before
        budget.before_step()
        budget.zeros((10, 10))
        memory[0] = after
        budget.after_step()
        return budget.room(file, 400, 5)

    assert budget.room(file, 400, 5) == 0
    assert room_after(ResidentMemory(1000, 1000), ResidentMemory(2000, 3400)) == 9300 - 3000
    assert (
        room_after(ResidentMemory(2000, 9900), ResidentMemory(2000, 9900)) == 9300 - 3000
    )  # The peak of an inference between.
    assert room_after(ResidentMemory(2000, 9900), ResidentMemory(5000, 9900)) == 9300 - 5000


@pytest.mark.parametrize(("batch_rows", "cached"), [(1, True), (100, False)])
def test_hot_rows_are_kept_unless_a_pass_reads_through_them_anyway(tmp_path, sweeps, batch_rows, cached):
    random_graph(count=4000, edges=9000).save(tmp_path / "store")
    graph = on_disk(tmp_path / "store", 100_000)
    budget, file = budget_of(graph), graph.columns["feat"].file
    budget.after_step()
    budget.room(file, 9000, batch_rows)
    assert bool(len(file.hot)) == cached


def test_typed_layers_read_tables_on_disk(tmp_path, sweeps):
    market().save(tmp_path / "store")
    model, outputs = gm.nn.TypedGraphSAGE(market(), {"user": 7, "item": 40, "shop": 2}, 8, 3, dropout=0), []
    for graph in market(), on_disk(tmp_path / "store", cache=0):
        seeds = gm.batches(range(20), 4, node_type="user").sample_neighbors(graph, [-1, -1]).fetch_by_type("feat")
        rows = [
            model(b.blocks, b["feat"] | {"shop": torch.ones(len(b.blocks[0].src_nodes_of("shop")), 2)})["user"]
            for b in seeds
        ]
        outputs.append([rows, gm.infer_by_type(model, graph, {"shop": torch.ones(3, 2)})])
    assert_close(*outputs)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "rgcn", "bases": 2, "learn_rows": "all"},
        {"model": "sage", "edge_weights": True, "norm": "layer", "residual": True, "fanout": [2, 2, 2]},
        {"model": "gatv2", "task": "link", "edge_type": "buys", "split": "random"},
    ],
    ids=lambda settings: settings["model"],
)
def test_typed_inference_under_a_limit_goes_piece_by_piece(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(typed_layerwise, "_LEAST_PIECE_BYTES", 9000)
    monkeypatch.setattr(typed_layerwise, "range_hop", hops := Mock(wraps=typed_layerwise.range_hop))
    monkeypatch.setattr("graphmill.store.arrays._WINDOW_BYTES", 200)
    graph = market()
    graph.node_sets["user"].splits.update(train=np.arange(10), valid=np.arange(10, 15), test=np.arange(15, 20))
    graph.save(store := tmp_path / "store")
    options = {"hidden": 8, "max_steps": 1, "fanout": [2, 2]} | settings
    limited = gm.train(store, run := tmp_path / "run", memory=100, **options)
    assert limited["test_loss"] == pytest.approx(gm.train(store, run, resume=True, max_steps=1)["test_loss"], rel=1e-4)
    tables = []
    for limit in None, 100:
        gm.predict(run, out := tmp_path / f"{limit}.parquet", embeddings=True, memory=limit)
        tables.append(np.array(pq.read_table(out)["embedding"].to_pylist()))
    assert_close(*tables, rtol=1e-4, atol=1e-5)
    assert any(call.args[3] > 0 for call in hops.call_args_list)  # A piece began in the midst of a type.


@pytest.mark.parametrize("flags", [["--scaling", "standard"], ["--task", "link"], ["--model", "graphsage_cv"]], ids=str)
def test_the_commands_give_the_same_under_a_limit(cli, tmp_path, flags):
    learnable_graph().save(tmp_path / "store", feature_type="int8")
    widened(gm.open(tmp_path / "store")).save(tmp_path / "plain")
    results, tables = [], []
    for name, limit in ("plain", []), ("store", ["--memory", "20K", "--direct-io"]):
        run, out = tmp_path / f"{name}.run", tmp_path / f"{name}.parquet"
        outcome = cli(
            "gnn", "train", tmp_path / name, "--out", run, "--max-steps", 4, "--hidden", 16, *flags, *limit, "--json"
        )
        assert ("stay on disk" in outcome.stderr) == (bool(limit) and "graphsage_cv" not in flags)
        results.append(outcome.json["loss"])
        assert cli("gnn", "predict", run, "--out", out, "--embeddings", *limit).status == 0
        tables.append(np.array(pq.read_table(out)["embedding"].to_pylist()))
    assert results[0] == pytest.approx(results[1], rel=1e-4)
    assert_close(*tables, rtol=1e-3, atol=1e-3)
    assert "together with --memory" in cli("gnn", "predict", run, "--out", out, "--force", "--direct-io").error


PROGRAM = """
import sys, graphmill as gm
from graphmill.support.memory import resident_memory
store, run, out = sys.argv[1:]
gm.train("small", "warm", max_steps=2), gm.predict("warm", "warm.csv")
limit = resident_memory().peak + (200 << 20)
gm.train(store, run, max_steps=12, batch_size=256, fanout=[10, 10], hidden=32, scaling="standard", memory=limit)
gm.predict(run, out, memory=limit)
print(resident_memory().peak / limit)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's resident memory")
def test_a_real_process_stays_under_a_limit_that_its_features_would_break(cli, tmp_path):
    learnable_graph().save(tmp_path / "small")
    graph = learnable_graph(40_000)
    features = np.lib.stride_tricks.as_strided(
        np.random.default_rng(0).random(44_000, np.float32), (40_000, 3000), (4, 4)
    )
    graph.columns["feat"] = features  # 460 MiB
    graph.save(tmp_path / "store")
    command = [sys.executable, "-c", PROGRAM, "store", "run", "out.parquet"]
    assert float(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout) <= 1
    assert pq.read_metadata(tmp_path / "out.parquet").num_rows == 40_000
    (stored,) = (tmp_path / "store").glob("*/node.feat.npy")
    stored.unlink()
