"""`kge eval`: a run's model ranks a split, in one process, on a GPU, or sharded over ranks."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.registry import build_model
from graphmill.runtime.hardware import HardwareRequest
from graphmill.runtime.modes import CPU_MODE, NARROW
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder, RunRecord, StoreReference
from graphmill.settings.kge import make_settings
from graphmill.sources.triples import KnowledgeGraph, open_graph
from graphmill.strategies.kge.placement import place_ranking
from graphmill.strategies.kge.sharded import sharded_embeddings
from graphmill.tasks.triple_evaluation import EvalOptions, evaluate
from graphmill.training.kge.run_files import embeddings_of, fitting_weights, read_record, stored_graph
from graphmill.training.kge.trained_triples import read_inherited


@dataclass(frozen=True)
class EvaluationRequest:
    run: Path
    store: Path | None
    score: str | None
    options: EvalOptions
    hardware_request: HardwareRequest = field(default_factory=HardwareRequest)


def evaluate_run(ranks: Ranks, request: EvaluationRequest) -> dict[str, Any]:
    """Every rank of a job runs this, with a share of the entities. Only rank 0 needs the run's folder."""
    folder, is_main = RunFolder(request.run), ranks.rank == 0
    outer, folder = folder, embeddings_of(folder) if is_main else folder
    record = ranks.broadcast_json(read_record(folder) if is_main else None, RunRecord)
    record.store = ranks.broadcast_json(outer.read_record().store if is_main else None, StoreReference)
    graph = open_graph(stored_graph(outer, record, request.store), ranks)
    graph.inherited = read_inherited(folder) if is_main else None
    ranks.require_equal({"the flags": msgspec.to_builtins(request.options)})
    model = build_model(make_settings(record.settings), request.score, record.model)
    model.narrow = record.precision == NARROW
    weights = fitting_weights(folder, model, graph.entities, graph.relations) if is_main else {}
    embeddings = Embeddings.of(model, weights) if ranks.size == 1 else sharded_embeddings(model, graph, None)
    for name, table in embeddings.tables.items() if ranks.size > 1 else ():
        table.load(table.rows, weights.get(name))
    return evaluate_on(request.hardware_request, embeddings, graph, request.options)


def evaluate_on(
    hardware_request: HardwareRequest, embeddings: Embeddings, graph: KnowledgeGraph, options: EvalOptions
) -> dict[str, Any]:
    ranker = (embeddings := place_ranking(hardware_request, embeddings, graph)).on_device
    return evaluate(embeddings, graph, options) | {"mode": ranker.mode if ranker else CPU_MODE}
