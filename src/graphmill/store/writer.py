"""Writing a store. Whatever happens on the way, the path holds the old store, the new one or none."""

from __future__ import annotations

import errno
import gc
import logging
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphmill.store.arrays import ArrayWriter, map_array
from graphmill.store.columns import Categories, Column, SparseMatrix, Text
from graphmill.store.manifest import (
    MANIFEST,
    ArrayEntry,
    ColumnEntry,
    EdgeListEntry,
    EdgesEntry,
    EdgeType,
    Manifest,
    NodesEntry,
    SegmentEntry,
    read_manifest,
    write_manifest,
)
from graphmill.store.packed import STORED_AS, Element, PackedMatrix, Packer, pieces
from graphmill.store.sets import FEATURES, EdgeList, EdgeSet, NodeSet, not_held_out
from graphmill.support.errors import InputError
from graphmill.support.files import sync, write_failed
from graphmill.support.folders import LOCK, exclusive
from graphmill.support.systems import is_windows

_SEGMENT = re.compile(r"segment-[0-9a-f]{12}")
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


log = logging.getLogger("graphmill")


class Storable(Protocol):
    """What is written of a `Graph`."""

    @property
    def node_sets(self) -> dict[str, NodeSet]: ...
    @property
    def edge_sets(self) -> dict[str, EdgeSet]: ...


class _Sets(NamedTuple):
    node_sets: dict[str, NodeSet]
    edge_sets: dict[str, EdgeSet]


