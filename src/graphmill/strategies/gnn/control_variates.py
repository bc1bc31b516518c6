"""Control variates on a whole graph. The ranks of a machine share one history; machines send each other their rows."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from graphmill.models.gnn.control_variates import HistoryStack
from graphmill.sampling import Batch, Batches
from graphmill.store.sharing import machine_group
from graphmill.strategies.gnn.data_parallel import DataParallel


class SharedHistory(DataParallel):
    """A step reads the history before the gradients are exchanged and writes it after, so no rank reads what another
    is writing. Two ranks that compute the same node's row get the same numbers, so the order of writes is of no
    account, and the history is that of one process."""

    looks_ahead = needs_every_rank = True

    def start(self, seeds: Callable[[int], Batches]) -> None:
        super().start(seeds)
        self._stack = cast(HistoryStack, self.model.module)
        with machine_group(self.ranks.rank, self.ranks.all_gather_equal) as self._group:
            self._stack.prepare_with(self.source.graph, self._group)

    def optimizer_state(self) -> dict[str, Any]:
        return {f"history.{at + 1}": table for at, table in enumerate(self._stack.history)}

    def after_step(self, batch: Batch) -> None:
        if self._group.size == self.ranks.size:
            self._stack.update_history()
        else:
            for table, fresh in zip(self._stack.history, self._stack.take_fresh_rows(), strict=True):
                nodes, rows = (np.concatenate(self.ranks.all_gather(part)) for part in fresh)
                mine = nodes % self._group.size == self._group.index
                table[nodes[mine]] = rows[mine]
        self._group.wait()
