"""Running layers on the GPU while their weights, and the gradients, stay on the host.

The weights are small beside a batch's rows. So the optimiser, the exchange between ranks, the embedding tables and
the tasks' heads are the same code in every mode.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphmill.sampling import Batch, Block, Rows
from graphmill.sampling.device.stages import send_rows
from graphmill.store import FEATURES, SparseMatrix

_STATISTICS = ("running_mean", "running_var")


def offloaded(module: nn.Module, blocks: Sequence[Block], x: Any, device: torch.device) -> Any:
    """`module(blocks, x)`, as float32 on the host. Its input and its output are rows, or rows by node type."""
    statistics = {name: buffer for name, buffer in module.named_buffers() if name.endswith(_STATISTICS)}
    moved = {name: tensor.to(device) for name, tensor in (dict(module.named_parameters()) | statistics).items()}
    if module.training:
        torch.cuda.manual_seed(torch.initial_seed())  # The step's seed then decides plain PyTorch's dropout too.
    x = _each(x, lambda rows: rows.to(device) if isinstance(rows, Tensor) else rows)
    out = torch.func.functional_call(module, moved, (blocks, x))
    for name, buffer in statistics.items() if module.training else ():
        buffer.copy_(moved[name])
    return _each(out, lambda rows: rows.float().cpu())


def sending_stage(device: torch.device, but_for: Collection[str] = ()) -> Callable[[Batch], None]:
    """On a worker's thread, it sends the dense input features while the step before is computed."""

    def send(batch: Batch) -> None:
        features = batch[FEATURES]
        for kind, rows in features.items() if isinstance(features, dict) else [(None, features)]:
            in_memory = isinstance(rows, Rows) and not (rows.read_request or isinstance(rows.table, SparseMatrix))
            if in_memory and kind not in but_for:
                rows.gathered = send_rows(rows, device)

    return send


def _each(rows: Any, change: Callable[[Any], Any]) -> Any:
    return {kind: change(some) for kind, some in rows.items()} if isinstance(rows, dict) else change(rows)
