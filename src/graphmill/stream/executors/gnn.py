"""The executor `gnn`, which classifies nodes, and the evaluation of its model."""

from __future__ import annotations

import logging
import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from msgspec import Meta, Struct

from graphmill.gnn.models.scaling import column_moments, usable_spread
from graphmill.gnn.settings import MEAN_MODELS, Settings, make_settings
from graphmill.gnn.targets import Target
from graphmill.ingest.labels import check_classes
from graphmill.kernels.cpu.embedding.draws import shuffled_range
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.runtime.embedding import sum_by_id
from graphmill.runtime.gradient_steps import GradientSteps, Step
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.trace import NO_RECORDER
from graphmill.sampling import Block
from graphmill.store import Categories, Text
from graphmill.store.records import ALL, Records, distinct, join, last_rows
from graphmill.stream.config import Config
from graphmill.stream.config_file import Key
from graphmill.stream.executors.base import Context, Slice
from graphmill.stream.executors.learner import SETTINGS, TRAINED, Epochs, Learner
from graphmill.stream.node_model import NODES, NodeModel, copy_overlap, in_order
from graphmill.support.errors import InputError

_DEFAULTS: dict[str, Any] = {"fanout": [10, 10], "hidden": 128, "batch_size": 256, "lr": 3e-3}
_DIM = 64  # for a graph without features
_FEWEST_STEPS = 10
_REPLAY, _ORDER, _SAMPLE = range(3)  # Streams of draws

log = logging.getLogger("graphmill")


class _Options(Struct):
    epochs: Epochs | None = None
    first_epochs: Epochs | None = None
    replay: Annotated[float, Meta(ge=0, le=1e4)] = 1.0
    scaling: Literal["none", "rows", "standard"] = "none"
    dim: Annotated[int, Meta(ge=0, le=16_384)] | None = None
    embedding_lr: Annotated[float, Meta(gt=0, le=1e30)] = 0.1


class TrainGnn(Learner):
    kind, own_options = "gnn", _Options
    shapes_the_model = ("model", "hidden", "heads", "aggregation", "norm", "residual")
    task_settings = (*shapes_the_model, "fanout", "dropout", "input_dropout", "batch_size", "lr", "weight_decay")

    def __init__(self, config: Config, options: dict[str, Any], key: Key) -> None:
        super().__init__(config, options, key)
        if config.triples:
            raise self.fault("classifies the nodes of a graph, and the data are triples. Set `kind: edges` in `data`.")
        self.options = self.convert(_Options)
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
        defaults = msgspec.to_builtins(make_settings(notes[SETTINGS]))
        notes[SETTINGS] = {name: defaults[name] for name in self.task_settings}

    def run(self, slice: Slice, context: Context) -> dict[str, float]:
        model, options = context.model, self.options
        is_first = not model.state.get(TRAINED)
        epochs = options.first_epochs if is_first and options.first_epochs is not None else options.epochs
        ids, keys, labels = _examples(slice.records, context, options.replay)
        if epochs == 0 or (is_first and not len(labels)):
            return {}
        if is_first:
            self._shape_model(context)
        if model.notes["dim"]:
            context.admit(NODES)
        if len(slice.records.features) and not model.notes["features"]:
            log.warning(f"{slice.label}: has features, which the model cannot use: it began on a slice without any")
        if not len(labels):
            return {}
        classes = model.notes["classes"]
        classes += in_order(list(set(labels) - set(classes)))
        check_classes(len(classes), slice.label)
        codes = np.array([*map({name: code for code, name in enumerate(classes)}.get, labels)], np.int64)
        task = _SliceTask(_node_model(context), context, ids, keys, codes, options.embedding_lr)
        if epochs is None:  # A small slice still moves the weights.
            epochs = max(10 if is_first else 3, _FEWEST_STEPS / task.steps_per_epoch)
        steps = GradientSteps(task, context.seed, context.ranks, NO_RECORDER)
        figures = self.take_steps(steps.steps, math.ceil(epochs * task.steps_per_epoch), context)
        model.weights |= self.finite(steps.weights())
        model.optimizer |= task.moments()
        return figures

    def _shape_model(self, context: Context) -> None:
        model, tables = context.model, [segment.records.features for segment in context.history.segments]
        width = max((table.shape[1] for table in tables), default=0)
        dim = (0 if width else _DIM) if self.options.dim is None else self.options.dim
        if not width + dim:
            raise self.fault("the nodes have no features, and `dim` is 0. Give them one or the other.", "dim")
        model.notes |= {"features": width, "dim": dim, "scaling": self.options.scaling, "classes": []}
        if dim:
            model.table(NODES, dim, scale=0.1)
        if width and self.options.scaling == "standard":
            parts = [segment.records.select(features=ALL) for segment in context.history.segments]
            centre, spread = column_moments(join(parts).features)
            model.weights["centre"] = centre.astype(np.float32)
            model.weights["spread"] = usable_spread(centre, spread).astype(np.float32)


