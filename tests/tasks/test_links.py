"""`--task link` and `--task embed`, from the command line to the file."""

from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest

import graphmill as gm
from graphmill.prediction.gnn.run_predictor import RunPredictor
from tests.shop import ITEMS, USERS, read_rows, write_rows


@pytest.fixture(scope="module")
def recommender(shop):
    return shop.run("two-sided", task="link", epochs=12, batch_size=256)


@pytest.fixture
def predict(cli, recommender, tmp_path):
    def run(*flags, run=recommender["run"], refused=False):
        outcome = cli("gnn", "predict", run, "--out", tmp_path / "out.csv", "--force", "--json", *flags)
        return outcome.error if refused else outcome.json and read_rows(tmp_path / "out.csv")

    return run


def lists(rows):
    found = defaultdict(list)
    for row in rows:
        found[int(row["id"])].append(int(row["prediction"]))
        assert int(row["rank"]) == len(found[int(row["id"])])
    return dict(found)


def test_it_learns_tastes_and_beats_the_most_popular(recommender, cli):
    assert recommender["test_auc"] > 0.8
    assert recommender["test_recall@10"] > 1.5 * recommender["baselines"]["most_popular"]["recall@10"]
    assert "finished link run\n" in cli("info", recommender["run"]).stdout


def test_times_choose_the_split_and_add_a_baseline(shop):
    results = shop.run("timed", task="link", epochs=8, batch_size=256)
    assert (results["settings"]["split"], results["settings"]["temporal"]) == ("time", "recent")
    assert results["split_edges"] == {"train": 1020, "valid": 60, "test": 120}
    assert results["test_mrr"] > results["baselines"]["most_popular"]["mrr"]
    assert results["baselines"].keys() == {"most_popular", "most_recent", "recently_popular", "item_neighbors"}


@pytest.mark.parametrize("task", ["link", "edge"])
def test_a_split_that_was_asked_of_import_holds_in_training(shop, cli, tmp_path, task):
    words = "--edges", shop.folder / "buys.csv", "--two-sided", "--time", "when", "--label", "fraud"
    assert cli("import", tmp_path / "store", *words, "--split", "random", "--split-fractions", "50,25,25").status == 0
    results = gm.train(tmp_path / "store", tmp_path / "run", task=task, max_steps=1)
    assert results["settings"]["split"] == "random"
    assert results["split_edges"] == pytest.approx({"train": 600, "valid": 300, "test": 300}, abs=5)


def test_recommendations_are_the_best_that_a_user_lacks(predict, recommender, shop):
    has = {(int(row["user_id"]), int(row["item_id"])) for row in read_rows(shop.folder / "buys.csv")}
    users, items = np.divmod(np.arange(USERS * ITEMS), ITEMS)
    scores = RunPredictor.open(recommender["run"]).link_scores(users, items).reshape(USERS, ITEMS)
    order = np.argsort(-scores, axis=1).tolist()
    rows = predict("--top-k", 3)
    assert lists(rows) == {u: [i for i in order[u] if (u, i) not in has][:3] for u in range(USERS)}
    assert float(rows[0]["score"]) == pytest.approx(scores[0, int(rows[0]["prediction"])], abs=1e-5)
    assert lists(predict("--keep-known")) == {user: order[user][:10] for user in range(USERS)}