class StoreWriter:
    """Builds one segment in a folder that no manifest names yet, then makes it the store in one rename.

    An array too large for memory is streamed through `new_array` and `finish`. The map that comes back goes into
    the `Graph` given to `commit`, which writes only the arrays that it has not seen.
    """

    def __init__(self, path: Path, home: Path, cleanup: ExitStack) -> None:
        self._path, self._home, self._cleanup = path, home, cleanup
        self._segment = home / f"segment-{secrets.token_hex(6)}"
        self._streamed: dict[int, tuple[NDArray[Any], ArrayEntry]] = {}  # by id() of the map
        self._file_names: set[str] = set()
        self.scratch = self._segment / "scratch"
        """For temporary files: on the store's disk, and removed however the write ends."""
        self.scratch.mkdir(parents=True)
        self._is_untidy = False
        cleanup.callback(self._remove_what_was_mapped)

    @classmethod
    @contextmanager
    def create(cls, path: Path, *, force: bool = False) -> Iterator[StoreWriter]:
        _check_destination(path, force)
        # A new store is built under another name; an existing folder may be a mount point, so it is kept. And
        # Windows renames no folder in which a file is mapped or locked: there the manifest alone makes it a store.
        home = path if path.exists() or is_windows() else path.with_name(f".{path.name}.partial")
        with exclusive(home, shown_as=path), ExitStack() as cleanup:
            if home == path:
                cleanup.callback(_remove_unused_segments, home)
            else:
                cleanup.callback(shutil.rmtree, home, ignore_errors=True)
                (home / MANIFEST).unlink(missing_ok=True)
            _check_destination(path, force)  # Another writer may have finished before the lock was taken.
            try:
                _remove_unused_segments(home)
                yield cls(path, home, cleanup)
            except OSError as error:
                if error.errno in _OUT_OF_ROOM:
                    raise write_failed(path, error) from error
                raise

    def new_array(self, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> ArrayWriter:
        array = ArrayWriter(self._segment / f"array-{secrets.token_hex(6)}.npy", dtype, row_shape)
        self._cleanup.callback(_close_quietly, array)
        return array

    def finish(self, array: ArrayWriter) -> NDArray[Any]:
        entry = array.finish()
        mapped = map_array(self._segment, entry)
        self._streamed[id(mapped)] = mapped, entry
        return mapped

    def with_features_as(
        self, graph: Storable, element: Element | None, seen: Callable[[str], NDArray[Any]] | None = None
    ) -> Storable:
        """The graph with its nodes' dense features rounded to `element`, and written. None leaves them as they are.

        `seen` gives the mask of a type's nodes that training may see. By default, it is all that are not held out.
        """
        node_sets = dict(graph.node_sets)
        for kind, nodes in graph.node_sets.items() if element else ():
            table, where = nodes.columns.get(FEATURES), f"{self._path}, {kind!r}" if len(node_sets) > 1 else self._path
            if isinstance(table, SparseMatrix) and element != "float32":
                log.info(f"{where}: the features are sparse, and stay so in float32")
            dense = isinstance(table, np.ndarray) and table.ndim == 2 and table.dtype == np.float32
            if not (dense or isinstance(table, PackedMatrix)) or element == getattr(table, "element", "float32"):
                continue
            assert element and isinstance(table, np.ndarray | PackedMatrix)
            rows_seen = (seen(kind) if seen else not_held_out(nodes.splits, nodes.count)) if element == "int8" else None
            packer, out = (
                Packer(table, element, str(where), rows_seen),
                self.new_array(STORED_AS[element], table.shape[1:]),
            )
            for start, rows in pieces(table):
                out.append(packer.pack(start, rows))
            packed = PackedMatrix(self.finish(out), element, packer.shift, packer.step)
            node_sets[kind] = replace(nodes, columns=nodes.columns | {FEATURES: packed})
        return _Sets(node_sets, graph.edge_sets) if element else graph

    def commit(self, graph: Storable, report: dict[str, Any] | None = None) -> None:
        segment = SegmentEntry(self._segment.name, {}, {})
        for name, nodes in graph.node_sets.items():
            segment.nodes[name] = NodesEntry(
                nodes.count,
                None if nodes.ids is None else self._put_column(nodes.ids, f"{name}.ids", nodes.count),
                {key: self._put_column(value, f"{name}.{key}", nodes.count) for key, value in nodes.columns.items()},
                {key: self._put(value, f"{name}.split.{key}") for key, value in nodes.splits.items()},
            )
        edge_types = {}
        for name, edges in graph.edge_sets.items():
            count = len(edges.sources)
            edge_types[name] = EdgeType(edges.source_type, edges.target_type, edges.undirected)
            segment.edges[name] = EdgesEntry(
                self._put(edges.offsets, f"{name}.offsets"),
                self._put(edges.sources, f"{name}.sources"),
                {key: self._put_column(value, f"{name}.{key}", count) for key, value in edges.columns.items()},
                {key: self._put_edge_list(held, f"{name}.{key}") for key, held in edges.held_out.items()},
            )
        self._streamed.clear()
        self._is_untidy = not self._remove_unused_files()
        sync(self._segment)
        write_manifest(self._home, Manifest(list(graph.node_sets), edge_types, [segment], report or {}))
        if self._home != self._path:
            self._home.rename(self._path)
            sync(self._path.parent)

    def _put_edge_list(self, edges: EdgeList, name: str) -> EdgeListEntry:
        if len(edges.targets) != len(edges):
            raise ValueError(f"the edges {name} have {len(edges):,} sources and {len(edges.targets):,} targets")
        return EdgeListEntry(
            self._put(edges.sources, f"{name}.sources"),
            self._put(edges.targets, f"{name}.targets"),
            {key: self._put_column(value, f"{name}.{key}", len(edges)) for key, value in edges.columns.items()},
        )

    def _put_column(self, column: Column, name: str, rows: int) -> ColumnEntry:
        def put(*parts: str) -> dict[str, ArrayEntry]:
            return {part: self._put(getattr(column, part), f"{name}.{part}") for part in parts}

        if len(column) != rows:
            raise ValueError(f"the column {name} has {len(column):,} rows and should have {rows:,}")
        if isinstance(column, Text):
            return ColumnEntry("text", put("offsets", "utf8"))
        if isinstance(column, SparseMatrix):
            return ColumnEntry("sparse", put("offsets", "indices", "values"), width=int(column.width))
        if isinstance(column, Categories):
            names = self._put_column(column.names, f"{name}.names", len(column.names))
            return ColumnEntry("categories", put("codes"), names=names)
        if isinstance(column, PackedMatrix) and column.element != "float32":
            parts = ["values", "shift", "step"] if column.element == "int8" else ["values"]
            return ColumnEntry("packed", put(*parts), element=column.element)
        values = column.values if isinstance(column, PackedMatrix) else column
        return ColumnEntry("dense", {"values": self._put(values, name)})

    def _put(self, array: NDArray[Any], name: str) -> ArrayEntry:
        if id(array) in self._streamed:
            _, entry = self._streamed.pop(id(array))
        else:
            copy = self.new_array(array.dtype, array.shape[1:])
            copy.append(array)
            entry = copy.finish()
        path = self._segment / entry.file
        with suppress(PermissionError):  # On Windows, one that is mapped keeps the name that it was written under.
            path = path.rename(self._segment / self._file_name(name))
        sync(path)
        self._file_names.add(path.stem)
        return msgspec.structs.replace(entry, file=path.name)

    def _remove_unused_files(self) -> bool:
        """Whether all could be."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        unused = [file for file in self._segment.glob("*.npy") if file.stem not in self._file_names]
        for file in unused:
            with suppress(PermissionError):
                file.unlink()
        return not any(path.exists() for path in (self.scratch, *unused))

    def _remove_what_was_mapped(self) -> None:
        """On Windows, at the very end, when the caller may have let go of its arrays."""
        self._streamed.clear()
        if self._is_untidy:
            gc.collect()
            self._remove_unused_files()

    def _file_name(self, name: str) -> str:
        """Readable, but with nothing of users' text that a file system could take for a path."""
        stem = re.sub(r"[^a-z0-9._-]", "_", name.lower())[:100].lstrip(".")
        while stem in self._file_names:
            stem += f"-{len(self._file_names)}"
        self._file_names.add(stem)
        return f"{stem}.npy"


def _check_destination(path: Path, force: bool) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"{path}: is a file, and a store is a folder. Choose another path.")
    names = {entry.name for entry in path.iterdir()} - {LOCK, f".{MANIFEST}.partial", "lost+found"}
    segments = set(filter(_SEGMENT.fullmatch, names))
    if MANIFEST in names and (segments or (names == {MANIFEST} and _used_segments(path) is not None)):
        if not force:
            raise InputError(f"{path}: a store is already there. Choose another path, or add --force to replace it.")
    elif names - segments:
        raise InputError(f"{path}: is a folder with other files, not a store. Choose a new or an empty folder.")


def _used_segments(home: Path) -> set[str] | None:
    """None if the manifest cannot be read, when nothing is known to be unused."""
    if not (home / MANIFEST).exists():
        return set()
    try:
        return {segment.folder for segment in read_manifest(home).segments}
    except InputError:
        return None


def _remove_unused_segments(home: Path) -> None:
    """What a killed writer left, and what a new manifest replaced. Open maps of them stay valid."""
    if (used := _used_segments(home)) is not None:
        for entry in home.iterdir():
            if _SEGMENT.fullmatch(entry.name) and entry.name not in used:
                _remove_segment(entry)


def _remove_segment(folder: Path) -> None:
    """A file of another kind is the user's, and stays."""
    if not folder.is_symlink():
        shutil.rmtree(folder / "scratch", ignore_errors=True)
        with suppress(OSError):
            for file in folder.glob("*.npy"):
                file.unlink()
            folder.rmdir()


def _close_quietly(array: ArrayWriter) -> None:
    with suppress(OSError):  # On a full disk the flush fails again.
        array.close()
