"""`train`: from a store of triples to a run folder."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from graphmill.kernels.compiler.ahead import compile_ahead
from graphmill.models.kge.scores.registry import PROBE, CustomScore, build_model
from graphmill.runtime.distributed_run import DistributedRun
from graphmill.runtime.hardware import HardwareRequest
from graphmill.runtime.loop import Loop, LoopResult, Schedule
from graphmill.runtime.modes import CPU_MODE, TIMEOUT
from graphmill.runtime.ranks import Ranks, run_job
from graphmill.runtime.ranks.traces import recording
from graphmill.runtime.run_folder import (
    CHECKPOINT,
    MODEL,
    NAMES,
    PROFILE,
    BestModelInfo,
    Checkpoint,
    RunFolder,
    RunRecord,
)
from graphmill.settings.keywords import given_keywords
from graphmill.settings.kge import as_flags, make_settings, model_name
from graphmill.sources.triples import KnowledgeGraph, Triples, open_graph
from graphmill.sources.vocabularies import Vocabularies
from graphmill.strategies.kge.choice import make_trainer
from graphmill.strategies.kge.placement import place_training
from graphmill.strategies.kge.trainer import KgeTrainer
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes
from graphmill.tasks.metrics import RANK_METRICS, rank_metrics
from graphmill.tasks.triple_evaluation import EvalOptions, evaluate
from graphmill.training.kge.defaults import test_sample
from graphmill.training.kge.planning import TrainRequest, plan, table_folder
from graphmill.training.kge.run_files import TASK, embeddings_of, fitting_weights
from graphmill.training.kge.trained_triples import inherit, read_inherited, write_trained

log = logging.getLogger("graphmill")


def train(
    store: str | Path,
    out: str | Path,
    *,
    preset: str | None = None,
    score: CustomScore = None,
    warm_start: str | Path | None = None,
    table_dir: str | Path | None = None,
    resume: bool = False,
    force: bool = False,
    profile: bool = False,
    mode: str | None = None,
    precision: str | None = None,
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
    cache: int | str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train embeddings on a store of triples, as `graphmill kge train` does, and return what its `--json` prints.

    Args:
        score: A function or module of your own, `score(head, relation, tail)` in PyTorch; or "file.py:name".
        cache: With several ranks, the size of each one's cache of the others' rows; 0 for none.
        settings: That command's flags, such as `model="rotate"`, `dim=400` or `evaluate=False`.
    """
    if not isinstance(store, str | Path):
        raise InputError("a run needs a store on disk. Call graph.save(path), and train on the path.")
    if procs > 1 and callable(score):
        raise InputError('other processes cannot be handed a function. Name it, as in score="file.py:name".')
    compile_ahead("kge", settings.get("model"), precision)
    given = given_keywords(settings)
    if "epochs" in given:
        given["epochs_given"] = True
    if "model" in given or score is not None:
        given["model"] = model_name(str(given.get("model", "custom")))
    earlier, tables = (None if path is None else Path(path) for path in (warm_start, table_dir))
    if earlier and RunFolder(earlier).exists() and earlier.resolve() != Path(out).resolve():
        earlier = embeddings_of(RunFolder(earlier)).path
    flags = resume, force, profile, given, as_bytes(cache), HardwareRequest(mode, precision)
    request = TrainRequest(Path(store), Path(out), preset, score, earlier, tables, *flags)
    return run_job(_train, request, procs=procs, timeout=rank_timeout)


def train_nested(graph: KnowledgeGraph, out: Path, given: dict[str, Any], start: Path | None = None) -> dict[str, Any]:
    """For a search, which has split the triples in its own way. It goes on with whatever is in `out`."""
    assert graph.graph.path
    flags = graph.ranks.agreed(RunFolder(out).exists()), False, False, given, None, HardwareRequest(CPU_MODE)
    return _train(graph.ranks, TrainRequest(graph.graph.path, out, None, None, start, None, *flags), graph)


