"""Trying what was planned, keeping what validates best, and scoring that once on the test."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphmill.features.drift import describe_features
from graphmill.features.planning import sample_of
from graphmill.kernels.cpu.jit import Array
from graphmill.models.blend import Blend, best_threshold
from graphmill.runtime.distributed_run import readable_run
from graphmill.runtime.ranks.first_rank import decided, on_first_rank
from graphmill.settings.auto import AutoSettings
from graphmill.store.tensors import read_tensors, write_tensors
from graphmill.support.errors import NotFinite
from graphmill.tasks.targets import Binary
from graphmill.training.auto.files import CONSTANT, NO_GRAPH, TRIAL_FORMAT, AutoFolder, Search
from graphmill.training.auto.model import RunModel
from graphmill.training.auto.planning import MAX_TESTED
from graphmill.training.auto.preparing import Preparation
from graphmill.training.auto.problem import Fit, Fitted, Problem, Trial
from graphmill.training.auto.scoring import Scorer, choose
from graphmill.training.auto.trees import TreeFitter
from graphmill.training.refits import allowed_seconds

BLEND = "blend"

_TRYING, _REFITTING = 0.62, 0.92  # The shares of the budget at which they stop, should the machine be slow.
_LATE = "no time for it"
_DRIFT_EXAMPLES = 10_000

log = logging.getLogger("graphmill")


class Outcome(NamedTuple):
    fitted: Fitted
    seconds: float


class Searcher(ABC):
    """Each fit's outcome is written when it ends, so that a resume goes on with the next.

    Of several ranks, the first has the folder and the clock, and makes the choices.
    """

    splits: dict[str, Array]  # of all the examples, where the problem's are a sample
    features: int

    def __init__(
        self, problem: Problem, settings: AutoSettings, search: Search, folder: AutoFolder, started: float
    ) -> None:
        self.problem, self.settings, self.search, self.folder, self.started = problem, settings, search, folder, started
        self.ranks = problem.ranks
        self.valid = Scorer(
            problem.target, problem.splits["valid"], problem.examples.rows[problem.splits["valid"]], search.metric
        )
        self.outcomes: dict[str, Outcome] = {}
        self._passed_over: dict[str, str] = {}  # why

    @abstractmethod
    def fit(self, trial: Trial, fit: Fit) -> Fitted: ...

    @abstractmethod
    def write_model(self) -> None:
        """The run's own file, beside those of its trials."""

    @abstractmethod
    def test_logits(self, rows: Array, names: list[str]) -> tuple[dict[str, Array], Array]:
        """Those of each model, as the finished run gives them; and the examples' entities."""

    def candidates(self, logits: dict[str, Array]) -> dict[str, Array]:
        """Those that may be kept."""
        return logits

    def run(self) -> dict[str, Any]:
        """The results. The search and the problem's target then describe what was kept."""
        search, target, logits = self.search, self.problem.target, self._try_all()
        chosen = partial(choose, self.candidates(logits), self.valid, self.problem.seed)
        search.blend, tried_blend = decided(self.ranks, chosen, tuple[Blend, Blend | None])
        networks = [name for name in logits if search.trial(name).kind == "network"]
        search.best_network = max(networks, key=lambda name: self.valid.merit(logits[name]), default=None)
        kept = search.blend.logits(logits, target)
        tried = [self._line(trial, logits.get(trial.name)) for trial in search.trials]
        if tried_blend:
            figure = self.valid.figure(tried_blend.logits(logits, target), "valid")
            tried.append({"model": BLEND, "kind": BLEND, **figure, "members": tried_blend.weights})
        if isinstance(target, Binary):
            target.threshold = best_threshold(target, kept, self.valid.rows, search.metric)
        results: dict[str, Any] = {
            "model": BLEND if len(search.blend.weights) > 1 else next(iter(search.blend.weights))
        }
        results |= {"members": search.blend.weights, "metric": search.metric, "tried": tried}
        results |= {f"valid_{name}": value for name, value in self.valid.metrics(kept).items()}
        without = NO_GRAPH if NO_GRAPH in logits else CONSTANT
        results["graph_gain"] = {"over": without, "interval": self.valid.interval(kept, logits[without])}
        self._refit()
        self.write_model()
        seconds = time.monotonic() - self.started
        results |= self._test([name for name in (CONSTANT, NO_GRAPH) if name in logits])
        return self._usual_keys(seconds) | results | {"refitted": search.refitted}

    def _try_all(self) -> dict[str, Array]:
        logits, trials = dict[str, Array](), self.search.trials
        for number, trial in enumerate(trials, 1):
            is_first = not any(self.search.trial(name).kind == trial.kind and name != NO_GRAPH for name in logits)
            if trial.kind == "network" and not self.settings.models and self.ranks.agreed(self._networks_trail(logits)):
                self._passed_over[trial.name] = "the first network trailed"
            elif outcome := self._outcome(trial, None, needed=is_first):
                self._note(trial, outcome, logits, f"[{number}/{len(trials)}]")
        return logits

    def _networks_trail(self, logits: dict[str, Array]) -> bool:
        """Where events have times, another network seldom closes a gap to the trees that is beyond chance."""
        by_merit = sorted(logits, key=lambda name: self.valid.merit(logits[name]), reverse=True)
        networks = [name for name in by_merit if self.search.trial(name).kind == "network"]
        if not (networks and self.problem.in_time_order):
            return False
        gap = self.valid.interval(logits[by_merit[0]], logits[networks[0]])
        return gap is not None and gap[0] * gap[1] > 0

    def _note(self, trial: Trial, outcome: Outcome, logits: dict[str, Array], place: str) -> None:
        assert outcome.fitted.valid_logits is not None
        self.outcomes[trial.name], logits[trial.name] = outcome, outcome.fitted.valid_logits
        value = self.valid.metrics(logits[trial.name])[self.search.metric]
        figure = "not defined" if value is None else f"{value:.4f}"
        log.info(f"{place} {trial.name}: valid {self.search.metric} {figure}, {outcome.seconds:.1f} s")

    def _outcome(self, trial: Trial, rounds: int | None, needed: bool = False) -> Outcome | None:
        """None if there is no time for it, or it diverges. With `rounds`, that of a refit."""
        refit = rounds is not None
        if trial.kind == "constant":
            return Outcome(
                Fitted(0, np.tile(np.array(self.search.constant, np.float32), (len(self.valid.rows), 1))), 0.0
            )
        if self.ranks.agreed((path := self.folder.outcome(trial, refit)).exists()):
            read = partial(read_tensors, path, TRIAL_FORMAT, remedy="Delete it, and the trial is run again.")
            notes, arrays = on_first_rank(self.ranks, lambda: read()[::-1])
            return Outcome(Fitted(notes["rounds"], arrays.get("valid"), notes["cut_short"]), notes["seconds"])
        began = time.monotonic()
        deadline = self.started + allowed_seconds(self.settings.budget, self.ranks) * (_REFITTING if refit else _TRYING)
        if self.ranks.agreed(began + (self.outcomes[trial.name].seconds if refit else 0) > deadline and not needed):
            log.info(f"{trial.name}: the budget leaves no time to {'refit' if refit else 'try'} it")
            self._passed_over[trial.name] = _LATE
            return None
        deadline = max(deadline, began + trial.seconds) if needed else deadline
        try:
            fitted = self.fit(trial, Fit(self.folder.place(trial, refit), deadline, rounds))
        except NotFinite as error:
            log.warning(f"{trial.name} is passed over: {error}")
            self._passed_over[trial.name] = "it diverged"
            return None
        notes = {"rounds": fitted.rounds, "cut_short": fitted.cut_short, "seconds": time.monotonic() - began}
        if self.ranks.rank == 0:
            logits = {} if fitted.valid_logits is None else {"valid": fitted.valid_logits}
            write_tensors(path, TRIAL_FORMAT, logits, notes)
        return Outcome(fitted, float(notes["seconds"]))

    def _line(self, trial: Trial, logits: Array | None) -> dict[str, Any]:
        line: dict[str, Any] = {"model": trial.name, "kind": trial.kind}
        if logits is None:
            return line | {
                f"valid_{self.search.metric}": None,
                "interval": None,
                "skipped": self._passed_over[trial.name],
            }
        fitted, seconds = self.outcomes[trial.name]
        return (
            line
            | self.valid.figure(logits, "valid")
            | {"seconds": seconds, "rounds": fitted.rounds, "cut_short": fitted.cut_short}
        )

    def _refit(self) -> None:
        """The baseline too, or the comparison would flatter the graph. A refit that is cut short is not used."""
        search = self.search
        assert search.blend
        weights = search.blend.weights
        names = sorted(weights, key=lambda name: (search.trial(name).kind != "trees", -weights[name]))
        for name in dict.fromkeys([*[NO_GRAPH] * (NO_GRAPH in self.outcomes), *names]) if self.settings.refit else ():
            outcome = name != CONSTANT and self._outcome(search.trial(name), self.outcomes[name].fitted.rounds)
            if outcome and not outcome.fitted.cut_short:
                search.refitted.append(name)
        if search.refitted:
            log.info(f"refitted on the training and validation examples: {', '.join(search.refitted)}")

    def _test(self, baselines: list[str]) -> dict[str, Any]:
        search, target, started = self.search, self.problem.target, time.monotonic()
        assert search.blend
        rows = (every := self.splits["test"])[sample_of(len(every), MAX_TESTED)]
        if not len(rows):
            return {"baselines": {}, "test_interval": None}
        if len(rows) < len(every):
            log.info(f"a sample of {len(rows):,} test examples is scored; `graphmill eval` scores all {len(every):,}")
        logits, entities = self.test_logits(rows, list(dict.fromkeys([*search.blend.weights, *baselines])))
        scorer, kept = Scorer(target, rows, entities, search.metric), search.blend.logits(logits, target)
        results = scorer.tested(kept, {name: logits[name] for name in baselines})
        return results | {"eval_seconds": time.monotonic() - started}

    def _usual_keys(self, seconds: float) -> dict[str, Any]:
        """Those of `gnn train`."""
        target, splits = self.problem.target, self.splits
        fits = [outcome.fitted for outcome in self.outcomes.values()]
        on_time = _LATE not in self._passed_over.values() and not any(fit.cut_short for fit in fits)
        keys: dict[str, Any] = {
            f"{split}_{name}": None for split in ("valid", "test") for name in (*target.metrics, "accuracy")
        }
        keys |= dict.fromkeys(("step_ms", "epochs", "best_epoch", "eval_seconds", "loss"))
        keys |= {"steps": sum(fit.rounds for fit in fits), "train_seconds": seconds, "ranks": self.ranks.size}
        keys |= {
            "ended_by": "plan" if on_time else "budget",
            "examples": {name: len(rows) for name, rows in splits.items()},
        }
        keys |= {"features": self.features, "left_out": self.search.left_out}
        return keys | {key: value for key, value in target.describe().items() if key in ("positive", "threshold")}


