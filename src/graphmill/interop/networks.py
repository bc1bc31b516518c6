"""NetworkX's graphs."""

from __future__ import annotations

from numbers import Integral
from typing import Any, Literal

import numpy as np

from graphmill.ingest.arrays import from_arrays
from graphmill.ingest.encoding import Encoding, Encodings
from graphmill.ingest.fields import Field, Number, Vector
from graphmill.ingest.splits import SPLITS
from graphmill.interop.building import (
    as_values,
    ids_of,
    library,
    marked_if_undirected,
    own_columns,
    sorted_edges,
    targets_of,
)
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.checks import end_types, is_typed
from graphmill.store import EDGE, FEATURES, LABEL, NODE, TIME, WEIGHT, Graph
from graphmill.store.graph import imported
from graphmill.store.manifest import DIGEST_COVERS, ENCODING
from graphmill.store.sets import not_held_out
from graphmill.support.errors import InputError, suggest

_WHERE = "from_networkx"
_SPLIT = "split"


def from_networkx(
    network: Any,
    *,
    features: str | list[str] | None = None,
    label: str | None = None,
    split: str | None = None,
    weight: str | None = None,
    time: str | None = None,
    seed: int = 0,
    label_kind: Literal["classes", "numbers"] | None = None,
    unlabelled: str | int | None = None,
) -> Graph:
    """A graph in memory. Nodes keep their order, and are their own ids: as text, unless all are integers.

    The keywords name attributes, and by default "feat", "label", "split", "weight" and "time" are read where they
    exist. Features are numbers or lists of them. A node may lack a label or a split, and an edge a weight, which is 1.
    Features that are listed are matched by name when a run predicts on another graph.
    """
    if not hasattr(network, "is_directed"):
        raise InputError(f"{_WHERE}: takes a NetworkX graph, not a {type(network).__name__}.")
    nodes, links = list(network.nodes(data=True)), list(network.edges(data=True))
    if not network.is_directed():
        links += [(v, u, attributes) for u, v, attributes in links if u != v]
    number = {node: at for at, (node, _) in enumerate(nodes)}
    parts = [_attribute(nodes, name, FEATURES) for name in (features if isinstance(features, list) else [features])]
    tables = [_numbers(values, nodes, "features").reshape(len(nodes), -1) for values in parts if values is not None]
    members, none = _attribute(nodes, split, _SPLIT), np.empty(0, np.int64)
    without_edges = from_arrays(
        none,
        none,
        features=np.hstack(tables) if tables else None,
        labels=_attribute(nodes, label, LABEL),
        splits={name: np.array([m == name for m in members]) for name in set(members) - {None}} if members else None,
        ids=list[Any](node if isinstance(node, str | Integral) else str(node) for node in number),
        seed=seed,
        label_kind=label_kind,
        unlabelled=unlabelled,
    )
    columns = {}
    if (weights := _attribute(links, weight, WEIGHT)) is not None:
        columns[WEIGHT] = _numbers([1 if w is None else w for w in weights], links, "weight").astype(np.float32)
    if (times := _attribute(links, time, TIME)) is not None:
        columns[TIME] = _numbers(times, links, "time")
    src, dst = (np.array([number[link[end]] for link in links], np.int64) for end in (0, 1))
    edges, _ = sorted_edges(src, dst, (len(nodes), len(nodes)), (NODE, NODE), columns, _WHERE)
    graph = Graph(without_edges.node_sets, {EDGE: marked_if_undirected(edges)})
    if not (isinstance(features, list) and tables):
        return graph
    if label in features or (label is None and LABEL in features):
        raise InputError(f"{_WHERE}: the label is among the features, which gives it away. Leave it out.")
    seen = not_held_out(graph.splits, len(nodes))
    fields: list[Field] = [
        Number(name, float(table[seen].mean())) if table.shape[1] == 1 else Vector(name, table.shape[1])
        for name, table in zip(features, tables, strict=True)
    ]
    return imported(graph, Encodings({NODE: Encoding(fields)}).entry() | {DIGEST_COVERS: [ENCODING]})


def to_networkx(graph: Graph) -> Any:
    """Nodes are their ids, and columns and splits are attributes. It is a multigraph only if an edge is repeated.

    With types, it is a `MultiDiGraph` whose nodes are (type, id) and whose edges have a "type".
    """
    module, typed = library("networkx"), is_typed(graph)
    undirected = not typed and graph.edges.undirected
    network, keys = module.MultiGraph() if undirected else module.MultiDiGraph(), {}
    for kind, nodes in graph.node_sets.items():
        keys[kind] = [(kind, node) if typed else node for node in ids_of(graph, kind).tolist()]
        columns = {name: as_values(column) for name, column in own_columns(nodes).items()}
        splits = {node: name for name in SPLITS if name in nodes.splits for node in nodes.splits[name].tolist()}
        columns[_SPLIT] = [splits.get(node) for node in range(nodes.count)]
        network.add_nodes_from((key, _row(columns, at)) for at, key in enumerate(keys[kind]))
    for name, edges in graph.edge_sets.items():
        (sources, targets), extra = (keys[kind] for kind in end_types(graph, edges)), {"type": name} if typed else {}
        columns = {name: as_values(column) for name, column in own_columns(edges).items()}
        ends = enumerate(zip(edges.sources.tolist(), targets_of(edges).tolist(), strict=True))
        kept = ((at, u, v) for at, (u, v) in ends if not undirected or u <= v)
        network.add_edges_from((sources[u], targets[v], _row(columns, at) | extra) for at, u, v in kept)
    simple = module.Graph(network) if undirected else module.DiGraph(network)
    return network if typed or simple.number_of_edges() < network.number_of_edges() else simple


def _row(columns: dict[str, list[Any]], at: int) -> dict[str, Any]:
    return {name: values[at] for name, values in columns.items() if values[at] is not None}


def _attribute(items: list[Any], name: str | None, default: str) -> list[Any] | None:
    """Of each node or edge; or None, if none has the default."""
    values = [item[-1].get(name or default) for item in items]
    if any(value is not None for value in values):
        return values
    if name is not None:
        known = sorted({str(key) for item in items for key in item[-1]})
        raise InputError(f"{_WHERE}: nothing has the attribute {name!r}. {suggest(name, known)}")
    return None


def _numbers(values: list[Any], items: list[Any], what: str) -> Array:
    arrays = [np.asarray(np.datetime64(value, "us") if hasattr(value, "isoformat") else value) for value in values]
    for array, item in zip(arrays, items, strict=True):
        usable = array.dtype.kind in ("biufM" if what == "time" else "biuf") and (what == "features" or not array.ndim)
        if not usable or array.shape != arrays[0].shape or (array.dtype.kind == "M") != (arrays[0].dtype.kind == "M"):
            owner = f"the node {item[0]!r}" if len(item) == 2 else f"the edge {item[:2]!r}"
            raise InputError(f"{_WHERE}: {owner} has the {what} {array.tolist()!r}. Give all the same kind of numbers.")
    return np.stack(arrays)
