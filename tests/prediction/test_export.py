"""`graphmill export`: the exported network gives the run's answers, and needs no graphmill."""

import json
import runpy
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

import graphmill as gm
from graphmill.ingest.synthetic_molecules import molecule_tables
from graphmill.prediction.gnn.run_predictor import RunPredictor
from tests import forks
from tests.graphs import random_graph
from tests.searches import churn, searched  # noqa: F401
from tests.stream.test_nodes import EDGES, GNN, put_communities
from tests.streams import configure, day, put_days

BRIEFLY = {"max_steps": 3, "hidden": 16, "fanout": [3, 3], "precision": "fp32", "lr": 0.05}


def opened(folder, **options):
    module = runpy.run_path(folder / "network.py")
    return module["load"](folder, **options), module["load_inputs"](folder)


def vectors(file):
    return np.stack(pq.read_table(file)["embedding"].to_numpy())


def assert_close(found, expected):
    np.testing.assert_allclose(found.detach(), expected, rtol=1e-3, atol=1e-4 * np.abs(np.asarray(expected)).max())


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """With loops, repeated edges, weights, and nodes without an edge."""
    folder = tmp_path_factory.mktemp("export")
    for name in "dense", "sparse":
        graph = random_graph(sparse=name == "sparse")
        graph.splits.update(zip(("train", "valid", "test"), np.split(np.arange(60, dtype=np.int32), 3), strict=True))
        graph.edges.columns["weight"] = np.random.default_rng(0).random(400, np.float32)
        graph.save(folder / name)
    return folder


@pytest.mark.parametrize(
    ("store", "settings", "has_pygs"),
    [
        ("dense", {"model": "sage", "norm": "batch", "residual": True, "fanout": [2, 2, 2]}, True),
        ("dense", {"model": "sage", "aggregation": "max"}, True),
        ("dense", {"model": "sage", "edge_weights": True}, False),
        ("sparse", {"model": "gcn", "edge_weights": True}, True),
        ("sparse", {"model": "gin", "norm": "layer", "scaling": "standard"}, True),
        ("dense", {"model": "gat"}, True),
        ("dense", {"model": "gatv2"}, True),
        ("dense", {"model": "gcn_cv", "self_loop": True}, False),
        ("dense", {"model": "graphsage_cv"}, False),
    ],
    ids=str,
)
def test_a_stack_has_the_runs_outputs_and_gradients(stores, tmp_path, store, settings, has_pygs):
    run = gm.train(stores / store, tmp_path / "run", **BRIEFLY | settings)
    gm.export(run, tmp_path / "out")
    graph, ours = gm.open(stores / store), gm.load_model(run)
    expected = gm.infer(ours, graph)
    for pyg in [False, True][: 1 + has_pygs]:
        model, inputs = opened(tmp_path / "out", pyg=pyg)
        assert type(model.layers[0].conv).__module__.startswith("torch_geometric") == pyg
        assert_close(model(**inputs), expected)
        assert_close(model.embed(**inputs), vectors(tmp_path / "out/embeddings.parquet"))
    if not has_pygs:
        with pytest.raises(ValueError, match="PyG has no layer"):
            opened(tmp_path / "out", pyg=True)

    (batch,) = gm.batches(np.arange(60), 60).sample_neighbors(graph, [-1] * len(ours.layers)).fetch("feat")
    ours(batch.blocks, batch["feat"]).square().sum().backward()
    model(**inputs).square().sum().backward()
    theirs = [one.grad for one in model.parameters()]
    for name, parameter in ours.named_parameters():  # Each has its twin, under another name and perhaps turned.
        for gradient in parameter.grad if "attention" in name else [parameter.grad.t()]:
            errors = [(one.flatten() - gradient.flatten()).norm() for one in theirs if one.numel() == gradient.numel()]
            assert min(errors) <= 1e-3 * gradient.norm() + 1e-5, name


@pytest.mark.parametrize(
    ("store", "settings"),
    [
        ("typed", {"model": "sage", "norm": "layer"}),
        ("typed", {"model": "rgcn", "bases": 2}),
        ("typed", {"model": "gat"}),
        ("typed", {"model": "gatv2", "encode_columns": True, "residual": True}),
        ("amounts", {"model": "sage"}),
        ("follows", {"model": "gcn"}),
        ("two-sided", {"task": "link"}),
        ("follows", {"task": "link", "model": "gin"}),
        ("timed", {"task": "link", "temporal": "recent", "aggregation": "sum"}),
        ("fraud", {"task": "edge", "as_of": "end", "edge_features": True}),
        ("two-sided", {"task": "link", "model": "lightgcn", "fanout": [-1]}),
    ],
    ids=str,
)
def test_encoders_and_their_heads(shop, tmp_path, store, settings):
    run = shop.run(store, **BRIEFLY | settings)
    files = gm.export(run, tmp_path / "out")["embeddings"]
    (model, inputs), predictor = opened(tmp_path / "out"), RunPredictor.open(run)
    found = model.embed(**inputs)
    for kind, entry in files.items():
        assert_close(found[kind] if isinstance(found, dict) else found, vectors(tmp_path / "out" / entry["file"]))
        ids = pq.read_table(tmp_path / "out" / entry["file"])["id"].to_pylist()
        assert_close(torch.tensor(vectors(tmp_path / "out" / entry["file"])[:5]), predictor.embeddings(ids[:5], kind))
    if predictor.task == "node":
        assert_close(model(**inputs), predictor.outputs().logits)
    elif predictor.task == "link":
        pairs = np.stack([np.arange(9), np.arange(9)[::-1]])
        assert_close(model(**inputs, pairs=torch.tensor(pairs)), predictor.decoder.pair_scores(*pairs))
    else:
        examples = predictor.examples
        pairs = torch.tensor(np.stack([examples.pairs.sources, examples.pairs.targets]))
        own = {} if examples.features is None else {"edge_attr": torch.tensor(examples.features)}
        assert_close(model(**inputs, pairs=pairs, **own), predictor.edge_logits(np.arange(pairs.shape[1])))


