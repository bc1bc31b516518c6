"""The limits that Linux's control groups, of version 1 or 2, put on this process. Elsewhere there are none.

Under Slurm or systemd they lie somewhere between the process's own group and the root, and every one applies.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cpu_limit() -> float:
    """In cores."""
    limits = [math.inf]
    for folder in _folders(_PROCESS, "cpu"):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        limits += [quota[0] / quota[1]] if quota and quota[0] > 0 else []  # None is "max", or in version 1 it is -1.
    return min(limits)


def memory_limit() -> float:
    return min((limit for _, limit in _memory_limits()), default=math.inf)


def memory_left() -> float:
    """Cached files count as free, since the system gives them up."""
    left = [math.inf]
    for folder, limit in _memory_limits():
        used = dict(re.findall(r"(?m)^(\w+) (\d+)$", _read(folder / "memory.stat")))
        names = ("anon", "shmem") if "anon" in used else ("total_rss", "total_shmem")
        left.append(limit - sum(int(used.get(name, 0)) for name in names))
    return min(left)


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for folder in _folders(_PROCESS, "memory"):
        for limit in _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes"):
            yield folder, limit


@cache
def _folders(process: Path, controller: str) -> list[Path]:
    """Those of the process's group and of its ancestors, as far up as they are mounted."""
    lines = (line.split(":", 2) for line in _read(process / "cgroup").splitlines())
    groups = {name: PurePosixPath(path) for _, names, path in lines for name in names.split(",")}  # Version 2's is "".
    folders: list[Path] = []
    for line in _read(process / "mountinfo").splitlines():
        fields = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) for field in line.split(" ")]
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        has_it = kind == "cgroup2" or (kind == "cgroup" and controller in options)
        if has_it and (own := groups.get("" if kind == "cgroup2" else controller)):
            # A container's mount may begin at its own group, and a namespace may hide the group altogether.
            parts = own.relative_to(root).parts if own.is_relative_to(root) and ".." not in own.parts else ()
            folders += [Path(mount, *parts[:depth]) for depth in range(len(parts) + 1)]
    return folders


def _numbers(folder: Path, *names: str) -> list[int]:
    with suppress(ValueError):
        return [int(word) for name in names for word in _read(folder / name).split()]
    return []


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8", "surrogateescape")
    return ""
