"""Rules, embeddings and their ranker on a stream of triples."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from graphmill.ingest.dates import as_floats
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules.paths import GRADES, count_rules
from graphmill.models.completion.completer import Completer, Coverage
from graphmill.models.completion.facts import Facts, distinct, take
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS, ScoreFunction
from graphmill.models.kge.scores.registry import built_in
from graphmill.ranking.known import true_answers
from graphmill.runtime.run_folder import RECORD, TRIALS
from graphmill.settings.kge import make_settings
from graphmill.sources.triples import Triples
from graphmill.store import EDGE, TIME, Graph
from graphmill.store.appended import as_graph
from graphmill.store.records import ALL, Records, join
from graphmill.store.row_columns import texts_of
from graphmill.store.tensors import Arrays
from graphmill.stream.executors.kge import KgeOptions, TrainKge, admit_triples, copy_run, learn_triples, make_tables
from graphmill.stream.executors.working_set import table_names
from graphmill.stream.model import ModelState
from graphmill.stream.tasks.base import WARM, StreamTask, Unseen, saved, with_baselines
from graphmill.stream.tasks.runs import pack_run
from graphmill.support.progress import quietly
from graphmill.support.threads import parallel_ranges
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import sample_triples
from graphmill.training.completion.files import CompletionFolder, Search
from graphmill.training.completion.model import RunModel
from graphmill.training.completion.scoring import baselines
from graphmill.training.completion.train import train_completion
from graphmill.training.kge.defaults import slice_settings
from graphmill.training.kge.run_files import read_record
from graphmill.training.refits import StreamRefit

if TYPE_CHECKING:
    from graphmill.stream.executors.base import Context, Slice
    from graphmill.stream.executors.train import TrainSearch

_COUNTS = "rule counts"
_MOST_COUNTED = 10_000  # triples of a slice
# The rules see what is recent, and the ranker relies on the embeddings for the long view. So they learn a slice among
# this many older triples for each of its own, at this share of their rate.
_REPLAY, _SLOWER = 8, 0.5
_KEPT = *TrainKge.shapes_the_model, "loss", "regularizer", "regularization", "dropout", "lr", "relation_lr"


class TripleTask(StreamTask):
    """`embeddings` in its notes name the tables of each. It keeps no times if its first run had none: `timed`."""

    def count(self, flags: dict[str, Any], stop: int) -> int:
        return sum(len(one.records.live(self.history.since).before(stop).sources) for one in self.history.segments)

    def graph(self, stop: int, more: Records | None = None) -> Graph:
        parts = [segment.records.live(self.history.since).before(stop) for segment in self.history.segments]
        return as_graph(join(parts + [more] * bool(more)), relations=True, dated=self.history.dated)  # type: ignore[list-item]

    def search(self, flags: dict[str, Any], refit: StreamRefit, stop: int, scratch: Path) -> Path:
        graph = self.graph(stop)
        if not self.model.notes.get("timed", True):
            columns = {name: one for name, one in graph.edges.columns.items() if name != TIME}
            graph = replace(graph, edge_sets={EDGE: replace(graph.edges, columns=columns)})
        store = saved(graph, scratch).path
        assert store
        train_completion(store, scratch / "run", flags, resume=False, force=True, refit=refit)
        return scratch / "run"

    def score(self, unseen: Unseen) -> dict[str, float]:
        """In both directions, among all entities but the slice's other answers. Without times, all true ones."""
        since = unseen.since
        graph = self.graph(since, unseen.file.at(since)) if unseen.file else self.graph(unseen.stop)
        if (arrival := as_floats(graph.edges.columns[TIME])).max(initial=-np.inf) < since or arrival.min() >= since:
            return {}
        model = StreamCompletion(self, graph)
        triples, new = model.graph.train, arrival >= since
        asked, old = (
            sample_triples(triples[np.flatnonzero(new)], unseen.most, unseen.seed),
            triples[np.flatnonzero(~new)],
        )
        completer = model.with_facts(old)
        keys, answers = (array.ravel() for array in asked.queries(model.graph.entities))
        known = [triples[np.flatnonzero(new)]] + [old] * (not completer.facts.timed)
        others = true_answers(
            replace(asked, times=None), [replace(one, times=None) for one in known], model.graph.entities
        )
        names = {"": model.search.kept} | {name: name for name in baselines(completer.facts.timed)}
        queries = completer.facts.queries(keys)
        figures = {name: rank_metrics(completer.ranks(own, queries, answers, others)) for name, own in names.items()}
        seen = np.zeros(model.graph.entities, bool)
        seen[old.heads] = seen[old.tails] = True
        figures[""] |= {"unknown": 1 - float(np.mean(seen[asked.heads] & seen[asked.tails])), "examples": len(asked)}
        return with_baselines(figures, ("mrr", "hits@10"))

    def learn(self, learner: TrainSearch, slice: Slice, context: Context, stop: int) -> dict[str, float]:
        model, records, figures = context.model, slice.records.select(edges=ALL), dict[str, float]()
        if not len(records.sources):
            return {}
        if _COUNTS in model.fitted:
            graph = self.graph(stop)
            run = StreamCompletion(self, graph)
            new = run.graph.train[np.flatnonzero(as_floats(graph.edges.columns[TIME]) >= self.until)]
            rules = run.with_facts(run.graph.train, embeddings=False)
            model.fitted[_COUNTS] = _counted(rules, sample_triples(new, _MOST_COUNTED, context.seed))
        for name, prefix in model.notes["embeddings"].items():
            score, options = self.score_function(name), KgeOptions(epochs=1, replay=_REPLAY)
            admit_triples(context, records, score, prefix)
            own = {key: getattr(score.settings, key) for key in _KEPT} | {"deterministic": True}
            settings = slice_settings(own, len(model.tables[prefix + ENTITIES]), self.history.edges)
            rates = {"lr": _SLOWER * settings.lr, "relation_lr": _SLOWER * (settings.relation_lr or settings.lr)}
            settings = msgspec.structs.replace(settings, decay_epochs=0, **rates)
            figures = learn_triples(
                learner, context, records, settings, learner.epochs(options.epochs), options, prefix
            )
        model.notes["learned"] = stop
        return figures

    def score_function(self, name: str) -> ScoreFunction:
        nested = CompletionFolder(self.run.path).nested(name)
        return self.run.once(name, lambda: built_in(make_settings(read_record(nested).settings)))

    def _pack(self, run: Path) -> Arrays:
        """The embeddings go into tables."""
        return pack_run(run, lambda file: not file.startswith(TRIALS) or file.endswith(RECORD))

    def _take_up(self, model: ModelState, run: Path, stop: int) -> None:
        folder, search = CompletionFolder(run), Search.of(self.run.record)
        model.notes |= {"embeddings": {}, "learned": stop}
        if "timed" not in model.notes:  # Its own first search may have had too few times.
            model.notes["timed"] = search.timed or not model.notes.get(WARM)
        for name in (name for name in search.embeddings if name in (*search.needed, search.best_embedding)):
            score = self.score_function(name)
            model.notes["embeddings"][name] = prefix = f"{name}-{score.settings.dim}."
            make_tables(model, score, prefix)
            copy_run(folder.nested(name, name in search.refitted).path, score, model, prefix)
        model.forget_clocks()
        model.fitted.pop(_COUNTS, None)
        if (counts := folder.read_model().get("paths.counts")) is not None and len(counts):
            model.fitted[_COUNTS] = np.array(counts)


