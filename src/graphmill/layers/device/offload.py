"""Running layers on the GPU while their weights, and the gradients, stay on the host.

The weights are small beside a batch's rows. So the optimiser, the exchange between ranks, the embedding tables and
the tasks' heads are the same code in every mode, and a rank can go on on the CPU without a word to the others.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from graphmill.kernels.gpu import is_out_of_memory
from graphmill.kernels.gpu.device import release_memory
from graphmill.sampling import Batch, Block, Rows
from graphmill.sampling.block import CPU
from graphmill.sampling.device.block import DeviceBlock
from graphmill.sampling.device.stages import send_rows
from graphmill.store import FEATURES, SparseMatrix

_Result = TypeVar("_Result")
_STATISTICS = ("running_mean", "running_var")

log = logging.getLogger("graphmill")


class Offload:
    """Once the GPU has run out of memory, `device` is the CPU: for the rest of that very step too."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, module: nn.Module, blocks: Sequence[Block], x: Any) -> Any:
        """`module(blocks, x)`, as float32 on the host. Its input and its output are rows, or rows by node type."""
        call = _Call(module, blocks, x)
        if any(isinstance(block, DeviceBlock) for block in blocks):  # The CPU cannot take these over.
            outputs = call.on(self.device, call.inputs)
        elif torch.is_grad_enabled():
            outputs = _Offloaded.apply(self, call, *call.inputs)
        else:
            outputs = self.attempt(lambda device: call.on(device, call.inputs))
        return tree_unflatten(list(outputs), call.layout)

    def attempt(self, work: Callable[[torch.device], _Result]) -> _Result:
        if (device := self.device) != CPU:
            try:
                return work(device)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            if self.device != CPU:
                self.device = CPU
                log.warning("the GPU ran out of memory, so the layers go on as cpu-cpu")
            release_memory()
        return work(CPU)

    def sending_stage(self, but_for: Collection[str] = ()) -> Callable[[Batch], None]:
        """On a worker's thread, it sends the dense input features while the step before is computed."""

        def send(batch: Batch) -> None:
            features = batch[FEATURES]
            for kind, rows in features.items() if isinstance(features, dict) else [(None, features)]:
                in_memory = isinstance(rows, Rows) and not (rows.read_request or isinstance(rows.table, SparseMatrix))
                if in_memory and kind not in but_for:
                    rows.gathered = self.attempt(lambda to: None if to == CPU else send_rows(rows, to))  # noqa: B023

        return send


class _Call:
    """One call of a module. It can be made again on another device, with the same dropout."""

    def __init__(self, module: nn.Module, blocks: Sequence[Block], x: Any) -> None:
        self._module, self._blocks, self._weights = module, blocks, dict(module.named_parameters())
        self._x, self._x_layout = tree_flatten(x)
        self._random_state, self._is_first = torch.get_rng_state(), True
        self.inputs = [*self._weights.values(), *(rows for rows in self._x if isinstance(rows, Tensor))]

    def on(self, device: torch.device, inputs: Sequence[Tensor]) -> list[Tensor]:
        module, given = self._module, (tensor.to(device) for tensor in inputs)
        statistics = {name: buffer for name, buffer in module.named_buffers() if name.endswith(_STATISTICS)}
        moved = {name: next(given) for name in self._weights}
        moved |= {name: buffer.to(device, copy=True) for name, buffer in statistics.items()}
        x = [next(given) if isinstance(rows, Tensor) else rows for rows in self._x]
        for rows in x if device == CPU else ():
            if isinstance(rows, Rows) and rows.gathered is not None and not rows.gathered.is_cpu:
                rows.gathered = None
        torch.set_rng_state(self._random_state)
        if module.training and device != CPU:
            torch.cuda.manual_seed(torch.initial_seed())  # The step's seed then decides plain PyTorch's dropout too.
        out = torch.func.functional_call(module, moved, (self._blocks, tree_unflatten(x, self._x_layout)))
        outputs, self.layout = tree_flatten(out)
        outputs = [rows.float().cpu() for rows in outputs]
        for name, buffer in statistics.items() if module.training and self._is_first else ():
            buffer.copy_(moved[name])
        self._is_first = False
        return outputs


class _Offloaded(torch.autograd.Function):
    """One node in the host's graph, so that a backward pass which fails on the GPU has left no gradient behind."""

    @staticmethod
    def forward(ctx: Any, offload: Offload, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        with torch.enable_grad():
            ctx.outputs = offload.attempt(lambda device: {device: call.on(device, ctx.leaves)})
        ctx.offload, ctx.call = offload, call
        ctx.set_materialize_grads(False)
        return tuple(rows.detach() for rows in next(iter(ctx.outputs.values())))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = [leaf for leaf in ctx.leaves if leaf.requires_grad]

        def gradients(device: torch.device) -> Sequence[Tensor]:
            with torch.enable_grad(), torch.random.fork_rng([]):
                outputs = ctx.outputs.pop(device, None) or ctx.call.on(device, ctx.leaves)
            used = [(out, slope) for out, slope in zip(outputs, slopes, strict=True) if slope is not None]
            outputs, incoming = zip(*(pair for pair in used if pair[0].requires_grad), strict=True)
            return torch.autograd.grad(outputs, wanted, incoming, allow_unused=True)

        found = iter(ctx.offload.attempt(gradients))
        return None, None, *(next(found) if leaf.requires_grad else None for leaf in ctx.leaves)
