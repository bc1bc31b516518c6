"""From a store and flags to a problem, its features and its trials."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from graphmill.features.computing import GraphFeatures
from graphmill.features.planning import FeatureRequest, PlannedFeatures, plan_features
from graphmill.features.spec import FeaturePlan
from graphmill.features.tables import Tables
from graphmill.ingest.recoding import with_encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.questions.asking import as_known, ask, check_splits, columns_to_leave_out, describe_examples, own_past
from graphmill.questions.base import Labelled
from graphmill.questions.staleness import fit_gaps
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.first_rank import decided, on_first_rank
from graphmill.settings.auto import AutoSettings
from graphmill.sources.durations import budget_seconds
from graphmill.sources.examples import KnownLabels
from graphmill.sources.holding import with_whole_sizes
from graphmill.sources.sharding import ALONE
from graphmill.store import Categories, Graph
from graphmill.tasks.targets import Binary, Target
from graphmill.training.auto import planning
from graphmill.training.auto.files import AutoFolder, Search
from graphmill.training.auto.model import standardised
from graphmill.training.auto.problem import Problem, Trial
from graphmill.training.auto.scoring import constant_logits
from graphmill.training.auto.warm_start import WarmStart

log = logging.getLogger("graphmill")


@dataclass
class Preparation:
    """All of it is a function of the store and the settings. Each rank has one, and rank 0 plans."""

    graph: Graph
    settings: AutoSettings
    memory: int | None
    warm_start: Path | None = None  # where this rank reads that run
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        settings, self.seconds = self.settings, budget_seconds(self.settings.budget)
        self.tables = Tables(self.graph, self.memory, self.ranks)
        self.warm = WarmStart(AutoFolder(self.warm_start)) if self.warm_start else None
        self.question, made = ask(self.tables, settings, settings.seed, planning.most_examples(self.seconds))
        self.made = self.warm.examples(self.tables, self.question, made) if self.warm else made
        check_splits(self.made, settings.examples or self.graph.name)
        self.target, self.splits = self._target(self.made), self.made.splits
        self.metric = planning.chosen_metric(self.target, self.splits["train"], settings.metric)
        log.info(
            f"{self.target.kind} task on {self.question.subject.name}: {describe_examples(self.made, self.question)}"
        )
        self.examples = self.made.examples
        if self.question.timed and self.question.origin != "labels":
            self.examples = fit_gaps(self.tables, self.question, self.examples, self.splits)
        train = self.examples.take(self.splits["train"])
        judge = partial(columns_to_leave_out, self.tables, self.question, train, settings.keep_columns)
        self.left_out: dict[str, dict[str, str]] = decided(self.ranks, judge)
        self._known = None if self.question.origin == "target" else as_known(self.question, self.made)

    def _target(self, made: Labelled) -> Target:
        earlier = self.warm.record.model if self.warm else {}
        return planning.fitted_target(made, self.settings.target or self.graph.name, self.settings.positive, earlier)

    @cached_property
    def problem(self) -> Problem:
        question, settings = self.question, self.settings
        return Problem(
            self.graph,
            question.subject,
            self.examples,
            self.splits,
            self.target,
            self.metric,
            standardised(self._known, self.target),
            settings.seed,
            {table: list(columns) for table, columns in self.left_out.items()},
            question.origin == "labels" and not (self.warm or settings.split or settings.split_fractions),
            question.as_of,
            self.memory,
            ranks=self.ranks,
        )

    @cached_property
    def _past(self) -> KnownLabels | None:
        return own_past(self.tables, self.question, self.made.classes, self.examples, together=True)

    def labels_for(self, stage: Any) -> KnownLabels | None:
        return (
            self._past
            if self.question.origin == "target"
            else replace(self.problem, labels=self._known).labels_for(stage)
        )

    @cached_property
    def planned(self) -> PlannedFeatures:
        if self.warm:
            return PlannedFeatures(*self.warm.folder.read_features(), 0.0)
        splits, aggregate = self.splits, self.question.aggregate
        rows = min(len(splits["train"]), planning.most_examples(self.seconds))
        held_out = self.examples.rows[np.concatenate([splits["valid"], splits["test"]])]
        request = FeatureRequest(
            self.question.subject,
            self.examples.take(splits["train"]),
            lambda chosen: self.made.outputs(splits["train"][chosen]),
            self.labels_for("train"),
            self.made.label_columns(self.target.positive if isinstance(self.target, Binary) else 1),
            aggregate.window if aggregate else None,
            self.problem.left_out,
            np.setdiff1d(held_out, self.examples.rows[splits["train"]]),
            2 * (rows + len(splits["valid"])) + min(len(splits["test"]), planning.MAX_TESTED),
            planning.FEATURE_SHARE * self.seconds,
        )

        def plan() -> tuple[tuple[FeaturePlan, float], dict[str, Array]]:
            found, projections, seconds = plan_features(self.tables, request)
            return (found, seconds), dict(projections)

        (found, seconds), projections = on_first_rank(self.ranks, plan, tuple[FeaturePlan, float])
        return PlannedFeatures(found, projections, seconds)

    def features_for(self, stage: str) -> GraphFeatures:
        plan, projections, _ = self.planned
        tables = (
            Tables(with_encodings(self.graph, plan.encodings), self.memory, self.ranks)
            if self.warm and plan.encodings
            else self.tables
        )
        return GraphFeatures(plan, projections, tables, self.labels_for(stage))

    def search(self) -> Search:
        with_trees, networks = planning.wanted_kinds(self.settings.models)
        plan = self.planned.plan
        columns = planning.TreeColumns(len(plan.features()), len(planning.own_columns(plan)), bool(plan.labels))
        trials = planning.plan_trees(self.problem, columns, planning.TREE_SHARE * self.seconds, with_trees)
        if self.warm:
            trials = self.warm.trials(trials)
        elif networks is not None:
            trials += self._networks(networks)
        trials = self.ranks.broadcast_json(trials, list[Trial]) if self.ranks.size > 1 else trials  # Memories differ.
        return Search(
            self.question,
            self.metric,
            trials,
            self.left_out,
            self._digest(),
            constant_logits(self.target, self.splits["train"], self.metric),
        )

    def _networks(self, named: Sequence[str]) -> list[Trial]:
        from graphmill.training.auto.networks import plan_networks

        problem = replace(self.problem, graph=with_whole_sizes(self.graph))
        return plan_networks(problem, planning.NETWORK_SHARE * self.seconds, named)

    def _digest(self) -> str:
        made, digest = self.made, xxhash.xxh3_64()
        labels = made.labels.codes if isinstance(made.labels, Categories) else made.labels
        for array in made.examples.rows, made.examples.times, labels, made.split:
            digest.update(b"" if array is None else np.ascontiguousarray(array).tobytes())
        return digest.hexdigest()
