"""The executor `gnn`, which learns the classes or the numbers of nodes, and the evaluation of its model."""

from __future__ import annotations

import logging
import math
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct

from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.labels import check_classes
from graphmill.kernels.cpu.embedding.draws import shuffled_range
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.models.gnn.building import build_stack
from graphmill.models.gnn.stream_model import NODES, StreamModel, copy_overlap, in_order
from graphmill.runtime.ranks import Ranks
from graphmill.settings.gnn import END, OWN_TIME, GnnSettings, make_settings
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store import Categories, Text
from graphmill.store.records import Records, distinct, last_rows
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.data_parallel import DataParallel
from graphmill.strategies.gnn.trainer import GradientTrainer
from graphmill.stream.config import Config
from graphmill.stream.config_file import Key
from graphmill.stream.executors.base import Context, Slice
from graphmill.stream.executors.fitting import AUTO, count_arrivals, refit
from graphmill.stream.executors.learner import SETTINGS, TRAINED, Epochs, Learner, by_epoch
from graphmill.stream.model import ModelState
from graphmill.support.errors import InputError
from graphmill.tasks.examples.slices import SliceExamples
from graphmill.tasks.supervised import SupervisedTask
from graphmill.tasks.targets import MultiClass, Regression, Target, positive_class

_DEFAULTS: dict[str, Any] = {"fanout": [10, 10], "hidden": 128, "batch_size": 256, "lr": 3e-3}
_MODELS = ("sage", "gcn", "gin", "gat", "gatv2")
_DIM = 64  # for a graph without features
_FEWEST_STEPS = 10
_REGRESSION_DROPOUT = 0.1
_FEWEST_ISOLATED = 20
_REPLAY, _SAMPLE = 0, 2  # Streams of draws

log = logging.getLogger("graphmill")


class _Options(Struct):
    epochs: Epochs | None = None
    first_epochs: Epochs | None = None
    replay: Annotated[float, Meta(ge=0, le=1e4)] = 1.0
    scaling: Literal["none", "rows", "standard"] | None = None
    positive: str | int | bool | None = None
    as_of: Literal["time", "end"] | None = None
    dim: Annotated[int, Meta(ge=0, le=16_384)] | None = None
    embedding_lr: Annotated[float, Meta(gt=0, le=1e30)] = 0.1


class _Examples(NamedTuple):
    ids: pa.Array
    keys: Array
    labels: Array  # text
    times: Array


