"""The report in a real browser."""

import shutil

import numpy as np

import graphmill as gm
from graphmill.pages.blocks import LegendKey
from graphmill.pages.charts import Line, lines
from graphmill.runtime.run_folder import RunFolder
from tests.browser import overflows
from tests.streams import configure, day, put_days

# The labels that touch another, and the labels and dots that lie outside their chart.
MISPLACED = """() => [...document.querySelectorAll("svg")].flatMap((svg) => {
  const box = (node) => node.getBoundingClientRect(), frame = box(svg), labels = [...svg.querySelectorAll("text")];
  const touch = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const outside = (a) => a.left < frame.left || a.right > frame.right || a.bottom > frame.bottom + 2;
  return [
    ...labels.filter((one, at) => labels.slice(0, at).some((other) => touch(box(one), box(other)))),
    ...[...svg.querySelectorAll("text, circle")].filter((one) => outside(box(one))),
  ].map((one) => one.textContent);
})"""


def show(page, folder):
    page.goto((folder / "report.html").as_uri())
    assert page.requested == [page.url] and not page.locator("script, img, b, link, [src], [href]").count()
    assert page.evaluate(MISPLACED) == [] and not overflows(page, 380) and not overflows(page, 1280)
    return page.locator("h2").all_text_contents()


def chart(page, title):
    return page.locator(f'svg[aria-label="{title}"]').first


def test_a_run_is_drawn_as_it_was_logged_and_text_stays_text(page, report, node_run, tmp_path):
    run = shutil.copytree(node_run, tmp_path / "<img src=x onerror=alert(1)>")
    errors = report(run)[0]["errors"]
    sections = ["Results", "Learning curves", "Throughput and time", "Errors", "Embedding map", "Settings"]
    assert show(page, tmp_path) == sections
    assert run.name in page.inner_text("h1") and "<b>bee</b>" in page.inner_text("body")
    heights = (
        chart(page, "Validation loss").locator("circle").evaluate_all("all => all.map(one => one.cy.baseVal.value)")
    )
    assert np.corrcoef(heights, [line["valid_loss"] for line in RunFolder(run).read_log()])[0, 1] < -0.9999
    dots = chart(page, "75 test nodes")
    assert dots.locator("circle").count() == 75
    assert dots.locator(".wrong").count() == sum(one["examples"] for one in errors["confusions"])


def test_runs_of_any_kind_stand_side_by_side(page, report, node_run, triple_run, shop, tmp_path):
    other = gm.train(RunFolder(node_run).read_record().store.path, tmp_path / "other", epochs=2, hidden=4)["run"]
    links = shop.run("timed", epochs=2, hidden=8, task="link")["run"]
    names = [run["name"] for run in report(node_run, other, triple_run, links)]
    show(page, tmp_path)
    assert page.locator("table").first.locator("th").all_text_contents() == ["", *names]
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
    assert show(page, tmp_path) == ["Results", "By slice", "Throughput and time", "Embedding map", "Settings"]
    assert chart(page, "mrr").locator("circle title").all_text_contents() == [
        f"published, slice {one['label']}: {one['metrics']['mrr']:.4g}" for one in slices[1:]
    ]
    assert page.locator(".bar").count() == 5


def test_long_flat_and_extreme_lines_stay_readable(page):
    key, steps = LegendKey("run", "c0"), np.arange(1, 100_001.0)
    spike = np.where(steps == 77_777, 9.0, 1.0)
    series = [spike, np.zeros(3), np.array([0.5]), np.array([1e-9, np.nan, 3e-9]), np.array([1e30, 2, -7e29])]
    charts = [lines("line", "step", [Line(key, steps[: len(values)], values)]) for values in series]
    page.set_content('<body style="width: 540px; font: 12px sans-serif">' + "".join(charts))
    assert page.evaluate(MISPLACED) == [] and len(charts[0]) < 20_000
    assert page.locator("polyline").first.bounding_box()["height"] > 150
