"""The report in a real browser."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import graphmill as gm
from graphmill.pages import blocks
from graphmill.pages.blocks import LegendKey
from graphmill.pages.charts import Line, lines
from graphmill.report.experiment import Outcome
from graphmill.report.sections.verdicts import judge
from graphmill.runtime.run_folder import RunFolder
from tests.browser import check_charts
from tests.graphs import learnable_graph
from tests.streams import configure, day, put_days


def show(page, folder, name=None):
    page.goto((folder / "report.html").as_uri())
    assert page.requested == [page.url] and not page.locator("script, img, b, link, [src], [href]").count()
    check_charts(page, name)
    return page.locator("h2").all_text_contents()


def chart(page, title):
    return page.locator(f'svg[aria-label="{title}"]').first


def test_a_run_is_drawn_as_it_was_logged_and_text_stays_text(page, report, node_run, tmp_path):
    run = shutil.copytree(node_run, tmp_path / "<img src=x onerror=alert(1)>")
    errors = report(run)[0]["errors"]
    sections = [
        "Is it good?",
        "Results",
        "Learning curves",
        "Throughput and time",
        "Errors",
        "Embedding map",
        "Settings",
    ]
    assert show(page, tmp_path, "report") == sections
    assert run.name in page.inner_text("h1") and "<b>bee</b>" in page.inner_text("body")
    heights = (
        chart(page, "Validation loss").locator("circle").evaluate_all("all => all.map(one => one.cy.baseVal.value)")
    )
    assert np.corrcoef(heights, [line["valid_loss"] for line in RunFolder(run).read_log()])[0, 1] < -0.9999
    dots = chart(page, "75 test nodes")
    assert dots.locator("circle").count() == 75
    assert dots.locator(".wrong").count() == sum(one["examples"] for one in errors["confusions"])


def cells(page, section, row):
    return page.locator(f"section:has(h2:text-is('{section}')) tr:has(td:text-is('{row}')) td").all_text_contents()[1:]


def test_it_leads_with_the_verdict_its_speeds_agree_and_the_worst_come_first(screen, report, tmp_path):
    learnable_graph(600, tuple("abcdef")).save(tmp_path / "store")
    results = gm.train(tmp_path / "store", tmp_path / "run", epochs=2, hidden=8, batch_size=50)
    (found,) = report(tmp_path / "run")
    screen.goto((tmp_path / "report.html").as_uri())
    lead, graph = screen.locator(".card").first, gm.open(tmp_path / "store")
    labels = graph.columns["label"].codes
    usual = np.mean(labels[graph.splits["test"]] == np.bincount(labels[graph.splits["train"]]).argmax())
    assert lead.bounding_box()["y"] < 200 and " ".join(lead.inner_text().split()) == found["verdict"]
    assert found["verdict"].startswith("It beats the same answer for all")
    assert (
        f"accuracy is {results['test_accuracy']:.4f}" in found["verdict"] and f"against {usual:.4f}" in found["verdict"]
    )
    examples, ms, rate = (
        float(cells(screen, "Results", row)[0].replace(",", ""))
        for row in ("examples a step", "ms a step", "examples a second")
    )
    assert 1000 * examples / ms == pytest.approx(rate, rel=0.01)
    shown = [*map(float, screen.locator("h3:text('By class') + .table td[data-name=f1]").all_text_contents())]
    listed = [one["f1"] for one in found["errors"]["by"]["class"]]
    assert len(set(shown)) > 3 and shown == sorted(shown) and listed == sorted(listed)


def test_a_held_out_set_goes_by_its_examples_and_not_by_its_store(cli, page, tmp_path):
    first = learnable_graph(120)
    nodes, splits = first.nodes, dict(first.splits)
    changes = {
        "first": {},
        "features": {"columns": dict(nodes.columns) | {"feat": 2 * nodes.columns["feat"]}},
        "swapped": {"splits": splits | {"test": splits["valid"], "valid": splits["test"]}},
    }
    for name, change in changes.items():
        replace(first, node_sets={"node": replace(nodes, **change)}).save(tmp_path / f"{name}-store")
        gm.train(tmp_path / f"{name}-store", tmp_path / name, epochs=1, hidden=4)
    for other, differs in ("features", False), ("swapped", True):
        warned = cli("report", tmp_path / "first", tmp_path / other, "-o", tmp_path, "--force").stderr
        page.goto((tmp_path / "report.html").as_uri())
        assert (
            ("different held-out sets" in warned) == ("different held-out sets" in page.inner_text("body")) == differs
        )


@pytest.mark.parametrize(
    ("metric", "interval", "verdict"),
    [
        ("auc", [0.75, 0.85], "It beats b, the best of the baselines."),
        ("auc", [0.65, 0.95], "It is not clearly better than b."),
        ("rmse", [0.75, 0.85], "It is worse than a."),
        ("rmse", [0.45, 1.15], "It is not clearly better than a."),
    ],
)
def test_a_verdict_minds_the_interval_and_the_metrics_direction(metric, interval, verdict):
    assert (
        judge(Outcome("test", metric, {metric: 0.8}, interval, {"a": {metric: 0.5}, "b": {metric: 0.7}}))[1] == verdict
    )


def test_runs_of_any_kind_stand_side_by_side(page, report, node_run, triple_run, shop, tmp_path):
    other = gm.train(RunFolder(node_run).read_record().store.path, tmp_path / "other", epochs=2, hidden=4)["run"]
    links = shop.run("timed", epochs=2, hidden=8, task="link")["run"]
    names = [run["name"] for run in report(node_run, other, triple_run, links)]
    show(page, tmp_path, "compared")
    results = page.locator("section:has(h2:text-is('Results')) table").first
    assert results.locator("th").all_text_contents() == ["", *names]
    assert results.locator("tbody tr").first.locator("td").all_text_contents() == ["held-out set", "A", "A", "B", "C"]
    warning, best = page.locator(".card").all_inner_texts()[:2]
    assert "figures cannot be compared" in warning and f"Set A: {names[0]}, {names[1]}. Set B:" in warning
    assert best.startswith(f"{names[0]} is the best of 2 runs with the same test examples.")
    assert "It beats a relation's commonest answers" in page.inner_text("section")
    strokes = (
        chart(page, "Training loss")
        .locator("polyline")
        .evaluate_all("all => all.map(one => getComputedStyle(one).stroke)")
    )
    keys = (
        page.locator(".legend")
        .first.locator(".key")
        .evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)")
    )
    assert strokes == keys and len(set(keys)) == 4 == page.locator("svg:has(.frame)").count()
    assert chart(page, "accuracy by degree").locator("polyline").count() == 2
    assert page.locator("tr:has(td:text-is('hidden'))").first.inner_text().split() == ["hidden", "16", "4", "-", "8"]


def test_a_streams_metrics_by_slice(page, report, tmp_path):
    put_days(tmp_path, 5)
    slices = gm.stream.run(configure(tmp_path), until=day(4))["slices"]
    report(tmp_path / "published")
    assert show(page, tmp_path, "stream") == [
        "Is it good?",
        "Results",
        "By slice",
        "Throughput and time",
        "Embedding map",
        "Settings",
    ]
    assert chart(page, "mrr").locator("circle title").all_text_contents() == [
        f"published, slice {one['label']}: {one['metrics']['mrr']:.4g}" for one in slices[1:]
    ]
    assert page.locator(".bar").count() == 5
    own, simple = (np.mean([one["metrics"][name] for one in slices[1:]]) for name in ("mrr", "recurrence_mrr"))
    lead = page.locator(".card").first.inner_text()
    assert f"next-slice mrr is {own:.4f}" in lead and f"against {simple:.4f}" in lead


def test_long_flat_and_extreme_lines_stay_readable(page):
    key, steps = LegendKey("run", "c0"), np.arange(1, 100_001.0)
    spike = np.where(steps == 77_777, 9.0, 1.0)
    series = [spike, np.zeros(3), np.array([0.5]), np.array([1e-9, np.nan, 3e-9]), np.array([1e30, 2, -7e29])]
    charts = [lines("line", "step", [Line(key, steps[: len(values)], values)]) for values in series]
    page.set_content(blocks.page("Lines", "".join(charts), {}))
    check_charts(page)
    assert len(charts[0]) < 20_000
    assert page.locator("polyline").first.bounding_box()["height"] > 150
