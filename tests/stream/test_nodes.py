"""The `gnn` executor, and the figures on public data."""

import gzip
import json

import numpy as np
import pytest

import graphmill as gm
from tests.ingest.helpers import features_of
from tests.streams import configure, day, latest, put

GNN = {"class": "gnn", "hidden": 16, "lr": 0.02}
EDGES = {"kind": "edges", "undirected": True}


def put_communities(folder, days, features=True):
    """Forty new nodes a day, tied to others of their class. A third class appears on the third day."""
    rng, classes = np.random.default_rng(0), []
    for number in range(days):
        new = range(len(classes), len(classes) + 40)
        classes += rng.integers(0, 2 + (number >= 2), 40).tolist()
        edges = [
            (f"n{node}", f"n{other}")
            for node in new
            for other in rng.choice(np.flatnonzero(np.equal(classes, classes[node])), 4)
        ]
        put(folder, day(number), [("src", "dst"), *edges], "edges.tsv")
        order = rng.permutation(3) if features else []  # The columns move from one day to the next.
        rows = [
            [f"n{node}", "abc"[classes[node]], *(np.eye(3)[classes[node]] + rng.normal(0, 0.7, 3))[order]]
            for node in new
        ]
        put(folder, day(number), [["id", "label", *(f"f{at}" for at in order)], *rows], "nodes.tsv")


@pytest.mark.parametrize(
    ("features", "options"), [(True, {"scaling": "standard"}), (False, {"dim": 8, "model": "gcn"})]
)
def test_new_nodes_and_classes_are_learned_and_a_restart_changes_nothing(tmp_path, features, options):
    put_communities(tmp_path, 7, features)
    for out, stops in ("unbroken", [6]), ("published", [1, 4, 6]):
        for last in stops:
            config = configure(tmp_path, EDGES, ["evaluate", GNN | options], out=out)
            slices = gm.stream.run(config, until=day(last))["slices"]
    assert [one["examples"] for one in slices] == [200] * 7
    assert slices[2]["metrics"]["unknown"] > 0 and "auc" in slices[1]["metrics"]
    assert np.mean([one["metrics"]["accuracy"] for one in slices[-2:]]) > 0.8
    assert latest(tmp_path / "published") == latest(tmp_path / "unbroken")
    graph = gm.open(tmp_path / "published/store")
    assert (graph.num_nodes, graph.columns["label"].names.tolist()) == (280, ["a", "b", "c"])


def test_a_slice_with_other_features_is_refused(tmp_path, cli):
    put_communities(tmp_path, 1)
    path = put(tmp_path, day(1), [("id", "f0", "f1"), ("n1", 1, 2)], "nodes.tsv")
    assert f"{path}: has no column 'f2'" in cli("stream", configure(tmp_path, EDGES, [GNN]), "--until", day(1)).error
    put(tmp_path, day(1), [("id", "f0", "f1", "f2"), ("n1", 1, 2, 3), ("n2", 1, "many", 3)], "nodes.tsv")
    assert f"{path}, line 3, column 'f1'" in cli("stream", tmp_path / "config.yaml", "--until", day(1)).error


def test_gaps_and_categories_become_the_features_that_import_makes(tmp_path, cli):
    rows = [(f"n{at}", "ab"[at % 2], "" if at == 3 else 20 + at, ["NO", "DE", "FR"][at % 3]) for at in range(12)]
    nodes = put(tmp_path, day(0), [("id", "label", "age", "land"), *rows], "nodes.tsv")
    edges = put(tmp_path, day(0), [("src", "dst"), ("n0", "n1")], "edges.tsv")
    put(tmp_path, day(1), [("land", "id", "age"), ("NO", "twin", "n/a"), ("SE", "other", 20)], "nodes.tsv")
    put(tmp_path, day(2), [("id", "label"), ("twin", "a")], "labels.tsv")
    for last in range(3):
        gm.stream.run(configure(tmp_path, EDGES, [GNN]), until=day(last))
    cli("import", tmp_path / "store", "--edges", edges, "--nodes", nodes, "--split-fractions", "1,0,0")
    streamed, imported = (
        dict(zip(graph.ids.tolist(), features_of(graph).tolist(), strict=True))
        for graph in (gm.open(tmp_path / "published/store"), gm.open(tmp_path / "store"))
    )
    assert streamed == imported | {"twin": imported["n3"], "other": [*imported["n0"][:2], 0, 0, 0]}


def test_two_ranks_reach_the_weights_of_one(tmp_path, spawn):
    put_communities(tmp_path, 3)
    executors = ["evaluate", GNN | {"dropout": 0, "dim": 4, "epochs": 2}]
    alone = gm.stream.run(configure(tmp_path, EDGES, executors, out="alone"), until=day(2))
    config = configure(tmp_path, EDGES, executors)
    stdout, stderr = spawn("stream", config, "--until", day(2), "--procs", 2, "--json").communicate()
    assert stdout, stderr
    assert json.loads(stdout)["slices"][2]["metrics"] == pytest.approx(alone["slices"][2]["metrics"], abs=1e-3)
    one, two = (gm.stream.Subscriber(tmp_path / out).model for out in ("alone", "published"))
    for name, weights in one.weights.items():
        np.testing.assert_allclose(two.weights[name], weights, atol=1e-3)


def test_pubmed_by_year(tmp_path, shared):
    graph = shared / "data/graphs/pubmed"
    data = {"path": str(shared / "data/temporal/pubmed/edges.csv.gz"), "end": 1999} | EDGES
    data |= {"nodes": str(graph / "nodes.csv.gz"), "features": str(graph / "features.npz")}
    slices = gm.stream.run(configure(tmp_path, data, ["evaluate", "gnn"], interval="1y"))["slices"]
    assert slices[-1]["label"] == "1999" and slices[-1]["metrics"]["accuracy"] > 0.75


def test_on_icews_the_stream_beats_the_frozen_model(tmp_path, shared):
    """A small model in November alone. benchmarks/stream.py has the full comparison."""
    parts = (
        gzip.decompress((shared / f"data/temporal/icews14/{name}.tsv.gz").read_bytes()) for name in ("train", "valid")
    )
    (tmp_path / "events.tsv").write_bytes(b"".join(parts))
    data, mrr = {"path": "events.tsv", "start": day(0), "history": "earlier"}, {}
    for out, epochs in ("stream", 4), ("frozen", 0):
        learner = {"class": "kge", "model": "distmult", "dim": 48, "first_epochs": 3, "epochs": epochs}
        slices = gm.stream.run(configure(tmp_path, data, ["evaluate", learner], out=out))["slices"][1:]
        mrr[out] = np.average([one["metrics"]["mrr"] for one in slices], weights=[one["examples"] for one in slices])
    assert mrr["stream"] > 1.1 * mrr["frozen"] > 0.25
