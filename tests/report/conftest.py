import pytest

from tests.browser import browser, page, screen  # noqa: F401
from tests.kge.conftest import family  # noqa: F401
from tests.serve.conftest import node_run, triple_run  # noqa: F401


@pytest.fixture
def report(cli, tmp_path):
    """What `--json` says of each run. The page is tmp_path / "report.html"."""
    return lambda *words: cli("report", *words, "--out", tmp_path, "--force", "--json").json["runs"]
