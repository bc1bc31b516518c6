"""The GPU benchmark's peer: a sampler in eager PyTorch in front of PyG's SAGEConv, in each of the three modes.

It needs no compiled extension. It draws with replacement, which is less work than graphmill's draw without.
"""

import os
import statistics
import time
from itertools import islice, pairwise
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch_geometric.nn import SAGEConv


class Sampler(torch.utils.data.IterableDataset):
    """It works on the device of `data`'s tensors: indptr, indices, features, labels and train."""

    def __init__(self, data, batch_size, fanout):
        self.data, self.batch_size, self.fanout = data, batch_size, fanout

    def __iter__(self):
        while True:
            yield self.draw()

    def draw(self):
        """Features, labels, and for each layer its edges and where its targets stand among its sources."""
        data, hops = self.data, []
        device = data.train.device
        seeds = nodes = data.train[torch.randint(len(data.train), (self.batch_size,), device=device)]
        for count in self.fanout:
            starts = data.indptr[nodes, None]
            degrees, places = data.indptr[nodes + 1, None] - starts, torch.arange(count, device=device)
            drawn = torch.randint(1 << 40, (len(nodes), count), device=device) % degrees.clamp(min=1)
            rows, columns = (places < degrees).nonzero(as_tuple=True)
            sources = data.indices[(starts + torch.where(degrees > count, drawn, places))[rows, columns]]
            merged, numbers = torch.unique(torch.cat([nodes, sources]), return_inverse=True)
            hops.insert(0, (torch.stack([numbers[len(nodes) :], rows]), numbers[: len(nodes)]))
            nodes = merged
        return data.features[nodes], data.labels[seeds], hops


class Model(torch.nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.layers = torch.nn.ModuleList(SAGEConv(*pair) for pair in pairwise(widths))

    def forward(self, h, hops):
        for layer, (edges, targets) in zip(self.layers, hops, strict=True):
            h = layer((h, h[targets]), edges)
            if layer is not self.layers[-1]:
                h = functional.dropout(h.relu(), 0.5)
        return h


def batches(arrays, mode, device, batch_size, fanout):
    """Without end, on the GPU. `arrays` are NumPy's, by the names that `Sampler` wants."""
    place = {"cuda-cuda": lambda tensor: tensor.to(device), "pinned-cuda": _seen_from_gpu, "cpu-cuda": lambda t: t}
    data = SimpleNamespace(**{name: place[mode](torch.tensor(array)) for name, array in arrays.items()})
    sampler = Sampler(data, batch_size, fanout)
    if mode != "cpu-cuda":
        yield from sampler
    workers = max(1, len(os.sched_getaffinity(0)) - 2)
    for features, labels, hops in torch.utils.data.DataLoader(sampler, None, num_workers=workers, pin_memory=True):
        moved = [tuple(part.to(device, non_blocking=True) for part in hop) for hop in hops]
        yield features.to(device, non_blocking=True), labels.to(device, non_blocking=True), moved


def step_ms(source, widths, device, precision, steps, compiled=False):
    """The median of five rounds of `steps`, after one."""
    model = Model(widths).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    forward, rounds = torch.compile(model, dynamic=True) if compiled else model, []
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, precision != "fp32"
    for _ in range(6):
        started = time.perf_counter()
        for features, labels, hops in islice(source, steps):
            with torch.autocast("cuda", torch.bfloat16, precision == "bf16"):
                logits = forward(features, hops)
            optimizer.zero_grad()
            functional.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
        torch.cuda.synchronize()
        rounds.append(1e3 * (time.perf_counter() - started) / steps)
    torch.backends.cuda.matmul.allow_tf32 = before
    return statistics.median(rounds[1:])


@torch.no_grad()
def whole_graph_inference(arrays, widths, device):
    """A function that infers for all nodes at once by sparse products, which is PyG's fastest way."""
    indptr, indices, features = (torch.tensor(arrays[name]).to(device) for name in ("indptr", "indices", "features"))
    ones, count = torch.ones(len(indices), device=device), len(features)
    adjacency = torch.sparse_csr_tensor(indptr.to(indices.dtype), indices, ones, (count, count))
    degrees, model = indptr.diff().clamp(min=1)[:, None], Model(widths).to(device)

    @torch.no_grad()
    def infer():
        h = features
        for layer in model.layers:  # PyTorch's sparse product has no mean on a GPU, so the layer is spelled out.
            h = layer.lin_l(adjacency @ h / degrees) + layer.lin_r(h)
            h = h if layer is model.layers[-1] else h.relu_()
        return h

    return infer


def _seen_from_gpu(tensor):
    """A CUDA tensor whose memory is the host's, as in GraphBolt's pinned mode."""
    pinned = tensor.pin_memory()
    interface = {"shape": tuple(pinned.shape), "typestr": pinned.numpy().dtype.str, "data": (pinned.data_ptr(), False)}
    view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface | {"version": 2}), device="cuda")
    view.owner = pinned
    return view
