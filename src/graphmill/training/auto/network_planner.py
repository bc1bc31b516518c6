"""From a `Problem` and a trial's settings to a task, a model and a source."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from graphmill.inference.base import InferenceOptions
from graphmill.ingest.encoding import store_encodings
from graphmill.ingest.recoding import derived
from graphmill.kernels.cpu.jit import Array
from graphmill.models.base import Model
from graphmill.models.estimator import Estimator
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.spec import ModelSpec
from graphmill.settings.gnn import END, OWN_TIME, GnnSettings
from graphmill.sources.base import GraphSource
from graphmill.sources.examples import KnownLabels, cutoffs
from graphmill.sources.opening import source_of
from graphmill.store import LABEL, Categories, Graph
from graphmill.store.times import time_columns
from graphmill.tasks.base import Evaluable
from graphmill.tasks.examples.as_of import has_times
from graphmill.tasks.examples.base import with_own_rows
from graphmill.tasks.examples.edges import EdgeExamples
from graphmill.tasks.examples.given import GivenExamples
from graphmill.tasks.examples.nodes import NodeExamples, node_messages
from graphmill.tasks.examples.visibility import Visibility
from graphmill.tasks.supervised import SupervisedTask
from graphmill.tasks.targets import Binary, Metrics, Regression
from graphmill.training.auto.network import example_logits
from graphmill.training.auto.problem import Problem
from graphmill.training.gnn.planning import Plan, Planner
from graphmill.training.gnn.routing import reads_edge_features, with_usual_task

Settled = tuple[GnnSettings, ModelSpec]


class GivenTask(SupervisedTask):
    examples: GivenExamples

    def __init__(self, examples: GivenExamples, problem: Problem, settings: GnnSettings) -> None:
        super().__init__(examples, problem.target, settings)
        if settings.known_labels:
            self._seeds = with_own_rows(self._seeds, examples.listed.rows[examples.splits["train"]])

    def evaluate(
        self, model: Evaluable, source: GraphSource, splits: Sequence[str], options: InferenceOptions
    ) -> dict[str, Metrics]:
        if not isinstance(model, Model):  # It goes through the batches.
            return super().evaluate(model, source, splits, options)
        subject, listed, scores = self.examples.subject, self.examples.listed, {}
        for name in splits:
            some = self.examples.splits[name]
            logits = example_logits(model, source, subject, listed.take(some), options)
            scores[name] = self.target.score(self.target.condense(logits, some), some)
        return scores


class ProblemPlanner(Planner):
    """Whatever is chosen or fitted here, the training split alone decides, so that a refit is the same model."""

    def __init__(
        self, problem: Problem, graph: Graph, given: dict[str, Any], settled: Settled | None, refit: bool
    ) -> None:
        """`graph` is the problem's, `without_columns` that are left out."""
        self.problem, self.refit, (kind, name) = problem, refit, (problem.subject.kind, problem.subject.name)
        given = given | {"task": kind, f"{kind}_type": name, "seed": problem.seed, "metric": problem.metric}
        if isinstance(problem.target, Binary):
            given["positive"] = str(problem.target.describe()["positive"])
        if problem.examples.times is not None and problem.subject.strict:
            given["as_of"] = OWN_TIME
        elif problem.examples.times is not None or has_times(graph):
            given["as_of"] = END  # An example brings its time along, and for embeddings that is the end.
        if kind == "node" and problem.examples.times is None:
            graph = _labelled(graph, problem, problem.splits["train"])
        if not given.get("encode_columns"):
            given = with_usual_task(graph, given)
        else:
            given["edge_features"] = reads_edge_features(graph, given, name if kind == "edge" else None)
        super().__init__(source_of(graph, problem.ranks), None, given, settled, problem.memory)
        self.given["evaluate"] = False  # The store's held-out splits, which it would check, have no labels here.
        if settled:
            self.settled = msgspec.structs.replace(settled[0], evaluate=False), settled[1]

    def plan_for(self, valid: Array) -> tuple[Plan, NodeExamples | EdgeExamples]:
        """It validates on `valid`."""
        problem, learned = self.problem, self.problem.learned(self.refit)
        plan, subject = self._encoded() if self.given.get("encode_columns") else (self.plan(), None)
        model, subject = plan.model, subject or NodeExamples(plan.source, problem.subject.name)
        if isinstance(model, Estimator):  # It takes nodes, and has one fit to choose from.
            graph = _labelled(self.graph, problem, learned)
            return Planner(
                source_of(graph, problem.ranks), None, self.given, (model.settings, model.spec)
            ).plan(), subject
        model.settings = msgspec.structs.replace(model.settings, evaluate=not self.refit)
        if isinstance(model, EncoderModel):
            model.read_labels(plan.source.graph, usable_labels(problem, self.refit))
        examples = GivenExamples(subject, problem.examples, {"train": learned, "valid": valid})
        return plan._replace(task=GivenTask(examples, problem, model.settings)), subject

    def _encoded(self) -> tuple[Plan, NodeExamples | EdgeExamples | None]:
        problem, (kind, name) = self.problem, (self.problem.subject.kind, self.problem.subject.name)
        train, target = problem.examples.take(problem.splits["train"]), problem.target
        settings = self._settings({}, "small", target.kind, target.metrics)
        until = None if train.times is None else _as_graph_time(self.graph, train.times.max())
        labelled = name if kind == "node" and train.times is None else None
        edges = {name: np.unique(train.rows)} if kind == "edge" else {}
        visible = self._fit(Visibility(until, labelled=labelled, edges=edges))
        labels = usable_labels(problem, self.refit)
        sizes: dict[str, Any] = {
            "outputs": target.classes,
            "timed_labels": bool(labels and labels.known_at is not None),
        }
        subject = EdgeExamples(self.graph, name, settings) if kind == "edge" else None
        if subject and subject.features is not None:
            sizes["edge_features"] = subject.features.shape[1]
        messages = subject.graph if subject else node_messages(self.graph, name, settings)
        model, source = self._model(
            messages.with_histories(problem.histories), settings, "small", visible, kind, name, **sizes
        )
        return Plan(None, model, source, store_encodings(self.graph)), subject  # type: ignore[arg-type]


