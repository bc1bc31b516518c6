"""Choosing a run's mode: the one that was asked for, or else the fastest that fits.

PyTorch is loaded only where there may be a GPU, since knowledge graphs need none of it on the CPU.
"""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from graphmill.runtime.modes import (
    COPYING,
    CPU_MODE,
    CPU_PRECISIONS,
    FULL,
    GPU_PRECISIONS,
    MODES,
    NARROW,
    PINNED,
    PRECISIONS,
    RESIDENT,
    USUAL_GPU_PRECISION,
    Precision,
)
from graphmill.runtime.ranks import Ranks
from graphmill.support.errors import InputError, suggest
from graphmill.support.memory import format_size

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and that of Windows under Linux
_USABLE_SHARE = 0.9  # of the free memory. The rest is for the libraries, and for what the estimates miss.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED")  # as CUDA, Triton and cuBLAS say it, past PyTorch's allocator
_AMPERE = (8, 0)  # the first GPUs with TF32 and bfloat16

log = logging.getLogger("graphmill")


@dataclass(frozen=True)
class HardwareRequest:
    """--mode, --precision, and which of the machine's GPUs."""

    mode: str | None = None
    precision: str | None = None
    gpu_number: int | None = None

    def __post_init__(self) -> None:
        for what, value, known in ("mode", self.mode, MODES), ("precision", self.precision, PRECISIONS):
            if value not in (None, *known):
                raise InputError(f"{value!r} is not a {what}. {suggest(str(value), known)}")


class MemoryEstimate(NamedTuple):
    """Estimated bytes of the GPU's memory."""

    held: int
    step: int = 0  # It grows with the batch.
    worthwhile: bool = True  # Whether the mode is worth choosing unasked.


MemoryEstimates = Mapping[str, MemoryEstimate | str]
"""For each GPU mode, what it takes; or why this run cannot use it."""


@dataclass(frozen=True)
class Hardware:
    mode: str = CPU_MODE
    device: Any = None  # a GPU's torch.device
    precision: str = FULL
    asked: bool = False
    out_of_memory: str = ""  # what to say then
    spare: int = 0  # the bytes that the run is not expected to need

    @property
    def on_gpu(self) -> bool:
        return self.mode != CPU_MODE

    @property
    def resident(self) -> bool:
        """Whether the GPU itself reads the data, from its own memory or the host's."""
        return self.mode in (RESIDENT, PINNED)

    @property
    def cpu_precision(self) -> Precision:
        """What a run that starts here keeps, for all that it later computes on a CPU."""
        return NARROW if self.precision == NARROW else FULL

    def results(self) -> dict[str, str]:
        return {"mode": self.mode, "precision": self.precision}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if not self.on_gpu:
            yield
            return
        import torch

        from graphmill.kernels.gpu.device import precision

        try:
            with torch.cuda.device(self.device), precision(self.precision):
                yield
        except RuntimeError as error:
            if not (isinstance(error, torch.cuda.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error))):
                raise
            raise InputError(self.out_of_memory) from None

    def falls_back_to_cpu(self, error: Exception, ranks: Ranks) -> bool:
        """Whether a run that failed to start on the GPU goes to the CPU: only if nobody asked for the GPU."""
        if not self.on_gpu or self.asked or ranks.size > 1:
            return False
        log.warning(f"{self.mode} could not start, so this runs as {CPU_MODE}: {str(error).strip()[:300]}")
        return True


def choose_hardware(
    request: HardwareRequest,
    ranks: Ranks,
    needs: Callable[[], MemoryEstimates],
    batch_size: int | None = None,
    kept: str | None = None,
) -> Hardware:
    """A collective. All ranks get the same mode, and each the next of its machine's GPUs.

    `kept` is the precision in the record of a run that goes on.
    """
    found = _find_gpu(request, ranks)
    obstacles, rooms, narrows = zip(*ranks.all_gather_json([found.obstacle, found.room, found.narrows]), strict=True)
    if obstacle := next(filter(None, obstacles), None):
        if request.mode not in (None, CPU_MODE):
            log.warning(f"--mode {request.mode}: {obstacle}, so this runs as {CPU_MODE}")
        elif found.name:
            log.info(f"{obstacle}, so this runs as {CPU_MODE}")
        return _on_cpu(request, ranks, kept)
    room, options = min(rooms), needs()
    mode = _first_mode(request.mode, options, room)
    if not isinstance(need := options.get(mode), MemoryEstimate):
        return _on_cpu(request, ranks, kept)
    advice = _advice(mode, options, room, batch_size)
    if need.held + need.step > room:
        sizes = f"about {format_size(need.held + need.step)} of GPU memory, and there is room for {format_size(room)}"
        raise InputError(f"--mode {mode}: needs {sizes}. {advice}")
    asked = request.precision if request.precision in GPU_PRECISIONS else None
    precision = (asked or USUAL_GPU_PRECISION) if all(narrows) else FULL
    if request.precision not in (None, precision):
        why = "needs a GPU of compute capability 8.0" if asked else "applies on the CPU"
        log.warning(f"--precision {request.precision}: {why}, so this runs in {precision}")
    log.info(f"--mode {mode}{'' if request.mode else ', the fastest that fits'}, in {precision} on {found.name}")
    out_of_memory = f"the GPU ran out of memory in {mode}. {advice}"
    return Hardware(
        mode, found.device, precision, request.mode is not None, out_of_memory, room - need.held - need.step
    )


