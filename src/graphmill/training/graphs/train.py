"""From a store of whole graphs to a run. It is the search of `training/auto`, with other inputs and networks."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from graphmill.features.planning import sample_of
from graphmill.ingest.encoding import store_encodings
from graphmill.ingest.labels import known, take_labels
from graphmill.ingest.splits import SPLITS
from graphmill.kernels.cpu.jit import Array
from graphmill.models.graphs.data import GraphData
from graphmill.models.graphs.encoder import Encoded, GraphEncoder
from graphmill.models.graphs.network import NetworkSettings
from graphmill.models.graphs.structure import cycle_work
from graphmill.models.trees import TreeData
from graphmill.questions.base import Labelled, Question
from graphmill.runtime.distributed_run import DistributedRun, readable_run
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.first_rank import on_first_rank
from graphmill.runtime.run_folder import GRAPHS, TRIALS, RunRecord
from graphmill.sampling.checks import damaged, in_range
from graphmill.settings.auto import NETWORKS, TREES, AutoSettings
from graphmill.settings.keywords import convert_settings
from graphmill.sources.durations import budget_seconds
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.opening import check_same_graph
from graphmill.sources.sharding import by_node
from graphmill.sources.whole_graphs import DividedGraphs, all_gather_graphs
from graphmill.store import LABEL, Graph
from graphmill.store.whole_graphs import EDGES, GRAPH
from graphmill.support.errors import InputError, NotFinite
from graphmill.support.memory import machine_memory
from graphmill.support.progress import progress
from graphmill.training.auto import planning
from graphmill.training.auto.files import Search
from graphmill.training.auto.problem import Fit, Fitted, Problem, Trial
from graphmill.training.auto.scoring import constant_logits
from graphmill.training.auto.search import Searcher
from graphmill.training.auto.train import check_unchanged
from graphmill.training.auto.trees import boost
from graphmill.training.graphs.examples import EncodedExamples
from graphmill.training.graphs.model import INPUTS, GraphInputs, GraphsFolder, GraphsModel, data_in_pieces
from graphmill.training.graphs.networks import GraphTrainer, fit_network, plan_networks
from graphmill.training.refits import StreamRefit, start_of

_OF_SEARCH = ("budget", "models", "metric", "positive", "refit", "seed")
_NETWORK = "network"  # in the run's settings: those that the user has fixed
_NODE_SECONDS, _EDGE_SECONDS, _WALK_SECONDS = 3e-6, 3e-7, 2e-9  # to encode; the last for each unit of `cycle_work`
_ENCODING_SHARE, _FITTED_FLOATS, _LEAST_GRAPHS = 0.2, 1 << 24, 200

log = logging.getLogger("graphmill")


def train_graphs(
    graph: Graph,
    out: Path,
    flags: dict[str, Any],
    *,
    resume: bool,
    force: bool,
    memory: int | None,
    ranks: Ranks,
    refit: StreamRefit | None = None,
) -> dict[str, Any]:
    """`flags` are those of `train` or of `gnn train`. A network's setting, or a lone `model`, keeps that network.

    Every rank runs this, and rank 0 writes the folder.
    """
    started, folder, (given, network) = start_of(refit), GraphsFolder(out), _sorted_flags(graph.name, flags)
    run = DistributedRun(folder, ranks, resume=resume, force=force)
    if earlier := run.earlier_record(GRAPHS):
        check_same_graph(folder, earlier, graph)
        stored = {name: earlier.settings[name] for name in _OF_SEARCH}
        check_unchanged(out, convert_settings(stored | given, AutoSettings, "train"), earlier, given)
        if network.items() - earlier.settings[_NETWORK].items():
            raise InputError(f"{out}: was started with other settings of its network. Leave them out, or use --force.")
        if run.is_finished(earlier):
            return {"run": str(out), **earlier.results, "settings": earlier.settings}
        given, network = stored, earlier.settings[_NETWORK]
    settings = convert_settings(given, AutoSettings, "train")
    searcher = GraphSearcher(DividedGraphs(graph, ranks), settings, network, folder, memory, started)
    if earlier:
        searcher.search.trials = Search.of(earlier).trials
    values = msgspec.to_builtins(settings) | {_NETWORK: network}
    record = RunRecord(GRAPHS, folder.describe_store(graph), values, searcher.describe())
    with run.writing(record):
        if run.is_main:
            folder.make_own(TRIALS)
        results = searcher.run()
        record.model = searcher.describe()
        run.finish(record, results)
    return {"run": str(out), **record.results, "settings": record.settings}


def _sorted_flags(store: str, flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the search, and those of its network."""
    flags = {name: value for name, value in flags.items() if (name, value) not in (("table", GRAPH), ("mode", "cpu"))}
    if "n_layers" in flags:
        flags["layers"] = flags.pop("n_layers") + 1
    network = {name: flags.pop(name) for name in NetworkSettings.__struct_fields__ if name in flags and name != "model"}
    if (model := flags.pop("model", None)) is not None or network:
        flags["models"] = list(model) if isinstance(model, list | tuple) else [model or "gin"]
    if network and not set(flags["models"]) - {TREES}:
        raise InputError(f"--{next(iter(network)).replace('_', '-')}: is a setting of networks. Leave it out.")
    if isinstance(model, str) and model not in (TREES, NETWORKS):
        network["model"] = model
    if wrong := sorted(flags.keys() - set(_OF_SEARCH)):
        flag = {"table": "for", "evaluate": "no-eval"}.get(wrong[0], wrong[0].replace("_", "-"))
        raise InputError(f"--{flag}: does not apply to {store}, which holds whole graphs. Leave it out.")
    return ({"refit": False} if network else {}) | flags, network


