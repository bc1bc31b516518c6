"""The learning rate's schedule: a linear decay, a decay on plateaus, or both.

Adagrad's own steps shrink too slowly: while they are large, their noise hides about two points of MRR.
"""

import numpy as np

from graphmill.settings.kge import KgeSettings

_LEAST_GAIN = 0.002  # of validation MRR. A round that gains less is a plateau.
_DROP, _DROPS = 0.35, 4  # The scale falls by this factor at a plateau, and the run ends at the fourth.
_LAST_SCALE = 0.02


class LrSchedule:
    def __init__(self, settings: KgeSettings) -> None:
        self.settings = settings
        self.state = np.zeros(3)  # plateaus so far, the best MRR, the step of the last judgement. A checkpoint has it.

    def scale(self, epochs: float) -> float:
        scale: float = _DROP ** min(_DROPS - 1, float(self.state[0]))
        return (
            scale * max(_LAST_SCALE, 1 - epochs / self.settings.decay_epochs) if self.settings.decay_epochs else scale
        )

    def step(self, step: int, mrr: float) -> bool:
        """Take in a validation, and say whether the run should stop."""
        plateaus, best, judged = self.state.tolist()
        if self.settings.decay_on_plateau and step - judged >= self.settings.plateau_steps:
            plateaus += mrr < min(best + _LEAST_GAIN, 1.02 * best)  # Before it takes off, a small gain is a large one.
            self.state[:] = plateaus, max(best, mrr), step
        return bool(self.settings.stop_on_plateau and plateaus >= _DROPS)
