"""Several workers train one gcn_cv on a shared graph, with one history, and write their predictions to one array.

graphmill share STORE --name NAME &
torchrun --standalone --nproc-per-node 2 examples/shared_workers.py NAME
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

import graphmill as gm

dist.init_process_group("gloo")  # For the gradients. The graph, the history and the barrier need no group.
rank, workers = dist.get_rank(), dist.get_world_size()

graph = gm.attach(sys.argv[1], wait=60)
labels = graph.columns["label"]
torch.manual_seed(0)
model = gm.nn.ControlVariateGCN(graph.columns["feat"].shape[1], 16, len(labels.names), self_loop=True, scaling="rows")
model.prepare(graph, workers=workers)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03, weight_decay=5e-4)


def my_share(batch):
    batch["size"], batch.seeds = len(batch.seeds), batch.seeds[rank::workers]


seeds = gm.batches(graph.splits["train"], size=1000, shuffle=True).map(my_share)
batches = seeds.sample_neighbors(graph, fanout=[1]).fetch("feat", "label")
for _ in range(100):
    for batch in batches:
        loss = F.cross_entropy(model(batch.blocks, batch["feat"]), batch["label"], reduction="sum") / batch["size"]
        optimizer.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        model.update_history()
        graph.barrier(workers)  # Without it, a worker may read rows that are a step old.

predicted, test = graph.node_array("predicted", (), "int64"), graph.splits["test"]
model.eval()
with torch.no_grad():
    for batch in gm.batches(test[rank::workers], size=1000).sample_neighbors(graph, fanout=[-1]).fetch("feat"):
        predicted[batch.seeds.numpy()] = model(batch.blocks, batch["feat"]).argmax(1).numpy()
if graph.barrier(workers) == 0:
    print(f"test accuracy {(predicted[test] == labels.codes[test]).mean():.3f}")
dist.destroy_process_group()
