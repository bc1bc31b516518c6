"""A LightningModule on graphmill's layers. A pipeline of batches stands for a DataLoader.

python examples/with_lightning.py STORE
"""

import sys

import lightning
import torch
import torch.nn.functional as F

import graphmill as gm


class Classifier(lightning.LightningModule):
    def __init__(self, features, classes):
        super().__init__()
        self.network = gm.nn.GraphSAGE(features, 64, classes, layers=2)

    def training_step(self, batch, _):
        return F.cross_entropy(self.network(batch.blocks, batch["feat"]), batch["label"])

    def validation_step(self, batch, _):
        right = self.network(batch.blocks, batch["feat"]).argmax(1) == batch["label"]
        self.log("accuracy", right.float().mean(), batch_size=len(batch.seeds))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def loader(split, fanout, shuffle=False):
    return gm.batches(graph.splits[split], 256, shuffle=shuffle).sample_neighbors(graph, fanout).fetch("feat", "label")


graph = gm.open(sys.argv[1])
lightning.seed_everything(0)
model = Classifier(graph.columns["feat"].shape[1], len(graph.columns["label"].names))
trainer = lightning.Trainer(max_epochs=10, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(model, loader("train", [10, 10], shuffle=True), loader("valid", [-1, -1]))  # It calls `Batch.to`.
(scores,) = trainer.validate(model, loader("test", [-1, -1]), verbose=False)
print(f"test accuracy {scores['accuracy']:.3f}")
