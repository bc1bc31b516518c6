"""`train`: from a store to a run folder."""

import logging
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import asdict

from graphmill.inference.layerwise import room_for_layers
from graphmill.ingest.encoding import Encodings, store_encodings
from graphmill.ingest.recoding import with_encodings
from graphmill.models.gnn.network import ModelSpec
from graphmill.partition import PartitionedGraph
from graphmill.prediction.gnn.runs import UNDIRECTED, blueprint_of
from graphmill.runtime.distributed_run import DistributedRun
from graphmill.runtime.hardware import Hardware, HardwareRequest, choose_hardware
from graphmill.runtime.loop import Loop, LoopResult, Schedule
from graphmill.runtime.ranks import TIMEOUT, Ranks, run_job
from graphmill.runtime.ranks.traces import recording
from graphmill.runtime.run_folder import PROFILE, RunFolder, RunRecord
from graphmill.settings.gnn import (
    MAY_CHANGE_ON_RESUME,
    MEAN_MODELS,
    Settings,
    as_flags,
    given_values,
    make_settings,
    with_fanout,
)
from graphmill.settings.gnn_presets import preset_values
from graphmill.sources.opening import (
    MemoryLimit,
    check_feature_count,
    check_same_graph,
    describe_data,
    hold,
    open_graph,
    size_of,
)
from graphmill.store import LABEL, Graph, SparseMatrix
from graphmill.strategies.gnn.gpu import DeviceNodeTask
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes, machine_memory, resident_memory
from graphmill.tasks.base import NetworkTask
from graphmill.tasks.examples.as_of import own_name
from graphmill.tasks.examples.labels import read_target
from graphmill.tasks.examples.visibility import Visibility
from graphmill.tasks.link_evaluation import link_metrics
from graphmill.tasks.supervised import NodeTask, Resources
from graphmill.training.gnn.defaults import choose_settings
from graphmill.training.gnn.gpu_needs import training_needs
from graphmill.training.gnn.planning import Plan, check_edge_columns
from graphmill.training.gnn.routing import needs_network, say_what_is_unused, suits_partition, with_usual_task
from graphmill.training.gnn.strategy import node_task_type

