"""Each node's different neighbours along a hop, the latest first, with how often and how long ago."""

import numpy as np

from graphmill.features.cells import to_floats
from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.retrieval.plan import Hop, SignalPlan
from graphmill.runtime.ranks import Ranks
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.sharding import answered, extreme, gathered, routed, total
from graphmill.store import WEIGHT, Graph

# An entry's values. Its age is in windows of links, and its heat sums its links, halved for each window of age.
FIELDS = "count", "age", "elapsed", "heat", "weight"
COUNT, AGE, ELAPSED, HEAT, MEAN_WEIGHT = range(len(FIELDS))

_CUT_SAMPLE = 1024  # times of each rank


class Clock:
    """It ticks with each link, so that a busy week and a quiet year are alike if as much happens in them.

    Each of several ranks gives its own links, and keeps a period of the times. All ask it together.
    """

    def __init__(self, links: EdgePairs, window: int, ranks: Ranks) -> None:
        times = np.empty(0) if links.times is None else float_times(links.times)
        times, self._window, self._ranks, self._cuts = np.sort(times[np.isfinite(times)]), window, ranks, times[:0]
        self.now = float(extreme(ranks, np.max, times[-1:]) or 0.0)
        if ranks.size > 1 and len(sample := np.sort(gathered(ranks, times[:: 1 + len(times) // _CUT_SAMPLE]))):
            self._cuts = sample[len(sample) * np.arange(1, ranks.size) // ranks.size]
            times = np.sort(routed(ranks, lambda piece: self._cuts.searchsorted(times[piece]), [times])[0])
        self._times, self._from_here = times, int(gathered(ranks, np.array([len(times)]))[ranks.rank :].sum())

    def ages(self, times: Array) -> Array:
        def later(asked: Array) -> Array:
            return np.asarray(self._from_here - self._times.searchsorted(asked, "right"))

        return answered(self._ranks, self._cuts.searchsorted(times), times, later) / self._window

    def moments(self) -> int:
        """How many different times there are."""
        return total(self._ranks, len(np.unique(self._times)))


def float_times(times: Array) -> Array:
    """One that is missing is as early as can be."""
    return to_floats(np.array(times), -np.inf)


def hop_pairs(graph: Graph, hop: Hop) -> EdgePairs:
    pairs = EdgePairs.of(graph, hop.name)
    return (
        EdgePairs.joined([pairs, pairs.turned()])
        if hop.way == "either"
        else pairs
        if hop.way == "forward"
        else pairs.turned()
    )


def neighbors_of(pairs: EdgePairs, count: int, plan: SignalPlan, clock: Clock) -> Csr:
    """Without an order, and among equal times, chance decides. So the first of a hub's are a fair sample."""
    ordered, keys = plan.order != "random" and pairs.times is not None, pairs.keys()
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    keys, values = keys[order[firsts]], np.zeros((len(firsts), len(FIELDS)), np.float32)
    values[:, COUNT] = values[:, HEAT] = np.diff(firsts, append=len(order))
    weights = np.nan_to_num(pairs.columns[WEIGHT][order]) if WEIGHT in pairs.columns else np.ones(len(order))
    values[:, MEAN_WEIGHT] = np.add.reduceat(weights.astype(np.float64), firsts) / values[:, COUNT]
    by_place = np.argsort(scramble(keys, 0), kind="stable")
    if ordered:
        assert pairs.times is not None
        last = np.maximum.reduceat(times := float_times(pairs.times)[order], firsts)
        by_place = by_place[np.argsort(-last[by_place], kind="stable")]
        if plan.order == "time":
            values[:, AGE], values[:, ELAPSED] = clock.ages(last), np.clip(clock.now - last, 0, 1e30)
            values[:, HEAT] = np.add.reduceat(0.5 ** clock.ages(times), firsts)
    by_place = by_place[np.argsort(keys[by_place] >> 32, kind="stable")]
    return Csr.of(np.bincount(keys >> 32, minlength=count), keys[by_place] & 0xFFFFFFFF, values[by_place])


def with_new_links(known: Csr, rows: Array, targets: Array, usual_weight: float) -> Csr:
    """These have just happened, in this order."""
    values = np.zeros((len(rows), len(FIELDS)), np.float32)
    values[:, [COUNT, HEAT]], values[:, MEAN_WEIGHT] = 1, usual_weight
    return _merged(rows[::-1], targets[::-1], values, known)


def after(later: Csr, known: Csr) -> Csr:
    """The neighbours of both, where the links of `later` came after all of the others."""
    return _merged(later.rows(), later.columns, later.values, known) if len(later.columns) else known


def _merged(rows: Array, targets: Array, values: Array, known: Csr) -> Csr:
    keys = np.concatenate([rows, known.rows()]) << 32 | np.concatenate([targets, known.columns])
    values = np.concatenate([values, known.values])
    _, firsts, same = np.unique(keys, return_index=True, return_inverse=True)
    weights = np.bincount(same, values[:, MEAN_WEIGHT] * values[:, COUNT].astype(np.float64), len(firsts))
    for field in COUNT, HEAT:
        values[firsts, field] = np.bincount(same, values[:, field], len(firsts))
    values[firsts, MEAN_WEIGHT] = weights / values[firsts, COUNT]
    kept = firsts[np.lexsort((firsts, keys[firsts] >> 32))]
    return Csr.of(np.bincount(keys[kept] >> 32, minlength=known.count), keys[kept] & 0xFFFFFFFF, values[kept])
