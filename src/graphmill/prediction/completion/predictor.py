"""The predictor of a search on triples.

Triples are [count, 3] numbers of head, relation and tail, with `BLANK` where the answer goes. Each has a time, before
which its facts lie; that is infinite for all that is known, and wherever there are no times.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.rules.adjacency import Queries
from graphmill.kernels.cpu.rules.shortlists import ELIGIBLE, KNOWN
from graphmill.models.completion.completer import Completer
from graphmill.models.completion.facts import distinct, take
from graphmill.models.kge.scores.base import RELATIONS
from graphmill.prediction.base import Predictor, run_version
from graphmill.prediction.id_tables import IdTable, StoredTable
from graphmill.prediction.kge.predictor import BLANK, PARTS, TripleNames, checked_k
from graphmill.ranking.decoder import slabs
from graphmill.ranking.top_k import TopK
from graphmill.runtime.ranks import Ranks
from graphmill.sources.durations import parse_time
from graphmill.sources.ids import IdIndex
from graphmill.sources.triples import query_keys
from graphmill.sources.vocabularies import Vocabularies
from graphmill.support.errors import InputError
from graphmill.training.completion.model import RunModel

RELATIONS_TRIED = 24  # for a query that asks for its relation
ROLES_TRIED = 3  # for an entity's likeliest new triples


@dataclass(frozen=True)
class Choice:
    """Among what the best are chosen."""

    k: int = 10
    keep_known: bool | None = None  # by default only with times, where a fact may hold again
    among: Array | None = None  # ascending; by default the entities of the relation's types


class Answers(NamedTuple):
    best: TopK
    known: Array  # bool, as `best.numbers`


class CompletionPredictor(TripleNames, Predictor):
    def __init__(
        self,
        run: Path | RunModel,
        store: str | Path | None = None,
        *,
        as_evaluated: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        """With `as_evaluated`, it answers as for the reported figures, without the held-out triples."""
        self.model = run if isinstance(run, RunModel) else RunModel(run, store, ranks)
        self.search, self.graph, self._as_evaluated = self.model.search, self.model.graph, as_evaluated
        self.types, self.entity_types = self.names.types, self.names.entity_types

    @property
    def names(self) -> Vocabularies:
        return self.model.names

    @property
    def completer(self) -> Completer:
        return self.model.evaluated if self._as_evaluated else self.model.delivered

    @cached_property
    def version(self) -> str:
        models = self.completer.embeddings.items()
        tables = {f"{model}.{name}": table.rows for model, own in models for name, table in own.tables.items()}
        return run_version({**self.model.weights, **tables}, f"{self.graph.graph.digest}{self.search.kept}")

    @property
    def summary(self) -> str:
        return f"knowledge-graph completion, by {self.search.kept}"

    @cached_property
    def tables(self) -> Mapping[str, IdTable]:
        """Their rows are those of the best embeddings, and have no width if none were tried."""
        named = self.names.entities, self.names.relations
        rows = [np.zeros((len(names), 0), np.float32) for names in named]
        if model := self.model.best_embedding:
            rows = [model.entities.rows, model.tables[RELATIONS].rows[:: 1 + model.model.settings.reciprocal]]
        return {one.what: StoredTable(IdIndex(one.ids, one.what), own) for one, own in zip(named, rows, strict=True)}

    def time_of(self, at: object, flag: str = "--at") -> float:
        if at is None:
            return np.inf
        if not self.search.timed:
            raise InputError(f"{flag}: the run was trained without times. Leave it out.")
        return parse_time(at, flag, self.search.dated)

    def queries(self, triples: Array, times: Array | float) -> Queries:
        """A whole triple asks for its tail."""
        asks_head = triples[:, 0] == BLANK
        anchors = np.where(asks_head, triples[:, 2], triples[:, 0])
        return self.completer.facts.queries(query_keys(anchors, triples[:, 1], asks_head, self.graph.entities), times)

    def each_row(self, queries: Queries, use: Callable[[int, Array], None], *filled: Array) -> None:
        """Call `use` with each query's place and its scores, which it must not change. It may run on any thread, and
        runs on one rank. The others then get the rows that it has `filled`."""
        completer, until = self.completer, self.search.refitted_until
        early = queries.before <= (-np.inf if until is None else until)  # The refit has learned from later triples.
        for rows in map(np.flatnonzero, (~early, early)):
            if len(rows):
                own = self._each_row(self.model.evaluated if early[rows[0]] else completer, queries, rows, use)
                for array in filled:
                    completer.job.all_gather_rows(array, own)

    def _each_row(
        self, completer: Completer, queries: Queries, rows: Array, use: Callable[[int, Array], None]
    ) -> Array:
        different, places = distinct(take(queries, rows))
        order = np.argsort(places, kind="stable")
        ascending = places[order]

        def work(span: slice, block: Queries) -> None:
            scores = completer.scores(self.search.kept, block)
            for at in order[slice(*ascending.searchsorted([span.start, span.stop]))].tolist():
                use(int(rows[at]), scores[places[at] - span.start])

        return np.asarray(rows[completer.each_block(different, work, "predicting" * (len(rows) > 1000))[places]])

    def best_entities(self, triples: Array, times: Array | float, choice: Choice) -> Answers:
        queries, among = self.queries(triples, times), choice.among
        k = min(choice.k, self.graph.entities if among is None else len(among))
        best, known = TopK.empty(len(triples), k), self.completer.facts.answers(queries)
        keeps = self.search.timed if choice.keep_known is None else choice.keep_known

        def choose(at: int, row: Array) -> None:
            row, own = _with_known_first(row), known.ids[known.starts[at] : known.stops[at]]
            row[own[: 0 if keeps else None]] = -np.inf
            ids = np.flatnonzero(row > ELIGIBLE) if among is None else among[row[among] > -np.inf]
            if len(ids) > k:
                least = np.partition(scores := row[ids], -k)[-k]
                ids = np.concatenate([ids[scores > least], ids[scores == least][:k]])
            ids = ids[np.lexsort((ids, -row[ids]))[:k]]
            best.numbers[at, : len(ids)], best.scores[at, : len(ids)] = ids, row[ids]

        self.each_row(queries, choose, best.numbers, best.scores)
        return Answers(best, known.contain(best.numbers))

    def scores(self, triples: Array, times: Array | float, of_heads: bool = False) -> tuple[Array, Array]:
        """Of whole triples, when their tails are asked for; and whether each is known."""
        queries = self.queries(np.where(np.arange(3) == (0 if of_heads else 2), BLANK, triples), times)
        answers, scores = triples[:, 0 if of_heads else 2], np.empty(len(triples), np.float32)

        def read(at: int, row: Array) -> None:
            scores[at] = _with_known_first(row)[answers[at]]

        self.each_row(queries, read, scores)
        return scores, self.completer.facts.answers(queries).contain(answers)

    def best_relations(self, triples: Array, times: Array | float, choice: Choice) -> Answers:
        """A relation's score is the mean of the triple's two, each with how likely its anchor is to have one more."""
        facts = self.completer.facts
        among = np.arange(self.graph.relations) if choice.among is None else choice.among
        k, keeps = min(choice.k, len(among)), self.search.timed if choice.keep_known is None else choice.keep_known
        found = Answers(TopK.empty(len(triples), k), np.zeros((len(triples), k), bool))
        for at, ((head, _, tail), time) in enumerate(
            zip(triples.tolist(), np.full(len(triples), times).tolist(), strict=True)
        ):
            chances = facts.openness(head, 2 * among, time) + facts.openness(tail, 2 * among + 1, time)
            linked = np.isin(2 * among, facts.relations_between(head, tail, time))
            tried = np.lexsort((-chances, ~linked))[: max(k, RELATIONS_TRIED) + linked.sum()]
            whole = np.stack(np.broadcast_arrays(head, among[tried], tail), 1)
            both = self.scores(whole, time)[0], self.scores(whole, time, True)[0]
            scores = (both[0] + both[1] + chances[tried]) / 2
            if choice.among is None:  # Those that join other types are no candidates.
                scores[np.minimum(*both) <= ELIGIBLE] = -np.inf
            scores[linked[tried]] = scores[linked[tried]] if keeps and self.search.timed else 1 if keeps else -np.inf
            best = TopK.of(among[tried][None], scores[None].astype(np.float32), k)
            found.best.numbers[at], found.best.scores[at] = best.numbers[0], best.scores[0]
            found.known[at] = np.isin(best.numbers[0], among[linked])
        return found

    def complete(self, triples: Array, times: Array, choice: Choice, first: int = 0) -> pa.Table:
        """Rows of query, rank, head, relation, tail, score and known. The queries are numbered from `first`."""
        most = max(self.graph.entities, self.graph.relations) if choice.among is None else len(choice.among)
        k = checked_k(choice.k, most, len(triples))
        best, known = TopK.empty(len(triples), k), np.zeros((len(triples), k), bool)
        for asks_relation, find in (False, self.best_entities), (True, self.best_relations):
            if len(rows := np.flatnonzero((triples[:, 1] == BLANK) == asks_relation)):
                found = find(triples[rows], times[rows], choice)
                where = rows, slice(found.known.shape[1])
                best.numbers[where], best.scores[where], known[where] = (
                    found.best.numbers,
                    found.best.scores,
                    found.known,
                )
        query, place = (best.numbers >= 0).nonzero()
        whole = np.where(triples[query] == BLANK, best.numbers[query, place, None], triples[query])
        columns = {"query": first + query, "rank": place + 1, **self.named(whole)}
        return pa.table(columns | {"score": best.scores[query, place], "known": known[query, place]})

    def likeliest(self, entities: Array, time: float, choice: Choice, roles: int = ROLES_TRIED) -> tuple[Array, ...]:
        """Each entity's best triples, among a few of the relations that it has. It is their head, if it is any's.

        For each triple: the entity's place, its rank, its numbers, the other end, its score, and if it is known.
        """
        asked, owners, chances = [], [], []
        for at, entity in enumerate(entities.tolist()):
            own = self.completer.facts.roles_of(entity, time)
            own = own[own % 2 == 0] if (own % 2 == 0).any() else own
            open_ = self.completer.facts.openness(entity, own, time)
            for place in np.argsort(-open_, kind="stable")[:roles].tolist():
                relation, asks_head = divmod(int(own[place]), 2)
                asked.append((BLANK, relation, entity) if asks_head else (entity, relation, BLANK))
                owners.append(at)
                chances.append(open_[place])
        triples = np.array(asked, np.int64).reshape(-1, 3)
        best, known = self.best_entities(triples, time, choice)
        query, place = (best.numbers >= 0).nonzero()
        owner, scores = (
            np.array(owners, np.int64)[query],
            best.scores[query, place] + np.array(chances, np.float32)[query],
        )
        order = np.lexsort((-scores, owner))
        ranks = np.arange(len(order)) - owner[order].searchsorted(owner[order]) + 1
        order, ranks = order[ranks <= choice.k], ranks[ranks <= choice.k]
        query, place = query[order], place[order]
        others = best.numbers[query, place]
        whole = np.where(triples[query] == BLANK, others[:, None], triples[query])
        return owner[order], ranks, whole, others, scores[order], known[query, place]

    def about(self, entities: Array, time: float, choice: Choice) -> pa.Table:
        """Rows of id, rank, prediction, score, the whole triple and known, as `likeliest` finds them."""
        owners, ranks, triples, others, scores, known = self.likeliest(entities, time, choice)
        names = self.names.entities
        columns = {"id": names.take(entities[owners]), "rank": ranks, "prediction": names.take(others), "score": scores}
        return pa.table({**columns, **self.named(triples), "known": known})

    def rows_of(self, entities: Array) -> Iterator[pa.Table]:
        """Pieces of a table of id and embedding."""
        if self.search.best_embedding is None:
            raise InputError(f"--embeddings: the model {self.lacks_embeddings('rules', 'embeddings')}")
        table = self.table("entity")
        for some in (entities[slab] for slab in slabs(len(entities), table.width)):
            rows = pa.FixedSizeListArray.from_arrays(pa.array(table.rows[some].ravel()), table.width)
            yield pa.table({"id": self.names.entities.take(some), "embedding": rows})

    def predictions(self, ids: Iterable[object]) -> pa.Table:
        return self.about(self.table("entity").numbers(ids), np.inf, Choice(1)).drop_columns("rank")

    def named(self, triples: Array) -> dict[str, pa.Array]:
        return {part: names.take(own) for part, names, own in zip(PARTS, self.part_names, triples.T, strict=True)}


def _with_known_first(row: Array) -> Array:
    """A copy."""
    return np.where(row == KNOWN, max(row.max(), np.float32(0)) + np.float32(1), row)
