"""The report in a real browser."""

import gzip
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from graphmill.profile import analyse
from tests.profile.builders import ascend_rank, gpu_cluster

# The report forbids scripts, so a page around it does the measuring.
PROBE = """<!doctype html><iframe src="report.html" style="width: %dpx; height: 900px"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query, root = page) => [...root.querySelectorAll(query)];
  const box = (node) => node.getBoundingClientRect();
  const touch = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const labels = all("svg text").map(box);
  document.querySelector("pre").textContent = JSON.stringify({
    text: page.body.innerText,
    headings: all("h2").map((node) => node.textContent),
    height: page.body.scrollHeight,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    active: all("script, img, iframe, link, [src], [href], [onerror]").length,
    bars: all(".bar", all("svg")[0]).map((node) => box(node).width),
    cells: all(".cell").map((node) => box(node).width),
    marks: all("text.mark").map((node) => node.textContent),
    rings: all(".ring").length,
    collisions: labels.filter((a, i) => labels.slice(0, i).some((b) => touch(a, b))).length,
  });
};
</script>"""


@pytest.fixture
def browse(tmp_path_factory):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("needs chromium on PATH")

    def measure(result, width=1280):
        probe = Path(result["output"], "probe.html")
        probe.write_text(PROBE % width)
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
        flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command = [browser, *flags.split(), f"--user-data-dir={tmp_path_factory.mktemp('browser')}", probe.as_uri()]
        page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
        return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", page, re.DOTALL)[1]))

    return measure


def test_names_stay_text_and_a_narrow_window_fits(browse, tmp_path):
    name = '"></td></svg><img src=x onerror=alert(1)><script>alert(2)</script>'
    folder = gpu_cluster(tmp_path / "<img src=y>", compute={2: 1.5})
    for path in folder.iterdir():
        content = gzip.decompress(path.read_bytes()).replace(b'"load"', json.dumps(name).encode())
        path.write_bytes(gzip.compress(content))
    (folder / "<img src=z>.json").write_text("{}")
    page = browse(analyse(folder), width=600)
    assert page["headings"] == ["Findings", "Time by rank", "Links", "Step times", "Top operations"]
    assert all(text in page["text"] for text in (name, "<img src=y>", "<img src=z>", "Rank 2 holds the others up"))
    assert (page["active"], page["overflows"], page["marks"], len(page["bars"])) == (0, False, ["rank 2"], 4)


def test_a_thousand_ranks_stay_readable(browse, tmp_path):
    for rank in range(1024):
        ascend_rank(tmp_path, rank, 1024, compute=1000 if rank == 777 else 700, slow=5 if rank == 300 else 1)
    page = browse(analyse(tmp_path))
    assert "from rank 300 to rank 301" in page["text"]
    assert (page["marks"], page["rings"], page["collisions"], page["overflows"]) == (["rank 777"], 1, 0, False)
    assert len(page["bars"]) == 1024
    assert min(page["bars"]) >= 1
    assert min(page["cells"]) >= 6
    assert page["height"] < 3000
