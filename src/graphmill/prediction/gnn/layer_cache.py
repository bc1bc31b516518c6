"""Inference that keeps what every layer reads of every node, so that a new node needs only its own edges."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.inference.base import InferenceOptions
from graphmill.inference.exact import exact_inference
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.scaling import Scaler
from graphmill.layers.stack import Stack, TypedStack
from graphmill.models.base import Model, NodeOutputs
from graphmill.models.gnn.edge_pooling import pool
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.stack_model import StackModel
from graphmill.prediction.gnn.inductive import LayerwiseInference, NewEdges
from graphmill.runtime.embedding import allocate_rows
from graphmill.sampling import Batch
from graphmill.sampling.checks import end_types
from graphmill.sampling.edge_columns import weighted_degrees
from graphmill.sampling.rows import Table, dense_rows, feature_table
from graphmill.sources.base import SnapshotSource
from graphmill.store import WEIGHT
from graphmill.support.memory import format_size, machine_memory

log = logging.getLogger("graphmill")


def stack_of(model: Model) -> Stack | TypedStack | None:
    """Its graph layers, if they simply follow one another, from inputs that a new node can be given."""
    if model.settings.encode_columns:
        return None
    body = model.module.body if isinstance(model, EncoderModel) else getattr(model, "module", None)
    return body if isinstance(body, Stack | TypedStack) else None


class LayerCache(LayerwiseInference):
    """`inputs[l][type]` is what layer l reads of each node. A headless stack's first is unscaled."""

    inputs: list[dict[str, Table]]

    @torch.no_grad()
    def __init__(self, model: StackModel | EncoderModel, source: SnapshotSource, pooled_as: Mapping[str, str]) -> None:
        """`pooled_as` has for each edge type the one under which the model pools its features."""
        graph, stack = source.graph, stack_of(model)
        assert stack is not None
        self._model, self._source, self._pooled_as, self.layers = model, source, pooled_as, list(stack.layers)
        self.node_types, self.drops_weightless = list(graph.node_sets), model.settings.weighted
        self.edge_types = {name: end_types(graph, edges) for name, edges in graph.edge_sets.items()}
        self.fanout = source.sampling.by_type(graph) if isinstance(model, EncoderModel) else {}
        if isinstance(model, StackModel):
            *self.inputs, logits = self._through_stack(model.module, feature_table(graph))
            hidden: Any = self.inputs[-1] if len(self.inputs) > 1 else logits
            self.outputs = NodeOutputs(hidden, np.asarray(logits[self.node_types[0]]))
        else:
            self.outputs = self._through_encoder(model, stack)
        widths = [table.shape[1] for tables in self.inputs for table in tables.values()]
        self.width = max(*widths, *(one.features for one in model.spec.nodes.values()))

    def _through_encoder(self, model: EncoderModel, stack: Stack | TypedStack) -> NodeOutputs:
        first, source = model.input_tables(self._source), self._source
        if model.settings.infers_on_samples:
            self.inputs = [first, *self._on_samples(model)]
            return model.infer(source, InferenceOptions())
        embeddings: Any
        if isinstance(stack, Stack):
            *self.inputs, embeddings = self._through_stack(stack, *first.values())
            return model.with_logits(source, embeddings)
        with _InputHooks(self.layers[1:]) as hooks:
            outputs = model.infer(source, InferenceOptions())
        self.inputs = [first, *({name: rows.numpy() for name, rows in x.items()} for x in hooks.inputs)]
        return outputs

    def _through_stack(self, stack: Stack, table: Table) -> list[dict[str, Table]]:
        """Each layer's input, and then the output. Past half of the memory they are files, which the system pages."""
        (kind,), layers, tables = self.node_types, list(stack.graph_layers()), [table]
        size = 4 * len(table) * sum(layer.out_features for layer in layers)
        folder = Path(tempfile.gettempdir()) if size > machine_memory() // 2 else None
        if folder:
            log.info(f"the layers' outputs take {format_size(size)}, so they are kept in temporary files in {folder}")
        for at, layer in enumerate(layers):
            one = _OneLayer(layer, Scaler(layer.in_features, "none") if at else stack.scaler)
            source, options = self._source.with_features({kind: tables[-1]}), InferenceOptions(machine_memory() // 4)
            tables.append(out := allocate_rows(len(table), layer.out_features, folder))
            for chunk in exact_inference(one, source, options, layers=1, width=layer.out_features).chunks(kind):
                out[chunk.start : chunk.stop] = chunk.logits
        return [{kind: table} for table in tables]

    def _on_samples(self, model: EncoderModel) -> list[dict[str, Table]]:
        """The later layers' inputs, where the sampler is part of the model: as of now, after all that has happened."""
        later, source = self.layers[1:], self._source.as_of_now()
        kept: list[dict[str, Table]] = [{} for _ in later]

        def layer_inputs(batch: Batch) -> Array:
            with _InputHooks(later) as hooks:
                model.embed(batch)
            rows = (x[batch.node_type] if isinstance(x, dict) else x for x in hooks.inputs)
            return np.hstack([some[: len(batch.seeds)].numpy() for some in rows])  # A block's first rows are its seeds.

        for kind, nodes in source.graph.node_sets.items() if later else ():
            seeds = source.seeds(np.arange(nodes.count), kind, source.sampling.batch_size)
            side_by_side = source.map(layer_inputs, seeds, nodes.count, model.stage_list)
            for tables, rows in zip(kept, np.hsplit(side_by_side, len(later)), strict=True):
                tables[kind] = np.ascontiguousarray(rows)
        return kept

    def _first_rows(self, kind: str, features: Array, edges: dict[str, NewEdges]) -> Tensor:
        if isinstance(model := self._model, StackModel):
            return torch.from_numpy(model.module.scaler.scale(features))
        one, count = dict(model.module.named_inputs())[kind], len(features)
        rows = self._mean_rows[kind].expand(count, -1) if one.learns else None
        pooled = [self._pooled(*named, edges, count) for named in model.module.pooling.into(kind)]
        scaled, numbers = one.scaler.scale(features) if one.features else None, np.arange(count, dtype=np.int32)
        return one.join(rows, self._source.graph, scaled, numbers, np.hstack(pooled) if pooled else None)

    def _pooled(self, name: str, scaler: Scaler, edges: dict[str, NewEdges], count: int) -> Array:
        """The features of new nodes' edges of one type. They have none of a direction that carries no messages."""
        lists = [one for edge_type, one in edges.items() if self._pooled_as.get(edge_type) == name]
        owners = np.concatenate([np.empty(0, np.int64), *(one.owners for one in lists)])
        none = np.empty((0, self._model.spec.pooled[name].features), np.float32)
        table = np.concatenate([none, *(one.features for one in lists)])[np.argsort(owners, kind="stable")]
        offsets = np.append(0, np.cumsum(np.bincount(owners, minlength=count)))
        return pool(offsets, np.arange(len(table)), scaler.scale(table))

    @cached_property
    def _mean_rows(self) -> dict[str, Tensor]:
        """What `gnn predict --store` gives a node that has no learned row."""
        assert isinstance(self._model, EncoderModel)
        return {kind: torch.from_numpy(one.mean_row()) for kind, one in self._model.learned.items()}

    def _layer_input(self, layer: int, kind: str, nodes: Array) -> Tensor:
        rows = dense_rows(self._source.graph, self.inputs[layer][kind], nodes.astype(np.int32))
        if layer or not isinstance(self._model, StackModel):
            return rows
        return torch.from_numpy(self._model.module.scaler.scale(rows.numpy()))

    def _degrees(self, nodes: Array) -> Array:
        if self._model.settings.edge_weights:
            return self._weight_sums[nodes]
        offsets = self._source.graph.edges.offsets
        return np.asarray(offsets[nodes + 1] - offsets[nodes])

    @cached_property
    def _weight_sums(self) -> Array:
        return weighted_degrees(self._source.graph, next(iter(self.edge_types)), WEIGHT)

    def _head(self, outputs: list[Tensor]) -> tuple[Array, Array | None]:
        if isinstance(model := self._model, StackModel):
            return super()._head(outputs)
        embeddings = outputs[-1].numpy()
        return embeddings, model.node_logits(embeddings) if model.spec.head == "node" else None


class _OneLayer(Stack):
    def __init__(self, layer: nn.Module, scaler: Scaler) -> None:
        nn.Module.__init__(self)
        self.scaler, self.layers = scaler, nn.ModuleList([layer])


class _InputHooks:
    """Keeps the rows that each of some layers is called with."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.inputs: list[Any] = []
        self._hooks = [
            layer.register_forward_pre_hook(lambda _, arguments: self.inputs.append(arguments[1])) for layer in layers
        ]

    def __enter__(self) -> _InputHooks:
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
