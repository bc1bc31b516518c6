"""Spans on one rank's clock, and the step table that follows from them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from graphmill.profile.numerics import covered_until
from graphmill.profile.tables import Ints, Mask, Steps, Timings, floats, ints


class Spans(Struct):
    name: list[str]
    start: Ints  # ns
    end: Ints
    thread: Ints

    @classmethod
    def of(cls, name: list[str], start_us: Any, length_us: Any, thread: Any) -> "Spans":
        """Spans in the order given, from a Chrome trace's fields."""
        start = nanoseconds(start_us)
        return cls(name, start, start + np.maximum(nanoseconds(length_us), 0), ints(thread))

    @classmethod
    def join(cls, *parts: "Spans") -> "Spans":
        arrays = zip(*((part.start, part.end, part.thread) for part in parts), strict=True)
        return cls([name for part in parts for name in part.name], *map(np.concatenate, arrays))

    def __len__(self) -> int:
        return len(self.name)

    def take(self, which: "Ints | Mask") -> "Spans":
        names = [self.name[index] for index in np.arange(len(self))[which].tolist()]
        return Spans(names, self.start[which], self.end[which], self.thread[which])

    def matching(self, accept: Callable[[str], object]) -> Mask:
        accepted = {name for name in set(self.name) if accept(name)}
        return np.array([name in accepted for name in self.name], bool)

    def named(self, accept: Callable[[str], object]) -> "Spans":
        return self.take(self.matching(accept))

    def in_order(self) -> "Spans":
        return self.take(np.argsort(self.start, kind="stable"))

    def enclosing(self, time: Ints, thread: Ints) -> Ints:
        """For each moment on a thread, the index of the span that holds it, or -1. The spans must not nest."""
        found = np.full(len(time), -1)
        for value in set(self.thread.tolist()):
            mine = np.flatnonzero(self.thread == value)
            mine = mine[np.argsort(self.start[mine], kind="stable")]
            last = mine[np.maximum(np.searchsorted(self.start[mine], time, "right") - 1, 0)]
            inside = (thread == value) & (self.start[last] <= time) & (time <= self.end[last])
            found[inside] = last[inside]
        return found

    def own_time(self) -> Ints:
        """Each span's length less that of the spans directly inside it on its thread."""
        own, end, thread = (self.end - self.start).tolist(), self.end.tolist(), self.thread.tolist()
        open_spans: list[int] = []
        order = np.lexsort((-self.end, self.start, self.thread))
        for index, start in zip(order.tolist(), self.start[order].tolist(), strict=True):
            while open_spans and (thread[open_spans[-1]] != thread[index] or end[open_spans[-1]] <= start):
                open_spans.pop()
            if open_spans:
                own[open_spans[-1]] -= min(end[index], end[open_spans[-1]]) - start
            open_spans.append(index)
        return np.maximum(ints(own), 0)

    def timings(self, ns: "Ints | None" = None) -> Timings:
        return Timings.of(((name,) for name in self.name), self.end - self.start if ns is None else ns)


def nanoseconds(microseconds: Any) -> Ints:
    """Exact for times since the epoch too, which a double cannot hold in ns."""
    fraction, whole = np.modf(floats(microseconds))
    return ints(ints(whole) * 1000 + ints(np.rint(fraction * 1000)))


def step_at(step_starts: Ints, times: Ints) -> Ints:
    """The step that each moment falls in. What precedes the first step counts towards it."""
    return np.maximum(np.searchsorted(step_starts, times, "right") - 1, 0)


def step_table(
    labels: list[str], starts: Ints, compute: Spans, comm: Spans, other: Spans, whole: Spans, waits: Spans | None = None
) -> Steps:
    """Cut the time that `whole` spans at the steps' `starts`, so that the steps add up to it, and measure each.

    In `waits` the loop waits for its batch. That costs time only while there is neither compute nor communication.
    """
    if not len(whole):
        return Steps()
    first, last = whole.start.min(), whole.end.max()
    edges = np.concatenate([[first], np.clip(starts[1:], first, last), [last]])

    def covered(*parts: Spans) -> Ints:
        start, end = np.concatenate([part.start for part in parts]), np.concatenate([part.end for part in parts])
        return np.diff(covered_until(start, end, edges))

    length, computing, communicating, either = np.diff(edges), covered(compute), covered(comm), covered(compute, comm)
    exposed = either - computing
    receiving = covered(comm.named(lambda name: name.startswith(("hcom_receive", "recv"))))
    times = [computing, exposed, communicating - exposed, communicating, length - either, length - receiving, receiving]
    times += [exposed - receiving, np.zeros_like(length)]
    busy, input = covered(compute, comm, other), None
    if waits is not None:
        idle = covered(compute, comm, other, waits) - busy
        input = np.stack([covered(compute, comm, waits) - either - idle, idle], axis=1) / 1e3
    return Steps(labels or [""], np.stack(times, axis=1) / 1e3, (busy - either) / 1e3, input)
