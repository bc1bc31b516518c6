import pytest
import torch

import graphmill as gm
from graphmill.kernels.gpu import checks, has_triton
from graphmill.runtime import hardware
from graphmill.sampling.device import static_inputs
from graphmill.sampling.device.placement import release_placed
from tests.conftest import ON_HARDWARE
from tests.graphs import learnable_graph

collect_ignore_glob = [] if has_triton() else ["test_*.py"]
IS_USABLE = checks.is_usable
# An epoch is two whole batches and a short one.
SMALL = {"model": "sage", "fanout": [2, 3], "hidden": 8, "batch_size": 24, "epochs": 2, "lr": 0.01, "dropout": 0.3}


@pytest.fixture(autouse=True)
def _trusting(monkeypatch):
    """A wrong kernel must fail its tests, and not give way. No job is too small, and the interpreter's is short."""
    monkeypatch.setattr(checks, "is_usable", lambda key, check: True)
    monkeypatch.setattr(hardware, "LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(static_inputs, "SPARE_ROWS", 16)


@pytest.fixture
def checking(_trusting, monkeypatch, tmp_path):
    """Kernels are checked as for a user, on a card that has no verdicts yet. Calling it stands for a new process."""

    def forget():
        monkeypatch.setattr(checks, "_usable", {})
        monkeypatch.setattr(checks, "_told", set())

    monkeypatch.setattr(checks, "is_usable", IS_USABLE)
    monkeypatch.setattr(checks, "location", lambda: tmp_path)
    monkeypatch.setattr(checks, "driver_version", lambda: "1")
    forget()
    return forget


@pytest.fixture
def device():
    """The real GPU under `make test-gpu`, and otherwise a simulated one."""
    if ON_HARDWARE:
        assert torch.cuda.is_available(), "PyTorch sees no GPU"
        yield torch.device("cuda", 0)
        release_placed()
    else:
        from tests.gpu.simulated import simulating

        with simulating() as simulated:
            yield simulated


@pytest.fixture
def simulator(device):
    """What it has counted, and the memory that it reports."""
    if ON_HARDWARE:
        pytest.skip("it looks into the simulated GPU")
    from tests.gpu.simulated import state

    return state


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    learnable_graph(120).save(folder / "classes")
    learnable_graph(120, several=True).save(folder / "several")
    learnable_graph(120, ("1", "2.5", "7")).save(folder / "numbers")
    return folder


@pytest.fixture
def train(stores, tmp_path):
    def run(mode, store="classes", name=None, **given):
        options = SMALL | {"precision": "fp32"} | given
        return gm.train(stores / store, tmp_path / (name or mode or "auto"), mode=mode, **options)

    return run
