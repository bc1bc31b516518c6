"""What every strategy must do, against Adagrad in NumPy on one whole table."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm
from graphmill.cli.main import main
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.gradients import chunk_gradients, row_ids
from graphmill.models.kge.scores.registry import built_in
from graphmill.ranking.scratch import Scratch
from graphmill.runtime.ranks import Ranks, run_job
from graphmill.runtime.signals import StopRequest
from graphmill.settings.kge import make_settings
from graphmill.sources.triples import open_graph
from graphmill.store.tensors import pieces
from graphmill.strategies.kge.choice import make_trainer
from graphmill.strategies.kge.trainer import KgeTrainer
from tests.triples import random_knowledge_graph

SMALL = {"dim": 6, "batch_size": 48, "chunk_size": 12, "negatives": 7, "regularization": 0.05, "init_scale": 0.5}
MODELS = {  # One takes the fused step, and one has a third table and chunks of one relation.
    "complex": {"reciprocal": True, "in_batch": True, "decay_epochs": 2.0},
    "transr": {"relation_dim": 4, "relation_lr": 0.03, "dropout": 0.2},
}


def new_trainer(graph, settings):
    trainer = make_trainer(built_in(settings), graph, cache=None)
    trainer.embeddings.randomize()
    return trainer


def take(trainer, first, last):
    """The loss, and the number of examples."""
    return np.sum([(one.loss_sum, one.examples) for one in trainer.steps(first, last, StopRequest())], 0).tolist()


def state(trainer):
    """Copies of the weights and of the optimiser's state, on every rank."""
    wholes = (
        {name: np.concatenate([piece.copy() for piece in pieces(rows)]) for name, rows in part.items()}
        for part in (trainer.weights(), trainer.optimizer_state())
    )
    return [trainer.graph.ranks.broadcast_arrays(whole) for whole in wholes]


def plain_epoch(trainer):
    """Each row takes one step for the chunks that see the same weights: one of them, or a batch's on all ranks."""
    (weights, sums), model, ranks, total = state(trainer), trainer.model, trainer.graph.ranks, np.zeros(1)
    settings, numbers = model.settings, getattr(trainer, "numbers", range(trainer.chunks.per_step))
    for step in range(trainer.steps_per_epoch):
        drawn = [trainer.chunks.draw(step, number) for number in numbers if step < trainer.chunks.steps_per_epoch]
        scale = 1 - step / trainer.steps_per_epoch / settings.decay_epochs if settings.decay_epochs else 1
        for chunks in [drawn] if settings.deterministic or ranks.size > 1 else [[chunk] for chunk in drawn]:
            gradients = {name: np.zeros(rows.shape) for name, rows in weights.items()}
            for chunk in filter(None, chunks):
                rows = {name: weights[name][ids] for name, ids in row_ids(model, chunk).items()}
                found = chunk_gradients(model, chunk, rows, Scratch())
                total += found.loss
                for name, ids in found.ids.items():
                    gradients[name][ids] += found.rows[name]
            for name, gradient in gradients.items():
                ranks.all_reduce(gradient)
                sums[name] += (gradient**2).mean(1)
                weights[name] -= (
                    scale * trainer.embeddings.tables[name].lr * gradient / (sums[name][:, None] ** 0.5 + 1e-10)
                )
    ranks.all_reduce(total)
    return total[0], weights, sums


def an_epoch_is_adagrad_on_every_example_once(graph, settings, whole):
    trainer = new_trainer(graph, settings)
    loss, *expected = plain_epoch(trainer)
    assert take(trainer, 0, trainer.steps_per_epoch) == [pytest.approx(loss, rel=1e-4), 2 * len(whole.train)]
    for got, wanted in zip(state(trainer), expected, strict=True):
        for name in wanted:
            np.testing.assert_allclose(got[name], wanted[name], rtol=1e-3, atol=1e-4, err_msg=name)


def another_trainer_goes_on_from_the_saved_state_bit_for_bit(graph, settings, whole):
    first, second = new_trainer(graph, settings), new_trainer(graph, settings)
    take(first, 0, 4)
    second.load(*(part if graph.ranks.rank == 0 else {} for part in state(first)))
    assert take(first, 4, first.steps_per_epoch + 2) == pytest.approx(take(second, 4, first.steps_per_epoch + 2))
    np.testing.assert_equal(state(second), state(first))


def validation_is_that_of_the_whole_tables_on_the_whole_graph(graph, settings, whole):
    trainer = new_trainer(graph, settings)
    take(trainer, 0, 3)
    assert trainer.validate() == KgeTrainer(whole, Embeddings.of(trainer.model, state(trainer)[0])).validate()


def a_nan_reaches_the_loss_and_the_validation_on_every_rank(graph, settings, whole):
    trainer = new_trainer(graph, settings)
    if graph.ranks.rank == graph.ranks.size - 1:
        trainer.embeddings.entities.rows[3] = np.nan
    assert np.isnan(trainer.validate().score).all() and np.isnan(take(trainer, 0, trainer.steps_per_epoch)[0])


CHECKS = [
    an_epoch_is_adagrad_on_every_example_once,
    another_trainer_goes_on_from_the_saved_state_bit_for_bit,
    validation_is_that_of_the_whole_tables_on_the_whole_graph,
    a_nan_reaches_the_loss_and_the_validation_on_every_rank,
]


@dataclass
class Job:
    store: Path
    paths: list[Path]
    deterministic: bool = False


def conform(ranks, job):
    """What a rank asserts wrongly ends the job."""
    whole, passed = open_graph(job.store, Ranks()), 0
    gm.set_threads(3 if job.deterministic else 1)  # Lock-free threads would take their chunks in any order.
    for graph in (open_graph(path, ranks) for path in job.paths):
        for model, values in MODELS.items():
            for check in CHECKS:
                check(
                    graph, make_settings(SMALL | values | {"model": model, "deterministic": job.deterministic}), whole
                )
                passed += 1
    return passed


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    random_knowledge_graph().save(path := tmp_path_factory.mktemp("strategies") / "store")
    return path


@pytest.mark.parametrize("deterministic", [False, True], ids=["lock-free", "deterministic"])
def test_one_process(store, deterministic):
    assert conform(Ranks(), Job(store, [store], deterministic)) == 8


def test_sharded_on_a_whole_store_and_on_parts(store, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    assert main(["partition", str(store), "--parts", "3", "--out", str(tmp_path / "parts")]) == 0
    assert run_job(conform, Job(store, [store, tmp_path / "parts"]), procs=2, timeout=120) == 16


def test_lock_free_threads_take_every_chunk_once(store):
    """At a learning rate that moves nothing, their order cannot matter."""
    graph, losses = open_graph(store, Ranks()), []
    for threads in 1, 3:
        gm.set_threads(threads)
        losses.append(take(new_trainer(graph, make_settings(SMALL | {"lr": 1e-20})), 0, 20))
    assert losses[1] == pytest.approx(losses[0]) and losses[0][1] == 4 * len(graph.train)
