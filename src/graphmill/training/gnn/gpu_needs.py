"""Which GPU modes a run can use, and how much of the GPU's memory each would take."""

from typing import Any, NamedTuple

import numpy as np

from graphmill.inference.device import fits_the_host, inference_bytes
from graphmill.layers.common import READ_COST
from graphmill.layers.stack import Stack
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.heads import EdgeHead, LinkHead, NodeHead
from graphmill.models.gnn.stack_model import StackModel
from graphmill.runtime.hardware import NO_ROOM_TO_PIN, MemoryEstimate, MemoryEstimates, is_worthwhile
from graphmill.runtime.loop import Schedule
from graphmill.runtime.modes import COPYING, PINNED, RESIDENT
from graphmill.sampling.device.placement import bytes_on_device, can_place, is_on_disk
from graphmill.sampling.device.stages import MOST_FANOUT
from graphmill.sampling.shards import is_sharded
from graphmill.settings.gnn import (
    ATTENTION_MODELS,
    HISTORY_MODELS,
    MODEL_NAMES,
    RECOMMENDERS,
    GnnSettings,
    as_flags,
    changed,
)
from graphmill.store import FEATURES, Graph
from graphmill.strategies.gnn.gpu import MOST_WORKERS
from graphmill.support.memory import machine_memory
from graphmill.tasks.links import LinkTask
from graphmill.tasks.supervised import SupervisedTask
from graphmill.training.gnn.defaults import is_large
from graphmill.training.gnn.planning import Plan

_WITHOUT_KERNEL = ("sampler", "replace", "weighted", "edge_weights", "encode_columns", "known_labels")


class _Step(NamedTuple):
    """At most."""

    input_bytes: int
    layer_bytes: int  # all that the layers keep, with its gradients
    multiplications: int


def training_needs(plan: Plan) -> MemoryEstimates:
    graph, settings, ranks = plan.source.graph, plan.model.settings, plan.source.ranks
    if is_sharded(graph):
        return dict.fromkeys([RESIDENT, PINNED, COPYING], "a partition trains on the CPU")
    if settings.model in (*HISTORY_MODELS, *RECOMMENDERS, "node2vec") or settings.model not in MODEL_NAMES:
        return dict.fromkeys([RESIDENT, PINNED, COPYING], f"{settings.model} trains on the CPU")
    tables: list[Any] = [nodes.columns[FEATURES] for nodes in graph.node_sets.values() if FEATURES in nodes.columns]
    width = max((table.shape[1] for table in tables), default=settings.embedding_dim)
    step, per_epoch = _step(graph, settings, width, ranks.size), plan.task.steps_per_epoch
    pays = is_worthwhile(step.multiplications * ranks.size * Schedule.of(settings, per_epoch).last_step(per_epoch))
    copying = MemoryEstimate(0, (1 + 2 * MOST_WORKERS) * step.input_bytes + step.layer_bytes, pays and is_large(graph))
    if why_not := _why_not_captured(plan) or ("the features stay on disk" if any(map(is_on_disk, tables)) else None):
        return {RESIDENT: why_not, PINNED: why_not, COPYING: copying}
    if isinstance(plan.model, EncoderModel):
        learned = sum(one.rows.nbytes + one.accumulators.nbytes for one in plan.model.learned.values())
        held = learned + sum(4 * len(table) * table.shape[1] for table in tables) + 12 * graph.num_nodes
        held += sum(
            8 * len(one.offsets) + (16 if settings.temporal else 4) * len(one.sources)
            for one in graph.edge_sets.values()
        )
        resident = MemoryEstimate(held, step.layer_bytes + 3 * step.input_bytes, pays)
        return {RESIDENT: resident, PINNED: "this task reads no pinned memory", COPYING: copying}
    size = step.layer_bytes + 3 * step.input_bytes * bool(settings.input_dropout)
    whole = bytes_on_device(graph, width, False)
    can_pin = whole * ranks.local_size <= machine_memory() // 2
    pinned = MemoryEstimate(bytes_on_device(graph, width, True), size, pays) if can_pin else NO_ROOM_TO_PIN
    return {RESIDENT: MemoryEstimate(whole, size, pays), PINNED: pinned, COPYING: copying}


