"""The manual as MkDocs builds it."""

import html
import re

from mkdocs.commands.build import build
from mkdocs.config import load_config

from tests.docs.pages import PAGES, ROOT
from tests.released import surface


def test_the_site_builds_with_every_page_flag_public_name_and_route(tmp_path):
    config = load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path))
    config.plugins.on_startup(command="build", dirty=False)
    build(config)  # It is strict, so a broken link or anchor stops it.

    def text(place):
        article = re.search("<article.*</article>", (tmp_path / place).read_text("utf-8"), re.DOTALL)[0]
        return html.unescape(re.sub("<[^>]*>", "", article))

    navigation = (tmp_path / "index.html").read_text("utf-8").partition("<article")[0]
    assert [page for page in PAGES[1:] if f'"{page.removeprefix("docs/")[:-3]}.html"' not in navigation] == []
    for command, flags in surface.commands():
        if any(flag.startswith("argument") for flag in flags) or command.endswith("profile"):
            shown = text(f"reference/commands/{'-'.join(command.split()[2:])}.html") + text("reference.html")
            assert [flag for flag in flags if flag.startswith("--") and flag not in shown and flag != "--help"] == []
    for name, members in surface.python_names():
        if name in surface.MODULES:
            shown, short = text(f"reference/python/{name}.html"), name.replace("graphmill", "gm")
            assert [
                one for one in members if f"{short}.{one}" not in shown and f"{name}.{one}" not in surface.MODULES
            ] == []
    assert "exclude_known: bool" in text("reference/python/graphmill.kge.html")
    assert "POST /v1/suggest" in text("reference/http.html") and "\\|" not in text("training.html")
    # A list or a table that Markdown has not recognised stays in its paragraph.
    for page in tmp_path.glob("*.html"):
        assert not re.findall(r"<p>(?:(?!</p>).)*\n(?:- |\|)", page.read_text("utf-8"), re.DOTALL), page.name