def test_ids_and_candidates(predict, tmp_path):
    everything = lists(predict("--top-k", 100, "--keep-known"))
    ids = write_rows(tmp_path / "ids.csv", ["customer"], [[7], [2]])
    among = write_rows(tmp_path / "among.csv", [5], [[40], [11], [5]])
    found = lists(predict("--ids", ids, "--candidates", among, "--keep-known"))
    assert list(found.items()) == [(u, [i for i in everything[u] if i in (5, 11, 40)]) for u in (7, 2)]
    pairs = write_rows(tmp_path / "pairs.csv", ["user", "item"], [[3, 1], [3, 7], [9, 0], [3, 1]])
    assert lists(predict("--candidates", pairs)) == {3: [i for i in everything[3] if i in (1, 7)], 9: [0]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("item,user\n1,3\n", {3: [1]}),
        ("when,Item ID,stars,userId\n7,1,5,3\n", {3: [1]}),
        ("customer,item\n3,1\n", {3: [1]}),
        ("item_id,price\n1,3\n", {3: [1], 9: [1]}),
        ("Offers of May 2024\n\nitem_id\n1\n", {3: [1], 9: [1]}),
        ("id,title\n1,Emma\n", {3: [1], 9: [1]}),
    ],
)
def test_columns_of_ids_are_found_by_name(predict, tmp_path, content, expected):
    ids = write_rows(tmp_path / "ids.csv", ["age", "user_id"], [[1, 3], [2, 9]])
    (tmp_path / "list.csv").write_text(content)
    assert lists(predict("--ids", ids, "--candidates", tmp_path / "list.csv", "--keep-known")) == expected


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--candidates", "item\n3\n100\n", "line 3, column 'item': no item has the id '100'"),
        ("--candidates", "user,item\n100,3\n3,100\n", "line 3, column 'item': no item has the id '100'"),
        ("--candidates", "1,2,3\n", "has 3 columns, and should have 1 or 2"),
        ("--candidates", "user_id\n1\n", "is called after the type 'user', and ids of 'item' belong here"),
        ("--ids", "", "has no rows"),
        ("--ids", "user\n", "has no rows"),
        ("--ids", "007\n1\n", "no user has the id '007'"),
    ],
)
def test_bad_lists_of_ids(predict, tmp_path, flag, content, message):
    (tmp_path / "list.csv").write_text(content)
    assert message in predict(flag, tmp_path / "list.csv", refused=True)
    assert not (tmp_path / "out.csv").exists()


def test_flags_that_do_not_apply(predict, shop):
    assert "--split: does not apply to recommendations" in predict("--split", "test", refused=True)
    assert "has no node type 'shop'" in predict("--embeddings", "--node-type", "shop", refused=True)
    assert "does not predict links" in predict("--top-k", 3, run=shop.run("follows", epochs=1)["run"], refused=True)


@pytest.mark.parametrize(("store", "model"), [("follows", "sage"), ("follows", "node2vec"), ("two-sided", "node2vec")])
def test_embeddings_without_labels_put_like_with_like(shop, tmp_path, store, model):
    results = shop.run(store, task="embed", model=model, epochs=10, batch_size=64, hidden=16)
    assert results["test_auc"] is None
    gm.predict(results["run"], tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert set(table.get("type", ["user", "item"])) == {"user", "item"}
    rows, tastes = np.array(table["embedding"]), np.array(table["id"], int) % 4
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    nearest = np.argsort(-rows @ rows.T, axis=1)[:, 1]
    assert np.mean(tastes[nearest] == tastes) > 0.8


@pytest.mark.parametrize(
    ("store", "flags", "message"),
    [
        ("two-sided", "", "learn from its edges with --task link"),
        ("two-sided", "--task link --split time", "no times to split by"),
        ("two-sided", "--task link --split given", "no split of their own"),
        ("two-sided", "--task link --model gin", "nearest to it is --model sage --aggregation sum"),
        ("two-sided", "--task link --metric f1", "'f1' is no metric of a link task"),
        ("two-sided", "--task link --split-fractions 0.9,0,0.1", "its valid split has no new link"),
        ("two-sided", "--task edge", "have no labels"),
        ("typed", "--task link", "Name one with --edge-type"),
        ("typed", "--task link --edge-type buy", "has no edge type 'buy'"),
        ("follows", "--negatives 3", "--negatives 3: applies only with --task link or embed"),
        ("follows", "--model node2vec --task node", "learns from the edges alone"),
    ],
)
def test_bad_requests_write_nothing(cli, shop, tmp_path, store, flags, message):
    assert message in cli("gnn", "train", shop[store], "--out", tmp_path / "run", *flags.split()).error
    assert not (tmp_path / "run").exists()
