"""Before a run starts: its settings, from flags, presets, earlier runs and defaults; and whether it fits."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from graphmill.kernels.cpu.simd import NARROW_PAYS
from graphmill.models.kge.embeddings import table_shapes
from graphmill.models.kge.scores.base import ScoreFunction
from graphmill.models.kge.scores.registry import PROBE, built_in, score_name
from graphmill.runtime.hardware import HardwareRequest
from graphmill.runtime.modes import FULL, NARROW
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.settings.kge import MAY_CHANGE_ON_RESUME, KgeSettings, as_flags, make_settings
from graphmill.settings.kge_presets import preset_values
from graphmill.sources.triples import KnowledgeGraph
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory
from graphmill.support.threads import thread_count
from graphmill.training.kge.defaults import BORROWED_NEGATIVES, PATIENCE, choose_settings
from graphmill.training.kge.run_files import TASK, read_record
from graphmill.training.kge.trial_runs import can_tune, tune_regularization

_SHAPES_THE_TABLES = ("model", "dim", "relation_dim", "reciprocal")

log = logging.getLogger("graphmill")


class TrainRequest(Struct):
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
    cache: int | None = None
    hardware_request: HardwareRequest = HardwareRequest()


def plan(folder: RunFolder, graph: KnowledgeGraph, request: TrainRequest, record: RunRecord | None) -> RunRecord:
    """The record that the run starts with. `record` is its earlier one, if it is resumed."""
    if record:
        if record.store.digest != graph.graph.digest:
            folder.open_store(record.store, request.store)
        record.settings = msgspec.to_builtins(_resumed_settings(folder, record, request))
        if PROBE not in record.model and score_name(request.score) not in (None, record.model["score"]):
            log.warning(f"{folder.path}: was started with the score function {record.model['score']}")
        record.store = folder.describe_store(graph.graph)
        return record
    inherited = _inherited_settings(request.warm_start, request) if request.warm_start else {}
    preset = preset_values(request.preset, request.given.get("model", inherited.get("model"))) if request.preset else {}
    chosen = _overridden(preset, request.given)
    settings = choose_settings(graph, chosen, inherited)
    _check_step_memory(graph, settings)
    # Whoever sets the length of a run does not expect others before it.
    wants_trials = not (inherited or chosen.keys() & {"regularization", "epochs", "max_steps"})
    started = time.perf_counter()
    if wants_trials and can_tune(graph, settings):
        folder_for_tables = table_folder(built_in(settings), graph, request.table_dir, request.out)
        asked = request.hardware_request.precision
        narrow = asked == NARROW or (NARROW_PAYS and asked != FULL)
        settings = tune_regularization(graph, settings, folder_for_tables, narrow)
    model: dict[str, Any] = {
        "entities": graph.entities,
        "relations": graph.relations,
        "score": score_name(request.score),
    }
    model["trial_seconds"] = round(time.perf_counter() - started, 1)
    model["warm_start"] = request.warm_start and str(request.warm_start.resolve())
    return RunRecord(TASK, folder.describe_store(graph.graph), msgspec.to_builtins(settings), model)


def _overridden(preset: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A flag also takes the place of the preset's values that went with its own."""
    if given.keys() & {"negatives", "typed_negatives"}:
        preset = {name: value for name, value in preset.items() if name not in BORROWED_NEGATIVES}
    return preset | ({"decay_epochs": given["epochs"]} if preset and "epochs" in given else {}) | given


def _resumed_settings(folder: RunFolder, record: RunRecord, request: TrainRequest) -> KgeSettings:
    stored, given = make_settings(record.settings), request.given
    if request.preset is not None:
        preset = preset_values(request.preset, given.get("model", stored.model))
        given = {name: value for name, value in preset.items() if name not in MAY_CHANGE_ON_RESUME} | given
    _require_same(folder.path, "resume", record.settings, given, given.keys() - MAY_CHANGE_ON_RESUME)
    implied: dict[str, Any] = {}
    if record.results.get("steps", 0) == stored.max_steps:  # It has nothing to resume unless that limit goes.
        implied = {"max_steps": None, "patience": stored.patience or PATIENCE * (not stored.epochs_given)}
    if given.keys() & {"epochs", "max_steps", "patience"}:
        implied |= {"patience": 0, "stop_on_plateau": False} | ({"epochs_given": False} if "max_steps" in given else {})
    settings = make_settings(record.settings | implied | given)
    if "epochs" in given and 0 < settings.decay_epochs < settings.epochs:
        log.warning(
            f"the learning rate is near 0 from epoch {settings.decay_epochs:g} on. "
            f"To learn more after that, add --decay-epochs {settings.epochs}."
        )
    return settings


def _inherited_settings(run: Path, request: TrainRequest) -> dict[str, Any]:
    if run.resolve() == request.out.resolve():
        raise InputError(f"{run}: a warm start cannot replace the run that it starts from. Choose another --out.")
    theirs = read_record(RunFolder(run)).settings
    given = (preset_values(request.preset, theirs["model"]) if request.preset else {}) | request.given
    _require_same(run, "give a warm start", theirs, given, given.keys() & _SHAPES_THE_TABLES)
    return theirs


def _require_same(run: Path, action: str, stored: dict[str, Any], given: dict[str, Any], names: set[str]) -> None:
    for name in sorted(names & stored.keys()):
        if given[name] != stored[name]:
            before, now = (as_flags({name: side[name]}) or f"no {name.replace('_', ' ')}" for side in (stored, given))
            raise InputError(
                f"{run}: was started with {before}, and cannot {action} with {now}. Leave the flag out, or start anew."
            )


def _check_step_memory(graph: KnowledgeGraph, settings: KgeSettings) -> None:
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


def table_folder(model: ScoreFunction, graph: KnowledgeGraph, given: Path | None, beside: Path) -> Path | None:
    """Where the tables are mapped files. None, if they are not to be and fit in memory."""
    size = sum(4 * count * width for count, width in table_shapes(model, graph.entities, graph.relations).values())
    if given is None and size / graph.ranks.size > 0.85 * machine_memory() / graph.ranks.local_size:
        given = beside.resolve().parent
        log.warning(f"the tables take {format_size(size)}, more than fits in memory, so they are files in {given}")
    return given
