"""The one entry to exact inference. It picks the fastest engine that suits the module, the source and the limits."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from graphmill.inference.base import Engine, InferenceOptions
from graphmill.inference.batches import BatchEngine
from graphmill.inference.device import DeviceEngine, inference_modes
from graphmill.inference.local import LocalStackEngine
from graphmill.inference.stacks import StackEngine
from graphmill.inference.typed import TypedEngine
from graphmill.inference.typed_shards import ShardedTypedEngine
from graphmill.inference.whole_graph import WholeGraphEngine, device_of
from graphmill.kernels import gpu
from graphmill.layers.stack import Stack, TypedStack
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.modes import RESIDENT
from graphmill.sampling import Batch
from graphmill.sources.base import GraphSource, Sampling, SnapshotSource
from graphmill.sources.store import StoreSource
from graphmill.store import FEATURES


def exact_inference(
    module: nn.Module,
    source: GraphSource,
    options: InferenceOptions,
    *,
    layers: int,
    width: int = 0,
    typed: bool = False,
) -> Engine:
    """For a `module(blocks, x)` that takes `layers` blocks and the source's features.

    If it is `typed`, `x` and its output are dicts by node type. Under a limit, or on a graph that is not whole, the
    `width` of its output is needed too.
    """
    device, is_whole = device_of(module), isinstance(source, StoreSource)
    is_local = options.only is not None
    if isinstance(module, Stack) and isinstance(source, SnapshotSource) and is_plain(module):
        if is_local:
            return LocalStackEngine(source, options, module)
        if device.type == "cpu":
            return (DeviceEngine if options.hardware.on_gpu else StackEngine)(source, options, module)
        hardware = Hardware(RESIDENT, device)
        if gpu.runs_on(device) and inference_modes(module, source.graph, hardware):
            return DeviceEngine(source, options._replace(hardware=hardware), module)
    by_layers = (is_whole or source.is_collective) and not is_local and device.type == "cpu"
    if isinstance(module, TypedStack) and by_layers and is_plain(module):
        return (TypedEngine if is_whole else ShardedTypedEngine)(source, options, module)
    if is_whole and options.memory is None and not is_local:
        return WholeGraphEngine(source, options, module, layers, typed)

    def forward(batch: Batch) -> dict[str, Tensor]:
        x = batch[FEATURES]
        return module(batch.blocks, x) if typed else {kind: module(batch.blocks, rows) for kind, rows in x.items()}

    usual = source.sampling
    everything = Sampling([-1] * layers, batch_size=usual.batch_size, with_weights=usual.with_weights)
    return BatchEngine(replace(source, sampling=everything), options, module, forward, width)


def is_plain(model: Stack | TypedStack) -> bool:
    """Whether the model is just its layers' formulas. The layer-wise engines call neither its `forward` nor a hook."""
    device, layers = device_of(model), list(model.graph_layers()) if isinstance(model, Stack) else []
    return (
        all(type(module).forward.__module__.startswith("graphmill.") for module in [model, *layers])
        and all((weight.device, weight.dtype) == (device, torch.float32) for weight in model.parameters())
        and all(first.out_features == second.in_features for first, second in pairwise(layers))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    )
