"""A graph's features under another encoding than its import's: one fitted on other rows, or a run's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from graphmill.ingest.encoding import Encoding, Encodings, store_encodings
from graphmill.ingest.fields import Uncoded
from graphmill.ingest.workspace import Array
from graphmill.store import FEATURES, Graph
from graphmill.store.database import TERMS, VALUES
from graphmill.store.graph import imported
from graphmill.store.sets import UNCODED

if TYPE_CHECKING:
    from graphmill.sources.sharding import Listing


def refit_encodings(
    graph: Graph,
    node_rows: Mapping[str, Array],
    edge_rows: Mapping[str, Array],
    listings: Mapping[tuple[str, str], Listing] | None = None,
) -> Encodings:
    """The graph's encodings, fitted on these rows of nodes and of stored edges. A type without any keeps its own.

    Of a divided graph, `listings` has by "nodes" or "edges" and type where this rank's rows stand.
    """
    encodings = store_encodings(graph)
    for side, parts, own in _sides(graph, encodings):
        for name, rows in (node_rows if side == "nodes" else edge_rows).items():
            if name in own and FEATURES in parts[name].columns:
                uncoded, listing = uncoded_values(graph, side, name, parts[name]), (listings or {}).get((side, name))
                own[name] = own[name].refit(parts[name].columns[FEATURES], rows, uncoded, listing)
    return encodings


def with_encodings(graph: Graph, encodings: Encodings) -> Graph:
    """With the features of each type that both have an encoding for translated. It is `graph` if nothing differs."""
    result, sets, changed = store_encodings(graph), [], False
    for side, parts, own in _sides(graph, result):
        sets.append(dict(parts))
        for name, wanted in getattr(encodings, side).items():
            if name in own and wanted.fields != own[name].fields and FEATURES in parts[name].columns:
                part, where = parts[name], f"{graph.name}, {name!r}"
                table = wanted.translate(
                    part.columns[FEATURES], own[name], where, uncoded_values(graph, side, name, part)
                )
                sets[-1][name] = replace(part, columns=part.columns | {FEATURES: table})
                if not wanted.fields:  # All of its columns are left out.
                    del sets[-1][name].columns[FEATURES]
                own[name], changed = wanted, True
    return derived(graph, sets[0], sets[1], graph._report | result.entry()) if changed else graph


def without_columns(graph: Graph, left_out: dict[str, list[str]]) -> Graph:
    """A run records the narrower encoding, so any store's features lose these columns in the translation."""
    if not any(left_out.values()):
        return graph
    encodings = {
        kind: msgspec.structs.replace(one, fields=[field for field in one.fields if field.name not in left_out[kind]])
        for kind, one in store_encodings(graph).nodes.items()
        if kind in left_out
    }
    graph, node_sets = with_encodings(graph, Encodings(encodings)), {}
    for kind, nodes in graph.node_sets.items():
        gone = {prefix + name for name in left_out.get(kind, ()) for prefix in (VALUES, TERMS)}
        columns = {key: column for key, column in nodes.columns.items() if key not in gone}
        node_sets[kind] = replace(nodes, columns=columns)
    return derived(graph, node_sets, graph.edge_sets, graph._report)


def derived(graph: Graph, node_sets: dict[str, Any], edge_sets: dict[str, Any], report: dict[str, Any]) -> Graph:
    """Other sets under the graph's path and digest."""
    result = imported(Graph(node_sets, edge_sets, graph.path, graph.digest), report)
    vars(result)["_source"] = graph  # A shared graph stays attached for as long as its arrays are used.
    return result


def _sides(graph: Graph, encodings: Encodings) -> list[tuple[str, Mapping[str, Any], dict[str, Encoding]]]:
    return [("nodes", graph.node_sets, encodings.nodes), ("edges", graph.edge_sets, encodings.edges)]


def uncoded_values(graph: Graph, side: str, name: str, part: Any) -> Uncoded:
    names, column = graph._report.get(UNCODED, {}).get(side, {}).get(name, ()), part.columns.get(UNCODED)
    return {field: column[:, at] for at, field in enumerate(names)} if isinstance(column, np.ndarray) else {}
