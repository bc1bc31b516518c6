"""Features are stored as int8 and stay on disk, while an ordinary loop trains on them.

python examples/features_on_disk.py FOLDER [LIMIT]

LIMIT is for the whole process. The default suits this small table; with your own, give what the machine can spare.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import graphmill as gm

store, limit = Path(sys.argv[1], "store"), sys.argv[2] if len(sys.argv) > 2 else "800M"
random, nodes, width = np.random.default_rng(0), 20_000, 2048
labels, src = np.arange(nodes) % 4, random.integers(nodes, size=10 * nodes)
features = random.random((nodes, width), np.float32) - 0.5
features[np.arange(nodes), labels] += 2
dst = (src + 4 * random.integers(1, 100, len(src))) % nodes
gm.from_arrays(src, dst, features=features, labels=labels).save(store, feature_type="int8", force=True)
del features

graph = gm.open(store, memory=limit)
torch.manual_seed(0)
model = gm.nn.GraphSAGE(width, 16, 4, layers=2, dropout=0.1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
batches = gm.batches(graph.splits["train"][:4096], 256).sample_neighbors(graph, [5, 5]).fetch("feat", "label")
for batch in batches:
    loss = F.cross_entropy(model(batch.blocks, batch["feat"]), batch["label"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

right = gm.infer(model, graph).argmax(1).numpy() == labels
print(f"test accuracy {right[graph.splits['test']].mean():.3f}")
