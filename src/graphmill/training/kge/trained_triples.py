"""The triples that a run's weights have learned. A warm start inherits them, and its store may hold some out."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.run_folder import NAMES, TRIPLES, RunFolder
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.sources.vocabularies import Vocabularies
from graphmill.store.tensors import read_tensors, write_tensors
from graphmill.support.errors import InputError

FORMAT = "graphmill-triples"
_PARTS = "heads", "relations", "tails"

log = logging.getLogger("graphmill")


def write_trained(folder: RunFolder, graph: KnowledgeGraph) -> None:
    """In the run itself, since a store is often replaced by its next version. No rank has all of a partition's."""
    groups = {"inherited": graph.inherited, "own": None if graph.is_divided else graph.train}
    arrays = {f"{name}.{part}": getattr(one, part) for name, one in groups.items() if one for part in _PARTS}
    write_tensors(folder.path / TRIPLES, FORMAT, arrays)


def read_trained(folder: RunFolder) -> dict[str, Triples]:
    """Those of "own" and "inherited" that the run has kept."""
    if not (path := folder.path / TRIPLES).exists():
        return {}
    arrays, _ = read_tensors(path, FORMAT, remedy="Restore the run from a copy, or train again.", mapped=True)
    groups = {name.partition(".")[0] for name in arrays}
    return {name: Triples(*(arrays[f"{name}.{part}"] for part in _PARTS)) for name in groups}


def read_inherited(folder: RunFolder) -> Triples | None:
    return read_trained(folder).get("inherited") if folder.read_record().model.get("warm_start") else None


def inherit(run: Path, graph: KnowledgeGraph) -> Triples | None:
    """What `run` has learned and `graph` does not train on, in the numbers of `graph`."""
    folder = RunFolder(run)
    if "own" not in (trained := read_trained(folder)):
        try:
            trained["own"] = _in_store(folder)
        except InputError:
            log.warning(
                f"{run}: has no list of its training triples, and its whole store is not at hand. If it learned some "
                f"that {graph.name} holds out, they cannot be left out of the metrics."
            )
    ours, theirs = Vocabularies.of(graph), Vocabularies.read(run / NAMES)
    entities = ours.entities.find(theirs.entities.text).astype(np.int32)
    relations = ours.relations.find(theirs.relations.text).astype(np.int32)
    own = np.sort(_keys(graph.train, graph))
    kept = []
    for piece in (piece for triples in trained.values() for piece in triples.pieces()):
        piece = Triples(entities[piece.heads], relations[piece.relations], entities[piece.tails])
        piece = piece[np.flatnonzero((piece.heads >= 0) & (piece.relations >= 0) & (piece.tails >= 0))]
        keys = _keys(piece, graph)
        kept.append(piece[np.flatnonzero(own.searchsorted(keys) == own.searchsorted(keys, "right"))])
    return Triples(*(np.concatenate([getattr(one, part) for one in kept]) for part in _PARTS)) if kept else None


def _in_store(folder: RunFolder) -> Triples:
    store = folder.open_store(folder.read_record().store)
    return KnowledgeGraph(store).train


def _keys(triples: Triples, graph: KnowledgeGraph) -> Array:
    """One number for a triple. Past 2^64 possible triples it wraps, and two that meet by chance count as one."""
    pairs = triples.relations.astype(np.uint64) * np.uint64(graph.entities) + triples.heads.astype(np.uint64)
    keys: Array = pairs * np.uint64(graph.entities | 1) + triples.tails.astype(np.uint64)
    return keys
