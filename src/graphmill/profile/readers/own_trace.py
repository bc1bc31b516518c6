"""The traces that graphmill's own `--profile` records (see `graphmill.runtime.trace`)."""

import re
from pathlib import Path
from sys import intern
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from graphmill.profile.readers.capture import MAX_RANK, Capture, FaultLog, UnreadableFile
from graphmill.profile.readers.files import Content, Microseconds, decode_json
from graphmill.profile.readers.timeline import Spans, step_at, step_table
from graphmill.profile.tables import Annotation, Collectives, Group, Overview, Timings
from graphmill.support.errors import InputError

FORMAT, VERSION = "graphmill-trace", 1
_GROUP = "world"
_BETWEEN_STEPS = ("evaluate", "save")


class _Args(Struct, gc=False):
    step: int = 0
    edges: float | None = None
    # The first event's:
    format: Any = ""
    version: int = 0
    rank: Annotated[int, Meta(ge=0, le=MAX_RANK)] = 0
    ranks: Annotated[int, Meta(le=MAX_RANK)] = 1
    host: str = ""
    epoch_ns: Annotated[int, Meta(ge=0, le=4 * 10**18)] = 0


class _Event(Struct, gc=False):
    name: str
    ph: str
    tid: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    ts: Microseconds = 0
    dur: Microseconds = 0
    args: _Args | None = None


class OwnTrace(Capture):
    source = "graphmill"

    def __init__(self, path: Path, content: Content, faults: FaultLog) -> None:
        self.path = path
        content = bytes(content)
        if content.startswith(b'[{"name":') and not re.search(rb"}\s*]\s*$", content[-64:]):
            content = content[: max(content.rfind(b",\n"), 0)] + b"]"  # The last line may be half written.
            faults.report(path, "ends early, as after a kill or while the run goes on", "It is read up to there.")
        events = decode_json(path, content, list[_Event])
        header = events[0].args if events else None
        if not header or header.format != FORMAT:
            raise UnreadableFile(path, f"does not begin with the header of a {FORMAT} file")
        if header.version > VERSION:
            raise InputError(
                f"{path}: has format version {header.version}, and this graphmill reads up to {VERSION}. "
                "Upgrade graphmill."
            )
        self._header, self.rank, self.taken = header, header.rank, (header.epoch_ns,)
        events = sorted((event for event in events if event.ph == "X"), key=lambda event: event.ts)
        names = [intern(event.name) for event in events]
        spans = self._spans = Spans.of(names, [e.ts for e in events], [e.dur for e in events], [e.tid for e in events])
        spans.start, spans.end = spans.start + header.epoch_ns, spans.end + header.epoch_ns
        steps = [event.args or _Args() for event in events if event.name == "step"]
        if not steps:
            raise UnreadableFile(path, "holds no finished step")
        self._labels = [str(args.step) for args in steps]
        self._edges = [args.edges for args in steps if args.edges is not None]
        self._steps = _only(spans, "step")
        # What a killed run did after its last whole step belongs to no step.
        self._loop = spans.take(
            (spans.thread == self._steps.thread[0])
            & ((spans.start < self._steps.end[-1]) | spans.matching(_BETWEEN_STEPS.__contains__))
        )

    def overview(self) -> Overview:
        loop, header, pauses = self._loop, self._header, _only(self._loop, *_BETWEEN_STEPS)
        other = _only(loop, "sample", "fetch", *_BETWEEN_STEPS)
        # Evaluation samples too, and the first step loads the kernels. Neither says anything about a training step.
        spans, warm = self._spans, self._steps.start[min(1, len(self._steps) - 1)]
        training = spans.take((pauses.enclosing(spans.start, spans.thread) < 0) & (spans.start >= warm))
        compute, exchange, waits = (_only(loop, name) for name in ("compute", "exchange", "wait"))
        return Overview(
            step_table(self._labels, self._steps.start, compute, exchange, other, loop, waits),
            self._collectives(),
            groups={_GROUP: Group(_GROUP, "dp", tuple(range(header.ranks)))},
            world_size=header.ranks,
            host=header.host,
            on_device=False,
            pauses=(pauses.start, pauses.end),
            input_from="wait",
            phases=Spans.join(training, pauses).timings().total_us(),
            edges_per_step=sum(self._edges) / len(self._edges) if self._edges else None,
        )

    def kernels(self) -> Timings:
        spans = _only(self._loop, "compute")
        return Timings.of([("compute", "host", "compute", "N/A")] * len(spans), spans.end - spans.start)

    def collective_calls(self) -> Timings:
        calls = self._collectives()
        return Timings.of((("exchange", name, _GROUP) for name in calls.name), calls.end - calls.start)

    def annotations(self) -> list[Annotation]:
        spans = self._spans
        steps, lengths = step_at(self._steps.start, spans.start).tolist(), (spans.end - spans.start).tolist()
        rows = zip(spans.name, steps, lengths, strict=True)
        return [Annotation(name, int(self._labels[step]), ns, ns, 0) for name, step, ns in rows]

    def host_work(self) -> Timings:
        keep = self._loop.matching(lambda name: name not in ("step", "compute", "exchange"))
        return self._loop.take(keep).timings(self._loop.own_time()[keep])

    def _collectives(self) -> Collectives:
        spans = _only(self._loop, "exchange")
        step = step_at(self._steps.start, spans.start)
        labels = [self._labels[index] for index in step.tolist()]
        serials = (np.arange(len(step)) - np.searchsorted(step, step)).tolist()
        names = [f"exchange__{label}_{serial}" for label, serial in zip(labels, serials, strict=True)]
        return Collectives([_GROUP] * len(names), labels, names, np.zeros(len(names), bool), spans.start, spans.end)


def _only(spans: Spans, *names: str) -> Spans:
    return spans.named(names.__contains__)