class TrainGnn(Learner):
    kind, own_options = "gnn", _Options
    shapes_the_model = ("model", "hidden", "heads", "aggregation", "norm", "residual")
    task_settings = (*shapes_the_model, "fanout", "dropout", "input_dropout", "batch_size", "lr", "weight_decay")

    def __init__(self, config: Config, options: dict[str, Any], key: Key) -> None:
        super().__init__(config, options, key)
        if config.triples:
            raise self.fault("classifies the nodes of a graph, and the data are triples. Set `kind: edges` in `data`.")
        self.options = self.convert(_Options)
        kinds = {one if isinstance(one, str) else one.get("class") for one in config.written.executor}
        if config.data.weight is not None and kinds <= {"gnn", "evaluate"}:
            raise config.file.fault(("data", "weight"), "cannot be used: `gnn` weighs all edges alike. Leave it out.")
        if (name := self.convert(GnnSettings, self.given).model) not in _MODELS:
            raise self.fault(
                f"{name[:80]} cannot be trained on a stream. Choose sage, gcn, gin, gat or gatv2.", "model"
            )

    def start(self, context: Context) -> None:
        notes, stored = context.model.notes, self.claim(context, self.given) or _DEFAULTS
        notes[SETTINGS] = stored | self.given
        try:
            layers = make_settings(notes[SETTINGS]).layers
        except InputError as error:
            raise self.fault(str(error).replace("--", "")) from None
        if notes[SETTINGS].get("norm") == "batch" and context.ranks.size > 1:
            raise self.fault("each rank would normalise its share of a batch apart. Use `layer`, or one rank.", "norm")
        if context.model.state.get(TRAINED):
            remedy = "Keep that, or choose another `out`."
            if layers != len(stored["fanout"]):
                raise self.fault(f"the stream's model has {len(stored['fanout'])} layers. {remedy}", "fanout")
            for name in "dim", "scaling":
                if self._own.get(name, notes[name]) != notes[name]:
                    raise self.fault(f"the stream's model was made with {notes[name]!r}. {remedy}", name)
            notes |= {"as_of": self.options.as_of} if self.options.as_of else {}
        defaults = msgspec.to_builtins(make_settings(notes[SETTINGS]))
        notes[SETTINGS] = {name: defaults[name] for name in self.task_settings}

    def run(self, slice: Slice, context: Context) -> dict[str, float]:
        model, options = context.model, self.options
        count_arrivals(slice, context)
        is_first = not model.state.get(TRAINED) or context.numeric_labels != ("target" in model.notes)
        epochs = options.first_epochs if is_first and options.first_epochs is not None else options.epochs
        examples = _examples(slice.records, context, options.replay)
        if is_first and not model.state["arrived"]["labels"] and not len(examples.labels):
            log.warning(
                f"{slice.label}: no node has had a label yet, so `gnn` learns and publishes nothing. Give labels in "
                "`data.nodes` or in a slice's nodes.csv, and name their column with `data.label`."
            )
        if epochs == 0 or (is_first and not len(examples.labels)):
            return {}
        if is_first:
            self._shape_model(context)
        if model.notes["dim"]:
            context.admit(NODES)
        if not len(examples.labels):
            return {}
        if context.numeric_labels and (word := next((one for one in examples.labels if not NUMBER.fullmatch(one)), "")):
            raise context.config.file.fault(
                ("data", "label_kind"), f"the stream has the label {word[:80]!r}, no number."
            )
        if context.history.feature_width and not model.notes["features"]:
            _add_features(context)
        target, network = self._fit(slice, context, examples.labels), stream_model(model, context.history)
        if options.as_of is None and network.sees_past:
            self._check_times(
                network.sampler.sample(examples.ids, examples.keys, examples.times, [], 0, 0).isolated, slice.label
            )
        if model.notes["dim"]:
            network.learn_rows(model.tables[NODES], options.embedding_lr)
        source = network.source(examples.ids, examples.keys, examples.times, context.ranks, context.seed)
        task = SupervisedTask(SliceExamples(len(examples.keys), context.seed), target, network.settings)
        if epochs is None:  # A small slice still moves the weights.
            epochs = max(10 if is_first else 3, _FEWEST_STEPS / task.steps_per_epoch)
        return self._train(GradientTrainer(task, DataParallel(network, source, Resources())), epochs, context)

    def _train(self, trainer: GradientTrainer, epochs: float, context: Context) -> dict[str, float]:
        """Adam's state goes from slice to slice in the shapes of the weights, so that it can widen with them."""
        model, size = context.model, trainer.steps_per_epoch
        shapes = {name: parameter.shape for name, parameter in trainer.optimizer.parameters.items()}
        state = trainer.optimizer.state.items()
        moments = {name: array.reshape(shapes.get(name.rpartition(".")[0], -1)) for name, array in state}
        for name in moments.keys() & model.optimizer.keys():
            copy_overlap(model.optimizer[name], moments[name])

        trainer.start()
        figures = self.take_steps(by_epoch(trainer), math.ceil(epochs * size), context)
        model.weights |= self.finite(trainer.weights())
        model.optimizer |= moments
        return figures

    def _shape_model(self, context: Context) -> None:
        model, options, width = context.model, self.options, context.history.feature_width
        dim = model.notes.get("dim", (0 if width else _DIM) if options.dim is None else options.dim)
        if not width + dim:
            raise self.fault("the nodes have no features, and `dim` is 0. Give them one or the other.", "dim")
        if model.state.get(TRAINED):
            kind = "measurements" if context.numeric_labels else "classes"
            log.warning(f"the labels have proved to be {kind}, so the model begins again. `data.label_kind` settles it")
            model.notes.pop("target", None)
            model.weights, model.optimizer, model.state["fitted"] = {}, {}, {}
        model.notes |= {"features": width, "dim": dim, "scaling": options.scaling or AUTO, "classes": []}
        model.notes |= {"as_of": options.as_of or OWN_TIME, "refits": True}
        if context.numeric_labels:
            model.notes["target"] = [0.0, 1.0]
            model.notes[SETTINGS]["dropout"] = self.given.get("dropout", _REGRESSION_DROPOUT)
        if dim:
            model.table(NODES, dim, scale=0.1)

    def _fit(self, slice: Slice, context: Context, labels: Array) -> Target:
        """Brings the notes up to date. The target has its classes in the order of the model's outputs."""
        notes, named = context.model.notes, self.options.positive
        classes, before = notes["classes"], notes.get("positive")
        if "target" not in notes:
            classes += in_order(list(set(labels) - set(classes)))
            check_classes(len(classes), slice.label)
        if notes.get("refits"):
            refit(slice, context)
        if named is not None and (len(classes) > 2 or "target" in notes):
            raise self.fault("names one of two classes, and the labels are not two. Leave it out.", "positive")
        if len(classes) != 2:
            notes.pop("positive", None)
        elif named is not None:
            try:
                notes["positive"] = classes[positive_class(classes, named=named)]
            except InputError as error:
                raise self.fault(str(error).removeprefix("--positive "), "positive") from None
        if notes.get("positive") not in (before, None):
            log.info(f"{slice.label}: the positive class is {notes['positive']!r} (see `positive` of `gnn`)")
        if "target" in notes:
            return Regression(labels.astype(np.float64), *notes["target"])
        codes = np.array([*map({name: code for code, name in enumerate(classes)}.get, labels)], np.int32)
        return MultiClass(Categories(codes, Text.of(classes)))

    def _check_times(self, isolated: Array | None, label: str) -> None:
        """`isolated` marks the examples that have edges, but see none."""
        if isolated is not None and isolated.sum() >= _FEWEST_ISOLATED and isolated.mean() > 0.5:
            raise self.fault(
                f"in the slice {label}, {isolated.mean():.0%} of the labelled nodes got all their edges after their "
                f"labels, and an example sees only what came before it. Say when the labels hold: `as_of: {END}` if "
                f"they are lasting traits that later edges cannot give away, else `as_of: {OWN_TIME}`."
            )


