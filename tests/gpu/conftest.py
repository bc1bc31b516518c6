import pytest
import torch

from graphmill.kernels.gpu import has_triton
from graphmill.sampling.device.placement import release_placed
from tests.conftest import ON_HARDWARE

collect_ignore_glob = [] if has_triton() else ["test_*.py"]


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
