"""Choosing a run's mode: the one that was asked for, or else the fastest that fits.

PyTorch is loaded only where there may be a GPU, since knowledge graphs need none of it on the CPU.
"""

from __future__ import annotations

import logging
import os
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
# Loading PyTorch and CUDA, and compiling the kernels, takes some ten seconds. A CPU multiplies this often in that time.
LEAST_MULTIPLICATIONS = 1 << 40
_AMPERE = (8, 0)  # the first GPUs with TF32 and bfloat16

OUT_OF_MEMORY = "ran out of memory"
NO_ROOM_TO_PIN = "it would pin over half of the machine's memory"

log = logging.getLogger("graphmill")


class GpuFailed(Exception):
    """A mode cannot go on. Keep only its text, which says why: the exception holds the failed work's tensors."""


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


def is_worthwhile(multiplications: float) -> bool:
    """For a job that would take the CPU about as long as so many."""
    return multiplications >= LEAST_MULTIPLICATIONS


MemoryEstimates = Mapping[str, MemoryEstimate | str]
"""For each GPU mode, what it takes; or why this run cannot use it."""


@dataclass(frozen=True)
class Hardware:
    mode: str = CPU_MODE
    device: Any = None  # a GPU's torch.device
    precision: str = FULL
    asked: bool = False
    spare: int = 0  # the bytes that the run is not expected to need
    lower: Hardware | None = None  # where it goes on if it runs out of memory; by default the CPU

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

        with torch.cuda.device(self.device), precision(self.precision):
            yield

    @contextmanager
    def together(self, ranks: Ranks, starting: bool = False) -> Iterator[None]:
        """For work without collectives. If it runs out of memory on any rank, all raise `GpuFailed`.

        At the start of a run for which nobody asked for the GPU, so they do for any error.
        """
        cause = ""
        if self.on_gpu:
            from graphmill.kernels.gpu import is_out_of_memory
        try:
            yield
        except Exception as error:
            if self.on_gpu and is_out_of_memory(error):
                cause = OUT_OF_MEMORY
            elif self.on_gpu and starting and not self.asked:
                cause = f"could not start ({type(error).__name__}: {str(error).strip()[:300]})"
            else:
                raise
        if self.on_gpu and (causes := set(ranks.all_gather_json(cause)) - {""}):
            raise GpuFailed(min(causes))

    def step_down(self, cause: str) -> Hardware:
        """With a notice. What is wrong with a GPU, other than its size, is wrong in every mode."""
        lower = self.lower or Hardware()
        while lower.on_gpu and cause != OUT_OF_MEMORY:
            lower = lower.lower or Hardware()
        log.warning(f"{self.mode} {cause}, so this goes on as {lower.mode}")
        return lower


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
    if request.mode == CPU_MODE or not (request.mode or all(ranks.all_gather_json(_seems_to_have_a_gpu()))):
        return _on_cpu(request, ranks, kept)
    options = _agreed(needs(), ranks)
    possible = {mode: need for mode in MODES if isinstance(need := options.get(mode), MemoryEstimate)}
    if not (request.mode or any(need.worthwhile for need in possible.values())):  # It is known without loading CUDA.
        why = "the job is too small to gain from the GPU" if possible else options[RESIDENT]
        log.info(f"{why}, so this runs as {CPU_MODE}")
        return _on_cpu(request, ranks, kept)
    found = _find_gpu(request, ranks)
    obstacles, rooms, narrows = zip(*ranks.all_gather_json([found.obstacle, found.room, found.narrows]), strict=True)
    if obstacle := next(filter(None, obstacles), None):
        if request.mode:
            log.warning(f"--mode {request.mode}: {obstacle}, so this runs as {CPU_MODE}")
        elif found.name:
            log.info(f"{obstacle}, so this runs as {CPU_MODE}")
        return _on_cpu(request, ranks, kept)
    spare = {mode: min(rooms) - need.held - need.step for mode, need in possible.items()}
    fitting = [mode for mode, need in possible.items() if spare[mode] >= 0 and (request.mode or need.worthwhile)]
    mode = _first_mode(request.mode, options, fitting)
    if mode == CPU_MODE:
        return _on_cpu(request, ranks, kept)
    need, later = possible[mode], [other for other in fitting if MODES.index(other) > MODES.index(mode)]
    if spare[mode] < 0:
        size, room = format_size(need.held + need.step), format_size(min(rooms))
        advice = _advice(next(iter(later), CPU_MODE), need, min(rooms), batch_size)
        raise InputError(f"--mode {mode}: needs about {size} of GPU memory, and there is room for {room}. {advice}")
    asked = request.precision if request.precision in GPU_PRECISIONS else None
    precision = (asked or USUAL_GPU_PRECISION) if all(narrows) else FULL
    if request.precision not in (None, precision):
        why = "needs a GPU of compute capability 8.0" if asked else "applies on the CPU"
        log.warning(f"--precision {request.precision}: {why}, so this runs in {precision}")
    log.info(f"--mode {mode}{'' if request.mode else ', the fastest that fits'}, in {precision} on {found.name}")
    hardware = Hardware(precision=kept or FULL)
    for one in reversed([mode, *later]):
        hardware = Hardware(one, found.device, precision, request.mode is not None, spare[one], hardware)
    return hardware


