"""Memory sizes: as people write them, and as the machine has them."""

import ctypes
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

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
    """This process's, in bytes. Where the system does not tell, both are a guess at the program's own size."""
    with suppress(OSError, TypeError):
        status = Path("/proc/self/status").read_bytes()
        return ResidentMemory(*(int(re.search(key + rb":\s*(\d+)", status)[1]) << 10 for key in (b"VmRSS", b"VmHWM")))  # type: ignore[index]
    return ResidentMemory(512 << 20, 512 << 20)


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
    """Bytes of physical memory, or the container's limit where that is lower."""
    sizes = []
    with suppress(AttributeError, ValueError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(sizes, default=8 << 30)
