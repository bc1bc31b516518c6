"""Node classification with a history. The ranks of a machine share one; machines send each other what they wrote."""

import numpy as np
import torch

from graphmill.gnn.mean_models import HistoryStack
from graphmill.gnn.node_task import NodeTask
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.tensors import Arrays
from graphmill.runtime.trace import Recorder
from graphmill.sampling import Batch
from graphmill.store.sharing import machine_team


class HistoryTask(NodeTask):
    """A step reads the history before the gradients are exchanged and writes it after, so no rank reads what another
    is writing. Two ranks that compute the same node's row get the same numbers, so the order of writes is of no
    account, and the history is that of one process."""

    stack: HistoryStack

    def join(self, ranks: Ranks, recorder: Recorder) -> None:
        super().join(ranks, recorder)
        with machine_team(ranks.rank, self._gather_numbers) as self._team:
            self.stack.prepare_with(self.graph, self._team)

    def extra_state(self) -> Arrays:
        return {f"history.{at + 1}": table for at, table in enumerate(self.stack.history)}

    def after_step(self, batch: Batch) -> None:
        if self._team.size == self.ranks.size:
            self.stack.update_history()
        else:
            for table, (nodes, rows) in zip(self.stack.history, self.stack.take_fresh_rows(), strict=True):
                nodes, rows = self._gather_rows(nodes, rows)
                mine = nodes % self._team.size == self._team.index
                table[nodes[mine]] = rows[mine]
        self._team.wait()

    def _gather_numbers(self, numbers: list[int]) -> list[list[int]]:
        table = np.zeros((self.ranks.size, len(numbers)), np.int64)
        table[self.ranks.rank] = numbers
        self.ranks.add_up(torch.from_numpy(table))
        return table.tolist()

    def _gather_rows(self, nodes: Array, rows: Array) -> tuple[Array, Array]:
        """Those of every rank, one after another."""
        ends = np.cumsum(self._gather_numbers([len(nodes)]))
        mine = slice(ends[self.ranks.rank] - len(nodes), ends[self.ranks.rank])
        all_nodes, all_rows = np.zeros(ends[-1], np.int64), np.zeros((ends[-1], rows.shape[1]), np.float32)
        all_nodes[mine], all_rows[mine] = nodes, rows
        for array in all_nodes, all_rows:
            self.ranks.add_up(torch.from_numpy(array))
        return all_nodes, all_rows
