"""A planned run's pieces, without its folder."""

from graphmill.runtime.hardware import Hardware
from graphmill.sources.store import StoreSource
from graphmill.strategies.gnn.base import Resources
from graphmill.training.gnn.planning import Planner
from graphmill.training.gnn.strategy import make_trainer


def trainer_for(graph, given):
    trainer = make_trainer(Planner(StoreSource(graph), None, given).plan(), Resources(), Hardware())
    trainer.start()
    return trainer


def training_batches(trainer, epoch=0):
    return trainer.strategy.batches(trainer.task.seeds(epoch), epoch, 0)
