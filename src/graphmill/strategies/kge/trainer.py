"""The steps of one process: lock-free threads, the deterministic step, or a GPU's."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Generator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.models.kge.chunks import Chunk, ChunkSampler
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.fused import FusedSteps
from graphmill.models.kge.gradients import Gradients, chunk_gradients, row_ids, update_by_sums
from graphmill.ranking.scratch import Scratch
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.loop import StepTotals, Validation
from graphmill.runtime.modes import NARROW, Precision
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.signals import StopRequest
from graphmill.runtime.trace import NO_RECORDER
from graphmill.settings.kge import KgeSettings
from graphmill.sources.triples import KnowledgeGraph
from graphmill.store.tensors import Arrays, ArraySource
from graphmill.strategies.kge.lr_schedule import LrSchedule
from graphmill.support.errors import NotFinite
from graphmill.support.threads import parallel_ranges, thread_count
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import TripleQueries, sample_entities, unseen_sample

if TYPE_CHECKING:
    from graphmill.strategies.kge.gpu import GpuSteps

_LR_SCHEDULE = "pace"  # its key in a checkpoint
_BURST_SECONDS = 0.2  # Lock-free threads wait for each other about this often, so that the loop can look in.
_CHUNKS_WORTH_LINKING = 200  # Fewer take less time than compiling the loop over them.


class KgeTrainer:
    """A `Trainable`."""

    best_in_checkpoint = False
    if_diverged = "Train again with --force and a lower --lr, or with more --regularization."

    def __init__(self, graph: KnowledgeGraph, embeddings: Embeddings) -> None:
        self.graph, self.embeddings, self.model = graph, embeddings, embeddings.model
        self.settings = settings = embeddings.model.settings
        self.chunks = self._sampler()
        self.steps_per_epoch = self.chunks.steps_per_epoch
        self.ranks, self.recorder = Ranks(), NO_RECORDER
        self.validation = _validation(graph, settings) if settings.evaluate and "valid" in graph.held_out else None
        self.taken = 0  # the number of steps at the last one's end
        self._local = threading.local()
        self.lr_schedule, self._burst = LrSchedule(settings), 1
        self._on_cpu = Hardware()
        self._gpu: GpuSteps | None = None

    @property
    def hardware(self) -> Hardware:
        return self._gpu.hardware if self._gpu and self._gpu.hardware.on_gpu else self._on_cpu

    def _sampler(self) -> ChunkSampler:
        return ChunkSampler(self.graph, self.settings, self.model.one_relation)

    @cached_property
    def _fused(self) -> FusedSteps | None:
        settings, layout = self.settings, self.chunks.layout
        suits = self.model.fused and not (settings.dropout or settings.deterministic or self.graph.ranks.size > 1)
        return FusedSteps(self.embeddings, layout.size, layout.candidates) if suits else None

    @cached_property
    def _scratches(self) -> list[Scratch]:
        return [Scratch() for _ in range(self.chunks.per_step)]

    def compile(self) -> None:
        """Run a chunk's kernels once, and change nothing, so that no step's time includes their compilation."""
        if self.hardware.on_gpu or not (chunks := self.chunks.draw_many(range(1))):
            return
        if self._fused:
            self._fused(chunks, np.ones(1), learns=False)
            self._link_for(self.settings.max_steps or self.settings.epochs * self.steps_per_epoch)
        elif chunk := self.chunks.draw(0, 0):
            gradients = self._gradients(chunk, Scratch())
            for name, ids in gradients.ids.items():
                table, rows = self.embeddings.tables[name], gradients.rows[name]
                if self.settings.deterministic:
                    update_by_sums(table, [ids[:0]], [rows], 0.0, Scratch())
                else:
                    table.update(ids[:0], rows)

    def use(self, hardware: Hardware, precision: Precision | None = None) -> None:
        """Before the first step. If it is a GPU, the steps and the ranking move there.

        `precision` is the one that the run keeps for the CPU.
        """
        self._on_cpu = Hardware(precision=precision or hardware.cpu_precision)
        self.model.narrow = self._on_cpu.precision == NARROW
        if hardware.on_gpu:
            from graphmill.strategies.kge.gpu import GpuSteps

            self._gpu = GpuSteps(self.embeddings, self.chunks, hardware)
            self.embeddings = replace(self.embeddings, on_device=self._gpu)

    def to_host(self) -> None:
        """Before the rows of `embeddings.tables` are read."""
        if self._gpu:
            self._gpu.to_host()

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        while first < last:
            count = 1 if self.settings.deterministic else min(self._burst, last - first)
            started = time.perf_counter()
            with self.recorder.span("step", step=first, steps=count) as facts, self.recorder.span("compute"):
                loss, examples = self._take(first, count)
                facts.update(examples=examples)
            seconds = time.perf_counter() - started
            self._burst = max(1, min(4 * self._burst, int(count * _BURST_SECONDS / seconds)))
            first = self.taken = first + count
            yield StepTotals(count, loss, examples, request.signal)

    def validate(self) -> Validation | None:
        if self.validation is None:
            return None
        try:
            figures = rank_metrics(self.validation.ranks(self.embeddings))
        except NotFinite:
            return Validation({}, [math.nan])
        named = {f"valid_{name}": value for name, value in figures.items()}
        return Validation({**named}, [figures["mrr"]], converged=self.lr_schedule.step(self.taken, figures["mrr"]))

    def weights(self) -> dict[str, ArraySource]:
        self.to_host()
        return {name: table.whole(table.rows) for name, table in self.embeddings.tables.items()}

    def optimizer_state(self) -> dict[str, ArraySource]:
        self.to_host()
        accumulators = {name: table.whole(table.accumulators) for name, table in self.embeddings.tables.items()}
        return accumulators | {_LR_SCHEDULE: self.lr_schedule.state}

    def load(self, weights: Arrays, optimizer_state: Arrays | None = None) -> None:
        self.to_host()
        for name, table in self.embeddings.tables.items():
            table.load(table.rows, weights.get(name))
            if optimizer_state is not None:
                table.load(table.accumulators, optimizer_state.get(name))
        if self._gpu:
            self._gpu.from_host()
        if optimizer_state is not None:
            self.lr_schedule.state[:] = optimizer_state.get(_LR_SCHEDULE, 0)
            self.graph.ranks.broadcast(self.lr_schedule.state)

    def exchange_results(self) -> dict[str, Any]:
        """Results about what the ranks sent each other."""
        return {}

    def _take(self, first: int, steps: int) -> tuple[float, int]:
        if self._gpu:
            return self._gpu.take(first, steps, self._lr_scale, self._lock_free)
        return self._deterministic(first) if self.settings.deterministic else self._lock_free(first, steps)

    def _link_for(self, steps: int) -> None:
        worthwhile = self._fused and not self._fused.linked and steps * self.chunks.per_step >= _CHUNKS_WORTH_LINKING
        if self._fused and worthwhile and (chunks := self.chunks.draw_many(range(1))):
            self._fused.link(chunks)

    def _lock_free(self, first: int, steps: int) -> tuple[float, int]:
        """Each thread takes the next few chunks, and applies each one's gradients at once."""
        self._link_for(steps)
        # Threads that all work on the same rows would each take a step from the same place, and overshoot together.
        apart = max(2, 2 * self.embeddings.entities.count // (2 * self.chunks.largest + self.chunks.negatives))
        threads, per_step = min(thread_count(), apart) if self.model.threaded else 1, self.chunks.per_step
        pieces = list(self.chunks.pieces(range(first * per_step, (first + steps) * per_step), threads))
        done: list[tuple[float, int]] = []

        def train(at: int, _: int) -> None:
            if not self._fused:
                done.extend([self._apply_chunk(*divmod(number, per_step)) for number in pieces[at]])
            elif chunks := self.chunks.draw_many(pieces[at]):
                scales = np.array([self._lr_scale(number // per_step) for number in pieces[at][: len(chunks.keys)]])
                done.append((self._fused(chunks, scales), len(chunks.slots)))

        parallel_ranges(train, len(pieces), 1, threads)
        return sum(loss for loss, _ in done), sum(examples for _, examples in done)

    def _apply_chunk(self, step: int, number: int) -> tuple[float, int]:
        if not (chunk := self.chunks.draw(step, number)):
            return 0.0, 0
        gradients = self._gradients(chunk, vars(self._local).setdefault("scratch", Scratch()))
        if math.isfinite(gradients.loss):
            for name, ids in gradients.ids.items():
                self.embeddings.tables[name].update(ids, gradients.rows[name], self._lr_scale(step))
        return gradients.loss, gradients.examples

    def _deterministic(self, step: int) -> tuple[float, int]:
        """Every chunk sees the same weights. Then each row takes one step, for the sum of its gradients."""
        per_step = self.chunks.per_step
        scratches = self._scratches
        slots: list[Gradients | None] = [None] * per_step

        def compute(start: int, stop: int) -> None:
            for number in range(start, stop):
                if chunk := self.chunks.draw(step, number):
                    slots[number] = self._gradients(chunk, scratches[number])

        parallel_ranges(compute, per_step, 1 if self.model.threaded else per_step)
        found = list(filter(None, slots))
        loss = sum(gradients.loss for gradients in found)
        for name, table in self.embeddings.tables.items() if math.isfinite(loss) else ():
            own = [one.ids[name] for one in found], [one.rows[name] for one in found]
            update_by_sums(table, *own, self._lr_scale(step), scratches[0])
        return loss, sum(gradients.examples for gradients in found)

    def _gradients(self, chunk: Chunk, scratch: Scratch) -> Gradients:
        rows = {}
        for name, ids in row_ids(self.model, chunk).items():
            table = self.embeddings.tables[name]
            rows[name] = table.gather(ids, scratch.array(name, len(ids), table.width))
        return chunk_gradients(self.model, chunk, rows, scratch)

    def _lr_scale(self, step: int) -> float:
        return self.lr_schedule.scale(step / self.steps_per_epoch)


def _validation(graph: KnowledgeGraph, settings: KgeSettings) -> TripleQueries:
    """The same sample each time, so that rounds differ by their weights alone. Validation steers the learning rate and
    picks the model, so its filter knows nothing of the test triples."""
    triples, _ = unseen_sample(graph, "valid", settings.valid_triples, settings.seed)
    candidates = sample_entities(graph.entities, settings.valid_candidates, settings.seed)
    return TripleQueries(graph, triples, True, candidates, with_test=False)
