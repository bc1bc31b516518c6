"""`train`: from a store to a run folder."""

import logging
import shutil
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec

from graphmill.gnn.defaults import choose_settings
from graphmill.gnn.graph_source import check_feature_count, check_same_graph, open_graph, size_of
from graphmill.gnn.history_task import HistoryTask
from graphmill.gnn.layerwise import plan_slabs
from graphmill.gnn.node_task import NodeTask, read_target
from graphmill.gnn.settings import (
    HISTORY_MODELS,
    MAY_CHANGE_ON_RESUME,
    Settings,
    as_flags,
    given_values,
    make_settings,
    preset_values,
    with_fanout,
)
from graphmill.gnn.targets import Target
from graphmill.runtime.gradient_steps import GradientSteps
from graphmill.runtime.loop import Loop, Outcome, Schedule
from graphmill.runtime.ranks import MAX_RANKS, Ranks, lead
from graphmill.runtime.run_folder import PROFILE, Record, RunFolder
from graphmill.runtime.trace import NO_RECORDER, Recorder
from graphmill.sampling.rows import feature_table
from graphmill.store import Graph
from graphmill.store.sharing import SharedGraph
from graphmill.support.errors import InputError
from graphmill.support.memory import machine_memory, parse_size

HELD_OUT = ("valid", "test")

log = logging.getLogger("graphmill")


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
    num_workers: int = 0,
    procs: int = 1,
    memory: int | str | None = None,
    profile: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train a node classifier on a store, as `graphmill gnn train` does, and return what its `--json` prints.

    `settings` are that command's flags, such as `model="gcn"`, `fanout=[10, 10]` or `evaluate=False`.
    With `graph_name`, `store` is None.
    """
    folder, given = RunFolder(Path(out)), given_values(settings)
    budget = parse_size(memory) if isinstance(memory, str) else memory
    if not 1 <= procs <= MAX_RANKS:
        raise InputError(f"{procs} processes cannot be used. Give a number from 1 to {MAX_RANKS}.")
    resuming = resume and folder.exists()
    if not resuming:
        folder.check_free(force)
    graph = open_graph(store, graph_name, dataset)
    check_feature_count(graph, num_feats)
    target, features = read_target(graph, ["train"]), feature_table(graph)
    if resuming:
        record = folder.read_record()
        check_same_graph(folder, record, graph)
        chosen = _resumed_settings(folder, record, preset, given)
    else:
        chosen = choose_settings(graph, target, preset, given)
    if chosen.evaluate:
        read_target(graph, HELD_OUT)
    model = {"kind": target.kind, "features": features.shape[1], "classes": target.names.tolist()}
    earlier = record.results if resuming else {}
    record = Record("node", folder.describe_store(graph), msgspec.to_builtins(chosen), model)
    task = make_task(graph, target, chosen, num_workers, budget)
    if budget and chosen.evaluate:
        plan_slabs(task.stack, graph, budget, False)  # Too small a budget is refused now, not after the training.

    with folder.writing():
        if not resuming:
            folder.check_free(force)
            folder.clear()
        checkpoint = folder.read_checkpoint()
        folder.write_record(record)
        if resume:
            log.info(
                f"resuming after step {checkpoint.position.step:,}" if checkpoint else "no checkpoint yet: starting"
            )
        follower = ["-m", "graphmill.gnn.follower", str(folder.path.resolve()), str(num_workers), str(int(profile))]
        follower += [graph.notice.name] if isinstance(graph, SharedGraph) else []
        with lead(procs, follower) as ranks:
            outcome = run_rank(task, folder, ranks, profile)
        results = _results(outcome, earlier) | {
            f"{split}_{name}": None for split in HELD_OUT for name in target.metrics
        }
        if chosen.evaluate:
            results |= _final_metrics(task, budget, folder)
        record.status, record.results = "finished", results
        folder.write_record(record)
    return {"run": str(folder.path), **results, "settings": record.settings}


def make_task(graph: Graph, target: Target, settings: Settings, workers: int, memory: int | None = None) -> NodeTask:
    return (HistoryTask if settings.model in HISTORY_MODELS else NodeTask)(graph, target, settings, workers, memory)


def run_rank(task: NodeTask, folder: RunFolder, ranks: Ranks, profile: bool) -> Outcome:
    """This process's part of the training, from the folder's checkpoint if it has one."""
    settings = task.settings
    epochs = settings.epochs
    if settings.max_steps and not settings.epochs_given:
        epochs = max(epochs, -(-settings.max_steps // task.steps_per_epoch))
    schedule = Schedule(epochs, settings.max_steps, settings.patience)
    with Recorder(folder.path / PROFILE, ranks.rank, ranks.size) if profile else nullcontext(NO_RECORDER) as recorder:
        task.join(ranks, recorder)
        loop = Loop(GradientSteps(task, settings.seed, ranks, recorder), schedule, folder, ranks, recorder)
        if checkpoint := folder.read_checkpoint():
            loop.restore(checkpoint)
        return loop.run()


def _resumed_settings(folder: RunFolder, record: Record, preset: str | None, given: dict[str, Any]) -> Settings:
    stored = make_settings(record.settings)
    values = {} if preset is None else preset_values(preset)
    given = with_fanout(given, record.settings | values)
    given = {key: value for key, value in values.items() if key not in MAY_CHANGE_ON_RESUME} | given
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


def _results(outcome: Outcome, earlier: dict[str, Any]) -> dict[str, Any]:
    position = outcome.position
    return {
        "mode": "cpu-cpu",
        "steps": position.step,
        "epochs": len(position.epochs),
        "best_epoch": position.best_epoch,
        "ended_by": outcome.ended_by,
        "loss": position.loss_sum / position.examples if position.examples else position.epochs[-1]["loss"],
        "step_ms": outcome.step_ms or earlier.get("step_ms"),
        "train_seconds": position.seconds,
        "eval_seconds": None,
    }


def _final_metrics(task: NodeTask, memory: int | None, folder: RunFolder) -> dict[str, Any]:
    started = time.perf_counter()
    scores = task.score_exactly(HELD_OUT, memory or _training_footprint(task, folder), folder.path)
    metrics = {f"{split}_{name}": value for split in HELD_OUT for name, value in scores[split].items()}
    return metrics | {"eval_seconds": time.perf_counter() - started}


def _training_footprint(task: NodeTask, folder: RunFolder) -> int | None:
    """A job that was given memory for its training must not be killed in its test, so the test takes no more.

    None, for inference's own default, where the disk has no room for the rest.
    """
    widest = max(task.settings.hidden, task.target.classes, feature_table(task.graph).shape[1])
    if not task.graph.path or shutil.disk_usage(folder.path).free < 6 * 4 * widest * task.graph.num_nodes:
        return None
    return min(max(1 << 30, size_of(task.graph), 64 * task.graph.num_nodes), machine_memory() // 2)
