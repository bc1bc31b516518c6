"""Where an import keeps its arrays, how much memory it may take, and what it has found so far."""

from __future__ import annotations

import logging
import math
import mmap
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, SupportsInt, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphmill.store import Graph, StoreWriter
from graphmill.store.arrays import release_pages
from graphmill.store.manifest import LEFT_OUT
from graphmill.store.packed import Element
from graphmill.support.errors import InputError, without_secrets
from graphmill.support.memory import format_size, machine_memory, resident_memory, trim_heap

Array: TypeAlias = NDArray[Any]

log = logging.getLogger("graphmill")


class Workspace:
    """With a writer, large arrays go to the store's disk. Without one everything stays in memory, unbounded."""

    def __init__(self, writer: StoreWriter | None = None, memory: int | None = None) -> None:
        self.writer = writer
        self.memory = memory or machine_memory() // 2
        self.report: dict[str, Any] = {}
        self.originals: dict[str, str] = {}  # by the path of a local copy: the URL or the pipe that it came from
        self.seen_nodes: Callable[[str], Array] | None = None  # by type, the mask of those that training may see
        self.piece_bytes = min(max(self.memory >> 8, 16 << 10), 4 << 20)
        """How much of a file is handled at once. A piece costs several times its size while it is parsed."""

    def spare(self) -> int:
        """Bytes that the next step may allocate. A limit that is already spent still leaves enough to go on."""
        if self.writer is None:
            return sys.maxsize
        _return_freed_memory()
        free = self.memory * 15 // 16 - resident_memory().now
        return max(free, min(self.memory // 8, 16 << 20), 64 << 10)

    def rows_per_piece(self, row_bytes: int) -> int:
        return max(1, self.piece_bytes // max(1, row_bytes))

    def pieces(self, array: Array) -> Iterator[tuple[int, Array]]:
        """The first row and the rows of each piece. If the array is mapped, only one piece is resident."""
        step = self.rows_per_piece(array.itemsize * math.prod(array.shape[1:]))
        for start in range(0, len(array), step):
            yield start, array[start : start + step]
            self.release(array)

    def take(self, array: Array, rows: Array) -> Array:
        """`array[rows]`. A mapped array is read front to back, so that little of it is resident at once."""
        if not isinstance(_owner(array), mmap.mmap) or not len(rows):
            return np.asarray(array[rows])
        taken = np.empty((len(rows), *array.shape[1:]), array.dtype)
        order = np.argsort(rows, kind="stable")
        window = rows[order] // (4 * self.rows_per_piece(array[:1].nbytes))
        for group in np.split(order, np.flatnonzero(np.diff(window)) + 1):
            taken[group] = array[rows[group]]
            self.release(array)
        return taken

    def release(self, *arrays: Array) -> None:
        """Take mapped arrays out of memory: their whole files, for the system maps more pages than were touched."""
        for owner in map(_owner, arrays):
            if isinstance(owner, mmap.mmap):
                release_pages(np.ndarray(len(owner), np.uint8, owner))

    def new_array(self, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> GrowingArray:
        return GrowingArray(self.writer, np.dtype(dtype), row_shape)

    def stored(self, array: Array) -> Array:
        """The same rows, out of memory if there is a store."""
        out = self.new_array(array.dtype, array.shape[1:])
        out.append(array)
        return out.finish()

    def scratch_file(self) -> Path:
        return (self.writer.scratch if self.writer else Path(self._temporary.name)) / secrets.token_hex(8)

    @cached_property
    def _temporary(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="graphmill-", ignore_cleanup_errors=True)

    def __enter__(self) -> Workspace:
        """Until the block ends, notices and errors that name a local copy name its original instead."""
        log.addFilter(self._name_originals)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        log.removeFilter(self._name_originals)
        if "_temporary" in vars(self):
            self._temporary.cleanup()
        if isinstance(error, InputError) and self.originals:
            error.args = (self._with_originals(str(error)),)

    def _name_originals(self, record: logging.LogRecord) -> bool:
        if self.originals:
            record.msg, record.args = self._with_originals(record.getMessage()), None
        return True

    def _with_originals(self, text: str) -> str:
        for copy, original in self.originals.items():
            text = text.replace(copy, "standard input" if original == "-" else without_secrets(original))
        return text

    def count(self, key: str, number: SupportsInt, notice: str, level: int = logging.INFO) -> None:
        """Put a count in the report, and give its notice unless it is zero."""
        self.report[key] = int(number)
        if number:
            log.log(level, f"{notice}: {int(number):,}")

    @contextmanager
    def about(self, name: str | None, *, quiet: bool = False) -> Iterator[None]:
        """Notices name the type, if any, and its counts are added to the others'. With `quiet`, both are dropped."""

        def label(record: logging.LogRecord) -> bool:
            record.msg = f"{name}: {record.msg}"
            return not quiet

        if name is None:
            yield
            return
        report, self.report = self.report, {}
        log.addFilter(label)
        try:
            yield
        finally:
            log.removeFilter(label)
            for key, value in () if quiet else self.report.items():
                if key == LEFT_OUT:
                    report.setdefault(key, []).extend(entry | {"type": name} for entry in value)
                else:
                    report[key] = report.get(key, 0) + value if isinstance(value, int) else value
            self.report = report

    def leave_out(self, column: str, reason: str, *, of_edges: bool) -> None:
        """Name in the report a table's column that is no feature."""
        entry = {"column": column, "of": "edges" if of_edges else "nodes", "reason": reason}
        self.report.setdefault(LEFT_OUT, []).append(entry)


class GrowingArray:
    """An array that is written front to back: to the store if there is one, else in memory."""

    def __init__(self, writer: StoreWriter | None, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> None:
        self._writer = writer
        self._file = writer.new_array(dtype, row_shape) if writer else None
        self._pieces = [np.empty((0, *row_shape), dtype)]

    def append(self, rows: Array) -> None:
        if self._file:
            self._file.append(rows)
        else:
            self._pieces.append(np.ascontiguousarray(rows, self._pieces[0].dtype))

    def finish(self) -> Array:
        if self._writer and self._file:
            return self._writer.finish(self._file)
        return self._pieces[1] if len(self._pieces) == 2 else np.concatenate(self._pieces)


def write_store(
    path: Path,
    build: Callable[[Workspace], Graph],
    *,
    memory: int | None,
    force: bool,
    feature_type: Element | None = None,
) -> None:
    """Make the graph that `build` returns the store at `path`, whole or not at all."""
    with StoreWriter.create(path, force=force) as writer, Workspace(writer, memory) as workspace:
        graph = build(workspace)
        writer.commit(writer.with_features_as(graph, feature_type, workspace.seen_nodes), workspace.report)
        del graph, workspace.seen_nodes  # Windows deletes no file that is mapped.
    if memory and (peak := resident_memory().peak) > memory:
        log.warning(
            f"this took {format_size(peak)}, more than --memory {format_size(memory)}. Edges and features go through "
            "the disk, but the program itself and each node's id, label and offset stay in memory."
        )


def _owner(array: Array) -> Any:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner


def _return_freed_memory() -> None:
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    trim_heap()