class _Gpu(NamedTuple):
    obstacle: str | None
    name: str = ""
    device: Any = None
    room: int = 0  # for this rank
    narrows: bool = False  # Whether it has precisions below fp32.


def _find_gpu(request: HardwareRequest, ranks: Ranks) -> _Gpu:
    may_have_one = "torch" in sys.modules or any(Path(driver).exists() for driver in _DRIVERS)
    if request.mode == CPU_MODE or not (request.mode or may_have_one):
        return _Gpu("no GPU is used")
    import torch

    from graphmill.kernels import gpu
    from graphmill.kernels.gpu.device import free_bytes

    if not torch.cuda.is_available():
        return _Gpu("PyTorch sees no GPU")
    count, first = (
        torch.cuda.device_count(),
        torch.cuda.current_device() if request.gpu_number is None else request.gpu_number,
    )
    if not 0 <= first < count:
        raise InputError(f"there is no GPU {first}: PyTorch sees {count}, numbered from 0.")
    device = torch.device(gpu.KIND, (first + ranks.local_rank) % count)
    if obstacle := gpu.obstacle(device):
        return _Gpu(obstacle, "a GPU")
    room = int(_USABLE_SHARE * free_bytes(device) / -(-ranks.local_size // count))
    return _Gpu(
        None, torch.cuda.get_device_name(device), device, room, torch.cuda.get_device_capability(device) >= _AMPERE
    )


def _on_cpu(request: HardwareRequest, ranks: Ranks, kept: str | None) -> Hardware:
    from graphmill.kernels.cpu.simd import NARROW_PAYS

    asked = request.precision if request.precision in CPU_PRECISIONS else None
    if kept and asked not in (None, kept):
        raise InputError(
            f"the run was started with --precision {kept}, and cannot resume with --precision {asked}. "
            "Leave the flag out, or start a new run."
        )
    usual = NARROW if all(ranks.all_gather_json(NARROW_PAYS)) else FULL
    precision = kept or asked or usual
    if request.precision not in (None, precision):
        log.warning(f"--precision {request.precision}: applies on a GPU, and the CPU computes in {precision}")
    return Hardware(precision=precision)


def _first_mode(asked: str | None, options: MemoryEstimates, room: int) -> str:
    possible = {mode: need for mode in MODES if isinstance(need := options.get(mode), MemoryEstimate)}
    if asked in possible:
        return asked
    # Where a run has no such mode as cpu-cuda, the nearest one that holds as little on the GPU stands in for it.
    later = MODES[MODES.index(PINNED if asked == COPYING else asked or RESIDENT) :]
    fitting = (mode for mode, need in possible.items() if need.held + need.step <= room and (asked or need.worthwhile))
    mode = next((mode for mode in fitting if mode in later), CPU_MODE)
    if asked:
        log.warning(f"--mode {asked}: {options[asked]}, so this runs as {mode}")
    elif mode == CPU_MODE:
        too_large = all(need.worthwhile for need in possible.values())
        why = "no GPU mode fits" if too_large else "the graph is too small to gain from the GPU"
        log.info(f"{why if possible else options[RESIDENT]}, so this runs as {CPU_MODE}")
    return mode


def _advice(mode: str, options: MemoryEstimates, room: int, batch_size: int | None) -> str:
    need = options[mode]
    assert isinstance(need, MemoryEstimate)
    smaller = {
        name: other for name in MODES[MODES.index(mode) + 1 :] if isinstance(other := options.get(name), MemoryEstimate)
    }
    fitting = next((name for name, other in smaller.items() if other.held + other.step <= room), CPU_MODE)
    share = min(0.5, (room - need.held) / max(1, need.step))  # An estimate that fitted may still have been too low.
    size = int((batch_size or 0) * share)
    return f"Give --mode {fitting}" + (f", or --batch-size {1 << size.bit_length() - 1}." if size > 0 else ".")