def test_a_searchs_network_runs_in_a_process_without_graphmill(searched, cli, tmp_path):  # noqa: F811
    printed = cli("export", searched, "--out", tmp_path / "out").stdout
    assert "embeddings.parquet: 200 of node" in printed
    code = (
        "import sys; sys.modules['graphmill'] = sys.modules['numba'] = None\n"
        "from network import load, load_inputs\n"
        "print(load()(**load_inputs()).argmax(1).tolist())"
    )
    done = forks.run([sys.executable, "-c", code], cwd=tmp_path / "out")
    classes = json.loads((tmp_path / "out/export.json").read_text())["target"]["classes"]
    expected = gm.predict(searched, embeddings=True)
    assert [classes[code] for code in json.loads(done.stdout)] == expected["prediction"].to_pylist(), done.stderr
    assert gm.export(searched).equals(expected.select(["id", "embedding"]))


def test_whole_graphs(tmp_path):
    tables = molecule_tables(0.03, 0)
    graph = gm.from_arrow(
        tables["bonds"], tables["atoms"], graphs=tables["molecules"], graph_id="molecule", label="active"
    )
    run = gm.train(graph, tmp_path / "run", epochs=2)
    run.export(tmp_path / "out")
    expected = run.predict(embeddings=True)
    for pyg in False, True:
        model, inputs = opened(tmp_path / "out", pyg=pyg)
        assert_close(model.embed(**inputs), np.stack(expected["embedding"].to_numpy()))
        margins = model(**inputs).diff().detach()[:, 0]  # `predict` calibrates them.
        assert abs(np.corrcoef(margins, torch.logit(torch.tensor(expected["probability"].to_numpy())))[0, 1]) > 0.9999


@pytest.mark.parametrize("model", ["sage", "gcn"])
def test_a_streams_versions(tmp_path, cli, model):
    put_communities(tmp_path, 2)
    executor = GNN | {"epochs": 1, "first_epochs": 1, "model": model, "fanout": [3, 3]}
    gm.stream.run(configure(tmp_path, EDGES, [executor]), until=day(1))
    folder, found = tmp_path / "published", []
    for version in 1, 2:
        out = tmp_path / f"out{version}"
        assert cli("export", folder, "--out", out, "--version", version).status == 0
        (network, inputs), index = opened(out), json.loads((out / "export.json").read_text())
        expected = gm.predict(folder, version=version, ids=pq.read_table(out / "embeddings.parquet")["id"].to_pylist())
        scores, codes = network(**inputs).softmax(1).max(1)
        assert_close(scores, expected["score"])
        assert [index["target"]["classes"][code] for code in codes] == expected["prediction"].to_pylist()
        found.append(vectors(out / "embeddings.parquet")[0])
    assert not np.allclose(*found)


def test_triples(tmp_path, cli):
    put_days(tmp_path, 1)
    gm.stream.run(configure(tmp_path), until=day(0))
    found = cli("export", tmp_path / "published", "--out", tmp_path / "out", "--json").json
    assert cli("export", tmp_path / "published", "--out", tmp_path / "own.csv", "--node-type", "relation").status == 0
    relations = tmp_path / "out" / found["embeddings"]["relation"]["file"]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "own.csv", index_col="id"), vectors(relations), rtol=1e-6)


def test_nothing_is_replaced_unasked(searched, churn, cli, tmp_path):  # noqa: F811
    (out := tmp_path / "out").mkdir()
    (out / "network.py").write_text("mine")
    assert "graphmill did not write it" in cli("export", searched, "--out", out, "--force").error
    assert [path.name for path in out.iterdir()] == ["network.py"]
    (out / "network.py").rename(out / "mine.py")
    assert cli("export", searched, "--out", out).status == 0
    assert "--force" in cli("export", searched, "--out", out).error
    assert cli("export", searched, "--out", out, "--force", "--no-inputs").status == 0
    assert (out / "mine.py").exists() and not (out / "inputs.safetensors").exists()
    assert "has tried no network" in cli("export", churn / "run", "--out", tmp_path / "trees").error
    assert "no embeddings of that" in cli("export", searched, "--out", tmp_path / "a.csv", "--node-type", "x").error
