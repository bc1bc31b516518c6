"""A recommender on a stream. Its index is counted now and then, and extended by the links since."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.features.tables import Tables
from graphmill.models.correction import Correction
from graphmill.models.recommender import RANKER, NetworkVectors, Recommender, keys
from graphmill.retrieval.content import read_content
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.later_links import extended
from graphmill.retrieval.neighbors import float_times
from graphmill.retrieval.plan import Hop
from graphmill.retrieval.signals import category_signals
from graphmill.runtime.run_folder import MODEL
from graphmill.sources.edge_lists import EdgePairs, choose_edge_type
from graphmill.sources.ids import ids_of
from graphmill.sources.segment_rows import SegmentRows
from graphmill.store import Graph
from graphmill.store.row_columns import texts_of
from graphmill.store.segments import pack_strings, unpack_strings
from graphmill.store.tensors import Arrays, prefixed, under
from graphmill.stream.model import ModelState
from graphmill.stream.tasks.base import Unseen, saved
from graphmill.stream.tasks.link_embeddings import END_NAMES, admit_ends, learn_links, write_vectors
from graphmill.stream.tasks.link_rows import Ids, LinkRowsTask
from graphmill.stream.tasks.link_scoring import queries_of, score_links
from graphmill.stream.tasks.runs import of_trials, pack_run
from graphmill.tasks.examples.link_snapshots import all_links
from graphmill.tasks.examples.table_links import with_table_links
from graphmill.training.links.files import RecommenderFolder, Search
from graphmill.training.links.networks import network_vectors
from graphmill.training.links.train import train_recommender
from graphmill.training.refits import StreamRefit

if TYPE_CHECKING:
    from graphmill.stream.executors.base import Context, Slice
    from graphmill.stream.executors.train import TrainSearch

_INDEX, _IDS, _CORRECTION = "index/", "ids/", "correction/"
_MOST_CORRECTING = 1000  # links of a slice
_RECOUNT = 16  # when the rows have grown by one part in so many. So a row's share of the counting is a constant.
_FEWEST_TIMES = 3  # to count, to learn and to validate. Links without times have their slices'.
_VALIDATED = 1000, 0.03, 0.15  # links, within those shares. The ranker learns to look as far ahead.


class LinkTask(LinkRowsTask):
    """Its notes say when it `counted`, and up to when it has `linked`. `vectors` name the networks' tables."""

    @property
    def found(self) -> Search:
        return self.run.once("search", lambda: Search.of(self.run.record))

    @property
    def link(self) -> Hop:
        return self.found.plan.link

    @property
    def subject(self) -> dict[str, Any]:
        return self.run.record.settings

    def search(self, flags: dict[str, Any], refit: StreamRefit, stop: int, scratch: Path) -> Path:
        graph = saved(self.graph(stop, flags), scratch)
        linked = with_table_links(graph, flags.get("table"), flags.get("over"))
        name = (
            [*linked.edge_sets][-1] if flags.get("over") else choose_edge_type(graph, flags.get("table"), flag="`for`")
        )
        links = EdgePairs.of(linked, name)
        share = float(np.clip(_VALIDATED[0] / max(1, len(links)), *_VALIDATED[1:]))
        split: dict[str, Any] = {"split": "random", "as_of": None if links.times is None else "end"}
        if links.times is not None and len(times := np.unique(links.times)) >= _FEWEST_TIMES:
            split = {"split": "time", "as_of": None}
            share = min(0.5, max(share, float(np.mean(links.times >= times[-1]))))
        given = flags | split | {"task": "link", "split_fractions": (1 - share, share, 0.0)}
        train_recommender(graph, scratch / "run", given, resume=False, force=True, memory=None, refit=refit)
        return scratch / "run"

    def score(self, unseen: Unseen) -> dict[str, float]:
        ids, index, model = self.recommender()
        links = self._links(unseen.rows(self.history), unseen.since, ids, resent_too=bool(unseen.file))[0]
        return score_links(index, model, links, self.found.settings.top_k, unseen)

    def learn(self, learner: TrainSearch, slice: Slice, context: Context, stop: int) -> dict[str, float]:
        model, rows = context.model, SegmentRows.of(self.history, stop)
        known, index, recommender = self.recommender()
        links, ids = self._links(rows, model.notes["linked"], known)
        if model.notes.get("corrects"):  # A stored model without that note goes on as it was, until its refit.
            _correct(model, index, recommender, links, context.seed)
        model.notes["linked"], figures = stop, dict[str, float]()
        for prefix in model.notes["vectors"].values() if len(links) else ():
            tables = prefix + END_NAMES[0], prefix + END_NAMES[1]
            pairs = admit_ends(
                tables, ids[self.link.start].take(links.sources), ids[self.link.end].take(links.targets), context
            )
            figures = learn_links(tables, pairs, learner.epochs(1), context)
        later = sum(len(rows.arrived(name, model.notes["counted"])) for name in rows.formats.tables)
        if later * (_RECOUNT + 1) > sum(map(rows.count, rows.formats.tables)):
            self._recount(model, self.with_links(self.graph(stop)), stop)
        return figures

    def numbering(self) -> tuple[EdgePairs, Ids]:
        """The links since the count, and both ends' ids with any that those brought."""
        notes, link = self.model.notes, self.found.plan.link
        ids = {kind: unpack_strings(self.model.fitted, _IDS + kind) for kind in (link.start, link.end)}
        return self._links(SegmentRows.of(self.history, notes["linked"]), notes["counted"], ids)

    def recommender(self, every: Ids | None = None) -> tuple[Ids, LinkIndex, Recommender]:
        """`every` goes on from the ids of `numbering`."""
        (links, ids), search, plan = self.numbering(), self.found, self.found.plan
        ids = every or ids
        ends = ids[plan.link.start], ids[plan.link.end]
        counted = LinkIndex(plan, under(_INDEX, self.model.fitted))
        index = extended(counted, links, len(ends[0]), len(ends[1]), self.model.notes["last_link"])
        ranker = self.run.once("ranker", lambda: RecommenderFolder(self.run.path).recommender(search, {}))
        networks = {
            name: NetworkVectors(
                *(self.model.lookup(prefix + end, own.to_pylist()) for end, own in zip(END_NAMES, ends, strict=True))
            )
            for name, prefix in self.model.notes["vectors"].items()
        }
        correction = Correction(**own) if (own := under(_CORRECTION, self.model.weights)) else None
        return ids, index, replace(ranker, networks=networks, correction=correction)

    def _pack(self, run: Path) -> Arrays:
        """The run's own counts are of another numbering."""
        search = RecommenderFolder(run).finished()[1]
        kept = of_trials({search.trees or "", search.best_network or "", *search.networks})
        return pack_run(run, lambda file: file != MODEL and kept(file))

    def _take_up(self, model: ModelState, run: Path, stop: int) -> None:
        graph, link = self.with_links(self.graph(stop)), self.found.plan.link
        known = self._recount(model, graph, stop)
        model.notes |= {"linked": stop, "vectors": {}, "corrects": True}
        model.weights = {name: one for name, one in model.weights.items() if not name.startswith(_CORRECTION)}
        model.optimizer.pop(_CORRECTION, None)
        for name in self.found.networks:
            vectors = network_vectors(RecommenderFolder(run).trial(name), graph, known)
            ends = (texts_of(ids_of(graph.node_sets[kind])) for kind in (link.start, link.end))
            model.notes["vectors"][name] = write_vectors(model, name, vectors, *ends)

    def _recount(self, model: ModelState, graph: Graph, stop: int) -> Graph:
        """Returns the edges that it has counted."""
        plan = self.found.plan
        known = all_links(graph, plan.link.name, plan.order)
        content = read_content(Tables(graph), plan, np.arange(graph.node_sets[plan.link.end].count))
        fitted = {name: one for name, one in model.fitted.items() if not name.startswith((_INDEX, _IDS))}
        for kind in plan.link.start, plan.link.end:
            fitted |= pack_strings(texts_of(ids_of(graph.node_sets[kind])), _IDS + kind)
        model.fitted = fitted | prefixed(_INDEX, LinkIndex.build(known, plan, content).arrays)
        times = EdgePairs.of(known, plan.link.name).times
        model.notes |= {
            "counted": stop,
            "last_link": 0.0 if times is None else float(float_times(times).max(initial=0)),
        }
        return known


def _correct(model: ModelState, index: LinkIndex, recommender: Recommender, links: EdgePairs, seed: int) -> None:
    """From the lists that it would have delivered just before these links."""
    for signals, wanted in queries_of(index, links, _MOST_CORRECTING, seed):
        listed = replace(recommender, networks={}).lists(signals)[RANKER]
        listed = listed.where((listed.sums(np.isin(keys(listed), keys(wanted))) > 0)[listed.rows()])
        if len(listed.columns):
            names, values, start = recommender.features(signals, listed)
            scores, own = recommender.boosted(values, start), under(_CORRECTION, model.weights)
            known = Correction(**own) if own else Correction.none(values, scores, category_signals(index.plan, names))
            seen = model.optimizer.get(_CORRECTION, np.zeros((len(known.weights),) * 2))
            right, sizes = np.isin(keys(listed), keys(wanted)), listed.sizes[listed.sizes > 0]
            known, model.optimizer[_CORRECTION] = known.learned(values, scores, sizes, right, seen)
            model.weights |= prefixed(_CORRECTION, known._asdict())
