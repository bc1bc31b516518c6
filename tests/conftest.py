"""Fixtures for every test: the command line, and the outside data where it is at hand."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from graphmill.cli.main import main
from tests.shop_stores import Shop

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# With it, tests/gpu runs on hardware. Without it, every test keeps to the CPU, and those get a simulated GPU.
ON_HARDWARE = os.environ.get("GRAPHMILL_TEST_GPU") == "1"
if not ON_HARDWARE:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

SHARED = Path(os.environ.get("GRAPHMILL_SHARED", Path(__file__).parents[2] / "shared"))


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def error(self):
        assert self.status == 2, self.stdout + self.stderr
        assert "Traceback" not in self.stderr
        return self.stderr


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""

    def run(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def spawn():
    """Start a command as a real process. Any that is still running at the end of the test is killed."""
    started = []

    def start(*words, **options):
        command = [sys.executable, "-m", "graphmill", *map(str, words)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        with process:
            pass


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the outside data in ../shared (or in $GRAPHMILL_SHARED)")
    return SHARED


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(autouse=True)
def _threads_as_they_were(monkeypatch):
    """`--threads` and `set_threads` last for the process, which here runs many commands."""
    monkeypatch.setattr("graphmill.support.threads._chosen", None)


@pytest.fixture
def small_is_large(monkeypatch):
    """Under a limit, even a test's features stay on disk, and are read in many pieces."""
    monkeypatch.setattr("graphmill.store.on_disk.SMALL_TABLE", 0)
    monkeypatch.setattr("graphmill.store.row_file.SLOT_BYTES", 1 << 15)
