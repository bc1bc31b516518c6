"""Tell waiting from transfer, by matching each collective across its ranks.

A collective cannot finish before its last rank arrives, and then finishes on all at nearly the same moment. So its
ends align the ranks' clocks, and a rank's wait is the time from its own start to the last start.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from graphmill.profile.numerics import covered_until, disjoint, median
from graphmill.profile.tables import Collectives, Floats, Ints, Overview, floats, ints, kind_of, numbered

CLOCK_BLOCK = 256  # Collectives that share one estimate of the offsets. Clocks drift over a long run.
_ROOTED = {"broadcast", "reduce", "gather", "scatter"}  # A root may leave these before the others arrive.


class MatchedCollectives(Struct):
    """The collectives of one group. Arrays are [collective, rank] in us, NaN where a rank lacks the collective."""

    group: str
    ranks: Ints
    steps: list[str]
    names: list[str]
    arrival: Floats  # on one clock
    lead: Floats  # the rank's own work since its previous communication; NaN for its first
    wait: Floats
    offset: Floats  # [rank]: its clock less the group's


class WaitAnalysis:
    def __init__(self, overviews: dict[int, Overview]) -> None:
        self._overviews = overviews
        self.matches: list[MatchedCollectives] = []
        tables = [view.collectives for view in overviews.values()]
        counts = [len(table.name) for table in tables]
        keys, instance = numbered(itertools.chain.from_iterable(map(_identities, tables)))
        rank = np.repeat(list(overviews), counts)
        # Each rank counts from its own first collective, so that doubles hold the times exactly.
        self._origin = {r: int(t.start.min()) if n else 0 for r, t, n in zip(overviews, tables, counts, strict=True)}
        origin = np.repeat(list(self._origin.values()), counts)
        start, end = (
            (np.concatenate(times) - origin) / 1e3 for times in zip(*((t.start, t.end) for t in tables), strict=True)
        )
        lead = np.concatenate([_lead(view) for view in overviews.values()])
        p2p, attendance = np.concatenate([table.p2p for table in tables]), np.bincount(instance)[instance]

        wait = np.full(len(rank), np.nan)
        paired = p2p & (attendance == 2)
        shortest = np.full(len(keys), np.inf)
        np.minimum.at(shortest, instance[paired], (end - start)[paired])
        wait[paired] = (end - start - shortest[instance])[paired]

        group = numbered(key[0] for key in keys)[1][instance]
        matched = np.flatnonzero(~p2p & (attendance > 1))
        matched = matched[np.argsort(group[matched], kind="stable")]
        for calls in np.split(matched, np.flatnonzero(np.diff(group[matched])) + 1) if len(matched) else ():
            (instances, row), (ranks, column) = _places(instance[calls]), _places(rank[calls])
            grid = np.full((3, len(instances), len(ranks)), np.nan)
            grid[:, row, column] = start[calls], end[calls], lead[calls]
            self.matches.append(_align([keys[index] for index in instances.tolist()], ranks, *grid))
            wait[calls] = self.matches[-1].wait[row, column]

        self.matched = set(rank[matched].tolist())
        self.call_wait: dict[int, Floats] = {}  # us for each of a rank's collectives; NaN where it is unknown
        for number, table, waits in zip(overviews, tables, np.split(wait, np.cumsum(counts)[:-1]), strict=True):
            reported = np.nan if table.reported_wait is None else table.reported_wait / 1e3
            self.call_wait[number] = np.where(np.isnan(waits), reported, waits)

    def step_wait(self, rank: int) -> dict[str, float]:
        """The us that a rank waited in each step, counting once where collectives overlap. Empty if unknown."""
        calls, wait = self._overviews[rank].collectives, self.call_wait[rank]
        if np.isnan(wait).all():
            return {}
        order, _, length = disjoint(calls.start, calls.start + ints(np.rint(np.nan_to_num(wait) * 1e3)))
        labels, step = numbered(calls.step)
        return dict(zip(labels, (np.bincount(step[order], length) / 1e3).tolist(), strict=True))

    def clock_offsets(self) -> dict[int, float]:
        """How many us each rank's clock is ahead of that of the first rank that collectives connect it with."""
        joined: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for matches in sorted(self.matches, key=lambda matches: -len(matches.names)):
            known = ~np.isnan(matches.offset)
            members = list(zip(matches.ranks[known].tolist(), matches.offset[known].tolist(), strict=True))
            for (first, base), (rank, offset) in zip(members[:1] * len(members), members[1:], strict=False):
                ahead = offset - base + (self._origin[rank] - self._origin[first]) / 1e3
                joined[first].append((rank, ahead))
                joined[rank].append((first, -ahead))
        offsets: dict[int, float] = {}
        for root in sorted(joined):
            reached = [] if root in offsets else [root]
            offsets.setdefault(root, 0.0)
            for rank in reached:
                for other, ahead in joined[rank]:
                    if other not in offsets:
                        offsets[other] = offsets[rank] + ahead
                        reached.append(other)
        return offsets


def _identities(calls: Collectives) -> Iterator[tuple[str, str, str]]:
    names = calls.name.copy()
    for index in np.flatnonzero(calls.p2p).tolist():  # A send and its receive differ in kind only.
        names[index] = "p2p__" + names[index].partition("__")[2]
    return zip(calls.group, calls.step, names, strict=True)


def _places(values: Ints) -> tuple[Ints, Ints]:
    """The distinct values in order, and each value's place among them."""
    least = values.min()
    present = np.bincount(values - least) > 0
    return np.flatnonzero(present) + least, (np.cumsum(present) - 1)[values - least]


def _lead(view: Overview) -> Floats:
    calls = view.collectives
    order = np.argsort(calls.start, kind="stable")
    start = calls.start[order][1:]
    previous = np.minimum(np.maximum.accumulate(calls.end[order])[:-1], start)
    gap = start - previous
    if view.pauses:
        gap -= covered_until(*view.pauses, start) - covered_until(*view.pauses, previous)
    lead = np.full(len(order), np.nan)
    lead[order[1:]] = gap / 1e3
    return lead


def _align(
    keys: list[tuple[str, str, str]], ranks: Ints, start: Floats, end: Floats, lead: Floats
) -> MatchedCollectives:
    groups, steps, names = map(list, zip(*keys, strict=True))
    together = np.array([kind_of(name).removeprefix("hcom_").lower() not in _ROOTED for name in names])
    apart = end - end[:, [np.argmin(np.isnan(end).sum(axis=0))]]
    offset = np.empty_like(end)
    for block in np.array_split(np.arange(len(keys)), max(1, len(keys) // CLOCK_BLOCK)):
        offset[block] = median(apart[block[together[block]] if together[block].any() else block].T)
    arrival = start - offset
    wait = np.clip(np.fmax.reduce(arrival, axis=1, keepdims=True) - arrival, 0, np.maximum(end - start, 0))
    return MatchedCollectives(groups[0], ranks, steps, names, arrival, lead, floats(wait), offset[0])
