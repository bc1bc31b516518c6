"""The built-in stages that fill a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.batch import Batch
from graphmill.sampling.block import Block, to_tensor
from graphmill.sampling.checks import check_nodes, edge_type_of, is_typed
from graphmill.sampling.edge_columns import plain_times
from graphmill.sampling.neighborhoods import Frontier, Hop, Neighborhoods, Numbering, node_dtype
from graphmill.sampling.pairs import excluded_edges, rows_of_pairs, tag_times
from graphmill.sampling.read_ahead import READ_REQUESTS, ReadRequest
from graphmill.sampling.rows import Rows, dense_rows, is_feature_table, node_column
from graphmill.sampling.sampler import Fanout, Method, Sampler, fanouts_by_type
from graphmill.store import FEATURES, LABEL, Categories, Column, Graph, PackedMatrix, Text
from graphmill.support.errors import InputError, suggest


def sample_stage(
    graph: Graph,
    fanout: Fanout,
    make_sampler: Callable[[Graph, Method], Sampler] | None = None,
    *,
    exclude: bool = True,
    reverse: Sequence[str] | None = None,
    parallel: bool = False,
    **options: Any,
) -> Callable[[Batch], None]:
    """`options` are those of `Method`. `make_sampler` stands in for `Sampler` where this process does not hold all
    the edges. `reverse` and `parallel` are those of `excluded_edges`."""
    method, fanouts = Method(**options), fanouts_by_type(graph, fanout)
    sampler, dtype = (make_sampler or Sampler)(graph, method), node_dtype(graph)
    hops = [dict(zip(fanouts, counts, strict=True)) for counts in zip(*fanouts.values(), strict=True)][::-1]
    if reverse is not None:
        reverse = [edge_type_of(graph, name) for name in ([reverse] if isinstance(reverse, str) else reverse)]

    def sample(batch: Batch) -> None:
        targets, moments = next_targets(batch, graph, dtype)
        if moments is not None:
            sampler.index_times()
        elif method.temporal:
            raise InputError("temporal sampling needs the seeds' times. Give times= where the pipeline starts.")
        exclusions = excluded_edges(batch.pairs, sampler, reverse, parallel) if batch.pairs and exclude else {}
        for at, counts in enumerate(hops):
            targets = next_targets(batch, graph, dtype)[0] if at else targets
            coordinates = batch.seed, batch.step, len(batch.blocks)
            relations = sampler.relations(targets, moments, counts, exclusions, coordinates)
            batch.blocks.insert(0, Block(Hop.join(graph, targets, relations, moments)))

    return sample


def fetch_stage(
    graph: Graph, names: Sequence[str], for_seeds: bool | None = None, node_type: str | None = None
) -> Callable[[Batch], None]:
    """Columns of one node type: `node_type`, or else the seeds'."""
    if node_type is not None or len(graph.node_sets) == 1:
        for name in names:
            node_column(graph, name, node_type)

    def fetch(batch: Batch) -> None:
        own_type = graph.node_type(node_type or (batch.node_type if len(graph.node_sets) > 1 else None))
        for name in names:
            column = node_column(graph, name, own_type)
            if is_for_seeds(name, column, for_seeds) or not batch.blocks:
                batch[name] = column_values(graph, column, _seed_nodes(batch, graph, own_type))
            else:
                batch[name] = _input_values(graph, column, batch, own_type)

    return fetch


def typed_fetch_stage(graph: Graph, names: Sequence[str]) -> Callable[[Batch], None]:
    """For each name, a dict of the input nodes' rows by node type. A type without the column is left out."""
    columns = {
        name: {kind: node_column(graph, name, kind) for kind, nodes in graph.node_sets.items() if name in nodes.columns}
        for name in names
    }
    for name in names:
        if not columns[name] and name != FEATURES:  # No type may have features, where all learn their rows.
            known = sorted({column for nodes in graph.node_sets.values() for column in nodes.columns})
            raise InputError(f"{graph.name}: has no node column {name!r}. {suggest(name, known)}")

    def fetch(batch: Batch) -> None:
        if not batch.blocks:
            raise InputError("fetch_by_type reads the input nodes. Call sample_neighbors first.")
        for name, by_type in columns.items():
            batch[name] = {kind: _input_values(graph, column, batch, kind) for kind, column in by_type.items()}

    return fetch


def is_for_seeds(name: str, column: Column, chosen: bool | None) -> bool:
    return name == LABEL or isinstance(column, Categories) if chosen is None else chosen


def next_targets(batch: Batch, graph: Graph, dtype: np.dtype[Any]) -> tuple[dict[str, Frontier], Array | None]:
    """The rows of every node type that the next hop starts from, and the times that their tags stand for."""
    if batch.blocks:
        hop = batch.blocks[0].hop
        if hop.numberings.keys() != graph.node_sets.keys():
            raise InputError(f"{graph.name}: has other node types than the graph that was sampled before.")
        return {name: numbering.rows for name, numbering in hop.numberings.items()}, hop.moments
    if batch.pairs:
        rows, moments = rows_of_pairs(batch.pairs, graph)
        batch.node_type = batch.pairs.source_type
        nodes, tags = rows[batch.node_type]
        batch.seeds, batch.times = torch.from_numpy(nodes), None if moments is None else torch.from_numpy(moments[tags])
    else:
        node_type = graph.node_type(batch.node_type)
        moments, tags = (None, None) if batch.times is None else tag_times(batch.times, len(batch.seeds))
        rows = {node_type: Frontier(_seed_nodes(batch, graph, node_type), tags)}
    none = Frontier(np.empty(0, dtype), None if moments is None else np.empty(0, np.int32))
    rows = {name: rows.get(name, none) for name in graph.node_sets}
    return {name: Frontier(nodes.astype(dtype), tags) for name, (nodes, tags) in rows.items()}, moments


def _seed_nodes(batch: Batch, graph: Graph, node_type: str) -> Array:
    if len(graph.node_sets) > 1 and node_type != batch.node_type:
        if not batch.blocks:
            raise InputError(f"the seeds are not of the type {node_type!r}. Call sample_neighbors first.")
        return check_nodes(batch.blocks[-1].hop.targets[node_type], graph, node_type)
    # Checked again, and copied, because a user's stage may change them.
    return check_nodes(batch.seeds.cpu().numpy().astype(np.int64), graph, node_type)


def _input_values(graph: Graph, column: Column, batch: Batch, node_type: str) -> Any:
    block = batch.blocks[0]
    inputs: Neighborhoods | Numbering = block.hop.numberings[node_type] if is_typed(block.hop.graph) else block.host
    if isinstance(column, PackedMatrix) and column.file:
        batch.data.setdefault(READ_REQUESTS, []).append(read_request := ReadRequest(column, inputs))
        return Rows(column, inputs, read_request)
    return Rows(column, inputs) if is_feature_table(column) else column_values(graph, column, inputs.sources)  # type: ignore[arg-type]


def column_values(graph: Graph, column: Column, nodes: Array) -> Any:
    if isinstance(column, Text):
        return [column[node] for node in nodes.tolist()]
    if isinstance(column, Categories):  # In the types that PyTorch's losses take.
        return to_tensor(column.codes[nodes]).to(torch.int64 if column.codes.ndim == 1 else torch.float32)
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        return to_tensor(plain_times(column[nodes]))
    return dense_rows(graph, column, nodes)
