"""PyG's `Data` and `HeteroData`."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from graphmill.ingest.arrays import _feature_rows, label_options
from graphmill.ingest.assemble import assemble_nodes, numbered_edges
from graphmill.ingest.dates import check_time_kinds
from graphmill.ingest.labels import read_labels
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.splits import splits_from_arrays
from graphmill.ingest.typed import assemble_any, check_types
from graphmill.ingest.whole_graphs import whole_graph_parts
from graphmill.ingest.workspace import Workspace, log
from graphmill.interop.building import as_array, library, marked_if_undirected, own_columns, sorted_edges, targets_of
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.block import to_tensor
from graphmill.sampling.checks import end_types
from graphmill.sampling.edge_columns import plain_times
from graphmill.store import Graph
from graphmill.store.columns import Categories, Column, SparseMatrix, Text
from graphmill.store.edge_types import edge_type_name, relation_of
from graphmill.store.sets import EDGE, FEATURES, LABEL, NODE, TIME, WEIGHT, EdgeSet, NodeSet
from graphmill.support.errors import InputError

_MASKS = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}
_NODE_KEYS = {FEATURES: "x", LABEL: "y"}
_EDGE_KEYS = {FEATURES: "edge_attr", WEIGHT: "edge_weight", TIME: "edge_time", LABEL: "edge_label"}


def from_pyg(
    data: Any,
    *,
    seed: int = 0,
    label_kind: Literal["classes", "numbers"] | None = None,
    unlabelled: str | int | None = None,
) -> Graph:
    """A graph in memory from a `Data` or a `HeteroData`, with the same node numbers and edges.

    `x` becomes the column "feat", `y` "label" and the three masks the splits; without masks, labelled nodes are split
    at random by `seed`. `edge_weight`, `edge_attr`, `edge_time` and `edge_label` become "weight", "feat", "time" and
    "label". Other tensors with a row for each node or edge keep their names. `label_kind` and `unlabelled` are those
    of `from_arrays`.

    A dataset, a `Batch` or a list of `Data` becomes a set of whole graphs, with `x`, `edge_attr` and each graph's `y`.
    """
    if not hasattr(data, "edge_stores") or hasattr(data, "to_data_list"):
        return _whole_graphs(data, replace(label_options(label_kind, unlabelled, "from_pyg"), seed=seed))
    node_stores, edge_stores = stores_of(_with_edge_index(data), "from_pyg")
    if hasattr(data, "node_types"):
        check_types("from_pyg", node_stores, data.edge_types)
    options = replace(label_options(label_kind, unlabelled, "from_pyg"), seed=seed)
    nodes = {name: _nodes(store, f"from_pyg, {name}", options) for name, store in node_stores.items()}
    edges = {}
    for name, (types, store) in edge_stores.items():
        ours = {key: name for name, key in _EDGE_KEYS.items()}
        columns = {
            ours.get(key, key): to_array(value)
            for key, value in store.items()
            if key not in ("edge_index", "edge_label_index")
            and (key != "edge_label" or "edge_label_index" not in store)  # Those are labels of other pairs.
            and isinstance(value, torch.Tensor)
            and store.is_edge_attr(key)
            and len(value) == store.edge_index.shape[1]
        }
        if WEIGHT in columns:
            columns[WEIGHT] = columns[WEIGHT].astype(np.float32, copy=False)
        counts = nodes[types[0]].count, nodes[types[1]].count
        edges[name] = marked_if_undirected(edges_of(store, counts, types, columns, f"from_pyg, {name}")[0])
    check_time_kinds(graph := Graph(nodes, edges), "from_pyg")
    return graph


def to_pyg(graph: Graph) -> Any:
    """A `Data`, or for a graph with types a `HeteroData`. It reverses `from_pyg`; edges come sorted by target.

    Sparse features become dense. Classes that are integers stay those, and others become their codes; -1 is no label.
    """
    module = library("torch_geometric.data")
    typed = list(graph.node_sets) != [NODE] or list(graph.edge_sets) != [EDGE]
    data = module.HeteroData() if typed else module.Data()
    for name, nodes in graph.node_sets.items():
        store = data[name] if typed else data
        store.num_nodes = nodes.count
        for key, column in own_columns(nodes).items():
            store[_NODE_KEYS.get(key, key)] = _for_pyg(column)
        for split, members in nodes.splits.items():
            mask = np.zeros(nodes.count, bool)
            mask[members] = True
            store[_MASKS.get(split, f"{split}_mask")] = torch.from_numpy(mask)
    for name, edges in graph.edge_sets.items():
        source, target = end_types(graph, edges)
        store = data[source, relation_of(name), target] if typed else data
        store.edge_index = torch.from_numpy(np.stack([edges.sources, targets_of(edges)]))
        for key, column in own_columns(edges).items():
            taken = not typed and key not in _EDGE_KEYS and key in store
            store[_EDGE_KEYS.get(key, f"edge_{key}" if taken else key)] = _for_pyg(column)
    return data


def stores_of(data: Any, where: str) -> tuple[dict[str, Any], dict[str, tuple[tuple[str, str], Any]]]:
    """By our names for the types: each node store, and each edge store with its end types."""
    if hasattr(data, "node_types"):
        edges = {edge_type_name(*key): ((key[0], key[2]), data[key]) for key in data.edge_types}
        return {name: data[name] for name in data.node_types}, edges
    if not hasattr(data, "is_node_attr"):
        raise InputError(f"{where}: takes a Data or a HeteroData, not a {type(data).__name__}. Of a dataset, give [0].")
    return {NODE: data}, {EDGE: ((NODE, NODE), data)}


def edges_of(
    store: Any, counts: tuple[int, int], types: tuple[str, str], columns: dict[str, Array], where: str
) -> tuple[EdgeSet, Array]:
    index = getattr(store, "edge_index", None)
    if not isinstance(index, torch.Tensor) or index.ndim != 2 or len(index) != 2:
        raise InputError(f"{where}: has no edge_index of shape [2, edges]. Give one.")
    src, dst = to_array(index)
    return sorted_edges(src, dst, counts, types, columns, where)


def node_count(store: Any, where: str) -> int:
    if store.num_nodes is None:
        raise InputError(f"{where}: does not say how many nodes it has. Set its num_nodes.")
    return int(store.num_nodes)


def to_array(tensor: torch.Tensor) -> Array:
    tensor = getattr(tensor, "as_tensor", lambda: tensor)().detach().cpu()  # An EdgeIndex wraps its tensor.
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _whole_graphs(data: Any, options: Options) -> Graph:
    where, listed = "from_pyg", data.to_data_list() if hasattr(data, "to_data_list") else data
    graphs = [_with_edge_index(one) for one in listed] if hasattr(listed, "__len__") and len(listed) > 1 else []
    if not graphs or not all(hasattr(one, "is_node_attr") and not hasattr(one, "node_types") for one in graphs):
        raise InputError(
            f"{where}: takes a Data, a HeteroData, or several Data as whole graphs, and not a "
            f"{type(data).__name__} like this. Of a dataset with one graph, give [0]."
        )

    def joined(key: str, flat: bool = False) -> Array | None:
        given = [getattr(one, key, None) for one in graphs]
        if all(one is None for one in given):
            return None
        try:
            arrays = [to_array(torch.as_tensor(one)) for one in given]
            return np.stack([one.reshape(-1) for one in arrays]) if flat else np.concatenate(arrays)
        except (TypeError, ValueError, RuntimeError):
            each = "one label, or one row of them" if flat else f"{key} of the same width"
            raise InputError(f"{where}: the graphs' {key} differ in shape. Give each graph {each}.") from None

    sizes = np.array([node_count(one, f"{where}, graph {at}") for at, one in enumerate(graphs)])
    for at, one in enumerate(graphs):
        index = getattr(one, "edge_index", None)
        if index is None or index.ndim != 2 or (index.numel() and not 0 <= index.min() <= index.max() < sizes[at]):
            raise InputError(f"{where}, graph {at}: has no edge_index of [2, edges] within its nodes. Give one.")
    ends = np.concatenate(
        [to_array(one.edge_index) + first for one, first in zip(graphs, np.cumsum(sizes) - sizes, strict=True)], 1
    )
    x, y, of_edges, workspace = joined("x"), joined("y", flat=True), joined("edge_attr"), Workspace()
    nodes = Parts(where, int(sizes.sum()), [], features=None if x is None else _feature_rows(x.reshape(len(x), -1)))
    whole = Parts(where, len(graphs), [], labels=None if y is None else read_labels(y, f"{where}, y", options))
    columns = {} if of_edges is None else {FEATURES: np.column_stack([of_edges]).astype(np.float32)}
    edges = numbered_edges(ends[0], ends[1], nodes.num_nodes, where, workspace, columns)
    owners = np.repeat(np.arange(len(graphs)), sizes)
    return assemble_any(whole_graph_parts(nodes, whole, owners, edges, where, options, workspace), options, workspace)


def _with_edge_index(data: Any) -> Any:
    """In place of `adj_t`, whose rows are the targets. Other edge attributes are in the order of its entries."""
    if not any("adj_t" in store for store in getattr(data, "edge_stores", ())):
        return data
    data = copy(data)
    for store in data.edge_stores:
        matrix = store.pop("adj_t", None)
        if matrix is not None and "edge_index" not in store:
            turned, values = library("torch_geometric.utils").to_edge_index(matrix)
            store.edge_index = turned.flip(0)
            if values is not None and (values.ndim > 1 or (values != 1).any()):
                store[_EDGE_KEYS[FEATURES if values.ndim > 1 else WEIGHT]] = values
    return data


def _nodes(store: Any, where: str, options: Options) -> NodeSet:
    count = node_count(store, where)
    own = {key: store[key] for key in store.keys() if key != "edge_index" and store.is_node_attr(key)}  # noqa: SIM118
    texts = {key: Text.of(value) for key, value in own.items() if all(isinstance(item, str) for item in value)}
    x = own.pop("x", None)
    arrays = {key: to_array(value) for key, value in own.items() if isinstance(value, torch.Tensor)}
    arrays |= {key: value for key, value in own.items() if isinstance(value, np.ndarray) and key not in texts}
    parts = Parts(where, count, [])
    if "x" in store and x is None:
        raise InputError(f"{where}: x has {len(store.x):,} rows for {count:,} nodes. Give one for each.")
    if x is not None:
        parts.features = replace(
            _feature_rows(_sparse_rows(x) if isinstance(x, torch.Tensor) else x), where=f"{where}, x"
        )
    if "y" in arrays:
        parts.labels = read_labels(arrays.pop("y"), f"{where}, y", options)
    masks = {split: arrays.pop(key) for split, key in (*_MASKS.items(), ("valid", "valid_mask")) if key in arrays}
    if any(mask.ndim == 2 and mask.shape[1] > 1 for mask in masks.values()):
        log.info(f"{where}: has several splits, and the first is taken")
    masks = {split: mask.reshape(count, -1)[:, 0].astype(bool) for split, mask in masks.items()}
    if masks := {split: mask for split, mask in masks.items() if mask.any()}:
        parts.splits = splits_from_arrays(masks, count, where)
    parts.columns = arrays
    nodes = assemble_nodes(parts, options, Workspace())
    nodes.columns.update(texts)
    return nodes


def _sparse_rows(x: torch.Tensor) -> SparseMatrix | Array:
    if x.layout == torch.strided:
        return to_array(x)
    entries = x.detach().cpu().to_sparse_coo().coalesce()
    rows, columns = entries.indices().numpy()
    return SparseMatrix(np.searchsorted(rows, np.arange(len(x) + 1)), columns, to_array(entries.values()), x.shape[1])


def _for_pyg(column: Column) -> torch.Tensor | list[str]:
    if isinstance(column, Text):
        return column.tolist()
    if not isinstance(column, Categories):
        array = as_array(column)
        return to_tensor(plain_times(array) if array.dtype.kind == "M" else array)
    if column.codes.ndim == 2:
        return torch.from_numpy(column.codes.astype(np.float32))
    integers = (
        isinstance(column.names, np.ndarray) and column.names.dtype.kind in "iu" and column.names.min(initial=0) >= 0
    )
    classes = np.asarray(column.names) if integers else np.arange(len(column.names))
    return torch.from_numpy(np.append(classes, -1).astype(np.int64)[column.codes])
