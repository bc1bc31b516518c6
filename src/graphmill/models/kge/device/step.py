"""Steps as CUDA graphs. It is the CPU's deterministic step: all chunks see the same weights, and each row then
takes one step of Adagrad for the sum of its gradients."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from graphmill.kernels.cpu.embedding.packing import Layout
from graphmill.kernels.gpu.activation import activate
from graphmill.kernels.gpu.embedding import adagrad
from graphmill.kernels.gpu.graphs import CudaGraphs, Work
from graphmill.kernels.gpu.sampling import free_slots
from graphmill.kernels.gpu.scores import LOSS_PLACES, LossConfig, loss_gradients
from graphmill.kernels.gpu.sparse import gather
from graphmill.kernels.gpu.tables import PlacedTable
from graphmill.models.kge.device.scores import Queries
from graphmill.models.kge.device.tables import DeviceTables
from graphmill.models.kge.scores.base import ENTITIES

STEPS_TOGETHER = 8  # in one graph, so that the host sends one copy and one replay for them all


class CapturedStep:
    def __init__(self, tables: DeviceTables, layout: Layout, example: Tensor) -> None:
        """`example` is a packed step without learning rates, on which a graph is checked."""
        self.tables, self.layout, self.model, device = tables, layout, tables.model, tables.device
        self.loss = torch.zeros(LOSS_PLACES.value, dtype=torch.float64, device=device)
        self.taken = 0  # It counts the steps whose losses were added to `loss`.
        self._rows = torch.zeros((STEPS_TOGETHER, layout.words), dtype=torch.int32, device=device)
        self._example = example
        self._slots = {name: free_slots(len(rows), device) for name, rows in tables.rows.items()}
        settings = self.model.settings
        kinds = settings.loss == "softmax", settings.loss in ("margin", "hinge")
        pairwise = settings.loss in ("margin", "pairwise_logistic")
        self._loss_config = LossConfig(
            *kinds, pairwise, *map(float, (settings.margin, self.model.gamma, settings.temperature))
        )
        self._graphs, self._replays = CudaGraphs(device), dict[int, Work]()
        self._rows[:, layout.entities : layout.entity_uses].fill_(-1)  # All is padding, so the warm-up changes nothing.
        self._graphs.warm_up(partial(self._steps, 1))
        self._replay(1)

    def take(self, rows: Tensor) -> None:
        """A step for each packed row, in pinned memory."""
        while len(rows):
            if len(rows) >= STEPS_TOGETHER:
                self._replay(STEPS_TOGETHER)  # Only its check tells whether it can be used.
            # Steps that are launched kernel by kernel may run out of memory, so those are counted one by one.
            count = STEPS_TOGETHER if len(rows) >= STEPS_TOGETHER and self._graphs.can_capture else 1
            self._rows[:count].copy_(rows[:count], non_blocking=True)
            self._replay(count)()
            rows, self.taken = rows[count:], self.taken + count

    def _replay(self, count: int) -> Work:
        if count not in self._replays:
            form = count, self.model.settings, self.tables.rows[ENTITIES].is_cpu
            self._replays[count] = self._graphs.checked(partial(self._steps, count), self._trial, repr(form))
        return self._replays[count]

    def _trial(self, steps: Work) -> list[Tensor]:
        """Without learning rates no row moves, and the accumulators gain the squares of the gradients."""
        sums = [self.loss, *self.tables.accumulators.values()]
        before = [tensor.cpu() for tensor in sums]
        try:
            self._rows.copy_(self._example.expand_as(self._rows).contiguous())
            for tensor in sums:
                tensor.zero_()
            steps()
            return [self.loss.cpu().sum(), *(tensor.cpu() for tensor in sums[1:])]
        finally:
            for tensor, values in zip(sums, before, strict=True):
                tensor.copy_(values)

    def _steps(self, count: int) -> None:
        for row in self._rows[:count].unbind():
            self._row = row
            self._step()

    def _step(self) -> None:
        layout, model, tables = self.layout, self.model, self.tables
        groups, examples = layout.chunks, layout.chunks * layout.size
        parts = [examples, examples, groups * layout.candidates]  # anchors, answers, candidates
        entities, relations = self._field(layout.entities, sum(parts)), self._field(layout.relations, examples)
        weights, signs = (self._floats(start, examples).view(groups, -1) for start in (layout.weights, layout.signs))
        if model.one_relation:
            relations = relations.view(groups, -1)[:, 0].contiguous()
        ids = {name: entities if name == ENTITIES else relations for name in model.widths()}
        rows = {name: gather(PlacedTable(tables.rows[name]), ids[name]) for name in ids}
        rows[ENTITIES] = self._dropped(rows[ENTITIES], entities, parts)
        with torch.enable_grad():
            leaves = [some.requires_grad_() for some in rows.values()]
            ends, answers, candidates = (part.view(groups, -1, model.dim) for part in rows[ENTITIES].split(parts))
            others = {name: some.view(groups, -1, some.shape[1]) for name, some in rows.items() if name != ENTITIES}
            queries = Queries.of(model, ends, others, signs)
            scores = queries.paired(answers), queries.against(candidates)
        bonuses = self._floats(layout.bonuses, parts[2])
        positives, negatives = (some.detach().contiguous() for some in scores)
        _, answer_ids, candidate_ids = entities.split(parts)
        slopes = loss_gradients(
            positives, negatives, answer_ids, candidate_ids, bonuses, weights, self._loss_config, self.loss
        )
        updates = []  # All that takes memory comes first, so that running out of it leaves no step half taken.
        for number, (name, gradient) in enumerate(zip(ids, torch.autograd.grad(scores, leaves, slopes), strict=True)):
            if name == ENTITIES:
                gradient, uses = self._dropped(gradient, entities, parts), self._floats(layout.entity_uses, sum(parts))
            else:
                uses = weights.sum(1) if model.one_relation else weights.reshape(-1).clone()
            state = tables.rows[name], tables.accumulators[name], self._slots[name], ids[name]
            lr, penalty = self._floats(layout.rates + number, 1), model.update_of(name)[1:]
            updates.append((*state, gradient.contiguous(), uses, lr, penalty, self.loss))
        for update in updates:
            adagrad(*update)

    def _dropped(self, rows: Tensor, entities: Tensor, parts: list[int]) -> Tensor:
        if not (dropout := self.model.settings.dropout):
            return rows
        keys = self._field(self.layout.keys, 2 * self.layout.chunks).view(torch.int64)
        pieces = zip(rows.contiguous().split(parts), entities.split(parts), strict=True)
        return torch.cat([activate(some, None, None, False, dropout, keys, ids) for some, ids in pieces])

    def _field(self, start: int, count: int) -> Tensor:
        return self._row[start : start + count]

    def _floats(self, start: int, count: int) -> Tensor:
        return self._field(start, count).view(torch.float32)
