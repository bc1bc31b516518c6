"""Metrics with intervals, and choosing among what was tried."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill.features.planning import sample_of
from graphmill.kernels.cpu.jit import Array
from graphmill.models.blend import Blend, blend_weights, calibrated
from graphmill.settings.auto import LOWER_IS_BETTER
from graphmill.tasks.targets import Metrics, Regression, Target
from graphmill.training.auto.files import CONSTANT, NO_GRAPH

_RESAMPLES, _MAX_RESAMPLED = 100, 10_000
_MAX_BLENDED_CELLS = 400_000


class Scorer:
    """Of some examples. Intervals are 95%, by a bootstrap of entities: one's examples are not independent."""

    def __init__(self, target: Target, rows: Array, entities: Array, metric: str) -> None:
        self.target, self.rows, self.metric = target, rows, metric
        distinct, owners = np.unique(entities, return_inverse=True)
        self.owners, kept = owners, np.zeros(len(distinct), bool)
        kept[sample_of(len(distinct), max(1, len(distinct) * _MAX_RESAMPLED // len(rows)))] = True
        some, random = np.flatnonzero(kept[owners]), np.random.default_rng(0)
        self._shrink = float(np.sqrt(len(some) / len(rows)))  # A sample's spread is that much too wide.
        draws = (random.poisson(1.0, len(distinct))[owners[some]] for _ in range(_RESAMPLES))
        self._resamples = [np.repeat(some, counts) for counts in draws if counts.any()]

    def metrics(self, logits: Array) -> Metrics:
        return self.target.score(self.target.condense(logits, self.rows), self.rows)

    def merit(self, logits: Array) -> tuple[float, float]:
        """Higher is better. The loss breaks ties, and stands in where the metric is not defined."""
        scores = self.metrics(logits)
        value = scores[self.metric]
        return (0.0 if value is None else -value if self.metric in LOWER_IS_BETTER else value), -(scores["loss"] or 0.0)

    def interval(self, logits: Array, less: Array | None = None) -> list[float] | None:
        """Of the metric, or of its difference from that of other logits."""
        return self.interval_of(*(self.target.condense(one, self.rows) for one in (logits, less) if one is not None))

    def interval_of(self, condensed: Array, less: Array | None = None) -> list[float] | None:
        """The same, from what the target has condensed the logits to."""
        values = self._resampled(condensed) - (0 if less is None else self._resampled(less))
        if np.isnan(values[0]) or np.isfinite(values).sum() < 10:
            return None
        reach = 1.96 * np.nanstd(values[1:]) * self._shrink
        low = 0 if less is None and self.metric != "r2" else -np.inf
        high = np.inf if self.metric in LOWER_IS_BETTER or less is not None else 1
        return [*map(float, np.clip([values[0] - reach, values[0] + reach], low, high))]

    def figure(self, logits: Array, split: str) -> dict[str, Any]:
        return {f"{split}_{self.metric}": self.metrics(logits)[self.metric], "interval": self.interval(logits)}

    def tested(self, logits: Array, baselines: Mapping[str, Array]) -> dict[str, Any]:
        """The keys of `--json` for a test."""
        figures = {f"test_{name}": value for name, value in self.metrics(logits).items()}
        others = {name.replace("-", "_"): self.metrics(own) for name, own in baselines.items()}
        return {**figures, "test_interval": self.interval(logits), "baselines": others}

    def _resampled(self, condensed: Array) -> Array:
        """The figure itself comes first."""
        parts: list[Array | slice] = [slice(None), *self._resamples]
        return np.array([self.target.score(condensed[some], self.rows[some])[self.metric] for some in parts], float)


def constant_logits(target: Target, rows: Array, metric: str) -> list[float]:
    """Those of the best answer that ignores the example, by the labels of `rows`."""
    if isinstance(target, Regression):
        return [float(np.median(target.take(rows) - target.centre) / target.spread) if metric == "mae" else 0.0]
    if (codes := target.take(rows)).ndim == 2:
        return list(np.log(((codes == 1).sum(0) + 0.5) / ((codes == 0).sum(0) + 0.5)).tolist())
    return list(np.log((np.bincount(codes, minlength=target.classes) + 0.5) / len(rows)).tolist())


def choose(members: Mapping[str, Array], scorer: Scorer, seed: int) -> tuple[Blend, Blend | None]:
    """What validates best, and the blend that was tried.

    One that falls short of the best member moves towards it, since it is likelier to hold up on new examples.
    """
    target, best = scorer.target, max(members, key=lambda name: scorer.merit(members[name]))
    some = sample_of(len(scorer.rows), max(2000, _MAX_BLENDED_CELLS // target.classes))
    sampled, rows = {name: logits[some] for name, logits in members.items()}, scorer.rows[some]
    single = calibrated({best: 1.0}, sampled, target, rows)
    # A baseline knows nothing that the others do not, so it could only fit the validation's noise.
    mixed = {name: logits for name, logits in sampled.items() if name == best or name not in (CONSTANT, NO_GRAPH)}
    weights = blend_weights(mixed, target, rows, scorer.owners[some], scorer.metric, seed)
    if len(weights.keys() | {best}) == 1:
        return single, None
    blends = []
    for share in (0.0, 0.25, 0.5, 0.75)[len(weights) == 1 :]:
        moved = {name: (1 - share) * weights.get(name, 0) + share * (name == best) for name in members}
        blends.append(calibrated({name: weight for name, weight in moved.items() if weight}, sampled, target, rows))
        if scorer.merit(blends[-1].logits(members, target)) >= scorer.merit(single.logits(members, target)):
            return blends[-1], blends[-1]
    return single, blends[0]
