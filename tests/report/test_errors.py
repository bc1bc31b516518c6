"""A report's groups, against the predictions and the run's own test."""

import json
from collections import Counter

import numpy as np
import pytest
from sklearn.manifold import trustworthiness
from sklearn.metrics import precision_recall_fscore_support

import graphmill as gm
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.report.projection import project
from graphmill.runtime.run_folder import RunFolder
from tests.graphs import learnable_graph


def overall(groups, metric):
    return np.average([group[metric] for group in groups], weights=[group["examples"] for group in groups])


def test_a_run_on_parts_needs_no_whole_graph(report, tmp_path, cli):
    learnable_graph(300, signal=0.1).save(tmp_path / "store")
    assert cli("partition", tmp_path / "store", "--parts", 2, "--out", tmp_path / "parts").status == 0
    gm.train(tmp_path / "parts", tmp_path / "run", epochs=2, hidden=16)
    on_parts, whole = (report(tmp_path / "run", *flags)[0]["errors"] for flags in ([], ["--store", tmp_path / "store"]))
    assert on_parts["confusions"] == whole["confusions"] != []


def test_classes_and_degrees_are_those_of_the_predictions(report, tmp_path):
    learnable_graph(300, signal=0.1).save(tmp_path / "store")
    gm.train(tmp_path / "store", node_run := tmp_path / "run", epochs=2, hidden=16)
    predictor = RunPredictor.open(node_run)
    graph, nodes = predictor.graph, predictor.graph.splits["test"]
    labels = graph.columns["label"]
    names = labels.names.tolist()
    truth, predicted = np.array(names)[labels.codes[nodes]], np.array(predictor.node_table(nodes)["prediction"])
    errors = report(node_run)[0]["errors"]
    found = [[group[key] for group in errors["by"]["class"]] for key in ("precision", "recall", "f1", "examples")]
    wanted = precision_recall_fscore_support(truth, predicted, labels=names, zero_division=np.nan)
    np.testing.assert_allclose(np.array(found, float), wanted)
    mistakes = Counter(pair for pair in zip(truth, predicted, strict=True) if pair[0] != pair[1])
    assert mistakes and {(one["truth"], one["predicted"]): one["examples"] for one in errors["confusions"]} == mistakes
    degrees = np.diff(graph.edges.offsets)[nodes]
    for group in errors["by"]["degree"]:
        ends = [*map(int, group["group"].split("-"))]
        inside = (ends[0] <= degrees) & (degrees <= ends[-1])
        assert (group["examples"], group["accuracy"]) == (inside.sum(), (truth == predicted)[inside].mean())
    assert sum(group["examples"] for group in errors["by"]["degree"]) == errors["examples"] == len(nodes)


@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gin"])
def test_a_large_graph_is_reported_without_inference(model, report, tmp_path, monkeypatch):
    """No node here has more neighbours than the fanout, so samples give what inference does."""
    monkeypatch.setattr("graphmill.models.gnn.stack_model.COSTLY_READS", 0)
    monkeypatch.setattr("graphmill.report.networks.project", lambda rows: mapped.append(rows) or rows[:, :2])
    learnable_graph(300, signal=0.1).save(tmp_path / "store")
    run, mapped = tmp_path / "run", []
    gm.train(tmp_path / "store", run, model=model, epochs=2, hidden=16, fanout=[99, 99])
    exact = report(run, "--exact")[0]["errors"]
    assert "sample" not in (tmp_path / "report.html").read_text().replace("sampler", "")
    monkeypatch.delattr(RunPredictor, "chunks")
    assert report(run)[0]["errors"] == exact
    np.testing.assert_allclose(mapped[1], mapped[0], atol=1e-3)

    (run / "outputs.safetensors").write_bytes(b"damaged")
    (sampled,) = report(run)
    assert sampled["errors"]["confusions"] == exact["confusions"] and "Delete it" in sampled["notes"][-1]
    (run / "outputs.safetensors").unlink()
    monkeypatch.setattr("graphmill.report.node_outputs.MAX_SAMPLED", 10)
    assert report(run)[0]["errors"]["examples"] == 10
    assert f"a sample of its {exact['examples']}" in (tmp_path / "report.html").read_text()


def test_outputs_from_before_a_resume_are_not_used(tmp_path):
    learnable_graph(300).save(tmp_path / "store")
    gm.train(tmp_path / "store", tmp_path / "run", max_steps=2, hidden=16)
    record = (folder := RunFolder(tmp_path / "run")).read_record()
    for steps, names in (2, ["test"]), (1, []):
        folder.write_outputs({"test": np.ones((3, 3), np.float32)}, steps)
        assert list(folder.read_outputs(record)) == names


