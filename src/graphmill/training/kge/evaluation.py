"""A split's metrics: in all, for each direction, and for each relation."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.embeddings import Embeddings
from graphmill.runtime.hardware import HardwareRequest
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.settings.kge import make_settings
from graphmill.sources.triples import KnowledgeGraph, Triples, open_graph
from graphmill.strategies.kge.placement import ranked_where
from graphmill.strategies.kge.sharded import sharded_embeddings
from graphmill.support.errors import InputError
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import Ranking, sample_entities, unseen_sample
from graphmill.training.kge.run_files import build_model, fitting_weights, read_record, stored_graph
from graphmill.training.kge.trained_triples import read_inherited


@dataclass(frozen=True)
class Trial:
    """What is ranked, and among what."""

    split: str = "test"
    filtered: bool = True
    triples: int | None = None  # the size of a sample of the split
    candidates: int | None = None  # the size of a sample of the entities
    same_type: bool = False
    by_relation: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("triples", "candidates"):
            if (size := getattr(self, name)) is not None and (not isinstance(size, int) or size < 1):
                raise InputError(f"a sample of {size!r} {name} cannot be ranked. Give a whole number of at least 1.")


@dataclass(frozen=True)
class EvaluationRequest:
    run: Path
    store: Path | None
    score: str | None
    trial: Trial
    hardware_request: HardwareRequest = field(default_factory=HardwareRequest)


def evaluate_run(ranks: Ranks, request: EvaluationRequest) -> dict[str, Any]:
    """Every rank of a job runs this, with a share of the entities. Only rank 0 needs the run's folder."""
    folder, leads = RunFolder(request.run), ranks.rank == 0
    record = ranks.broadcast_json(read_record(folder) if leads else None, RunRecord)
    graph = open_graph(stored_graph(folder, record, request.store), ranks)
    graph.inherited = read_inherited(folder) if leads else None
    ranks.require_equal({"the flags": msgspec.to_builtins(request.trial)})
    model = build_model(make_settings(record.settings), request.score, record.model)
    weights = fitting_weights(folder, model, graph.entities, graph.relations) if leads else {}
    embeddings = Embeddings.of(model, weights) if ranks.size == 1 else sharded_embeddings(model, graph, None)
    for name, table in embeddings.tables.items() if ranks.size > 1 else ():
        table.load(table.rows, weights.get(name))
    return evaluate_on(request.hardware_request, embeddings, graph, request.trial)


def evaluate_on(
    hardware_request: HardwareRequest, embeddings: Embeddings, graph: KnowledgeGraph, trial: Trial
) -> dict[str, Any]:
    embeddings, hardware = ranked_where(hardware_request, embeddings, graph)
    with hardware.in_use():
        return evaluate(embeddings, graph, trial) | {"mode": hardware.mode}


def evaluate(embeddings: Embeddings, graph: KnowledgeGraph, trial: Trial) -> dict[str, Any]:
    triples, left_out = unseen_sample(graph, trial.split, trial.triples, trial.seed)
    # Compiling, and loading a GPU's kernels, is not part of the time.
    Ranking(graph, triples[:1], embeddings.on_device is not None, np.zeros(1, np.int64)).ranks(embeddings)
    started = time.perf_counter()
    candidates = sample_entities(graph.entities, trial.candidates, trial.seed)
    if trial.same_type:
        ranks = _ranks_within_types(embeddings, graph, triples, trial.filtered, candidates)
    else:
        ranks = Ranking(graph, triples, trial.filtered, candidates).ranks(embeddings, show=True)
    results: dict[str, Any] = rank_metrics(ranks) | {"eval_seconds": time.perf_counter() - started}
    results |= {"split": trial.split, "filtered": trial.filtered, "triples": len(triples), "seen_triples": left_out}
    results["candidates"] = graph.entities if candidates is None else len(candidates)
    results |= {"tail": rank_metrics(ranks[:, 0]), "head": rank_metrics(ranks[:, 1])}
    if trial.by_relation:
        results["by_relation"] = _by_relation(graph, triples, ranks)
    return results


def _ranks_within_types(
    embeddings: Embeddings, graph: KnowledgeGraph, triples: Triples, filtered: bool, candidates: Array | None
) -> Array:
    if graph.types is None:
        raise InputError(f"{graph.name}: its entities have no types. Import it with --types, or drop --same-type.")
    types, ranks = graph.types.codes, np.empty((len(triples), 2))
    asked = types[np.stack([triples.tails, triples.heads], 1)]
    for kind in np.unique(asked):
        members = np.flatnonzero(types == kind) if candidates is None else candidates[types[candidates] == kind]
        rows = (asked == kind).any(1)
        ranks[asked == kind] = Ranking(graph, triples[rows], filtered, members).ranks(embeddings)[asked[rows] == kind]
    return ranks


def _by_relation(graph: KnowledgeGraph, triples: Triples, ranks: Array) -> list[dict[str, Any]]:
    """The commonest relation first."""
    order = np.argsort(triples.relations, kind="stable")
    relations, starts = np.unique(triples.relations[order], return_index=True)
    lines = []
    for relation, own in zip(relations.tolist(), np.split(ranks[order], starts[1:]), strict=True):
        name, (tail, head) = graph.relation_names[relation], (1 / own).mean(0).tolist()
        line = {"relation": name if isinstance(name, str) else name.item(), "triples": len(own)}
        lines.append(line | rank_metrics(own) | {"tail_mrr": tail, "head_mrr": head})
    return sorted(lines, key=lambda line: -line["triples"])
