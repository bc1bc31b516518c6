"""The links that a database's table holds: each row of `lines` joins its order's customer to its product."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphmill.features.tables import Table, Tables
from graphmill.ingest.recoding import derived
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.shards import held_count, held_nodes
from graphmill.sources.edge_lists import EdgePairs, edge_set
from graphmill.store import TIME, Graph
from graphmill.store.edge_types import edge_type_name
from graphmill.support.errors import InputError, suggest


class TableLinks(NamedTuple):
    name: str  # of their edge type
    ends: tuple[str, str]
    table: Table
    to_source: list[tuple[Table, str]]  # the references that lead from a row to its source
    to_target: str


def table_links(graph: Graph, source: str | None, over: str) -> TableLinks:
    """`over` is TABLE, or TABLE.COLUMN with the reference to the target."""
    tables, (name, _, column) = Tables(graph), (over, "", "") if over in graph.node_sets else over.rpartition(".")
    if not tables.is_database:
        raise InputError(f"--over {over}: {graph.name} is no database. Name the type of edge with --for alone.")
    if (name := name or over) not in tables:
        raise InputError(f"--over {over}: is no table. {suggest(name, tables)}")
    if source is None or source not in tables:
        raise InputError(
            f"--over {over}: needs --for, the table whose rows get recommendations. {suggest(str(source), tables)}"
        )
    references = (table := tables[name]).references
    ways = [[(table, one)] for one, parent in references.items() if parent == source] or [
        [(table, one), (tables[parent], onward)]
        for one, parent in references.items()
        for onward, far in tables[parent].references.items()
        if far == source
    ]
    found = [(way, one) for way in ways for one in references if one != way[0][1]]
    chosen = [(way, one) for way, one in found if column in ("", one)]
    if len(chosen) != 1:
        options = " or ".join(dict.fromkeys(f"--over {name}.{one}" for _, one in found))
        cause = (
            f"{name} must refer to {source} in one way, directly or through another table, and to what is recommended."
        )
        raise InputError(f"--over {over}: {cause}" + f" Name that, with {options}." * bool(found))
    way, one = chosen[0]
    return TableLinks(
        edge_type_name(source, f"over {name}", references[one]), (source, references[one]), table, way, one
    )


def with_table_links(graph: Graph, source: str | None, over: str | None, only: Array | None = None) -> Graph:
    """With them as one more edge type, dated by their rows: all, or `only` those. A row that lacks an end or its time
    is no link."""
    if over is None:
        return graph
    found = table_links(graph, source, over)
    name = found.table.name
    sources = rows = held_nodes(graph, name, np.arange(held_count(graph, name))) if only is None else only
    for table, reference in found.to_source:
        sources = np.where(sources < 0, -1, table.referred(reference, np.maximum(sources, 0)))
    pairs, times = EdgePairs(sources, found.table.referred(found.to_target, rows), {}), found.table.raw_times
    pairs = pairs if times is None else replace(pairs, columns={TIME: np.asarray(times)[rows]})
    whole = (
        (pairs.sources >= 0)
        & (pairs.targets >= 0)
        & np.isfinite(found.table.times(rows) if times is not None else rows)
    )
    edges = edge_set(graph, [pairs.take(np.flatnonzero(whole))], *found.ends)
    return derived(graph, graph.node_sets, graph.edge_sets | {found.name: edges}, graph._report)
