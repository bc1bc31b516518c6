"""Trees and networks on a stream of whole graphs. An answer reads one graph, so a slice costs what its graphs do."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import torch

from graphmill.features.planning import sample_of
from graphmill.kernels.cpu.jit import Array
from graphmill.models.graphs.encoder import Encoded
from graphmill.models.graphs.network import NetworkSettings
from graphmill.questions.base import Labelled
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder
from graphmill.sources.examples import ExampleRows
from graphmill.sources.segment_rows import SegmentRows
from graphmill.sources.whole_graphs import DividedGraphs
from graphmill.store import Graph
from graphmill.store.row_tables import ARRIVAL, ID, KEY, LABELS_OF, SOURCE, TARGET, UNDATED
from graphmill.store.sets import LABEL_TIME
from graphmill.store.tensors import Arrays, prefixed, under
from graphmill.store.whole_graphs import EDGES, GRAPH, MEMBERS
from graphmill.stream.executors.learner import by_epoch
from graphmill.stream.model import ModelState
from graphmill.stream.tasks.base import StreamTask, Unseen, saved
from graphmill.stream.tasks.labels import label_figures, pack_kept, without_leaks
from graphmill.support.progress import quietly
from graphmill.training.auto.files import Search
from graphmill.training.auto.problem import Problem
from graphmill.training.graphs.examples import EncodedExamples
from graphmill.training.graphs.model import GraphsFolder, GraphsModel, data_in_pieces
from graphmill.training.graphs.networks import GraphTrainer
from graphmill.training.graphs.train import labelled_graphs, train_graphs
from graphmill.training.refits import StreamRefit

if TYPE_CHECKING:
    from graphmill.stream.executors.base import Context, Slice
    from graphmill.stream.executors.train import TrainSearch

_NETWORKS = "networks/"  # ahead of a network's name, among the weights
_VALIDATED, _SLOWER = 0.15, 0.1  # A network's rate on a slice is that share of its training's.
_REPLAY = 0  # A stream of draws


class GraphsTask(StreamTask):
    @property
    def found(self) -> Search:
        return self.run.once("search", lambda: Search.of(self.run.record))

    def count(self, flags: dict[str, Any], stop: int) -> int:
        return SegmentRows.of(self.history, stop).count_labels(GRAPH)

    def search(self, flags: dict[str, Any], refit: StreamRefit, stop: int, scratch: Path) -> Path:
        rows = SegmentRows.of(self.history, stop)
        graph = saved(without_leaks(whole_graphs(rows), rows), scratch)
        given = {key: flags[key] for key in flags.keys() & {"budget", "models", "metric", "positive", "seed"}}
        how: dict[str, Any] = {"resume": False, "force": True, "memory": None, "ranks": Ranks(), "refit": refit}
        train_graphs(graph, scratch / "run", given | refit.network, **how)
        return scratch / "run"

    def graphs_model(self) -> GraphsModel:
        """The run's, with what its networks have learned since."""
        model = GraphsModel(GraphsFolder(self.run.path), self.found, self.run.record.model)
        for name in model.blend.weights:
            if weights := under(f"{_NETWORKS}{name}/", self.model.weights):
                model.member(name).load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
        return model

    def score(self, unseen: Unseen) -> dict[str, float]:
        rows, model = unseen.rows(self.history), self.graphs_model()
        if not (found := self._labelled(rows, _newly_labelled(rows, unseen.since), unseen.since, model)):
            return {}
        whole, every = found
        new = np.flatnonzero(
            np.asarray(whole.graph.node_sets[GRAPH].columns[LABEL_TIME])[every.examples.rows]
            >= unseen.since / rows.formats.ticks
        )
        if not len(new):
            return {}
        every = every.take(new[sample_of(len(new), unseen.most or len(new))])
        return label_figures(
            self.run.record, model.target, every, lambda made, names: model.members_on(whole, made.examples.rows, names)
        )

    def learn(self, learner: TrainSearch, slice: Slice, context: Context, stop: int) -> dict[str, float]:
        """Each network that is kept goes on with the new labels, and with as many older ones."""
        names = [name for name in self.run.record.results["members"] if self.found.trial(name).kind == "network"]
        rows, figures = SegmentRows.of(self.history, stop), dict[str, float]()
        if not (names and len(keys := _newly_labelled(rows, self.until))):
            return {}
        model, draws = self.graphs_model(), np.random.default_rng(context.key(_REPLAY))
        table = max(GRAPH, LABELS_OF + GRAPH, key=rows.count)
        older = np.sort(draws.choice(rows.count(table), min(len(keys), rows.count(table)), replace=False))
        if not (found := self._labelled(rows, np.union1d(keys, rows.keys(table, ID, older)), UNDATED, model)):
            return {}
        whole, made = found[0], found[1].with_classes(self.run.record.model["classes"], None)
        if len(made) < 2:
            return {}
        graphs, every = made.examples.rows, np.arange(len(made))
        encoded = Encoded.joined([*map(model.encoder.encode, data_in_pieces(whole, graphs, model.inputs))])
        splits, target = {"train": every, "valid": every[:0], "test": every[:0]}, model.target.with_labels(made.labels)
        subject, seed = self.found.question.subject, context.seed % 2**31
        problem = Problem(whole.graph, subject, ExampleRows(graphs), splits, target, self.found.metric, None, seed)
        for name in names:
            settings = msgspec.convert(
                RunFolder(model.folder.final(self.found, name)).read_record().settings, NetworkSettings
            )
            epochs = math.ceil(learner.epochs(1))
            settings = msgspec.structs.replace(settings, lr=_SLOWER * settings.lr, epochs=epochs, max_steps=None)
            trainer = GraphTrainer(problem, EncodedExamples(whole, graphs, encoded), settings, refit=True)
            trainer.load({key: tensor.numpy() for key, tensor in model.member(name).state_dict().items()})
            figures = learner.take_steps(
                by_epoch(trainer), math.ceil(learner.epochs(1) * trainer.steps_per_epoch), context
            )
            weights = {key: np.array(array) for key, array in learner.finite(trainer.weights()).items()}
            context.model.weights |= prefixed(f"{_NETWORKS}{name}/", weights)
        return figures

    def _labelled(
        self, rows: SegmentRows, keys: Array, settled: int, model: GraphsModel
    ) -> tuple[DividedGraphs, Labelled] | None:
        """The graphs with those hashes of ids, as the run reads them."""
        if not len(keys) or not (graph := whole_graphs(rows, keys, settled)).node_sets[GRAPH].count:
            return None
        with quietly():
            graph = model.as_trained(graph)
        return (DividedGraphs(graph), made) if (made := labelled_graphs(graph)) else None

    def _pack(self, run: Path) -> Arrays:
        return pack_kept(GraphsFolder(run))

    def _take_up(self, model: ModelState, run: Path, stop: int) -> None:
        model.weights = {name: one for name, one in model.weights.items() if not name.startswith(_NETWORKS)}


