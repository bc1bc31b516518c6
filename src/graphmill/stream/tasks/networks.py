"""One network of `gnn train` on a stream: embeddings without labels, or links with a decoder that sees the pair.

Its outputs are a table for each type of node. They learn from each slice's links, and a refit replaces them.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from threadpoolctl import threadpool_limits

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.recommender import keys, side_by_side
from graphmill.models.spec import ModelSpec
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.sweep import top_k
from graphmill.retrieval.plan import Hop
from graphmill.runtime.embedding import sum_by_id
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder
from graphmill.settings.gnn import END, GnnSettings
from graphmill.sources.durations import budget_seconds
from graphmill.sources.edge_lists import EdgePairs, choose_edge_type
from graphmill.sources.ids import ids_of
from graphmill.sources.segment_rows import SegmentRows
from graphmill.store import TIME, Graph
from graphmill.store.row_columns import texts_of
from graphmill.store.tensors import Arrays
from graphmill.stream.model import ModelState
from graphmill.stream.tasks.base import Unseen, saved, with_baselines
from graphmill.stream.tasks.link_embeddings import admit_ends, learn_links, write_rows
from graphmill.stream.tasks.link_rows import LinkRowsTask
from graphmill.stream.tasks.link_scoring import DEPTH, sampled_answers
from graphmill.stream.tasks.runs import pack_run
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.metrics import ranking_metrics
from graphmill.training.gnn.runs import restore_model
from graphmill.training.gnn.train import train_nested
from graphmill.training.links.networks import network_outputs, plan_networks
from graphmill.training.links.steps import list_metrics
from graphmill.training.refits import StreamRefit

if TYPE_CHECKING:
    from graphmill.stream.executors.base import Context, Slice
    from graphmill.stream.executors.train import TrainSearch

_HELD = 0.02  # of the links. A nested run needs some to validate on.
_FEWEST_TIMES = 10  # for a pair decoder to learn on later links than its encoder


class NetworkTask(LinkRowsTask):
    """`embeddings` in its notes name each type's table."""

    @property
    def link(self) -> Hop:
        spec = self.run.once("spec", lambda: ModelSpec.of(self.run.record))
        return Hop(spec.subject, "forward", *spec.edges[spec.subject])

    @property
    def subject(self) -> dict[str, Any]:
        return {"table": self.link.name, "over": None}

    @property
    def network(self) -> EncoderModel:
        """For its heads alone."""
        found = self.run.once("model", lambda: restore_model(self.run.record, RunFolder(self.run.path).read_model()))
        assert isinstance(found, EncoderModel)
        return found

    def search(self, flags: dict[str, Any], refit: StreamRefit, stop: int, scratch: Path) -> Path:
        graph = saved(self.graph(stop, flags), scratch)
        name, [model] = choose_edge_type(graph, flags.get("table"), flag="`for`"), flags.get("models") or ["sage"]
        times, settings = EdgePairs.of(graph, name).times, GnnSettings(task="link", model=model, fanout=[10])
        links, seconds = LinkExamples.unsplit(graph, name, settings), budget_seconds(flags["budget"])
        steps = plan_networks(links, settings, seconds, None, [model])[0].settings["max_steps"]
        given = {key: flags[key] for key in flags.keys() & {"task", "seed", "top_k", "repeats"}}
        given |= {"model": model, "edge_type": name, "evaluate": False, "split_fractions": (1 - _HELD, _HELD, 0.0)}
        given |= {} if "epochs" in refit.network else {"max_steps": steps}
        if flags["task"] == "link" and times is not None and len(np.unique(times)) >= _FEWEST_TIMES:
            given |= {
                "split": "time",
                "split_fractions": (1 - (last := max(_HELD, np.mean(times >= times.max()))), last, 0.0),
            }
        else:
            given |= {"split": "random"} | ({} if times is None else {"as_of": END})
        train_nested(graph, scratch / "run", given | refit.network, np.inf, Ranks())
        return scratch / "run"

    def adopt(self, model: ModelState, run: Path, stop: int) -> None:
        tables = model.notes.get("embeddings", {}).items()
        self._earlier = {kind: (model.ids(name).tolist(), model.tables[name].rows.copy()) for kind, name in tables}
        super().adopt(model, run, stop)

    def embeddings(self, graph: Graph) -> dict[str, Array]:
        return {
            kind: self.model.lookup(name, texts_of(ids_of(graph.node_sets[kind])).to_pylist())
            for kind, name in self.model.notes["embeddings"].items()
        }

    def score(self, unseen: Unseen) -> dict[str, float]:
        """A link with a new end is a miss."""
        graph, link, settings = self.graph(unseen.since), self.link, self.network.settings
        if not len(graph.edge_sets[link.name].sources):
            return {}
        ids = {kind: texts_of(ids_of(graph.node_sets[kind])) for kind in (link.start, link.end)}
        new = self._links(unseen.rows(self.history), unseen.since, ids, resent_too=bool(unseen.file))[0]
        sources, wanted = sampled_answers(new, link.start == link.end, unseen.most, unseen.seed)
        links, count = LinkExamples.unsplit(graph, link.name, settings), len(ids[link.end])
        is_known = sources < len(ids[link.start])
        strangers, sources, wanted = (
            int(wanted.sizes[~is_known].sum()),
            sources[is_known],
            wanted.take(np.flatnonzero(is_known)),
        )
        left_out = links.left_out(sources, known=not settings.repeats)
        wanted = wanted.where(~left_out[wanted.rows()].contain(wanted.columns))
        if not len(wanted.columns):
            return {"unknown": 1.0, "examples": strangers} if strangers else {}
        decoder, depth = self.network.link_decoder(self.embeddings(graph), links.graph), max(DEPTH, settings.top_k)
        best = top_k(decoder, sources, depth, left_out).numbers
        own = Csr.of((best >= 0).sum(1), best[best >= 0], np.ones(np.count_nonzero(best >= 0)))
        lists = {"": own} | _baselines(links.train, sources, left_out, depth, bool(settings.repeats))
        strange = len(is_known) - len(sources)
        figures: dict[str, dict[str, Any]] = {
            name: {
                metric: values.sum() / (len(values) + (strange if metric.startswith(("recall", "ndcg")) else strangers))
                for metric, values in list_metrics(one, wanted, settings.top_k).items()
            }
            for name, one in lists.items()
        }
        known, examples = wanted.where(wanted.columns < count), len(wanted.columns) + strangers
        if size := len(known.columns):
            targets = np.append(known.columns, np.random.default_rng(unseen.seed).integers(count, size=size))
            scores = decoder.pair_scores(np.tile(sources[known.rows()], 2), targets)
            figures[""]["auc"] = (ranking_metrics(np.arange(2 * size) < size, scores) or [None])[0]
        figures[""] |= {"unknown": 1 - size / examples, "examples": examples}
        return with_baselines(figures, ("mrr", f"recall@{settings.top_k}", f"ndcg@{settings.top_k}"))

    def learn(self, learner: TrainSearch, slice: Slice, context: Context, stop: int) -> dict[str, float]:
        model, link = context.model, self.link
        links, ids = self._links(SegmentRows.of(self.history, stop), self.until, {})
        if not len(links):
            return {}
        tables = model.notes["embeddings"][link.start], model.notes["embeddings"][link.end]
        pairs = admit_ends(tables, ids[link.start].take(links.sources), ids[link.end].take(links.targets), context)
        for end in 0, 1, 0:  # A new node starts as the mean of its neighbours.
            own, others = model.tables[tables[end]], model.tables[tables[1 - end]]
            some = pairs[~own.rows[pairs[:, end]].any(1) & others.rows[pairs[:, 1 - end]].any(1)]
            if len(some):
                slots, sums = sum_by_id([some[:, end]], [others.rows[some[:, 1 - end]]])
                own.write(slots, sums / np.bincount(slots.searchsorted(some[:, end]))[:, None])
        turn = self.network.link_queries(np.eye(model.tables[tables[0]].width, dtype=np.float32))
        return learn_links(tables, pairs, learner.epochs(1), context, turn if self.network.spec.directed else None)

    def _pack(self, run: Path) -> Arrays:
        return pack_run(run, lambda file: True)

    def _take_up(self, model: ModelState, run: Path, stop: int) -> None:
        graph = self.graph(stop)
        outputs = {kind: np.array(rows, np.float32) for kind, rows in network_outputs(run, graph, graph)[1].items()}
        ids = {kind: texts_of(ids_of(one)) for kind, one in graph.node_sets.items()}
        if self._earlier and not self.network.spec.directed:
            outputs = _aligned(outputs, ids, self._earlier)
        model.notes["embeddings"] = names = {kind: re.sub(r"[^\w.-]", "_", kind)[:100] for kind in outputs}
        for kind, rows in outputs.items():
            write_rows(model, names[kind], ids[kind], rows)


