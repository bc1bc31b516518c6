"""PyG's side of benchmarks/gnn_cpu.py.

pyg-lib's sampler is called directly and each layer gets a sparse matrix of just its rows. That is about ten times
faster than the documented NeighborLoader with trim_to_layer.
"""

from functools import cache
from itertools import accumulate

import harness as h
import pyg_lib
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv
from torch_geometric.sampler.utils import to_csc


class Model(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.layers = torch.nn.ModuleList([SAGEConv(*pair, "mean") for pair in h.widths(features)])

    def forward(self, offsets, sources, rows_by_layer, x):
        for layer, rows in zip(self.layers, rows_by_layer, strict=True):
            edges = int(offsets[rows])
            matrix = torch.sparse_csr_tensor(offsets[: rows + 1], sources[:edges], torch.ones(edges), (rows, len(x)))
            x = layer((x, x[:rows]), matrix)
            if layer is not self.layers[-1]:
                x = F.dropout(x.relu_(), h.DROPOUT, self.training)
        return x


def sampler(folder, split="train"):
    offsets, sources, seeds = (array.int() for array in h.arrays(folder, "indptr", "indices", split))

    def epoch():
        for part in seeds[torch.randperm(len(seeds))].split(h.BATCH):
            src, dst, nodes, _, by_hop, _ = pyg_lib.sampler.neighbor_sample(
                offsets, sources, part, h.FANOUT, csc=True, return_edge_id=False
            )
            rows_by_layer = list(accumulate(by_hop[:-1]))[::-1]
            yield (
                torch._convert_indices_from_coo_to_csr(dst, rows_by_layer[0], out_int32=True),
                src,
                rows_by_layer,
                nodes,
            )

    return epoch


def sample(folder):
    edges = []
    return {"ms": h.median_ms(sampler(folder), lambda b: edges.append(len(b[1]))), "edges": sum(edges) / len(edges)}


def model_and_outputs(folder):
    x, labels = h.arrays(folder, "features", "labels")
    model = Model(x.shape[1])

    def outputs_and_labels(batch):
        *structure, nodes = batch
        logits = model(*structure, x.index_select(0, nodes))
        return logits, labels[nodes[: len(logits)]]

    return model, outputs_and_labels


def train(folder):
    model, outputs = model_and_outputs(folder)
    return {"ms": h.median_ms(sampler(folder), h.training_step(model, lambda batch: F.cross_entropy(*outputs(batch))))}


def quality(folder):
    model, outputs = model_and_outputs(folder)
    return h.time_to_quality(model, sampler(folder), cache(lambda: list(sampler(folder, "some_valid")())), outputs)


@torch.no_grad()
def infer(folder):
    """On the whole graph at once, which is faster than in batches."""
    offsets, sources, x = h.arrays(folder, "indptr", "indices", "features")
    model = Model(x.shape[1]).eval()
    for layer, (own, neighbor, bias) in zip(model.layers, h.shared_weights(x.shape[1]), strict=True):
        layer.load_state_dict({"lin_r.weight": own, "lin_l.weight": neighbor, "lin_l.bias": bias})
    return h.inference_result(*h.timed(lambda: model(offsets.int(), sources, [len(x)] * 3, x)))


def build(folder):
    src, dst, offsets = h.arrays(folder, "shuffled_src", "shuffled_dst", "indptr")
    data = Data(edge_index=torch.stack([src, dst]).long(), num_nodes=len(offsets) - 1)
    del src, dst
    seconds, (built, _, _) = h.timed(lambda: to_csc(data))
    assert torch.equal(built, offsets)
    return {"seconds": seconds}


if __name__ == "__main__":
    h.keep_freed_memory()
    h.main(sample, train, infer, build, quality)
