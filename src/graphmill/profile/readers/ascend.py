"""What Ascend's text and database captures share: the folder of one rank, and its metadata."""

import re
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Raw, Struct

from graphmill.profile.readers.capture import Capture, FaultLog
from graphmill.profile.readers.files import decode_json, read_json
from graphmill.profile.readers.timestamps import MAX_EVENT_NS, describe_lost, have_valid_times
from graphmill.profile.tables import Collectives, Group, Ints, Mask, Overview, Timings

OUTPUT = "ASCEND_PROFILER_OUTPUT"
TOTAL = "Total Op Info"


class DeclaredGroup(Struct):
    group_name: str = ""
    global_ranks: Raw = Raw(b"[]")


class _Metadata(Struct):
    distributed_args: dict[str, Any] | None = None
    parallel_group_info: dict[str, DeclaredGroup] | None = None


class AscendCapture(Capture):
    def __init__(self, path: Path, rank: int, faults: FaultLog) -> None:
        self.path, self.rank, self.faults = path, rank, faults
        self.output = path / OUTPUT
        stamp = re.search(r"(\d{8,})_ascend_(pt|ms)$", path.name)
        self.taken = (int(stamp[1].ljust(17, "0")) if stamp else 0, path.stat().st_mtime_ns)

    def _metadata(self) -> Overview:
        """An overview that holds only what profiler_metadata.json says."""
        overview, path = Overview(), self.path / "profiler_metadata.json"
        if path.exists():
            with self.faults.skipping():
                metadata = read_json(path, _Metadata)
                overview.groups = groups_by_hash(path, metadata.parallel_group_info or {})
                overview.parallel_sizes = metadata.distributed_args or {}
                size = overview.parallel_sizes.get("world_size")
                overview.world_size = size if isinstance(size, int) else 0
        return overview

    def _valid_times(self, path: Path, names: list[str], start: Ints, end: Ints) -> Mask:
        valid = have_valid_times(start, end)
        if len(lost := np.flatnonzero(~valid)):
            self.faults.repaired(path, describe_lost(len(lost), names[lost[0]]))
        return valid

    def _timed(self, path: Path, calls: Collectives) -> Collectives:
        valid = self._valid_times(path, calls.name, calls.start, calls.end)
        if valid.all():
            return calls
        group, step, name = (list(compress(column, valid)) for column in (calls.group, calls.step, calls.name))
        wait = None if calls.reported_wait is None else calls.reported_wait[valid]
        return Collectives(group, step, name, calls.p2p[valid], calls.start[valid], calls.end[valid], wait)

    def _measured(self, path: Path, events: Timings) -> Timings:
        """Without the events that last as if one of their two times were 0."""
        valid = np.abs(events.ns) <= MAX_EVENT_NS
        if valid.all():
            return events
        first = int(valid.argmin())
        example = " ".join(events.labels[events.code[first]])
        self.faults.repaired(path, describe_lost(int((~valid).sum()), example))
        return Timings.of((events.labels[code] for code in events.code[valid].tolist()), events.ns[valid])


_members: dict[bytes, tuple[int, ...]] = {}


def groups_by_hash(path: Path, declared: dict[str, DeclaredGroup]) -> dict[str, Group]:
    groups = {}
    for group_id, group in declared.items():
        # Every rank lists the members of its groups. Sharing the lists keeps the memory linear in the ranks.
        listed = bytes(group.global_ranks)
        if (members := _members.get(listed)) is None:
            if len(_members) > 4096:
                _members.clear()
            members = _members[listed] = tuple(sorted(decode_json(path, listed, list[int])))
        groups[group_hash(group_id)] = Group(group_id, group.group_name, members)
    return groups


@lru_cache(maxsize=4096)
def group_hash(group_id: str) -> str:
    """The name by which the communication tables know a process group. It overflows 64 signed bits, so it is text."""
    high = low = 0
    for character in map(ord, group_id):
        high, low = (high * 29 + character) % 2**32, (low * 131 + character) % 2**32
    return str(high << 32 | low)
