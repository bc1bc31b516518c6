"""Fitting a trial of trees on a problem's graph features."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from graphmill.features.computing import GraphFeatures
from graphmill.features.planning import sample_of
from graphmill.features.spec import FeaturePlan
from graphmill.kernels.cpu.jit import Array
from graphmill.models.trees import Boosted, TreeData, Trees
from graphmill.runtime.ranks.first_rank import on_first_rank
from graphmill.support.progress import progress
from graphmill.training.auto.planning import own_columns
from graphmill.training.auto.problem import Fit, Fitted, Problem, Trial

_OURS = ("rounds", "rows", "recency", "labels", "graph")  # settings that LightGBM does not get
_MAX_STOPPING_ROWS = 30_000


def boost(
    problem: Problem,
    trial: Trial,
    fit: Fit,
    learned: TreeData,
    valid: TreeData | None,
    columns: Sequence[int],
    categorical: Sequence[int] = (),
) -> Boosted:
    """Fit the trial's trees, and save them."""
    settings, rows = trial.settings, len(learned.labels)
    # More examples bear a few more rounds.
    rounds = settings["rounds"] if fit.rounds is None else round(fit.rounds * (rows / settings["rows"]) ** 0.5)
    with progress(trial.name, rounds) as advance:
        boosted = Trees.fit(
            problem.target,
            learned,
            valid,
            columns=columns,
            categorical=categorical,
            settings={name: value for name, value in settings.items() if name not in _OURS}
            | {"seed": problem.seed % 2**31},
            rounds=rounds,
            deadline=fit.deadline,
            start=Trees.load(fit.warm_start) if fit.warm_start else None,
            advance=advance,
        )
    boosted.trees.save(fit.folder)
    return boosted


class TreeFitter:
    """It computes the features once for all the trials, and once more for their refits.

    Ranks compute those of their own examples, and rank 0 fits the trees.
    """

    def __init__(self, problem: Problem, plan: FeaturePlan, features_for: Callable[[str], GraphFeatures]) -> None:
        """`features_for` gives those with the labels of a stage of `Problem.labels_for`."""
        self.problem, self.plan, self._features_for = problem, plan, features_for
        self._learned: tuple[bool, Array, Array] | None = None

    def learned(self, refit: bool, most: int) -> tuple[Array, Array]:
        """A sample of the examples, and their features. `most` is the sample's size before a refit."""
        if self._learned is None or self._learned[0] != refit:
            self._learned, problem = None, self.problem
            rows = problem.learned(refit)
            rows = rows[sample_of(len(rows), round(most * len(rows) / len(problem.splits["train"])))]
            self._learned = (
                refit,
                rows,
                self._features_for("refit" if refit else "train").matrix_together(problem.examples.take(rows)),
            )
        return self._learned[1:]

    @cached_property
    def _valid(self) -> Array:
        return self._features_for("valid").matrix_together(self.problem.examples.take(self.problem.splits["valid"]))

    def fit(self, trial: Trial, fit: Fit) -> Fitted:
        rows, matrix = self.learned(refit := fit.rounds is not None, trial.settings["rows"])
        of_valid = None if refit else self._valid

        def fitted() -> tuple[tuple[int, bool], dict[str, Array]]:
            boosted = self._boosted(trial, fit, rows, matrix)
            logits = {} if of_valid is None else {"valid": boosted.trees.logits(of_valid)}
            return (boosted.rounds, boosted.cut_short), logits

        (rounds, cut_short), logits = on_first_rank(self.problem.ranks, fitted)
        return Fitted(rounds, logits.get("valid"), cut_short)

    def _boosted(self, trial: Trial, fit: Fit, rows: Array, matrix: Array) -> Boosted:
        problem, settings, refit = self.problem, trial.settings, fit.rounds is not None
        features, valid = self.plan.features(), None
        columns = own_columns(self.plan) if not settings.get("graph", True) else range(len(features))
        if not settings.get("labels", True):
            columns = [
                at for at in columns if features[at].group < 0 or not self.plan.groups[features[at].group].reads_labels
            ]
        if not refit:
            some = sample_of(len(problem.splits["valid"]), _MAX_STOPPING_ROWS)
            valid = TreeData(self._valid[some], self._labels(problem.splits["valid"][some]))
        learned = TreeData(matrix, self._labels(rows), self._weights(rows, settings.get("recency")))
        return boost(
            problem, trial, fit, learned, valid, columns, [at for at, one in enumerate(features) if one.levels]
        )

    def _labels(self, rows: Array) -> Array:
        return np.asarray(self.problem.target.wanted(self.problem.target.take(rows)).numpy())

    def _weights(self, rows: Array, recency: float | None) -> Array | None:
        """The latest example weighs e**recency times the earliest."""
        examples = self.problem.examples.take(rows)
        if not recency or examples.times is None:
            return None
        times = examples.times if examples.lags is None else examples.times + examples.lags
        weights = np.exp(recency * np.sort(times).searchsorted(times) / len(times))
        return np.asarray(weights / weights.mean())