def usable_labels(problem: Problem, refit: bool) -> KnownLabels | None:
    """One set for training and validation: a label with a time hides itself from all examples before that."""
    if (labels := problem.labels) is None:
        return problem.known
    if labels.known_at is None:
        return problem.labels_for("refit" if refit else "train")
    if (labels.known_at <= cutoffs(problem.examples, problem.subject)).any():
        raise ValueError("an example would see its own label")
    return problem.labels_for("refit" if refit else "valid")


def _labelled(graph: Graph, problem: Problem, learned: Array) -> Graph:
    """As `gnn train` expects it, with the labels of `learned` and no others."""
    name, target, rows = problem.subject.name, problem.target, problem.examples.rows
    nodes, known = graph.node_sets[name], target.take(learned)
    is_number = isinstance(target, Regression)
    column = np.full((nodes.count, *known.shape[1:]), np.nan if is_number else -1, known.dtype)
    column[rows[learned]] = known
    splits = {split: rows[some[~np.isin(some, learned)]] for split, some in problem.splits.items()}
    columns = nodes.columns | {LABEL: column if is_number else Categories(column, target.names)}
    own = replace(nodes, columns=columns, splits=splits | {"train": rows[learned]})
    return derived(graph, graph.node_sets | {name: own}, graph.edge_sets, graph._report)


def _as_graph_time(graph: Graph, time: float) -> Any:
    columns = time_columns(graph)
    is_date = not columns or columns[0].dtype.kind == "M"
    return np.datetime64(int(min(time, 2.0**61)), "us") if is_date else time
