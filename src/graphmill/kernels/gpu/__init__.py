"""The GPU's kernels, in Triton. This module, `device` and `tables` need no Triton; the rest are imported on use.

No kernel waits for the device, and no shape depends on a tensor's values, so all can be part of a CUDA graph.
A row or a node of -1 is padding, and reads as zeros.
"""

from functools import cache
from importlib.util import find_spec

import torch

KIND = "cuda"  # The type of device. The tests' simulated GPU has another.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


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


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a GPU, such as that Triton finds no C compiler."""
    if not has_triton():
        return "Triton is not installed"
    try:
        from graphmill.kernels.gpu.sampling import claim, free_slots

        slots = free_slots(1, device)
        claim(torch.zeros_like(slots), slots)
        return None if slots.item() == 0 else "a Triton kernel gave a wrong result"
    except Exception as error:
        return f"Triton cannot run a kernel ({type(error).__name__}: {str(error).strip()[:200]})"