def has_own_gpus(hardware: Hardware, ranks: Ranks) -> bool:
    """A collective: whether no two ranks share a card, as NCCL demands."""
    return len(set(ranks.all_gather_json(_card(hardware.device.index, ranks)))) == ranks.size


class _Gpu(NamedTuple):
    obstacle: str | None
    name: str = ""
    device: Any = None
    room: int = 0  # for this rank
    narrows: bool = False  # Whether it has precisions below fp32.


def _agreed(options: MemoryEstimates, ranks: Ranks) -> MemoryEstimates:
    """Machines differ in their memory. A mode that one cannot use, none does."""
    reasons = {mode: why for mode, why in options.items() if isinstance(why, str)}
    return {**options, **{mode: why for theirs in ranks.all_gather_json(reasons) for mode, why in theirs.items()}}


def _seems_to_have_a_gpu() -> bool:
    """Without starting CUDA."""
    if torch := sys.modules.get("torch"):
        return bool(torch.cuda.device_count())
    return any(Path(driver).exists() for driver in _DRIVERS)


def _find_gpu(request: HardwareRequest, ranks: Ranks) -> _Gpu:
    import torch

    from graphmill.kernels import gpu
    from graphmill.kernels.gpu.device import free_bytes

    if not all(ranks.all_gather_json(torch.cuda.is_available())):
        return _Gpu("PyTorch sees no GPU")
    device = torch.device(gpu.KIND, _gpu_number(request, ranks))
    sharing = ranks.all_gather_json(card := _card(device.index, ranks)).count(card)
    if not gpu.has_triton():
        return _Gpu("Triton is not installed", "a GPU")
    try:
        room = int(_USABLE_SHARE * free_bytes(device) / sharing)
    except RuntimeError as error:  # Others may have left no room even for CUDA itself.
        return _Gpu(f"the GPU cannot be used ({str(error).strip().splitlines()[0][:200]})", "a GPU")
    return _Gpu(
        None, torch.cuda.get_device_name(device), device, room, torch.cuda.get_device_capability(device) >= _AMPERE
    )


def _gpu_number(request: HardwareRequest, ranks: Ranks) -> int:
    """Ranks that the program or the launcher has put on cards of their own keep them. Otherwise those of a machine
    count on from its first rank's: the current device is each process's own, so it is no common base."""
    import torch

    count, own = torch.cuda.device_count(), request.gpu_number
    own = torch.cuda.current_device() if own is None else own
    if not 0 <= own < count:
        raise InputError(f"there is no GPU {own}: PyTorch sees {count}, numbered from 0.")
    everyones = zip(ranks.all_gather_json([own, _card(own, ranks)]), ranks.machines, strict=True)
    numbers, cards = zip(
        *(theirs for theirs, machine in everyones if machine == ranks.machines[ranks.rank]), strict=True
    )
    return own if len(set(cards)) == len(cards) else int(numbers[0] + ranks.local_rank) % count


def _card(number: int, ranks: Ranks) -> str:
    """The same for two ranks if they mean the same card, whatever each is allowed to see."""
    import torch

    seen_as = ranks.machines[ranks.rank], os.environ.get("CUDA_VISIBLE_DEVICES"), number
    return str(getattr(torch.cuda.get_device_properties(number), "uuid", seen_as))  # PyTorch 2.4 does not tell it.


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


def _first_mode(asked: str | None, options: MemoryEstimates, fitting: list[str]) -> str:
    if asked and isinstance(options[asked], MemoryEstimate):
        return asked
    # Where a run has no such mode as cpu-cuda, the nearest one that holds as little on the GPU stands in for it.
    later = MODES[MODES.index(PINNED if asked == COPYING else asked or RESIDENT) :]
    mode = next((mode for mode in fitting if mode in later), CPU_MODE)
    if asked:
        log.warning(f"--mode {asked}: {options[asked]}, so this runs as {mode}")
    elif mode == CPU_MODE:
        log.info(f"no GPU mode fits, so this runs as {CPU_MODE}")
    return mode


def _advice(fitting: str, need: MemoryEstimate, room: int, batch_size: int | None) -> str:
    size = int((batch_size or 0) * min(0.5, (room - need.held) / max(1, need.step)))
    return f"Give --mode {fitting}" + (f", or --batch-size {1 << size.bit_length() - 1}." if size > 0 else ".")