def _aligned(outputs: Arrays, ids: dict[str, pa.Array], earlier: dict[str, tuple[list[str], Array]]) -> Arrays:
    """Rotated as near as can be to the earlier embeddings, on which users' own models rest. No product changes."""
    cross: Any = 0
    for kind, (names, rows) in earlier.items():
        places = np.asarray(pc.index_in(pa.array(names, pa.large_string()), ids[kind]).fill_null(-1))
        cross += np.einsum("ij,ik->jk", outputs[kind][places[places >= 0]], rows[places >= 0], dtype=np.float64)
    with threadpool_limits(1, "blas"):  # Its sums depend on the threads.
        left, _, right = np.linalg.svd(cross, full_matrices=False)
        return {kind: (rows @ (left @ right)).astype(np.float32) for kind, rows in outputs.items()}


def _baselines(known: EdgePairs, sources: Array, left_out: CandidateLists, depth: int, repeats: bool) -> dict[str, Csr]:
    counts = np.bincount(known.targets)
    top = np.argsort(-counts, kind="stable")[: depth + left_out.sizes.max(initial=0)]
    popular = Csr.of(np.full(len(sources), len(top)), np.tile(top, len(sources)), np.ones(len(sources) * len(top)))
    found = {"most_popular": popular.where(~left_out[popular.rows()].contain(popular.columns)).head(depth)}
    if repeats and known.times is not None:
        order = np.argsort(sources)
        own = known.take(np.flatnonzero(np.isin(known.sources, sources)))
        rows, targets = order[sources[order].searchsorted(own.sources)], own.targets
        latest = np.argsort(own.columns[TIME], kind="stable")[::-1]
        latest = latest[np.sort(np.unique(rows[latest] << 32 | targets[latest], return_index=True)[1])]
        latest = latest[np.argsort(rows[latest], kind="stable")]
        recent = Csr.of(np.bincount(rows[latest], minlength=len(sources)), targets[latest], np.ones(len(latest)))
        rest = found["most_popular"].where(~np.isin(keys(found["most_popular"]), keys(recent)))
        found["most_recent"] = side_by_side(recent, rest).head(depth)
    return found
