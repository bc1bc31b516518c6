"""A GPU for machines without one.

Its tensors are of PyTorch's "meta" device, and hold their values in tensors of the CPU. Triton's interpreter runs the
kernels. It refuses what a GPU would: two devices in one operation, unpinned memory in a kernel, and waiting for a
result within a CUDA graph. A graph replays the operations that were recorded, and none of the Python, so a number that
was fixed at recording time stays fixed. It shows nothing of speed, of races, or of streams.
"""

import gc
import os
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import torch._dynamo  # PyTorch loads it on the way, and it must see the real `torch.cuda`.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime import interpreter

from graphmill.kernels import gpu
from graphmill.kernels.gpu import jit
from graphmill.sampling import pipeline
from graphmill.sampling.device.placement import release_placed

DEVICE, CPU, aten = torch.device("meta", 0), torch.device("cpu"), torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount, aten.equal}
COPIES = {aten.copy_, aten._to_copy}

state = SimpleNamespace(tape=None, pinned={}, free=80 << 30, waits=0, replays=0, launches=0, on_launch=None)
state.on_allocation = None  # It is told of each new tensor, and may raise.
_interpreter = threading.Lock()
# It repeats every 32-bit sum in 64 bits for an assertion that only debugging makes, in a third of its time.
vars(interpreter.interpreter_builder.options)["sanitize_overflow"] = False


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return _dispatch(operation, arguments, options or {})

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Simulated({self.held})"


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return _dispatch(operation, arguments, options or {})


def _held(value):
    return value.held if isinstance(value, Simulated) else value


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _dispatch(operation, arguments, options):
    tensors, wanted = _tensors((arguments, options)), options.get("device")
    there, kind = any(isinstance(tensor, Simulated) for tensor in tensors), operation.overloadpacket
    options = {name: value for name, value in options.items() if name != "pin_memory"}
    result_there = there if wanted is None else wanted.type == "meta"
    if not (there or result_there):
        return operation(*arguments, **options)
    crosses = not (result_there and all(isinstance(tensor, Simulated) or not tensor.ndim for tensor in tensors))
    if crosses and kind not in COPIES and kind is not aten.index:
        raise RuntimeError(f"{operation}: expected all tensors to be on the same device")
    waits = kind in WAITS or (operation is aten.repeat_interleave.Tensor and options.get("output_size") is None)
    if state.tape is not None and (crosses or waits):
        raise RuntimeError(f"{operation}: is not permitted while a graph is recorded")
    state.waits += waits or not result_there
    plain, plain_options = tree_map(_held, (arguments, options | ({} if wanted is None else {"device": CPU})))
    changes = operation._schema.is_mutable
    if changes and state.tape is not None:  # Nothing runs while it is recorded.
        state.tape.append(lambda: operation(*plain, **plain_options))
        return options.get("out", arguments[0]) if operation._schema.returns else None
    result = operation(*plain, **plain_options)
    if state.on_allocation and result_there and not (changes or operation.is_view) and isinstance(result, torch.Tensor):
        state.on_allocation(result)
    if changes:
        return options.get("out", arguments[0]) if isinstance(result, torch.Tensor) else result
    if "empty" in kind.__name__:
        result.fill_(torch.nan if result.is_floating_point() else 0x7B7B7B7B if result.element_size() >= 4 else 1)
    elif state.tape is not None and not operation.is_view and kind is not aten._unsafe_view:
        state.tape.append(lambda: _refill(result, operation(*plain, **plain_options)))
    return tree_map(lambda x: Simulated(x) if result_there and isinstance(x, torch.Tensor) else x, result)


def _refill(old, new):
    for target, values in zip(_tensors(old), _tensors(new), strict=True):
        target.copy_(values)


def _patching_once():
    """The interpreter patches all of the language anew at each call of a helper. Once for each package is enough."""
    patch, done = interpreter._patch_lang, {}

    def patch_for(function):
        if (package := function.__module__.partition(".")[0]) not in done:
            done[package] = patch(function)
        return done[package]

    return mock.patch.object(interpreter, "_patch_lang", patch_for)


def _run_kernel(compiled, grid, arguments, constants):
    for tensor in _tensors(arguments):
        at = _held(tensor).data_ptr()
        if not (isinstance(tensor, Simulated) or not at or any(a <= at < a + size for a, size in state.pinned.items())):
            raise ValueError(f"{compiled.fn.__name__}: a pointer cannot be accessed from Triton (cpu tensor?)")
    if state.on_launch:
        state.on_launch(compiled, arguments, constants)
    plain = [_held(argument) for argument in arguments]

    def run():
        with _interpreter, _disable_current_modes(), torch.no_grad(), np.errstate(all="ignore"), _patching_once():
            compiled[grid](*plain, **constants)

    state.launches += 1
    if state.tape is None:
        run()
    else:  # Its results are not there yet, and an index among them must not fail.
        state.tape.append(run)
        with _disable_current_modes():
            for tensor in _tensors(plain):
                if not tensor.is_floating_point() and tensor.numel() and tensor.flatten()[0] == 0x7B7B7B7B:
                    tensor.zero_()


class _Graph:
    def replay(self):
        state.replays += 1
        with _disable_current_modes(), torch.no_grad():
            for run in self.tape:
                run()


@contextmanager
def _recording(graph, **_):
    state.tape = graph.tape = []
    try:
        yield
    finally:
        state.tape = None


@contextmanager
def simulating():
    nothing = lambda *_, **__: None  # noqa: E731
    stream = SimpleNamespace(wait_stream=nothing, synchronize=nothing)
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, _: state.pinned.update({address: size}) or 0,
        cudaHostUnregister=lambda address: state.pinned.pop(address),
    )
    answers = {"device_count": 1, "current_device": 0, "get_device_name": "a simulated GPU", "cudart": runtime}
    answers |= {"Stream": stream, "current_stream": stream, "device": nullcontext(), "stream": nullcontext()}
    answers |= {"is_available": True, "memory_reserved": 0, "memory_allocated": 0, "synchronize": None}
    answers |= {"get_device_capability": (9, 0), "empty_cache": None, "get_device_properties": SimpleNamespace(uuid=0)}
    cuda = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    cuda |= {"graph": _recording, "CUDAGraph": _Graph, "manual_seed": nothing}
    cuda |= {"mem_get_info": lambda _: (state.free, 0), "is_current_stream_capturing": lambda: state.tape is not None}
    start_worker = pipeline.run_serially

    def start_simulating_worker():
        start_worker()
        torch._C._push_on_torch_dispatch_stack(_Mode())

    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        patches.enter_context(mock.patch.object(gpu, "KIND", "meta"))
        patches.enter_context(mock.patch.object(jit, "run", _run_kernel))
        patches.enter_context(mock.patch.object(pipeline, "run_serially", start_simulating_worker))
        patches.enter_context(mock.patch.object(Simulated, "record_stream", nothing))
        patches.enter_context(mock.patch.object(state, "free", state.free))
        patches.enter_context(_Mode())
        try:
            yield DEVICE
        finally:
            release_placed()
            if state.pinned:
                gc.collect()
