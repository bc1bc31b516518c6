"""Rules, embeddings and their ranker on a stream of triples."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from graphmill.kernels.cpu.rules.paths import RuleTable
from graphmill.models.completion.completer import Completer, Coverage
from graphmill.models.completion.facts import Facts
from graphmill.models.completion.ranker import Ranker
from graphmill.models.completion.rules import no_rules, with_relations
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS, ScoreFunction
from graphmill.models.kge.scores.registry import built_in
from graphmill.runtime.keyed_columns import Ids
from graphmill.runtime.run_folder import MODEL, NAMES, RECORD, TRIALS
from graphmill.settings.completion import BLEND, RULES
from graphmill.settings.kge import make_settings
from graphmill.sources.triples import Triples
from graphmill.sources.vocabularies import Vocabularies
from graphmill.store import EDGE, TIME, Graph
from graphmill.store.appended import as_graph
from graphmill.store.records import ALL, UNDATED, Records, join
from graphmill.store.tensors import Arrays
from graphmill.stream.executors.kge import KgeOptions, TrainKge, admit_triples, copy_run, learn_triples, make_tables
from graphmill.stream.executors.working_set import table_names
from graphmill.stream.model import ModelState
from graphmill.stream.tasks.base import WARM, StreamTask, Unseen, saved, with_baselines
from graphmill.stream.tasks.runs import RUN, pack_run
from graphmill.stream.tasks.triple_facts import StreamFacts, arrived
from graphmill.stream.tasks.triple_rules import (
    affordable,
    count_slice,
    forget_rules,
    learn_ranker,
    with_counts,
    with_learned,
)
from graphmill.stream.tasks.triple_types import TYPES, note_types, types_of, with_types
from graphmill.support.errors import InputError
from graphmill.support.progress import quietly
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import sample_triples
from graphmill.training.completion.files import CompletionFolder, Search, unpack
from graphmill.training.completion.model import RunModel
from graphmill.training.completion.scoring import baselines
from graphmill.training.completion.train import train_completion
from graphmill.training.kge.defaults import slice_settings
from graphmill.training.kge.run_files import read_record
from graphmill.training.refits import StreamRefit

if TYPE_CHECKING:
    from graphmill.stream.executors.base import Context, Slice
    from graphmill.stream.executors.train import TrainSearch

_FACTS = "facts"  # among what is derived from the store
_MOST_LISTED, _CANDIDATES = 1000, 20_000  # triples of a slice that the ranker learns from, and entities for their lists
# The rules see what is recent, and the ranker relies on the embeddings for the long view. So they learn a slice among
# this many older triples for each of its own.
_REPLAY = 2
_KEPT = *TrainKge.shapes_the_model, "loss", "regularizer", "regularization", "dropout", "lr", "relation_lr"


class TripleTask(StreamTask):
    """`embeddings` in its notes name the tables of each. It keeps no times if its first run had none: `timed`."""

    def count(self, flags: dict[str, Any], stop: int) -> int:
        return sum(len(one.sources) for one in arrived(self.history, UNDATED, stop))

    def graph(self, stop: int) -> Graph:
        records = join(arrived(self.history, UNDATED, stop))
        return with_types(as_graph(records, relations=True, dated=self.history.dated), self.model)

    def search(self, flags: dict[str, Any], refit: StreamRefit, stop: int, scratch: Path) -> Path:
        graph = self.graph(stop)
        if not self.model.notes.get("timed", True):
            columns = {name: one for name, one in graph.edges.columns.items() if name != TIME}
            graph = replace(graph, edge_sets={EDGE: replace(graph.edges, columns=columns)})
        store = saved(graph, scratch).path
        assert store
        train_completion(store, scratch / "run", flags, resume=False, force=True, refit=refit)
        return scratch / "run"

    def arrive(self, slice: Slice, context: Context) -> None:
        note_types(slice, context)

    def lend(self, rival: ModelState) -> None:
        rival.notes |= {name: self.model.notes[name] for name in self.model.notes.keys() & {"timed", TYPES}}
        if isinstance(self.model, ModelState) and TYPES in self.model.tables:
            rival.tables[TYPES] = self.model.tables[TYPES]

    def score(self, unseen: Unseen) -> dict[str, float]:
        """In both directions, without the slice's other answers. Without times, facts are neither asked nor ranked."""
        records = unseen.file or join(arrived(self.history, unseen.since, unseen.stop))
        if not (len(records.sources) and (known := self.facts(unseen.since)).entities.count):
            return {}
        asked = known.questions(records, unseen.candidates, unseen.most, unseen.seed)
        if not (count := len(asked.answers) // 2):
            return {}
        completer = self.completer(asked.facts, asked.entities, asked.relations)
        names = {"": self.found.kept} | {name: name for name in baselines(asked.facts.timed)}
        figures = {name: rank_metrics(completer.ranks(own, *asked.ranked)) for name, own in names.items()}
        figures[""] |= {"unknown": asked.unknown, "candidates": asked.facts.width, "examples": count}
        return with_baselines(figures, ("mrr", "hits@10"))

    def learn(self, learner: TrainSearch, slice: Slice, context: Context, stop: int) -> dict[str, float]:
        model, records, figures = context.model, slice.records.select(edges=ALL), dict[str, float]()
        if not len(records.sources):
            return {}
        if self.found.kept in (RULES, BLEND):
            self._learn_rules(model, records, stop, context.seed)
        for name, prefix in model.notes["embeddings"].items():
            score, options = self.score_function(name), KgeOptions(epochs=1, replay=_REPLAY)
            admit_triples(context, records, score, prefix)
            own = {key: getattr(score.settings, key) for key in _KEPT} | {"deterministic": True}
            settings = slice_settings(own, len(model.tables[prefix + ENTITIES]), self.history.edges)
            settings = msgspec.structs.replace(settings, decay_epochs=0)
            figures = learn_triples(
                learner, context, records, settings, learner.epochs(options.epochs), options, prefix
            )
        model.notes["learned"] = stop
        return figures

    def facts(self, stop: int) -> StreamFacts:
        """Of all that arrived before then. They are built again only for another run, or when triples have expired."""
        digest, known = self.history.derived.get(_FACTS, (None, None))
        if digest != self.model.notes[RUN] or known.since != self.history.since or known.until > stop:
            known = StreamFacts(self._relations, self.found.unit, self.found.timed, self.history.since)
            self.history.derived[_FACTS] = self.model.notes[RUN], known
        known.extend(self.history, stop, partial(types_of, self.model))
        return known  # type: ignore[no-any-return]

    def completer(self, facts: Facts, entities: Ids, relations: list[str]) -> Completer:
        """For the candidates and the relations of those names."""
        rankers = {name: one.widened(one.signals, len(relations)) for name, one in self._fitted[1].items()}
        if (kept := self.found.kept) in rankers:
            rankers[kept] = with_learned(self.model, rankers[kept], relations)
        found = {name: self.embeddings(name, entities, relations) for name in self.found.needed}
        coverage, embeddings = (
            next((own for _, own in found.values()), None),
            {name: one[0] for name, one in found.items()},
        )
        return Completer(facts, self._rules(len(relations)), embeddings, coverage, rankers)

    def embeddings(self, name: str, entities: Ids, relations: list[str]) -> tuple[Embeddings, Coverage]:
        model, score = self.model, self.score_function(name)
        prefix, weights = model.notes["embeddings"][name], Arrays()
        for table in score.widths():
            ids = entities if table == ENTITIES else relations
            rows = [model.lookup(own, ids) for own in table_names(score, table, prefix)]
            weights[table] = rows[0] if len(rows) == 1 else np.stack(rows, 1).reshape(-1, rows[0].shape[1])
        trained = model.find(prefix + ENTITIES, entities) >= 0
        weights[ENTITIES][~trained] = weights[ENTITIES].sum(0) / max(1, trained.sum())
        until = float(np.nextafter(model.notes["learned"], -np.inf)) if self.found.timed else -np.inf
        return Embeddings.of(score, weights), Coverage(trained, model.find(prefix + RELATIONS, relations) >= 0, until)

    @property
    def found(self) -> Search:
        return self.run.once("search", lambda: Search.of(self.run.record))

    @property
    def _relations(self) -> list[str]:
        return self.run.once("relations", lambda: [*Vocabularies.read(self.run.path / NAMES).relations.text.tolist()])

    @property
    def _fitted(self) -> tuple[RuleTable | None, dict[str, Ranker]]:
        folder = CompletionFolder(self.run.path)
        return self.run.once("model", lambda: unpack(folder.read_model(), len(self._relations), folder.path / MODEL))

    def _rules(self, relations: int) -> RuleTable:
        rules = self._fitted[0]
        return with_counts(self.model, with_relations(rules, relations)) if rules else no_rules(relations)

    def score_function(self, name: str) -> ScoreFunction:
        nested = CompletionFolder(self.run.path).nested(name)
        return self.run.once(name, lambda: built_in(make_settings(read_record(nested).settings)))

    def _learn_rules(self, model: ModelState, records: Records, stop: int, seed: int) -> None:
        known, most, kept = self.facts(self.until), affordable(model, len(records.sources)), self.found.kept
        asked = known.questions(records, _CANDIDATES, min(most, _MOST_LISTED), seed, withhold=True)
        if len(asked.answers) and known.entities.count:
            completer = self.completer(asked.facts, asked.entities, asked.relations)
            lists, _ = completer.examples(*asked.ranked, kept == BLEND)
            learn_ranker(model, completer.rankers[kept], lists, asked.relations, seed)
        new = sample_triples(known.extend(self.history, stop, partial(types_of, model)), most, seed)
        count_slice(model, known.facts, self._rules(known.facts.relations), new)

    def _pack(self, run: Path) -> Arrays:
        """The embeddings go into tables."""
        return pack_run(run, lambda file: not file.startswith(TRIALS) or file.endswith(RECORD))

    def _take_up(self, model: ModelState, run: Path, stop: int) -> None:
        folder, search = CompletionFolder(run), self.found
        if search.timed and search.dated != self.history.dated:
            kind = "dates" if search.dated else "numbers as times"
            raise InputError(f"{run}: was trained on triples with {kind}. Give the stream an `interval` of that kind.")
        model.notes |= {"embeddings": {}, "learned": stop}
        if "timed" not in model.notes:  # Its own first search may have had too few times.
            model.notes["timed"] = search.timed or not model.notes.get(WARM)
        for name in (name for name in search.embeddings if name in (*search.needed, search.best_embedding)):
            score = self.score_function(name)
            model.notes["embeddings"][name] = prefix = f"{name}-{score.settings.dim}."
            make_tables(model, score, prefix)
            copy_run(folder.nested(name, name in search.refitted).path, score, model, prefix)
        model.forget_clocks()
        forget_rules(model)


class StreamCompletion(RunModel):
    """The stream's run on its whole store, with all that it has learned since."""

    def __init__(self, task: TripleTask) -> None:
        self._task = task
        with quietly():
            super().__init__(task.run.path, task.graph(task.until))
        self.search.refitted_until = None

    def _mention_missing_entities(self) -> None:
        """They have expired."""

    def _completer(self, facts: Facts, triples: Triples, refit: bool) -> Completer:
        return self._task.completer(facts, *self._texts)

    def _embeddings(self, name: str, triples: Triples | None, refit: bool) -> tuple[Embeddings, Coverage]:
        return self._task.embeddings(name, *self._texts)

    @cached_property
    def _texts(self) -> tuple[list[str], list[str]]:
        return self.names.entities.text.to_pylist(), self.names.relations.text.to_pylist()
