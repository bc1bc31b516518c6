"""Traces of torch.profiler (Kineto): CUDA or ROCm with NCCL, or CPU with Gloo."""

import re
from collections import Counter
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import Path
from sys import intern

import numpy as np
from msgspec.structs import replace

from graphmill.profile.numerics import covered_until
from graphmill.profile.readers.capture import Capture, FaultLog, UnreadableFile
from graphmill.profile.readers.kineto_events import DeviceWork, Events
from graphmill.profile.readers.kineto_input import gaps, is_loader, loader_events
from graphmill.profile.readers.timeline import Spans, step_at, step_table
from graphmill.profile.readers.timestamps import describe_lost, have_valid_times
from graphmill.profile.tables import Annotation, Collectives, Group, Ints, Overview, Timings, ints, kind_of

UNNAMED_GROUP = "unnamed"
_STEP = re.compile(r"ProfilerStep#(\d{1,18})$")
_P2P = ("send", "recv", "recvAnySource", "coalesced")


class KinetoTrace(Capture):
    source = "Kineto"

    def __init__(self, path: Path, events: Events, faults: FaultLog) -> None:
        if events.repairs:
            faults.repaired(path, events.repairs, lossless=True)
        events, self._lost_calls = _without_lost_times(path, events, faults)
        self.path, self._events = path, events
        in_name = re.search(r"rank[-_]?(\d{1,6})(?!\d)", f"{path.name} {path.parent.name}", re.IGNORECASE)
        self.rank = events.info.rank if events.info.rank >= 0 else int(in_name[1]) if in_name else 0
        self._steps = events.annotations.named(_STEP.match).in_order()
        self._labels = [name.partition("#")[2] for name in self._steps.name]
        self._gloo = events.annotations.named(lambda name: name.startswith("gloo:"))
        self._device = [events.compute, events.communication, events.copies]
        self._on_device = any(len(work.spans) for work in self._device)
        spans = events.annotations, events.runtime, events.ops, *(work.spans for work in self._device)
        self.taken = (events.base_ns + min(int(part.start.min()) for part in spans if len(part)),)

    def overview(self) -> Overview:
        events, (comm, collectives) = self._events, self._collectives()
        if self._on_device:
            compute, starts, other = events.compute.spans, self._device_step_starts(), events.copies.spans
            whole = Spans.join(compute, comm, other)
        else:
            (compute, other), starts = self._cpu_work(), self._steps.start
            whole = Spans.join(events.ops, events.annotations)
        waits = self._input if len(self._input) else None
        declared = events.info.pg_config if isinstance(events.info.pg_config, list) else []
        return Overview(
            step_table(self._labels, starts, compute, comm, other, whole, waits),
            collectives,
            groups={
                group.pg_name: Group(group.pg_name, group.pg_desc, tuple(sorted(group.ranks))) for group in declared
            },
            world_size=events.info.world_size,
            host=events.host,
            on_device=self._on_device,
            input_from=Counter(waits.name).most_common(1)[0][0] if waits else "",
        )

    def runtime_calls(self) -> Timings:
        return self._events.runtime.timings()

    def kernels(self) -> Timings:
        if not self._on_device:
            ops = self._cpu_operators()
            return Timings.of(((name, "cpu", name, "N/A") for name in ops.name), ops.own_time())
        spans = self._events.compute.spans
        labels = zip(spans.name, self._events.shapes, strict=True)
        return Timings.of(((_short(name), "kernel", name, shapes) for name, shapes in labels), spans.end - spans.start)

    def collective_calls(self) -> Timings:
        calls = self._collectives()[1]
        return Timings.of(zip(map(kind_of, calls.name), calls.name, calls.group, strict=True), calls.end - calls.start)

    def annotations(self) -> list[Annotation]:
        """The device's duration runs from the first to the last work that was launched inside the annotation."""
        marked = self._events.annotations.named(lambda name: not _STEP.match(name)).in_order()
        work = Spans.join(*(launched.spans for launched in self._device))
        call = np.concatenate([launched.call for launched in self._device])
        work, launch = work.take(call >= 0), self._events.runtime.start[call[call >= 0]]
        order = np.argsort(launch)  # Any thread counts: a backward pass launches from the autograd engine's own.
        work, launch = work.take(order), launch[order]
        firsts, lasts = np.searchsorted(launch, marked.start).tolist(), np.searchsorted(launch, marked.end).tolist()
        steps, host = self._step_labels(marked.start), (marked.end - marked.start).tolist()
        return [
            Annotation(name, int(step or 0), ns, ns, int(work.end[a:b].max() - work.start[a:b].min()) if a < b else 0)
            for name, step, ns, a, b in zip(marked.name, steps, host, firsts, lasts, strict=True)
        ]

    def host_work(self) -> Timings:
        marked = self._events.annotations
        own = Spans.join(marked, self._events.ops).own_time()[: len(marked)]
        own = np.where(marked.matching(is_loader), marked.end - marked.start, own)  # Its operators are no compute.
        keep = marked.matching(lambda name: not name.startswith(("ProfilerStep#", "gloo:", "nccl:")))
        return marked.take(keep).timings(own[keep])

    @cached_property
    def _input(self) -> Spans:
        """When the loop waits for its batch."""
        events = self._events
        if len(found := loader_events(events.annotations, self._steps)) or not len(self._steps):
            return found
        if self._on_device:
            start = end = np.concatenate([*map(self._launch_times, (events.compute, events.communication))])
        else:
            work = Spans.join(events.ops, self._gloo)
            start, end = work.start, work.end
        return gaps(events.annotations, self._steps, start, end)

    def _cpu_work(self) -> tuple[Spans, Spans]:
        """The model's operators, and the loader's."""
        ops, waits = self._cpu_operators(), self._input
        until = (covered_until(waits.start, waits.end, times) for times in (ops.start, ops.start + 1))
        loading = (np.subtract(*until) < 0) & np.isin(ops.thread, waits.thread)
        return ops.take(~loading), ops.take(loading)

    def _cpu_operators(self) -> Spans:
        ops = self._events.ops.named(lambda name: not name.startswith(("c10d::", "record_param_comms")))
        return ops.take(self._gloo.enclosing(ops.start, ops.thread) < 0)

    def _launch_times(self, work: DeviceWork) -> Ints:
        times = work.spans.start.copy()
        times[work.call >= 0] = self._events.runtime.start[work.call[work.call >= 0]]
        return times

    def _device_step_starts(self) -> Ints:
        """The device lags the host, so its step begins with the first work that the host's step launched."""
        starts = np.full(max(len(self._steps), 1), np.iinfo(np.int64).max)
        for work in self._device:
            np.minimum.at(starts, step_at(self._steps.start, self._launch_times(work)), work.spans.start)
        return ints(np.minimum.accumulate(starts[::-1])[::-1])

    def _step_labels(self, times: Ints) -> list[str]:
        labels = self._labels or [""]
        return [labels[step] for step in step_at(self._steps.start, times).tolist()]

    def _collectives(self) -> tuple[Spans, Collectives]:
        """Traces do not number their collectives, so the n-th of a kind in a step and group is taken as the same."""
        kernels = self._events.communication
        described = [
            _describe(name, *said) for name, said in zip(kernels.spans.name, self._events.collective, strict=True)
        ]
        described += [(name.removeprefix("gloo:"), UNNAMED_GROUP) for name in self._gloo.name]
        launch = np.concatenate([self._launch_times(kernels), self._gloo.start])
        described += [(kind, group) for kind, group, _ in self._lost_calls]
        launch = np.append(launch, ints([time for *_, time in self._lost_calls]))
        order = np.argsort(launch, kind="stable")
        steps = self._step_labels(launch[order])
        kinds, groups = [described[i][0] for i in order.tolist()], [intern(described[i][1]) for i in order.tolist()]
        seen: Counter[tuple[str, str, str]] = Counter()
        names = []
        for kind, group, step in zip(kinds, groups, steps, strict=True):
            series = "p2p" if kind in _P2P else kind, group, step
            names.append(intern(f"{kind}__{group}_{step}_{seen[series]}"))
            seen[series] += 1
        p2p = np.array([kind in _P2P for kind in kinds], bool)
        timed = order < len(order) - len(self._lost_calls)
        spans = Spans.join(kernels.spans, self._gloo).take(order[timed])
        groups, steps, spans.name = (list(compress(column, timed.tolist())) for column in (groups, steps, names))
        return spans, Collectives(groups, steps, spans.name, p2p[timed], spans.start, spans.end)


