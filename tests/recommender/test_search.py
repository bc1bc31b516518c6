"""`graphmill train --task link`: its figures are those of its files, and no held-out link reaches it."""

import math
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm
from graphmill.prediction.links.evaluation import held_out
from graphmill.prediction.links.predictor import LinkPredictor
from graphmill.settings.auto import AutoSettings
from graphmill.training.links import search
from graphmill.training.links.planning import split_settings
from tests.recommender.conftest import EACH, ITEMS, USERS, purchases, recommender, shop_store
from tests.shop import read_rows, write_rows


def last_of_each(rows, back=1):
    histories = defaultdict(list)
    for row in rows:
        histories[row[0]].append(row)
    return [own[-back] for own in histories.values()]


def scored(path, answers, k=10):
    """Recall and NDCG of a written file."""
    lists, wanted, recalls, gains = defaultdict(list), defaultdict(set), [], []
    for row in read_rows(path):
        lists[row["id"]].append(row["prediction"])
    for user, item, _ in answers:
        wanted[user].add(item)
    assert lists.keys() == wanted.keys() and {*map(len, lists.values())} == {k}
    for user, items in wanted.items():
        ideal = sum(1 / math.log2(place + 2) for place in range(min(k, len(items))))
        recalls.append(len(items & {*lists[user]}) / len(items))
        gains.append(sum(1 / math.log2(at + 2) for at, item in enumerate(lists[user]) if item in items) / ideal)
    return pytest.approx((np.mean(recalls), np.mean(gains)), abs=1e-9)


def test_it_beats_the_baselines_and_its_file_has_the_reported_figures(run, cli, tmp_path):
    assert run["split_edges"] == {"train": USERS * (EACH - 2), "valid": USERS, "test": USERS}
    assert run["baselines"].keys() == {"most_popular", "most_recent", "item_neighbors"}
    assert run["test_ndcg@10"] > 1.3 * max(own["ndcg@10"] for own in run["baselines"].values())
    assert {"fusion", "ranker", "sasrec"} <= {line["model"] for line in run["tried"]}
    assert run["test_accuracy"] > 0.75  # The scores are calibrated.
    assert cli("predict", run["run"], "--split", "test", "--out", tmp_path / "top.csv").status == 0
    assert (run["test_recall@10"], run["test_ndcg@10"]) == scored(tmp_path / "top.csv", last_of_each(purchases()))
    again = cli("eval", run["run"], "--json").json
    assert all(again[key] == run[key] for key in run if key.startswith(("test_", "baselines")))


@pytest.mark.parametrize("split", ["time", "last", "given"])
def test_no_held_out_link_reaches_a_count_a_candidate_or_the_trees(split, tmp_path, monkeypatch):
    rows, learned, fit = purchases(), [], search.fit_ranker
    valid, test = (last_of_each(rows, 2), last_of_each(rows)) if split == "last" else (rows[1632:1728], rows[1728:])
    monkeypatch.setattr(search, "fit_ranker", lambda data, *more: learned.append(data) or fit(data, *more))
    bought = {row[:2] for row in rows}

    def trained(name, changed):
        """Each of the changed links leads to another item, which its user has not bought."""
        others = {row: (row[0], f"i{(int(row[1][1:]) + ITEMS // 2) % ITEMS}", row[2]) for row in changed}
        own = [row if others.get(row, row)[:2] in bought else others[row] for row in rows]
        if split == "given":
            own = [(*row[:2], "train" if row[2] < 1632 else "valid" if row[2] < 1728 else "test") for row in own]
        store = shop_store(tmp_path / name, own, "split" if split == "given" else "when")
        learned.clear()
        results = recommender(store, tmp_path / name / "run", split=split)
        return results, learned[0], lambda part: held_out(LinkPredictor(results["run"]), part)[0].index.arrays

    (first, data, counts), (second, _, other_counts) = trained("first", []), trained("second", test)
    assert second["test_recall@10"] < first["test_recall@10"] / 3
    np.testing.assert_equal(counts("test"), other_counts("test"))
    lists = [one.predict(tmp_path / f"{at}.csv", split="test") for at, one in enumerate((first, second))]
    assert (first["test_recall@10"], first["test_ndcg@10"]) == scored(Path(lists[0]["out"]), test)
    ours, theirs = ([(row["id"], row["prediction"]) for row in read_rows(Path(one["out"]))] for one in lists)
    assert ours == theirs

    _, other_data, other_counts = trained("third", [*valid, *test])
    np.testing.assert_equal(data._asdict(), other_data._asdict())
    np.testing.assert_equal(counts("valid"), other_counts("valid"))
    assert not np.array_equal(counts("test")["degrees"], other_counts("test")["degrees"])


def test_an_earlier_time_sees_no_later_link_and_a_newer_store_is_tested_on_what_is_new(tmp_path):
    rows = purchases()
    early = recommender(shop_store(tmp_path / "early", rows[:1500]), tmp_path / "run")
    store = shop_store(tmp_path / "whole", rows)
    assert early.predict(store=store, at=1499) == early.predict() != early.predict(store=store)
    later = early.evaluate(store=store)
    assert later["examples"]["test"] == len(rows) - 1350
    assert later["test_ndcg@10"] > later["baselines"]["item_neighbors"]["ndcg@10"]


