"""A step as one CUDA graph. It is the CPU's deterministic step: all chunks see the same weights, and each row then
takes one step of Adagrad for the sum of its gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from graphmill.kernels.cpu.embedding.packing import Layout
from graphmill.kernels.gpu.activation import activate
from graphmill.kernels.gpu.device import CudaGraphs
from graphmill.kernels.gpu.embedding import adagrad
from graphmill.kernels.gpu.sampling import free_slots
from graphmill.kernels.gpu.scores import LOSS_PLACES, LossConfig, loss_gradients
from graphmill.kernels.gpu.sparse import gather
from graphmill.kernels.gpu.tables import PlacedTable
from graphmill.models.kge.device.scores import Queries
from graphmill.models.kge.device.tables import DeviceTables
from graphmill.models.kge.scores.base import ENTITIES


class CapturedStep:
    def __init__(self, tables: DeviceTables, layout: Layout) -> None:
        self.tables, self.layout, self.model, device = tables, layout, tables.model, tables.device
        self.loss = torch.zeros(LOSS_PLACES.value, dtype=torch.float64, device=device)
        self._row = torch.zeros(layout.words, dtype=torch.int32, device=device)
        self._row[layout.entities : layout.entity_uses].fill_(-1)  # All is padding, so the warm-up changes nothing.
        self._slots = {name: free_slots(len(rows), device) for name, rows in tables.rows.items()}
        settings = self.model.settings
        kinds = settings.loss == "softmax", settings.loss in ("margin", "hinge")
        pairwise = settings.loss in ("margin", "pairwise_logistic")
        self._loss_config = LossConfig(
            *kinds, pairwise, *map(float, (settings.margin, self.model.gamma, settings.temperature))
        )
        graphs = CudaGraphs(device)
        graphs.warm_up(self._work)
        self._replay = graphs.capture(self._work)[0]

    def take(self, rows: Tensor) -> None:
        """A step for each packed row. Their losses are added to `loss`."""
        for row in rows.to(self.tables.device, non_blocking=True).unbind():
            self._row.copy_(row)
            self._replay()

    def _work(self) -> None:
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
        for number, (name, gradient) in enumerate(zip(ids, torch.autograd.grad(scores, leaves, slopes), strict=True)):
            if name == ENTITIES:
                gradient, uses = self._dropped(gradient, entities, parts), self._floats(layout.entity_uses, sum(parts))
            else:
                uses = weights.sum(1) if model.one_relation else weights.reshape(-1).clone()
            penalty = model.update_of(name)[1:]
            state = tables.rows[name], tables.accumulators[name], self._slots[name], ids[name]
            adagrad(*state, gradient.contiguous(), uses, self._floats(layout.rates + number, 1), penalty, self.loss)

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
