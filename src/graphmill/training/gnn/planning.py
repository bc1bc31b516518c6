"""From a graph and what the user gave to a task on a `Network`: what is predicted, the settings, and the spec."""

import logging
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from graphmill.ingest.encoding import store_encodings
from graphmill.ingest.splits import SPLIT_OF_EDGES, usual_split
from graphmill.layers.scaling import Scaling
from graphmill.models.gnn.edge_pooling import EdgeKind, encoding_of_edges
from graphmill.models.gnn.inputs import NodeKind
from graphmill.models.gnn.network import BLUEPRINT, ModelSpec, Network, features_of
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.rows import Table
from graphmill.settings.gnn import (
    ATTENTION_MODELS,
    END,
    LINK_TASKS,
    MEAN_MODELS,
    OWN_TIME,
    TYPED_MODELS,
    Settings,
    make_settings,
    with_fanout,
)
from graphmill.settings.gnn_presets import SPARSE_INPUT_DROPOUT, TASK_DEFAULTS, model_values, preset_values
from graphmill.sources.edge_lists import choose_edge_type, edge_features, times_to_split
from graphmill.sources.message_graph import featured_graph, node_messages
from graphmill.sources.shard import LocalShard
from graphmill.sources.times import dated_types
from graphmill.store import LABEL, TIME, WEIGHT, Graph, SparseMatrix
from graphmill.strategies.gnn.sharded_embeddings import HeldNodeTask
from graphmill.support.errors import InputError
from graphmill.tasks.base import NetworkTask
from graphmill.tasks.examples.as_of import example_times, fixed_time, is_column, pair_as_of
from graphmill.tasks.examples.edges import EdgeTask, Examples, edge_labels, split_examples
from graphmill.tasks.examples.labels import read_target, target_of
from graphmill.tasks.examples.links import Links, given_in_time_order
from graphmill.tasks.examples.nodes import NetworkNodeTask
from graphmill.tasks.examples.visibility import Visibility
from graphmill.tasks.link_evaluation import link_metrics
from graphmill.tasks.links import LOGIT, SCORE, LinkTask
from graphmill.tasks.supervised import Resources
from graphmill.tasks.targets import Binary, Target
from graphmill.tasks.walks import WalkTask
from graphmill.training.gnn.defaults import (
    announce,
    check_metric,
    choose_preset,
    choose_scaling,
    is_large,
    target_values,
    usual_model,
)
from graphmill.training.gnn.routing import labelled_type, labels_edges, reads_edge_features

USUAL_REPEATS = 0.1  # Where more of the training links than this repeat another, repeats are worth predicting.

log = logging.getLogger("graphmill")