def test_validation_links_that_come_after_the_test_began_are_not_struck_from_its_lists(cli, tmp_path):
    rows = [(*row[:2], row[2], "train" if row[2] < 1400 else ("valid", "test")[row[2] % 2]) for row in purchases()]
    write_rows(tmp_path / "buys.csv", ["user_id", "item_id", "time", "split"], rows)
    assert (
        cli(
            "import", tmp_path / "store", "--edges", tmp_path / "buys.csv", "--time", "time", "--edge-split", "split"
        ).status
        == 0
    )
    results = recommender(tmp_path / "store", tmp_path / "run")
    results.predict(tmp_path / "top.csv", split="test")
    answers = [row[:3] for row in rows if row[3] == "test"]
    assert (results["test_recall@10"], results["test_ndcg@10"]) == scored(tmp_path / "top.csv", answers)


def test_links_within_one_type_and_a_column_that_counts_them(shop, cli, tmp_path):
    follows = read_rows(shop.folder / "follows.csv")
    degrees = np.bincount([int(row["dst"]) for row in follows])
    lines = [f"{node},{'abcd'[node % 4]},{count}" for node, count in enumerate(degrees)]
    (tmp_path / "users.csv").write_text("\n".join(["id,taste,followers", *lines]))
    assert (
        cli(
            "import", tmp_path / "store", "--edges", shop.folder / "follows.csv", "--nodes", tmp_path / "users.csv"
        ).status
        == 0
    )
    results = recommender(tmp_path / "store", tmp_path / "run")
    assert [*results["left_out"]["node"]] == ["followers"]
    assert results["test_auc"] > 0.75 and results["test_recall@10"] > results["baselines"]["most_popular"]["recall@10"]
    known = {(int(row["src"]), int(row["dst"])) for row in follows} | {(node, node) for node in range(len(degrees))}
    assert known.isdisjoint((row["id"], row["prediction"]) for row in results.predict().to_pylist())


def test_an_interrupted_search_resumes_to_the_same_model(run, cli, tmp_path, monkeypatch):
    store = Path(run["run"]).parent / "store"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search.Searcher, "_test", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        recommender(store, tmp_path / "run", ["trees", "sasrec"], split="last")
    assert "has no model yet" in cli("predict", tmp_path / "run", "--out", tmp_path / "top.csv").error
    assert "planned: ranker, sasrec" in cli("info", tmp_path / "run", "--verify").stdout
    assert "another --top-k" in cli("train", store, "--out", tmp_path / "run", "--resume", "--top-k", 5).error
    monkeypatch.setattr(search, "fit_ranker", None)
    assert "test, item neighbors" in cli("train", store, "--out", tmp_path / "run", "--resume").stdout
    assert gm.predict(tmp_path / "run") == run.predict()


def test_info_report_and_embeddings_and_a_damaged_file(run, cli, tmp_path):
    shutil.copytree(run["run"], copy := tmp_path / "run")
    assert "for user, the item that each links to next" in cli("info", copy, "--verify").stdout
    assert cli("report", copy, "--out", tmp_path / "page.html").status == 0
    assert all(
        text in (tmp_path / "page.html").read_text()
        for text in ("item_neighbors", "links &gt; follows", "degree of the target")
    )
    assert gm.predict(copy, embeddings=True).num_rows == USERS + ITEMS
    (copy / "trials/ranker.json").write_text("{")
    assert "ranker.json" in cli("info", copy, "--verify").error


def test_what_does_not_fit_is_refused_and_a_tiny_graph_gets_a_model(run, shop, cli, tmp_path):
    store, out = Path(run["run"]).parent / "store", ("--out", tmp_path / "run", "--task", "link")
    assert "ndcg@10" in cli("train", store, *out, "--metric", "ndcg").error
    assert "does not apply to --task link" in cli("train", store, *out, "--positive", "yes").error
    assert "no edges" in cli("predict", run["run"], "--store", shop["follows"], "--out", tmp_path / "top.csv").error
    assert not (tmp_path / "run").exists()
    tiny = recommender(shop_store(tmp_path / "tiny", purchases()[:20]), tmp_path / "run")
    assert tiny.predict(top_k=3).num_rows == 3 * USERS


def test_a_last_year_that_has_hardly_begun_is_not_the_whole_test(tmp_path):
    rows = [(user, item, 2000 + time // 240 + (time > 1916)) for user, item, time in purchases()]
    store = shop_store(tmp_path, rows)
    for results in recommender(store, tmp_path / "run"), gm.train(store, tmp_path / "one", task="link", max_steps=1):
        assert results["split_edges"] == {"train": 1440, "valid": 240, "test": 240}


def test_times_that_are_positions_from_the_end_hold_out_each_last_link(tmp_path):
    rows = [(user, item, at % EACH) for at, (user, item, _) in enumerate(sorted(purchases()))]
    assert split_settings(gm.open(shop_store(tmp_path, rows)), AutoSettings(task="link")).split == "last"
