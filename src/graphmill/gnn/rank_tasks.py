"""Which kind of node task suits a model, the way its graph is held, and the number of ranks."""

from graphmill.gnn.history_task import HistoryTask
from graphmill.gnn.node_task import NodeTask
from graphmill.gnn.partition_history_task import PartitionHistoryTask
from graphmill.gnn.partition_task import PartitionTask
from graphmill.gnn.settings import HISTORY_MODELS, Settings
from graphmill.gnn.split_task import SplitTask
from graphmill.runtime.remote.holdings import Holdings


def node_task_type(holdings: Holdings, settings: Settings) -> type[NodeTask]:
    if holdings.is_partition:
        return PartitionHistoryTask if settings.model in HISTORY_MODELS else PartitionTask
    if settings.model in HISTORY_MODELS:
        return HistoryTask
    return SplitTask if holdings.ranks.size > 1 and settings.is_classic else NodeTask
