"""timing.json: how fast a run went, and where its time went. The log holds no times, so that it is reproducible."""

from __future__ import annotations

from msgspec import Struct

FORMAT, VERSION = "graphmill-timing", 1
MAX_INTERVALS = 400


class StepInterval(Struct, array_like=True):
    """Some steps in a row."""

    step: int  # the last of them
    at: float  # seconds of training until then, validation and saving included
    steps: int
    examples: int
    seconds: float  # of these steps alone
    loss_sum: float

    @property
    def loss(self) -> float | None:
        return self.loss_sum / self.examples if self.examples else None

    @property
    def rate(self) -> float | None:
        """Examples a second."""
        return self.examples / self.seconds if self.seconds else None

    def then(self, later: StepInterval) -> StepInterval:
        sums = self.steps + later.steps, self.examples + later.examples, self.seconds + later.seconds
        return StepInterval(later.step, later.at, *sums, self.loss_sum + later.loss_sum)


class Timing(Struct, rename={"intervals": "laps", "interval_steps": "lap_steps"}):  # as they are stored
    intervals: list[StepInterval] = []
    interval_steps: int = 1
    stages: dict[str, float] = {}  # seconds, which do not overlap

    def add_interval(self, interval: StepInterval) -> None:
        """Neighbours are merged as the run grows, so its length does not show in the file's."""
        intervals = self.intervals
        if intervals and intervals[-1].steps < self.interval_steps:
            intervals[-1] = intervals[-1].then(interval)
            return
        if len(intervals) >= MAX_INTERVALS:
            intervals[:] = map(StepInterval.then, intervals[::2], intervals[1::2])
            self.interval_steps = sum(one.steps for one in intervals) // len(intervals)
        intervals.append(interval)

    def spend(self, stage: str, seconds: float) -> None:
        if seconds > 0:
            self.stages[stage] = self.stages.get(stage, 0.0) + seconds
