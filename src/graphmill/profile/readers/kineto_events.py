"""A Kineto trace's JSON, reduced to arrays that take a few percent of its size."""

import re
from collections import defaultdict
from pathlib import Path
from sys import intern
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Raw, Struct, field

from graphmill.profile.readers.capture import MAX_RANK, UnreadableFile
from graphmill.profile.readers.files import MAX_US, Content, decode_json
from graphmill.profile.readers.timeline import Spans
from graphmill.profile.readers.timestamps import MAX_GAP_NS
from graphmill.profile.tables import Floats, Ints, floats, ints

# Category -> role. The capitalised names are those of PyTorch before 1.12.
_ROLES = {
    **dict.fromkeys(["cpu_op", "Operator"], "op"),
    **dict.fromkeys(["user_annotation"], "annotation"),
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "xpu_runtime", "privateuse1_runtime", "Runtime"], "runtime"),
    **dict.fromkeys(["kernel", "Kernel"], "kernel"),
    **dict.fromkeys(["gpu_memcpy", "gpu_memset", "Memcpy", "Memset"], "copy"),
}
_ANNOTATION = ("ProfilerStep#", "nccl:", "gloo:", "enumerate(Data")  # Older traces file these under operators.
_COMMUNICATION = re.compile(r"(void )?(nccl|rccl|msccl).*Kernel")
_NOT_COMPUTE = re.compile("Memcpy|Memset|Sync")


class _Args(Struct, gc=False, frozen=True):
    correlation: Annotated[int, Meta(ge=-1, le=2**63 - 1)] = -1
    external_id: int | None = field(name="External id", default=None)
    collective: Any = field(name="Collective name", default="")
    group: Any = field(name="Process Group Name", default="")
    shapes: Raw = field(name="Input Dims", default=Raw())


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: _Args = _Args()


class ProcessGroup(Struct):
    pg_name: str = ""
    pg_desc: str = ""
    ranks: list[int] = []


class DistributedInfo(Struct):
    rank: Annotated[int, Meta(le=MAX_RANK)] = -1
    world_size: int = 0
    pg_config: list[ProcessGroup] | dict[str, Any] = []


class _Trace(Struct):
    traceEvents: list[_Event]
    distributedInfo: DistributedInfo | None = None
    baseTimeNanoseconds: Annotated[int, Meta(ge=0, le=4 * 10**18)] = 0
    host_name: str = ""


class DeviceWork(Struct):
    """Device work, and the runtime call that launched each piece (-1 if the trace lacks it)."""

    spans: Spans
    call: Ints


class Events(Struct):
    info: DistributedInfo
    host: str
    base_ns: int
    annotations: Spans
    runtime: Spans
    ops: Spans  # kept only for a trace without device work
    compute: DeviceWork
    shapes: list[str]  # of each compute kernel's inputs
    copies: DeviceWork
    communication: DeviceWork
    collective: list[tuple[str, str]]  # of each communication kernel: its kind and its group, or ""
    repairs: str  # what was wrong with the JSON, if anything

    def share_names(self) -> None:
        """Keep one copy of each name, as `parse` does, after the events came from another process."""
        self.shapes = list(map(intern, self.shapes))
        for spans in self.annotations, self.runtime, self.ops, self.compute.spans, self.copies.spans:
            spans.name = list(map(intern, spans.name))


