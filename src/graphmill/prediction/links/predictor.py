"""A recommender with the counts of a store, asked by id."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from graphmill.features.tables import Tables
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.models.recommender import Recommender, batches
from graphmill.prediction.base import Predictor, run_version
from graphmill.prediction.id_tables import IdTable, StoredTable
from graphmill.prediction.links.reasons import reasons
from graphmill.prediction.names import DisplayNames
from graphmill.retrieval.content import read_content
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.signals import NewLinks, Signals
from graphmill.retrieval.similarities import pairs_as_csr
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder
from graphmill.settings.gnn import END
from graphmill.sources.durations import parse_time
from graphmill.sources.histories import spans
from graphmill.sources.ids import IdIndex, id_texts, ids_of, merged
from graphmill.sources.opening import hold_to_read, open_graph
from graphmill.sources.sharding import ALONE, share_of, summed
from graphmill.sources.times import nodes_before
from graphmill.store import TIME, Graph
from graphmill.store.times import time_columns
from graphmill.support.errors import InputError
from graphmill.support.progress import quietly
from graphmill.tasks.examples.link_snapshots import all_links
from graphmill.tasks.examples.table_links import with_table_links
from graphmill.training.links.files import RecommenderFolder

if TYPE_CHECKING:
    from graphmill.prediction.gnn.run_predictor import RunPredictor

log = logging.getLogger("graphmill")


@dataclass(frozen=True)
class Counts:
    """All that is known at one time."""

    index: LinkIndex
    model: Recommender
    offered: Array | None = None  # a mask of the targets that are there


class Choice(NamedTuple):
    k: int = 10
    keep_known: bool = False
    exclude_known: bool = False  # Without either, they are kept if links repeat, as in the run's test.
    among: Array | None = None  # a mask of the targets


class LinkPredictor(Predictor):
    """Sources go by number, and -1 is one that the store does not have. Several ranks all ask alike."""

    def __init__(
        self,
        run: str | Path,
        store: str | Path | Graph | None = None,
        at: object = None,
        memory: int | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        """`store` is the run's own if it has moved, or a newer one of the same tables."""
        self.folder, self.ranks = RecommenderFolder(Path(run)), ranks
        self.record, self.search = self.folder.finished()
        store = store or str(self.folder.open_store(self.record.store).path)
        self.graph = self.with_links(
            store if isinstance(store, Graph) else hold_to_read(open_graph(store, None), ranks)
        )
        self.plan = self.search.plan
        self._check_schema()
        self.is_own_store, self.columns = self.graph.digest == self.record.store.digest, Tables(self.graph, memory)
        self._indexes, self._at = dict[str, IdIndex](), None if at in (None, END) else self._time(at)
        self.sources, self.targets = self.index(self.plan.link.start), self.index(self.plan.link.end)
        self.names: DisplayNames | None = None

    @cached_property
    def version(self) -> str:
        return run_version({}, f"{self.graph.digest} {self._at} {self.record.model} {self.record.settings}")

    @property
    def summary(self) -> str:
        return f"a recommender of {self.plan.link.end} for {self.plan.link.start}"

    @cached_property
    def tables(self) -> Mapping[str, IdTable]:
        """It has no embeddings of its own."""
        ends = self.sources, self.targets
        return {one.what: StoredTable(one, np.empty((len(one.ids), 0), np.float32)) for one in ends}

    def with_links(self, store: Graph) -> Graph:
        return with_table_links(store, self.record.settings["table"], self.record.settings["over"])

    def index(self, kind: str) -> IdIndex:
        if kind not in self._indexes:
            self._indexes[kind] = IdIndex(ids_of(self.graph.node_sets[kind]), kind)
        return self._indexes[kind]

    def read_names(self, path: str | Path | None, encoding: str | None = None) -> None:
        if path is not None:
            self.names = DisplayNames.read(path, [self.targets.what, *self.graph.node_sets], encoding)
            self.names.require_some(self.targets.ids, self.targets.what)

    @cached_property
    def counts(self) -> Counts:
        if self.is_own_store and self._at is None:
            return Counts(*self.folder.read_counts(self.search, share_of(self.graph, self.plan.link.start, self.ranks)))
        known, learned = (
            all_links(self.graph, self.plan.link.name, self.plan.order, self.until),
            self.search.learned_until,
        )
        there = nodes_before(self.graph.node_sets[self.plan.link.end], self.until, strict=False)
        if self.search.networks and self._at is not None and learned is not None and self._at < learned:
            log.info("the networks have learned from later links, so the ranker answers alone")
            model = self.folder.recommender(self.search, {})
        else:
            model = self.folder.recommender_on(self.search, self.graph, known, self.ranks)
        return Counts(self.count(known, np.flatnonzero(there)), model, None if there.all() else there)

    def network_predictor(self, name: str) -> RunPredictor:
        """One network alone, on the same store."""
        from graphmill.prediction.gnn.run_predictor import RunPredictor

        with quietly():
            return RunPredictor.on_graph(RunFolder(self.folder.trial(name)), self.graph)

    def sources_there(self) -> Array:
        return np.flatnonzero(nodes_before(self.graph.node_sets[self.plan.link.start], self.until, strict=False))

    def count(self, known: Graph, seen: Array) -> LinkIndex:
        """`seen` are the targets whose columns set the scales."""
        return LinkIndex.build(known, self.plan, read_content(self.columns, self.plan, seen), self.ranks)

    def predictions(self, ids: Iterable[object]) -> pa.Table:
        """Each one's best link."""
        asked = pa.array(id_texts(ids), pa.large_string())
        return pa.concat_tables(self.top_tables(asked, self.sources.find(asked), Choice(1))).drop_columns("rank")

    def signals(self, sources: Array, choice: Choice, new_links: NewLinks | None = None) -> Signals:
        index, there, among = self.counts.index, self.counts.offered, choice.among
        offered = there if among is None else among if there is None else among & there
        keep_known = (self.plan.repeats or choice.keep_known) and not choice.exclude_known
        return Signals(index, sources, offered, new_links, keep_known)

    def top(self, sources: Array, choice: Choice, new_links: NewLinks | None = None) -> tuple[Csr, list[str]]:
        """Each source's best targets with their scores, and the reason for each."""
        signals, model = self.signals(sources, choice, new_links), self.counts.model
        ranked = model.rank(signals, choice.k)
        return ranked.best, reasons(model, signals, ranked, self._named)

    def top_tables(
        self, ids: pa.Array, sources: Array, choice: Choice, new_links: NewLinks | None = None
    ) -> Iterator[pa.Table]:
        """There is at least one. `new_links` are in the order of their sources."""
        for rows in batches(len(sources), choice.k, self.ranks.size):
            own, links = rows.start + self.counts.index.own(sources[rows]), None
            if new_links:
                some, offsets = spans(*(new_links.queries.searchsorted(own + step) for step in (0, 1)))
                links = NewLinks(np.repeat(np.arange(len(own)), np.diff(offsets)), new_links.targets[some])
            best, why = self.top(sources[own], choice, links)
            yield merged(self.ranks, self._table(ids.take(own), best, why), own[best.rows()])

    def pair_scores(self, sources: Array, targets: Array) -> Array:
        """On the scale of the lists, whichever other pairs are asked for."""
        mine, scores = self.counts.index.own(sources), np.zeros(len(sources), np.float32)
        different, queries = np.unique(sources[mine], return_inverse=True)
        order = np.argsort(queries, kind="stable")
        starts = queries[order].searchsorted(np.arange(len(different) + 1))
        for rows in batches(len(different), len(mine) // max(1, len(different))):
            own, signals = order[starts[rows.start] : starts[rows.stop]], self.signals(different[rows], Choice())
            pairs = queries[own] - rows.start, targets[mine[own]]
            scores[mine[own]] = self.counts.model.rank(signals, None, pairs).pair_scores
        return summed(self.ranks, scores)

    def pair_table(self, sources: Array, targets: Array, k: int | None) -> pa.Table:
        """Each different pair, ranked among those of its source."""
        pairs = pairs_as_csr(sources, targets, len(self.sources.ids))
        scores = self.pair_scores(rows := pairs.rows(), pairs.columns)
        order = np.lexsort((-scores, rows))
        return self._table(
            self.sources.ids, Csr(pairs.offsets, pairs.columns[order], scores[order]).head(k or len(rows))
        )

    def _table(self, ids: pa.Array, best: Csr, why: list[str] | None = None) -> pa.Table:
        columns = {"id": ids.take(best.rows()), "rank": best.places() + 1}
        columns |= {"prediction": self.targets.ids.take(best.columns), "score": best.values}
        table = pa.table(columns | ({} if why is None else {"reason": pa.array(why, pa.large_string())}))
        return self.names.added(table, {"prediction": self.targets.what}) if self.names else table

    def _named(self, kind: str, nodes: Array) -> list[str]:
        ids = self.index(kind).ids.take(nodes)
        names = self.names.of(ids, kind).to_pylist() if self.names else [None] * len(ids)
        return [name or str(own) for name, own in zip(names, ids.to_pylist(), strict=True)]

    @property
    def until(self) -> Any:
        """As the store has its times."""
        dated = self._at is not None and time_columns(self.graph)[0].dtype.kind == "M"
        return np.datetime64(int(self._at or 0), "us") if dated else self._at

    def _time(self, at: object) -> float:
        if TIME not in self.graph.edge_sets[self.plan.link.name].columns:
            raise InputError(f"--at {str(at)[:80]}: the links of {self.graph.name} have no times. Leave it out.")
        return parse_time(at, "--at", time_columns(self.graph)[0].dtype.kind == "M")

    def _check_schema(self) -> None:
        plan, sets = self.plan, self.graph.edge_sets
        for hop in (plan.link, *(one for path in plan.paths for one in (path.first, path.along) if one)):
            edges = sets.get(hop.name)
            if hop.way != "column" and not (edges and {edges.source_type, edges.target_type} == {hop.start, hop.end}):
                raise self._other_schema(f"has no edges {hop.name!r} between {hop.start!r} and {hop.end!r}")
        links = sets[plan.link.name]
        if links.undirected != plan.undirected:
            raise self._other_schema(f"has {'un' * links.undirected}directed links")
        if plan.order != "random" and TIME not in links.columns:
            raise self._other_schema("has links without times")

    def _other_schema(self, cause: str) -> InputError:
        return InputError(f"{self.graph.name}: {cause}, unlike the store of {self.folder.path}. Import it as that was.")
