"""No kernel is trusted until it has agreed with plain PyTorch on this card, under this driver and these versions.

Triton compiles a variant of a kernel for each set of types and constants, at its first launch. So each variant is
checked at its first call, on small random arguments. One that differs or does not compile gives way to `plain`.
"""

from __future__ import annotations

import hashlib
import inspect
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from graphmill import __version__
from graphmill.kernels.compiler.cache import location
from graphmill.kernels.gpu import is_out_of_memory, plain
from graphmill.kernels.gpu.examples import Examples

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

_DRIVERS = "/sys/module/nvidia/version", "/proc/driver/nvidia/version", "/sys/module/amdgpu/version"
_AGREES, _DIFFERS = "agrees", "differs"

log = logging.getLogger("graphmill")

plain_calls = 0  # so far, in the place of kernels
_only_plain = False  # Not of one thread, since PyTorch runs a GPU's backward pass on another.
_usable: dict[Hashable, bool] = {}
_told: set[tuple[str, str]] = set()
_checking = threading.RLock()


def checked(*varying: str, scratch: Sequence[str] = (), in_parts: str = "") -> Callable[[_Kernel], _Kernel]:
    """The sizes or values of the `varying` arguments choose no variant. What the kernel leaves in `scratch` is not
    compared, and of the argument `in_parts` only the sum."""

    def decorate(kernel: _Kernel) -> _Kernel:
        name, names = kernel.__name__, list(inspect.signature(kernel).parameters)

        def outcome(function: Callable[..., Any], device: torch.device, real: tuple[Any, ...]) -> list[Tensor]:
            arguments = getattr(Examples(device), name)(*real)
            result = function(*arguments)
            torch.cuda.synchronize(device)  # Some arguments may lie in pinned memory.
            kept = {key: value for key, value in zip(names, arguments, strict=True) if key not in scratch}
            return list(_tensors((result, *(one.sum() if key == in_parts else one for key, one in kept.items()))))

        def check(device: torch.device, form: Hashable, real: tuple[Any, ...]) -> bool:
            got, expected = (partial(outcome, function, device, real) for function in (kernel, getattr(plain, name)))
            return holds(f"the GPU kernel {name}", "plain PyTorch takes its place", device, form, got, expected, _close)

        @wraps(kernel)
        def call(*arguments: Any) -> Any:
            global plain_calls
            device = next(tensor.device for tensor in _tensors(arguments) if not tensor.is_cpu)
            form = name, *(_form(value, key in varying) for key, value in zip(names, arguments, strict=False))
            with torch.no_grad():
                if not _only_plain and is_usable((device, form), partial(check, device, form, arguments)):
                    return kernel(*arguments)
                plain_calls += not _only_plain
                return getattr(plain, name)(*arguments)

        return cast(_Kernel, call)

    return decorate


def is_usable(key: Hashable, check: Callable[[], bool]) -> bool:
    """`check()`, once in a process."""
    if key not in _usable:
        with _checking:
            if key not in _usable:
                _usable[key] = check()
    return _usable[key]


def holds(
    what: str,
    instead: str,
    device: torch.device,
    form: Hashable,
    got: Callable[[], list[Tensor]],
    expected: Callable[[], list[Tensor]],
    close: Callable[[Tensor, Tensor], bool],
) -> bool:
    """Whether `got` runs, and gives what is `expected`. If not, a notice says so.

    The comparison's verdict is kept on disk. A failure to compile is not, since a C compiler may yet be installed.
    """
    path, verdict = _verdict_path(device, form), None
    with suppress(OSError):
        verdict = path and path.read_text()
    try:
        ours = [] if verdict == _DIFFERS else got()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        tell(what, f"cannot run here, so {instead}", error)
        return False
    if verdict not in (_AGREES, _DIFFERS):
        verdict = _AGREES if all(close(*pair) for pair in zip(ours, expected(), strict=True)) else _DIFFERS
        with suppress(OSError):
            if path:
                path.parent.mkdir(0o755, exist_ok=True)
                path.write_text(verdict)
    if verdict == _DIFFERS:
        tell(what, f"differs from plain PyTorch on this card, so {instead}")
    return verdict == _AGREES


def tell(what: str, outcome: str, error: Exception | None = None) -> None:
    if (what, outcome) not in _told:
        _told.add((what, outcome))
        cause = f" ({type(error).__name__}: {' '.join(str(error).split())[-200:]})" if error else ""
        log.warning(f"{what} {outcome}{cause}")


@contextmanager
def only_plain() -> Iterator[None]:
    global _only_plain
    before, _only_plain = _only_plain, True
    try:
        yield
    finally:
        _only_plain = before


def driver_version() -> str | None:
    for name in _DRIVERS:
        with suppress(OSError):
            return Path(name).read_text()
    return None


def _verdict_path(device: torch.device, form: Hashable) -> Path | None:
    """None where the driver does not tell its version. Each process then checks anew."""
    if not ((driver := driver_version()) and (root := location())):
        return None
    card = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), driver
    return root / f"gpu-{_digest((card, _software()))}" / _digest(form)


@cache
def _software() -> tuple[object, ...]:
    import triton

    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return __version__, torch.__version__, triton.__version__, _digest(sources)


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _form(value: Any, varies: bool) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.is_cpu, value.is_contiguous(), () if varies else value.shape[1:][-1:]
    return tuple(_form(part, varies) for part in value) if isinstance(value, tuple) else None if varies else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for part in value if isinstance(value, tuple) else ():
        yield from _tensors(part)


def _close(got: Tensor, expected: Tensor) -> bool:
    got, expected = got.cpu(), expected.cpu()
    if got.shape != expected.shape or not (expected.is_floating_point() and expected.numel()):
        return torch.equal(got.long(), expected.long())
    share = 1e-4 if expected.element_size() >= 4 else 2e-2
    scale = float(expected.double().nan_to_num(0, 0, 0).abs().mean())
    return torch.allclose(got.double(), expected.double(), share, share * scale)