class RowSearcher(Searcher):
    """For the nodes or edges of one graph."""

    def __init__(self, prepared: Preparation, search: Search, folder: AutoFolder, started: float) -> None:
        super().__init__(prepared.problem, prepared.settings, search, folder, started)
        self.prepared, self.splits, self.features = prepared, prepared.splits, len(prepared.planned.plan.features())
        self.trees = TreeFitter(prepared.problem, prepared.planned.plan, prepared.features_for)

    def fit(self, trial: Trial, fit: Fit) -> Fitted:
        fit = replace(fit, warm_start=self.prepared.warm.source(trial)) if self.prepared.warm else fit
        if trial.kind == "trees":
            return self.trees.fit(trial, fit)
        from graphmill.training.auto.networks import fit_network

        return fit_network(self.problem, trial, fit)

    def write_model(self) -> None:
        """The features of the validation examples, which in time are the latest that the model knows."""
        rows = self.valid.rows if len(self.valid.rows) >= 500 else self.problem.learned(refit=True)
        examples = self.problem.examples.take(rows[sample_of(len(rows), _DRIFT_EXAMPLES)])
        matrix = self.prepared.features_for("refit").matrix_together(examples)
        if self.ranks.rank == 0:
            self.folder.write_model(describe_features(matrix))

    def test_logits(self, rows: Array, names: list[str]) -> tuple[dict[str, Array], Array]:
        del self.trees
        prepared, examples = self.prepared, self.prepared.made.examples.take(rows)
        with readable_run(self.ranks, self.folder) as folder:
            target = self.problem.target.describe()
            model = RunModel(folder, self.search, target, prepared.graph, prepared.memory, self.ranks)
            return model.member_logits(examples, names), examples.rows
