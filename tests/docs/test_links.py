import os
import re

import pytest

from tests.docs.pages import PAGES, ROOT, anchors, links


def target_of(page, link):
    path, _, anchor = link.partition("#")
    return os.path.normpath(f"{page}/../{path}") if path else page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    local = [(link, *target_of(page, link)) for link in links(page) if not link.startswith("https://")]
    assert [link for link, path, _ in local if not (ROOT / path).exists()] == []
    assert [link for link, path, anchor in local if anchor and anchor not in anchors(path)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {target_of("README.md", link)[0] for link in links("README.md")} == {"README.md"}


def test_the_pages_that_the_code_names_exist():
    sources = [path for folder in ("src", "benchmarks", "examples") for path in (ROOT / folder).glob("*.py")]
    sources += (ROOT / "src").rglob("*.py")
    assert {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))} <= set(PAGES)
