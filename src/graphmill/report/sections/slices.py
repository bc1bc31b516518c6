"""A stream, slice by slice."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphmill.pages.blocks import Html, figures, folded, legend, quiet, table
from graphmill.pages.charts import lines, stacked_bars
from graphmill.report.experiment import Experiment
from graphmill.report.sections.common import Shown, cell, keys_for, line, run_legend, seconds, union
from graphmill.report.streams import metric_names, slice_stages

MAX_METRICS, MAX_BARS, MAX_ROWS = 24, 200, 200

Entry = dict[str, Any]


def by_slice(experiments: Shown) -> Html:
    streams = {key: experiment for key, experiment in experiments.items() if experiment.slices}
    if not streams:
        return ""
    labels = union([entry["label"] for entry in experiment.slices] for experiment in streams.values())
    if len(streams) > 1:
        labels.sort(key=lambda label: (len(label), label))
    places = {label: at for at, label in enumerate(labels)}

    def chart(title: str, value: Callable[[Entry], Any], from_zero: bool = False) -> Html:
        drawn = []
        for key, experiment in streams.items():
            x = [places[entry["label"]] for entry in experiment.slices]
            held = [
                at for at, entry in zip(x, experiment.slices, strict=True) if entry.get("held_back") and not from_zero
            ]
            drawn.append(line(key, x, [*map(value, experiment.slices)], held))
        return lines(title, "slice", drawn, names=labels, from_zero=from_zero)

    def metric(name: str) -> Callable[[Entry], Any]:
        return lambda entry: entry["metrics"].get(name)

    metrics = union(metric_names(experiment.slices) for experiment in streams.values())
    charts = {name: chart(name, metric(name)) for name in metrics[:MAX_METRICS]}
    sizes: dict[str, Callable[[Entry], Any]] = {
        "Examples": lambda entry: entry["examples"],
        "Examples a second": lambda entry: entry["examples"] / (entry["seconds"].get("total") or math.nan),
        "Rows of the embedding tables": lambda entry: entry.get("rows") or None,
        "Seconds from ready to done": lambda entry: entry.get("lag_seconds"),
    }
    charts |= {title: chart(title, value, from_zero=True) for title, value in sizes.items()}
    is_held = any(entry.get("held_back") for experiment in streams.values() for entry in experiment.slices)
    content = quiet("A ring marks a slice whose model the gate held back.") * is_held
    content += quiet(f"The first {MAX_METRICS} of {len(metrics):,} metrics.") * (len(metrics) > MAX_METRICS)
    content += run_legend(streams, experiments) + figures(charts)
    stages = union(experiment.stages for experiment in experiments.values())
    return content + "".join(
        _times(experiment, stages) + _table(experiment, metrics[:6]) for experiment in streams.values()
    )


def _times(experiment: Experiment, all_stages: list[str]) -> Html:
    if not experiment.stages:
        return ""
    block, keys = math.ceil(len(experiment.slices) / MAX_BARS), keys_for(all_stages)
    stages, firsts = [*map(slice_stages, experiment.slices)], np.arange(0, len(experiment.slices), block)
    counts = np.diff(firsts, append=len(stages))
    parts = {
        keys[name]: np.add.reduceat([one.get(name, 0) for one in stages], firsts) / counts for name in experiment.stages
    }
    note = f"The time of each slice of {experiment.name}" + (f", as the mean of {block} a bar." if block > 1 else ".")
    labels = [experiment.slices[first]["label"] for first in firsts]
    return quiet(note) + legend(parts) + stacked_bars(labels, "slice", parts, {}, seconds)


def _table(experiment: Experiment, metrics: list[str]) -> Html:
    rows = [["Slice", "Examples", *metrics, "Version", "Note"]]
    for entry in reversed(experiment.slices[-MAX_ROWS:]):
        notes = [f"held back: {entry['held_back']}"] if entry.get("held_back") else []
        notes += [f"set aside: {why}" for why in entry.get("set_aside", ())]
        values = entry["examples"], *map(entry["metrics"].get, metrics), entry.get("versions") or None
        rows.append([entry["label"], *map(cell, values), "; ".join(notes)])
    return folded(f"The last {len(rows) - 1} slices of {experiment.name}, as a table", table(rows))