def labelled_graphs(graph: Graph) -> Labelled | None:
    """All that have a label, in order. Those in no split have -1."""
    nodes = graph.node_sets[GRAPH]
    labels: Any = nodes.columns.get(LABEL)
    if labels is None:
        return None
    split, rows = np.full(nodes.count, -1, np.int8), np.flatnonzero(known(labels))
    for code, name in enumerate(SPLITS):
        if not in_range(members := nodes.splits.get(name, rows[:0]), nodes.count):
            raise damaged(graph, f"the {name} split names a graph that does not exist")
        split[members] = code
    return Labelled(ExampleRows(rows), take_labels(labels, rows), split[rows])


class GraphSearcher(Searcher):
    def __init__(
        self,
        whole: DividedGraphs,
        settings: AutoSettings,
        network: dict[str, Any],
        folder: GraphsFolder,
        memory: int | None,
        started: float,
    ) -> None:
        self.whole, graph, ranks = whole, whole.graph, whole.ranks
        made, seconds = labelled_graphs(graph), budget_seconds(settings.budget)
        if made is None:
            raise InputError(f"{graph.name}: its graphs have no labels. Import it again with --label.")
        if empty := [name for name in SPLITS[:2] if not len(made.splits[name])]:
            raise InputError(f"{graph.name}: its {empty[0]} split is empty. Import it again with --split random.")
        self.splits, self._numbers = made.splits, made.examples.rows
        target = planning.fitted_target(made, graph.name, settings.positive, {})
        metric = planning.chosen_metric(target, self.splits["train"], settings.metric)
        self.inputs, used = self._plan_inputs(graph, np.inf if network else seconds, memory)
        # The problem's examples are the graphs that are encoded, and the target's rows go by those.
        order = np.concatenate([used["train"], used["valid"], self.splits["test"]])
        bounds = np.cumsum([len(used["train"]), len(used["valid"])])
        splits = dict(zip(SPLITS, np.split(np.arange(len(order)), bounds), strict=True))
        self.splits, self._numbers = self.splits | {"test": splits["test"]}, self._numbers[order]
        target = target.with_labels(take_labels(made.labels, order))
        subject, examples = Subject("node", GRAPH), ExampleRows(self._numbers)
        problem = Problem(
            graph, subject, examples, splits, target, metric, None, settings.seed, memory=memory, ranks=ranks
        )

        with_trees, named = planning.wanted_kinds(settings.models)
        sizes = self.whole.sizes[train := self._numbers[splits["train"]]]
        networks = [] if named is None else plan_networks(sizes, planning.NETWORK_SHARE * seconds, named, network)
        self._encode(train, self._numbers[: bounds[1]])
        columns = planning.TreeColumns(self.features, self.encoder.bag_features)
        trials = planning.plan_trees(problem, columns, planning.TREE_SHARE * seconds, with_trees) + networks
        trials = ranks.broadcast_json(trials, list[Trial])  # Their machines may differ in memory.
        search = Search(
            Question(subject, "labels"), metric, trials, {}, "", constant_logits(target, splits["train"], metric)
        )
        self._is_fixed = bool(network)
        if network:  # Its own settings say how long it trains.
            settings = msgspec.structs.replace(settings, budget="1y")
        super().__init__(problem, settings, search, folder, started)

    def describe(self) -> dict[str, Any]:
        entries = self.search.entry() | store_encodings(self.problem.graph).entry()
        return self.problem.target.describe() | entries | {INPUTS: msgspec.to_builtins(self.inputs)}

    def candidates(self, logits: dict[str, Array]) -> dict[str, Array]:
        """Whoever gave a network's settings wants that network, even if a baseline beats it."""
        networks = {name: own for name, own in logits.items() if self.search.trial(name).kind == "network"}
        if self._is_fixed and not networks:
            raise NotFinite(f"{self.folder.home}: its network diverged. {GraphTrainer.if_diverged}")
        return networks if self._is_fixed else logits

    def fit(self, trial: Trial, fit: Fit) -> Fitted:
        problem, refit = self.problem, fit.rounds is not None
        if trial.kind == "network":
            return fit_network(problem, self._graphs, trial, fit)

        def data(rows: Array) -> TreeData:
            return TreeData(self._graphs.table(rows), problem.target.wanted(problem.target.take(rows)).numpy())

        rows, valid = problem.learned(refit), problem.splits["valid"]
        rows = rows[sample_of(len(rows), round(trial.settings["rows"] * len(rows) / len(problem.splits["train"])))]
        columns = range(self.features if trial.settings.get("graph", True) else self.encoder.bag_features)
        learned, of_valid = data(rows), None if refit else data(valid)

        def fitted() -> tuple[tuple[int, bool], dict[str, Array]]:
            boosted = boost(problem, trial, fit, learned, of_valid, columns)
            logits = {"valid": boosted.trees.logits(of_valid[0])} if of_valid else {}
            return (boosted.rounds, boosted.cut_short), logits

        (rounds, cut_short), logits = on_first_rank(self.ranks, fitted)
        return Fitted(rounds, logits.get("valid"), cut_short)

    def write_model(self) -> None:
        if self.ranks.rank == 0:
            self.folder.write_model(self.encoder.state)

    def test_logits(self, rows: Array, names: list[str]) -> tuple[dict[str, Array], Array]:
        del self._graphs
        with readable_run(self.ranks, GraphsFolder(self.folder.path)) as folder:
            model, graphs = GraphsModel(folder, self.search, self.describe()), self._numbers[rows]
            return model.members_on(self.whole, graphs, names), graphs

    def _plan_inputs(self, graph: Graph, seconds: float, memory: int | None) -> tuple[GraphInputs, dict[str, Array]]:
        """With the training and validation examples that the time and the memory allow for."""
        whole, graphs = self.whole, self._numbers[np.concatenate([self.splits["train"], self.splits["valid"]])]
        nothing, stored = GraphData.of(whole, graphs[:0]), graph.edge_sets[EDGES]
        widths = nothing.of_nodes.shape[1], nothing.of_edges.shape[1], nothing.of_graphs.shape[1]
        edges = by_node(graph, GRAPH, whole.count_edges())[graphs]
        sizes, edges = whole.sizes[graphs], edges * (1 if stored.undirected else 2)
        cost, walks = (
            sizes.sum() * _NODE_SECONDS + edges.sum() * _EDGE_SECONDS,
            cycle_work(sizes, edges).sum() * _WALK_SECONDS,
        )
        allowed = _ENCODING_SHARE * seconds
        cycles = bool(0 < walks <= max(cost * 2, allowed - cost))
        divided = (sizes.sum() * (64 + 2 * widths[0] + 2 * widths[1]) + edges.sum()) / whole.ranks.size
        needed = 12 * (divided * whole.ranks.local_size + 1024 * len(graphs))  # Rank 0 gets all that trees read.
        fitting = whole.ranks.all_gather_equal(np.array([(memory or machine_memory() // 2) / needed])).min()
        share = min(1, allowed / (cost + walks * cycles), fitting)
        used = {
            name: rows[sample_of(len(rows), max(_LEAST_GRAPHS, round(share * len(rows))))]
            for name, rows in self.splits.items()
        }
        if len(used["train"]) < len(self.splits["train"]):
            log.info(f"it learns from a sample of {len(used['train']):,} graphs; more --budget or --memory takes more")
        return GraphInputs(widths, not stored.undirected, cycles), used

    def _encode(self, train: Array, graphs: Array) -> None:
        inputs, size = self.inputs, max(1, self.whole.sizes[train].mean())
        most = max(2, int(_FITTED_FLOATS / (128 + inputs.widths[0]) / size))
        whole, ranks, some = self.whole, self.whole.ranks, train[sample_of(len(train), most)]
        sample = all_gather_graphs(ranks, GraphData.of(whole, whole.own(some)), whole.readers(some))
        fit = partial(GraphEncoder.fit, sample, directed=inputs.directed, cycles=inputs.cycles)
        self.encoder = GraphEncoder(
            inputs.directed, inputs.cycles, on_first_rank(ranks, lambda: (None, fit().state))[1]
        )
        parts = []
        with progress("encoding the graphs", 0 if ranks.rank else len(whole.own(graphs))) as advance:
            for data in data_in_pieces(whole, graphs, inputs):
                parts.append(self.encoder.encode(data))
                advance(data.union.graphs)
        self._graphs = EncodedExamples(whole, graphs, Encoded.joined(parts))
        self.features = self._graphs.features
