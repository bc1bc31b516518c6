"""Whether a knowledge graph's model can use the GPU, and how much of its memory each mode would take."""

from __future__ import annotations

from dataclasses import replace

from graphmill.models.kge.embeddings import Embeddings, table_shapes
from graphmill.models.kge.scores.base import BUILT_IN, ENTITIES, Model
from graphmill.runtime.hardware import Hardware, HardwareRequest, MemoryEstimate, MemoryEstimates, choose_hardware
from graphmill.runtime.modes import COPYING, CPU_MODE, PINNED, RESIDENT
from graphmill.sources.triples import KnowledgeGraph

RANKING_FLOATS = 1 << 26  # of scores, and of rows, at one time


def hardware_for_training(
    hardware_request: HardwareRequest, model: Model, graph: KnowledgeGraph, in_files: bool
) -> Hardware:
    settings = model.settings
    chunks = -(-settings.batch_size // settings.chunk_size)
    candidates = graph.entities if settings.negatives == "all" else settings.negatives + 2 * settings.chunk_size
    rows = (2 * settings.batch_size + chunks * candidates) * settings.dim
    rows += (chunks if model.one_relation else settings.batch_size) * sum(model.widths().values())
    obstacle = "tables in files train on the CPU" if in_files else None
    if settings.deterministic:
        obstacle = "--deterministic is the CPU's, since a GPU adds in any order"
    step = 4 * 6 * (rows + settings.batch_size * candidates)
    return choose_hardware(
        hardware_request, graph.ranks, lambda: _needs(model, graph, step, obstacle), settings.batch_size
    )


def ranked_where(
    hardware_request: HardwareRequest, embeddings: Embeddings, graph: KnowledgeGraph
) -> tuple[Embeddings, Hardware]:
    """The same embeddings, which then rank on the GPU if there is one."""
    if hardware_request.mode == CPU_MODE:
        return embeddings, Hardware()
    hardware = choose_hardware(
        replace(hardware_request, precision="fp32"), graph.ranks, lambda: _needs(embeddings.model, graph)
    )
    if hardware.on_gpu:
        from graphmill.models.kge.device.tables import DeviceTables

        with hardware.in_use():
            embeddings = replace(embeddings, on_device=DeviceTables(embeddings, hardware, trains=False))
    return embeddings, hardware


def _needs(model: Model, graph: KnowledgeGraph, step: int = 0, obstacle: str | None = None) -> MemoryEstimates:
    if graph.ranks.size > 1:
        obstacle = "several ranks divide the tables, which is the CPU's work"
    elif type(model) not in BUILT_IN.values():
        obstacle = "a score function of your own runs on the CPU"
    elif graph.entities >= 2**31:
        obstacle = "the GPU numbers up to 2^31 entities"
    if obstacle:
        return dict.fromkeys([RESIDENT, PINNED, COPYING], obstacle)
    shapes = table_shapes(model, graph.entities, graph.relations)
    held = sum(4 * count * (width + 2) for count, width in shapes.values()) + 4 * 4 * RANKING_FLOATS
    apart = held - 4 * graph.entities * shapes[ENTITIES][1]
    return {
        RESIDENT: MemoryEstimate(held, step),
        PINNED: MemoryEstimate(apart, step),
        COPYING: "the GPU reads a table's rows itself",
    }
