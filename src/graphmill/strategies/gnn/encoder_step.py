"""The padded step of an encoder: for links, labelled edges, typed graphs, times, and learned rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.gpu.device import product_type, upload
from graphmill.kernels.gpu.embedding import adagrad
from graphmill.kernels.gpu.scores import LOSS_PLACES
from graphmill.kernels.gpu.sparse import gather
from graphmill.kernels.gpu.tables import PlacedTable
from graphmill.layers import ops
from graphmill.layers.device.typed import convolve_typed
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.heads import EdgeHead, NodeHead, take_rows
from graphmill.models.gnn.inputs import NodeInput
from graphmill.sampling import Batch
from graphmill.sampling.device.block import DeviceRows
from graphmill.sampling.device.hops import OneTypeBlock, PaddedHop, PaddedSampler
from graphmill.sampling.device.placement import Placement, place_table
from graphmill.sampling.device.static_inputs import StaticInputs
from graphmill.sampling.rows import Table
from graphmill.sampling.sampler import Method
from graphmill.sources.base import items_of
from graphmill.sources.store import features_of
from graphmill.strategies.gnn.gpu import GpuOffload
from graphmill.strategies.gnn.static_step import StaticStep
from graphmill.tasks.base import Task
from graphmill.tasks.examples.edges import EDGES

_EDGE_NUMBERS, _EDGE_FEATURES = "edge numbers", "edge features"
_NO_PENALTY = 0.0, 2, False


class EncoderStep(StaticStep):
    model: EncoderModel

    def __init__(self, task: Task, strategy: GpuOffload, trials: Sequence[Batch]) -> None:
        super().__init__(task, strategy)
        source, device = strategy.source, self.device
        self._graph, sampling, sample = source.graph, source.sampling, source.sample_stage()
        trials = [replace(batch, blocks=[]) for batch in trials]
        for batch in trials:
            sample(batch)
        method, self._placement, self._pairs = Method(**sampling.method), Placement(device), trials[0].pairs
        fanout = sampling.by_type(self._graph)
        self._sampler = PaddedSampler(self._graph, fanout, method, sampling.exclude, trials, self._placement)
        self._on_host = {kind: (one.rows.numpy(), one.accumulators) for kind, one in self.model.learned.items()}
        self._learned = {kind: [upload(array, device) for array in both] for kind, both in self._on_host.items()}
        self._lr = torch.full((1,), self.model.settings.embedding_lr, device=device)
        self._penalties = torch.zeros(LOSS_PLACES.value, dtype=torch.float64, device=device)  # There are none.
        self._read: list[tuple[str, Tensor, Tensor]] = []  # of learned rows: the type, the nodes and the rows

    def grow(self) -> None:
        self._sampler.grow()

    def extras(self, batch: Batch) -> dict[Hashable, Array]:
        extras = self._sampler.inputs(batch)
        if batch.pairs:
            extras |= {name: x.numpy() for name, x in vars(batch.pairs).items() if isinstance(x, Tensor)}
        if EDGES in batch:
            rows, features = batch[EDGES]
            extras[_EDGE_NUMBERS] = (edges := rows[items_of(batch)]).astype(np.int32)
            extras |= {} if features is None else {_EDGE_FEATURES: features[edges]}
        return extras

    def loss_sum(self, weights: dict[str, Tensor], feed: StaticInputs) -> tuple[Tensor, list[Tensor]]:
        self._read = []
        named = {f"network.{name}": weight for name, weight in weights.items()}
        loss = torch.func.functional_call(_Calling(self.model.module, self._loss_sum), named, feed)
        return loss, [rows for _, _, rows in self._read]

    def update_tables(self, gradients: Sequence[Tensor], overflowed: Tensor) -> None:
        updates = []  # All that takes memory comes first, so that running out of it leaves no step half taken.
        for (kind, nodes, _), gradient in zip(self._read, gradients, strict=True):
            step = torch.where(overflowed > 0, -1, nodes), gradient.contiguous(), gradient.new_zeros(len(nodes))
            table, accumulators = self._learned[kind]
            updates.append((table, accumulators, self._sampler.slots[kind], *step))
        self._read = []
        for update in updates:
            adagrad(*update, self._lr, _NO_PENALTY, self._penalties)

    def tables(self) -> list[tuple[Tensor, Array]]:
        return [pair for kind, both in self._on_host.items() for pair in zip(self._learned[kind], both, strict=True)]

    def _loss_sum(self, feed: StaticInputs) -> Tensor:
        head, hops = self.model.module.head, self._sampler.hops(feed)
        h = {kind: rows.float() for kind, rows in self._embedded(hops).items()}
        if isinstance(head, NodeHead):
            return self._supervised_loss(head(h[self.model.spec.subject], feed.seeds), feed)
        assert self._pairs
        pairs = replace(self._pairs, **{name: x for name, x in feed.extras.items() if name in vars(self._pairs)})
        if isinstance(head, EdgeHead):
            ends = (
                take_rows(h[getattr(pairs, f"{end}_type")], feed.extras[f"{end}_rows"]) for end in ("source", "target")
            )
            return self._supervised_loss(head(*ends, feed.extras.get(_EDGE_FEATURES), feed.extras[_EDGE_NUMBERS]), feed)
        batch = Batch(feed.seeds, 0, 0, pairs=pairs)
        return self.task.loss_sum(head.outputs(h, batch), batch)

    def _embedded(self, hops: list[PaddedHop]) -> dict[str, Tensor]:
        network, inputs = self.model.module, dict(self.model.module.named_inputs())
        body: Any = network.body
        x: dict[str, Any] = {kind: self._input(kind, inputs[kind], hops[0]) for kind in hops[0].input_types}
        if network.is_typed:
            for layer, hop in zip(body.layers, hops, strict=True):
                x = convolve_typed(layer, hop, x)
            return x
        ((kind, rows),), blocks = x.items(), [OneTypeBlock(hop) for hop in hops]
        is_table = isinstance(rows, PlacedTable)
        return {kind: body(blocks, DeviceRows(self._features(kind, inputs[kind]), blocks[0]) if is_table else rows)}

    def _input(self, kind: str, one: NodeInput, hop: PaddedHop) -> Tensor | PlacedTable:
        """As `NodeInput.forward`."""
        stored = torch.bfloat16 if product_type(torch.float32) == torch.bfloat16 else torch.float32
        table = place_table(self._graph, self._features(kind, one), self._placement, stored) if one.features else None
        if table and one.is_plain:
            return table
        nodes = hop.inputs(kind).nodes
        rows = gather(PlacedTable(self._learned[kind][0]), nodes).requires_grad_()
        self._read.append((kind, nodes, rows))
        return rows + ops.linear(gather(table, nodes), [one.projection]) if table else rows

    def _features(self, kind: str, one: NodeInput) -> Table:
        table = features_of(self._graph, kind)
        assert table is not None
        return one.scaler.scaled_table(table)


class _Calling(nn.Module):
    """So that `functional_call` lends the network its weights for another function than its `forward`."""

    def __init__(self, network: nn.Module, forward: Callable[[StaticInputs], Tensor]) -> None:
        super().__init__()
        self.network, self.forward = network, forward
