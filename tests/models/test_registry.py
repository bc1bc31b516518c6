"""Models from outside the package: found by name, trained, predicted from and served."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import graphmill as gm
from graphmill.models import registry
from graphmill.runtime.run_folder import RunFolder
from tests.graphs import dense_features, learnable_graph, whole_graph_layer
from tests.serving import serving

MODELS = Path(__file__).parents[2] / "examples/models"
NETWORK, ESTIMATOR = MODELS / "jumping_knowledge.py", MODELS / "neighbor_ridge.py"


@pytest.fixture(autouse=True)
def _nothing_is_registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_files", {})


@pytest.fixture
def store(tmp_path):
    learnable_graph().save(tmp_path / "store")
    return tmp_path / "store"


def predicted(run):
    gm.predict(run, out := Path(run) / "all.parquet", force=True)
    return pq.read_table(out).to_pydict()


def test_a_network_predicts_its_formula_and_is_served_and_reported(store, tmp_path, cli):
    runpy.run_path(str(NETWORK))
    results = gm.train(store, run := tmp_path / "run", model="jknet", hidden=16, epochs=30)
    graph, network = gm.open(store), gm.load_model(run)
    outputs = [network.inputs[0].scaler(dense_features(graph))]
    for layer in network.body.layers:
        outputs.append(whole_graph_layer(layer, graph, outputs[-1]))
    logits = network.head(network.body.mix(torch.cat(outputs[1:], 1)), np.empty(0, np.int32)).detach()
    table, test = predicted(run), graph.splits["test"]
    assert table["score"] == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-4)
    assert results["test_accuracy"] == (logits.argmax(1).numpy() == graph.columns["label"].codes)[test].mean() > 0.95
    with serving(run) as client:
        rows = client.ask("predict", ids=[7, 3])["predictions"]
        assert [row["score"] for row in rows] == pytest.approx([table["score"][7], table["score"][3]])
        assert "knows only its graph's ids" in client.refusal("predict", nodes=[{"features": [0] * 12}])
    assert cli("report", run).status == 0 and "jknet" in (run / "report.html").read_text()


def test_an_estimator_is_fitted_once_on_the_training_labels(store, tmp_path):
    runpy.run_path(str(ESTIMATOR))
    results = gm.train(store, run := tmp_path / "run", model="ridge", fanout=[-1])
    graph = gm.open(store)
    x, edges, train = graph.columns["feat"].astype(np.float64), graph.edges, graph.splits["train"]
    means = [x[own].mean(0) if len(own) else 0 * x[0] for own in np.split(edges.sources, edges.offsets[1:-1])]
    inputs, codes = np.hstack([x, means, np.ones((len(x), 1))]), graph.columns["label"].codes
    weight = np.linalg.solve(inputs[train].T @ inputs[train] + np.eye(25), inputs[train].T @ np.eye(3)[codes[train]])
    np.testing.assert_allclose(gm.load_model(run).state["weight"], weight, atol=1e-5)
    assert (results["steps"], results["test_accuracy"]) == (
        1,
        ((inputs @ weight).argmax(1) == codes)[graph.splits["test"]].mean(),
    )
    expected = [("ant", "bee", "cat")[code] for code in (inputs @ weight).argmax(1)]
    assert predicted(run)["prediction"] == expected
    assert gm.train(store, run, resume=True)["test_loss"] == results["test_loss"]
    with pytest.raises(gm.InputError, match="--epochs 5: --model ridge has no such option"):
        gm.train(store, run, resume=True, epochs=5)
    with serving(run) as client:
        assert client.ask("predict", ids=[9])["predictions"][0]["prediction"] == expected[9]


def test_an_estimator_sees_only_each_nodes_past(tmp_path, cli):
    runpy.run_path(str(ESTIMATOR))
    nodes = "".join(f"{node},{node % 7},{10 + node},{node % 2}\n" for node in range(60))
    (tmp_path / "nodes.csv").write_text(f"id,x,time,label\n{nodes}")
    scores = []
    for name, later in ("plain", ""), ("more", "".join(f"{node % 2},{node},99\n" for node in range(60))):
        earlier = "".join(f"{node // 2},{node},{9 + node}\n" for node in range(1, 60))
        (tmp_path / "edges.csv").write_text(f"src,dst,time\n{earlier}{later}")
        files = "--edges", tmp_path / "edges.csv", "--nodes", tmp_path / "nodes.csv"
        assert cli("import", tmp_path / name, *files, "--time", "time", "--node-time", "time").status == 0
        gm.train(tmp_path / name, tmp_path / f"{name}-run", model="ridge")
        scores.append(predicted(tmp_path / f"{name}-run")["score"])
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)


def test_a_typed_module_gets_dicts(shop, tmp_path):
    @gm.register_model("one_hop")
    class OneHop(torch.nn.Module):
        typed = True

        def __init__(self, edge_types, widths, hidden, out_features):
            super().__init__()
            self.layer = gm.nn.TypedSAGEConv(edge_types, widths, out_features)

        def forward(self, blocks, x):
            return self.layer(blocks[0], x)

    own, built_in = (
        gm.train(shop["two-sided"], tmp_path / name, task="link", model=name, fanout=[3], max_steps=3)
        for name in ("one_hop", "sage")
    )
    assert own["test_mrr"] == pytest.approx(built_in["test_mrr"]) and own["loss"] == pytest.approx(built_in["loss"])


def test_an_estimator_has_no_embeddings_of_other_types(shop, tmp_path):
    @gm.register_model("constant")
    class Constant(gm.Estimator):
        def fit(self, source, nodes, labels):
            self.state["logits"] = np.zeros(self.outputs)

        def logits(self, source, nodes):
            return np.tile(self.state["logits"], (len(nodes), 1))

    gm.train(shop["typed"], run := tmp_path / "run", model="constant")
    with pytest.raises(gm.InputError, match="gives no embeddings of 'item'"):
        gm.predict(run, tmp_path / "out.csv", embeddings=True, node_type="item")


def test_ranks_find_a_module_beside_the_script(store, tmp_path, monkeypatch, fresh_ranks):
    (tmp_path / "beside.py").write_text(ESTIMATOR.read_text())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("graphmill.support.threads._chosen", None)
    runpy.run_module("beside", run_name="beside")
    two, one = (gm.train(store, tmp_path / f"run-{procs}", model="ridge", procs=procs) for procs in (2, 1))
    assert two["ranks"] == 2 and two["test_loss"] == pytest.approx(one["test_loss"])


def test_an_entry_point_is_found_and_a_run_never_names_code(store, tmp_path, monkeypatch, cli):
    (info := tmp_path / "site/own-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: own\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[graphmill.models]\ninstalled = own_models:JumpingKnowledge\n")
    (info.parent / "own_models.py").write_text(NETWORK.read_text().replace('@gm.register_model("jknet")', ""))
    with monkeypatch.context() as patch:
        patch.syspath_prepend(info.parent)
        run = tmp_path / "run"
        assert cli("gnn", "train", store, "--out", run, "--model", "installed", "--epochs", 1).status == 0
    registry._registered.clear()
    del sys.modules["own_models"]
    record = json.loads((run / "run.json").read_text())
    assert "own_models" not in json.dumps(record)
    (trap := tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "installed", "trap", "trap:Model", str(trap):
        changed = RunFolder(run).read_record()
        changed.settings["model"] = name
        RunFolder(run).write_record(changed)
        error = cli("gnn", "predict", run, "--out", tmp_path / "out.csv").error
        assert f"{run}: was trained with --model" in error and "GRAPHMILL_MODELS" in error
        assert "Did you mean" not in error
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "jknt"], "Did you mean 'jknet'"),
        (["--model", "jknet", "--residual"], "--residual: --model jknet has no such option"),
        (["--model", "jknet", "--heads", 2], "applies only with --model gat"),
        (["--model", "ridge", "--task", "link"], "is an estimator, which predicts for nodes"),
        (["--model", "ridge", "--class-weights", "balanced"], "--model ridge has no such option"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(store, tmp_path, cli, monkeypatch, flags, cause):
    monkeypatch.setenv("GRAPHMILL_MODELS", f"{NETWORK}, {ESTIMATOR}")
    assert cause in cli("gnn", "train", store, "--out", tmp_path / "run", *flags).error
    assert not (tmp_path / "run").exists()


def register_linear(name, finish, bias=True):
    @gm.register_model(name)
    class Linear(torch.nn.Module):
        def __init__(self, in_features, hidden, out_features):
            super().__init__()
            self.linear = torch.nn.Linear(in_features, out_features, bias)

        def forward(self, blocks, x):
            return finish(self.linear(x), blocks[-1].num_dst)


@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize(
    "finish",
    [lambda h, n: h[:3], lambda h, n: h, lambda h, n: h[:n, :5], lambda h, n: h[:n].double(), lambda h, n: (h[:n],)],
)
def test_embeddings_of_another_shape_are_refused(store, tmp_path, finish, task):
    register_linear("linear", finish)
    with pytest.raises(gm.InputError, match=r"--model linear: returned .* Return torch.float32 \[\d+, 8\]"):
        gm.train(store, tmp_path / "run", model="linear", task=task, hidden=8, batch_size=8, max_steps=1)


def test_a_class_that_has_changed_since_training_is_refused(store, tmp_path):
    register_linear("linear", lambda h, n: h[:n])
    gm.train(store, run := tmp_path / "run", model="linear", epochs=1)
    register_linear("linear", lambda h, n: h[:n], bias=False)
    for use in lambda: predicted(run), lambda: gm.train(store, run, resume=True, epochs=2):
        with pytest.raises(gm.InputError, match=r"weights do not fit the model 'linear'.*body\.linear\.bias"):
            use()


@pytest.mark.parametrize(
    ("learn", "cause"),
    [
        (lambda source, nodes: {}, "left `state` empty"),
        (lambda source, nodes: {"tree": "text"}, r"state\['tree'\] is not an array of finite numbers"),
        (lambda source, nodes: {"edge": np.inf}, r"state\['edge'\] is not an array of finite numbers"),
        (lambda source, nodes: {"x": source.map_nodes(lambda _, x: x[:], nodes[:1])}, r"returned \d+ rows for 1 nodes"),
    ],
)
def test_an_estimators_mistakes_are_named(store, tmp_path, learn, cause):
    @gm.register_model("mistaken")
    class Mistaken(gm.Estimator):
        def fit(self, source, nodes, labels):
            self.state = learn(source, nodes)

        def logits(self, source, nodes):
            return np.zeros((len(nodes), self.outputs))

    with pytest.raises(gm.InputError, match=cause):
        gm.train(store, tmp_path / "run", model="mistaken")


def test_what_a_class_or_its_flags_lack_is_named(store, tmp_path):
    runpy.run_path(str(ESTIMATOR))
    gm.register_model("narrow")(type("Narrow", (torch.nn.Module,), {"__init__": lambda self, width: None}))
    gm.register_model("scripted")(type("Scripted", (torch.nn.Module,), {"__module__": "__main__"}))
    for settings, cause in [
        ({"model": "ridge", "lr": 0.1}, "--lr 0.1: --model ridge takes no steps"),
        ({"model": "narrow"}, r"take \(in_features, hidden, out_features\)"),
        ({"model": "scripted", "procs": 2}, "is defined in the script"),
    ]:
        with pytest.raises(gm.InputError, match=cause):
            gm.train(store, tmp_path / "run", **settings)
    with pytest.raises(gm.InputError, match="lacks the method fit and logits"):
        gm.register_model("empty")(type("Empty", (gm.Estimator,), {}))
    gm.train(store, tmp_path / "run", model="ridge")
    with pytest.raises(gm.InputError, match=r"use gm\.predict"):
        gm.infer(gm.load_model(tmp_path / "run"), gm.open(store))


def test_names_and_classes_that_cannot_be_registered():
    for name, kind in ("sage", torch.nn.Linear), ("My Net", torch.nn.Linear), ("plain", dict):
        with pytest.raises(gm.InputError, match=r"cannot name a model|neither a torch\.nn\.Module nor an Estimator"):
            gm.register_model(name)(kind)