class StreamCompletion(RunModel):
    """The stream's run, with the rules' counts and the embeddings as they stand."""

    def __init__(self, task: TripleTask, graph: Graph) -> None:
        self._task = task
        with quietly():
            super().__init__(task.run.path, graph)
        if _COUNTS in task.model.fitted:
            self.weights = self.weights | {"paths.counts": task.model.fitted[_COUNTS]}
        self.search.refitted_until = None

    def with_facts(self, triples: Triples, embeddings: bool = True) -> Completer:
        graph = self.graph
        self.search.embeddings = self.search.embeddings if embeddings else []
        return self._completer(Facts(triples, graph.entities, graph.relations, None, self.search.unit), triples, True)

    def _mention_missing_entities(self) -> None:
        """They have expired."""

    def _embeddings(self, name: str, triples: Triples | None, refit: bool) -> tuple[Embeddings, Coverage]:
        model, score = self._task.model, self._task.score_function(name)
        prefix, weights = model.notes["embeddings"][name], Arrays()
        entities, relations = (texts_of(own.ids).to_pylist() for own in (self.names.entities, self.names.relations))
        for table in score.widths():
            rows = [
                model.lookup(own, entities if table == ENTITIES else relations)
                for own in table_names(score, table, prefix)
            ]
            weights[table] = np.stack(rows, 1).reshape(-1, rows[0].shape[1])
        trained = model.find(prefix + ENTITIES, entities) >= 0
        weights[ENTITIES][~trained] = weights[ENTITIES][trained].sum(0) / max(1, trained.sum())
        until = float(np.nextafter(model.notes["learned"], -np.inf)) if self.search.timed else -np.inf
        return Embeddings.of(score, weights), Coverage(trained, model.find(prefix + RELATIONS, relations) >= 0, until)


def _counted(completer: Completer, triples: Triples) -> Array:
    """The rules' counts, with how often each held for these triples' queries. A relation is one thread's work."""
    facts, rules = completer.facts, completer.rules._replace(counts=np.zeros_like(completer.rules.counts))
    queries = distinct(facts.queries_of(triples)[0])[0]
    bounds = np.flatnonzero(np.diff(queries.relations, prepend=-1, append=-1))
    costs = np.zeros(len(rules.bodies))

    def count(at: int, _: int) -> None:
        count_rules(facts.adjacency, rules, take(queries, slice(*bounds[at : at + 2])), facts.work, costs)

    parallel_ranges(count, len(bounds) - 1, 1)
    rules.counts[:, GRADES] = rules.counts.sum(1)
    return np.asarray(completer.rules.counts + rules.counts)
