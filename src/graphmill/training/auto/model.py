"""What a run of `graphmill train` kept, on its own store or on another: examples in, logits out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from graphmill.features.computing import GraphFeatures
from graphmill.features.tables import Tables
from graphmill.ingest.options import Options
from graphmill.ingest.recoding import with_encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.models.trees import Trees
from graphmill.questions.asking import as_known, own_past, readable
from graphmill.questions.base import Labelled, log
from graphmill.questions.files import read_examples
from graphmill.questions.own_labels import at_own_times, own_labelled
from graphmill.questions.staleness import Activity
from graphmill.runtime.ranks import Ranks
from graphmill.sources.examples import ExampleRows, KnownLabels
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.tasks.targets import Regression, Target
from graphmill.training.auto.files import AutoFolder, Search

if TYPE_CHECKING:
    from graphmill.sources.message_graph import Histories
    from graphmill.training.auto.network import Network

_CHUNK_EXAMPLES = 1 << 16


def standardised(labels: KnownLabels | None, target: Target) -> KnownLabels | None:
    """As networks read them."""
    if labels is None or not isinstance(target, Regression):
        return labels
    return replace(labels, values=((labels.values - target.centre) / target.spread).astype(np.float32))


class RunModel:
    """Any number of threads may ask at once. An answer depends on nothing after the example's time.

    Several ranks all ask alike, each from one thread, and each gets the whole answer.
    """

    def __init__(
        self,
        folder: AutoFolder,
        search: Search,
        description: dict[str, object],
        graph: Graph,
        memory: int | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """`description` is the target's."""
        self.folder, self.search, self.question, self.graph, self.memory = (
            folder,
            search,
            search.question,
            graph,
            memory,
        )
        self.target, self.plan, self.projections = Target.described(description), *folder.read_features()
        self.classes: list[object] = description["classes"]  # type: ignore[assignment]
        self.tables = Tables(
            with_encodings(graph, self.plan.encodings) if self.plan.encodings else graph, memory, ranks
        )
        self.tables[self.question.subject.name]  # A store of other tables is refused now.
        self.more_labels: Labelled | None = (
            None  # Later ones than the run's, if they are set before the first question.
        )
        self.loaded_trees, self._networks = dict[str, Trees](), dict[str, "Network"]()
        self.histories: dict[str, Histories] = {}

    @cached_property
    def labelled(self) -> Labelled | None:
        """The store's own labels, or else the examples that the run was trained on, as far as the store has them."""
        if self.question.origin == "labels":
            made = own_labelled(self.graph, self.question)
        else:
            made = self.read(self.folder.examples, Options(), skip_unknown=True)
            made = made.take(np.flatnonzero(made.examples.rows >= 0))
        return made and made.with_classes(self.classes, None)

    def read(self, path: object, options: Options, skip_unknown: bool = False) -> Labelled:
        from pathlib import Path

        options = replace(options, label_kind="classes" if self.classes else "numbers")
        file = read_examples(
            Path(str(path)), self.graph, self.question.subject.name, options, skip_unknown=skip_unknown
        )
        return file.labelled(Path(str(path)))

    @cached_property
    def labels(self) -> KnownLabels | None:
        """Those that are the same for every example."""
        if self.question.origin == "target" or self.question.label_delay is None:
            return None
        if not (made := self.labelled or self._remembered()):
            if self.plan.labels:
                log.warning(
                    f"{self.graph.name}: has none of the labels that the run reads from neighbours, so it predicts "
                    "worse. Import it with those that are known, or train with --label-delay never"
                )
            return None
        known = as_known(self.question, made.take(readable(made, self.question)))
        if (
            known
            and known.known_at is not None
            and self.more_labels
            and (more := as_known(self.question, self.more_labels))
        ):
            assert more.known_at is not None
            more = more.take(np.flatnonzero(more.known_at > known.known_at.max()))
            parts = zip(vars(known).values(), vars(more).values(), strict=True)
            return KnownLabels(*(np.concatenate(pair) for pair in parts))
        return known

    def _remembered(self) -> Labelled | None:
        """For a store without labels: the run's own, of the nodes that are the same by their id and their time."""
        question = self.question
        if question.origin != "labels" or question.subject.kind == "edge":
            return None
        if not question.timed and self.graph.node_sets[question.subject.name].ids is None:
            return None
        made = self.read(self.folder.examples, Options(), skip_unknown=True)
        made = made.take(np.flatnonzero(made.examples.rows >= 0)).with_classes(self.classes, None)
        if not question.timed:
            return made
        return made.take(
            np.flatnonzero(at_own_times(self.graph, question, made.examples.rows).times == made.examples.times)
        )

    def seen(self, examples: ExampleRows) -> ExampleRows:
        """From their own times to those of the data that they see."""
        if examples.times is None:
            return examples
        if self.tables.span is None or self.tables.dated != self.question.dated:
            kind = "dates" if self.question.dated else "numbers"
            raise InputError(f"{self.graph.name}: the run was trained on times that are {kind}. Import it with those.")
        times = np.where(np.isfinite(examples.times), examples.times, np.nextafter(self.tables.span[1], np.inf))
        examples = ExampleRows(examples.rows, times)
        return examples if self.question.longest_gap is None else self._activity.seen(self.question, examples)

    def features(self, examples: ExampleRows) -> GraphFeatures:
        """For examples as they are `seen`."""
        if self.question.origin != "target" or not self.plan.labels:
            return self._features
        return GraphFeatures(
            self.plan, self.projections, self.tables, own_past(self.tables, self.question, self.classes, examples)
        )

    def use_running(self, features: GraphFeatures, histories: dict[str, Histories]) -> None:
        """Where its graph has only a part of the rows. `histories` are by network."""
        vars(self)["_features"], self.histories = features, histories

    def logits(self, examples: ExampleRows) -> Array:
        """float32 [examples, outputs], calibrated."""
        assert self.search.blend
        return self.search.blend.logits(self.member_logits(examples, self.search.blend.weights), self.target)

    def member_logits(self, examples: ExampleRows, names: Iterable[str]) -> dict[str, Array]:
        examples, kinds = self.seen(examples), {name: self.search.trial(name).kind for name in names}
        out = {name: np.zeros((len(examples), self.target.classes), np.float32) for name in kinds}
        trees, order = [name for name in kinds if kinds[name] == "trees"], self._own(examples)
        for start in range(0, len(order) if trees else 0, _CHUNK_EXAMPLES):
            some = examples.take(places := order[start : start + _CHUNK_EXAMPLES])
            for own, matrix in self.features(some).chunks(some):
                for name in trees:
                    out[name][places[own]] = self.trees(name).logits(matrix)
        for name, kind in kinds.items():
            if kind == "trees":
                self.tables.ranks.all_reduce(out[name])
            elif len(examples):
                out[name][:] = self.search.constant if kind == "constant" else self.network(name).logits(examples)
        return out

    def _own(self, examples: ExampleRows) -> Array:
        """The positions of those whose features this rank computes, with an entity's together."""
        own = self.tables.own(self.question.subject.name, examples.rows)
        if self.tables.ranks.size > 1:
            self.labels  # noqa: B018  Reading them is a collective, which a rank without examples would miss.
        return np.asarray(own[np.argsort(examples.rows[own], kind="stable")])

    def trees(self, name: str) -> Trees:
        if name not in self.loaded_trees:
            self.loaded_trees[name] = Trees.load(self.folder.final(self.search, name))
        return self.loaded_trees[name]

    def network(self, name: str) -> Network:
        if name not in self._networks:
            self._networks[name] = self.network_on(name, self.graph, self.labels)
        return self._networks[name]

    def network_on(self, name: str, graph: Graph, labels: KnownLabels | None) -> Network:
        from graphmill.training.auto.network import Network

        folder = self.folder.final(self.search, name)
        return Network(
            folder,
            graph,
            self.question.subject,
            standardised(labels, self.target),
            self.memory,
            self.tables.ranks,
            self.histories.get(name),
        )

    @cached_property
    def _features(self) -> GraphFeatures:
        return GraphFeatures(self.plan, self.projections, self.tables, self.labels)

    @cached_property
    def _activity(self) -> Activity:
        return Activity(self.tables, self.question.subject.name, float(self.question.longest_gap or 1) / 8)
