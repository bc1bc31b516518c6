"""`graphmill partition`: from a store to a folder of parts, which appears whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphmill.partition import manifest as names
from graphmill.partition.manifest import MANIFEST, MAX_PARTS, PartitionManifest, write_manifest
from graphmill.partition.members import MemberWriter
from graphmill.partition.nodes import METIS_BYTES_AN_EDGE, assign_by_metis, assign_by_streaming
from graphmill.partition.sweeps import check_edges
from graphmill.partition.triples import RelationShares, assign_entities
from graphmill.partition.whole_graphs import BYTES_A_GRAPH, assign_whole_graphs
from graphmill.store import Graph, open_store, verify_store
from graphmill.store.columns import Categories
from graphmill.store.sets import EDGE, LABEL, NODE, RELATION
from graphmill.store.whole_graphs import GRAPH, are_whole_graphs
from graphmill.support.errors import InputError
from graphmill.support.files import not_ours, starts_with, sync, write_failed
from graphmill.support.folders import LOCK, exclusive
from graphmill.support.memory import format_size, machine_memory
from graphmill.support.systems import refuse_on_windows

_PROGRAM_BYTES = 200 << 20  # Python, NumPy and Numba
_BYTES_AN_ENTRY = 48  # of a piece, in NumPy's temporaries
_MEMBER = re.compile(rf"part-\d+|{names.COMMON}|{MANIFEST}|{LOCK}|lost\+found")
_IN_STORE = re.compile(rf"segment-[0-9a-f]+|manifest\.json|{LOCK}|\.DS_Store")


def write_partition(
    store: Path,
    out: Path,
    parts: int,
    *,
    method: str = "stream",
    by: str | None = None,
    memory: int | None = None,
    seed: int = 0,
    force: bool = False,
) -> None:
    refuse_on_windows("partitioning")
    _check_destination(out, force)
    if store.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out}: holds the store itself, which would be lost. Choose another --out.")
    graph = _with_named_ends(open_store(store))
    is_triples, of_graphs = _goes_by_relations(graph, by), are_whole_graphs(graph.edge_sets)
    count = graph.node_sets[GRAPH].count if of_graphs else graph.num_nodes
    if not 1 <= parts <= min(MAX_PARTS, count):
        raise InputError(f"{graph.name}: cannot be cut into {parts:,} parts. Give from 1 to {min(MAX_PARTS, count):,}.")
    if method == "metis" and of_graphs:
        raise InputError(f"{graph.name}: holds whole graphs, each of which goes to one part. Leave --method out.")
    if method == "metis":
        _check_metis(graph, is_triples, memory or machine_memory())
    if is_triples:
        edges = replace(graph.edges, source_type=NODE, target_type=NODE)
        graph = replace(graph, node_sets={NODE: graph.nodes}, edge_sets={EDGE: edges})
    spare = _spare_memory(graph, memory, BYTES_A_GRAPH * count * of_graphs)
    piece = min(1 << 21, spare // (2 * _BYTES_AN_ENTRY))
    verify_store(store)  # The parts get checksums of their own, which would vouch for any damage from now on.
    for edges in graph.edge_sets.values():
        check_edges(graph, edges, piece)
    with _building(out, force) as folder:
        shares = RelationShares(graph, parts, piece) if is_triples else None
        if shares:
            owners = {NODE: assign_entities(shares, spare // 2)}
        elif of_graphs:
            owners, method = assign_whole_graphs(graph, parts, piece), "graphs"
        elif method == "metis":
            owners = assign_by_metis(graph, parts, piece, seed)
        else:
            owners = assign_by_streaming(graph, parts, piece)
        members = MemberWriter(graph, owners, shares, piece, folder)
        crossing = members.write(parts)
        report: dict[str, Any] = {"method": "relations" if shares else method, "remote_share": crossing}
        if shares:
            report |= {"relations": len(shares.triples), "split_relations": int(shares.is_split.sum())}
        entries = [members.describe(number) for number in range(parts)]
        facts = str(graph.digest), graph.num_edges, str(open_store(folder / names.COMMON).digest), entries, report
        write_manifest(folder, PartitionManifest("triples" if shares else "graph", *facts, list(graph.node_sets)))


def _with_named_ends(graph: Graph) -> Graph:
    """The edges of a graph with one type of node need not name it."""
    if len(graph.node_sets) > 1:
        return graph
    kind = graph.node_type(None)
    sets = {name: replace(edges, source_type=kind, target_type=kind) for name, edges in graph.edge_sets.items()}
    return replace(graph, edge_sets=sets)


def _goes_by_relations(graph: Graph, by: str | None) -> bool:
    """Unless it is told: triples without labels are for `kge train`, and all else is for a network."""
    is_plain = len(graph.node_sets) == len(graph.edge_sets) == 1
    has_triples = is_plain and isinstance(graph.edges.columns.get(RELATION), Categories)
    if by == "relations" and not has_triples:
        raise InputError(f"{graph.name}: is no knowledge graph, so it has no relations to go by. Leave --by out.")
    return by == "relations" if by else has_triples and LABEL not in graph.columns | graph.edges.columns


def _spare_memory(graph: Graph, memory: int | None, more: int) -> int:
    fixed, least = _PROGRAM_BYTES + 2 * graph.num_nodes + more, 8 << 20
    if memory is not None and memory < fixed + least:
        raise InputError(f"{graph.name}: partitioning needs {format_size(fixed + least)}. Give a larger --memory.")
    return 1 << 30 if memory is None else memory - fixed


def _check_metis(graph: Graph, is_triples: bool, memory: int) -> None:
    if is_triples:
        raise InputError(f"{graph.name}: is a knowledge graph, which is divided by its relations. Leave --method out.")
    edges = sum(len(one.sources) * (2 - one.undirected) for one in graph.edge_sets.values())
    needed = _PROGRAM_BYTES + METIS_BYTES_AN_EDGE * (edges + graph.num_nodes)
    if needed > memory:
        raise InputError(
            f"{graph.name}: METIS holds the whole graph, in about {format_size(needed)}, and there is "
            f"{format_size(memory)}. Use --method stream, or give a larger --memory."
        )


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
