"""A study's curves as a log for TensorBoard, written with that package."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

from graphmill.report.study import Study

FILE = "events.out.tfevents.graphmill"


def event_log(study: Study) -> bytes:
    """Its clock starts at 0, so TensorBoard's relative time is the seconds of training."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    content = io.BytesIO()
    writer = RecordWriter(content)
    writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for step, seconds, scalars in sorted(_scalars(study), key=lambda event: event[0]):
        event = Event(step=step, wall_time=seconds)
        for tag, value in scalars.items():
            if value is not None and math.isfinite(value):
                event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())
    return content.getvalue()


def _scalars(study: Study) -> Iterator[tuple[int, float, Mapping[str, Any]]]:
    for lap in study.laps:
        yield lap.step, lap.at, {"train/loss": lap.loss, "train/examples_per_second": lap.rate}
    for line in study.rounds:
        step = int(line.get("step") or 0)
        valid = {name.replace("_", "/", 1): value for name, value in line.items() if name.startswith("valid_")}
        yield (
            step,
            float(study.seconds_at(step)),
            {"train/epoch": line.get("epoch"), "train/epoch_loss": line.get("loss"), **valid},
        )
    clock = 0.0
    for number, entry in enumerate(study.slices, 1):
        clock += entry["seconds"].get("total", 0)
        scalars = {f"{part}/{name}": value for part in ("metrics", "seconds") for name, value in entry[part].items()}
        yield (
            number,
            clock,
            scalars | {f"slice/{name}": entry.get(name) for name in ("examples", "rows", "edges", "lag_seconds")},
        )
