"""Which kind of node task suits a model, the way its graph is held, and the number of ranks."""

from graphmill.gnn.history_task import HistoryTask
from graphmill.gnn.node_task import NodeTask
from graphmill.gnn.partition_task import PartitionTask
from graphmill.gnn.settings import HISTORY_MODELS, Settings
from graphmill.runtime.remote.holdings import Holdings


def node_task_type(holdings: Holdings, settings: Settings) -> type[NodeTask]:
    if holdings.is_partition:
        return PartitionTask
    return HistoryTask if settings.model in HISTORY_MODELS else NodeTask