def parse(path: Path, content: Content, anchors: list[object] | None = None) -> Events:
    """`anchors` receives a thin sample of the decoded objects. While those live, Python keeps the memory around them
    for the next file, where it would otherwise hand it back and fault it in again: a fifth of the time."""
    repairs = ""

    def repaired(text: str) -> str:
        from graphmill.profile.readers.kineto_json import repair

        nonlocal repairs
        text, repairs = repair(text)
        return text

    if re.match(rb"\s*\[", content):
        trace = _Trace(decode_json(path, content, list[_Event], repaired))
    else:
        trace = decode_json(path, content, _Trace, repaired)
    if anchors is not None:
        anchors[:] = [event.ts for event in trace.traceEvents[::256]]
    found = _by_role(trace.traceEvents)
    if not any(found.values()):
        raise UnreadableFile(path, "holds no operators, kernels or annotations of torch.profiler")
    threads: dict[object, int] = defaultdict(lambda: len(threads))

    def spans(events: list[Any]) -> Spans:
        names = [intern(event.name) for event in events]
        start, length = _bounded([e.ts for e in events]), _bounded([e.dur for e in events])
        length[length < -MAX_GAP_NS / 1e3] = MAX_US  # Its end was lost. A length of -1 is an unfinished event's.
        return Spans.of(names, start, length, [threads[e.tid] for e in events])

    call_of = {event.args.correlation: index for index, event in enumerate(found["runtime"])} | {-1: -1}

    def launched(events: list[Any]) -> DeviceWork:
        return DeviceWork(spans(events), ints([call_of.get(event.args.correlation, -1) for event in events]))

    runtime, communication = spans(found["runtime"]), launched(found["communication"])
    # Kernels of older PyTorch versions do not describe their collective. The host's spans around the launch do.
    collective = [(str(event.args.collective), str(event.args.group)) for event in found["communication"]]
    described = [event for event in found["op"] if event.name == "record_param_comms"]
    for hosts in described, [event for event in found["annotation"] if event.name.startswith("nccl:")]:
        known = np.flatnonzero(communication.call >= 0)
        calls = communication.call[known]
        around = spans(hosts).enclosing(runtime.start[calls], runtime.thread[calls])
        for kernel, index in zip(known[around >= 0].tolist(), around[around >= 0].tolist(), strict=True):
            (kind, group), host = collective[kernel], hosts[index]
            named = str(host.args.collective) or host.name.partition(":")[2]
            collective[kernel] = kind or named, group or str(host.args.group)
    on_device = found["kernel"] or found["communication"] or found["copy"]
    return Events(
        trace.distributedInfo or DistributedInfo(),
        trace.host_name,
        trace.baseTimeNanoseconds,
        spans(found["annotation"]),
        runtime,
        spans([] if on_device else found["op"]),
        launched(found["kernel"]),
        _shapes(found["kernel"], found["op"]),
        launched(found["copy"]),
        communication,
        collective,
        repairs,
    )


def _bounded(microseconds: list[float]) -> Floats:
    """A lost time may have wrapped round 2^64. It stays impossible, but fits 64 bits of ns."""
    return np.fmax(np.fmin(floats(microseconds), MAX_US), -MAX_US)


def _by_role(events: list[_Event]) -> dict[str, list[Any]]:
    by_category: dict[str | None, list[_Event]] = defaultdict(list)
    for event in events:
        if event.dur is not None:
            by_category[event.cat].append(event)
    found: dict[str, list[Any]] = defaultdict(list)
    for category, role in _ROLES.items():
        found[role] += [e for e in by_category[category] if e.ph == "X" and e.name and e.ts is not None]
    if not found["annotation"]:
        found["annotation"] = [event for event in found["op"] if event.name.startswith(_ANNOTATION)]
        found["op"] = [event for event in found["op"] if not event.name.startswith(_ANNOTATION)]
    kernels = found.pop("kernel", [])
    role_of = {
        name: "communication" if _COMMUNICATION.match(name) else "copy" if _NOT_COMPUTE.search(name) else "kernel"
        for name in {event.name for event in kernels}
    }
    for event in kernels:
        found[role_of[event.name]].append(event)
    return found


def _shapes(kernels: list[Any], ops: list[Any]) -> list[str]:
    # A kernel's external id names its operator, except in older traces, where it repeats the correlation.
    owners = [e.args.external_id if e.args.external_id != e.args.correlation else None for e in kernels]
    wanted = set(owners) - {None}
    shapes = {
        op.args.external_id: intern("".join(bytes(op.args.shapes).decode(errors="replace").split()))
        for op in (ops if wanted else ())
        if op.args.external_id in wanted
    }
    return [shapes.get(owner) or "N/A" for owner in owners]