@pytest.mark.parametrize(
    ("store", "settings", "split", "metric"),
    [
        ("typed", {"model": "rgcn"}, "test", "loss"),
        ("fraud", {}, "test", "loss"),
        ("fraud", {"temporal": "recent"}, "valid", "loss"),
        ("timed", {"task": "link"}, "test", "mrr"),
        ("friends", {"task": "link"}, "test", "mrr"),
        ("follows", {"model": "node2vec"}, "valid", "mrr"),
    ],
)
def test_the_groups_add_up_to_the_runs_own_score(report, shop, tmp_path, store, settings, split, metric):
    results = shop.run(store, epochs=2, hidden=8, **settings)
    errors = report(results["run"], "--split", split)[0]["errors"]
    divisions = [groups for name, groups in errors["by"].items() if name.startswith("degree")]
    assert divisions and "Embedding map" in (tmp_path / "report.html").read_text()
    for groups in divisions:
        assert overall(groups, metric) == pytest.approx(results[f"{split}_{metric}"], rel=1e-4)


def test_numbers_and_several_labels(report, tmp_path):
    graph = learnable_graph(120, several=True)
    graph.save(tmp_path / "several")
    graph.columns["label"] = np.linspace(50, 90, 120, dtype=np.float32)
    graph.save(tmp_path / "numbers")
    several, numbers = (
        gm.train(tmp_path / name, tmp_path / f"{name}-run", epochs=3, hidden=8) for name in ("several", "numbers")
    )
    first, second = (run["errors"]["by"] for run in report(several["run"], numbers["run"]))
    assert np.mean([group["f1"] for group in first["class"]]) == pytest.approx(several["test_f1"])
    assert overall(second["degree"], "mae") == pytest.approx(numbers["test_mae"], rel=1e-5)


def test_relations_are_those_of_kge_eval(report, triple_run):
    wanted, by = gm.kge.load(triple_run).evaluate(by_relation=True), report(triple_run)[0]["errors"]["by"]
    assert {one["group"]: (one["examples"], one["mrr"], one["head mrr"]) for one in by["relation"]} == {
        one["relation"]: (one["triples"], one["mrr"], one["head_mrr"]) for one in wanted["by_relation"]
    }
    assert overall(by["degree of the answer"], "mrr") == pytest.approx(wanted["mrr"])
    store = gm.open(json.loads((triple_run / "run.json").read_text())["store"]["path"])
    degrees, test = np.diff(store.edges.offsets), store.edges.held_out["test"]
    degrees = degrees + np.bincount(store.edges.sources, minlength=len(degrees))
    buckets = Counter(int(degree).bit_length() for degree in degrees[np.concatenate([test.sources, test.targets])])
    assert [one["examples"] for one in by["degree of the answer"]] == [buckets[at] for at in sorted(buckets)]


def test_the_map_keeps_neighbours_together():
    random = np.random.default_rng(0)
    rows = np.repeat(random.standard_normal((15, 32)), 16, 0) + 0.6 * random.standard_normal((240, 32))
    components = np.linalg.svd(rows - rows.mean(0), full_matrices=False)[0][:, :2]
    assert trustworthiness(rows, project(rows), metric="cosine") > 0.99 > trustworthiness(rows, components) + 0.03


@pytest.mark.parametrize(
    "rows", [np.ones((1, 4)), np.zeros((30, 4)), np.arange(-15, 15)[:, None], np.eye(3)[[0, 1, 2] * 40]]
)
def test_degenerate_embeddings_lie_beside_their_equals_and_always_there(rows):
    places = project(rows)
    assert places.shape == (len(rows), 2) and np.isfinite(places).all()
    distances = np.linalg.norm(places[:, None] - places, axis=2) + np.diag(np.full(len(rows), np.inf))
    directions = np.sign(rows)[np.abs(rows).any(1)]
    assert np.array_equal(np.sign(rows)[distances.argmin(1)][np.abs(rows).any(1)], directions)
    assert np.array_equal(project(rows), places)


@pytest.mark.parametrize("scale", [1, 0.37])
def test_an_edge_regression_on_codes_or_numbers(cli, report, tmp_path, scale):
    rows = np.random.default_rng(0).integers([30, 30, 4], size=(200, 3))
    (tmp_path / "e.csv").write_text("src,dst,stars\n" + "".join(f"{a},{b},{c * scale}\n" for a, b, c in rows))
    cli("import", tmp_path / "store", "--edges", tmp_path / "e.csv", "--edge-label", "stars")
    results = gm.train(tmp_path / "store", tmp_path / "run", task="regression", epochs=1, hidden=8)
    for groups in report(tmp_path / "run")[0]["errors"]["by"].values():
        assert overall(groups, "mae") == pytest.approx(results["test_mae"], rel=1e-4)
