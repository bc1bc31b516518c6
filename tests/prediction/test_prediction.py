import csv
import gzip
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score

import graphmill as gm
from graphmill.store import Text
from graphmill.support.files import replacing
from tests.graphs import learnable_graph, whole_graph_model

ODD_IDS = ["nan", "NA", "007", "1e5", "true", "12345678901234567890", 'a,"b"\nc', "é中", "=1+1", "-5", " x "]
IDS = [*ODD_IDS, *(f"n{number}" for number in range(600 - len(ODD_IDS)))]


def trained(folder, **options):
    learnable_graph(ids=Text.of(IDS), **options).save(folder / "store")
    return gm.train(folder / "store", folder / "run", hidden=8, epochs=30)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    trained(folder, classes=("007", "null", "x,y"))
    return folder


def read_rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t" if ".tsv" in path.name else ","))


@pytest.mark.parametrize("name", ["p.csv", "p.tsv", "new/p.csv.gz", "p.parquet"])
@pytest.mark.parametrize("memory", ["1G", "10K"])
def test_every_node_comes_back_under_its_own_id(cli, home, tmp_path, name, memory):
    out = tmp_path / name
    assert (
        cli("gnn", "predict", home / "run", "--out", out, "--embeddings", "--memory", memory, "--json").json["rows"]
        == 600
    )
    rows = pq.read_table(out).to_pylist() if name == "p.parquet" else read_rows(out)
    with torch.no_grad():
        hidden, logits = whole_graph_model(gm.load_model(home / "run"), gm.open(home / "store"))
    assert [row["id"] for row in rows] == [f"'{id}" if id == "=1+1" and name != "p.parquet" else id for id in IDS]
    assert [row["prediction"] for row in rows] == [("007", "null", "x,y")[code] for code in logits.argmax(1)]
    np.testing.assert_allclose([float(row["score"]) for row in rows], logits.softmax(1).amax(1), atol=1e-5)
    vectors = [row.get("embedding") or [float(row[f"embedding_{at}"]) for at in range(8)] for row in rows]
    np.testing.assert_allclose(vectors, hidden, atol=1e-4)
    assert [path.name for path in out.parent.iterdir()] == [out.name]


def test_binary_predictions_give_the_test_figures(tmp_path):
    result = trained(tmp_path, classes=("no", "yes"), signal=0.1)
    gm.predict(tmp_path / "run", tmp_path / "p.csv", split="test")
    rows, graph = read_rows(tmp_path / "p.csv"), gm.open(tmp_path / "store")
    test = graph.splits["test"]
    assert list(rows[0]) == ["id", "prediction", "score", "probability"]
    assert [row["id"] for row in rows] == [IDS[node] for node in test]
    probability, truth = np.array([float(row["probability"]) for row in rows]), graph.columns["label"].codes[test]
    assert [row["prediction"] == "yes" for row in rows] == (probability > 0.5).tolist()
    assert roc_auc_score(truth, probability) == pytest.approx(result["test_auc"], abs=1e-3)


def test_multi_label_predictions_list_the_likely_classes(tmp_path):
    trained(tmp_path, several=True)
    gm.predict(tmp_path / "run", tmp_path / "p.parquet")
    rows = pq.read_table(tmp_path / "p.parquet").to_pylist()
    for row in rows:
        assert row["prediction"] == "|".join(name for name in ("ant", "bee", "cat") if row[f"probability_{name}"] > 0.5)
    assert "ant|cat" in {row["prediction"] for row in rows}


def test_bad_requests(cli, home, tmp_path):
    def predict(*words, run=home / "run"):
        return cli("gnn", "predict", run, "--out", *words)

    (tmp_path / "p.csv").write_text("mine")
    assert "--force" in predict(tmp_path / "p.csv").error
    assert "End it in .parquet" in predict(tmp_path / "p.xlsx").error
    assert "Did you mean 'test'" in predict(tmp_path / "q.csv", "--split", "tests").error
    assert "is not a run" in predict(tmp_path / "q.csv", run=home / "store").error
    assert "larger --memory" in predict(tmp_path / "p.csv", "--force", "--memory", "1K").error
    with replacing(tmp_path / "p.csv") as partial:
        assert "another graphmill process" in predict(tmp_path / "p.csv", "--force").error
        partial.write_text("mine")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_run_follows_its_store_and_says_when_it_is_gone(cli, tmp_path):
    def predict(*flags):
        return cli("gnn", "predict", tmp_path / "b/run", "--out", tmp_path / "p.csv", "--force", *flags)

    trained(tmp_path / "a")
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert predict().status == 0
    shutil.move(tmp_path / "b/store", tmp_path / "elsewhere")
    assert "is gone" in predict().error
    assert predict("--store", tmp_path / "elsewhere").status == 0
    learnable_graph().save(tmp_path / "b/store")
    assert "now holds other data" in predict().error
    assert "now holds other data" in cli("info", tmp_path / "b/run").stdout


@pytest.mark.parametrize("procs", [1, 2])
def test_listed_ids_keep_their_order_and_only_their_rows(home, tmp_path, monkeypatch, procs):
    monkeypatch.setattr("graphmill.inference.layerwise._PIECE_FLOATS", 50)
    monkeypatch.setattr("graphmill.prediction.gnn.tables._PIECE_ROWS", 2)
    monkeypatch.setattr("graphmill.models.base.Model.infer", None)  # It would hold every node's embedding.
    nodes, options = [599, 3, 250, 3, 0], {"embeddings": True, "memory": "40K"}
    gm.predict(home / "run", tmp_path / "all.parquet", **options)
    gm.predict(home / "run", tmp_path / "some.parquet", ids=[IDS[node] for node in nodes], procs=procs, **options)
    wanted, found = pq.read_table(tmp_path / "all.parquet").take(nodes), pq.read_table(tmp_path / "some.parquet")
    assert found.select(["id", "prediction"]) == wanted.select(["id", "prediction"])
    np.testing.assert_allclose(found["embedding"].to_pylist(), wanted["embedding"].to_pylist(), atol=1e-5)
    assert gm.predict(home / "run", tmp_path / "none.csv", ids=[], **options)["rows"] == 0
