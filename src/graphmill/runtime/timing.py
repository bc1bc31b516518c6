"""timing.json: how fast a run went, and where its time went. The log holds no times, so that it is reproducible."""

from __future__ import annotations

from msgspec import Struct

FORMAT, VERSION = "graphmill-timing", 1
MOST_LAPS = 400


class Lap(Struct, array_like=True):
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

    def then(self, later: Lap) -> Lap:
        sums = self.steps + later.steps, self.examples + later.examples, self.seconds + later.seconds
        return Lap(later.step, later.at, *sums, self.loss_sum + later.loss_sum)


class Timing(Struct):
    laps: list[Lap] = []
    lap_steps: int = 1
    stages: dict[str, float] = {}  # seconds, which do not overlap

    def add_lap(self, lap: Lap) -> None:
        """Neighbours are merged as the run grows, so its length does not show in the file's."""
        laps = self.laps
        if laps and laps[-1].steps < self.lap_steps:
            laps[-1] = laps[-1].then(lap)
            return
        if len(laps) >= MOST_LAPS:
            laps[:] = map(Lap.then, laps[::2], laps[1::2])
            self.lap_steps = sum(one.steps for one in laps) // len(laps)
        laps.append(lap)

    def spend(self, stage: str, seconds: float) -> None:
        if seconds > 0:
            self.stages[stage] = self.stages.get(stage, 0.0) + seconds