def whole_graphs(rows: SegmentRows, keys: Array | None = None, settled: int = UNDATED) -> Graph:
    """Those whose ids have these hashes, or all. One that is sent again keeps its nodes and its edges, and an edge
    counts once both its ends have come, in the same graph."""
    members = rows.arrived(MEMBERS, UNDATED) if keys is None else rows.find(MEMBERS, TARGET, keys)
    nodes, firsts = np.unique(rows.column(MEMBERS, KEY + SOURCE, members), return_index=True)
    owners, edges = rows.column(MEMBERS, KEY + TARGET, members)[firsts], rows.find(EDGES, SOURCE, nodes)
    sources, targets = (nodes.searchsorted(rows.column(EDGES, KEY + end, edges)) for end in (SOURCE, TARGET))
    within = nodes.take(targets, mode="clip") == rows.column(EDGES, KEY + TARGET, edges)
    within &= owners[sources] == owners.take(targets, mode="clip")
    edges, pairs = edges[within], (sources << 32 | targets)[within]
    arrivals, (_, first, same) = rows.column(EDGES, ARRIVAL, edges), np.unique(pairs, True, True)
    chosen = {MEMBERS: np.sort(members[firsts]), EDGES: edges[arrivals == arrivals[first][same]]}
    return rows.graph(chosen, settled, held_out=(_VALIDATED, 0.0))


def _newly_labelled(rows: SegmentRows, since: int) -> Array:
    keys = [rows.keys(name, ID, positions) for name, positions in rows.labels(GRAPH, since).items()]
    return np.unique(np.concatenate(keys))