class Plan:
    """With `settled`, the settings and the spec of an earlier start, nothing is chosen anew.

    `shard` are given where the graph is a partition's outline.
    """

    def __init__(
        self,
        graph: Graph,
        preset: str | None,
        given: dict[str, Any],
        settled: tuple[Settings, ModelSpec] | None,
        shard: LocalShard | None = None,
    ) -> None:
        self.graph, self.preset, self.settled, self.shard = graph, preset, settled, shard
        self.given = asdict(settled[0]) if settled else dict(given)
        self.regression = settled[1].outputs == 1 if settled else given["task"] == "regression"
        if self.regression and not settled and labels_edges(graph, given):
            self.given = given | {"task": "edge"}
        self.target: Target | None = None
        self._size = "large" if is_large(graph) else "small"  # the preset that the size alone suggests

    def make(self, ranks: Ranks, resources: Resources) -> tuple[NetworkTask, dict[str, Any]]:
        """The task, and what its run records of the model."""
        kind = self.given["task"]
        task = (self._links if kind in LINK_TASKS else self._edges if kind == "edge" else self._nodes)(ranks, resources)
        model = self.target.describe() if self.target else {"kind": kind, "classes": []}
        if not self.settled:
            model |= {} if self.target else {SCORE: LOGIT}
            announce(task.settings, f"{model['kind']} task on {task.network.spec.subject!r}")
        return task, model | store_encodings(self.graph).entry() | {BLUEPRINT: msgspec.to_builtins(task.network.spec)}

    def _nodes(self, ranks: Ranks, resources: Resources) -> NetworkTask:
        graph, given = self.graph, self.given
        kind = labelled_type(graph, given)
        own = Graph({kind: graph.node_sets[kind]}, {}, graph.path)
        splits = ["train", "valid", "test"] if given.get("evaluate", True) else ["train"]
        target = self.target = read_target(own, splits, regression=given["task"] == "regression")
        preset = self.preset or choose_preset(graph, len(own.splits["train"]))
        values = preset_values(preset) | model_values(given.get("model"), preset)
        values |= usual_model(given, values) | target_values(target, own.splits["train"])
        if preset == "few-labels" and self._features(graph, kind) is None:
            values |= TASK_DEFAULTS["featureless"]
        if len(graph.edge_sets) + len(graph.node_sets) > 2 or self._features(graph, kind) is not None:
            values["model"] = "sage"
        values |= {"model": "sage"} if given.get("edge_features") else {}
        until = fixed_time(graph, given.get("as_of"))
        if is_column(given.get("as_of")):
            # Examples of different times share no rows, so taking every neighbour would cost a hub's degree for each.
            values |= self._in_time("uniform") | (TASK_DEFAULTS["nodes in time"] if -1 in values["fanout"] else {})
            until = example_times(graph, kind, given["as_of"])[own.splits["train"]].max()
        settings = self._settings(values | {"node_type": kind}, preset, target.metrics)
        visible = self._fit(Visibility(until, labelled=kind))
        messages = self.graph if self.shard else node_messages(self.graph, kind, settings)
        network = self._network(messages, settings, preset, visible, "node", kind, outputs=target.classes)
        if self.shard:
            return HeldNodeTask(self.shard, network, target, visible, resources)
        return NetworkNodeTask(messages, network, target, visible, ranks, resources)

    def _edges(self, ranks: Ranks, resources: Resources) -> NetworkTask:
        graph = self.graph
        labelled = [name for name, edges in graph.edge_sets.items() if LABEL in edges.columns]
        name = choose_edge_type(graph, self.given.get("edge_type"), labelled or None)
        kind = "numbers" if self.regression else "classes" if self.settled else None
        if (labels := edge_labels(graph, name, kind)) is None:
            raise InputError(f"{graph.name}: the edges {name!r} have no labels. Import it again with --edge-label.")
        target = self.target = target_of(graph, labels, regression=self.regression)
        if target.kind == "multi-class" and target.classes < 2:
            raise InputError(f"{graph.name}: its edges have one class only. Import it again with another --edge-label.")
        values = self._pair_values("edge")
        split = self.given.get("split") or values.get("split") or usual_split(graph.edge_sets[name])
        values |= {"edge_type": name, "split": split, "metric": target.metrics[0]}
        if not self.settled:
            as_of = pair_as_of(graph, name, self.given)
            self.given |= {"as_of": as_of, "edge_features": reads_edge_features(graph, self.given, name)}
            values |= self._in_time("recent") if as_of == OWN_TIME else {}
        settings = self._settings(values, self._size, target.metrics)
        examples = Examples.of(graph, name, settings)
        splits = split_examples(graph, examples, settings)
        for key in splits if settings.evaluate else ["train"]:
            if not len(splits[key]):
                raise InputError(
                    f"{graph.name}: no labelled edge is in the {key} split. Try --split random, other "
                    "--split-fractions, or --no-eval."
                )
        target.fit(splits["train"])
        if isinstance(target, Binary) and settings.positive is None and not self.settled:
            settings = msgspec.structs.replace(settings, positive=target.usual_positive(splits["train"]))
        until = fixed_time(graph, settings.as_of)
        if settings.as_of == OWN_TIME:
            until = times_to_split(graph, examples.pairs)[splits["train"]].max()
        visible = self._fit(Visibility(until, edges={name: splits["train"]}))
        examples = examples if self.graph is graph else Examples.of(self.graph, name, settings)
        width = 0 if examples.features is None else examples.features.shape[1]
        network = self._network(
            examples.graph, settings, self._size, visible, "edge", name, outputs=target.classes, edge_features=width
        )
        return EdgeTask(examples, splits, network, target, visible, ranks, resources)

    def _links(self, ranks: Ranks, resources: Resources) -> NetworkTask:
        graph, given = self.graph, self.given
        name, walks = choose_edge_type(graph, given.get("edge_type")), given.get("model") == "node2vec"
        edges, evaluate = graph.edge_sets[name], given.get("evaluate", True)
        values = self._pair_values("node2vec" if walks else "link") | {"edge_type": name}
        if given["task"] == "embed":  # Only as much is held out as tells when to stop.
            values |= {"split": "random", "split_fractions": (0.95, 0.05, 0.0) if evaluate else (1.0, 0.0, 0.0)}
        split = given.get("split") or values.get("split") or usual_split(edges)
        if not self.settled:
            given |= {"as_of": self._link_as_of(name, split), "edge_features": reads_edge_features(graph, given)}
        in_time = given["as_of"] == OWN_TIME
        recommends = given["task"] == "link" and (in_time or split == "time" or edges.source_type != edges.target_type)
        values |= {"split": split, "metric": "mrr" if recommends else "auc"}
        if recommends and not walks:
            values |= TASK_DEFAULTS["recommend"] | (
                TASK_DEFAULTS["in time"] | self._in_time("recent") if in_time else {}
            )
        if given.get("temporal") or values.get("temporal"):
            values |= TASK_DEFAULTS["temporal link"]
        settings = self._settings(values, self._size, link_metrics(given.get("top_k", Settings().top_k)))
        links = Links.split(graph, name, settings)
        self._fit(Visibility(links.cutoff, strict=True, edges={name: np.flatnonzero(links.trains)}))
        links = links if self.graph is graph else Links.split(self.graph, name, settings)
        if settings.repeats is None:
            repeats = split != "random" and len(links.train) > 0 and links.repeat_share() > USUAL_REPEATS
            settings = msgspec.structs.replace(settings, repeats=repeats)
        sizes = ", ".join(f"{len(pairs):,} {key}" for key, pairs in {"train": links.train, **links.held_out}.items())
        manner = {"given": "as imported", "time": "by time", "random": "at random"}[split]
        log.info(f"the links are split {manner}: {sizes}" + " (each counted both ways)" * edges.undirected)
        directed = links.one_type and not (edges.undirected or walks)
        network = self._network(links.graph, settings, self._size, links.visible, "link", name, directed=directed)
        scored = [] if not evaluate else ["valid", "test"] if given["task"] == "link" else ["valid"]
        return (WalkTask if walks else LinkTask)(links, network, scored, ranks, resources)

    def _link_as_of(self, name: str, split: str) -> str | None:
        """Only a split in time order lets each link be judged by what came before it."""
        as_of = pair_as_of(self.graph, name, self.given)
        if as_of not in (None, END, OWN_TIME):
            raise InputError(f"--as-of {as_of}: links are held out by --split-fractions. Give `end`, or leave it out.")
        if as_of != OWN_TIME or split == "time" or (split == "given" and given_in_time_order(self.graph, name)):
            return as_of
        if self.given.get("as_of"):
            raise InputError(f"--as-of {as_of}: the {split} split is not in time order. Give --split time.")
        return END

    def _in_time(self, usual: str) -> dict[str, Any]:
        """An example is judged at its time, so it must not learn from what came after."""
        given = self.given
        at_random = given.get("weighted") or given.get("replace") or given.get("sampler") == "labor"
        return {"temporal": "uniform" if at_random else usual}

    def _features(self, graph: Graph, kind: str) -> Table | None:
        """On a partition, this rank's rows."""
        return features_of(self.shard.own if self.shard else graph, kind)

    def _pair_values(self, task: str) -> dict[str, Any]:
        values = TASK_DEFAULTS[task] | (TASK_DEFAULTS["large pairs"] if is_large(self.graph) else {})
        values |= self.graph._report.get(SPLIT_OF_EDGES, {})
        if task == "node2vec":
            values.pop("fanout", None)
        return values | (preset_values(self.preset) | {"model": "sage"} if self.preset else {})

    def _settings(self, values: dict[str, Any], preset: str, metrics: tuple[str, ...]) -> Settings:
        if self.settled:
            return self.settled[0]
        graph, values = self.graph, asdict(Settings()) | values
        tables = [self._features(graph, name) for name in graph.node_sets]
        if any(isinstance(table, SparseMatrix) for table in tables) and not store_encodings(graph).nodes:
            values["input_dropout"] = values["input_dropout"] or SPARSE_INPUT_DROPOUT[preset]
        settings = make_settings(values | with_fanout(self.given, values))
        check_metric(settings, self.target.kind if self.target else "link", metrics)
        return settings

    def _fit(self, visible: Visibility) -> Visibility:
        if not self.settled:
            self.graph = visible.encoded(self.graph)
        return visible

    def _network(
        self, graph: Graph, settings: Settings, preset: str, visible: Visibility, head: Any, subject: str, **more: Any
    ) -> Network:
        """`graph` is the one that carries the messages."""
        held = self.shard.own.num_nodes if self.shard else None
        if self.settled:
            return Network(self.settled[1], settings, held)
        _check_suits(graph, settings)
        tables = {
            name: None if settings.model == "node2vec" else self._features(graph, name) for name in graph.node_sets
        }
        learns = {name: table is None or settings.learn_rows == "all" for name, table in tables.items()}
        prepared = {name for name, one in store_encodings(self.graph).nodes.items() if one.prepared}
        kinds = {}
        for name, table in tables.items():
            scaling: Scaling = settings.scaling
            if table is not None and name not in prepared and "scaling" not in self.given:
                # Rows that sum to 1 are so small that learned rows, or another type's features, would drown them.
                drowned = isinstance(table, SparseMatrix) and (len(tables) > 1 or learns[name])
                rows = partial(visible.node_rows, graph, name)
                scaling = (
                    "standard"
                    if drowned
                    else choose_scaling(self.shard or table, preset, None, rows, not settings.temporal)
                )
            width = 0 if table is None else table.shape[1]
            count = graph.node_sets[name].count * learns[name]
            kinds[name] = NodeKind(width, scaling if width else "none", count, isinstance(table, SparseMatrix))
        if len(scalings := {kind.scaling for kind in kinds.values() if kind.features}) == 1:
            settings = msgspec.structs.replace(settings, scaling=scalings.pop())  # So that the printed flags are true.
        if featureless := [name for name, kind in kinds.items() if not kind.features and settings.model != "node2vec"]:
            log.info(f"without features, so each gets a row of an embedding table: {', '.join(featureless)}")
        edges = {name: (one.source_type, one.target_type) for name, one in graph.edge_sets.items()}
        pooled = self._edge_kinds(featured_graph(graph)) if settings.edge_features else {}
        dated = [] if settings.as_of in (None, END) or head == "link" else dated_types(self.graph)
        return Network(ModelSpec(head, kinds, edges, subject, pooled=pooled, dated=dated, **more), settings, held)

    def _edge_kinds(self, featured: Graph) -> dict[str, EdgeKind]:
        encodings, kinds = store_encodings(self.graph), {}
        for name, edges in featured.edge_sets.items():
            encoding = encoding_of_edges(encodings, name)
            width = edge_features(featured, name).shape[1]
            kinds[name] = EdgeKind(edges.target_type, width, "none" if encoding and encoding.prepared else "standard")
        return kinds


