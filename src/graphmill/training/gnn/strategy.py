"""Which kind of node task suits a model, the way its graph is held, and the number of ranks."""

from graphmill.settings.gnn import HISTORY_MODELS, Settings
from graphmill.sources.shard import LocalShard
from graphmill.strategies.gnn.control_variates import HistoryTask
from graphmill.strategies.gnn.partitioned_history import PartitionHistoryTask
from graphmill.strategies.gnn.partitioned_stack import PartitionTask
from graphmill.strategies.gnn.split_layers import SplitTask
from graphmill.tasks.supervised import NodeTask


def node_task_type(shard: LocalShard, settings: Settings) -> type[NodeTask]:
    if shard.is_partition:
        return PartitionHistoryTask if settings.model in HISTORY_MODELS else PartitionTask
    if settings.model in HISTORY_MODELS:
        return HistoryTask
    return SplitTask if shard.ranks.size > 1 and settings.is_classic else NodeTask
