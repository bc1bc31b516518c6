"""`train`: from a store to a run folder."""

import logging
import math
import shutil
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from graphmill.inference.base import InferenceOptions
from graphmill.ingest.encoding import Encodings
from graphmill.ingest.recoding import with_encodings
from graphmill.kernels.compiler.ahead import compile_ahead
from graphmill.models.gnn.base import NeuralModel
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.stack_model import StackModel, is_costly_to_infer
from graphmill.models.registry import check_ranks_can_load, find_model, load_plugins, plugins_for_ranks
from graphmill.models.spec import UNDIRECTED, ModelSpec
from graphmill.runtime.distributed_run import DistributedRun, write_model_together
from graphmill.runtime.hardware import Hardware, HardwareRequest, choose_hardware
from graphmill.runtime.loop import Loop, LoopResult, Schedule
from graphmill.runtime.modes import CPU_MODE, TIMEOUT
from graphmill.runtime.ranks import Ranks, run_job
from graphmill.runtime.ranks.first_rank import decided
from graphmill.runtime.ranks.traces import recording
from graphmill.runtime.run_folder import PROFILE, RECORD, SEARCHES, RunFolder, RunRecord, of_another_command
from graphmill.settings.gnn import (
    MAY_CHANGE_ON_RESUME,
    MEAN_MODELS,
    GnnSettings,
    as_flags,
    given_values,
    make_settings,
    with_fanout,
)
from graphmill.settings.gnn_presets import preset_values
from graphmill.sources.base import GraphSource
from graphmill.sources.opening import (
    MemoryLimit,
    check_feature_count,
    check_same_graph,
    hold,
    open_graph,
    size_of,
    source_of,
)
from graphmill.store import NODE, Graph
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.trainer import Trainer
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes, machine_memory, resident_memory
from graphmill.tasks.base import HELD_OUT
from graphmill.tasks.examples.as_of import own_name
from graphmill.tasks.links import LinkTask
from graphmill.tasks.supervised import SupervisedTask
from graphmill.training.gnn.gpu_needs import training_needs
from graphmill.training.gnn.model_choice import own_model_values
from graphmill.training.gnn.pair_decoder import fit_pair_head
from graphmill.training.gnn.planning import Plan, Planner
from graphmill.training.gnn.routing import say_what_is_unused, with_usual_task
from graphmill.training.gnn.strategy import make_trainer

log = logging.getLogger("graphmill")


class _Request(msgspec.Struct):
    store: str | None
    graph_name: str | None
    dataset: str | None
    out: Path
    num_feats: int | None
    preset: str | None
    given: dict[str, Any]
    resume: bool
    force: bool
    profile: bool
    resources: Resources
    hardware_request: HardwareRequest = msgspec.field(default_factory=HardwareRequest)
    plugins: list[str] = []
    nested: bool = False


