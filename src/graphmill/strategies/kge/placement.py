"""Where a model trains and ranks: on the CPU, or on a GPU."""

from dataclasses import replace
from functools import partial

from graphmill.models.kge.device.memory import estimates, ranking_work, step_bytes, training_work
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ScoreFunction
from graphmill.runtime.hardware import Hardware, HardwareRequest, choose_hardware
from graphmill.runtime.modes import CPU_MODE, Precision
from graphmill.sources.triples import KnowledgeGraph


def place_training(
    request: HardwareRequest, model: ScoreFunction, graph: KnowledgeGraph, in_files: bool, kept: Precision | None = None
) -> Hardware:
    """`kept` is the precision of a run that goes on."""
    obstacle = "tables in files train on the CPU" if in_files else None
    if model.settings.deterministic:
        obstacle = "--deterministic is the CPU's, since a GPU adds in any order"
    needs = partial(estimates, model, graph, training_work(model, graph), step_bytes(model, graph.entities), obstacle)
    return choose_hardware(request, graph.ranks, needs, model.settings.batch_size, kept)


def place_ranking(request: HardwareRequest, embeddings: Embeddings, graph: KnowledgeGraph) -> Embeddings:
    """The same embeddings, which then rank on the GPU if there is one."""
    if request.mode == CPU_MODE:
        return embeddings
    needs = partial(estimates, embeddings.model, graph, ranking_work(embeddings.model, graph))
    hardware = choose_hardware(replace(request, precision="fp32"), graph.ranks, needs)
    if hardware.on_gpu:
        from graphmill.models.kge.device.ranking import GpuRanker

        embeddings = replace(embeddings, on_device=GpuRanker(embeddings, hardware))
    return embeddings
