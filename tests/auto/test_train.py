"""`graphmill train` on databases: what it finds, what it must not see, and its run."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import graphmill as gm
from graphmill.training.auto.trees import TreeFitter
from tests.databases import CHURN, KEYS, day, shop, shuffled, store_of, until

pytestmark = pytest.mark.usefixtures("no_deadline")
QUICK = {"model": ["trees"], "budget": "4s"}


@pytest.fixture(scope="module")
def churn(tmp_path_factory, no_deadline):
    folder, tables = tmp_path_factory.mktemp("churn"), shop()
    store = store_of(tables, folder)
    return tables, store, gm.train(store, folder / "run", **CHURN, model=["trees", "sage"], budget="6s")


def test_the_result_has_what_was_tried_and_the_test_of_what_predict_gives(churn):
    _, _, run = churn
    figures = {line["model"]: line["valid_auc"] for line in run["tried"] if line["valid_auc"]}
    assert {line["kind"] for line in run["tried"]} >= {"constant", "trees", "network"}
    assert figures[run["model"]] == max(figures.values()) == pytest.approx(run["valid_auc"])
    assert all(
        line["interval"][0] <= line["valid_auc"] <= line["interval"][1] for line in run["tried"] if line["interval"]
    )
    assert run["test_auc"] > run["baselines"]["trees_without_graph"]["auc"] + 0.1

    labels = pd.read_parquet(f"{run['run']}/data/examples.parquet")
    tested = run.predict(split="test").to_pandas().merge(labels, on=["id", "time"])
    assert roc_auc_score(tested.label, tested.probability) == pytest.approx(run["test_auc"])
    assert f1_score(tested.label, tested.prediction) == pytest.approx(run["test_f1"])
    assert (tested.prediction == (tested.probability >= run["threshold"])).all()
    assert run.evaluate()["test_auc"] == pytest.approx(run["test_auc"])


def test_predict_asks_about_the_active_entities_at_the_end(churn):
    tables, _, run = churn
    end, orders = tables["orders"].placed.max(), tables["orders"]
    now = run.predict().to_pandas()
    assert list(now) == ["id", "prediction", "score", "probability"]
    assert set(now.id) == set(orders.customer_id[orders.placed > end - pd.Timedelta(days=90)])
    pd.testing.assert_frame_equal(run.predict(at=end).to_pandas().drop(columns="time"), now)
    assert run.predict(ids=now.id[[5, 2]]).to_pandas().probability.tolist() == pytest.approx(
        now.probability[[5, 2]].tolist()
    )


@pytest.mark.parametrize("seed", range(2))
def test_rows_after_an_examples_time_change_nothing_for_it(churn, tmp_path, seed):
    """Through the features, the trees, the networks and what was kept of them, also where every row is renumbered."""
    from graphmill.prediction.auto.predictor import AutoPredictor

    tables, store, run = churn
    time = day(np.random.default_rng(seed).integers(120, 330))
    earlier = store_of(shuffled(until(tables, time), seed), tmp_path)
    ids = until(tables, time)["customers"].customer_id
    answers, names = [], [line["model"] for line in run["tried"] if line["kind"] != "blend" and line["valid_auc"]]
    for own in store, earlier:
        predictor = AutoPredictor(run["run"], own)
        examples = predictor.examples_of(predictor.index.numbers(ids), time)
        features = predictor.model.features(seen := predictor.model.seen(examples)).matrix(seen)
        answers.append(
            [features, *predictor.model.member_logits(examples, names).values(), predictor.model.logits(examples)]
        )
    for whole, cut in zip(*answers, strict=True):
        np.testing.assert_allclose(whole, cut, rtol=1e-5, atol=1e-3)


def test_a_time_long_after_the_end_is_answered_as_of_the_end(churn, caplog):
    _, _, run = churn
    now, later = (run.predict(at=at).to_pandas() for at in (day(360), day(2000)))
    assert "long after any row" in caplog.text
    np.testing.assert_allclose(later.probability, now.probability, atol=1e-5)


def test_a_table_as_of_today_does_not_raise_the_figure(churn, tmp_path):
    tables, store, _ = churn
    orders, customers = tables["orders"].groupby("customer_id"), tables["customers"].set_index("customer_id")
    today = customers.assign(last_order=orders.placed.max(), total_spent=orders.total.sum()).reset_index()
    runs = [
        gm.train(one, tmp_path / name, **CHURN, **QUICK)
        for name, one in [("plain", store), ("today", store_of(tables | {"customers": today}, tmp_path))]
    ]
    assert set(runs[1]["left_out"]["customers"]) == {"last_order", "total_spent"}
    assert runs[1]["test_auc"] == runs[0]["test_auc"]


def in_text(tables, random):
    words = [f"w{number}" for number in range(300)]
    labels = random.random(len(tables["customers"])) < 0.4
    notes = [" ".join(random.permutation([*random.choice(words, 8), "broken" if bad else "w0"])) for bad in labels]
    reviews = pd.DataFrame({"customer_id": tables["customers"].customer_id, "written": day(200), "body": notes})
    return {"reviews": reviews}, labels, "reviews.body", "broken"


def in_a_date(tables, random):
    born = day(-random.integers(7000, 20_000, len(tables["customers"])))
    return {"customers": tables["customers"].assign(born=born)}, born.day_of_week >= 5, "born", "weekday(born)"


def two_references_away(tables, random):
    dear = (
        tables["lines"].merge(tables["orders"]).query("placed <= '2024-10-27'").groupby("customer_id").price.mean() > 10
    )
    return {}, tables["customers"].customer_id.isin(dear.index[dear]), "orders.lines.price", "mean(orders.lines.price)"


@pytest.mark.parametrize("plant", [in_text, in_a_date, two_references_away])
def test_an_answer_that_lies_in_one_place_is_found_and_named(plant, tmp_path):
    tables = shop(customers=500)
    changed, labels, column, feature = plant(tables, np.random.default_rng(0))
    keys = KEYS | {"reviews": {"time": "written", "references": {"customer_id": "customers"}}}
    examples = pd.DataFrame({"id": tables["customers"].customer_id, "time": "2024-10-27", "label": np.asarray(labels)})
    examples.assign(split=["train", "train", "train", "valid", "test"] * 100).to_csv(tmp_path / "examples.csv")
    store = store_of(tables | changed, tmp_path, keys)
    run = gm.train(store, tmp_path / "run", table="customers", examples=tmp_path / "examples.csv", **QUICK)
    assert run["test_auc"] > 0.95
    for explained in run.explain(), run.explain("c3", at="2024-10-27"):
        assert explained["columns"][0]["column"] == column
        assert feature in explained["features"][0]["feature"]
    assert plant is in_a_date or explained["rows"][0]["table"] in column.split(".")


def test_overlapping_windows_in_a_file_do_not_tell_each_other(tmp_path):
    """The label is a coin that is thrown every 60 days, and each example asks about the next throw."""
    tables, random = shop(customers=100), np.random.default_rng(0)
    examples = pd.DataFrame({"id": tables["customers"].customer_id}).merge(
        pd.DataFrame({"day": range(180, 300, 6)}), "cross"
    )
    coins = random.integers(2, size=(100, 7))
    examples = examples.assign(time=day(examples.day), label=coins[examples.id.str[1:].astype(int), examples.day // 60])
    examples["split"] = np.select([examples.day < 222, examples.day < 240], ["train", "valid"], "test")
    examples.drop(columns="day").to_csv(tmp_path / "examples.csv")
    run = gm.train(
        store_of(tables, tmp_path), tmp_path / "run", table="customers", examples=tmp_path / "examples.csv", **QUICK
    )
    assert run["test_auc"] < 0.65


def test_a_later_store_is_evaluated_and_warm_started_on_what_is_new(churn, tmp_path):
    tables, store, _ = churn
    earlier = gm.train(store_of(until(tables, day(240)), tmp_path), tmp_path / "earlier", **CHURN, **QUICK)
    learned = pd.read_parquet(tmp_path / "earlier/data/examples.parquet").query("split != 'test'").time.max()
    later = earlier.evaluate(store=store)
    assert pd.Timestamp(later["period"][0]) >= learned + pd.Timedelta(days=30)
    assert later["examples"]["test"] > 2 * earlier["examples"]["test"]
    assert later["test_auc"] > 0.7
    assert "orders.total" not in [line["column"] for line in later["drift"]]
    orders = tables["orders"].assign(total=lambda rows: rows.total * np.where(rows.placed > day(200), 5, 1))
    drifted = earlier.evaluate(store=store_of(tables | {"orders": orders}, tmp_path / "dearer"))["drift"]
    assert "orders.total" in [line["column"] for line in drifted]

    warm = gm.train(store, tmp_path / "warm", warm_start=tmp_path / "earlier", budget="4s")
    assert any(line["model"].endswith("-warm") and line["valid_auc"] > 0.7 for line in warm["tried"])
    with pytest.raises(gm.InputError, match="another question"):
        gm.train(store, tmp_path / "other", warm_start=tmp_path / "earlier", window="7d")


def test_an_interrupted_replacement_keeps_the_old_run_and_resumes_to_the_same_result(churn, tmp_path, monkeypatch):
    _, store, old = churn
    shutil.copytree(old["run"], run := tmp_path / "run")
    (run / "notes.txt").write_text("mine")
    flags, fit, fits = CHURN | QUICK | {"window": "20d"}, TreeFitter.fit, []

    def interrupted(self, trial, own):
        fits.append(trial.name)
        if len(fits) == 2:
            raise KeyboardInterrupt
        return fit(self, trial, own)

    whole = gm.train(store, tmp_path / "whole", **flags)
    monkeypatch.setattr(TreeFitter, "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gm.train(store, run, force=True, **flags)
    assert gm.predict(run).equals(old.predict())
    with pytest.raises(gm.InputError, match="another --window"):
        gm.train(store, run, resume=True, window="30d")
    resumed = gm.train(store, run, resume=True)
    assert fits[2] == fits[1] != fits[0]
    assert resumed.predict().equals(whole.predict())
    assert (run / "notes.txt").read_text() == "mine"
    assert not list(run.glob("trials/sage*"))


def test_trees_are_kept_as_text_and_damage_is_found(churn, tmp_path):
    shutil.copytree(churn[2]["run"], run := tmp_path / "run")
    for path in run.glob("trials/trees*.json"):
        assert json.loads(path.read_text())["boosters"][0][0] == "tree"
        path.write_text(path.read_text().replace("leaf_value=", "leaf_value=1", 1))
    with pytest.raises(gm.InputError, match="does not match its checksum"):
        gm.evaluate(run)


def test_the_command_prints_one_table_and_refuses_what_does_not_fit(churn, cli, tmp_path):
    _, store, run = churn
    printed = cli("train", store, "--out", run["run"], "--resume").stdout
    assert all(line["model"] in printed for line in run["tried"])
    assert "The graph helped" in printed
    assert "a run is already there" in cli("train", store, "--out", run["run"]).error
    assert "has no labels. Ask about the future" in cli("train", store, "--out", tmp_path / "run").error
    question = "--for", "customers", "--over", "orders", "--window", "30d", "--out", tmp_path / "run"
    assert "have the same label" in cli("train", store, *question, "--target", "count(*) < 0").error
    assert "no length of time" in cli("train", store, *question, "--target", "count(*)", "--budget", "soon").error
    assert not (tmp_path / "run").exists()
    assert "Give a date" in cli("predict", run["run"], "--at", "12", "-o", tmp_path / "out.csv").error
    assert "no model of triples" in cli("predict", run["run"], "--head", "a").error
