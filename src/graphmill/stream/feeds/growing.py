"""Files that are still being written, or that grew after they were read."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.store.records import Array, Records, hash_ids
from graphmill.store.row_tables import ARRIVAL, KEY, LABEL_TEXT, numbers
from graphmill.stream.feeds.arrivals import Waiting
from graphmill.stream.feeds.remote import Location, RemoteFile
from graphmill.stream.ledger import FilePrefix

_DOUBT = 10  # A file that looks cut short must be unchanged this many times as long as others.
_OPEN_SECONDS = 600.0  # A writer may never close its file.
_BINARY = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".parquet", ".arrow", ".feather", ".npy", ".npz", ".xlsx")
_ODD = np.uint64(0x9E3779B97F4A7C15)


class WriteWatcher:
    """Watches groups of files until nobody writes them."""

    def __init__(self, location: Location, seconds: float) -> None:
        self._location, self._seconds = location, seconds
        self.seen: dict[Hashable, tuple[Sequence[RemoteFile], float]] = {}  # each group's files, and since when

    def is_written(self, group: Hashable, files: Sequence[RemoteFile]) -> bool:
        if (quiet := self._quiet(group, files)) < self._seconds:
            return False
        if not self._location.is_local:
            return True
        with self._location.local([entry.name for entry in files]) as paths:
            if quiet < _OPEN_SECONDS and any(map(_is_open_for_writing, paths)):
                return False
            return quiet >= _DOUBT * self._seconds or not any(map(_ends_in_mid_line, paths))

    def may_be_cut(self, group: Hashable, files: Sequence[RemoteFile]) -> bool:
        """Of files that cannot be read. Only that shows a compressed one to be unfinished."""
        binary = any(entry.name.lower().endswith(_BINARY) for entry in files)
        return binary and group in self.seen and self._quiet(group, self.seen[group][0]) < _DOUBT * self._seconds

    def _quiet(self, group: Hashable, files: Sequence[RemoteFile]) -> float:
        if group not in self.seen or self.seen[group][0] != files:
            self.seen[group] = files, time.monotonic()
        quiet, times = time.monotonic() - self.seen[group][1], [entry.modified or time.time() for entry in files]
        # Another machine's clock may differ.
        return max(quiet, time.time() - max(times)) if times and self._location.is_local else quiet


def until_written(location: Location, settle: float, poll: float) -> Iterator[Waiting]:
    """For one table, or a folder of its parts."""
    settling = WriteWatcher(location, settle)
    while (files := location.files()) and not settling.is_written("", files):
        yield Waiting(f"{location.url} to be written", poll)


def row_hashes(records: Records) -> Array:
    """uint64, for each edge; or if there are none, for each node."""
    if records.tables:
        [table] = records.tables.values()
        return table_hashes(table)
    keys = records.keys.view(np.uint64)
    if not len(records.sources):
        return keys
    relations = hash_ids(records.relation_names).view(np.uint64)[records.relations]
    mixed = (keys[records.sources] * _ODD + relations) * _ODD
    return np.asarray((mixed ^ mixed >> np.uint64(29)) * (keys[records.targets] | np.uint64(1)))


def table_hashes(table: pa.Table) -> Array:
    """Of each row's ids, its time, and whether it has a label."""
    mixed = np.ones(len(table), np.uint64)
    columns = [numbers(table, name) for name in sorted(table.column_names) if name.startswith(KEY) or name == ARRIVAL]
    for column in columns + ([np.asarray(table[LABEL_TEXT].is_valid())] if LABEL_TEXT in table.column_names else []):
        mixed = (mixed + column.astype(np.uint64)) * _ODD
        mixed ^= mixed >> np.uint64(29)
    return mixed


def prefix_of(hashes: Array) -> FilePrefix:
    return FilePrefix(len(hashes), int(hashes[:-1].sum(dtype=np.uint64)), int(hashes[-1:].sum(dtype=np.uint64)))


def new_rows(hashes: Array, taken: FilePrefix | None) -> Array | None:
    """The rows that a file has gained, or None if it no longer has those that were taken."""
    if taken is None or not taken.rows:
        return np.arange(len(hashes))
    total = (taken.checksum + taken.last) % 2**64
    if len(hashes) >= taken.rows:
        now = prefix_of(hashes[: taken.rows])
        if (now.checksum + now.last) % 2**64 == total:
            return np.arange(taken.rows, len(hashes))
        if now.checksum == taken.checksum and taken.rows > 1:
            return np.arange(taken.rows - 1, len(hashes))
        # In a table that is sorted, the new rows stand together somewhere else.
        sums, added = np.concatenate([[np.uint64(0)], np.cumsum(hashes)]), len(hashes) - taken.rows
        starts = np.flatnonzero(sums[added:] - sums[: len(sums) - added] == np.uint64((int(sums[-1]) - total) % 2**64))
        if len(starts):
            return np.arange(starts[0], starts[0] + added)
    return None


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. It tells only the file's owner, and only of local writers."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with path.open("rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # A writer that comes just now would send a fatal SIGIO.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError) and _grants_leases(path)
    return False


def _grants_leases(path: Path) -> bool:
    """NFS and SMB refuse them for reasons of their own, with the same error."""
    device = path.stat().st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
    kinds = [words[words.index("-") + 1] for words in mounts if words[2] == f"{os.major(device)}:{os.minor(device)}"]
    return not any(kind.startswith(("nfs", "cifs", "smb")) for kind in kinds)


def _ends_in_mid_line(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 4))
            tail = file.read()
    except OSError:
        return False  # The reader says what is wrong.
    is_text = not path.name.lower().endswith(_BINARY) and tail != b"PAR1"
    return bool(tail) and is_text and not tail.rstrip(b"\0").endswith((b"\n", b"\r"))