@dataclass
class _Batch:
    blocks: list[Block]
    labels: torch.Tensor
    whole_size: int
    rows: torch.Tensor | None = None  # of the table


class _SliceTask:
    """A slice's examples, as a task whose steps are those of `gnn train`."""

    def __init__(
        self, nodes: NodeModel, context: Context, ids: pa.Array, keys: Array, codes: Array, embedding_lr: float
    ) -> None:
        self._nodes, self._context, self._embedding_lr = nodes, context, embedding_lr
        self._ids, self._keys, self._codes, settings = ids, keys, codes, nodes.settings
        self.model: torch.nn.Module = nodes.stack
        self.optimizer = Adam(self.model, settings.lr, settings.weight_decay)
        self.steps_per_epoch = -(-len(codes) // settings.batch_size)
        for name, moment in self.moments().items():
            if name in context.model.optimizer:
                copy_overlap(context.model.optimizer[name], moment)

    def moments(self) -> dict[str, Array]:
        """Adam's state, in the shapes of the weights."""
        shapes = {name: parameter.shape for name, parameter in self.optimizer.parameters.items()}
        state = self.optimizer.state
        return {name: array.reshape(shapes.get(name.rpartition(".")[0], -1)) for name, array in state.items()}

    def batches(self, epoch: int, start: int) -> Generator[_Batch, None, None]:
        context, total, step = self._context, len(self._codes), epoch * self.steps_per_epoch + start
        while True:
            epoch, number = divmod(step, self.steps_per_epoch)
            first, stop = (total * at // self.steps_per_epoch for at in (number, number + 1))
            whole = shuffled_range(derive_key(context.seed, _ORDER, epoch), first, stop, total)
            own, fanout = whole[context.ranks.share(len(whole))], self._nodes.settings.fanout
            blocks = self._nodes.around.blocks(self._ids.take(own), self._keys[own], fanout, context.seed, step)
            yield _Batch(blocks, torch.from_numpy(self._codes[own]), len(whole))
            step += 1

    def backward(self, batch: _Batch) -> Step:
        logits, batch.rows = self._nodes.forward(batch.blocks)
        loss = F.cross_entropy(logits, batch.labels, reduction="sum")
        (loss / batch.whole_size).backward()
        return Step(loss.item(), len(batch.labels), sum(block.num_edges for block in batch.blocks))

    def after_step(self, batch: _Batch) -> None:
        if batch.rows is not None:
            table, ranks = self._context.model.tables[NODES], self._context.ranks
            slots = table.find(self._nodes.around.ids[batch.blocks[0].host.sources])
            gradients = (torch.zeros_like(batch.rows) if batch.rows.grad is None else batch.rows.grad).numpy()
            own = slots[slots >= 0], gradients[slots >= 0]
            table.update(*sum_by_id(*map(ranks.all_gather, own)), self._embedding_lr)

    def validate(self) -> None:
        return None


def score_labels(records: Records, context: Context, examples: int | None, seed: int) -> dict[str, float]:
    """On the nodes that `records` label. A class that the model has not met counts as a miss."""
    rows = last_rows(records.label_nodes, len(records.ids))
    nodes = np.flatnonzero(rows >= 0)
    if examples is not None and examples < len(nodes):
        nodes = nodes[np.sort(shuffled_range(derive_key(seed, _SAMPLE), 0, examples, len(nodes)))]
    if not len(nodes):
        return {}
    model, own = _node_model(context), nodes[context.ranks.share(len(nodes))]
    known = np.concatenate(context.ranks.all_gather(model.logits(records.ids.take(own), records.keys[own], seed)))
    truth = records.label_names.take(records.labels[rows[nodes]]).to_pylist()
    place = {name: at for at, name in enumerate(in_order(list({*model.classes, *truth})))}
    logits = np.repeat(known.min(1, keepdims=True) - 10, len(place), 1)
    logits[:, [place[name] for name in model.classes]] = known
    target = Target.of(Categories(np.array([place[name] for name in truth], np.int32), Text.of(place)))
    figures = target.score(target.condense(logits, np.arange(len(nodes))), np.arange(len(nodes)))
    unknown = 1 - float(np.isin(truth, model.classes).mean())
    return {name: value for name, value in figures.items() if value is not None} | {"unknown": unknown}


def _node_model(context: Context) -> NodeModel:
    model = context.model

    def embed(ids: Array) -> Array:
        return model.tables[NODES].gather(model.tables[NODES].find(ids))

    return NodeModel(model.notes, model.weights, context.history, embed)


def _examples(records: Records, context: Context, replay: float) -> tuple[pa.Array, Array, Array]:
    """The slice's nodes that have a label, new or old, since their edges changed too; and older ones, replayed."""
    history = context.history
    own = np.flatnonzero(history.labels_of(records.ids, records.keys).astype(bool))
    older = history.sample("labels", round(replay * len(own)), context.key(_REPLAY), context.slice_start)
    ids, keys, _ = distinct([records.ids.take(own), older.ids], [records.keys[own], older.keys])
    return ids, keys, history.labels_of(ids, keys)
