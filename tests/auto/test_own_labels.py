"""`graphmill train` on a store's own labels, of every kind, on nodes and on edges; and on links and triples."""

import shutil

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.models.blend import best_threshold, calibrated
from graphmill.store import Categories
from graphmill.tasks.targets import Target, sigmoid

pytestmark = pytest.mark.usefixtures("no_deadline")
QUICK = {"model": ["trees"], "budget": "4s"}
NODES = 600
SPLITS = {"train": np.arange(360), "valid": np.arange(360, 480), "test": np.arange(480, NODES)}


def neighbourly(kind):
    """A node's label follows its neighbours' first feature."""
    random = np.random.default_rng(0)
    sources, targets = random.integers(NODES, size=4 * NODES), np.repeat(np.arange(NODES), 4)
    features = random.normal(size=(NODES, 3)).astype(np.float32)
    means = features[sources, 0].reshape(NODES, 4).mean(1)
    labels = {
        "binary": np.where(means > 0.4, "fraud", "ok"),
        "multi-class": np.digitize(means, [-0.25, 0.25]),
        "multi-label": np.stack([means > 0, means > 0.4], 1) * 1,
        "regression": 100 + 10 * means,
    }[kind]
    return {"src": sources, "dst": targets, "features": features, "labels": labels, "splits": SPLITS}


def graph_of(parts):
    return gm.from_arrays(parts["src"], parts["dst"], **{key: parts[key] for key in ("features", "labels", "splits")})


@pytest.mark.parametrize(
    ("kind", "metric"), [("binary", "auc"), ("multi-class", "accuracy"), ("multi-label", "auc"), ("regression", "r2")]
)
def test_a_graph_in_memory_is_learned_and_kept_in_the_run(kind, metric, tmp_path):
    run = gm.train(graph_of(neighbourly(kind)), tmp_path / "run", **QUICK)
    assert run[f"test_{metric}"] > 0.85 > 0.65 > run["baselines"]["trees_without_graph"][metric]
    shutil.move(tmp_path / "run", moved := tmp_path / "moved")
    assert [entry.name for entry in tmp_path.iterdir()] == ["moved"]
    assert gm.predict(moved)["id"].to_pylist() == list(range(NODES))
    assert gm.evaluate(moved)[f"test_{metric}"] == pytest.approx(run[f"test_{metric}"])
    assert gm.explain(moved)["columns"][0]["column"] == "in_neighbors.feat[0]"
    with pytest.raises(gm.InputError, match="belongs to the run"):
        gm.train(moved / "data/store", moved, force=True, **QUICK)


def test_test_labels_change_no_prediction(tmp_path):
    parts = neighbourly("binary")
    flipped = np.where(np.arange(NODES) < 480, parts["labels"], np.roll(parts["labels"], 1))
    flags = {"model": ["trees", "sage"], "budget": "4s"}
    runs = [
        gm.train(graph_of(parts | {"labels": own}), tmp_path / name, **flags)
        for name, own in [("a", parts["labels"]), ("b", flipped)]
    ]
    assert runs[0].predict().equals(runs[1].predict())
    assert runs[0]["positive"] == "fraud"


def ratings(cli, folder, labelled):
    """A trader is bad for ten days at a time, which only the latest labels tell."""
    random = np.random.default_rng(0)
    edges = pd.DataFrame({"key": [f"e{at}" for at in range(4000)], "time": np.sort(random.integers(400, size=4000))})
    edges = edges.assign(source=random.integers(50, size=4000), target=random.integers(10, size=4000))
    bad = random.integers(2, size=(10, 40))[edges.target, edges.time // 10]
    edges.assign(bad=pd.Series(bad, dtype="Int64").where(edges.time < labelled)).to_csv(
        folder / "edges.csv", index=False
    )
    flags = "--time", "time", "--edge-label", "bad", "--edge-id", "key", "--force"
    assert cli("import", folder / "store", "--edges", folder / "edges.csv", *flags).status == 0
    return edges


def test_earlier_labels_are_used_as_far_as_they_were_known(cli, tmp_path):
    edges = ratings(cli, tmp_path, 400)
    run = gm.train(tmp_path / "store", tmp_path / "run", **QUICK)
    assert run["test_auc"] > 0.85
    assert run.predict().select(["id", "source", "target"]).to_pydict() == edges.rename(columns={"key": "id"}).drop(
        columns="time"
    ).to_dict("list")
    for delay in "10", "never":
        assert gm.train(tmp_path / "store", tmp_path / delay, label_delay=delay, **QUICK)["test_auc"] < 0.68


def test_labels_are_validated_as_stale_as_they_will_be(cli, tmp_path):
    ratings(cli, tmp_path, 320)
    run = gm.train(tmp_path / "store", tmp_path / "run", **QUICK)
    assert max(run["valid_auc"], run["test_auc"]) < 0.72
    assert len(run.predict()) == 4000


def test_links_triples_and_one_network_have_the_same_keys(cli, tmp_path):
    (tmp_path / "triples.tsv").write_text("".join(f"e{at % 40}\tr{at % 3}\te{at * 7 % 41}\n" for at in range(400)))
    cli("import", tmp_path / "kg", "--triples", tmp_path / "triples.tsv")
    graph_of(neighbourly("binary")).save(tmp_path / "graph")
    runs = {
        "mrr": gm.train(tmp_path / "kg", tmp_path / "embeddings", max_steps=3),
        "test_mrr": gm.train(tmp_path / "graph", tmp_path / "links", task="link", max_steps=3),
        "test_auc": gm.train(tmp_path / "graph", tmp_path / "network", model="gcn", epochs=1),
    }
    for key, run in runs.items():
        assert {key, "baselines"} <= run.keys()
        assert [line["model"] for line in run["tried"]] == [run["model"]] == [run["settings"]["model"]]
    assert runs["test_mrr"].predict(top_k=2).column_names == ["id", "rank", "prediction", "score"]
    assert "e" in cli("predict", tmp_path / "embeddings", "--head", "e1", "--relation", "r1").stdout


def test_calibration_and_the_threshold_undo_an_overconfident_model():
    random, rows = np.random.default_rng(0), np.arange(20_000)
    truth = random.normal(-2.5, 1.5, len(rows))
    target = Target.of(Categories((random.random(len(rows)) < sigmoid(truth)).astype(np.int32), np.array([0, 1])))
    members = {"rash": np.stack([0 * truth, 3 * truth + 4], 1).astype(np.float32)}
    logits = calibrated({"rash": 1.0}, members, target, rows).logits(members, target)
    np.testing.assert_allclose(sigmoid(target.margins(logits)), sigmoid(truth), atol=0.03)

    def f1(threshold):
        target.threshold = threshold
        return target.score(target.condense(logits, rows), rows)["f1"]

    assert (
        f1(best_threshold(target, logits, rows, "f1"))
        > max(map(f1, np.arange(0.05, 0.9, 0.05))) - 0.005
        > f1(0.5) + 0.1
    )
