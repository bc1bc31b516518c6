"""`graphmill partition`: from a store to a folder of parts, which appears whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.partition import manifest as names
from graphmill.partition.manifest import MANIFEST, MAX_PARTS, PartEntry, PartitionManifest, part_folder, write_manifest
from graphmill.partition.nodes import METIS_BYTES_AN_EDGE, assign_by_metis, assign_by_streaming
from graphmill.partition.splitting import Splitter
from graphmill.partition.sweeps import check_edges, sweep
from graphmill.partition.triples import RelationShares, assign_entities
from graphmill.store import Graph, StoreWriter, open_store, verify_store
from graphmill.store.arrays import ArrayWriter, map_array
from graphmill.store.columns import Categories, Column, SparseMatrix, Text
from graphmill.store.sets import EDGE, LABEL, NODE, RELATION, EdgeSet, NodeSet
from graphmill.store.summary import store_bytes
from graphmill.support.errors import InputError
from graphmill.support.files import not_ours, starts_with, sync, write_failed
from graphmill.support.folders import LOCK, exclusive
from graphmill.support.memory import format_size, machine_memory
from graphmill.support.progress import progress
from graphmill.support.systems import refuse_on_windows

_PROGRAM_BYTES = 200 << 20  # Python, NumPy and Numba
_BYTES_AN_ENTRY = 48  # of a piece, in NumPy's temporaries
_PARTS_AT_ONCE = 48  # Each has a few files open, and some systems allow only 256.
_MEMBER = re.compile(rf"part-\d+|{names.COMMON}|{MANIFEST}|{LOCK}|lost\+found")
_IN_STORE = re.compile(rf"segment-[0-9a-f]+|manifest\.json|{LOCK}|\.DS_Store")


def write_partition(
    store: Path,
    out: Path,
    parts: int,
    *,
    method: str = "stream",
    memory: int | None = None,
    seed: int = 0,
    force: bool = False,
) -> None:
    refuse_on_windows("partitioning")
    _check_destination(out, force)
    if store.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out}: holds the store itself, which would be lost. Choose another --out.")
    graph = open_store(store)
    count, is_triples = graph.nodes.count, isinstance(graph.edges.columns.get(RELATION), Categories)
    if not 1 <= parts <= min(MAX_PARTS, count):
        raise InputError(f"{graph.name}: cannot be cut into {parts:,} parts. Give from 1 to {min(MAX_PARTS, count):,}.")
    if method == "metis":
        _check_metis(graph, is_triples, memory or machine_memory())
    spare = _spare_memory(graph, memory)
    piece = min(1 << 21, spare // (2 * _BYTES_AN_ENTRY))
    verify_store(store)  # The parts get checksums of their own, which would vouch for any damage from now on.
    check_edges(graph, piece)
    with _building(out, force) as folder:
        shares = RelationShares(graph, parts, piece) if is_triples else None
        if shares:
            owner = assign_entities(shares, spare // 2)
        else:
            owner = (
                assign_by_metis(graph, parts, piece, seed)
                if method == "metis"
                else assign_by_streaming(graph, parts, piece)
            )
        edge_parts, crossing = _assign_edges(graph, owner, shares, piece, folder / "edge-parts.npy")
        _write_common(graph, owner, shares, piece, folder / names.COMMON)
        with progress("writing", parts) as advance:
            for first in range(0, parts, _PARTS_AT_ONCE):
                some = range(first, min(first + _PARTS_AT_ONCE, parts))
                _write_parts(graph, owner, edge_parts, some, piece, folder)
                advance(len(some))
        (folder / "edge-parts.npy").unlink(missing_ok=True)
        report: dict[str, Any] = {"method": "relations" if shares else method, "remote_share": crossing}
        if shares:
            report |= {"relations": len(shares.triples), "split_relations": int(shares.is_split.sum())}
        entries = [_describe(folder / part_folder(number)) for number in range(parts)]
        digests = str(graph.digest), str(open_store(folder / names.COMMON).digest)
        kind: Any = "triples" if shares else "graph"
        write_manifest(folder, PartitionManifest(kind, digests[0], graph.num_edges, digests[1], entries, report))


def _spare_memory(graph: Graph, memory: int | None) -> int:
    fixed, least = _PROGRAM_BYTES + 2 * graph.nodes.count, 8 << 20
    if memory is not None and memory < fixed + least:
        raise InputError(f"{graph.name}: partitioning needs {format_size(fixed + least)}. Give a larger --memory.")
    return 1 << 30 if memory is None else memory - fixed


def _check_metis(graph: Graph, is_triples: bool, memory: int) -> None:
    if is_triples:
        raise InputError(f"{graph.name}: is a knowledge graph, which is divided by its relations. Leave --method out.")
    needed = _PROGRAM_BYTES + METIS_BYTES_AN_EDGE * (graph.num_edges * (2 - graph.edges.undirected) + graph.num_nodes)
    if needed > memory:
        raise InputError(
            f"{graph.name}: METIS holds the whole graph, in about {format_size(needed)}, and there is "
            f"{format_size(memory)}. Use --method stream, or give a larger --memory."
        )


def _assign_edges(
    graph: Graph, owner: Array, shares: RelationShares | None, piece: int, scratch: Path
) -> tuple[Array | None, float]:
    """Each edge's part, on disk, and the share of the nodes read along edges that another part owns.

    A graph's edges go with their targets, so theirs are not needed unless they have columns.
    """
    edges, remote = graph.edges, 0
    assigned = ArrayWriter(scratch, np.uint16) if edges.columns else None
    pieces = shares.assigned() if shares else ((*some, None) for some in sweep(graph, piece))
    try:
        for start, stop, span, parts in pieces:
            of_targets = np.repeat(owner[start:stop], np.diff(edges.offsets[start : stop + 1]))
            parts = of_targets if parts is None else parts
            remote += sum(int(np.count_nonzero(ends != parts)) for ends in (owner[edges.sources[span]], of_targets))
            if assigned:
                assigned.append(parts)
        share = remote / max(1, graph.num_edges * (2 if shares else 1))
        return map_array(scratch.parent, assigned.finish()) if assigned else None, share
    finally:
        if assigned:
            assigned.close()


def _write_common(graph: Graph, owner: Array, shares: RelationShares | None, piece: int, path: Path) -> None:
    nodes, edges = graph.nodes, graph.edges
    with StoreWriter.create(path) as writer:
        place, taken = writer.new_array(edges.sources.dtype), np.zeros(int(owner.max()) + 1, np.int64)
        for start in range(0, len(owner), piece):
            some = owner[start : start + piece]
            counts, order = np.bincount(some, minlength=len(taken)), np.argsort(some, kind="stable")
            places = np.empty(len(some), np.int64)
            places[order] = np.arange(len(some)) + np.repeat(taken + counts - np.cumsum(counts), counts)
            place.append(places)
            taken += counts
        divided = _divided_columns(graph)
        sets = {
            NODE: replace(nodes, columns={key: column for key, column in nodes.columns.items() if key not in divided}),
            names.LAYOUT: NodeSet(nodes.count, columns={"owner": owner, "place": writer.finish(place)}),
            names.BLANK: NodeSet(0, columns={key: _no_rows(column) for key, column in divided.items()}),
        }
        if shares:
            columns: dict[str, Column] = {"owner": shares.owner, "split": shares.is_split, "triples": shares.triples}
            sets[names.RELATIONS] = NodeSet(len(shares.owner), columns=columns)
        blank = {key: _no_rows(column) for key, column in edges.columns.items()}
        outline = replace(edges, sources=edges.sources[:0], columns=blank, source_type=NODE, target_type=NODE)
        writer.commit(Graph(sets, {EDGE: outline}), graph._report)


def _write_parts(graph: Graph, owner: Array, edge_parts: Array | None, some: range, piece: int, folder: Path) -> None:
    edges, dtype = graph.edges, graph.edges.sources.dtype
    with ExitStack() as stack:
        writers = [stack.enter_context(StoreWriter.create(folder / part_folder(number))) for number in some]
        split = Splitter(writers, some.start, piece)
        own = split.members(owner, dtype)
        columns = {key: split.column(column, owner) for key, column in _divided_columns(graph).items()}
        edge_columns, tails = {}, []
        if edge_parts is not None:
            edge_columns = {key: split.column(column, edge_parts) for key, column in edges.columns.items()}
        if edge_parts is not None and isinstance(edges.columns.get(RELATION), Categories):
            tails, sources = split.tails(edges.offsets, edge_parts, dtype), split.rows(edges.sources, edge_parts)
            adjacency = [[offsets, heads] for (_, offsets), heads in zip(tails, sources, strict=True)]
        else:
            adjacency = split.ragged(edges.offsets, [edges.sources], owner)
        for at, writer in enumerate(writers):
            sets = {NODE: NodeSet(len(owner)), names.OWN: NodeSet(len(own[at]), own[at], _pick(columns, at))}
            if tails:
                sets[names.TARGET] = NodeSet(len(tails[at][0]), tails[at][0])
            offsets, heads = adjacency[at]
            target_type = names.TARGET if tails else names.OWN
            writer.commit(Graph(sets, {EDGE: EdgeSet(offsets, heads, _pick(edge_columns, at), NODE, target_type)}))


def _pick(columns: dict[str, list[Column]], at: int) -> dict[str, Column]:
    return {key: of_each_part[at] for key, of_each_part in columns.items()}


def _divided_columns(graph: Graph) -> dict[str, Column]:
    """Labels are small, and every rank scores them, so they stay whole."""
    return {key: column for key, column in graph.columns.items() if key != LABEL and not isinstance(column, Categories)}


def _no_rows(column: Column) -> Column:
    if isinstance(column, Text):
        return Text.of([])
    if isinstance(column, SparseMatrix):
        return SparseMatrix(np.zeros(1, np.int64), column.indices[:0], column.values[:0], column.width)
    return Categories(column.codes[:0], column.names) if isinstance(column, Categories) else column[:0]


def _describe(path: Path) -> PartEntry:
    store = open_store(path)
    return PartEntry(str(store.digest), store.node_sets[names.OWN].count, store.num_edges, store_bytes(path))


def _check_destination(out: Path, force: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file, and a partition is a folder. Choose another --out.")
    if os.path.ismount(out.resolve()) or out.resolve() == Path.cwd():
        raise InputError(f"{out}: cannot be replaced as a whole. Name a folder inside it, such as {out / 'parts'}.")
    entries = {entry.name for entry in out.iterdir()} if out.exists() else set()
    is_ours = starts_with(out / MANIFEST, rb'.{,50}"graphmill')
    if entries and not (is_ours and all(map(_MEMBER.fullmatch, entries))):
        raise InputError(f"{out}: is a folder with other files, not a partition. Choose a new or an empty folder.")
    for path in (*out.glob("*/*"), *out.glob("*/segment-*/*")) if entries else ():
        if not (_IN_STORE.fullmatch(path.name) or (path.suffix == ".npy" and path.parent.parent != out)):
            raise not_ours(path)
    if entries and not force:
        raise InputError(f"{out}: a partition is already there. Choose another --out, or add --force to replace it.")


@contextmanager
def _building(out: Path, force: bool) -> Iterator[Path]:
    """Yield an empty folder that takes `out`'s place at the end. What a killed run left of one is removed first."""
    place = out.resolve()
    home = place.with_name(f".{place.name}.partial")
    with exclusive(home, shown_as=out):
        try:
            if (home / "old").exists() and not place.exists():  # A kill came between the two renames below.
                (home / "old").rename(place)
            for stale in "new", "old":
                shutil.rmtree(home / stale, ignore_errors=True)
            (home / "new").mkdir()
            yield home / "new"
            _check_destination(out, force)
            if place.exists():
                place.rename(home / "old")
            (home / "new").rename(place)
            sync(place.parent)
        except OSError as error:
            raise write_failed(out, error) from error
        finally:
            if (home / "old").exists() and not place.exists():
                (home / "old").rename(place)
            shutil.rmtree(home, ignore_errors=True)
