"""Which GPU modes a run can use, and how much of the GPU's memory each would take."""

from typing import Any

from graphmill.inference.device import inference_bytes
from graphmill.layers.stack import Stack
from graphmill.partition import PartitionedGraph
from graphmill.runtime.hardware import MemoryEstimate, MemoryEstimates
from graphmill.runtime.modes import COPYING, PINNED, RESIDENT
from graphmill.sampling.device.placement import bytes_on_device, can_place, is_on_disk
from graphmill.sampling.device.stages import MOST_FANOUT, has_sampler
from graphmill.settings.gnn import ATTENTION_MODELS, HISTORY_MODELS, MODEL_NAMES, GnnSettings, as_flags, changed
from graphmill.store import FEATURES, Graph
from graphmill.strategies.gnn.gpu import MOST_WORKERS
from graphmill.support.memory import machine_memory
from graphmill.training.gnn.defaults import is_large

_WITHOUT_KERNEL = ("type_fanout", "sampler", "replace", "weighted", "temporal", "edge_weights")


def training_needs(graph: Graph, settings: GnnSettings, is_encoder: bool, ranks: int) -> MemoryEstimates:
    if isinstance(graph, PartitionedGraph):
        return dict.fromkeys([RESIDENT, PINNED, COPYING], "a partition trains on the CPU")
    if settings.model in (*HISTORY_MODELS, "node2vec") or settings.model not in MODEL_NAMES:
        return dict.fromkeys([RESIDENT, PINNED, COPYING], f"{settings.model} trains on the CPU")
    tables: list[Any] = [nodes.columns[FEATURES] for nodes in graph.node_sets.values() if FEATURES in nodes.columns]
    width = max((table.shape[1] for table in tables), default=settings.embedding_dim)
    inputs, layers = _step_bytes(graph, settings, width, ranks)
    copying = MemoryEstimate(0, (1 + 2 * MOST_WORKERS) * inputs + layers, is_large(graph))
    why_not = "this task samples on the CPU" if is_encoder else _why_not_captured(graph, settings)
    if why_not:
        return {RESIDENT: why_not, PINNED: why_not, COPYING: copying}
    step, whole = layers + (3 * inputs if settings.input_dropout else 0), bytes_on_device(graph, width, False)
    pinned = MemoryEstimate(bytes_on_device(graph, width, True), step)
    too_large = whole * ranks > machine_memory() // 2
    return {RESIDENT: MemoryEstimate(whole, step), PINNED: _NO_ROOM_TO_PIN if too_large else pinned, COPYING: copying}


def prediction_needs(model: Stack, graph: Graph) -> MemoryEstimates:
    if isinstance(graph, PartitionedGraph) or not can_place(graph) or is_on_disk(graph.columns[FEATURES]):  # type: ignore[arg-type]
        return dict.fromkeys([RESIDENT, PINNED, COPYING], "a partition, or features on disk, are read by the CPU")
    whole, pays = inference_bytes(model, graph, False), is_large(graph)
    pinned = (
        MemoryEstimate(inference_bytes(model, graph, True), 0, pays)
        if whole < machine_memory() // 2
        else _NO_ROOM_TO_PIN
    )
    return {RESIDENT: MemoryEstimate(whole, 0, pays), PINNED: pinned, COPYING: "inference samples nothing"}


_NO_ROOM_TO_PIN = "the graph would take over half of the machine's memory"


def _why_not_captured(graph: Graph, settings: GnnSettings) -> str | None:
    special = changed(settings, _WITHOUT_KERNEL)
    special += ["model"] * (settings.model not in ("sage", "gcn", "gin")) + ["norm"] * (settings.norm == "batch")
    if special := special + ["aggregation"] * (settings.aggregation == "max"):
        return f"{as_flags({special[0]: getattr(settings, special[0])})} needs blocks from the CPU"
    if not has_sampler(graph, settings.fanout):
        return f"the GPU draws up to {MOST_FANOUT} neighbours for a node, among up to 2^31 nodes"
    return "the features stay on disk" if is_on_disk(graph.columns[FEATURES]) else None  # type: ignore[arg-type]


def _step_bytes(graph: Graph, settings: GnnSettings, width: int, ranks: int) -> tuple[int, int]:
    """At most: of a batch's input rows, and of all that the layers keep with its gradients."""
    rows, total = -(-settings.batch_size // ranks) * (1 if settings.task in ("node", "regression") else 3), 0
    by_edge = settings.model in ATTENTION_MODELS or settings.aggregation == "max"
    for at, fanout in reversed(list(enumerate(settings.fanout))):
        inputs, mean_degree = settings.hidden if at else width, -(-graph.num_edges // max(1, graph.num_nodes))
        edges = rows * (2 * mean_degree if fanout < 0 else fanout * len(graph.edge_sets))
        total += 4 * (
            4 * rows * (inputs + settings.hidden) + edges * (6 * max(inputs, settings.hidden) if by_edge else 6)
        )
        rows = min(rows + edges, rows + graph.num_nodes)
    return 4 * rows * width, total
