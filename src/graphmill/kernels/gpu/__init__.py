"""The GPU's kernels, in Triton. Only the modules that import `jit` need Triton, and those are imported on use.

No kernel waits for the device, and no shape depends on a tensor's values, so all can be part of a CUDA graph.
A row or a node of -1 is padding, and reads as zeros.
"""

import re
from functools import cache
from importlib.util import find_spec

import torch

from graphmill.support.errors import InputError

KIND = "cuda"  # The type of device. The tests' simulated GPU has another.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED")  # as CUDA, Triton and cuBLAS say it, past PyTorch's allocator


class CannotPin(InputError):
    """The system refused to lock so much of the host's memory."""


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


def runs_on(device: torch.device) -> bool:
    return device.type == KIND and has_triton()


def takes(x: torch.Tensor) -> bool:
    return x.dtype in _FLOATS and runs_on(x.device)


def resolve(device: str | torch.device) -> torch.device:
    """With its number, since each thread has a current GPU of its own."""
    device = torch.device(device)
    if device.type == KIND and device.index is None and torch.cuda.is_available():
        return torch.device(KIND, torch.cuda.current_device())
    return device


def is_out_of_memory(error: BaseException | None) -> bool:
    """Of the GPU's memory, or of pinned memory. Within a capture, it is the cause of another error."""
    if isinstance(error, torch.cuda.OutOfMemoryError | CannotPin):
        return True
    is_cudas = isinstance(error, RuntimeError)
    return is_cudas and bool(_OUT_OF_MEMORY.search(str(error)) or is_out_of_memory(error and error.__context__))