def _check_suits(graph: Graph, settings: Settings) -> None:
    model, typed = settings.model, len(graph.edge_sets) > 1 or len(graph.node_sets) > 1
    if model in MEAN_MODELS:
        raise InputError(
            f"--model {model}: classifies nodes of one type, with features and uniform samples. Try gcn or sage."
        )
    if typed and model not in (*TYPED_MODELS, *ATTENTION_MODELS, "node2vec"):
        cause = f"has several types of node or edge, and --model {model} takes one"
        nearest = "--model sage --aggregation sum" if model == "gin" else "--model rgcn"
        raise InputError(f"{graph.name}: {cause}. The nearest to it is {nearest}; sage, rgcn, gat and gatv2 all do.")
    check_edge_columns(graph, settings)


def check_edge_columns(graph: Graph, settings: Settings) -> None:
    columns = {name for edges in graph.edge_sets.values() for name in edges.columns}
    timed = TIME in columns or any(TIME in nodes.columns for nodes in graph.node_sets.values())
    if (settings.weighted or settings.edge_weights) and WEIGHT not in columns:
        raise InputError(f"{graph.name}: its edges have no weights. Import it again with --weight.")
    if settings.temporal and not timed:
        raise InputError(f"{graph.name}: has no times, which --temporal needs. Import it again with --time.")
