"""`train`: from a store of triples to a run folder."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from graphmill.kge import warm_start as warm
from graphmill.kge.embeddings import Embeddings, table_shapes
from graphmill.kge.evaluation import Trial, evaluate
from graphmill.kge.models import Model
from graphmill.kge.names import Vocabularies
from graphmill.kge.pilots import can_tune, tune_regularization
from graphmill.kge.presets import preset_values
from graphmill.kge.ranking import METRICS
from graphmill.kge.recipes import choose_settings, test_sample
from graphmill.kge.runs import TASK, Score, build_model, read_record, score_name
from graphmill.kge.settings import MAY_CHANGE_ON_RESUME, Settings, as_flags, make_settings, model_name
from graphmill.kge.spread import SpreadTask, sharded_embeddings
from graphmill.kge.task import KgeTask
from graphmill.kge.triples import KnowledgeGraph, open_graph
from graphmill.runtime.loop import Loop, Outcome, Schedule
from graphmill.runtime.ranks import TIMEOUT, Ranks, run_job
from graphmill.runtime.ranks.traces import recording
from graphmill.runtime.run_folder import NAMES, PROFILE, Best, Checkpoint, Position, Record, RunFolder
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory
from graphmill.support.threads import thread_count

log = logging.getLogger("graphmill")


class _Request(Struct):
    store: Path
    out: Path
    preset: str | None
    score: Any
    warm_start: Path | None
    table_dir: Path | None
    resume: bool
    force: bool
    profile: bool
    given: dict[str, Any]


def train(
    store: str | Path,
    out: str | Path,
    *,
    preset: str | None = None,
    score: Score = None,
    warm_start: str | Path | None = None,
    table_dir: str | Path | None = None,
    resume: bool = False,
    force: bool = False,
    profile: bool = False,
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
    **settings: Any,
) -> dict[str, Any]:
    """Train embeddings on a store of triples, as `graphmill kge train` does, and return what its `--json` prints.

    Args:
        score: A function or module of your own, `score(head, relation, tail)` in PyTorch; or "file.py:name".
        settings: That command's flags, such as `model="rotate"`, `dim=400` or `evaluate=False`.
    """
    if not isinstance(store, str | Path):
        raise InputError("a run needs a store on disk. Call graph.save(path), and train on the path.")
    if procs > 1 and callable(score):
        raise InputError('other processes cannot be handed a function. Name it, as in score="file.py:name".')
    given = {name: value for name, value in settings.items() if value is not None}
    if "epochs" in given:
        given["epochs_given"] = True
    if "model" in given or score is not None:
        given["model"] = model_name(str(given.get("model", "custom")))
    earlier, tables = (None if path is None else Path(path) for path in (warm_start, table_dir))
    request = _Request(Path(store), Path(out), preset, score, earlier, tables, resume, force, profile, given)
    return run_job(_train, request, procs=procs, timeout=rank_timeout)


def _train(ranks: Ranks, request: _Request) -> dict[str, Any]:
    """Every rank runs this, and only rank 0 touches the run's folder."""
    folder, leads = RunFolder(request.out), ranks.rank == 0
    resuming = leads and (request.resume or ranks.restarted) and folder.exists()
    if leads and not resuming:
        folder.check_free(request.force)
    graph = open_graph(request.store, ranks)
    flags = {f"--{name.replace('_', '-')}": value for name, value in request.given.items()}
    ranks.agree({"data": graph.graph.digest, "--preset": request.preset, "--profile": request.profile, **flags})
    record = ranks.broadcast_json(_plan(folder, graph, request, resuming) if leads else None, Record)
    model = build_model(make_settings(record.settings), request.score, record.model["score"])
    task = _build_task(model, graph, request)

    with folder.writing() if leads else nullcontext():
        if leads and not resuming:
            folder.check_free(request.force)
        checkpoint = folder.read_checkpoint() if resuming else None
        position, best = ranks.broadcast_json(
            (checkpoint.position, folder.read_best()) if checkpoint else (None, None),
            tuple[Position | None, Best | None],
        )
        if position is None:
            _initialize(task, record)
        task.compile()  # What is wrong with a user's score function shows now, before anything is replaced.
        earlier, record.results, record.status = record.results, {}, "unfinished"
        if leads:
            if not checkpoint:
                folder.clear()
            folder.write_record(record)
            Vocabularies.of(graph).write(folder.path / NAMES)
        ranks.mark_begun()
        log.info(f"resuming after step {position.step:,}" if position else f"settings: {as_flags(record.settings)}")
        with recording(ranks, folder.path / PROFILE if request.profile else None) as task.recorder:
            loop = Loop(task, _schedule(task), folder, ranks, task.recorder)
            if position:
                loop.restore(checkpoint or Checkpoint(position, {}, {}, {}), best)
            outcome = loop.run()
        record.status, record.results = "finished", _results(task, folder, outcome, earlier)
        if leads:
            folder.write_record(record)
    return {"run": str(folder.path), **record.results, "settings": record.settings}


def _plan(folder: RunFolder, graph: KnowledgeGraph, request: _Request, resuming: bool) -> Record:
    if resuming:
        record = read_record(folder)
        if record.store.digest != graph.graph.digest:
            folder.open_store(record.store, request.store)
        record.settings = msgspec.to_builtins(_resumed_settings(folder, record, request))
        record.store = folder.describe_store(graph.graph)
        return record
    inherited = _inherited_settings(request.warm_start, request) if request.warm_start else {}
    preset = preset_values(request.preset, request.given.get("model", inherited.get("model"))) if request.preset else {}
    chosen = preset | request.given
    settings = choose_settings(graph, chosen, inherited)
    check_step_memory(graph, settings)
    # Whoever sets the length of a run does not expect others before it.
    if not (inherited or chosen.keys() & {"regularization", "epochs", "max_steps"}) and can_tune(graph, settings):
        settings = tune_regularization(graph, settings)
    model = {"entities": graph.entities, "relations": graph.relations, "score": score_name(request.score)}
    model["warm_start"] = request.warm_start and str(request.warm_start.resolve())
    return Record(TASK, folder.describe_store(graph.graph), msgspec.to_builtins(settings), model)


