"""Inference that keeps what every layer reads of every node, so that a new node needs only its own edges."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from graphmill.inference.layerwise import infer_in_chunks
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.scaling import Scaler
from graphmill.layers.stack import Stack
from graphmill.models.gnn.network import Network, items_of
from graphmill.prediction.gnn.predictor import Predictor
from graphmill.runtime.embedding import allocate_rows
from graphmill.sampling import batches
from graphmill.sampling.rows import Table, feature_table
from graphmill.sources.times import end_of_time
from graphmill.store import FEATURES, Graph
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory
from graphmill.tasks.examples.nodes import node_logits

log = logging.getLogger("graphmill")


class _OneLayer(Stack):
    def __init__(self, layer: nn.Module, scaler: Scaler) -> None:
        nn.Module.__init__(self)
        self.scaler, self.layers = scaler, nn.ModuleList([layer])


class CachingPredictor(Predictor):
    """After `compute`, `inputs[l][type]` is what layer l reads of each node. A plain stack's first is unscaled."""

    inputs: list[dict[str, Table]]
    _outputs: tuple[dict[str, Array], Array | None]

    def outputs(self) -> tuple[dict[str, Array], Array | None]:
        return self._outputs

    @property
    def messages(self) -> Graph:
        """The graph along whose edges the layers pass messages."""
        return cast(Graph, self._messages) if isinstance(self.model, Network) else self.graph

    @property
    def layers(self) -> Sequence[Any]:
        body: Any = self.model.body if isinstance(self.model, Network) else self.model
        return [] if body is None else list(body.layers)

    @torch.no_grad()
    def compute(self) -> None:
        model, graph, kind = self.model, self.messages, self.node_type
        if not isinstance(model, Network):
            *self.inputs, logits = self._through_stack(model, graph, feature_table(graph))
            hidden: Any = self.inputs[-1] if len(self.inputs) > 1 else logits
            self._outputs = hidden, np.asarray(logits[kind])
            return
        first = model.first_rows(graph)
        embeddings: Any
        if isinstance(model.body, Stack) and not self.settings.infers_on_samples:
            *self.inputs, embeddings = self._through_stack(model.body, graph, first[kind])
            if not np.isfinite(embeddings[kind]).all():
                raise InputError(f"{graph.name}: an embedding is not a finite number. Check the size of its features.")
            self._outputs = embeddings, node_logits(model, embeddings[kind]) if self.task == "node" else None
        elif self.settings.infers_on_samples:
            self.inputs, self._outputs = [first, *self._on_samples(model, graph)], super().outputs()
        else:
            self.inputs = [first, *({} for _ in self.layers[1:])]
            with _Listening(self.layers[1:]) as heard:
                self._outputs = super().outputs()
            self.inputs[1:] = [{name: rows.numpy() for name, rows in x.items()} for x in heard.inputs]

    def _through_stack(self, stack: Stack, graph: Graph, table: Table) -> list[dict[str, Table]]:
        """Each layer's input, and then the output. Past half of the memory they are files, which the system pages."""
        kind, layers, tables = self.node_type, list(stack.graph_layers()), [table]
        size = 4 * len(table) * sum(layer.out_features for layer in layers)
        folder = Path(tempfile.gettempdir()) if size > machine_memory() // 2 else None
        if folder:
            log.info(f"the layers' outputs take {format_size(size)}, so they are kept in temporary files in {folder}")
        for at, layer in enumerate(layers):
            view = Graph({kind: replace(graph.nodes, columns={FEATURES: tables[-1]})}, graph.edge_sets, graph.path)
            one = _OneLayer(layer, Scaler(layer.in_features, "none") if at else stack.scaler)
            out = allocate_rows(len(table), layer.out_features, folder)
            for chunk in infer_in_chunks(one, view, memory=machine_memory() // 4):
                out[chunk.start : chunk.stop] = chunk.logits
            tables.append(out)
        return [{kind: table} for table in tables]

    def _on_samples(self, network: Network, graph: Graph) -> list[dict[str, Table]]:
        """The later layers' inputs, where the sampler is part of the model: as of now, after all that has happened."""
        settings, later = self.settings, self.layers[1:]
        kept: list[dict[str, Any]] = [{} for _ in later]
        now = end_of_time(graph) if settings.temporal else None
        for kind, nodes in graph.node_sets.items() if later else ():
            for tables in kept:
                tables[kind] = np.empty((nodes.count, settings.hidden), np.float32)
            size, times = settings.batch_size, None if now is None else np.full(nodes.count, now)
            seeds = batches(np.arange(nodes.count), size, seed=settings.seed, node_type=kind, times=times)
            for batch in network.sampled(seeds, graph).epoch(0):
                with _Listening(later) as heard:
                    network.embed(batch)
                for tables, x in zip(kept, heard.inputs, strict=True):  # A block's first rows are its seeds.
                    items = items_of(batch)
                    tables[kind][items] = (x[kind] if isinstance(x, dict) else x)[: len(items)].numpy()
        return kept


class _Listening:
    """Keeps the rows that each of some layers is called with."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.inputs: list[Any] = []
        self._hooks = [
            layer.register_forward_pre_hook(lambda _, arguments: self.inputs.append(arguments[1])) for layer in layers
        ]

    def __enter__(self) -> _Listening:
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
