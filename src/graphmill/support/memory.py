"""Memory sizes: as people write them, and as the machine has them."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

from graphmill.support.errors import InputError

_UNITS = "BKMGT"


def parse_size(text: str) -> int:
    """Bytes in a size such as 2G, 512MB or 1.5GiB. Units are powers of 1024."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?B?\s*", text.upper())
    if not match or float(match[1]) == 0:
        raise InputError(f"{text!r} is not a size. Write a number and a unit, such as 512M or 2G.")
    return int(float(match[1]) * (1 << 10 * _UNITS.index(match[2] or "B")))


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / (1 << 10 * power):.1f} {_UNITS[power]}iB" if power else f"{size:.0f} B"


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
