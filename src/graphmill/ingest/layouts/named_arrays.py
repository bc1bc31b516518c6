"""A graph as named arrays: a folder of .npy files, such as CSC arrays, or one .npz file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from graphmill.ingest.array_files import EDGE_NAMES, FEATURE_NAMES, NamedArrays, check_offsets, edge_ends, sparse_rows
from graphmill.ingest.arrays import highest_node, node_names, unless_numbers
from graphmill.ingest.assemble import node_numbers, numbered_edges
from graphmill.ingest.features import check_length, dense_rows
from graphmill.ingest.labels import read_labels
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.splits import BY_TIME, RANDOM, SPLIT_WORDS, GivenSplits, splits_from_arrays
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.support.errors import InputError

_LABEL_NAMES = ("labels", "node_labels", "node_label", "label", "y", "target")
_SPLIT_FORMS = ("{}", "{}_masks", "{}_mask", "{}_idx", "{}_index", "{}_ids", "idx_{}")


def read_named_arrays(path: Path, options: Options, workspace: Workspace) -> Parts:
    arrays = NamedArrays(path, workspace)
    parts = Parts(str(path), 0, ())
    lengths = {}
    if name := arrays.find(FEATURE_NAMES):
        parts.features = dense_rows(arrays[name], arrays.where(name))
    elif name := arrays.find(["attr_indptr"]):
        parts.features = sparse_rows(arrays, "attr_", workspace)
    if name and parts.features:
        lengths[arrays.where(name)] = len(parts.features.matrix)
    if name := arrays.find(_LABEL_NAMES):
        parts.labels = read_labels(arrays[name], arrays.where(name), options)
        lengths[arrays.where(name)] = len(parts.labels)
    if name := arrays.find(["ids", "node_ids"]):
        ids = node_names(arrays[name], arrays.where(name))
        parts.ids, lengths[arrays.where(name)] = unless_numbers(ids), len(ids)

    if name := arrays.find(["indptr", "csc_indptr", "adj_indptr"]):
        by_source = name == "adj_indptr"  # the compressed rows of an adjacency matrix
        other = "adj_indices" if by_source else "indices"
        indices = arrays[other].reshape(-1)
        offsets = check_offsets(arrays[name], len(indices), arrays.where(name))
        parts.num_nodes, counted_in = len(offsets) - 1, arrays.where(name)
        parts.edges = _compressed_edges(offsets, indices, by_source, arrays.where(other), workspace)
    else:
        src, dst, where = _edge_list(arrays)
        counted_in = next(iter(lengths), where)
        if lengths:
            parts.num_nodes = lengths[counted_in]
        else:
            highest = (highest_node(piece) for end in (src, dst) for _, piece in workspace.pieces(end))
            parts.num_nodes = max(highest, default=-1) + 1
        parts.edges = numbered_edges(src, dst, parts.num_nodes, where, workspace)
    for where, length in lengths.items():
        check_length(length, where, parts.num_nodes, counted_in)
    if options.split not in (RANDOM, BY_TIME):
        parts.splits = _read_splits(arrays, parts.num_nodes, options.split)
    return parts


def _edge_list(arrays: NamedArrays) -> tuple[Array, Array, str]:
    if name := arrays.find(EDGE_NAMES):
        return *edge_ends(arrays[name], arrays.where(name)), arrays.where(name)
    if arrays.find(["src"]):
        return arrays["src"].reshape(-1), arrays["dst"].reshape(-1), str(arrays.path)
    raise InputError(
        f"{arrays.path}: has no edges among its arrays {arrays.names}. "
        "Name them 'edges', or 'src' and 'dst', or 'indptr' and 'indices'."
    )


def _compressed_edges(
    offsets: Array, indices: Array, by_source: bool, where: str, workspace: Workspace
) -> Iterator[EdgeBatch]:
    for start, piece in workspace.pieces(indices):
        first, last = np.searchsorted(offsets, [start, start + len(piece) - 1], "right") - 1
        lengths = np.diff(np.clip(offsets[first : last + 2], start, start + len(piece)))
        owners = np.repeat(np.arange(first, last + 1, dtype=np.int32), lengths)
        others = node_numbers(piece, len(offsets) - 1, where, start).copy()
        yield EdgeBatch(owners, others) if by_source else EdgeBatch(others, owners)


def _read_splits(arrays: NamedArrays, num_nodes: int, choice: str | None) -> GivenSplits | None:
    names = {word: arrays.find(form.format(word) for form in _SPLIT_FORMS) for word in SPLIT_WORDS}
    splits = {word: arrays[name] for word, name in names.items() if name}
    # Several splits come as [splits, nodes], or from PyG as [nodes, splits].
    several = {
        word: array.T if len(array) == num_nodes != array.shape[1] else array
        for word, array in splits.items()
        if array.ndim == 2 and (array.shape[1] > 1 or len(array) == num_nodes)
    }
    count = min(map(len, several.values()), default=min(len(splits), 1))
    if choice is not None and choice not in map(str, range(count)):
        known = f"a number from 0 to {count - 1}, or " if count else ""
        raise InputError(f"{arrays.path}: has no split {choice!r}. Give --split {known}'random'.")
    if count > 1 and choice is None:
        log.info(f"{arrays.path}: has {count} splits, and the first is taken. --split 1 to {count - 1} takes another")
    splits |= {word: array[int(choice or 0)] for word, array in several.items() if len(array)}
    return splits_from_arrays(splits, num_nodes, str(arrays.path)) if splits else None
