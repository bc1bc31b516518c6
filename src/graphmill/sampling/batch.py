"""What passes through the pipeline."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from numpy.typing import ArrayLike

from graphmill.sampling.block import Block


@dataclass(eq=False)
class Pairs:
    """Seeds that are pairs of nodes, as the ends of an edge are. Nodes are int64 numbers within their type."""

    edge_type: str
    source_type: str
    target_type: str
    sources: torch.Tensor  # [size]
    targets: torch.Tensor  # [size]
    times: torch.Tensor | None = None  # [size]
    negatives: torch.Tensor | None = None  # [size, count], or [1, count] if all pairs share them: of `target_type`
    # Sampling sets these: where each of the nodes above stands in the model's output for its type.
    source_rows: torch.Tensor | None = None
    target_rows: torch.Tensor | None = None
    negative_rows: torch.Tensor | None = None
    whole: Pairs | None = None  # what these were taken from

    def take(self, rows: ArrayLike) -> Pairs:
        """Some of the pairs, such as one rank's share. Sampling still keeps the edges of all of them out."""
        index, shared = torch.as_tensor(rows), self.negatives is None or len(self.negatives) != len(self.sources)
        return replace(
            self,
            sources=self.sources[index],
            targets=self.targets[index],
            times=None if self.times is None else self.times[index],
            negatives=self.negatives if shared or self.negatives is None else self.negatives[index],
            whole=self.whole or self,
        )

    def to(self, device: torch.device) -> Pairs:
        moved: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, torch.Tensor)}
        return replace(self, **moved)


@dataclass(eq=False)
class Batch:
    """What the stages have made so far. `batch[name]` holds fetched columns, and whatever a stage puts there.

    Attributes:
        seeds: The numbers of the nodes, or of the whole graphs, that the batch is for.
        blocks: A `Block` for each layer, the input layer's first.
        step: The batch's number, counted over all epochs.
        times: The seeds' times, if they were given any.
        pairs: In a pipeline of `pair_batches`, the pairs and their negatives.
    """

    seeds: torch.Tensor  # int64 [size]: node numbers. With pairs, sampling puts the source type's output nodes here.
    step: int  # Counts batches over all epochs. With `seed`, it decides every draw.
    seed: int
    blocks: list[Block] = field(default_factory=list)  # the input layer's first
    data: dict[str, Any] = field(default_factory=dict)
    node_type: str | None = None  # of the seeds, where the graph has several
    times: torch.Tensor | None = None  # of the seeds
    items: torch.Tensor | None = None  # int64 [size]: where the seeds or pairs stand among all that were given
    pairs: Pairs | None = None

    def __getitem__(self, name: str) -> Any:
        if name not in self.data:
            raise KeyError(f"the batch has no {name!r}: add .fetch({name!r}) to the pipeline")
        return self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = value

    def __contains__(self, name: str) -> bool:
        return name in self.data

    def to(self, device: str | torch.device, non_blocking: bool = False) -> Batch:
        """A batch with its tensors, blocks and features on `device`. This one stays as it is.

        On the CPU, features stay lazy. For a GPU they are gathered into pinned memory and sent without waiting,
        whatever `non_blocking` says. The pipeline's own `.to` is faster there, since it samples on the GPU.
        """
        from graphmill.kernels.gpu import resolve
        from graphmill.sampling.device.stages import move_stage

        moved = replace(self, data=dict(self.data))
        move_stage(resolve(device))(moved)
        return moved
