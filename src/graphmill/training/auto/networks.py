"""The networks of `graphmill train`. Each trial is an ordinary run, in a folder of its own."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from graphmill.ingest.recoding import without_columns
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.common import checked_precision
from graphmill.models.base import Model
from graphmill.models.gnn.base import NeuralModel
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.spec import ModelSpec
from graphmill.runtime.distributed_run import DistributedRun
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.loop import Schedule
from graphmill.runtime.run_folder import RECORD, RunFolder, RunRecord
from graphmill.sampling.shards import held_nodes
from graphmill.settings.gnn import make_settings
from graphmill.sources.ids import IdIndex, ids_of, read_row_ids
from graphmill.store import Graph
from graphmill.store.columns import names_to_arrow
from graphmill.strategies.gnn.base import Resources
from graphmill.support.errors import InputError
from graphmill.support.progress import quietly
from graphmill.training.auto.network import example_logits
from graphmill.training.auto.network_planner import ProblemPlanner, Settled
from graphmill.training.auto.network_search import VALIDATE_EVERY, VALIDATE_ON, plan_networks
from graphmill.training.auto.problem import Fit, Fitted, Problem, Trial
from graphmill.training.gnn.runs import as_trained, write_inputs
from graphmill.training.gnn.train import new_record, restore_scaling, run_loop, started

__all__ = ["fit_network", "plan_networks"]

_LEFT_OUT, _VALID = "left_out", "valid logits"  # in a run's model, and among its outputs
_LENGTHS = "epochs", "epochs_given", "max_steps", "patience", "batch_size", "seed", "metric", "positive"


def fit_network(problem: Problem, trial: Trial, fit: Fit) -> Fitted:
    """It reads no test label. A folder that holds an unfinished fit is resumed, and a finished one is only read."""
    run = DistributedRun(RunFolder(fit.folder), problem.ranks, resume=True, force=False)
    with quietly():
        # It stopped before what it had fitted was saved.
        if run.is_main and run.folder.exists() and not run.folder.has_weights():
            (run.folder.path / RECORD).unlink()
            run.folder.clear()
        earlier = run.earlier_record(None)
        if earlier and earlier.status == "finished":
            run.folder.open_store(earlier.store, problem.graph.path)
            logits = run.ranks.broadcast_arrays(run.folder.read_outputs(earlier) if run.is_main else None).get(_VALID)
            if fit.rounds is not None or logits is not None:
                return _fitted(earlier.results, None if logits is None else np.array(logits))
        return _fit(problem, trial, fit, run, earlier)


def _fit(problem: Problem, trial: Trial, fit: Fit, run: DistributedRun, earlier: RunRecord | None) -> Fitted:
    folder, given, refit = run.folder, dict(trial.settings), fit.rounds is not None
    every, valid = given.pop(VALIDATE_EVERY, None), problem.splits["valid"]
    watched = valid[:: max(1, len(valid) // given.pop(VALIDATE_ON, len(valid)))]
    if refit and given.get("encode_columns") and set(given["fanout"]) == {-1}:  # As large a share of labels is hidden.
        given["batch_size"] = math.ceil(given["batch_size"] * len(problem.learned(True)) / len(problem.learned(False)))
    warm = None if earlier or not fit.warm_start else _warm_start(problem, given, fit.warm_start)
    settled: Settled | None = None
    if earlier:
        folder.open_store(earlier.store, problem.graph.path)
        graph, settled = (
            as_trained(earlier, problem.graph, folder),
            (make_settings(earlier.settings), ModelSpec.of(earlier)),
        )
    elif warm:
        graph, (settings, spec) = warm
        settled = msgspec.structs.replace(settings, lr=fit.rate or settings.lr), spec
    else:
        graph = without_columns(problem.graph, problem.left_out)
    plan, subject = ProblemPlanner(problem, graph, given, settled, refit).plan_for(watched)
    model = plan.model
    record = new_record(plan, folder, problem.graph, earlier)
    record.model |= problem.target.describe() | {_LEFT_OUT: problem.left_out}
    record.precision = earlier.precision if earlier else run.ranks.broadcast_json(checked_precision(None))
    model.use_precision(record.precision)
    if warm and fit.warm_start:
        _take_weights(model, graph, RunFolder(fit.warm_start))
    elif earlier and isinstance(model, NeuralModel):
        restore_scaling(model.module, run)
    trainer = started(plan, Resources(memory=problem.memory), Hardware(precision=record.precision))
    schedule = replace(Schedule.of(model.settings, trainer.steps_per_epoch, every), deadline=fit.deadline)
    if fit.rounds is not None:  # The learning rate keeps the course that it had in the first fit.
        steps = fit.rounds * (every or trainer.steps_per_epoch)
        schedule = replace(schedule, max_steps=min(steps, schedule.last_step(trainer.steps_per_epoch)))
    with run.writing(record):
        if run.is_main:
            write_inputs(folder, problem.graph, model)
        outcome = run_loop(trainer, run, False, schedule)
        position, logits = outcome.position, None
        rounds = fit.rounds or position.best_epoch or 1
        results = outcome.results(earlier) | {"epochs": len(position.epochs), "best_epoch": rounds}
        if not refit:
            options = trainer.inference_options(folder.path if folder.path.is_dir() else None)
            logits = example_logits(model, plan.source, subject, problem.examples.take(valid), options)
            scores = problem.target.score(problem.target.condense(logits, valid), valid)
            results |= {f"valid_{name}": value for name, value in scores.items()}
            run.ranks.broadcast(logits := np.ascontiguousarray(logits))  # Processors round differently.
            if run.is_main:
                folder.write_outputs({_VALID: logits}, position.step)
        run.finish(record, results)
    return _fitted(results, logits)


def _fitted(results: dict[str, Any], logits: Array | None) -> Fitted:
    return Fitted(results["best_epoch"], logits, results["ended_by"] == "deadline")


def _warm_start(problem: Problem, given: dict[str, Any], path: Path) -> tuple[Graph, Settled] | None:
    """The graph as the earlier network reads it, and that network with this trial's length.

    None where it does not suit: it is unfinished, reads a column that is now left out, or has other tables or classes.
    """
    folder = RunFolder(path)
    if not folder.exists() or (record := folder.read_record()).status != "finished":
        return None
    spec, before, target = ModelSpec.of(record), record.model.get(_LEFT_OUT, {}), problem.target.describe()
    if any(set(names) - set(before.get(kind, ())) for kind, names in problem.left_out.items()):
        return None
    if any(record.model[key] != target[key] for key in ("kind", "classes")):
        return None
    if any(
        record.settings.get(key, value) != value for key, value in given.items() if key in ("known_labels", "temporal")
    ):
        return None
    try:
        graph = as_trained(record, problem.graph, folder)
    except InputError:
        return None
    for kind, one in spec.nodes.items():
        one.rows = one.rows and graph.node_sets[kind].count
    lengths = {
        name: value
        for name, value in (given | {"seed": problem.seed, "metric": problem.metric}).items()
        if name in _LENGTHS
    }
    return graph, (make_settings(record.settings | lengths), spec)


def _take_weights(model: Model, graph: Graph, earlier: RunFolder) -> None:
    """Learned rows go by id, and a new id starts from the mean row."""
    weights = dict(earlier.read_model())
    if isinstance(model, EncoderModel) and model.learned:
        ids = read_row_ids(earlier)
        for number, (kind, one) in enumerate(model.module.named_inputs()):
            if one.learns:
                rows = weights[key := f"inputs.{number}.rows"]
                found = IdIndex(ids[kind], kind).find(names_to_arrow(ids_of(graph.node_sets[kind])))
                held = held_nodes(graph, kind, np.arange(len(one.rows)))
                weights[key] = np.vstack([rows, rows.mean(0)])[found[held]]
    model.load(weights)