def prediction_needs(model: Stack, graph: Graph) -> MemoryEstimates:
    """Unasked, no pieces are sent: the CPU adds rows up as fast as it gathers them."""
    if is_sharded(graph) or not can_place(graph) or is_on_disk(graph.columns[FEATURES]):  # type: ignore[arg-type]
        return dict.fromkeys([RESIDENT, PINNED, COPYING], "a partition, or features on disk, are read by the CPU")
    nodes, edges = graph.num_nodes, graph.num_edges
    pays = is_worthwhile(
        sum(one.in_features * (2 * nodes * one.out_features + READ_COST * edges) for one in model.graph_layers())
    )
    return {
        mode: MemoryEstimate(inference_bytes(model, graph, mode), 0, pays and mode != COPYING)
        if fits_the_host(model, graph, mode)
        else "it would take over half of the machine's memory"
        for mode in (RESIDENT, PINNED, COPYING)
    }


def _why_not_captured(plan: Plan) -> str | None:
    task, model, source, _ = plan
    graph, settings = source.graph, model.settings
    special = changed(settings, _WITHOUT_KERNEL) + ["model"] * (settings.model not in ("sage", "gcn", "gin", "rgcn"))
    special += ["norm"] * (settings.norm == "batch") + ["aggregation"] * (settings.aggregation == "max")
    special += ["temporal"] * (settings.model == "gcn" and bool(settings.temporal))  # Its degrees depend on the time.
    if special:
        return f"{as_flags({special[0]: getattr(settings, special[0])})} needs blocks from the CPU"
    counts = [count for counts in source.sampling.by_type(graph).values() for count in counts]
    is_narrow = all(edges.sources.dtype == np.int32 for edges in graph.edge_sets.values())
    if not (is_narrow and all(0 <= count <= MOST_FANOUT for count in counts)):
        return f"the GPU draws up to {MOST_FANOUT} neighbours for a node, among up to 2^31 nodes"
    if type(model) is StackModel:
        return None
    if type(model) is not EncoderModel or type(task) not in (SupervisedTask, LinkTask):
        return "this task samples on the CPU"
    if type(model.module.head) not in (NodeHead, EdgeHead, LinkHead):
        return "this model's head runs on the CPU"
    if model.spec.pooled:
        return "the features of edges are pooled by the CPU"
    if model.learned and source.ranks.size > 1:
        return "several ranks exchange their learned rows on the CPU"
    return None if model.module.is_typed or (all(counts) and graph.num_edges) else "a layer has no edges"


def _step(graph: Graph, settings: GnnSettings, width: int, ranks: int) -> _Step:
    negatives = settings.negatives if settings.task in ("link", "embed") else 0
    ends = 1 if settings.task in ("node", "regression") else 2 + negatives * bool(settings.temporal)
    rows, total, work = -(-settings.batch_size // ranks) * ends + negatives, 0, 0
    by_edge = settings.model in ATTENTION_MODELS or settings.aggregation == "max"
    into = max(sum(one.target_type == kind for one in graph.edge_sets.values()) for kind in graph.node_sets)
    for at, fanout in reversed(list(enumerate(settings.fanout))):
        inputs, mean_degree = settings.hidden if at else width, -(-graph.num_edges // max(1, graph.num_nodes))
        edges = rows * (2 * mean_degree if fanout < 0 else fanout * max(1, into))
        total += 4 * (
            4 * rows * (inputs + settings.hidden) + edges * (6 * max(inputs, settings.hidden) if by_edge else 6)
        )
        work += inputs * (6 * rows * settings.hidden + READ_COST * edges)
        rows += edges if settings.temporal else min(edges, graph.num_nodes)  # A node has a row for each time.
    return _Step(4 * rows * width, total, work)
