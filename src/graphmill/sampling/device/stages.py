"""The stages that follow `.to("cuda")`, and the one that takes a batch there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels import gpu
from graphmill.kernels.cpu import sparse
from graphmill.kernels.gpu.device import free_bytes, send
from graphmill.sampling.batch import Batch
from graphmill.sampling.block import CPU, Block
from graphmill.sampling.checks import check_nodes
from graphmill.sampling.device.block import DeviceBlock, DeviceRows, SampledBlock
from graphmill.sampling.device.placement import Placement, bytes_on_device, can_place, is_on_disk, placed
from graphmill.sampling.device.static_inputs import active_feed
from graphmill.sampling.rows import Rows, is_feature_table, node_column
from graphmill.sampling.sampler import Fanout, fanouts_by_type
from graphmill.sampling.stages import column_values, is_for_seeds
from graphmill.store import FEATURES, Column, Graph, Text

MOST_FANOUT = 128  # Above it the CPU draws by another method, which has no kernel.

Stage = Callable[[Batch], None]


def has_sampler(graph: Graph, fanout: Fanout) -> bool:
    """For uniform draws around nodes."""
    return can_place(graph) and all(0 <= count <= MOST_FANOUT for count in _counts(graph, fanout))


def choose_placement(graph: Graph, device: torch.device, pinned: bool | None) -> Placement:
    """Unless it is told, the graph goes to the GPU if it takes at most half of what was free when first asked."""
    if pinned is None:
        features: Any = graph.columns.get(FEATURES)
        size = bytes_on_device(graph, features.shape[1] if is_feature_table(features) else 0, False)
        pinned = placed(graph.edges, (device, "is pinned"), lambda: size > free_bytes(device) // 2)
    return Placement(device, pinned)


def sample_stage(graph: Graph, fanout: Fanout, placement: Placement) -> Stage:
    counts = _counts(graph, fanout)[::-1]

    def sample(batch: Batch) -> None:
        for count in counts:
            coordinates = batch.seed, batch.step, len(batch.blocks)
            targets = _input_nodes(batch, graph, placement.device)
            batch.blocks.insert(0, SampledBlock(graph, placement, targets, count, coordinates))

    return sample


def can_fetch(graph: Graph, names: Sequence[str]) -> bool:
    columns: list[Any] = [node_column(graph, name) for name in names]
    return not any(isinstance(column, Text) or is_on_disk(column) for column in columns)


def fetch_stage(graph: Graph, names: Sequence[str], for_seeds: bool | None) -> Stage:
    """Columns other than the input nodes' features are copied to the GPU whole."""

    def whole(column: Column, device: torch.device) -> Tensor:
        nodes = np.arange(graph.num_nodes, dtype=np.int32)
        return placed(column, device, lambda: column_values(graph, column, nodes).to(device))  # type: ignore[no-any-return]

    def fetch(batch: Batch) -> None:
        first, last = batch.blocks[0], batch.blocks[-1]
        assert isinstance(first, DeviceBlock) and isinstance(last, DeviceBlock)
        for name in names:
            column: Any = node_column(graph, name)
            seeds_only = is_for_seeds(name, column, for_seeds)
            if is_feature_table(column) and not seeds_only:
                batch[name] = DeviceRows(column, first)
            else:
                nodes = last.targets if seeds_only else first.numbered()[0]
                batch[name] = whole(column, first.device).index_select(0, nodes.clamp(min=0))

    return fetch


def move_stage(device: torch.device) -> Stage:
    def moved(value: Any) -> Any:
        if type(value) is dict:
            return {name: moved(item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(moved, value))
        if isinstance(value, Rows) and not isinstance(value, DeviceRows):
            return value if device.type == "cpu" else send_rows(value, device)  # On the CPU they stay ungathered.
        stays = isinstance(value, DeviceRows) and value.block.device == device
        return value.to(device) if isinstance(value, Tensor | Rows) and not stays else value

    def move(batch: Batch) -> None:
        _move_seeds(batch, device)
        batch.blocks = [block if block.device == device else Block(block.hop, device) for block in batch.blocks]
        batch.data.update(moved(batch.data))

    return move


def through_host(stage: Stage, device: torch.device) -> Stage:
    """For a stage that has no kernel, in a pipeline that has moved on."""
    back = move_stage(device)

    def run(batch: Batch) -> None:
        _move_seeds(batch, CPU)
        stage(batch)
        back(batch)

    return run


def send_rows(rows: Rows, device: torch.device) -> Tensor:
    table = rows.table
    if device.type != gpu.KIND or rows.gathered is not None or not isinstance(table, np.ndarray):
        return rows.tensor().to(device)
    return send(tuple(rows.shape), lambda out: sparse.gather(table, rows.neighborhoods.sources, out), device)


def _move_seeds(batch: Batch, device: torch.device) -> None:
    batch.seeds, batch.pairs = batch.seeds.to(device), batch.pairs and batch.pairs.to(device)
    batch.times, batch.items = (None if some is None else some.to(device) for some in (batch.times, batch.items))


def _counts(graph: Graph, fanout: Fanout) -> list[int]:
    return next(iter(fanouts_by_type(graph, fanout).values()))


def _input_nodes(batch: Batch, graph: Graph, device: torch.device) -> Tensor:
    """int32. A user's stage may have changed the seeds, and the kernels trust them."""
    if batch.blocks:
        block = batch.blocks[0]
        return block.numbered()[0] if isinstance(block, DeviceBlock) else block.src_nodes.to(device, torch.int32)
    if feed := active_feed():
        return batch.seeds if batch.seeds is feed.seeds else batch.seeds.clamp(-1, graph.num_nodes - 1).int()
    check_nodes(batch.seeds.cpu().numpy().astype(np.int64), graph)
    return batch.seeds.to(device, torch.int32).contiguous()
