"""What to try, from the budget and the data's size alone. No clock is read, so the same job tries the same again."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphmill.features.spec import FeaturePlan
from graphmill.kernels.cpu.jit import Array
from graphmill.questions.base import Labelled
from graphmill.settings.auto import NETWORKS, TREES
from graphmill.store import Categories
from graphmill.support.errors import InputError, suggest
from graphmill.support.memory import machine_memory
from graphmill.tasks.targets import Binary, Regression, Target
from graphmill.training.auto.files import CONSTANT, NO_GRAPH
from graphmill.training.auto.problem import Problem, Trial

# Shares of the budget, on two cores. The rest is for refits, and for a slower machine.
FEATURE_SHARE, TREE_SHARE, NETWORK_SHARE = 0.1, 0.15, 1 / 3
MAX_TESTED = 200_000  # Of more test examples, a sample is scored.

_CELL_SECONDS, _SPLIT_SECONDS, _BINNING_SECONDS = 1.2e-9, 1.5e-6, 2e-8  # a round's row and feature; a leaf's; once
_SCORING_SECONDS = 2e-8  # an example in a tree
_MAX_LEAVES = 200_000  # of a model, so that its file stays small
_LEAST_ROUNDS = 20
_LEAST_ROWS, _MANY_ROWS = 2000, 30_000
_EXAMPLES_A_SECOND = 1000

log = logging.getLogger("graphmill")


class _Size(NamedTuple):
    rows: int  # that are learned from
    scored: int
    features: int
    parts: int  # trees in a round


class TreeColumns(NamedTuple):
    all: int
    own: int  # that a user has without the graph
    has_labels: bool = False


def most_examples(seconds: float) -> int:
    """That are made for a question about the future."""
    return int(np.clip(seconds * _EXAMPLES_A_SECOND, 20_000, 20_000_000))


def wanted_kinds(models: Sequence[str]) -> tuple[bool, list[str] | None]:
    """Whether trees are tried, and which networks: None for none, and no names for the usual ones."""
    named = [name for name in models if name not in (TREES, NETWORKS)]
    return not models or TREES in models, named if named or not models or NETWORKS in models else None


def fitted_target(made: Labelled, where: str, positive: str | None, earlier: Mapping[str, Any]) -> Target:
    """`earlier` is the model of a run that is gone on from."""
    target, train = Target.of(made.labels), made.splits["train"]
    learned = made.labels.codes[train] if isinstance(made.labels, Categories) else made.labels[train]
    if (learned == learned[0]).all():
        raise InputError(
            f"{where}: all {len(train):,} training examples have the same label. Ask something that varies."
        )
    target.fit(train)
    if isinstance(target, Regression) and earlier:
        target.centre, target.spread = earlier["centre"], earlier["spread"]
    named = positive or earlier.get("positive")
    target.name_positive(target.usual_positive(train) if named is None and isinstance(target, Binary) else named)
    if isinstance(target, Binary):
        share, name = float(np.mean(learned == target.positive)), target.describe()["positive"]
        log.info(f"the positive class is {name!r}, {share:.1%} of the training examples (see --positive)")
    return target


def chosen_metric(target: Target, train: Array, named: str | None) -> str:
    """The mean absolute error asks for medians, and of skewed amounts those would add up to far too little."""
    if named:
        if named not in target.metrics:
            raise InputError(
                f"--metric {named}: is no metric of a {target.kind} task. {suggest(named, target.metrics)}"
            )
        return named
    if not isinstance(target, Regression):
        return target.metrics[0]
    deviations = (target.take(train) - target.centre) / target.spread
    return "mae" if abs(np.mean(deviations**3)) < 1 else "rmse"


def own_columns(plan: FeaturePlan) -> list[int]:
    """The features that a user has without the graph."""
    return [at for at, one in enumerate(plan.features()) if one.group < 0 or not plan.groups[one.group].path]


def plan_trees(problem: Problem, columns: TreeColumns, seconds: float, with_graph: bool) -> list[Trial]:
    target, count, features = problem.target, len(problem.splits["train"]), columns.all
    own, parts = columns.own, 1 if isinstance(target, Binary | Regression) else target.classes
    room = (problem.memory or machine_memory()) // 4 // (6 * max(1, features))
    rows = max(_LEAST_ROWS, min(count, room))
    scored = len(problem.splits["valid"]) + min(len(problem.splits["test"]), MAX_TESTED) // 2  # Few trials are tested.
    while (
        rows > _LEAST_ROWS
        and _trial("", _settings(rows, features), _Size(rows, 0, features, parts)).seconds > seconds / 2
    ):
        rows = max(_LEAST_ROWS, int(rows * 0.8))
    rows = min(rows, count)
    usual = _settings(rows, features)
    median = {"objective": "l1"} if problem.metric == "mae" else {}
    variants = {TREES: usual | median, "trees-random": usual | median | _randomised(usual, rows)}
    if problem.in_time_order:
        variants["trees-recent"] = usual | median | {"recency": 4.0}
    if columns.has_labels and problem.in_time_order:  # Labels go stale, and then the rest may validate better alone.
        variants["trees-without-labels"] = usual | median | {"labels": False}
    if rows < _MANY_ROWS:
        variants["trees-shallow"] = usual | median | {"num_leaves": 4, "learning_rate": 1.5 * usual["learning_rate"]}
    if rows >= _MANY_ROWS or not problem.in_time_order:
        variants["trees-deep"] = usual | {"num_leaves": 4 * usual["num_leaves"]}
    kept, size = [Trial(CONSTANT, "constant")], _Size(rows, scored, features, parts)
    if own:
        alone = _settings(rows, own) | median | {"graph": False}
        kept.append(_trial(NO_GRAPH, alone, size._replace(features=own), seconds / 3))
    for name, settings in variants.items() if with_graph and features > own else ():
        left = seconds - sum(trial.seconds for trial in kept)
        trial = _trial(name, settings, size, left if name == TREES else np.inf)  # The first is worth a cruder try.
        kept += [trial] * (name == TREES or trial.seconds <= left)
    return [trial for trial in kept if trial.settings.get("rounds", _LEAST_ROUNDS) >= _LEAST_ROUNDS]


def _settings(rows: int, features: int) -> dict[str, Any]:
    """More rows bear larger trees and larger steps."""
    size = float(np.clip(np.log10(rows / 10_000), 0, 2))
    return {
        "learning_rate": round(0.025 * 2.2**size, 3),
        "num_leaves": round(15 * 2.5**size),
        "min_data_in_leaf": int(np.clip(rows // 250, 4, 100)),
        "feature_fraction": round(float(np.clip(4 / np.sqrt(max(features, 1)), 0.1, 0.8)), 2),
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
        "lambda_l2": float(np.clip(rows / 500, 1, 10)),
        "max_bin": 63 if features > 100 else 255,
        "cat_smooth": 50,  # Levels of a category that few entities have are otherwise learned by heart.
        "cat_l2": 50,
        "min_data_per_group": int(np.clip(rows // 100, 5, 100)),
    }


def _randomised(usual: dict[str, Any], rows: int) -> dict[str, Any]:
    """Extremely randomised splits give a smoother function, which blends well."""
    leaves = usual["num_leaves"] * (0.55 if rows < _MANY_ROWS else 2)
    return {"extra_trees": True, "num_leaves": round(leaves), "learning_rate": 1.5 * usual["learning_rate"]}


def _trial(name: str, settings: dict[str, Any], size: _Size, most: float = np.inf) -> Trial:
    """Validation mostly stops it at half of its rounds. Where that passes `most`, it takes fewer, larger steps."""
    rate, used = settings["learning_rate"], size.features * settings["feature_fraction"] + 4
    leaves = min(settings["num_leaves"], max(2, size.rows / settings["min_data_in_leaf"]))
    a_tree = used * (size.rows * _CELL_SECONDS * np.log2(2 + leaves) / 4 + leaves * _SPLIT_SECONDS)
    a_round, binning = (
        size.parts * (a_tree + size.scored * _SCORING_SECONDS),
        size.rows * size.features * _BINNING_SECONDS,
    )
    usual = min(40 / rate, _MAX_LEAVES / size.parts / leaves)
    rounds = int(usual if usual / 2 * a_round <= most else most / a_round)
    settings = settings | {"learning_rate": round(min(0.3, max(rate, 12 / max(1, rounds))), 4)}
    seconds = min(most, rounds / 2 * a_round if rounds == int(usual) else most) + binning
    return Trial(name, "trees", settings | {"rounds": rounds, "rows": size.rows}, round(float(seconds), 2))
