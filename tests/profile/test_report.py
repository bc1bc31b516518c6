"""The report in a real browser."""

import gzip
import json
from pathlib import Path

from graphmill.profile import analyse
from tests.browser import browser, check_charts, page  # noqa: F401
from tests.profile.builders import ascend_rank, gpu_cluster

# ruff: noqa: F811


def show(page, result, name):
    page.goto(Path(result["output"], "report.html").resolve().as_uri())
    check_charts(page, name)
    assert not page.locator("script, img, iframe, link, [src], [href], [onerror]").count()
    return page.inner_text("body")


def widths(shapes):
    return shapes.evaluate_all("all => all.map((one) => one.getBoundingClientRect().width)")


def test_names_stay_text_and_a_narrow_window_fits(page, tmp_path):
    name = '"></td></svg><img src=x onerror=alert(1)><script>alert(2)</script>'
    folder = gpu_cluster(tmp_path / "<img src=y>", compute={2: 1.5})
    for path in folder.iterdir():
        content = gzip.decompress(path.read_bytes()).replace(b'"load"', json.dumps(name).encode())
        path.write_bytes(gzip.compress(content))
    (folder / "<img src=z>.json").write_text("{}")
    shown = show(page, analyse(folder), "profile")
    assert page.locator("h2").all_text_contents() == [
        "Findings",
        "Time by rank",
        "Links",
        "Step times",
        "Top operations",
    ]
    assert all(text in shown for text in (name, "<img src=y>", "<img src=z>", "Rank 2 holds the others up"))
    assert page.locator("text.mark").all_text_contents() == ["rank 2"]
    assert page.locator(".chart").first.locator(".bar").count() == 4


def test_a_moving_stall_is_marked_in_each_step(page, tmp_path):
    result = analyse(Path(__file__).with_name("recorded") / "moving-loader", output=tmp_path)
    shown, stalls = show(page, result, "stall"), result["findings"][0]["evidence"]["stalls"]
    assert "A stall moves from rank to rank" in shown and "waiting for input" in shown and "No straggler" not in shown
    assert page.locator("line.mark").count() == len(stalls)


def test_a_thousand_ranks_stay_readable(page, tmp_path):
    for rank in range(1024):
        ascend_rank(tmp_path, rank, 1024, compute=1000 if rank == 777 else 700, slow=5 if rank == 300 else 1)
    assert "from rank 300 to rank 301" in show(page, analyse(tmp_path), "thousand")
    assert page.locator("text.mark").all_text_contents() == ["rank 777"] and page.locator(".ring").count() == 1
    bars = widths(page.locator(".chart").first.locator(".bar"))
    assert len(bars) == 1024 and min(bars) >= 0.95 and min(widths(page.locator(".cell"))) >= 6
    assert page.evaluate("document.body.scrollHeight") < 3000
