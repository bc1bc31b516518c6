"""The report on a run of `graphmill train`."""

import numpy as np
import pytest
from sklearn.metrics import precision_score, recall_score

import graphmill as gm
from graphmill.report.probabilities import curves_of
from graphmill.runtime.run_folder import RunFolder
from graphmill.store import Categories
from graphmill.tasks.targets import Binary
from tests.report.test_page import show
from tests.searches import churn, searched  # noqa: F401
from tests.shop import read_rows

# ruff: noqa: F811


def accuracy(groups):
    return np.average([one["accuracy"] for one in groups], weights=[one["examples"] for one in groups])


@pytest.mark.parametrize("split", ["test", "valid"])
def test_the_groups_add_up_to_the_figure_of_the_run(cli, churn, tmp_path, split):
    results = RunFolder(churn / "run").read_record().results
    (found,) = cli("report", churn / "run", "-o", tmp_path, "--split", split, "--json").json["runs"]
    assert found["errors"]["examples"] == results["examples"][split] and not found["notes"]
    assert accuracy(found["errors"]["by"]["degree"]) == pytest.approx(results[f"{split}_accuracy"])


def test_periods_add_up_and_a_degree_counts_only_earlier_edges(cli, shop, tmp_path):
    trained = shop.run("fraud", model=["trees"], budget="3s")
    by = cli("report", run := trained["run"], "-o", tmp_path, "--json").json["runs"][0]["errors"]["by"]
    assert len(by["period"]) > 1 and accuracy(by["period"]) == pytest.approx(trained["test_accuracy"])
    groups = by["degree of the source"]
    buys, tested = read_rows(shop.folder / "buys.csv"), set(gm.predict(run, split="test")["id"].to_pylist())
    degrees = [
        sum(other["user_id"] == one["user_id"] and other["when"] < one["when"] for other in buys)
        for one in buys
        if one["id"] in tested
    ]
    assert [one["examples"] for one in groups] == np.unique(np.frexp(degrees)[1], return_counts=True)[1].tolist()


def test_the_page_has_the_question_what_was_tried_and_what_matters(cli, page, churn, searched, tmp_path):
    assert cli("report", churn / "run", searched, "-o", tmp_path).status == 0
    titles = ["Is it good?", "What was tried", "What matters", "Ranking, calibration and threshold"]
    sections, text = show(page, tmp_path, "searches"), page.inner_text("body")
    assert sections[:4] == titles and {"Learning curves", "Errors", "Embedding map"} < set(sections)
    results = RunFolder(churn / "run").read_record().results
    figures = results["test_auc"], results["baselines"]["trees_without_graph"]["auc"], *results["tried"][2]["interval"]
    assert all(f"{figure:.4f}" in text for figure in figures) and "<b>bee</b>" in text
    assert "count(*) = 0 over orders in the next 30d" in text and f"a ring at {results['threshold']:.3f}" in text
    assert gm.explain(churn / "run")["features"][0]["feature"] in text


def test_the_curves_are_those_of_scikit_learn():
    random = np.random.default_rng(0)
    margins = random.normal(size=20_000).round(1)
    probabilities = 1 / (1 + np.exp(-margins))
    truth = random.random(len(margins)) < probabilities
    target = Binary(Categories((~truth).astype(np.int32), np.array([1, 2])))
    target.positive, target.threshold = 0, 0.333
    logits, rows = np.stack([margins, 0 * margins], 1), np.arange(len(truth))
    roc, _, calibration, cuts = curves_of(target, logits, rows).values()
    area = (np.diff(roc.x) * (roc.lines["recall"][1:] + roc.lines["recall"][:-1]) / 2).sum()
    assert area == pytest.approx(target.score(target.condense(logits, rows), rows)["auc"], abs=1e-3)
    np.testing.assert_allclose(calibration.x, calibration.lines["found"], atol=0.04)
    for name, score in ("precision", precision_score), ("recall", recall_score):
        assert cuts.lines[name][cuts.x == 0.333] == pytest.approx([score(truth, probabilities >= 0.333)])
