import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _other_ranks_find_the_jobs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
