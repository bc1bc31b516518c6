"""`-m hccl_sum`: the communication operations."""

from collections import defaultdict
from operator import itemgetter

import numpy as np

from graphmill.profile.exports.tables import Table
from graphmill.profile.readers.ascend import group_hash
from graphmill.profile.readers.capture import Capture
from graphmill.profile.recipes.recipe import Recipe
from graphmill.profile.recipes.statistics import STATS, extreme_ranks, stats_by_rank, stats_rows
from graphmill.profile.tables import Timings

_TYPE, _NAME, _GROUP = range(3)


class HcclSum(Recipe):
    needs = "a run of several ranks: Ascend profiles with export_type=db, or torch.profiler traces with NCCL or Gloo"

    def read(self, capture: Capture) -> Timings | None:
        calls = capture.collective_calls()
        return calls if calls.labels else None

    def tables(self, ranks: dict[int, Timings]) -> list[Table]:
        typed, named = (Timings.join(ranks.values(), field) for field in (_TYPE, _NAME))
        rank_of = np.repeat(list(ranks), [len(own.ns) for own in ranks.values()])
        per_rank = stats_by_rank(typed, rank_of)
        slowest = sorted(stats_rows(named), key=lambda row: -row[2])[: self.top_num]
        extremes = extreme_ranks(named, rank_of, [row[:1] for row in slowest])
        members = defaultdict(list)
        for rank, own in ranks.items():
            for group in set(map(itemgetter(_GROUP), own.labels)):
                members[group].append(str(rank))
        groups = [(group, group_hash(group)[-3:], ";".join(members[group])) for group in sorted(members)]
        top = [(*row, *found) for row, found in zip(slowest, extremes, strict=True)]
        return [
            Table("HcclAllRankStats", ["OpType", *STATS], stats_rows(typed), "all_stats.csv"),
            Table("HcclPerRankStats", ["OpType", *STATS, "Rank"], per_rank, "rank_stats.csv"),
            Table("HcclTopOpStats", ["OpName", *STATS, "MinRank", "MaxRank"], top, "top_op_stats.csv"),
            Table(
                "HcclGroupNameMap",
                ["GroupName", "GroupId", "Ranks"],
                sorted(groups, key=lambda row: row[1]),
                "group_name_map.csv",
            ),
        ]
