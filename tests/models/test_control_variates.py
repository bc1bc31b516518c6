import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pyarrow import parquet

import graphmill as gm
from graphmill.layers import row_ops
from graphmill.layers.means import HistoryLayer
from graphmill.runtime.run_folder import RunFolder
from tests.graphs import dense_features, learnable_graph, make_graph, random_graph

MODELS = {"gcn_ns": gm.nn.SampledGCN, "gcn_cv": gm.nn.ControlVariateGCN, "graphsage_cv": gm.nn.ControlVariateSAGE}
QUICK = "--num-neighbors", 1, "--n-layers", 2, "--batch-size", 64, "--self-loop"  # five steps an epoch


def new_model(name, graph, **options):
    torch.manual_seed(0)
    model = MODELS[name](graph.columns["feat"].shape[1], 8, 3, **{"dropout": 0} | options)
    for parameter in model.parameters():  # So that no bias is zero, and no gain is one.
        parameter.data += 0.2 * torch.randn_like(parameter)
    if name != "gcn_ns":
        model.prepare(graph)
    return model


def sampled(graph, seeds, fanout, step=0):
    return next(gm.batches(seeds, len(seeds)).sample_neighbors(graph, fanout).fetch("feat").epoch(step))


def edge_counts(graph, block=None):
    """[nodes, nodes]: how often the row's node reads the column's."""
    counts = np.zeros((graph.num_nodes,) * 2, np.float32)
    targets, edges = np.arange(graph.num_nodes), graph.edges
    if block:
        np.add.at(counts, (block.dst_nodes[block.edge_index[1]], block.src_nodes[block.edge_index[0]]), 1)
    else:
        np.add.at(counts, (np.repeat(targets, np.diff(edges.offsets)), edges.sources), 1)
    return torch.from_numpy(counts)


def reference(name, model, graph, loop, blocks=None, history=None):
    """The models' formulas with dense matrices, for all nodes: (the logits, each layer's input)."""
    whole, own = edge_counts(graph), torch.eye(graph.num_nodes)
    degree, count = whole.sum(1, keepdim=True), len(model.layers)
    blocks = [None] * (count - len(blocks or [])) + (blocks or [])
    h, inputs = model.scaler(dense_features(graph)), []
    for at, (layer, block) in enumerate(zip(model.layers, blocks, strict=True)):
        inputs.append(h)
        sample = edge_counts(graph, block)
        sample = sample * degree / sample.sum(1, keepdim=True).clamp(min=1)
        g = torch.from_numpy(history[at - 1]) if history and at else torch.zeros_like(h)
        kept = 1 - own if name == "graphsage_cv" and at else 1
        mean = (sample * kept @ (h - g) + whole * kept @ g + loop * own * kept @ h) / (degree + loop).clamp(min=1)
        z = mean @ layer.weight + layer.bias
        if name == "graphsage_cv":
            z = layer.norm(z + h @ layer.weight_self).relu() @ layer.second_weight + layer.second_bias
            h = z if at == count - 1 else layer.second_norm(z).relu()
        else:
            h = z if at == count - 1 else torch.cat([z, z.relu()], 1) if at == count - 2 else z.relu()
    return h, inputs


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("sparse", "loop", "layers", "fanout"), [(0, 0, 2, 1), (1, 1, 2, 2), (0, 1, 3, 3), (1, 0, 3, 0)]
)
def test_a_training_pass_follows_the_formulas_and_so_do_its_gradients_and_history(name, sparse, loop, layers, fanout):
    graph, seeds = random_graph(sparse=sparse), np.arange(50, 60)  # The last four have no edge.
    model = new_model(name, graph, layers=layers, self_loop=loop, scaling="rows" if loop else "none")
    history = [] if name == "gcn_ns" else model.history
    for table in history:
        table[:] = np.random.default_rng(0).standard_normal(table.shape)
    before = copy.deepcopy(history)
    batch = sampled(graph, seeds, [fanout] * (len(history) or layers))
    ours = model(batch.blocks, batch["feat"])
    expected, inputs = reference(name, model, graph, loop, batch.blocks, before)
    torch.testing.assert_close(ours, expected[seeds], atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(out.square().sum(), model.parameters()) for out in (ours, expected[seeds])]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    if history:
        np.testing.assert_array_equal(history[0], before[0])
        model.update_history()
        for table, old, block, h in zip(history, before, batch.blocks, inputs[1:], strict=True):
            old[block.src_nodes] = h[block.src_nodes].detach()
            np.testing.assert_allclose(table, old, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("sparse", "loop", "width"), [(0, 0, 5), (0, 1, 21), (1, 1, 21)])
