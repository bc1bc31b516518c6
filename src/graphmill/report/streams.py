"""A stream's folder, while its trainer runs or after."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from graphmill.report.experiment import (
    NEXT_SLICE,
    EmbeddingMap,
    Experiment,
    HeldOutSet,
    Outcome,
    ReportOptions,
    sample_of,
)
from graphmill.report.projection import map_sample, project
from graphmill.stream.ledger import LogEntry
from graphmill.stream.summary import summarise_stream
from graphmill.stream.versions import OpenVersion, slice_end

MAIN_METRICS = "mrr", "auc", "accuracy", "mae", "rmse"  # A stream goes by the first that it has.
_LEAST_SLICES = 3  # for an interval


def read_stream(name: str, path: Path, options: ReportOptions) -> Experiment:
    facts = summarise_stream(path)
    slices = [*filter(_is_whole, facts["slices"])]
    summary: dict[str, Any] = {"task": "stream", "status": facts["state"], "version": facts["version"]}
    if options.version is None:
        summary |= {total.replace("_", " "): count for total, count in facts["totals"].items()}
    else:
        pinned = OpenVersion.read(path, options.version)
        ledger, summary["version"] = pinned.ledger, options.version
        slices = [entry for entry in slices if ledger.interval.start(entry["index"]) < slice_end(ledger, pinned.entry)]
    experiment = Experiment(name, path, summary, {}, slices=slices)
    for metric in metric_names(slices):
        values = [entry["metrics"][metric] for entry in slices if entry["metrics"].get(metric) is not None]
        experiment.scores[f"{metric}, mean over slices"] = sum(values) / len(values) if values else None
    experiment.held_out = HeldOutSet(
        {"questions": "stream", "slices": [(one["label"], one["examples"]) for one in slices]}
    )
    experiment.outcome = _against_baselines(slices)
    for entry in slices:
        for stage, seconds in slice_stages(entry).items():
            experiment.stages[stage] = experiment.stages.get(stage, 0.0) + seconds
    if not options.quick:
        with experiment.optional("The map is"):
            _add_model(experiment, options)
    return experiment


def _against_baselines(slices: list[dict[str, Any]]) -> Outcome | None:
    """The means over the slices, where those have the latest one's baselines, such as `most_popular_mrr`."""
    names: list[str] = next(([*one["metrics"]] for one in reversed(slices) if one["metrics"].keys() & MAIN_METRICS), [])
    rivals = {one: [name for name in names if name.endswith(f"_{one}")] for one in MAIN_METRICS if one in names}
    if not (metric := next((one for one in rivals if rivals[one]), None)):
        return None
    table = np.array([[entry["metrics"].get(name) for name in (metric, *rivals[metric])] for entry in slices], float)
    if not len(table := table[~np.isnan(table).any(axis=1)]):
        return None
    own, *others = table.mean(axis=0).tolist()
    reach = 1.96 * float(table[:, 0].std(ddof=1)) / len(table) ** 0.5 if len(table) >= _LEAST_SLICES else None
    baselines = {
        name.removesuffix(f"_{metric}"): {metric: mean} for name, mean in zip(rivals[metric], others, strict=True)
    }
    return Outcome(
        NEXT_SLICE, metric, {metric: own}, None if reach is None else [own - reach, own + reach], {**baselines}
    )


def metric_names(slices: list[dict[str, Any]]) -> list[str]:
    """In the order of the latest slice: the first has no model to evaluate."""
    return list(dict.fromkeys(name for entry in reversed(slices) for name in entry["metrics"]))


def slice_stages(entry: dict[str, Any]) -> dict[str, float]:
    """A slice is read while the one before is learned, so its `total` does not include that."""
    stages = Counter(entry["seconds"])
    stages["other"] += stages.pop("total", 0) - sum(seconds for name, seconds in stages.items() if name != "read")
    return {"read, meanwhile" if name == "read" else name: seconds for name, seconds in (+stages).items()}


def _is_whole(entry: dict[str, Any]) -> bool:
    """Like the log's reader, a report passes over a line that someone has damaged."""
    try:
        msgspec.convert(entry, LogEntry)
    except msgspec.ValidationError:
        return False
    return "metrics" in entry and "seconds" in entry


def _add_model(experiment: Experiment, options: ReportOptions) -> None:
    from graphmill.stream.executors.learner import SETTINGS
    from graphmill.stream.subscriber import Subscriber

    model = Subscriber(experiment.path, version=options.version).model
    experiment.settings = model.notes.get(SETTINGS) or {}
    experiment.summary = {"task": "stream", "model": experiment.settings.get("model")} | experiment.summary
    tables = [table for table in model.tables if not table.startswith("rules.")]  # Those hold no embeddings.
    tables.sort(key=lambda table: (table != "entities", -model.rows(table).size))
    if tables and len(ids := model.ids(tables[0])) and model.rows(tables[0]).shape[1] > 1:
        chosen = ids.argsort()[map_sample(len(ids), options.seed)]  # The rows lie in no fixed order.
        what = sample_of(len(chosen), len(ids), f"{tables[0]} of version {model.version}")
        experiment.map = EmbeddingMap(what, project(model.rows(tables[0])[chosen]), ids[chosen].tolist())
