"""Steps as CUDA graphs, which are trusted only once a replay has agreed with plain PyTorch."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from graphmill.kernels import gpu
from graphmill.kernels.gpu import checks
from graphmill.kernels.gpu.device import product_type

Result = TypeVar("Result")
Work = Callable[[], None]

_WHAT, _INSTEAD = "the captured step", "its kernels are launched one by one"


class CudaGraphs:
    """Work must be warmed up before it is captured: that compiles and checks its kernels, and sets up cuBLAS."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = gpu.resolve(device), torch.cuda.Stream(device)
        self.can_capture = True  # until a kernel has given way to plain PyTorch, which waits for the device

    def warm_up(self, work: Callable[[], Result]) -> Result:
        """It takes effect, as an ordinary call does."""
        current, before = torch.cuda.current_stream(self.device), checks.plain_calls
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                result = work()
        finally:
            current.wait_stream(self._stream)
        self.can_capture &= checks.plain_calls == before
        return result

    def capture(self, work: Callable[[], Result]) -> tuple[Work, Result]:
        """Nothing runs until the function that comes back is called. Each call fills the same result."""
        gc.collect()  # Freeing an old graph or pinned memory in the midst of a recording would spoil it.
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(torch.cuda.current_stream()),  # After a failed capture, PyTorch stays on its stream.
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            result = work()
        return graph.replay, result

    def checked(self, work: Work, trial: Callable[[Work], list[Tensor]], form: Hashable) -> Work:
        """The replay of work that has been warmed up; or else, with a notice, the work itself.

        `trial` runs what it is given on real input, returns what came of that, and leaves the model as it was.
        `form` is what the verdict is remembered for.
        """
        if not self.can_capture:
            return work
        try:
            replay = self.capture(work)[0]
        except RuntimeError as error:
            if gpu.is_out_of_memory(error):
                raise
            checks.tell(_WHAT, f"cannot be recorded here, so {_INSTEAD}", error)
            self.can_capture = False
            return work

        def plainly() -> list[Tensor]:
            with checks.only_plain():
                return trial(work)

        dtype = product_type(torch.float32)
        close = partial(_near, 0.01 if dtype == torch.float32 else 0.1)
        check = partial(
            checks.holds, _WHAT, _INSTEAD, self.device, (form, dtype), partial(trial, replay), plainly, close
        )
        self.can_capture = checks.is_usable((self.device, form, dtype), check)
        return replay if self.can_capture else work


def _near(share: float, got: Tensor, expected: Tensor) -> bool:
    """As a whole, since a rounding may turn one ReLU over. A step that has diverged says nothing of the card."""
    got, expected = got.cpu().double(), expected.cpu().double()
    return bool((got - expected).norm() <= share * expected.norm() or not expected.isfinite().all())
