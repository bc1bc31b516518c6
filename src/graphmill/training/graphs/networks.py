"""Planning and fitting the networks for whole graphs."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.layers.common import checked_precision
from graphmill.models.graphs.fused import FusedGin, can_fuse
from graphmill.models.graphs.network import STACKS, GraphNetwork, NetworkSettings
from graphmill.runtime.distributed_run import DistributedRun
from graphmill.runtime.loop import Loop, Schedule, StepTotals, Validation
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.run_folder import GRAPHS, RunFolder, RunRecord
from graphmill.runtime.signals import StopRequest
from graphmill.runtime.trace import NO_RECORDER
from graphmill.sampling import batches
from graphmill.settings.auto import LOWER_IS_BETTER
from graphmill.settings.keywords import convert_settings
from graphmill.sources.sharding import summed
from graphmill.sources.whole_graphs import in_order
from graphmill.store.tensors import Arrays
from graphmill.strategies.gnn.gradient_exchange import GradientExchange
from graphmill.strategies.gnn.trainer import linear_schedule, seed_step
from graphmill.support.errors import InputError, suggest
from graphmill.support.progress import quietly
from graphmill.training.auto.problem import Fit, Fitted, Problem, Trial
from graphmill.training.graphs.examples import EncodedExamples

_STEP_SECONDS, _ROW_SECONDS, _PRODUCT_SECONDS = 3e-4, 4e-9, 1.2e-10  # a layer's: once; a node's column; its weight
_STEPS, _LEAST_EPOCHS, _MOST_EPOCHS = 1500, 40, 100
_BATCH_NODES = 1 << 14  # at most, on average
_MANY_GRAPHS = 2000


def plan_networks(sizes: Array, seconds: float, named: Sequence[str], given: dict[str, Any]) -> list[Trial]:
    """`sizes` are those of the training graphs, and `given` the settings that the user has fixed."""
    for name in named:
        if name not in STACKS:
            raise InputError(f"--model {name}: is no model of whole graphs. {suggest(name, ['trees', *STACKS])}")
    count = len(sizes)
    batch = max(2, min(32 if count < _MANY_GRAPHS else 128, int(_BATCH_NODES / max(1, sizes.mean()))))
    shapes: dict[str, dict[str, Any]] = {name: {"model": name} for name in named or ["gin"]}
    if not (named or given) and count >= _MANY_GRAPHS:
        shapes["gin-deep"] = {"hidden": 128, "layers": 5, "lr": 0.002}
    trials = list[Trial]()
    for name, shape in shapes.items():
        settings = convert_settings({"batch_size": batch} | shape | given, NetworkSettings, "gnn train")
        steps, width = -(-count // settings.batch_size), settings.hidden
        an_epoch = settings.layers * (
            steps * _STEP_SECONDS + sizes.sum() * width * (_ROW_SECONDS + width * _PRODUCT_SECONDS)
        )
        an_epoch *= 1 if settings.model == "gin" else 2.5  # Only that has a fused step.
        left = seconds / len(named) if named else seconds - sum(trial.seconds for trial in trials)
        wanted, affordable = int(np.clip(_STEPS / steps, _LEAST_EPOCHS, _MOST_EPOCHS)), int(left / an_epoch)
        if "epochs" not in given:
            settings.epochs = (
                -(-given["max_steps"] // steps) if "max_steps" in given else max(1, min(wanted, affordable))
            )
        if not trials or named or affordable >= _LEAST_EPOCHS // 2:
            trials.append(
                Trial(name, "network", msgspec.to_builtins(settings), round(float(settings.epochs * an_epoch), 2))
            )
    return trials


def fit_network(problem: Problem, graphs: EncodedExamples, trial: Trial, fit: Fit) -> Fitted:
    """`graphs` begin with the problem's examples. The trial's folder is a run, from whose checkpoint it goes on."""
    settings, folder, refit = (
        msgspec.convert(trial.settings, NetworkSettings),
        RunFolder(fit.folder),
        fit.rounds is not None,
    )
    trainer = GraphTrainer(problem, graphs, settings, refit)
    values = trial.settings | {"metric": problem.metric}
    record = RunRecord(GRAPHS, folder.describe_store(problem.graph), values, {}, precision=checked_precision(None))
    run = DistributedRun(folder, problem.ranks, resume=True, force=False)
    if earlier := run.earlier_record(GRAPHS):
        record.precision = earlier.precision
    schedule = Schedule(fit.rounds or settings.epochs, settings.max_steps, settings.patience, deadline=fit.deadline)
    with quietly(), run.writing(record):
        loop = Loop(trainer, schedule, folder, run.ranks, NO_RECORDER)
        if checkpoint := run.take_checkpoint():
            loop.restore(checkpoint)
        outcome = loop.run()
        run.finish(record, outcome.results(None) | {"best_epoch": outcome.position.best_epoch})
    epochs = outcome.position.best_epoch or len(outcome.position.epochs)
    return Fitted(max(1, epochs), None if refit else trainer.valid_logits(), outcome.ended_by == "deadline")


class GraphTrainer:
    """What the training loop drives. A refit follows the same schedule of learning rates, up to the best epoch.

    Of several ranks, each gets the whole of a batch, which is small beside the work on it, and computes a share.
    """

    best_in_checkpoint = True
    if_diverged = "Train again with --force and a lower --lr."

    def __init__(
        self, problem: Problem, graphs: EncodedExamples, settings: NetworkSettings, refit: bool = False
    ) -> None:
        self.problem, self.graphs, self.settings, self.rows = problem, graphs, settings, problem.learned(refit)
        self.ranks, valid = graphs.ranks, graphs.own(self.rows[:0] if refit else problem.splits["valid"])
        usual_size, widths = max(1.0, float(graphs.sizes[self.rows].mean())), (valid.x.shape[1], valid.context.shape[1])
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(problem.seed)
            self.network = GraphNetwork(settings, *widths, problem.target.classes, usual_size)
        self.fused = FusedGin(self.network, problem.target) if can_fuse(self.network) else None
        self.optimizer = Adam(self.fused or self.network, settings.lr, settings.weight_decay)
        self._batches = batches(self.rows, settings.batch_size, shuffle=True, seed=problem.seed)
        self._valid, self.steps_per_epoch = None if refit else valid, len(self._batches)
        self._exchange = (
            GradientExchange(self.network, self.ranks, 0) if self.ranks.size > 1 and not self.fused else None
        )

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        settings, total = self.settings, self.settings.epochs * self.steps_per_epoch
        self.network.train()
        with torch.random.fork_rng([]):
            for step, batch in zip(
                range(first, last), self._batches.epoch(*divmod(first, self.steps_per_epoch)), strict=False
            ):
                seed_step(self.problem.seed, step)
                self.optimizer.lr = settings.lr * linear_schedule(step, min(total, settings.max_steps or total))
                loss = self.step(rows := batch.seeds.numpy())
                loss, requests = summed(self.ranks, np.array([loss, bool(request.signal)])).tolist()
                yield StepTotals(1, loss, len(rows), (request.signal or 15) if requests else 0)

    def step(self, rows: Array) -> float:
        """Returns this rank's part of the sum of the losses."""
        target, batch, total = self.problem.target, self.graphs.batch(rows), 0.0
        if self.fused:
            total = self.fused.backward(batch, target.wanted(target.take(rows)), self.ranks)
        elif len(own := rows[share := self.ranks.local_slice(len(rows))]):
            loss = target.loss_sum(self.network(batch, share), target.wanted(target.take(own)), None)
            (loss / len(rows)).backward()
            total = loss.item()
        if self._exchange:
            self._exchange.send_rest([])
            self._exchange.finish()
        self.optimizer.step()
        return total

    def valid_logits(self) -> Array:
        assert self._valid
        readers = self.graphs.readers[self.problem.splits["valid"]]
        return in_order(readers, self.ranks.all_gather(self.network.infer(self._valid)))

    def validate(self) -> Validation | None:
        if self._valid is None:
            return None
        target, rows, metric = self.problem.target, self.problem.splits["valid"], self.problem.metric
        scores = target.score(target.condense(self.valid_logits(), rows), rows)
        merit = [(scores[metric] or 0.0) * (-1 if metric in LOWER_IS_BETTER else 1), -(scores["loss"] or 0.0)]
        return Validation({f"valid_{name}": value for name, value in scores.items()}, merit)

    def weights(self) -> Arrays:
        return {name: tensor.numpy() for name, tensor in self.network.state_dict().items()}

    def optimizer_state(self) -> Arrays:
        return self.optimizer.state

    def load(self, weights: Arrays, optimizer_state: Arrays | None = None) -> None:
        self.network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        for name, array in (optimizer_state or {}).items():
            self.optimizer.state[name][...] = array
