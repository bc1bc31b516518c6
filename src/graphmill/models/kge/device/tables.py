"""The tables on the GPU. With `pinned-cuda`, the entities' rows stay in the host's table."""

from __future__ import annotations

import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.gpu.device import pin, upload
from graphmill.kernels.gpu.sparse import gather
from graphmill.kernels.gpu.tables import PlacedTable
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.modes import PINNED


class DeviceTables:
    def __init__(self, embeddings: Embeddings, hardware: Hardware, trains: bool) -> None:
        self.model, self.host, self.device = embeddings.model, embeddings.tables, hardware.device
        self._stays = ENTITIES if hardware.mode == PINNED else None
        self.rows = {name: upload(table.rows, self.device) for name, table in self.host.items() if name != self._stays}
        self.accumulators = {name: upload(table.accumulators, self.device) for name, table in self.host.items()}
        if trains and self._stays:  # Ranking reads each row once, so it copies them, from a run's file too.
            self.rows[ENTITIES] = pin(self.host[ENTITIES].rows)

    def take(self, name: str, ids: Array) -> Tensor:
        if name in self.rows:
            return gather(PlacedTable(self.rows[name]), upload(ids, self.device))
        return upload(self.host[name].gather(ids), self.device)

    def from_host(self) -> None:
        for placed, array in self._copies():
            placed.copy_(torch.from_numpy(array))

    def to_host(self) -> None:
        for placed, array in self._copies():
            torch.from_numpy(array).copy_(placed)

    def _copies(self) -> list[tuple[Tensor, Array]]:
        rows = [(self.rows[name], table.rows) for name, table in self.host.items() if name != self._stays]
        return rows + [(self.accumulators[name], table.accumulators) for name, table in self.host.items()]
