"""How the ranks relate: communication groups, pipeline stages, and links between global ranks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from graphmill.profile.readers.capture import MAX_RANK
from graphmill.profile.tables import Group, Link, Overview


class Topology:
    def __init__(self, overviews: dict[int, Overview]) -> None:
        self._overviews = overviews
        self.highest_local_rank = 0  # A link shows that its far end exists, even where nothing else does.
        self.declared: dict[str, Group] = defaultdict(Group)
        self.reporting: dict[tuple[bool, str], list[int]] = defaultdict(list)  # (is p2p, group) -> ranks that use it
        for rank, view in overviews.items():
            self.declared.update(view.groups)
            used = set(zip(view.collectives.p2p.tolist(), view.collectives.group, strict=True))
            self.highest_local_rank = max([self.highest_local_rank, *(x.dst for x in view.links if x.dst < MAX_RANK)])
            for key in sorted(used | {(link.p2p, link.group) for link in view.links}):
                self.reporting[key].append(rank)
        self.parallel_sizes: dict[str, Any] = next(
            (v.parallel_sizes for v in overviews.values() if v.parallel_sizes), {}
        )

    def members(self, p2p: bool, group: str) -> Sequence[int]:
        return self.declared[group].ranks or self.reporting[p2p, group]

    @cached_property
    def links(self) -> list[Link]:
        """The matrix rows between global ranks, equal ones summed. A link to an unknown rank is dropped."""
        global_rank: dict[str, dict[int, int]] = defaultdict(dict)
        for name, group in self.declared.items():
            global_rank[name] = dict(enumerate(group.ranks))
        for rank, view in self._overviews.items():
            for link in view.links:
                if link.src == link.dst:  # Only a rank itself reports its copies to itself.
                    global_rank[link.group].setdefault(link.src, rank)
        mapped = []
        for view in self._overviews.values():
            for link in view.links:
                ranks = global_rank[link.group]
                if link.src in ranks and link.dst in ranks:
                    link.src, link.dst = ranks[link.src], ranks[link.dst]
                    mapped.append(link)
            view.links = []  # Moved, not copied.
        return summed(mapped)

    def stages(self, guess: bool = False) -> list[list[int]]:
        """Pipeline stages, found as msprof-analyze finds them. With `guess`, undeclared p2p groups count too."""
        pipes = [
            self.members(p2p, name)
            for p2p, name in self.reporting
            if p2p and (_is_pipeline(self.declared[name]) or (guess and not self.declared[name].id))
        ]
        pipeline_of = {rank: index for index, pipeline in enumerate(_unite(pipes)) for rank in pipeline}
        within_stage = []
        for ranks in (self.members(p2p, name) for p2p, name in self.reporting if not p2p):
            pipelines = [pipeline_of[rank] for rank in ranks if rank in pipeline_of]
            if pipes and len(pipelines) == len(set(pipelines)):
                within_stage.append(ranks)
        return _unite(within_stage)

    def parallel_index(self, rank: int) -> tuple[int, int, int] | None:
        """A rank's data, pipeline and tensor parallel index in Megatron's layout, if the sizes are known and fit."""
        names = "data_parallel_size", "pipeline_model_parallel_size", "tensor_model_parallel_size", "world_size"
        sizes = [self.parallel_sizes.get(name) or 1 for name in names]
        if not self.parallel_sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
            return None
        data, pipeline, tensor, world = sizes
        if world != data * pipeline * tensor or rank >= world:
            return None
        return rank // tensor % data, rank // (tensor * data), rank % tensor

    @cached_property
    def role(self) -> dict[int, int]:
        """Ranks with the same number do the same work, so they may be compared: those of one pipeline stage."""
        ranks = list(self._overviews)
        if all(indices := [self.parallel_index(rank) for rank in ranks]):
            return {rank: index[1] for rank, index in zip(ranks, indices, strict=True) if index}
        role = {rank: index for index, stage in enumerate(self.stages(guess=True)) for rank in stage}
        for group in filter(_is_pipeline, self.declared.values()):
            role |= {rank: index for index, rank in enumerate(group.ranks)}
        return {rank: role.get(rank, 0) for rank in ranks}


def summed(links: Iterable[Link]) -> list[Link]:
    """Add up the rows of one step, operation, group and link, into the first of them."""
    merged: dict[tuple[str, str, str, int, int], Link] = {}
    for link in links:
        first = merged.setdefault((link.step, link.op, link.group, link.src, link.dst), link)
        if first is not link:
            first.megabytes += link.megabytes
            first.milliseconds += link.milliseconds
    return list(merged.values())


def _is_pipeline(group: Group) -> bool:
    return group.label.lower().startswith(("pp", "pipeline", "mesh_pp"))


def _unite(sets: Iterable[Sequence[int]]) -> list[list[int]]:
    """Merge the sets that share a rank."""
    parent: dict[int, int] = {}

    def root(rank: int) -> int:
        while parent.setdefault(rank, rank) != rank:
            parent[rank] = parent[parent[rank]]
            rank = parent[rank]
        return rank

    for ranks in sets:
        for rank in ranks:
            parent[root(rank)] = root(ranks[0])
    united = defaultdict(list)
    for rank in sorted(parent):
        united[root(rank)].append(rank)
    return list(united.values())
