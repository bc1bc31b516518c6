"""A run's model on a store: its own, or another with new entities, relations and facts."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules.paths import RuleTable
from graphmill.models.completion.completer import Completer, Coverage
from graphmill.models.completion.entity_scores import divided
from graphmill.models.completion.facts import Facts
from graphmill.models.completion.new_entities import folded_in, renumbered, role_means
from graphmill.models.completion.rules import mine, no_rules, with_relations
from graphmill.models.kge.embeddings import Embeddings
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import MODEL, NAMES
from graphmill.sources.triples import KnowledgeGraph, Triples, open_whole
from graphmill.sources.vocabularies import Vocabularies
from graphmill.store import Graph
from graphmill.store.records import as_text
from graphmill.support.errors import InputError, spelled
from graphmill.training.completion.files import OneModelFolder, open_folder, unpack
from graphmill.training.completion.splits import facts_of, without_times
from graphmill.training.kge.run_files import stored_graph
from graphmill.training.kge.trained_triples import inherit

_MINED = 500  # triples

log = logging.getLogger("graphmill")


class RunModel:
    """Entities are numbered as in the store, and relations as in the run, with the store's new ones after them."""

    def __init__(self, run: Path, store: str | Path | Graph | None, ranks: Ranks | None = None) -> None:
        """`ranks` divide the queries and the entities' rows, inside `serving`."""
        self.folder = folder = open_folder(run)
        self.record, self.search = folder.finished()
        if isinstance(store, Graph):
            graph = KnowledgeGraph(store)
        else:
            graph = open_whole(Path(store) if store else stored_graph(folder, self.record, None), ranks or Ranks())
        self.is_own = graph.graph.digest == self.record.store.digest
        self._trained = Vocabularies.read(run / NAMES)
        self.graph = self._with_the_runs_times(graph if self.is_own else self._with_the_runs_relations(graph))
        if self.is_own and isinstance(folder, OneModelFolder):
            folder.stored_triples = graph.train
        self.names, self.weights = Vocabularies.of(self.graph), folder.read_model()
        self._mined: dict[int, RuleTable] = {}
        if not self.is_own:
            self._mention_missing_entities()

    @cached_property
    def evaluated(self) -> Completer:
        """The model whose figures are reported. Of held-out triples it sees only earlier ones, and without times
        none."""
        return self._completer(facts_of(self.graph, self.search.unit), self.graph.train, refit=False)

    @cached_property
    def delivered(self) -> Completer:
        """With all of the store's facts, and the embeddings that were fitted again."""
        if self.search.timed and not self.search.refitted:
            return self.evaluated
        facts = self.evaluated.facts if self.search.timed else facts_of(self.graph, None, every_split=True)
        return self._completer(facts, self._everything, refit=True)

    @cached_property
    def best_embedding(self) -> Embeddings | None:
        if (name := self.search.best_embedding) is None:
            return None
        if not self.search.timed and name in self.search.needed and self.graph.ranks.size == 1:
            return self.delivered.embeddings[name]
        return self._embeddings(name, self._everything, refit=True)[0]

    def with_rules(self, relation: int) -> Completer:
        """The delivered model. If the run has no path rules, those of one relation are mined now, to explain by."""
        if self.search.plan.rules:
            return self.delivered
        if relation not in self._mined:
            own = self._everything[np.flatnonzero(self._everything.relations == relation)]
            self._mined[relation] = mine(
                self.delivered.facts, own[np.random.default_rng(0).permutation(len(own))[:_MINED]]
            )
        return replace(self.delivered, rules=self._mined[relation])

    def for_evaluation(self) -> KnowledgeGraph:
        """It knows which of another store's held-out triples the embeddings have learned."""
        graph = self.graph.regrouped(self.graph.train, **self.graph.held_out)
        if not (self.is_own or self.search.timed) and self.search.needed:
            graph.inherited = inherit(self.folder.nested(self.search.needed[0]).path, graph)
        return graph

    @cached_property
    def _everything(self) -> Triples:
        return Triples.joined(self.graph.known())

    @cached_property
    def _trained_rows(self) -> Array:
        """Each entity's number in the run, or -1."""
        return self._trained.entities.find(self.names.entities.text)

    def _mention_missing_entities(self) -> None:
        """Such a store is most likely meant as an addition to the run's."""
        shared, trained = np.count_nonzero(self._trained_rows >= 0), len(self._trained.entities)
        if 0 < shared < trained / 2:
            log.warning(
                f"{self.graph.name}: has only {shared:,} of the run's {trained:,} entities, and its own triples are "
                "all the facts and candidates. To add to the run's, import a folder of the old triples and the new."
            )

    def _completer(self, facts: Facts, triples: Triples, refit: bool) -> Completer:
        relations = self.graph.relations
        rules, rankers = unpack(self.weights, len(self._trained.relations), self.folder.path / MODEL)
        rules = with_relations(rules, relations) if rules else no_rules(relations)
        rankers = {name: ranker.widened(ranker.signals, relations) for name, ranker in rankers.items()}
        # With times, a row that was made of a new entity's triples would know the later ones.
        found = {name: self._embeddings(name, None if facts.timed else triples, refit) for name in self.search.needed}
        coverage = next((own for _, own in found.values()), None)
        embeddings = {name: divided(own, self.graph.ranks) for name, (own, _) in found.items()}
        return Completer(facts, rules, embeddings, coverage, rankers, self.graph.ranks)

    def _embeddings(self, name: str, triples: Triples | None, refit: bool) -> tuple[Embeddings, Coverage]:
        refit &= name in self.search.refitted
        until = self.search.refitted_until if refit else self.search.trained_until
        trained = self.folder.read_embeddings(name, refit)
        model, coverage = trained, self.folder.read_coverage(name, until, refit)
        if not self.is_own:
            model, coverage = renumbered(model, coverage, self._trained_rows, self.graph.relations)
        if triples is not None and not (coverage.entities[triples.heads] & coverage.entities[triples.tails]).all():
            roles = role_means(trained, self.folder.read_triples(name, refit), self.graph.relations)
            model = folded_in(model, coverage, triples, roles)
        return model, coverage

    def _with_the_runs_relations(self, graph: KnowledgeGraph) -> KnowledgeGraph:
        ours, theirs = self._trained.relations, Vocabularies.of(graph).relations.text
        numbers: Array = ours.find(theirs)
        if (is_new := numbers < 0).all():
            raise InputError(
                f"{graph.name}: has none of the run's relations. Its own are such as {spelled(theirs[0].as_py())}, and "
                f"the run's such as {spelled(ours.text[0].as_py())}. Write them the same way, or train on this store."
            )
        if is_new.any():
            log.info(f"{graph.name}: {is_new.sum():,} of its relations are new to the run, which has no paths for them")
        numbers[is_new] = len(ours) + np.arange(is_new.sum())

        def moved(triples: Triples) -> Triples:
            return replace(triples, relations=numbers.astype(np.int32)[triples.relations])

        graph = graph.regrouped(moved(graph.train), **{name: moved(own) for name, own in graph.held_out.items()})
        graph.relation_names = (
            as_text(pa.concat_arrays([ours.text, theirs.filter(is_new)])) if is_new.any() else ours.ids
        )
        graph.relations = len(graph.relation_names)
        return graph

    def _with_the_runs_times(self, graph: KnowledgeGraph) -> KnowledgeGraph:
        if not self.search.timed:
            return without_times(graph)
        if graph.train.times is None or (graph.train.times.dtype.kind == "M") != self.search.dated:
            kind = "dates" if self.search.dated else "numbers as times"
            raise InputError(f"{graph.name}: the run was trained on triples with {kind}. Import these with such too.")
        return graph
