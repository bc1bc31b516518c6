"""Attention over the latest earlier edges, on a small graph of payments. Then other samplers on the same graph.

python examples/samplers.py
"""

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F

import graphmill as gm

# Accounts pay mostly within their own group, and their features say little about the group.
random, accounts, payments = np.random.default_rng(0), 600, 9000
group, payer = np.arange(accounts) % 3, random.integers(accounts, size=payments)
payee = (payer + 3 * random.integers(1, 100, payments) + (random.random(payments) < 0.1)) % accounts
features = np.eye(3)[group] + random.normal(0, 0.8, (accounts, 3))
edges = {
    "source": payer,
    "target": payee,
    "amount": random.gamma(2, 30, payments),
    "day": random.integers(365, size=payments),
}
nodes = {"id": np.arange(accounts), "group": group} | {f"f{at}": features[:, at] for at in range(3)}
graph = gm.from_arrow(pa.table(edges), pa.table(nodes), label="group", weight="amount", time="day")


def on_day(day, seeds, **options):
    batches = gm.batches(seeds, 128, times=np.full(len(seeds), day), **options)
    return batches.sample_neighbors(graph, [8, 8], temporal="recent").fetch("feat", "label")


torch.manual_seed(0)
model = gm.nn.GAT(3, 32, 3, layers=2, heads=4, norm="layer", dropout=0.1)
optimizer, batches = torch.optim.Adam(model.parameters(), lr=0.02), on_day(250, graph.splits["train"], shuffle=True)
for _ in range(10):
    for batch in batches:
        loss = F.cross_entropy(model(batch.blocks, batch["feat"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print("the latest edge in a batch for day 250 is of day", int(batch.blocks[0].edge_column("time").max()))

for method in {}, {"weight": "weight"}, {"replace": True}, {"labor": True}:
    (block,) = next(iter(gm.batches(np.arange(100), 100).sample_neighbors(graph, [5], **method))).blocks
    print(f"{method}: {block.num_src} rows, mean amount {block.edge_column('weight').mean():.0f}")
print("a walk of node2vec:", gm.random_walks(graph, [0], 6, p=4, q=0.5)[0].tolist())

(test,) = on_day(365, graph.splits["test"])
right = model.eval()(test.blocks, test["feat"]).argmax(1) == test["label"]
print(f"test accuracy {right.float().mean():.3f}")
