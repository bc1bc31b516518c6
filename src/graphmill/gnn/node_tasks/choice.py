"""Which kind of node task suits a model, the way its graph is held, and the number of ranks."""

from graphmill.gnn.node_tasks.base import NodeTask
from graphmill.gnn.node_tasks.history import HistoryTask
from graphmill.gnn.node_tasks.partition import PartitionTask
from graphmill.gnn.node_tasks.partition_history import PartitionHistoryTask
from graphmill.gnn.node_tasks.split import SplitTask
from graphmill.gnn.settings import HISTORY_MODELS, Settings
from graphmill.runtime.remote.holdings import Holdings


def node_task_type(holdings: Holdings, settings: Settings) -> type[NodeTask]:
    if holdings.is_partition:
        return PartitionHistoryTask if settings.model in HISTORY_MODELS else PartitionTask
    if settings.model in HISTORY_MODELS:
        return HistoryTask
    return SplitTask if holdings.ranks.size > 1 and settings.is_classic else NodeTask
