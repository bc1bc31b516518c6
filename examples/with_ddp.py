"""PyTorch's DistributedDataParallel on graphmill's layers and batches.

torchrun --standalone --nproc-per-node 2 examples/with_ddp.py STORE
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import graphmill as gm

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

graph = gm.open(sys.argv[1])  # It is mapped, so the ranks of a machine share its memory.
labels = graph.columns["label"]
model = gm.nn.GraphSAGE(graph.columns["feat"].shape[1], 64, len(labels.names), layers=2)
parallel = DistributedDataParallel(model)
optimizer = torch.optim.Adam(parallel.parameters(), lr=0.01)

# Each rank takes as many seeds, or one would wait for ever for the gradients of a step that the others lack.
train = graph.splits["train"]
own = train[rank::ranks][: len(train) // ranks]
batches = gm.batches(own, size=128, shuffle=True, seed=rank).sample_neighbors(graph, [10, 10]).fetch("feat", "label")
for _ in range(10):
    for batch in batches:
        loss = F.cross_entropy(parallel(batch.blocks, batch["feat"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

right = gm.infer(model, graph).argmax(1).numpy() == labels.codes
accuracy, weights = right[graph.splits["test"]].mean(), sum(one.sum().item() for one in model.parameters())
print(f"rank {rank}: test accuracy {accuracy:.3f}, weights {weights:.6f}")
dist.destroy_process_group()
