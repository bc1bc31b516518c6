"""Compile every Triton kernel, at the benchmarks' sizes, for the GPUs that the arguments name. It needs none.

With `--every-form`, also the branches and the sizes of 1 that those leave out. That takes a minute, so it is for
whoever changes a kernel or tries another Triton.
"""

import pkgutil
import sys
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from graphmill.kernels import gpu
from graphmill.kernels.gpu import activation, adam, checks, distances, embedding, jit, sampling, scores, sparse
from graphmill.kernels.gpu.tables import Candidates, Matrix, PlacedTable

compiled = set()


def compile_for(capability):
    target = GPUTarget("cuda", capability, 32)
    answers = {"get_current_device": capability, "get_current_stream": 0, "get_current_target": target}
    compiled.clear()
    triton.runtime.driver.set_active(SimpleNamespace(**{k: lambda *_, v=v: v for k, v in answers.items()}))
    torch.cuda.device = lambda _: nullcontext()

    def run(kernel, grid, arguments, constants):
        code = kernel.warmup(*arguments, grid=grid, **constants).asm
        assert code["cubin"] and f".target sm_{capability}" in code["ptx"]
        compiled.add(kernel)

    jit.run = run
    checks.is_usable = lambda *_: True
    torch.Tensor.is_cpu = False  # These stand for a GPU's.


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def launch_all():
    ids, longs, floats = empty(1024, dtype=torch.int32), empty(1024, dtype=torch.int64), empty(1024)
    starts, stops, neighbors, _ = drawn = sampling.sample(longs, ids, ids, 10, longs, 1)
    sampling.sample(longs, ids, ids, 10, longs, 1, 1, Candidates(longs, ids, longs, longs))
    sparse.entry_weights(drawn, ids, longs, 10, True)
    sampling.relabel(ids, neighbors, ids, 500, floats)
    means, hidden = Matrix(starts, stops, neighbors), empty(1024, 256, dtype=torch.bfloat16)
    sparse.pool(means, PlacedTable(empty(9, 100), empty(9, 100), ids), ids, True, torch.float32)
    sparse.pool(means._replace(weights=floats, own_weights=floats), PlacedTable(hidden), None, False, hidden.dtype)
    sparse.pool_backward(means, hidden, True, 2000)
    sparse.gather(PlacedTable(empty(9, 400)), ids)
    activation.activate(hidden, None, floats, True, 0.5, longs[:1], ids)
    activation.gate(hidden, hidden, 2.0)
    adam.adam_step(empty(3, 999), floats, floats.double(), floats.double(), 5e-4)

    rows, loss = empty(1024, 400), floats.double()
    embedding.complex_product(rows, rows, floats, True, floats)
    embedding.adagrad(rows, floats, ids, ids, rows, floats, floats, (0.1, 3, True), loss)
    for form in (
        scores.LossConfig(True, False, False, 0.0, 0.0, 0.0),
        scores.LossConfig(False, False, False, 0.0, 9.0, 1.0),
    ):
        scores.loss_gradients(floats, empty(4, 256, 200), ids, ids, floats, floats, form, loss)
    scores.count_ahead(empty(16, 999), longs, longs)
    distances.distance_gradient(rows[None], rows[None], distances.distances(rows[None], rows[None], True), True)


def launch_other_forms():
    ids, longs, floats = empty(1024, dtype=torch.int32), empty(1024, dtype=torch.int64), empty(1024)
    for fanout in 0, 1, 25, 128:
        sampling.sample(longs, ids, ids, fanout, longs, 0)
    for among in Candidates(excluded=longs[:1]), Candidates(longs, None, longs, None, longs, True):
        drawn = sampling.sample(longs, ids, ids, 1, longs, 0, 0, among)
    for fanout, symmetric in (0, True), (0, False), (1, False):
        sparse.entry_weights(drawn, ids, longs, fanout, symmetric)
    sampling.relabel(ids, ids, ids, 500)
    means, loss = Matrix(longs, longs, ids), floats.double()
    for width, dtype in (1, torch.float32), (47, torch.bfloat16), (1433, torch.float16):
        x = empty(1024, width, dtype=dtype)
        sparse.pool(means, PlacedTable(x), ids, False, dtype)
        sparse.pool_backward(means._replace(weights=floats, own_weights=floats), x, False, 2000)
        sparse.gather(PlacedTable(x, x, ids), longs)
        activation.activate(x, x, None, False, 0.9, longs[:4], ids)
        activation.activate(x, None, floats, True, 0.0, None, None)
        activation.gate(x, x, 1.0)
    adam.adam_step(empty(3, 1), floats, loss, loss, 0)
    for width, penalty in (2, (0.0, 3, True)), (7, (0.1, 1, False)), (2500, (0.1, 2, False)):
        rows = empty(1024, width)
        embedding.complex_product(rows, rows, None, False, None)
        embedding.adagrad(rows, floats, ids, ids, rows, floats, floats, penalty, loss)
    for hinge, pairwise, width in (True, True, 1), (True, False, 5000), (False, True, 7):
        form = scores.LossConfig(False, hinge, pairwise, 1.0, 0.0, 0.0)
        scores.loss_gradients(floats, empty(4, 1, width), ids, ids, floats, floats, form, loss)
    rows = empty(1, 9, 7)
    distances.distance_gradient(rows, rows, distances.distances(rows, rows, False).mT, False)


def all_kernels():
    """Helpers are inlined into these. A kernel is what stores something."""
    modules = [import_module(f"{gpu.__name__}.{name}") for _, name, _ in pkgutil.iter_modules(gpu.__path__)]
    functions = {
        value for module in modules for value in vars(module).values() if isinstance(value, triton.JITFunction)
    }
    return {function for function in functions if "tl.store" in function.src or "tl.atomic" in function.src}


if __name__ == "__main__":
    for capability in filter(str.isdigit, sys.argv[1:]):
        compile_for(int(capability))
        launch_all()
        if "--every-form" in sys.argv:
            launch_other_forms()
        assert compiled == all_kernels(), all_kernels() - compiled
    print(len(compiled))