def test_every_way_to_evaluate_is_exact_and_reads_no_history(name, sparse, loop, width):
    graph = random_graph(width=width, sparse=sparse)
    model = new_model(name, graph, layers=3, self_loop=loop, dropout=0.5, scaling="standard")
    expected = reference(name, model, graph, loop)[0].detach()
    batch = sampled(graph, np.arange(60), [-1] * (3 if name == "gcn_ns" else 2))
    outputs = [gm.infer(model, graph), gm.infer(model, graph, memory=1000), model.eval()(batch.blocks, batch["feat"])]
    outputs.append(gm.infer(copy.deepcopy(model).double(), graph).float())
    for output in outputs:
        torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)


def test_the_error_falls_to_zero_as_history_catches_up_and_plain_samplings_does_not():
    graph, seeds = learnable_graph(100), np.arange(100)
    errors = {}
    for name in MODELS:
        model = new_model(name, graph, layers=3)
        exact, errors[name] = gm.infer(model, graph), []
        with torch.no_grad():
            for step in range(40):  # Each updates from a few seeds, so that the history fills by degrees.
                fanout = [-1, 1, 1] if name == "gcn_ns" else [1, 1]
                batch = sampled(graph, seeds, fanout, step)
                errors[name].append(float((model(batch.blocks, batch["feat"]) - exact).abs().mean()))
                if name != "gcn_ns":
                    batch = sampled(graph, seeds[step % 10 :: 10], fanout, step)
                    model(batch.blocks, batch["feat"])
                    model.update_history()
    for name in "gcn_cv", "graphsage_cv":
        first, midway, last = (errors[name][step] for step in (0, 10, -1))
        assert first > 0.05 and last < midway < first / 2 and last < 1e-6
    assert errors["gcn_ns"][0] == pytest.approx(errors["gcn_cv"][0], rel=1e-3)  # An empty history is plain sampling.
    assert min(errors["gcn_ns"]) > errors["gcn_cv"][0] / 2


def test_dropout_follows_the_mean_in_gcn_cv_and_comes_before_it_in_gcn_ns():
    graph = make_graph(range(1, 41), [0] * 40, 41)
    (block,) = next(iter(gm.batches([0], 1).sample_neighbors(graph, [-1]))).blocks
    values = {}
    for kind in HistoryLayer, gm.nn.SampledGCN.layer_type:
        layer = kind(64, 64, input_dropout=0.5)
        layer.weight.data = torch.eye(64)
        values[kind] = layer(block, torch.ones(41, 64)).detach().round(decimals=4).unique().tolist()
    after, before = values.values()
    assert after == [0, 2] and len(before) > 2 and 0 < min(before) < max(before) < 2


def test_layer_norm_agrees_with_pytorchs_even_on_a_constant_row():
    x, gain = torch.randn(9, 37).index_fill(0, torch.tensor(3), 2).requires_grad_(), torch.randn(37).requires_grad_()
    outputs, weights = [row_ops.layer_norm(x, gain), F.layer_norm(x, [37], gain)], torch.randn(9, 37)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*[torch.autograd.grad(out, [x, gain], weights) for out in outputs], atol=1e-3, rtol=1e-4)


def test_misuse_and_a_corrupt_graph_are_errors():
    graph = random_graph()
    model, batch = gm.nn.ControlVariateGCN(21, 8, 3), sampled(graph, [0, 1], [1])
    with pytest.raises(gm.InputError, match=r"prepare\(graph\)"):
        model(batch.blocks, batch["feat"])
    with pytest.raises(gm.InputError, match=r"graphmill\.attach"):
        model.prepare(graph, workers=2)
    model.prepare(graph)
    other = sampled(random_graph(seed=1), [0, 1], [1])
    for blocks, x in (batch.blocks, batch["feat"] * 2), (other.blocks, other["feat"]):
        with pytest.raises(gm.InputError, match="prepared with"):
            model(blocks, x)
    with pytest.raises(gm.InputError, match="first layer is precomputed"):
        model(batch.blocks * 2, batch["feat"])
    graph.edges.sources[0] = 10**9
    with pytest.raises(gm.InputError, match="corrupt"):
        model(batch.blocks, batch["feat"])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("stores") / "learnable"
    learnable_graph().save(path)
    return path


@pytest.fixture
def train(cli, store, tmp_path):
    return lambda name, *flags: cli("gnn", "train", "--out", tmp_path / name, "--json", store, *flags)


def checkpoint_arrays(run):
    checkpoint = RunFolder(run).read_checkpoint()
    return checkpoint.weights | checkpoint.optimizer


