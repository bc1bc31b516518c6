"""The executor `gnn`, which learns the classes or the numbers of nodes, and the evaluation of its model."""

from __future__ import annotations

import logging
import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from msgspec import Meta, Struct

from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.labels import check_classes
from graphmill.kernels.cpu.embedding.draws import shuffled_range
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.models.gnn.building import build_model
from graphmill.models.gnn.streaming import NODES, NodeModel, copy_overlap, in_order
from graphmill.runtime.embedding import sum_by_id
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.trace import NO_RECORDER
from graphmill.settings.gnn import END, MEAN_MODELS, OWN_TIME, Settings, make_settings
from graphmill.sources.segment_sampler import Sample
from graphmill.store.records import Records, distinct, last_rows
from graphmill.strategies.gnn.trainer import GradientSteps, Step
from graphmill.stream.config import Config
from graphmill.stream.config_file import Key
from graphmill.stream.executors.base import Context, Slice
from graphmill.stream.executors.fitting import AUTO, count_arrivals, refit
from graphmill.stream.executors.learner import SETTINGS, TRAINED, Epochs, Learner
from graphmill.support.errors import InputError
from graphmill.tasks.targets import positive_class

_DEFAULTS: dict[str, Any] = {"fanout": [10, 10], "hidden": 128, "batch_size": 256, "lr": 3e-3}
_DIM = 64  # for a graph without features
_FEWEST_STEPS = 10
_REGRESSION_DROPOUT = 0.1
_FEWEST_ISOLATED = 20
_REPLAY, _ORDER, _SAMPLE = range(3)  # Streams of draws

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
        if (name := self.convert(Settings, self.given).model) in (*MEAN_MODELS, "rgcn"):
            raise self.fault(f"{name} cannot be trained on a stream. Choose sage, gcn, gin, gat or gatv2.", "model")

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
        wanted = self._fit(slice, context, examples.labels)
        task = _SliceTask(_node_model(context), context, examples, wanted, options.embedding_lr)
        if options.as_of is None:
            self._check_times(task.isolated(), slice.label)
        if epochs is None:  # A small slice still moves the weights.
            epochs = max(10 if is_first else 3, _FEWEST_STEPS / task.steps_per_epoch)
        steps = GradientSteps(task, context.seed, context.ranks, NO_RECORDER)
        figures = self.take_steps(steps.steps, math.ceil(epochs * task.steps_per_epoch), context)
        model.weights |= self.finite(steps.weights())
        model.optimizer |= task.moments()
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

    def _fit(self, slice: Slice, context: Context, labels: Array) -> Array:
        """Brings the notes up to date, and returns what the outputs are to be for `labels`."""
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
            centre, spread = notes["target"]
            return np.asarray((labels.astype(np.float64) - centre) / spread, np.float32)
        return np.array([*map({name: code for code, name in enumerate(classes)}.get, labels)], np.int64)

    def _check_times(self, isolated: Array, label: str) -> None:
        if isolated.sum() >= _FEWEST_ISOLATED and isolated.mean() > 0.5:
            raise self.fault(
                f"in the slice {label}, {isolated.mean():.0%} of the labelled nodes got all their edges after their "
                f"labels, and an example sees only what came before it. Say when the labels hold: `as_of: {END}` if "
                f"they are lasting traits that later edges cannot give away, else `as_of: {OWN_TIME}`."
            )


def _add_features(context: Context) -> None:
    """To a model that began without any. Their weights start at zero, so it answers as before."""
    model, width = context.model, context.history.feature_width
    settings, dim = make_settings(model.notes[SETTINGS]), model.notes["dim"]
    narrow, wide = (build_model(settings, inputs, 2).state_dict() for inputs in (dim, dim + width))
    grown = {name for name, tensor in wide.items() if tensor.shape != narrow[name].shape}
    for arrays in model.weights, model.optimizer:
        for name in [name for name in arrays if name in grown or name.rpartition(".")[0] in grown]:
            arrays[name] = np.pad(arrays[name], ((width, 0), (0, 0)))
    model.notes["features"] = width


@dataclass
class _Batch:
    sample: Sample
    labels: torch.Tensor
    whole_size: int
    rows: torch.Tensor | None = None  # of the table