def _without_lost_times(path: Path, events: Events, faults: FaultLog) -> tuple[Events, list[tuple[str, str, int]]]:
    """Also the kind, group and time of the collectives that are left out, if any time of theirs is known. They keep
    their places in the count, or each later one would be matched with another rank's previous one."""
    device = events.compute, events.copies, events.communication
    parts = [events.annotations, events.runtime, events.ops, *(work.spans for work in device)]
    every, steps = Spans.join(*parts), events.annotations.named(_STEP.match)
    valid = have_valid_times(every.start, every.end, (steps.start, steps.end))
    if valid.all():
        return events, []
    lost = every.take(~valid)
    cause = describe_lost(len(lost), lost.name[0])
    if not valid.any():
        raise UnreadableFile(path, cause)
    faults.repaired(path, cause)
    annotations, runtime, ops, *on_device = np.split(valid, np.cumsum([*map(len, parts)])[:-1])
    new_call = np.append(np.where(runtime, np.cumsum(runtime) - 1, -1), -1)
    compute, copies, communication = (
        DeviceWork(work.spans.take(kept), new_call[work.call[kept]])
        for work, kept in zip(device, on_device, strict=True)
    )
    first, last, lost_calls = every.start[valid].min(), every.end[valid].max(), []
    for at in np.flatnonzero(~on_device[2]).tolist():
        spans, call = events.communication.spans, events.communication.call[at]
        times = [*events.runtime.start[call : call + 1], spans.start[at], spans.end[at]]
        if known := [int(time) for time in times if first <= time <= last]:
            lost_calls.append((*_describe(spans.name[at], *events.collective[at]), known[0]))
    kept = replace(
        events,
        annotations=events.annotations.take(annotations),
        runtime=events.runtime.take(runtime),
        ops=events.ops.take(ops),
        compute=compute,
        shapes=list(compress(events.shapes, on_device[0])),
        copies=copies,
        communication=communication,
        collective=list(compress(events.collective, on_device[2])),
    )
    return kept, lost_calls


def _describe(kernel: str, kind: str, group: str) -> tuple[str, str]:
    """A collective's kind and group, where the trace may lack either."""
    if not kind:
        found = re.search(r"Kernel_([A-Za-z]+)", kernel)
        kind = found[1].lower() if found else "collective"
    return kind, group or UNNAMED_GROUP


@lru_cache(maxsize=4096)
def _short(kernel: str) -> str:
    """A C++ kernel's name without its return type, template arguments and parameters."""
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name, maxsplit=1)[0].strip() or kernel