HELD_OUT = ("valid", "test")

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
    request = _Request(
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


def _train(ranks: Ranks, request: _Request) -> dict[str, Any]:
    """Every rank runs this. Rank 0 alone reads and writes the run's folder."""
    ranks.require_equal(_flags(request))
    run = DistributedRun(RunFolder(request.out), ranks, resume=request.resume, force=request.force)
    folder, earlier = run.folder, run.earlier_record(None)
    if earlier and earlier.task == "kge":
        raise InputError(f"{folder.path}: is a run of `graphmill kge train`. Use `graphmill kge` on it.")
    graph = open_graph(request.store, request.graph_name, request.dataset)
    ranks.require_equal({"their data": describe_data(graph)})
    limit = MemoryLimit(request.resources.memory, request.resources.cache, request.resources.direct_io)
    resumed, peak_before = None, resident_memory().peak
    if earlier:
        check_same_graph(folder, earlier, graph)
        resumed = _resumed_settings(folder, earlier, graph, request.preset, request.given)
    if (resumed.model if resumed else request.given.get("model")) not in MEAN_MODELS:  # They keep as much in means.
        graph = limit.apply(graph, ranks)
    if earlier and not isinstance(graph, PartitionedGraph):
        graph = with_encodings(graph, Encodings.of(earlier.model))
    given = request.given if earlier else with_usual_task(graph, request.given)
    spec = blueprint_of(earlier) if earlier else None
    task: NodeTask | NetworkTask
    if spec or (not earlier and needs_network(graph, given)):
        task, model = _network_task(graph, ranks, request, given, (resumed, spec) if resumed and spec else None)
    else:
        task, model = _node_task(graph, ranks, request, given, resumed)
    chosen = task.settings
    if chosen.norm == "batch" and ranks.size > 1:
        raise InputError("--norm batch: each rank would normalise its share of a batch apart. Use --norm layer.")
    if task.target:
        task.target.name_positive(chosen.positive)
        model |= task.target.describe()
    if "positive" in model and not earlier:
        log.info(f"the positive class is {model['positive']!r}: f1, ap and probability are its own (see --positive)")
    model[UNDIRECTED] = [name for name, edges in graph.edge_sets.items() if edges.undirected]
    model = earlier.model if earlier else model
    kind = "node" if chosen.task == "regression" else chosen.task
    record = RunRecord(kind, folder.describe_store(graph), msgspec.json.decode(msgspec.json.encode(chosen)), model)
    ranks.require_equal({"the settings that they chose": as_flags(record.settings)})
    if earlier:
        _restore_scaling(task.model, run)
    else:
        say_what_is_unused(graph, chosen)
    task = _started(task, request.resources)

    with run.writing(record), task.hardware.in_use():
        if isinstance(task, NetworkTask) and run.is_main and task.learned_types:
            from graphmill.sources.ids import write_row_ids  # It loads Arrow, which training does without.

            write_row_ids(folder, graph, task.learned_types)
        outcome = _run_loop(task, run, request.profile)
        epochs = {"epochs": len(outcome.position.epochs), "best_epoch": outcome.position.best_epoch}
        results = outcome.results(earlier) | epochs | {"eval_seconds": None, "ranks": ranks.size}
        results |= task.traffic() | task.hardware.results()
        results |= {"positive": model["positive"]} if "positive" in model else {}
        names = task.target.metrics if task.target else link_metrics(chosen.top_k)
        results |= {f"{split}_{name}": None for split in HELD_OUT for name in (*names, "accuracy")}
        if chosen.evaluate:
            results |= _final_metrics(task, folder)
        run.finish(record, results | (task.report() if isinstance(task, NetworkTask) else {}))
    limit.warn_if_passed(peak_before)
    return {"run": str(folder.path), **record.results, "settings": record.settings}


def _node_task(
    graph: Graph, ranks: Ranks, request: _Request, given: dict[str, Any], resumed: Settings | None
) -> tuple[NodeTask, dict[str, Any]]:
    """The task, and what its run records of the model."""
    regression = (resumed.task if resumed else given["task"]) == "regression"
    target = read_target(graph, ["train"], regression=regression)
    graph = graph if resumed else Visibility(labelled=graph.node_type(None)).encoded(graph)
    shard, resources = hold(graph, ranks), request.resources
    check_feature_count(graph, shard.features.shape[1], request.num_feats)
    room = room_for_layers(graph, resources.memory, ranks.local_size)
    chosen = resumed or choose_settings(shard, target, request.preset, given, room)
    if chosen.evaluate:
        read_target(graph, HELD_OUT)
    task: NodeTask
    if (hardware := _choose_hardware(graph, chosen, False, ranks, request.hardware_request)).on_gpu:
        task = DeviceNodeTask(shard, target, chosen, resources, hardware)
    else:
        task = node_task_type(shard, chosen)(shard, target, chosen, resources)
    check_edge_columns(graph, chosen)
    if resources.memory and chosen.evaluate:
        task.inference.check_memory(resources.memory)  # Too small a budget is refused now, not after the training.
    sparse = {"sparse": True} if isinstance(shard.features, SparseMatrix) else {}
    return task, target.describe() | {"features": shard.features.shape[1]} | sparse | store_encodings(graph).entry()


def _network_task(
    graph: Graph, ranks: Ranks, request: _Request, given: dict[str, Any], settled: tuple[Settings, ModelSpec] | None
) -> tuple[NetworkTask, dict[str, Any]]:
    shard = None
    if isinstance(graph, PartitionedGraph):
        if LABEL not in graph.columns or not suits_partition(asdict(settled[0]) if settled else given):
            raise InputError(
                f"{graph.name}: is a partition, which only trains on the labels of nodes, without rgcn, --weighted or "
                "--temporal. Use its store."
            )
        shard = hold(graph, ranks)
    task, model = Plan(graph, request.preset, given, settled, shard).make(ranks, request.resources)
    check_feature_count(graph, max(kind.features for kind in task.network.spec.nodes.values()), request.num_feats)
    task.use(_choose_hardware(task.graph, task.settings, True, ranks, request.hardware_request))
    return task, model


def _choose_hardware(
    graph: Graph, settings: Settings, is_network: bool, ranks: Ranks, hardware_request: HardwareRequest
) -> Hardware:
    needs = partial(training_needs, graph, settings, is_network, ranks.size)
    return choose_hardware(hardware_request, ranks, needs, settings.batch_size)


def _restore_scaling(model: torch.nn.Module, run: DistributedRun) -> None:
    """Ahead of the other weights, since a task scales its features as it starts."""
    checkpoint = run.folder.read_checkpoint() if run.is_main else None
    saved = {name: array for name, array in checkpoint.weights.items() if "scaler" in name} if checkpoint else {}
    if saved := run.ranks.broadcast_arrays(saved if run.is_main else None):
        model.load_state_dict({name: torch.tensor(array) for name, array in saved.items()}, strict=False)


def _started(task: NodeTask | NetworkTask, resources: Resources) -> NodeTask | NetworkTask:
    try:
        with task.hardware.in_use():
            task.start()
    except Exception as error:
        if not (isinstance(task, DeviceNodeTask) and task.hardware.falls_back_to_cpu(error, task.ranks)):
            raise
        task.stop()
        return NodeTask(task.shard, task.target, task.settings, resources)
    return task


def _flags(request: _Request) -> dict[str, object]:
    """Those on which the ranks must agree. Paths, threads and sizes may differ from one machine to the next."""
    flags = {name: value for name, value in request.given.items() if name != "epochs_given"}
    flags |= {"preset": request.preset, "resume": request.resume, "profile": request.profile}
    flags |= {"mode": request.hardware_request.mode, "precision": request.hardware_request.precision}
    memory = {"whether --memory is given": request.resources.memory is not None}
    return {f"--{name.replace('_', '-')}": value for name, value in flags.items()} | memory


def _run_loop(task: NodeTask | NetworkTask, run: DistributedRun, profile: bool) -> LoopResult:
    schedule, folder, ranks = Schedule.of(task.settings, task.steps_per_epoch), run.folder, run.ranks
    with recording(ranks, folder.path / PROFILE if profile else None) as recorder:
        task.recorder = recorder
        steps = task.steps()
        loop = Loop(steps, schedule, folder, ranks, recorder)
        if checkpoint := run.take_checkpoint(sharded=steps.sharded_state):
            loop.restore(checkpoint)
        del checkpoint
        outcome = loop.run()
    task.stop()
    return outcome


def _resumed_settings(
    folder: RunFolder, record: RunRecord, graph: Graph, preset: str | None, given: dict[str, Any]
) -> Settings:
    stored = make_settings(record.settings)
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


def _final_metrics(task: NodeTask | NetworkTask, folder: RunFolder) -> dict[str, Any]:
    started = time.perf_counter()
    scratch = folder.path if folder.path.is_dir() else Path(tempfile.gettempdir())  # The run may be on rank 0's disk.
    if isinstance(task, NodeTask):
        scores = task.score_exactly(HELD_OUT, task.room_for_layers() or _training_footprint(task, scratch), scratch)
    else:
        scores = task.score(
            HELD_OUT[:1] if task.settings.task == "embed" else HELD_OUT, task.room_for_layers(), scratch
        )
    metrics = {f"{split}_{name}": value for split in scores for name, value in scores[split].items()}
    return metrics | {"eval_seconds": time.perf_counter() - started}


def _training_footprint(task: NodeTask, scratch: Path) -> int | None:
    """A job that was given memory for its training must not be killed in its test, so the test takes no more.

    None, for inference's own default, where the disk has no room for the rest.
    """
    graph, ranks = task.graph, task.ranks
    widest = max(task.settings.hidden, task.target.classes, task.shard.features.shape[1])
    here = ranks.local_size / ranks.size  # this machine's share of the work
    if not graph.path or shutil.disk_usage(scratch).free < 6 * 4 * widest * graph.num_nodes * here:
        return None
    held = int(size_of(graph) * (here if task.shard.is_partition else 1))
    return min(max(1 << 30, held, 64 * graph.num_nodes * ranks.local_size), machine_memory() // 2)
