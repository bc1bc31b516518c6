"""The custom operators `graphmill::layers` and `graphmill::layers_backward`.

Which kernels a layer runs, and on how many rows, depends on its block's edges, which a tracer cannot see. So the
operator is the whole layer. It runs as it does in eager mode, and keeps its autograd graph for the backward operator.
"""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.layers.compiling import FORWARDS
from graphmill.sampling import Block, Rows
from graphmill.sampling.tracing import owner_of

_tapes: dict[int, tuple[list[Tensor], list[Tensor]]] = {}  # by token: the outputs, and the leaves behind them
_tokens = itertools.count()


def apply(name: str, module: Any, block: Any = None, x: Any = None, *, blocks: Any = None) -> Any:
    """What is traced in place of `FORWARDS[name](module, block or blocks, x)`."""
    given = block if blocks is None else blocks
    hops, is_typed = [given] if isinstance(given, Block) else list(given), isinstance(x, Mapping)
    values = list(x.values()) if is_typed else [x]
    inputs = [
        (one.handle if one.gathered is None else one.gathered) if isinstance(one, Rows) else one for one in values
    ]
    parameters = list(module.parameters())
    if not (
        hops
        and all(type(one) is Block for one in hops)
        and all(isinstance(one, Tensor) and one.is_cpu for one in (*inputs, *parameters))
    ):
        return _eagerly(name, module, given, x)  # A GPU's blocks have kernels of their own, and `gm.capture`.
    counts = hops[-1].counts
    wanted = [torch.is_grad_enabled() and one.requires_grad for one in (*inputs, *parameters)]
    *outputs, _ = torch.ops.graphmill.layers(
        name,
        module.handle,
        [one.handle for one in hops],
        not isinstance(given, Block),
        "\n".join(x) if is_typed else None,
        [*inputs, *parameters],
        wanted,
        list(counts.values()) if is_typed else [hops[-1].num_dst],
        module.out_features,
        torch.empty(0),  # No two are taken as equal, so neither are two calls, whose dropout differs.
    )
    return dict(zip(counts, outputs, strict=True)) if is_typed else outputs[0]


@torch.compiler.disable
def _eagerly(name: str, *given: Any) -> Any:
    return FORWARDS[name](*given)


@torch.library.custom_op("graphmill::layers", mutates_args=())
def _layers(
    name: str,
    module: Tensor,
    blocks: Sequence[Tensor],
    is_stack: bool,
    node_types: str | None,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    rows: Sequence[int],
    width: int,
    unique: Tensor,
) -> list[Tensor]:
    """`tensors` are the inputs and then the parameters. It returns the outputs, and a token that keeps their tape."""
    layers, hops, kinds = owner_of(module), [*map(owner_of, blocks)], (node_types or "").split("\n")
    with _recording(any(wanted)):
        leaves = [one.detach().requires_grad_(flag) for one, flag in zip(tensors, wanted, strict=True)]
        x = {kind: one if one.ndim else owner_of(one) for kind, one in zip(kinds, leaves, strict=False)}
        with _with_parameters(layers, leaves[len(kinds) :]):
            out = FORWARDS[name](layers, hops if is_stack else hops[0], x[""] if node_types is None else x)
    outputs = [out] if node_types is None else [out[kind] for kind in hops[-1].counts]
    token = np.array([key := next(_tokens)], np.int64)
    if any(wanted):
        _tapes[key] = outputs, [leaf for leaf in leaves if leaf.requires_grad]
        weakref.finalize(token, _tapes.pop, key).atexit = False
    # Compiled code may overwrite what it is given, and the tape needs a ReLU's output.
    return [*(one.detach().clone() if any(wanted) else one.contiguous() for one in outputs), torch.from_numpy(token)]


@_layers.register_fake
def _(*given: Any) -> list[Tensor]:
    _, module, _, _, _, tensors, _, rows, width, _ = given
    return [*(tensors[-1].new_empty(count, width) for count in rows), module.new_empty(1)]


@torch.library.custom_op("graphmill::layers_backward", mutates_args=())
def _layers_backward(
    token: Tensor, gradients: Sequence[Tensor], tensors: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    """For the tensors that are wanted. All are arguments, so that compiled code leaves them as the tape saw them."""
    outputs, leaves = _tapes[int(token)]
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [leaf.new_zeros(leaf.shape) for leaf in leaves]
    ends, incoming = zip(*pairs, strict=True)
    found = torch.autograd.grad(ends, leaves, incoming, retain_graph=True, materialize_grads=True)
    return [one.detach().clone(memory_format=torch.contiguous_format) for one in found]  # They may share memory.


@_layers_backward.register_fake
def _(token: Tensor, gradients: Sequence[Tensor], tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [one.new_empty(one.shape) for one, flag in zip(tensors, wanted, strict=True) if flag]


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    _, _, blocks, _, _, tensors, ctx.wanted, _, _, _ = inputs
    ctx.blocks = len(blocks)
    ctx.save_for_backward(output[-1], *tensors)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    token, *tensors = ctx.saved_tensors
    found = iter(_layers_backward(token, gradients[:-1], tensors, ctx.wanted))
    for_tensors = [next(found) if flag else None for flag in ctx.wanted]
    return None, None, [None] * ctx.blocks, None, None, for_tensors, None, None, None, None


_layers.register_autograd(_backward, setup_context=_save)


@contextmanager
def _recording(enabled: bool) -> Iterator[None]:
    """An operator runs below autograd, which PyTorch has no public way to turn on again."""
    keys, admit = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with admit(keys.AutogradFunctionality, False), admit(keys.ADInplaceOrView, False), torch.set_grad_enabled(enabled):
        yield


@contextmanager
def _with_parameters(module: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    """In place of its own, whose hooks must see each gradient once. Unlike `functional_call`, it runs no hooks."""
    standing_for = dict(zip(module.parameters(), tensors, strict=True))
    kept = [(one._parameters, dict(one._parameters)) for one in module.modules()]
    try:
        for parameters, own in kept:
            parameters.update({key: standing_for[one] for key, one in own.items() if one is not None})  # type: ignore[misc]
        yield
    finally:
        for parameters, own in kept:
            parameters.update(own)
