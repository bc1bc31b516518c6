"""`graphmill.from_arrays`: a graph in memory, from arrays."""

from collections import Counter
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from graphmill.ingest.assemble import assemble, numbered_edges
from graphmill.ingest.edges import MAX_NODES
from graphmill.ingest.features import FeatureRows, check_length, dense_rows
from graphmill.ingest.labels import read_labels
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.splits import splits_from_arrays
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import Graph, Names, SparseMatrix, Text
from graphmill.support.errors import InputError

_WHERE = "from_arrays"


def from_arrays(
    src: ArrayLike,
    dst: ArrayLike,
    *,
    num_nodes: int | None = None,
    features: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    splits: Mapping[str, ArrayLike] | None = None,
    ids: ArrayLike | None = None,
    undirected: bool = False,
    seed: int = 0,
    label_kind: Literal["classes", "numbers"] | None = None,
    unlabelled: str | int | None = None,
) -> Graph:
    """Make a graph in memory, whose edge i goes from node `src[i]` to node `dst[i]`. Nodes are numbered from 0.

    Arrays may be NumPy arrays, lists or CPU tensors.

    Args:
        num_nodes: By default the length of `features`, `labels` or `ids`, else the highest node number plus one.
        features: [nodes, width], or a SciPy sparse matrix. A dense float32 array is shared, not copied.
        labels: A class for each node, or [nodes, classes] of 0 and 1. NaN, None and a lone -1 mean not known.
        splits: "train", "valid" and "test", each as node numbers or a mask. By default the labelled nodes are
            split 80/10/10 at random, by `seed`.
        ids: What predictions call each node: distinct integers or strings.
        undirected: Add the reverse of each edge, and store repeats once.
        label_kind: "numbers" makes the labels those of a regression, as many different amounts do unasked.
        unlabelled: The labels that mean none, with commas between them, or "" for no such label.
    """
    options = label_options(label_kind, unlabelled, _WHERE)
    sources, targets = _array(src, "src"), _array(dst, "dst")
    if sources.ndim != 1 or targets.ndim != 1:
        raise InputError(
            f"{_WHERE}: src and dst have shapes {sources.shape} and {targets.shape}. Give two flat arrays."
        )
    rows = None if features is None else _feature_rows(features)
    classes = None if labels is None else read_labels(_array(labels, "labels"), f"{_WHERE}, labels", options)
    names = None if ids is None else node_names(_array(ids, "ids"), f"{_WHERE}, ids")
    given = {"features": None if rows is None else rows.matrix, "labels": classes, "ids": names}
    lengths = {name: len(value) for name, value in given.items() if value is not None}
    counted_in = "num_nodes" if num_nodes is not None else next(iter(lengths), "")
    if num_nodes is None:
        num_nodes = lengths[counted_in] if lengths else highest_node(sources, targets) + 1
    if not isinstance(num_nodes, Integral) or not 0 <= num_nodes <= MAX_NODES:
        raise InputError(f"{_WHERE}: cannot have {num_nodes!r} nodes. Number them from 0, up to {MAX_NODES:,} in all.")
    count = int(num_nodes)
    for name, length in lengths.items():
        check_length(length, f"{_WHERE}, {name}", count, counted_in)
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"{_WHERE}: the seed is {seed!r}. Give a whole number of at least 0.")

    workspace = Workspace()
    edges = numbered_edges(sources, targets, count, _WHERE, workspace)
    parts = Parts(_WHERE, count, edges, None if names is None else unless_numbers(names), rows, classes)
    if splits is not None:
        if not isinstance(splits, Mapping):
            raise InputError(f'{_WHERE}: splits is not a dict. Give {{"train": ..., "valid": ..., "test": ...}}.')
        arrays = {name: _array(split, f"split {name!r}") for name, split in splits.items()}
        parts.splits = splits_from_arrays(arrays, count, _WHERE)
    return assemble(parts, Options(undirected=bool(undirected), seed=int(seed)), workspace)


def label_options(
    label_kind: Literal["classes", "numbers"] | None, unlabelled: str | int | None, where: str
) -> Options:
    if label_kind not in (None, "classes", "numbers"):
        raise InputError(f"{where}: label_kind is {label_kind!r}. Give 'classes' or 'numbers'.")
    return Options(label_kind=label_kind, unlabelled=None if unlabelled is None else str(unlabelled))


def node_names(ids: Array, where: str) -> Names:
    """Check that `ids` are distinct integers or strings."""
    if ids.ndim == 1 and ids.dtype.kind in "iu" and ids.max(initial=0) < 2**63:
        if len(np.unique(ids)) == len(ids):
            return ids.astype(np.int64)
    elif ids.ndim != 1 or not all(isinstance(value, str | bytes | Integral) for value in ids):
        raise InputError(f"{where}: is {ids.dtype} of shape {ids.shape}. Give an integer or a string for each node.")
    texts = [value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value) for value in ids]
    if len(set(texts)) < len(texts):
        raise InputError(
            f"{where}: the id {Counter(texts).most_common(1)[0][0]!r} is repeated. Give each node its own."
        )
    return Text.of(texts)


def unless_numbers(ids: Names) -> Names | None:
    """None where each node's id is its number."""
    return None if isinstance(ids, np.ndarray) and np.array_equal(ids, np.arange(len(ids))) else ids


def highest_node(*ends: Array) -> int:
    """Of the ends that could be nodes at all: the others are refused later, with their place."""
    highest = (end.max() for end in ends if end.size and end.dtype.kind in "iuf")
    return max((max(int(value), 0) if np.isfinite(value) else 0 for value in highest), default=-1)


def _feature_rows(features: Any) -> FeatureRows:
    where = f"{_WHERE}, features"
    if hasattr(features, "tocsr"):
        matrix = features.tocsr()
        features = SparseMatrix(matrix.indptr.astype(np.int64), matrix.indices, matrix.data, matrix.shape[1])
    if isinstance(features, SparseMatrix):
        return FeatureRows(features, where)
    return dense_rows(_array(features, "features"), where)


def _array(value: Any, name: str) -> Array:
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{_WHERE}, {name}: cannot be read as an array: {error}. Give a NumPy array, a list or a CPU tensor."
        ) from error
    # NumPy turns a list of integers into floats if some need 64 unsigned bits, and NaN among strings into "nan".
    if isinstance(value, list | tuple) and name in ("ids", "labels") and array.ndim == 1:
        if array.dtype.kind == "U" or (name == "ids" and array.dtype.kind == "f"):
            return np.array(value, object)
        if array.dtype.kind == "O" and all(item is None or isinstance(item, float) for item in value):
            return array.astype(np.float64)
    return array