def _add_features(context: Context) -> None:
    """To a model that began without any. Their weights start at zero, so it answers as before."""
    model, width = context.model, context.history.feature_width
    settings, dim = make_settings(model.notes[SETTINGS]), model.notes["dim"]
    narrow, wide = (build_stack(settings, inputs, 2, "none").state_dict() for inputs in (dim, dim + width))
    grown = {name for name, tensor in wide.items() if tensor.shape != narrow[name].shape}
    for arrays in model.weights, model.optimizer:
        for name in [name for name in arrays if name in grown or name.rpartition(".")[0] in grown]:
            arrays[name] = np.pad(arrays[name], ((width, 0), (0, 0)))
    model.notes["features"] = width


def score_labels(
    records: Records, model: StreamModel, ranks: Ranks, examples: int | None, seed: int, dated: bool
) -> dict[str, float]:
    """On the nodes that `records` label, if `dated` each as of its label's time. A new class counts as a miss."""
    rows = last_rows(records.label_nodes, len(records.ids))
    nodes = np.flatnonzero(rows >= 0)
    if examples is not None and examples < len(nodes):
        nodes = nodes[np.sort(shuffled_range(derive_key(seed, _SAMPLE), 0, examples, len(nodes)))]
    if not len(nodes):
        return {}
    times = records.label_times[rows[nodes]] if dated else None
    known = model.logits(model.source(records.ids.take(nodes), records.keys[nodes], times, ranks, seed))
    truth = records.label_names.take(records.labels[rows[nodes]]).to_pylist()
    target, places = model.target(truth)
    logits = np.repeat(known.min(1, keepdims=True) - 10, target.classes, 1)
    logits[:, places] = known
    figures = target.score(target.condense(logits, np.arange(len(nodes))), np.arange(len(nodes)))
    figures |= {"unknown": 1 - float(np.isin(truth, model.classes).mean())} if model.classes else {}
    return {name: value for name, value in figures.items() if value is not None}


def stream_model(model: ModelState, history: SegmentReader) -> StreamModel:
    def rows(ids: Array) -> Array:
        return model.tables[NODES].gather(model.tables[NODES].find(ids))

    return StreamModel(model.notes, model.weights, history, rows)


def _examples(records: Records, context: Context, replay: float) -> _Examples:
    """The slice's nodes that have a label, new or old; and older ones, replayed."""
    history = context.history
    own = np.flatnonzero(history.labels_of(records.ids, records.keys).astype(bool))
    older = history.sample("labels", round(replay * len(own)), context.key(_REPLAY), context.slice_start)
    ids, keys, _ = distinct([records.ids.take(own), older.ids], [records.keys[own], older.keys])
    return _Examples(ids, keys, *history.dated_labels(ids, keys))
