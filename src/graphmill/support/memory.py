"""Memory sizes: as people write them, and as the machine has them."""

import ctypes
import mmap
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from graphmill.support import cgroups
from graphmill.support.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_UNITS = "BKMGT"


class ResidentMemory(NamedTuple):
    now: int
    peak: int


def parse_size(text: str) -> int:
    """Bytes in a size such as 2G, 512MB or 1.5GiB. Units are powers of 1024."""
    match = re.fullmatch(r"\s*(\d{1,19}(?:\.\d+)?)\s*(?:([KMGT])I?)?B?", text.upper().rstrip())
    size = int(float(match[1]) * (1 << 10 * _UNITS.index(match[2] or "B"))) if match else 0
    if not 0 < size < 1 << 63:
        raise InputError(f"{text!r} is not a size. Write a number and a unit, such as 512M or 2G.")
    return size


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / (1 << 10 * power):.1f} {_UNITS[power]}iB" if power else f"{size:.0f} B"


def as_bytes(size: int | str | None) -> int | None:
    """A size from Python, where it may be a number or text."""
    count = None if size is None else parse_size(size) if isinstance(size, str) and size != "0" else int(size)
    if count is not None and count < 0:
        raise InputError(f"a size of {count} bytes cannot be used. Give one such as '2G'.")
    return count


def resident_memory() -> ResidentMemory:
    """This process's, in bytes."""
    with suppress(OSError, TypeError):  # psutil has no peak on Linux, where `getrusage` may give the parent's.
        status = Path("/proc/self/status").read_bytes()
        return ResidentMemory(*(int(re.search(key + rb":\s*(\d+)", status)[1]) << 10 for key in (b"VmRSS", b"VmHWM")))  # type: ignore[index]
    import psutil

    memory = psutil.Process().memory_info()
    if sys.platform == "win32":
        return ResidentMemory(memory.rss, memory.peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << (0 if sys.platform == "darwin" else 10)
    return ResidentMemory(memory.rss, max(memory.rss, peak))


def anonymous_pages(size: int) -> "NDArray[np.uint8]":
    """Zeros that start on a page, and go back to the system with their last reference: the heap might keep them."""
    import numpy as np

    pages = mmap.mmap(-1, max(1, size), access=mmap.ACCESS_COPY)
    with suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


def trim_heap() -> None:
    """Give the system back what was freed inside the heap, which otherwise stays resident."""
    with suppress(OSError, AttributeError, TypeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def machine_memory() -> int:
    """Bytes of physical memory, or the limit of a container or a job where that is lower."""
    import psutil

    return int(min(psutil.virtual_memory().total, cgroups.memory_limit()))


def available_memory() -> int:
    """What can be had without swapping. Cached files count, since the system gives them up."""
    import psutil

    return max(0, int(min(psutil.virtual_memory().available, cgroups.memory_left())))
