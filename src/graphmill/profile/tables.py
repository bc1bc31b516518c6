"""The common tables: what every reader makes of one rank, and all that recipes and the diagnosis see of it."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np
from msgspec import Struct, field

Ints: TypeAlias = "np.ndarray[Any, np.dtype[np.int64]]"
Floats: TypeAlias = "np.ndarray[Any, np.dtype[np.float64]]"
Mask: TypeAlias = "np.ndarray[Any, np.dtype[np.bool_]]"

# The columns of Ascend's step table, in us: the name in a database, and the header in a CSV file.
STEP_COLUMNS = {
    "computing": "Computing",
    "communication_not_overlapped": "Communication(Not Overlapped)",
    "overlapped": "Overlapped",
    "communication": "Communication",
    "free": "Free",
    "stage": "Stage",
    "bubble": "Bubble",
    "communication_not_overlapped_and_exclude_receive": "Communication(Not Overlapped and Exclude Receive)",
    "preparing": "Preparing",
}


_Key = TypeVar("_Key")


def ints(values: Any = ()) -> Ints:
    return np.asarray(values, np.int64)


def floats(values: Any = ()) -> Floats:
    return np.asarray(values, np.float64)


def numbered(keys: Iterable[_Key]) -> tuple[list[_Key], Ints]:
    """The distinct keys in order of first appearance, and each key's place among them. No Python runs per key."""
    codes: dict[_Key, int] = defaultdict(itertools.count().__next__)
    code = np.fromiter(map(codes.__getitem__, keys), np.int64)
    return list(codes), code


class Steps(Struct):
    label: list[str] = []  # "" where the capture marks no steps
    times: Floats = field(default_factory=lambda: np.zeros((0, len(STEP_COLUMNS))))  # [step, STEP_COLUMNS]
    other: Floats = field(default_factory=floats)  # the part of "free" that holds other work, such as copies
    # [step, 2]: of the other work and of the rest of "free", what went to waiting for the batch; None if unknown
    input: "Floats | None" = None


class Collectives(Struct):
    """Communication calls. Two ranks' calls are the same operation if group, step and name agree."""

    group: list[str] = []
    step: list[str] = []
    name: list[str] = []  # kind__serial, as in hcom_allReduce__586_0_1
    p2p: Mask = field(default_factory=lambda: np.zeros(0, bool))
    start: Ints = field(default_factory=ints)  # ns, on this rank's clock
    end: Ints = field(default_factory=ints)
    reported_wait: "Ints | None" = None  # ns, where the profiler measured it


class Link(Struct, gc=False):
    """A row of Ascend's communication matrix. `op` is like allreduce-top1 or allreduce-total."""

    step: str
    p2p: bool
    op: str
    group: str
    src: int  # Local to the group as read; global once `Topology.links` has mapped it.
    dst: int
    transport: str
    megabytes: float
    milliseconds: float
    sample: str  # the call that a -top1 or like row was taken from


class Group(Struct, frozen=True):
    """A process group as the job declared it."""

    id: str = ""
    label: str = ""  # dp, pp, ...
    ranks: tuple[int, ...] = ()


class Overview(Struct):
    """What the diagnosis needs of one rank."""

    steps: Steps = field(default_factory=Steps)
    collectives: Collectives = field(default_factory=Collectives)
    links: list[Link] = []
    groups: dict[str, Group] = {}  # by the key that `collectives` and `links` use
    world_size: int = 0  # 0 if unknown
    parallel_sizes: dict[str, Any] = {}  # Megatron's `distributed_args`
    host: str = ""
    host_id: str = ""
    device: int | None = None
    on_device: bool = True  # False if compute is a CPU's wall time, which is far noisier
    pauses: "tuple[Ints, Ints] | None" = None  # starts and ends of work between steps that delays a rank by design
    input_from: str = ""  # the name of the commonest span that stands for waiting for the batch
    phases: dict[str, float] = {}  # graphmill's runs: us in each kind of span, from the second step on
    edges_per_step: float | None = None


class Timings(Struct):
    """Durations of labelled events. Event i has the label `labels[code[i]]`."""

    labels: list[tuple[str, ...]] = []
    code: Ints = field(default_factory=ints)
    ns: Ints = field(default_factory=ints)

    @classmethod
    def of(cls, labels: Iterable[tuple[str, ...]], ns: Any) -> "Timings":
        """From one label an event."""
        distinct, code = numbered(labels)
        return cls(distinct, code, ints(ns))

    @classmethod
    def join(cls, parts: Collection["Timings"], field: int | None = None) -> "Timings":
        """All their events. With `field`, labelled by that alone."""
        every: Iterable[Any] = itertools.chain.from_iterable(part.labels for part in parts)
        labels, renumbered = numbered(every if field is None else map(itemgetter(field), every))
        labels = labels if field is None else list(zip(labels))
        firsts = itertools.accumulate((len(part.labels) for part in parts), initial=0)
        code = np.concatenate([part.code + first for part, first in zip(parts, firsts, strict=False)])
        return cls(labels, renumbered[code], np.concatenate([part.ns for part in parts]))

    def by(self, *fields: int) -> "Timings":
        """The same events, labelled by some fields of their labels only."""
        labels, renumbered = numbered(zip(*(map(itemgetter(index), self.labels) for index in fields), strict=True))
        return Timings(labels, renumbered[self.code], self.ns)

    def total_us(self) -> dict[str, float]:
        """The time under each label's first field."""
        named = self.by(0)
        totals = np.bincount(named.code, named.ns, len(named.labels)) / 1e3
        return {name: total for (name,), total in zip(named.labels, totals.tolist(), strict=True)}


class Annotation(Struct, gc=False):
    """A range that the user marked, with its duration on three clocks."""

    name: str
    step: int
    framework_ns: int
    runtime_ns: int
    device_ns: int


def kind_of(collective: str) -> str:
    return collective.partition("__")[0]