def train(
    store: str | Path | None,
    out: str | Path,
    *,
    graph_name: str | None = None,
    dataset: str | None = None,
    num_feats: int | None = None,
    preset: str | None = None,
    resume: bool = False,
    force: bool = False,
    mode: str | None = None,
    precision: str | None = None,
    num_workers: int = 0,
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
    memory: int | str | None = None,
    cache: int | str | None = None,
    direct_io: bool | None = None,
    profile: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train a model on a store, as `graphmill gnn train` does, and return what its `--json` prints.

    `settings` are that command's flags, such as `model="gcn"`, `task="link"`, `fanout=[10, 10]` or
    `evaluate=False`. A fanout by edge type is a dict, in which "*" stands for the types that it does not name.
    With `graph_name`, `store` is None. Under torchrun, each process that calls this is one rank of the same job.
    """
    if isinstance(store, Graph):
        open_graph(store, graph_name)  # It says what to give instead.
    if not memory:  # The compilers are processes of their own, which a limit does not allow for.
        compile_ahead("gnn", settings.get("task"), settings.get("model"), precision)
    if settings.get("model") is not None:
        find_model(str(settings["model"]))
        if procs != 1:
            check_ranks_can_load(str(settings["model"]))
    request = _Request(
        plugins=plugins_for_ranks(),
        store=None if store is None else str(store),
        graph_name=graph_name,
        dataset=dataset,
        out=Path(out),
        num_feats=num_feats,
        preset=preset,
        given=given_values(settings),
        resume=bool(resume),
        force=bool(force),
        profile=bool(profile),
        hardware_request=HardwareRequest(mode, precision),
        resources=Resources(
            num_workers, as_bytes(memory), as_bytes(cache), None if direct_io is None else bool(direct_io)
        ),
    )
    return run_job(_train, request, procs=procs, timeout=rank_timeout)


def train_nested(graph: Graph, out: Path, settings: dict[str, Any], deadline: float, ranks: Ranks) -> dict[str, Any]:
    """A run inside another, on its ranks and on the CPU. An unfinished one goes on, and a finished one is read."""

    def finished() -> dict[str, Any] | None:
        if not (folder := RunFolder(out)).exists():
            return None
        if (record := folder.read_record()).status == "finished":
            folder.open_store(record.store, graph.path)
            return record.results
        if not folder.has_weights():  # It stopped before what it had fitted was saved.
            (out / RECORD).unlink()
            folder.clear()
        return None

    if results := decided(ranks, finished):
        return dict(results)
    place, how = (str(graph.path), None, None, out, None, None), (True, False, False, Resources())
    request = _Request(*place, given_values(settings), *how, HardwareRequest(CPU_MODE), nested=True)
    return _train(ranks, request, deadline, graph)


def _train(ranks: Ranks, request: _Request, deadline: float = math.inf, opened: Graph | None = None) -> dict[str, Any]:
    """Every rank runs this. Rank 0 alone reads and writes the run's folder."""
    load_plugins(request.plugins if ranks.rank and not ranks.launched else ())
    ranks.require_equal(_flags(request))
    run = DistributedRun(RunFolder(request.out), ranks, resume=request.resume, force=request.force)
    folder, earlier = run.folder, run.earlier_record(None)
    if earlier and earlier.task in ("kge", *SEARCHES):
        raise of_another_command(folder.path, earlier.task)
    graph = opened or open_graph(request.store, request.graph_name, request.dataset)
    graph = hold(graph, ranks)
    limit = MemoryLimit(request.resources.memory, request.resources.cache, request.resources.direct_io)
    resumed, peak_before = None, resident_memory().peak
    if earlier:
        check_same_graph(folder, earlier, graph)
        resumed = _resumed_settings(folder, earlier, graph, request.preset, request.given)
    if (resumed.model if resumed else request.given.get("model")) not in MEAN_MODELS:  # They keep as much in means.
        graph = limit.apply(graph, ranks)
    if earlier:
        graph = with_encodings(graph, Encodings.of(earlier.model))
    given = request.given if earlier else with_usual_task(graph, request.given)
    settled = (resumed, ModelSpec.of(earlier)) if resumed and earlier else None
    planner = Planner(source_of(graph, ranks), request.preset, given, settled, request.resources.memory)
    planner.nested = request.nested
    plan = planner.plan()
    task, model, chosen = plan.task, plan.model, plan.model.settings
    _check_fits(plan, request)
    hardware = choose_hardware(
        request.hardware_request,
        ranks,
        partial(training_needs, plan),
        chosen.batch_size,
        earlier.precision if earlier else None,
    )
    record = new_record(plan, folder, graph, earlier)
    record.precision = earlier.precision if earlier else hardware.cpu_precision
    model.use_precision(record.precision)
    ranks.require_equal({"the settings that they chose": as_flags(record.settings)})
    if earlier and isinstance(model, NeuralModel):
        restore_scaling(model.module, run)
    elif not earlier:
        say_what_is_unused(graph, chosen)
    trainer = started(plan, request.resources, hardware)

    with run.writing(record), trainer.hardware.in_use():
        if isinstance(model, EncoderModel) and (model.learned or model.labels) and run.is_main:
            from graphmill.training.gnn.runs import write_inputs  # It loads Arrow, which training does without.

            write_inputs(folder, graph, model)
        schedule = replace(Schedule.of(chosen, trainer.steps_per_epoch), deadline=deadline)
        outcome = run_loop(trainer, run, request.profile, schedule)
        if isinstance(task, LinkTask) and isinstance(model, EncoderModel) and model.module.pair:
            fit_pair_head(model, task.learned, plan.source, trainer.inference_options())
            write_model_together(ranks, folder, trainer.weights())
        epochs = {"epochs": len(outcome.position.epochs), "best_epoch": outcome.position.best_epoch}
        results = outcome.results(earlier) | epochs | {"eval_seconds": None, "ranks": ranks.size} | trainer.results()
        results |= {key: value for key, value in task.describe().items() if key == "positive"}
        results |= {f"{split}_{name}": None for split in HELD_OUT for name in (*task.metrics, "accuracy")}
        if chosen.evaluate:
            results |= _final_metrics(trainer, folder)
            if run.is_main and isinstance(task, SupervisedTask) and is_costly_to_infer(model, plan.source):
                folder.write_outputs(task.outputs, outcome.position.step)
        run.finish(record, results | task.results(plan.source))
    limit.warn_if_passed(peak_before)
    return {"run": str(folder.path), **record.results, "settings": record.settings}


def _check_fits(plan: Plan, request: _Request) -> None:
    model, source, memory = plan.model, plan.source, request.resources.memory
    check_feature_count(source.graph, max(one.features for one in model.spec.nodes.values()), request.num_feats)
    if model.settings.norm == "batch" and source.ranks.size > 1:
        raise InputError("--norm batch: each rank would normalise its share of a batch apart. Use --norm layer.")
    if isinstance(model, StackModel) and memory and model.settings.evaluate:
        model.engine(source, InferenceOptions(memory)).check_memory()  # now, and not after the training


def new_record(plan: Plan, folder: RunFolder, graph: Graph, earlier: RunRecord | None) -> RunRecord:
    settings = plan.model.settings
    model = plan.task.describe() | plan.model.spec.describe() | plan.encodings.entry()
    model[UNDIRECTED] = [name for name, edges in graph.edge_sets.items() if edges.undirected]
    if "positive" in model and not earlier:
        log.info(f"the positive class is {model['positive']!r}: f1, ap and probability are its own (see --positive)")
    kind, values = "node" if settings.task == "regression" else settings.task, msgspec.json.encode(settings)
    return RunRecord(
        kind, folder.describe_store(graph), msgspec.json.decode(values), earlier.model if earlier else model
    )


def restore_scaling(model: torch.nn.Module, run: DistributedRun) -> None:
    """Ahead of the other weights, since a strategy scales its features as it starts."""
    checkpoint = run.folder.read_checkpoint() if run.is_main else None
    saved = {name: array for name, array in checkpoint.weights.items() if "scaler" in name} if checkpoint else {}
    if saved := run.ranks.broadcast_arrays(saved if run.is_main else None):
        model.load_state_dict({name: torch.tensor(array) for name, array in saved.items()}, strict=False)


def started(plan: Plan, resources: Resources, hardware: Hardware) -> Trainer:
    trainer = make_trainer(plan, resources, hardware)
    with hardware.in_use():
        trainer.start()
    return trainer


def run_loop(trainer: Trainer, run: DistributedRun, profile: bool, schedule: Schedule | None = None) -> LoopResult:
    schedule, folder, ranks = (
        schedule or Schedule.of(trainer.model.settings, trainer.steps_per_epoch),
        run.folder,
        run.ranks,
    )
    with recording(ranks, folder.path / PROFILE if profile else None) as recorder:
        trainer.record_with(recorder)
        loop = Loop(trainer, schedule, folder, ranks, recorder)
        if checkpoint := run.take_checkpoint(sharded=trainer.sharded_state):
            loop.restore(checkpoint)
        del checkpoint
        outcome = loop.run()
    trainer.stop()
    return outcome


def _flags(request: _Request) -> dict[str, object]:
    """Those on which the ranks must agree. Paths, threads and sizes may differ from one machine to the next."""
    flags = {name: value for name, value in request.given.items() if name != "epochs_given"}
    flags |= {"preset": request.preset, "resume": request.resume, "profile": request.profile}
    flags |= {"mode": request.hardware_request.mode, "precision": request.hardware_request.precision}
    memory = {"whether --memory is given": request.resources.memory is not None}
    return {f"--{name.replace('_', '-')}": value for name, value in flags.items()} | memory


def _resumed_settings(
    folder: RunFolder, record: RunRecord, graph: Graph, preset: str | None, given: dict[str, Any]
) -> GnnSettings:
    stored = make_settings(record.settings)
    find_model(stored.model, folder.path)
    own_model_values(given | {"model": stored.model})  # It refuses more epochs for an estimator.
    values = {} if preset is None else preset_values(preset)
    given = with_fanout(given, record.settings | values)
    if given.get("task") == record.model["kind"] == "regression":  # Of edges, it was recorded as --task edge.
        given["task"] = stored.task
    if "as_of" in given:
        given["as_of"] = own_name(graph, stored.node_type or "", given["as_of"])
    adapted = *MAY_CHANGE_ON_RESUME, "model", "fanout", "dropout"  # The data may have moved these off the preset's.
    given = {key: value for key, value in values.items() if key not in adapted} | given
    # A run that reached its --max-steps has nothing to resume unless that limit goes.
    lifted = {"max_steps": None} if record.results.get("steps", 0) == stored.max_steps else {}
    wanted = make_settings(record.settings | lifted | given)
    for name in given:
        if name not in MAY_CHANGE_ON_RESUME and getattr(wanted, name) != getattr(stored, name):
            unset = "evaluation" if name == "evaluate" else f"no --{name.replace('_', '-')}"
            before, now = (as_flags({name: getattr(side, name)}) or unset for side in (stored, wanted))
            raise InputError(
                f"{folder.path}: was started with {before}, and cannot resume with {now}. "
                "Leave the flag out, or start a new run."
            )
    return wanted


def _final_metrics(trainer: Trainer, folder: RunFolder) -> dict[str, Any]:
    begun = time.perf_counter()
    scratch = folder.path if folder.path.is_dir() else Path(tempfile.gettempdir())  # The run may be on rank 0's disk.
    options = trainer.inference_options(scratch)
    if isinstance(trainer.model, StackModel) and not options.memory:
        options = options._replace(memory=_training_footprint(trainer.model, trainer.source, scratch))
    scores = trainer.task.evaluate(trainer.model, trainer.source, trainer.task.held_out, options)
    metrics = {f"{split}_{name}": value for split in scores for name, value in scores[split].items()}
    return metrics | {"eval_seconds": time.perf_counter() - begun}


def _training_footprint(model: StackModel, source: GraphSource, scratch: Path) -> int | None:
    """A job that was given memory for its training must not be killed in its test, so the test takes no more.

    None, for inference's own default, where the disk has no room for the rest.
    """
    graph, ranks = source.graph, source.ranks
    widest = max(model.settings.hidden, model.spec.outputs, model.spec.nodes[NODE].features)
    here = ranks.local_size / ranks.size  # this machine's share of the work
    if not graph.path or shutil.disk_usage(scratch).free < 6 * 4 * widest * graph.num_nodes * here:
        return None
    held = int(size_of(graph) * (here if source.is_collective else 1))
    return min(max(1 << 30, held, 64 * graph.num_nodes * ranks.local_size), machine_memory() // 2)
