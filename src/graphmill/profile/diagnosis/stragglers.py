"""Find the ranks that others wait for.

Arriving late is not enough: a rank that was itself held up passes the delay on. A rank's *delay* is therefore the part
of its lateness that it also spent on its own work since its last communication, beyond the median of its peers. Peers
are the ranks of its pipeline stage. Early arrivals count against late ones, so jitter cancels.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from graphmill.profile.cluster import Cluster
from graphmill.profile.diagnosis.advice import loader_advice
from graphmill.profile.diagnosis.breakdown import Breakdown
from graphmill.profile.diagnosis.findings import Finding, duration
from graphmill.profile.diagnosis.operations import slower_operations
from graphmill.profile.diagnosis.stalls import moving_stalls, stall_finding
from graphmill.profile.numerics import median_of_others, ratio
from graphmill.profile.readers.kineto_input import GAP
from graphmill.profile.tables import Floats, Ints, Mask, floats, kind_of
from graphmill.profile.waiting import MatchedCollectives

SLOWER_COMPUTE = 0.07  # A device's kernel time is steady, so this much more than the peers' is a fault.
LEAST_SHARE = 0.002  # of the run, below which even that is not worth a finding
SLOWER_WORK, DELAY_SHARE = 0.10, 0.05  # Any other delay must be this much of the peers' work, and of the run.
STALL_SHARE = 0.20  # From here on, it need not recur.
HABIT_STEPS, HABIT_ERRORS = 3, 3.0  # A delay recurs if, over this many steps, its mean is this many standard errors.
EXPLAINS = 0.1  # of the delay, for an operation to be named as its cause
MAX_EXPLAINED = 16  # stragglers whose operations are compared with their peers'


class Stragglers:
    def __init__(self, cluster: Cluster, times: Breakdown) -> None:
        self._cluster, self._times = cluster, times
        self._ranks = np.array(times.ranks)
        own = times.span - times.exposed
        self._more_compute, self._more_input, self._more_work, self._less_talk = (
            _beyond_peers(grid, times.role) for grid in (times.compute, times.input, own, -times.exposed)
        )
        self._peer_compute = np.nansum(times.compute - self._more_compute, axis=0)
        self._peer_work = np.nansum(own - self._more_work, axis=0)
        self._delays = [self._delay_at(matches) for matches in cluster.waiting.matches]
        # Without matched collectives, the sign of a straggler is more work and as much less communication.
        self._delay = _agreed(self._more_work, self._less_talk)
        matched = self._matched = np.array([rank in cluster.waiting.matched for rank in times.ranks])
        self._delay[:, matched] = np.where(np.isnan(times.span), np.nan, 0)[:, matched]
        self._start_up = np.zeros(len(times.ranks))
        for matches, delay in zip(cluster.waiting.matches, self._delays, strict=True):
            if len(times.steps) >= HABIT_STEPS:  # Ranks start unevenly, so the first collective accuses none.
                first = np.isnan(matches.lead)
                self._start_up[self._columns(matches)] += np.sum(delay, axis=0, where=first)
                delay = np.where(first, 0, delay)
            rows = np.array([times.row.get(step, -1) for step in matches.steps])
            np.add.at(self._delay, (rows[rows >= 0, None], self._columns(matches)), delay[rows >= 0])
        self.moving: list[Finding] = []  # the stall that moves, if there is one
        stalls = self._set_stalls_aside()
        self.delay_us = floats(np.nansum(self._delay, axis=0))  # [rank]
        self._guilty = self._computes_slowly() | self._delays_others()
        self.delay_us += np.maximum(self._start_up, 0) * self._guilty + stalls

    def findings(self) -> list[Finding]:
        """Worst first."""
        columns = sorted(np.flatnonzero(self._guilty).tolist(), key=lambda column: -self.delay_us[column])
        saving = self._savings()
        return [
            self._finding(column, float(saving[column]), explain=place < MAX_EXPLAINED)
            for place, column in enumerate(columns)
        ]

    def _set_stalls_aside(self) -> Floats:
        """A stall that moves is a finding of its own, and counts against no rank. Returns each rank's part of it."""
        if not (stalled := moving_stalls(self._delay, self._times)).any():
            return np.zeros(len(self._ranks))
        more_input = self._more_input
        if any(view.on_device for view in self._cluster.overviews.values()):  # Its step starts after the wait.
            more_input = np.fmax(more_input, np.roll(more_input, 1, axis=0))
        beyond = {"input": more_input, "compute": self._more_compute}
        self.moving.append(stall_finding(stalled, self._delay, beyond, self._times))
        stalls, steps = floats(np.sum(self._delay, axis=0, where=stalled)), stalled.any(axis=1, keepdims=True)
        for grid in self._delay, self._more_compute, self._more_input, self._more_work, self._less_talk:
            grid[stalled | (steps & (grid < 0))] = np.nan  # The others only seem early.
        return stalls

    def _columns(self, matches: MatchedCollectives) -> Ints:
        return np.searchsorted(self._ranks, matches.ranks)

    def _delay_at(self, matches: MatchedCollectives) -> Floats:
        role = self._times.role[self._columns(matches)]
        late = _beyond_peers(matches.arrival, role)
        own = _agreed(late, _beyond_peers(matches.lead, role))
        return np.nan_to_num(np.where(np.isnan(matches.lead), late, own))

    def _computes_slowly(self) -> Mask:
        more = np.nansum(self._more_compute, axis=0)
        waited_for = np.maximum(self.delay_us, np.nansum(_agreed(self._more_work, self._less_talk), axis=0))
        slow: Mask = (
            np.array([view.on_device for view in self._cluster.overviews.values()])
            & (more > np.maximum(SLOWER_COMPUTE * self._peer_compute, LEAST_SHARE * self._times.run_us))
            & (waited_for >= more / 2)
            & (_recurs(self._more_compute) | (len(self._times.steps) < HABIT_STEPS))
        )
        return slow

    def _delays_others(self) -> Mask:
        times, delay = self._times, self.delay_us
        large = delay > np.maximum(SLOWER_WORK * self._peer_work, DELAY_SHARE * times.run_us)
        worst = np.zeros(times.role.max() + 1)
        np.maximum.at(worst, times.role, delay)
        # One or two steps cannot tell a habit from chance, so they name only the rank that is most waited for.
        stands_out = (delay >= STALL_SHARE * times.run_us) | (len(times.steps) < HABIT_STEPS)
        guilty: Mask = large & (_recurs(self._delay) | (stands_out & (delay == worst[times.role])))
        return guilty

    def _savings(self) -> Floats:
        """How much earlier the collectives could have begun, had each straggler been no later than the others."""
        saving = np.where(self._matched, 0, self.delay_us)
        for matches, delay in zip(self._cluster.waiting.matches, self._delays, strict=True):
            columns = self._columns(matches)
            rest = np.fmax.reduce(np.where(self._guilty[columns], np.nan, matches.arrival), axis=1, keepdims=True)
            saving[columns] += np.nansum(np.maximum(np.minimum(delay, matches.arrival - rest), 0), axis=0)
        return np.clip(saving, 0, np.maximum(self.delay_us, 0))

    def _attendance(self, rank: int) -> Iterator[tuple[str, float, bool]]:
        """The kind of each of a rank's collectives, its delay there, and whether it came last."""
        for matches, delay in zip(self._cluster.waiting.matches, self._delays, strict=True):
            for column in np.flatnonzero(matches.ranks == rank):
                last = matches.arrival[:, column] >= np.fmax.reduce(matches.arrival, axis=1)
                yield from zip(map(kind_of, matches.names), delay[:, column].tolist(), last.tolist(), strict=True)

    def _finding(self, column: int, saving: float, explain: bool) -> Finding:
        times, rank = self._times, self._times.ranks[column]
        delay, more_compute = float(self.delay_us[column]), float(np.nansum(self._more_compute[:, column]))
        attended = list(self._attendance(rank))
        by_kind: Counter[str] = Counter()
        for kind, us, _ in attended:
            by_kind[kind] += round(us)
        came_last = sum(last for _, _, last in attended)
        more_input, view = float(np.nansum(self._more_input[:, column])), self._cluster.overviews[rank]
        cause = "input" if more_input >= delay / 2 else "compute" if more_compute >= delay / 2 else "host"
        in_compute = cause == "compute"
        peers = self._ranks[(times.role == times.role[column]) & ~self._guilty].tolist()
        slower = slower_operations(self._cluster, rank, peers, in_compute) if explain else []
        percent = 100 * ratio(more_compute, float(self._peer_compute[column]))
        summary = f"Rank {rank} holds the others up by {duration(delay)}"
        summary += f", and comes last to {came_last:,} of its {len(attended):,} collectives." if attended else "."
        waits = float(np.nansum(times.input[:, column]))
        summary += {
            "input": f" Its data loader is slow: it waits {duration(waits)} for its batches, and its peers "
            f"{duration(waits - more_input)}."
            + " That is from the gap before each step's work."
            * (view.input_from == GAP),
            "compute": f" It computes {percent:.0f}% longer than its peers.",
            "host": " The time is lost outside compute.",
        }[cause]
        operation = collective = max(by_kind, key=by_kind.__getitem__, default=None)
        if slower and (top := slower[0])["us"] - top["peers_us"] >= EXPLAINS * delay:
            operation = top["name"]
            summary += (
                f" The largest difference is {top['name']}: {duration(top['us'])} against {duration(top['peers_us'])}."
            )
        elif cause == "input":
            operation = "input"
        elif collective:
            summary += f" The others wait for it most at {collective}."
        evidence = {
            "cause": cause,
            "delay_us": delay,
            "share_of_run_percent": 100 * ratio(delay, times.run_us),
            "came_last": came_last,
            "collectives": len(attended),
            "most_delayed_collective": collective,
            "compute_us": float(np.nansum(times.compute[:, column])),
            "peers_compute_us": float(self._peer_compute[column]),
            "host": view.host or None,
            "operations": slower,
        }
        advice = {
            "input": "Check its share of the data, its disk and its cores."
            + f" {loader_advice(view.input_from)}" * (self._cluster.source != "graphmill"),
            "compute": "Check that it has the same share of the work as its peers, then its device: clock, heat, "
            "other processes.",
            "host": "Look at its host: data loading, sampling, logging, or another process on its cores.",
        }[cause]
        return Finding("straggler", summary, advice, saving, evidence, rank=rank, operation=operation)


def _beyond_peers(values: Floats, role: Ints) -> Floats:
    """[row, rank]: each value less the median of the other ranks of its role. NaN for a rank without peers."""
    beyond = np.empty_like(values)
    for value in set(role.tolist()):
        part = values[:, role == value]
        beyond[:, role == value] = part - median_of_others(part)
    return beyond


def _agreed(one: Floats, other: Floats) -> Floats:
    """The smaller in size of two differences, and 0 where their signs differ."""
    return np.clip(one, np.minimum(other, 0), np.maximum(other, 0))


def _recurs(values: Floats) -> Mask:
    """[step, rank] -> [rank]: whether the values are above 0 by habit, not by chance."""
    steps = np.sum(~np.isnan(values), axis=0)
    mean = np.nansum(values, axis=0) / np.maximum(steps, 1)
    error = np.sqrt(np.nansum((values - mean) ** 2, axis=0) / np.maximum(steps * (steps - 1), 1))
    recurs: Mask = (steps >= HABIT_STEPS) & (mean > HABIT_ERRORS * error)
    return recurs
