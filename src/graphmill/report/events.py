"""An experiment's curves as a log for TensorBoard, written with that package."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

from graphmill.report.experiment import Experiment

FILE = "events.out.tfevents.graphmill"


def event_log(experiment: Experiment) -> bytes:
    """Its clock starts at 0, so TensorBoard's relative time is the seconds of training."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    content = io.BytesIO()
    writer = RecordWriter(content)
    writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for step, seconds, scalars in sorted(_scalars(experiment), key=lambda event: event[0]):
        event = Event(step=step, wall_time=seconds)
        for tag, value in scalars.items():
            if value is not None and math.isfinite(value):
                event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())
    return content.getvalue()


def _scalars(experiment: Experiment) -> Iterator[tuple[int, float, Mapping[str, Any]]]:
    for interval in experiment.intervals:
        yield interval.step, interval.at, {"train/loss": interval.loss, "train/examples_per_second": interval.rate}
    for line in experiment.rounds:
        step = int(line.get("step") or 0)
        valid = {name.replace("_", "/", 1): value for name, value in line.items() if name.startswith("valid_")}
        yield (
            step,
            float(experiment.seconds_at(step)),
            {"train/epoch": line.get("epoch"), "train/epoch_loss": line.get("loss"), **valid},
        )
    clock = 0.0
    for number, entry in enumerate(experiment.slices, 1):
        clock += entry["seconds"].get("total", 0)
        scalars = {f"{part}/{name}": value for part in ("metrics", "seconds") for name, value in entry[part].items()}
        yield (
            number,
            clock,
            scalars | {f"slice/{name}": entry.get(name) for name in ("examples", "rows", "edges", "lag_seconds")},
        )
