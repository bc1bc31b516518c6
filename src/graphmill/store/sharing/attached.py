"""`attach`: a worker's view of a shared graph."""

from __future__ import annotations

import logging
import operator
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphmill.store.graph import Graph
from graphmill.store.reader import open_store
from graphmill.store.sharing.arrays import create_array, open_array
from graphmill.store.sharing.barrier import MAX_WORKERS, Barrier
from graphmill.store.sharing.folders import check_name, folder_of, has_owner, shared_names
from graphmill.store.sharing.owner import FORMAT, NOTICE, STORE, VERSION, ShareManifest
from graphmill.support.documents import read_document
from graphmill.support.errors import InputError, suggest

BARRIER_SECONDS = 600.0
_EVERYONE = "all"

log = logging.getLogger("graphmill")


def attach(name: str, *, wait: float = 0) -> SharedGraph:
    """The graph that `graphmill share --name NAME` holds, without a copy. It stays usable if the owner ends.

    An owner that is still loading is waited for. One that has not started yet is given `wait` seconds.
    """
    folder, deadline, told = folder_of(check_name(name, "a shared graph")), time.monotonic() + wait, False
    shared_names()
    while (owned := has_owner(folder)) or time.monotonic() < deadline:
        if owned and (graph := _open(folder)):
            return graph
        if owned and not told:
            log.info(f"waiting for {name!r} to be loaded into shared memory")
            told = True
        time.sleep(0.02)
    others = f" {suggest(name, names)}" if (names := shared_names()) else ""
    raise InputError(
        f"this user shares no graph as {name!r} on this machine.{others} "
        f"Start `graphmill share STORE --name {name}`, and leave it running."
    )


def _open(folder: Path) -> SharedGraph | None:
    """None if it is not ready, or if its owner ended meanwhile."""

    def read_notice() -> ShareManifest:
        return read_document(folder / NOTICE, ShareManifest, FORMAT, VERSION, remedy="Share the store again.")

    if not (folder / NOTICE).exists():
        return None
    try:
        notice, graph = read_notice(), open_store(folder / STORE)
        parts = {part.name: getattr(graph, part.name) for part in fields(graph)}
        parts["path"] = Path(notice.store)
        shared = SharedGraph(**parts, notice=notice, workspace=folder / notice.workspace)
        shared._barrier(_EVERYONE)  # Opened last, so it proves that all of this came from one owner.
    except (InputError, FileNotFoundError):
        if (folder / NOTICE).exists():
            raise
        return None
    return shared


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SharedGraph(Graph):
    """A `Graph` in shared memory. Its `path` is that of the store that was shared, which it does not read."""

    notice: ShareManifest
    workspace: Path
    _barriers: dict[str, Barrier] = field(default_factory=dict)
    _arrays: set[tuple[str, str]] = field(default_factory=set)  # (node type, name)

    @property
    def name(self) -> str:
        return f"the shared graph {self.notice.name!r}"

    def node_array(
        self,
        name: str,
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        *,
        node_type: str | None = None,
    ) -> NDArray[Any]:
        """A writable array of [nodes, *shape] that all workers see, and that this one finds in `columns` from now on.

        The first worker to give its `shape`, which is () for a number a node, creates it: zeros, float32 by default.
        """
        nodes = self.node_sets[node_type := self.node_type(node_type)]
        if check_name(name, "a node array") in nodes.columns and (node_type, name) not in self._arrays:
            raise InputError(f"{self.name}: has a column {name!r} already. Give the array another name.")
        wanted, kind = _array_layout(nodes.count, shape, dtype)
        prefix = f"array-{list(self.node_sets).index(node_type)}-"
        path = self.workspace / f"{prefix}{name}"
        if (node_type, name) in self._arrays:
            array: Any = nodes.columns[name]
        else:
            with self._while_shared():
                if wanted:
                    create_array(path, wanted, kind, f"{self.name}: the array {name!r}")
                elif self.workspace.is_dir() and not path.exists():
                    known = sorted(file.name.removeprefix(prefix) for file in self.workspace.glob(f"{prefix}*"))
                    raise InputError(
                        f"{self.name}: has no node array {name!r}. {suggest(name, known)} Give a shape to create it."
                    )
                array = open_array(path)
        if array.shape != (wanted or array.shape) or ((wanted or dtype is not None) and array.dtype != kind):
            raise InputError(
                f"{self.name}: its array {name!r} is {array.dtype} of shape {array.shape}, not {kind} of shape "
                f"{wanted or array.shape}. Give the same in each worker, or another name."
            )
        nodes.columns[name] = array
        self._arrays.add((node_type, name))
        return array  # type: ignore[no-any-return]

    def barrier(self, workers: int, *, name: str = _EVERYONE, timeout: float = BARRIER_SECONDS) -> int:
        """Wait until `workers` processes have called this, and give each another number from 0 to `workers` - 1.

        Groups that work apart each use a `name` of their own. After `timeout` seconds it raises RuntimeError.
        """
        if not (isinstance(workers, int | np.integer) and 1 <= workers <= MAX_WORKERS):
            raise InputError(f"a barrier for {workers!r} workers cannot be made. Give from 1 to {MAX_WORKERS}.")
        if not timeout >= 0:
            raise InputError(f"a timeout of {timeout!r} cannot be used. Give seconds, at least 0.")
        with self._while_shared():
            barrier = self._barrier(check_name(name, "a barrier"))
        return barrier.wait(int(workers), timeout)

    def _barrier(self, name: str) -> Barrier:
        if name not in self._barriers:
            self._barriers[name] = Barrier(self.workspace / f"barrier-{name}", f"the barrier of {self.name}")
        return self._barriers[name]

    @contextmanager
    def _while_shared(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise InputError(
                f"{self.name}: its owner has ended. What this worker has opened stays usable, but nothing can be "
                "added. Share the store again, and attach again."
            ) from None


def _array_layout(
    rows: int, shape: int | Sequence[int] | None, dtype: DTypeLike | None
) -> tuple[tuple[int, ...] | None, np.dtype[Any]]:
    try:
        kind = np.dtype(np.float32 if dtype is None else dtype)
        row = None if shape is None else tuple(map(operator.index, np.atleast_1d(shape).tolist()))
        usable = kind.kind in "biuf" and kind.isnative and (row is None or (len(row) <= 8 and min(row, default=1) > 0))
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise InputError(
            f"a node array of shape {shape!r} and dtype {dtype!r} cannot be made. Give the shape of one node's row, "
            "such as 16 or (), and a NumPy type of numbers or booleans."
        )
    return None if row is None else (rows, *row), kind