@pytest.mark.parametrize("name", MODELS)
def test_each_model_has_dgls_defaults_learns_and_predicts(train, cli, store, tmp_path, name):
    result = train("run", "--model", name, "--threads", 1).json
    dgl = {"dropout": 0.5, "lr": 0.03, "epochs": 200, "batch_size": 1000, "test_batch_size": 1000, "hidden": 16}
    dgl |= {"fanout": [3, 3] if name == "gcn_ns" else [3], "self_loop": False, "weight_decay": 5e-4}
    assert result["settings"].items() >= dgl.items() and result["epochs"] == 200 and result["test_accuracy"] > 0.9
    best = json.loads((tmp_path / "run/log.jsonl").read_text().splitlines()[result["best_epoch"] - 1])
    assert best["valid_loss"] == pytest.approx(result["valid_loss"], rel=1e-3)
    assert cli("gnn", "predict", tmp_path / "run", "--out", tmp_path / "p.parquet", "--embeddings").status == 0
    table, graph = parquet.read_table(tmp_path / "p.parquet"), gm.open(store)
    right = np.array(table["prediction"]) == np.array(["ant", "bee", "cat"])[graph.columns["label"].codes]
    assert right[graph.splits["test"]].mean() == result["test_accuracy"]
    assert len(table["embedding"][0]) == (16 if name == "graphsage_cv" else 32)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model gcn_cv --n-layers 2 --num-neighbors 4 --n_hidden 5", {"fanout": [4, 4], "hidden": 5}),
        ("--model gcn_ns --n-layers 2 --dropout 0.1", {"fanout": [3, 3, 3], "input_dropout": 0.1}),
        ("--model graphsage_cv --num-neighbors -1 --test-batch-size 7", {"fanout": [-1], "test_batch_size": 7}),
        ("--model sage --n-layers 2 --num-neighbors 4 --num-feats 12 --num-gpus 1", {"fanout": [4, 4, 4]}),
    ],
)
def test_dgls_flags(train, flags, expected):
    for again in [], ["--resume"]:
        result = train("run", "--n-epochs", 1, *flags.split(), *again).json
        assert result["settings"].items() >= expected.items() and result["epochs"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-feats 100", "has 12 features, and --num-feats says 100"),
        ("--fanout 2 --num-neighbors 2", "Give either"),
        ("--model gcn_cv --n-layers 0", "gcn_cv cannot have 0 hidden layers"),
        ("--graph-name g", "Leave one out"),
    ],
)
def test_flags_that_cannot_be_used_leave_no_run(train, tmp_path, flags, message):
    assert message in train("run", *flags.split()).error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", MODELS)
def test_a_resumed_run_ends_as_an_unbroken_one_whatever_the_threads(train, tmp_path, name):
    train("whole", "--model", name, *QUICK, "--epochs", 3, "--threads", 1)
    train("parts", "--model", name, *QUICK, "--max-steps", 7, "--threads", 3, "--num-workers", 2)
    assert "was started with --fanout" in train("parts", "--resume", "--num-neighbors", 2).error
    train("parts", "--resume", "--epochs", 3)
    whole, parts = checkpoint_arrays(tmp_path / "whole"), checkpoint_arrays(tmp_path / "parts")
    np.testing.assert_equal(parts, whole)
    assert name == "gcn_ns" or whole["extra/history.2"].any()


def test_two_ranks_reach_the_history_and_the_weights_of_one(train, tmp_path, monkeypatch):
    flags = "--model", "graphsage_cv", *QUICK, "--batch-size", 299, "--lr", 0.003  # The last batch leaves a rank none.
    train("one", *flags, "--epochs", 4, "--threads", 1)
    train("two", *flags, "--epochs", 2, "--procs", 2)
    # With no shared memory in common they are as on two machines, and send each other their rows.
    monkeypatch.setenv("GRAPHMILL_SHM_DIR", str(tmp_path / "none"))
    assert train("two", "--resume", "--epochs", 4, "--procs", 2).json["steps"] == 8
    one, two = checkpoint_arrays(tmp_path / "one"), checkpoint_arrays(tmp_path / "two")
    for key in one:
        np.testing.assert_allclose(two[key], one[key], atol=1e-4, err_msg=key)


def test_a_history_that_cannot_be_had_leaves_the_run_that_was_there(tmp_path, monkeypatch):
    def refuse(*_):
        raise gm.InputError("too little shared memory")

    learnable_graph().save(tmp_path / "store")
    gm.train(tmp_path / "store", tmp_path / "run", model="gcn_cv", epochs=1)
    before = (tmp_path / "run/model.safetensors").read_bytes()
    monkeypatch.setattr("graphmill.strategies.gnn.control_variates.machine_group", refuse)
    with pytest.raises(gm.InputError, match="too little"):
        gm.train(tmp_path / "store", tmp_path / "run", model="gcn_cv", epochs=1, force=True)
    assert (tmp_path / "run/model.safetensors").read_bytes() == before
