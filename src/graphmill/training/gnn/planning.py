"""From a graph and what the user gave to a task, a model and a source: what is predicted, and with which settings."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from graphmill.inference.layerwise import room_for_layers
from graphmill.ingest.encoding import Encodings, store_encodings
from graphmill.ingest.splits import SPLIT_OF_EDGES
from graphmill.kernels.cpu.jit import Array
from graphmill.models.base import Model
from graphmill.models.building import build_model
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.known_labels import FOLDS, training_labels
from graphmill.models.gnn.stack_model import StackModel
from graphmill.models.registry import is_estimator
from graphmill.models.spec import ModelSpec, NodeInputSpec
from graphmill.sampling.shards import held_counts
from graphmill.settings.gnn import END, LINK_TASKS, OWN_TIME, RECOMMENDERS, GnnSettings, make_settings, with_fanout
from graphmill.settings.gnn_presets import SPARSE_INPUT_DROPOUT, TASK_DEFAULTS, model_values, preset_values
from graphmill.sources.base import Sampling, SnapshotSource
from graphmill.sources.edge_lists import choose_edge_type, times_to_split, usual_split_of
from graphmill.sources.edge_rows import row_type
from graphmill.sources.message_graph import featured_graph
from graphmill.sources.times import dated_types
from graphmill.store import LABEL, Graph, SparseMatrix
from graphmill.support.errors import InputError
from graphmill.tasks.base import HELD_OUT, Task
from graphmill.tasks.examples.as_of import example_times, fixed_time, is_column, pair_as_of
from graphmill.tasks.examples.edges import EdgeExamples, edge_labels
from graphmill.tasks.examples.labels import read_target, target_of
from graphmill.tasks.examples.link_splits import fractions_in_time, link_as_of
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.examples.nodes import NodeExamples, node_messages
from graphmill.tasks.examples.visibility import Visibility, visible_nodes
from graphmill.tasks.histories import HistoryTask, usual_batch
from graphmill.tasks.link_evaluation import link_metrics
from graphmill.tasks.links import LinkTask
from graphmill.tasks.supervised import SupervisedTask
from graphmill.tasks.targets import Binary, Target
from graphmill.tasks.walks import WalkTask
from graphmill.training.gnn.defaults import (
    announce,
    check_metric,
    choose_preset,
    choose_settings,
    is_large,
    target_values,
    usual_model,
)
from graphmill.training.gnn.model_choice import (
    check_edge_columns,
    check_suits,
    column_inputs,
    edge_inputs,
    node_inputs,
    own_model_values,
    types_of_new_nodes,
)
from graphmill.training.gnn.pair_decoder import for_encoder
from graphmill.training.gnn.routing import (
    labelled_type,
    labels_edges,
    needs_encoder,
    reads_edge_features,
)

log = logging.getLogger("graphmill")


class Plan(NamedTuple):
    task: Task
    model: Model
    source: SnapshotSource  # with the graph that carries the messages, and the model's sampling
    encodings: Encodings


class Planner:
    """With `settled`, the settings and the spec of an earlier start, nothing is chosen anew. It is a collective."""

    nested = False  # Another model learns on the validation links, so they are held out even if they are not scored.

    def __init__(
        self,
        source: SnapshotSource,
        preset: str | None,
        given: dict[str, Any],
        settled: tuple[GnnSettings, ModelSpec] | None = None,
        memory: int | None = None,
    ) -> None:
        self.source, self.graph, self.preset, self.settled, self.memory = source, source.graph, preset, settled, memory
        self.given = asdict(settled[0]) if settled else dict(given)
        self.regression = settled[1].outputs == 1 if settled else given["task"] == "regression"
        if self.regression and not settled and labels_edges(self.graph, given):
            self.given = given | {"task": "edge"}
        self._size = "large" if is_large(self.graph) else "small"  # the preset that the size alone suggests
        self._without_rows: list[str] = []

    def plan(self) -> Plan:
        graph, given, kind = self.graph, self.given, self.given["task"]
        if self.settled[1].head == "none" if self.settled else not needs_encoder(graph, given):
            return self._stack()
        if kind in ("edge", *LINK_TASKS) and is_estimator(given.get("model", "sage")):
            raise InputError(f"--model {given['model']}: is an estimator, which predicts for nodes. Try --model sage.")
        plan = (self._links if kind in LINK_TASKS else self._edges if kind == "edge" else self._nodes)()
        if not self.settled:
            announce(plan.model.settings, f"{plan.task.describe()['kind']} task on {plan.model.spec.subject!r}")
        return plan

    def _stack(self) -> Plan:
        """Nodes of one type with features, whose edges have neither times nor features."""
        target = read_target(self.graph, ["train"], regression=self.given["task"] == "regression")
        kind = self.graph.node_type(None)
        self._fit(Visibility(labelled=kind))
        if (table := self.source.features(kind)) is None:
            raise InputError(f"{self.graph.name}: has no node features. Import it again with --features.")
        if self.settled:
            settings = self.settled[0]
        else:
            room = room_for_layers(self.graph, self.memory, self.source.ranks.local_size)
            settings = choose_settings(self.source, table, target, self.preset, self.given, room)
        if settings.evaluate:
            read_target(self.graph, HELD_OUT)
        check_edge_columns(self.graph, settings)
        inputs = NodeInputSpec(table.local.shape[1], settings.scaling, 0, isinstance(table.local, SparseMatrix))
        model = StackModel(ModelSpec.headless(inputs, target.classes), settings)
        model.module.scaler.fit(table, visible_nodes(self.graph))
        source = replace(self.source, sampling=Sampling.of(settings))
        return Plan(
            SupervisedTask(NodeExamples(source, kind), target, settings), model, source, store_encodings(self.graph)
        )

    def _nodes(self) -> Plan:
        graph, given = self.graph, self.given
        kind = labelled_type(graph, given)
        own = Graph({kind: graph.node_sets[kind]}, {}, graph.path)
        splits = ["train", "valid", "test"] if given.get("evaluate", True) else ["train"]
        target = read_target(own, splits, regression=given["task"] == "regression")
        preset = self.preset or choose_preset(graph, len(own.splits["train"]))
        values = preset_values(preset) | model_values(given.get("model"), preset)
        values |= usual_model(given, values) | target_values(target, own.splits["train"])
        if preset == "few-labels" and self.source.features(kind) is None:
            values |= TASK_DEFAULTS["featureless"]
        if len(graph.edge_sets) + len(graph.node_sets) > 2 or self.source.features(kind) is not None:
            values["model"] = "sage"
        values |= {"model": "sage"} if given.get("edge_features") else {}
        until = fixed_time(graph, given.get("as_of"))
        if is_column(given.get("as_of")):
            # Examples of different times share no rows, so taking every neighbour would cost a hub's degree for each.
            values |= self._in_time("uniform") | (TASK_DEFAULTS["nodes in time"] if -1 in values["fanout"] else {})
            until = example_times(graph, kind, given["as_of"])[own.splits["train"]].max()
        settings = self._settings(values | {"node_type": kind}, preset, target.kind, target.metrics)
        settings = self._leaving_labels_to_read(settings, len(own.splits["train"]))
        visible = self._fit(Visibility(until, labelled=kind))
        messages = node_messages(self.graph, kind, settings)
        model, source = self._model(messages, settings, preset, visible, "node", kind, outputs=target.classes)
        _give_labels(model, source, target, own.splits["train"])
        return Plan(
            SupervisedTask(NodeExamples(source, kind), target, settings), model, source, store_encodings(self.graph)
        )

    def _edges(self) -> Plan:
        graph = self.graph
        labelled = [name for name, edges in graph.edge_sets.items() if LABEL in edges.columns]
        name = choose_edge_type(graph, self.given.get("edge_type"), labelled or None)
        kind = "numbers" if self.regression else "classes" if self.settled else None
        if (labels := edge_labels(graph, name, kind)) is None:
            raise InputError(f"{graph.name}: the edges {name!r} have no labels. Import it again with --edge-label.")
        target = target_of(graph, labels, regression=self.regression)
        if target.kind == "multi-class" and target.classes < 2:
            raise InputError(f"{graph.name}: its edges have one class only. Import it again with another --edge-label.")
        values = self._pair_values("edge")
        split = self.given.get("split") or values.get("split") or usual_split_of(graph, name)
        values |= {"edge_type": name, "split": split, "metric": target.metrics[0]}
        if not self.settled:
            as_of = pair_as_of(graph, name, self.given)
            self.given |= {"as_of": as_of, "edge_features": reads_edge_features(graph, self.given, name)}
            values |= self._in_time("recent") if as_of == OWN_TIME else {}
        settings = self._settings(values, self._size, target.kind, target.metrics)
        examples = EdgeExamples(graph, name, settings)
        splits = examples.splits
        for key in splits if settings.evaluate else ["train"]:
            if not len(splits[key]):
                raise InputError(
                    f"{graph.name}: no labelled edge is in the {key} split. Try --split random, other "
                    "--split-fractions, or --no-eval."
                )
        target.fit(splits["train"])
        if isinstance(target, Binary) and settings.positive is None and not self.settled:
            settings = msgspec.structs.replace(settings, positive=target.usual_positive(splits["train"]))
        settings = self._leaving_labels_to_read(settings, len(splits["train"]))
        until = fixed_time(graph, settings.as_of)
        if settings.as_of == OWN_TIME:
            until = times_to_split(graph, examples.pairs)[splits["train"]].max()
        visible = self._fit(Visibility(until, edges={name: splits["train"]}))
        examples = examples if self.graph is graph else EdgeExamples(self.graph, name, settings)
        width = 0 if examples.features is None else examples.features.shape[1]
        sizes = {"outputs": target.classes, "edge_features": width}
        model, source = self._model(examples.graph, settings, self._size, visible, "edge", name, **sizes)
        _give_labels(model, source, target, splits["train"])
        return Plan(SupervisedTask(examples, target, settings), model, source, store_encodings(self.graph))

    def _links(self) -> Plan:
        graph, given = self.graph, self.given
        name, walks = choose_edge_type(graph, given.get("edge_type")), given.get("model") == "node2vec"
        edges, evaluate = graph.edge_sets[name], given.get("evaluate", True)
        own_defaults = walks or given.get("model") in RECOMMENDERS
        values = self._pair_values(given["model"] if own_defaults else "link") | {"edge_type": name}
        if given["task"] == "embed":  # Only as much is held out as tells when to stop.
            values |= {"split": "random", "split_fractions": (0.95, 0.05, 0.0) if evaluate else (1.0, 0.0, 0.0)}
        split = given.get("split") or values.get("split") or usual_split_of(graph, name)
        if not self.settled:
            given |= {
                "as_of": link_as_of(graph, name, split, given),
                "edge_features": reads_edge_features(graph, given),
            }
        if split == "time" and not self.settled and "split_fractions" not in given | values:
            values["split_fractions"] = fractions_in_time(graph, name, GnnSettings().split_fractions)
        in_time = given["as_of"] == OWN_TIME
        recommends = given["task"] == "link" and (in_time or split == "time" or edges.source_type != edges.target_type)
        values |= {"split": split, "metric": "mrr" if recommends else "auc"}
        if given.get("model") in RECOMMENDERS:
            values |= TASK_DEFAULTS["in time"] if in_time else {}
        elif recommends and not walks:
            values |= TASK_DEFAULTS["recommend"] | (
                TASK_DEFAULTS["in time"] | self._in_time("recent") if in_time else {}
            )
        if given.get("temporal") or values.get("temporal"):
            values |= TASK_DEFAULTS["temporal link"]
        settings = self._settings(values, self._size, "link", link_metrics(given.get("top_k", GnnSettings().top_k)))
        dividing = msgspec.structs.replace(settings, evaluate=settings.evaluate or self.nested)
        links = LinkExamples.split(graph, name, dividing)
        self._fit(Visibility(links.cutoff, strict=True, links={name: links.trains}))
        links = links if self.graph is graph else LinkExamples.split(self.graph, name, dividing)
        if settings.repeats is None:
            settings = msgspec.structs.replace(settings, repeats=links.usually_repeat(settings))
        links.announce(settings)
        directed = links.one_type and (settings.model == "sasrec" or not (edges.undirected or walks))
        if settings.model in RECOMMENDERS and "batch_size" not in given:
            size = usual_batch(links, settings.model, settings.fanout[0])[0]
            settings = msgspec.structs.replace(settings, batch_size=size)
        if settings.learn_rows == "all" and "learn_rows" not in given:
            self._without_rows = types_of_new_nodes(links, settings.seed)
        learned = for_encoder(links, settings) if settings.decoder == "pair" else links
        model, source = self._model(learned.graph, settings, self._size, links.visible, "link", name, directed=directed)
        task = WalkTask if walks else HistoryTask if settings.model in RECOMMENDERS else LinkTask
        return Plan(task(links, model.settings, learned), model, source, store_encodings(self.graph))

    def _in_time(self, usual: str) -> dict[str, Any]:
        """An example is judged at its time, so it must not learn from what came after."""
        given = self.given
        at_random = given.get("weighted") or given.get("replace") or given.get("sampler") == "labor"
        return {"temporal": "uniform" if at_random else usual}

    def _pair_values(self, task: str) -> dict[str, Any]:
        if task in RECOMMENDERS and self.preset:
            raise InputError(f"--preset {self.preset}: {task} has defaults of its own. Leave it out.")
        large = is_large(self.graph) and task not in RECOMMENDERS
        values = TASK_DEFAULTS[task] | (TASK_DEFAULTS["large pairs"] if large else {})
        values |= self.graph._report.get(SPLIT_OF_EDGES, {})
        if task == "node2vec":
            values.pop("fanout", None)
        return values | (preset_values(self.preset) | {"model": "sage"} if self.preset else {})

    def _settings(self, values: dict[str, Any], preset: str, kind: str, metrics: tuple[str, ...]) -> GnnSettings:
        if self.settled:
            return self.settled[0]
        graph, values = self.graph, asdict(GnnSettings()) | values
        tables = filter(None, map(self.source.features, graph.node_sets))
        has_words = any(isinstance(table.local, SparseMatrix) for table in tables) and not store_encodings(graph).nodes
        if has_words and self.given.get("model") not in RECOMMENDERS:
            values["input_dropout"] = values["input_dropout"] or SPARSE_INPUT_DROPOUT[preset]
        values |= own_model_values(self.given)
        settings = make_settings(values | with_fanout(self.given, values))
        check_metric(settings, kind, metrics)
        return settings

    def _leaving_labels_to_read(self, settings: GnnSettings, labels: int) -> GnnSettings:
        """A batch hides its own."""
        if not settings.known_labels or "batch_size" in self.given:
            return settings
        return msgspec.structs.replace(settings, batch_size=min(settings.batch_size, -(-labels // FOLDS)))

    def _fit(self, visible: Visibility) -> Visibility:
        if not self.settled:
            self.graph = visible.encoded(self.graph)
            self.source = replace(self.source, graph=self.graph)
        return visible

    def _model(
        self,
        graph: Graph,
        settings: GnnSettings,
        preset: str,
        visible: Visibility,
        head: Any,
        subject: str,
        **more: Any,
    ) -> tuple[Model, SnapshotSource]:
        """`graph` is the one that carries the messages."""
        source = replace(self.source, graph=graph, sampling=Sampling.of(settings))
        if self.settled:
            spec = self.settled[1]
        else:
            check_suits(graph, settings)
            nodes = node_inputs(
                source, settings, None if "scaling" in self.given else preset, visible, store_encodings(self.graph)
            )
            featured = [kind for kind, one in nodes.items() if one.features]
            if featured and set(featured) <= set(self._without_rows):
                settings = msgspec.structs.replace(settings, learn_rows="featureless")  # So the printed flags are true.
            for kind in filter(featured.__contains__, self._without_rows):
                log.info(f"{kind}: many links reach new nodes, so all are known by their features and learn no row")
                nodes[kind].rows = 0
            for kind, inputs in nodes.items() if settings.encode_columns else ():
                inputs.columns = column_inputs(source, kind, settings, visible, self.graph)
            if len(scalings := {kind.scaling for kind in nodes.values() if kind.features}) == 1:
                settings = msgspec.structs.replace(settings, scaling=scalings.pop())  # So the printed flags are true.
            edges = {name: (one.source_type, one.target_type) for name, one in graph.edge_sets.items()}
            pooled = edge_inputs(featured_graph(graph), store_encodings(self.graph)) if settings.edge_features else {}
            dated = [] if settings.as_of in (None, END) or head == "link" else dated_types(self.graph)
            if settings.known_labels:
                more["labelled"] = subject if head == "node" else row_type(subject)
            spec = ModelSpec(head, nodes, edges, subject, pooled=pooled, dated=dated, **more)
        model = build_model(spec, settings, held_counts(graph))
        if isinstance(model, EncoderModel):
            model.initialize(source, visible)
        return model, source


def _give_labels(model: Model, source: SnapshotSource, target: Target, train: Array) -> None:
    if isinstance(model, EncoderModel) and model.settings.known_labels:
        if model.settings.temporal:
            raise InputError("--known-labels: cannot tell when a label became known. Use `graphmill train`, which can.")
        model.read_labels(source.graph, training_labels(target, train))
