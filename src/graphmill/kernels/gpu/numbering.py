"""Numbering rows by a sort, for keys that are too many to have a slot each, such as a node at a time."""

import torch
from torch import Tensor


def number_keys(
    targets: Tensor, neighbors: Tensor, room: int, overflowed: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `sampling.relabel`. It is plain PyTorch, but never waits, so it can be captured."""
    keys, count = torch.cat([targets, neighbors]), len(targets)
    ascending, order = keys.sort(stable=True)
    firsts = order.index_select(0, torch.searchsorted(ascending, neighbors))  # where each first stands in `keys`
    is_new = (firsts == torch.arange(count, len(keys), device=keys.device)) & (neighbors >= 0)
    numbers = torch.cat([torch.arange(count, device=keys.device), count - 1 + is_new.cumsum(0)])
    positions = numbers.index_select(0, firsts)
    fits, found = (neighbors >= 0) & (positions < count + room), is_new.sum(dtype=torch.int32)
    added = keys.new_full((room + 1,), -1).scatter(0, torch.where(is_new & fits, positions - count, room), neighbors)
    if overflowed is not None:
        overflowed.masked_fill_(found > room, 1)
    return torch.cat([targets, added[:room]]), torch.where(fits, positions, -1).int(), found