def _resumed_settings(folder: RunFolder, record: Record, request: _Request) -> Settings:
    stored, given = make_settings(record.settings), request.given
    if request.preset is not None:
        preset = preset_values(request.preset, given.get("model", stored.model))
        given = {name: value for name, value in preset.items() if name not in MAY_CHANGE_ON_RESUME} | given
    # A run that reached its --max-steps has nothing to resume unless that limit goes.
    lifted: dict[str, Any] = {"max_steps": None} if record.results.get("steps", 0) == stored.max_steps else {}
    lifted |= {"patience": 0} if given.keys() & {"epochs", "max_steps"} else {}
    _require_same(folder.path, "resume", record.settings, given, given.keys() - MAY_CHANGE_ON_RESUME)
    return make_settings(record.settings | lifted | given)


def _inherited_settings(run: Path, request: _Request) -> dict[str, Any]:
    if run.resolve() == request.out.resolve():
        raise InputError(f"{run}: a warm start cannot replace the run that it starts from. Choose another --out.")
    theirs = read_record(RunFolder(run)).settings
    given = (preset_values(request.preset, theirs["model"]) if request.preset else {}) | request.given
    _require_same(run, "give a warm start", theirs, given, given.keys() & warm.SHAPES_THE_TABLES)
    return theirs


def _require_same(run: Path, action: str, stored: dict[str, Any], given: dict[str, Any], names: set[str]) -> None:
    for name in sorted(names & stored.keys()):
        if given[name] != stored[name]:
            before, now = (as_flags({name: side[name]}) or f"no {name.replace('_', ' ')}" for side in (stored, given))
            raise InputError(
                f"{run}: was started with {before}, and cannot {action} with {now}. Leave the flag out, or start anew."
            )


def check_step_memory(graph: KnowledgeGraph, settings: Settings) -> None:
    ranks = graph.ranks
    memory = machine_memory() // ranks.local_size
    rows = 2 * settings.chunk_size + (graph.entities if settings.negatives == "all" else settings.negatives)
    in_order = settings.deterministic or ranks.size > 1
    at_once = -(-settings.batch_size // settings.chunk_size) if in_order else thread_count()
    if (needed := 10 * rows * (settings.chunk_size + 2 * settings.dim) * at_once) > memory // 2:
        raise InputError(
            f"a step with {rows - 2 * settings.chunk_size:,} negatives would need {format_size(needed)}, of "
            f"{format_size(memory)} in all. Give fewer --negatives, or a smaller --chunk-size or --batch-size."
        )


def table_folder(model: Model, graph: KnowledgeGraph, given: Path | None, beside: Path) -> Path | None:
    """Where the tables are mapped files. None, if they are not to be and fit in memory."""
    size = sum(4 * count * width for count, width in table_shapes(model, graph.entities, graph.relations).values())
    if given is None and size / graph.ranks.size > 0.85 * machine_memory() / graph.ranks.local_size:
        given = beside.resolve().parent
        log.warning(f"the tables take {format_size(size)}, more than fits in memory, so they are files in {given}")
    return given


def _build_task(model: Model, graph: KnowledgeGraph, request: _Request) -> KgeTask:
    ranks, folder = graph.ranks, table_folder(model, graph, request.table_dir, request.out)
    if ranks.size > 1:
        return SpreadTask(graph, sharded_embeddings(model, graph, folder))
    return KgeTask(graph, Embeddings.create(model, graph.entities, graph.relations, folder))


def _initialize(task: KgeTask, record: Record) -> None:
    task.embeddings.randomize()
    if run := record.model["warm_start"]:
        start = warm.WarmStart(Path(run), Vocabularies.of(task.graph)) if task.ranks.rank == 0 else None
        warm.apply(start, task.embeddings)
        record.model |= start.counts if start else {}


def _schedule(task: KgeTask) -> Schedule:
    settings, epochs = task.settings, task.settings.epochs
    if settings.max_steps and not settings.epochs_given:
        epochs = max(epochs, -(-settings.max_steps // task.steps_per_epoch))
    return Schedule(epochs, settings.max_steps, settings.patience, settings.eval_interval, settings.log_interval)


def _results(task: KgeTask, folder: RunFolder, outcome: Outcome, earlier: dict[str, Any]) -> dict[str, Any]:
    position, graph, leads = outcome.position, task.graph, task.ranks.rank == 0
    best = task.ranks.broadcast_json(folder.read_best() if leads else None, Best | None)
    if best and best.step != position.step:
        task.load(folder.read_model() if leads else {})
    results = {
        **dict.fromkeys([*METRICS, "eval_seconds"]),
        "valid_mrr": best and best.score[0],
        "steps": position.step,
        "epochs": round(position.step / task.steps_per_epoch, 3),
        "best_step": best and best.step,
        "ended_by": outcome.ended_by,
        "loss": position.loss_sum / position.examples if position.examples else position.epochs[-1]["loss"],
        "step_ms": outcome.step_ms or earlier.get("step_ms"),
        "train_seconds": position.seconds,
        "triples_per_second": position.all_examples / position.step_seconds,
    }
    if task.settings.evaluate and "test" in graph.held_out:
        trial = Trial(triples=test_sample(graph, task.settings), seed=task.settings.seed)
        results |= evaluate(task.embeddings, graph, trial)
    return results
