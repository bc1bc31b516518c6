"""Read the latest published model. `for model in subscriber.follow():` would go on to yield each new one."""

import numpy as np

import graphmill as gm

model = gm.stream.Subscriber("published").model
items = [name for name in model.ids("entities") if name.startswith("item")]
query = model.lookup("entities", ["shopper200"])[0] * model.lookup("relations", ["bought"])[0]  # DistMult
best = np.argsort(-model.lookup("entities", items) @ query)[:3]
print(f"version {model.version}, after {model.label}: shopper200 may buy", *(items[at] for at in best))
