"""Node classification with a history. The ranks of a machine share one; machines send each other what they wrote."""

import numpy as np

from graphmill.models.gnn.control_variates import HistoryStack
from graphmill.sampling import Batch
from graphmill.store.sharing import machine_group
from graphmill.store.tensors import Arrays
from graphmill.tasks.supervised import NodeTask


class HistoryTask(NodeTask):
    """A step reads the history before the gradients are exchanged and writes it after, so no rank reads what another
    is writing. Two ranks that compute the same node's row get the same numbers, so the order of writes is of no
    account, and the history is that of one process."""

    stack: HistoryStack
    looks_ahead = True

    def start(self) -> None:
        with machine_group(self.ranks.rank, self.ranks.all_gather_equal) as self._team:
            self.stack.prepare_with(self.graph, self._team)

    def extra_state(self) -> Arrays:
        return {f"history.{at + 1}": table for at, table in enumerate(self.stack.history)}

    def after_step(self, batch: Batch) -> None:
        if self._team.size == self.ranks.size:
            self.stack.update_history()
        else:
            for table, fresh in zip(self.stack.history, self.stack.take_fresh_rows(), strict=True):
                nodes, rows = (np.concatenate(self.ranks.all_gather(part)) for part in fresh)
                mine = nodes % self._team.size == self._team.index
                table[nodes[mine]] = rows[mine]
        self._team.wait()
