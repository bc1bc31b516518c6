"""Fixtures for every test: the command line, and the outside data where it is at hand."""

import gc
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from graphmill.cli.main import main
from graphmill.kernels.compiler import ahead
from graphmill.runtime.ranks import local
from tests import forks
from tests.shop_stores import Shop

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# With it, tests/gpu runs on hardware. Without it, every test keeps to the CPU, and those get a simulated GPU.
ON_HARDWARE = os.environ.get("GRAPHMILL_TEST_GPU") == "1"
if not ON_HARDWARE:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

SHARED = Path(os.environ.get("GRAPHMILL_SHARED", Path(__file__).parents[2] / "shared"))

# With more ranks than cores, a woken thread of Gloo's displaces the one whose lock it needs, and spins. Under this
# policy it waits its turn, and a collective takes half as long. Threads and processes inherit it.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

ahead.enabled = False  # No core is idle for it. Real processes still compile ahead.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported lasts for the whole run, so the garbage collector need never look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    """An idle worker steals from the end of the other's queue. Given some of these, it would run their job again."""
    items.sort(key=lambda item: item.path.parent.name != "strategies")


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


@pytest.fixture(scope="session", autouse=True)
def _ranks_are_forks():
    with forks.serving(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": forks.Popen}))
        yield


@pytest.fixture(scope="session", autouse=True)
def _without_waiting_for_the_disk():
    """Only a power cut would show the difference. The descriptor must still be open, and real processes still sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="module", autouse=True)
def _late_imports_are_frozen_too():
    gc.collect()
    gc.freeze()


@pytest.fixture
def fresh_ranks(monkeypatch):
    """The other ranks start in new interpreters, as a user's do."""
    monkeypatch.setattr(local, "subprocess", subprocess)


@pytest.fixture
def spawn():
    """Start a command as a real process. Any that is still running at the end of the test is killed."""
    started = []

    def start(*words, largest_file=None, **options):
        if largest_file:
            options["env"] = os.environ | {forks.LARGEST_FILE: str(largest_file)}
        command = [sys.executable, "-m", "graphmill", *map(str, words)]
        popen = subprocess.Popen if words[0] in ("info", "share") else forks.Popen  # These start quickly.
        started.append(popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options))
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


@pytest.fixture(scope="module")
def no_deadline():
    """A small budget plans little, and a busy machine must not cut that short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphmill.training.auto.search._TRYING", 1e6)
        patch.setattr("graphmill.training.auto.search._REFITTING", 1e6)
        yield