def _train(ranks: Ranks, request: TrainRequest, given: KnowledgeGraph | None = None) -> dict[str, Any]:
    """Every rank runs this, and only rank 0 touches the run's folder."""
    folder, is_main = RunFolder(request.out), ranks.rank == 0
    run = DistributedRun(folder, ranks, resume=request.resume, force=request.force)
    earlier, graph = run.earlier_record(TASK), given or open_graph(request.store, ranks)
    flags = {f"--{name.replace('_', '-')}": value for name, value in request.given.items()}
    ranks.require_equal({"data": graph.graph.digest, "--preset": request.preset, "--profile": request.profile, **flags})
    ranks.require_equal({"--mode": request.hardware_request.mode})
    record = ranks.broadcast_json(plan(folder, graph, request, earlier) if is_main else None, RunRecord)
    record.results, record.status = {}, "unfinished"
    model = build_model(make_settings(record.settings), request.score, record.model)
    files = table_folder(model, graph, request.table_dir, request.out)
    hardware = place_training(
        request.hardware_request, model, graph, files is not None, earlier.precision if earlier else None
    )
    record.precision = earlier.precision if earlier else hardware.cpu_precision
    if is_main:
        graph.inherited = _inherited(run.resumed, record, graph)
    if graph.has_times and not given:
        log.info(f"{graph.name}: the model does not read the times of its triples, as `graphmill train` would")
    trainer = make_trainer(model, graph, files, request.cache)
    if not ranks.broadcast_json(bool(run.resumed and (run.resumed.path / CHECKPOINT).exists())):
        _initialize(trainer, record)
    elif run.resumed and request.score and (kept := run.resumed.read_checkpoint()):
        fitting_weights(folder, model, graph.entities, graph.relations, kept.weights)
        del kept
    trainer.use(hardware, record.precision)
    trainer.compile()  # What is wrong with a user's score function shows now, before anything is written.
    record.model |= {PROBE: scores} if (scores := model.probe()) else {}

    with run.writing(record):
        checkpoint = run.take_checkpoint(on_every_rank=False)
        if is_main:
            if not checkpoint:
                folder.clear()
                write_trained(folder, graph)
                log.info(f"settings: {as_flags(record.settings)}")
            Vocabularies.of(graph).write(folder.path / NAMES)
        with recording(ranks, folder.path / PROFILE if request.profile else None) as trainer.recorder:
            loop = Loop(trainer, _schedule(trainer), folder, ranks, trainer.recorder)
            if checkpoint:
                _restore(loop, trainer, checkpoint)
            del checkpoint  # Its map would keep the file on the disk after the next one replaces it.
            outcome = loop.run()
        run.finish(record, _results(trainer, folder, outcome, record, earlier))
    return {"run": str(folder.path), **record.results, "settings": record.settings}


def _inherited(resumed: RunFolder | None, record: RunRecord, graph: KnowledgeGraph) -> Triples | None:
    if resumed and (resumed.path / CHECKPOINT).exists():
        return read_inherited(resumed)
    return graph.inherited or (inherit(Path(run), graph) if (run := record.model["warm_start"]) else None)


def _initialize(trainer: KgeTrainer, record: RunRecord) -> None:
    if run := record.model["warm_start"]:
        from graphmill.training.kge.warm_start import start_from

        record.model |= start_from(Path(run), trainer.graph, trainer.embeddings)
    else:
        trainer.embeddings.randomize()


def _restore(loop: Loop, trainer: KgeTrainer, checkpoint: Checkpoint) -> None:
    position, best = checkpoint.position, None
    if trainer.ranks.rank == 0:
        try:
            best = loop.folder.read_best()
        except InputError:
            (loop.folder.path / MODEL).unlink()
    best = trainer.ranks.broadcast_json(best, BestModelInfo | None)
    if position.best_score and not best:
        log.warning(f"{loop.folder.path}: its best model is lost, so the checkpoint's takes its place")
        position.best_epoch, position.best_score = None, []
    position.converged &= trainer.settings.stop_on_plateau
    loop.restore(checkpoint, best)


def _schedule(trainer: KgeTrainer) -> Schedule:
    settings = trainer.settings
    return Schedule.of(settings, trainer.steps_per_epoch, settings.eval_interval, settings.log_interval)


def _results(
    trainer: KgeTrainer, folder: RunFolder, outcome: LoopResult, record: RunRecord, earlier: RunRecord | None
) -> dict[str, Any]:
    position, graph, is_main = outcome.position, trainer.graph, trainer.ranks.rank == 0
    best = trainer.ranks.broadcast_json(folder.read_best() if is_main else None, BestModelInfo | None)
    if best and (earlier or best.step != position.step):
        trainer.load(folder.read_model() if is_main else {})
    results = {
        **dict.fromkeys([*RANK_METRICS, "eval_seconds"]),
        "valid_mrr": best and best.score[0],
        **outcome.results(earlier),
        "epochs": round(position.step / trainer.steps_per_epoch, 3),
        "best_step": best and best.step,
        "trial_seconds": record.model.get("trial_seconds", 0.0),
        "triples_per_second": position.all_examples / position.step_seconds,
        **trainer.exchange_results(),
        **trainer.hardware.results(),
    }
    if trainer.settings.evaluate and "test" in graph.held_out:
        if best and trainer.validation:  # The model is chosen, so the filter may now be that of published figures.
            results["valid_mrr"] = rank_metrics(trainer.validation.filtering_test().ranks(trainer.embeddings))["mrr"]
        options = EvalOptions(triples=test_sample(graph, trainer.settings), seed=trainer.settings.seed)
        results |= evaluate(trainer.embeddings, graph, options)
    return results
