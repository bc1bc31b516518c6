"""Typed and featureless nodes, edges, numbers, and the flags of samplers and layers."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder
from graphmill.store import EDGE, NODE, Categories, Graph, NodeSet, Text
from tests.graphs import learnable_graph
from tests.planning import trainer_for, training_batches
from tests.shop import PURCHASES, read_rows, write_rows
from tests.typed_graphs import edge_set


def predicted(results, tmp_path, **options):
    gm.predict(results["run"], tmp_path / "out.csv", force=True, **options)
    return read_rows(tmp_path / "out.csv")


def accuracy(rows):
    return np.mean([row["prediction"] == "abcd"[int(row["id"]) % 4] for row in rows])


@pytest.mark.parametrize(
    ("store", "settings"),
    [("typed", {}), ("typed", {"model": "rgcn"}), ("typed", {"model": "rgcn", "bases": 2}), ("follows", {})],
)
def test_nodes_learn_from_their_neighbours_alone(shop, tmp_path, store, settings):
    results = shop.run(store, epochs=40, **settings)
    assert accuracy(predicted(results, tmp_path)) > 0.85
    assert accuracy(predicted(results, tmp_path, split="test")) == pytest.approx(results["test_accuracy"])


def test_each_edge_type_has_its_own_fanout(shop):
    given = {"task": "node", "fanout": [2], "type_fanout": {"follows": [0], "item:rev_buys:user": [1]}}
    trainer = trainer_for(gm.open(shop["typed"]), given)
    (block,) = next(training_batches(trainer)).blocks
    most = {one.edge_type: np.diff(one.offsets).max(initial=0) for one in block.hop.relations.values()}
    assert (most["user:follows:user"], most["item:rev_buys:user"]) == (0, 1)


@pytest.mark.parametrize("given", [{"fanout": [0, 0]}, {"num_neighbors": 0}, {"fanout": {"*": [5], EDGE: [0]}}])
def test_edges_that_training_never_drew_are_not_read_in_predictions(tmp_path, given):
    graph = learnable_graph()
    graph.save(tmp_path / "store")
    shuffled = replace(graph.edges, sources=np.random.default_rng(0).permutation(graph.edges.sources))
    replace(graph, edge_sets={EDGE: shuffled}).save(tmp_path / "shuffled")
    gm.train(tmp_path / "store", tmp_path / "run", model="sage", epochs=2, **given)
    for name in "store", "shuffled":
        gm.predict(tmp_path / "run", tmp_path / f"{name}.csv", store=tmp_path / name)
    assert (tmp_path / "store.csv").read_text() == (tmp_path / "shuffled.csv").read_text()


def test_rgcn_tells_the_relations_of_one_set_of_edges_apart(tmp_path):
    """A node's class is the relation by which it hears from node 0, and nothing else differs."""
    codes = np.arange(60, dtype=np.int32) % 2
    edges = edge_set(np.zeros(60), np.arange(60), 60)
    edges.columns["relation"] = Categories(codes, Text.of(["u:likes:u", "u:blocks:u"]))
    columns = {"feat": np.ones((60, 2), np.float32), "label": Categories(codes, np.arange(2))}
    splits = dict(zip(("train", "valid", "test"), np.split(np.arange(60, dtype=np.int32), 3), strict=True))
    Graph({NODE: NodeSet(60, None, columns, splits)}, {EDGE: edges}).save(tmp_path / "store")
    results = gm.train(tmp_path / "store", tmp_path / "run", model="rgcn", epochs=30, scaling="none", dropout=0)
    assert [int(row["prediction"]) for row in predicted(results, tmp_path)] == codes.tolist()


FLAGS = [
    *(("friends", flag) for flag in ("--weighted", "--replace", "--sampler labor", "--edge-weights", "--residual")),
    *(("friends", flag) for flag in ("--aggregation sum", "--aggregation max", "--norm layer", "--norm batch")),
    *(("friends", f"--model {model}") for model in ("gat", "gatv2 --heads 2", "gin", "rgcn")),
    ("friends", "--learn-rows all"),
    *(("typed", flag) for flag in ("--fanout follows=0,1,0", "--as-of 2024-01-10")),
    *(("typed", f"--as-of end --temporal {flag}") for flag in ("recent", "uniform --weighted")),
    *(("typed", flag) for flag in ("--edge-weights", "--model gat", "--model gatv2 --as-of end --temporal recent")),
]


@pytest.mark.parametrize(("store", "flags"), FLAGS)
def test_a_flag_changes_the_model_and_predictions_match_the_report(cli, shop, tmp_path, store, flags):
    common = {"model": "sage", "epochs": 2, "hidden": 16, "batch_size": 48}
    words = [word for name, value in common.items() for word in (f"--{name}", value)]
    words += "--fanout", "2,2,2", "--out", tmp_path / "run", "--json", *flags.split()
    results = cli("gnn", "train", shop[store], *words).json
    assert results["loss"] != shop.run(store, fanout=[2, 2, 2], **common)["loss"]
    rows = predicted(results, tmp_path, split="test")
    right = [float(row["score"]) for row in rows if row["prediction"] == "abcd"[int(row["id"]) % 4]]
    assert len(right) / len(rows) == pytest.approx(results["test_accuracy"])


