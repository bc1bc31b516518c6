"""Ascend captures exported as CSV and JSON."""

import re
from collections.abc import Iterator
from pathlib import Path
from sys import intern
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct, field

from graphmill.profile.readers.ascend import AscendCapture
from graphmill.profile.readers.capture import UnreadableFile
from graphmill.profile.readers.files import Amount, Microseconds, read_csv, read_json
from graphmill.profile.readers.timeline import nanoseconds
from graphmill.profile.tables import STEP_COLUMNS, Collectives, Link, Overview, Steps, Timings, floats, ints

STEPS, CALLS, MATRIX = "step_trace_time.csv", "communication.json", "communication_matrix.json"
TIME_INFO, BANDWIDTH_INFO = "Communication Time Info", "Communication Bandwidth Info"

_Entry = TypeVar("_Entry")


class TimeInfo(Struct, gc=False):
    start: Microseconds = field(name="Start Timestamp(us)", default=0)
    elapsed: Amount = field(name="Elapse Time(ms)", default=0)
    transit: Amount = field(name="Transit Time(ms)", default=0)
    wait: Amount = field(name="Wait Time(ms)", default=0)
    synchronization: Amount = field(name="Synchronization Time(ms)", default=0)
    idle: Amount = field(name="Idle Time(ms)", default=0)


class Transit(Struct, gc=False):
    megabytes: Amount = field(name="Transit Size(MB)", default=0)
    milliseconds: Amount = field(name="Transit Time(ms)", default=0)


class Call(Struct, gc=False):
    times: TimeInfo = field(name=TIME_INFO)


class _Link(Transit, gc=False):
    transport: str = field(name="Transport Type", default="")
    sample: str = field(name="Op Name", default="")


def operations(tree: dict[str, dict[str, dict[str, _Entry]]]) -> Iterator[tuple[str, bool, str, str, _Entry]]:
    """(step, is p2p, name, group, entry) of each operation in a communication file, less its own totals."""
    for step, kinds in tree.items():
        for kind, entries in kinds.items():
            for key, entry in entries.items():
                if not key.startswith("Total"):
                    name, _, group = key.partition("@")
                    yield step, kind == "p2p", intern(name), intern(group), entry


class AscendText(AscendCapture):
    source = "Ascend text"

    def overview(self) -> Overview:
        overview = self._metadata()
        with self.faults.skipping():
            overview.steps = _steps(self.output / STEPS)
        if (self.output / CALLS).exists():
            with self.faults.skipping():
                overview.collectives = self._timed(self.output / CALLS, _collectives(self.output / CALLS))
        if (self.output / MATRIX).exists():
            with self.faults.skipping():
                overview.links = _links(self.output / MATRIX)
        return overview

    def kernels(self) -> Timings:
        path = self.output / "kernel_details.csv"
        if not path.exists():
            return Timings()
        labels = ("Type", "Accelerator Core", "Name", "Input Shapes")
        rows = read_csv(path, labels, ["Duration(us)"], optional=("Type", "Accelerator Core", "Input Shapes"))
        rows = [row for row in rows if row[1] not in ("HCCL", "COMMUNICATION") and not row[2].startswith("hcom_")]
        kernels = Timings.of((tuple(row[:4]) for row in rows), nanoseconds([row[4] for row in rows]))
        return self._measured(path, kernels)


def _steps(path: Path) -> Steps:
    if not path.exists():
        raise UnreadableFile(path, "is missing (run the profiler's own `analyse` step on this folder)")
    headers = list(STEP_COLUMNS.values())
    rows = read_csv(path, ["Step"], headers, optional=headers[5:])
    if not rows:
        raise UnreadableFile(path, "has no rows")
    labels = [re.sub(r"\.0+$", "", row[0]) for row in rows]  # A spreadsheet may write step 50 as 50.0.
    return Steps(labels, floats([row[1:] for row in rows]), np.zeros(len(rows)))


def _collectives(path: Path) -> Collectives:
    calls: list[Any] = list(operations(read_json(path, dict[str, dict[str, dict[str, Call]]])))
    if not calls:
        return Collectives()
    steps, p2p, names, groups, entries = map(list, zip(*calls, strict=True))
    labels = {step: intern(step.removeprefix("step")) for step in set(steps)}
    start = nanoseconds([entry.times.start for entry in entries])
    elapsed, wait = ints(np.rint(floats([(entry.times.elapsed, entry.times.wait) for entry in entries]).T * 1e6))
    return Collectives(groups, [labels[step] for step in steps], names, np.array(p2p), start, start + elapsed, wait)


def _links(path: Path) -> list[Link]:
    links = []
    for step, p2p, op, group, ends in operations(read_json(path, dict[str, dict[str, dict[str, dict[str, _Link]]]])):
        for key, link in ends.items():
            src, _, dst = key.partition("-")
            if src.isdecimal() and dst.isdecimal() and len(key) < 30:
                transit = intern(link.transport), link.megabytes, link.milliseconds, intern(link.sample)
                links.append(Link(step, p2p, op, group, int(src), int(dst), *transit))
    return links