class _SliceTask:
    """A slice's examples, as a task whose steps are those of `gnn train`."""

    def __init__(
        self, nodes: NodeModel, context: Context, examples: _Examples, wanted: Array, embedding_lr: float
    ) -> None:
        self._nodes, self._context, self._embedding_lr = nodes, context, embedding_lr
        self._examples, self._wanted, settings = examples, wanted, nodes.settings
        self.model: torch.nn.Module = nodes.stack
        self.optimizer = Adam(self.model, settings.lr, settings.weight_decay)
        self.steps_per_epoch = -(-len(wanted) // settings.batch_size)
        for name, moment in self.moments().items():
            if name in context.model.optimizer:
                copy_overlap(context.model.optimizer[name], moment)

    def moments(self) -> dict[str, Array]:
        """Adam's state, in the shapes of the weights."""
        shapes = {name: parameter.shape for name, parameter in self.optimizer.parameters.items()}
        state = self.optimizer.state
        return {name: array.reshape(shapes.get(name.rpartition(".")[0], -1)) for name, array in state.items()}

    def isolated(self) -> Array:
        """For each example, whether it has edges but sees none."""
        ids, keys, _, times = self._examples
        found = self._nodes.around.sample(ids, keys, times, [], 0, 0).isolated if self._nodes.sees_past else None
        return np.zeros(0, bool) if found is None else found

    def batches(self, epoch: int, start: int) -> Generator[_Batch, None, None]:
        context, total, step = self._context, len(self._wanted), epoch * self.steps_per_epoch + start
        while True:
            epoch, number = divmod(step, self.steps_per_epoch)
            first, stop = (total * at // self.steps_per_epoch for at in (number, number + 1))
            whole = shuffled_range(derive_key(context.seed, _ORDER, epoch), first, stop, total)
            own, (ids, keys, _, times) = whole[context.ranks.local_slice(len(whole))], self._examples
            sample = self._nodes.sample(ids.take(own), keys[own], times[own], context.seed, step)
            yield _Batch(sample, torch.from_numpy(self._wanted[own]), len(whole))
            step += 1

    def backward(self, batch: _Batch) -> Step:
        logits, batch.rows = self._nodes.forward(batch.sample)
        if batch.labels.is_floating_point():
            loss = (logits[:, 0] - batch.labels).square().sum()
        else:
            loss = F.cross_entropy(logits, batch.labels, reduction="sum")
        (loss / batch.whole_size).backward()
        return Step(loss.item(), len(batch.labels), sum(block.num_edges for block in batch.sample.blocks))

    def after_step(self, batch: _Batch) -> None:
        if batch.rows is not None:
            table, ranks = self._context.model.tables[NODES], self._context.ranks
            slots = table.find(self._nodes.input_ids(batch.sample))
            gradients = (torch.zeros_like(batch.rows) if batch.rows.grad is None else batch.rows.grad).numpy()
            own = slots[slots >= 0], gradients[slots >= 0]
            table.update(*sum_by_id(*map(ranks.all_gather, own)), self._embedding_lr)

    def validate(self) -> None:
        return None


def score_labels(records: Records, context: Context, examples: int | None, seed: int, dated: bool) -> dict[str, float]:
    """On the nodes that `records` label, if `dated` each as of its label's time. A new class counts as a miss."""
    rows = last_rows(records.label_nodes, len(records.ids))
    nodes = np.flatnonzero(rows >= 0)
    if examples is not None and examples < len(nodes):
        nodes = nodes[np.sort(shuffled_range(derive_key(seed, _SAMPLE), 0, examples, len(nodes)))]
    if not len(nodes):
        return {}
    model, own = _node_model(context), nodes[context.ranks.local_slice(len(nodes))]
    times = records.label_times[rows[own]] if dated else None
    known = model.logits(records.ids.take(own), records.keys[own], seed, times)
    known = np.concatenate(context.ranks.all_gather(known))
    truth = records.label_names.take(records.labels[rows[nodes]]).to_pylist()
    target, places = model.target(truth)
    logits = np.repeat(known.min(1, keepdims=True) - 10, target.classes, 1)
    logits[:, places] = known
    figures = target.score(target.condense(logits, np.arange(len(nodes))), np.arange(len(nodes)))
    figures |= {"unknown": 1 - float(np.isin(truth, model.classes).mean())} if model.classes else {}
    return {name: value for name, value in figures.items() if value is not None}


def _node_model(context: Context) -> NodeModel:
    model = context.model

    def embed(ids: Array) -> Array:
        return model.tables[NODES].gather(model.tables[NODES].find(ids))

    return NodeModel(model.notes, model.weights, context.history, embed)


def _examples(records: Records, context: Context, replay: float) -> _Examples:
    """The slice's nodes that have a label, new or old; and older ones, replayed."""
    history = context.history
    own = np.flatnonzero(history.labels_of(records.ids, records.keys).astype(bool))
    older = history.sample("labels", round(replay * len(own)), context.key(_REPLAY), context.slice_start)
    ids, keys, _ = distinct([records.ids.take(own), older.ids], [records.keys[own], older.keys])
    return _Examples(ids, keys, *history.dated_labels(ids, keys))