@pytest.mark.parametrize(
    ("store", "flags", "message"),
    [
        ("follows", "--weighted", "its edges have no weights"),
        ("follows", "--temporal recent", "has no times"),
        ("friends", "--replace --sampler labor", "LABOR draws without replacement"),
        ("friends", "--model gcn --aggregation max", "applies only with --model sage"),
        ("friends", "--model gat --heads 3", "Give a multiple"),
        ("friends", "--task regression", "the label 'a' is not a number"),
        ("typed", "--as-of end --temporal recent --replace", "draws nothing at random"),
        ("typed", "--fanout likes=2,2", "has no edge type 'likes'"),
        ("typed", "--fanout 2,2 --fanout buys=2", "differ in length"),
        ("typed", "--node-type item", "has no class labels"),
        ("typed", "--node-type users", "Did you mean 'user'"),
        ("typed", "--model gcn_cv", "classifies nodes of one type"),
        ("fraud", "--model gcn", "nearest to it is --model rgcn"),
    ],
)
def test_bad_requests_write_nothing(cli, shop, tmp_path, store, flags, message):
    assert message in cli("gnn", "train", shop[store], "--out", tmp_path / "run", *flags.split()).error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("settings", [{}, {"split": "random"}, {"temporal": "uniform", "fanout": [2]}])
def test_fraud_is_found_from_an_edges_features_and_its_ends(shop, tmp_path, settings):
    results = shop.run("fraud", epochs=20, batch_size=128, lr=0.01, **settings)
    truth = {row["id"]: row for row in read_rows(shop.folder / "buys.csv")}
    rows = predicted(results, tmp_path)
    ends = [(row["id"], row["source"], row["target"]) for row in rows]
    assert ends == [(row["id"], row["user_id"], row["item_id"]) for row in truth.values()]
    test = {row["id"] for row in predicted(results, tmp_path, split="test")}
    if "split" not in settings:
        assert test == {f"t{number}" for number in range(PURCHASES * 9 // 10, PURCHASES)}
    labels, scores = np.transpose(
        [(int(truth[r["id"]]["fraud"]), float(r["probability"])) for r in rows if r["id"] in test]
    )
    assert metrics.roc_auc_score(labels, scores) == pytest.approx(results["test_auc"], abs=1e-3)
    assert metrics.log_loss(labels, scores) == pytest.approx(results["test_loss"], rel=1e-3)
    assert results["test_auc"] > 0.95


@pytest.mark.parametrize(("spacing", "flags"), [(1.25, []), (1, ["--task", "regression"])])
def test_regression_answers_in_the_labels_units(cli, tmp_path, spacing, flags):
    x = np.random.default_rng(0).integers(40, size=200)
    nodes = write_rows(tmp_path / "n.csv", ["id", "x", "label"], zip(range(200), x, 1000 + spacing * x, strict=True))
    edges = write_rows(tmp_path / "e.csv", ["src", "dst"], [(node, (7 * node + 1) % 200) for node in range(200)])
    kind = ["--feature-columns", "x", *(["--label-kind", "classes"] if flags else [])]
    assert cli("import", tmp_path / "store", "--edges", edges, "--nodes", nodes, *kind).status == 0
    results = cli("gnn", "train", tmp_path / "store", "--out", tmp_path / "run", "--epochs", 40, "--json", *flags).json
    rows = predicted(results, tmp_path, split="test")
    pair = [1000 + spacing * x[int(row["id"])] for row in rows], [float(row["prediction"]) for row in rows]
    expected = metrics.mean_squared_error(*pair) ** 0.5, metrics.mean_absolute_error(*pair), metrics.r2_score(*pair)
    assert [results[f"test_{name}"] for name in ("rmse", "mae", "r2")] == pytest.approx(expected, rel=1e-4)
    assert results["test_r2"] > 0.95


@pytest.mark.parametrize(
    ("store", "settings"),
    [
        ("typed", {"model": "rgcn"}),
        ("two-sided", {"task": "link"}),
        ("timed", {"task": "link"}),
        ("follows", {"model": "node2vec"}),
        ("fraud", {}),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one_on_other_threads(shop, tmp_path, store, settings):
    settings |= {"hidden": 8, "batch_size": 40 if store in ("typed", "follows") else 400}
    gm.train(shop[store], tmp_path / "whole", max_steps=5, **settings)
    gm.train(shop[store], tmp_path / "broken", max_steps=2, **settings)
    gm.set_threads(3)
    gm.train(shop[store], tmp_path / "broken", resume=True, max_steps=5, num_workers=2)
    whole, broken = (RunFolder(tmp_path / name).read_checkpoint().weights for name in ("whole", "broken"))
    for name in whole:
        np.testing.assert_array_equal(whole[name], broken[name])


def test_stars_that_were_imported_as_classes_are_numbers_for_a_regression(cli, tmp_path):
    stars = [(user, film, 1 + 2 * (user % 2) + film % 3) for user in range(20) for film in range(12)]
    table, store = write_rows(tmp_path / "stars.csv", ["user", "film", "stars"], stars), tmp_path / "store"
    assert cli("import", store, "--edges", table, "--two-sided", "--label", "stars").status == 0
    words = "gnn", "train", store, "--out", tmp_path / "run", "--task", "regression", "--lr", 0.02, "--json"
    assert cli(*words, "--epochs", 2).json["test_rmse"] > 0.4
    results = cli(*words, "--epochs", 40, "--resume").json
    assert results["test_rmse"] < 0.4
    assert [float(row["prediction"]) for row in predicted(results, tmp_path)] == pytest.approx(
        [number for _, _, number in stars], abs=0.8
    )
