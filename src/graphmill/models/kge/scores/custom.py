"""A user's own score function, in plain PyTorch.

It is called as `score(head, relation, tail)` with tensors whose leading dimensions broadcast, and reduces the last
one. If it is a module, its own parameters are trained and saved too.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.losses import Loss
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS, EncodedQueries, QueryRows, ScoreFunction
from graphmill.ranking.candidates import Tile
from graphmill.ranking.scratch import Scratch
from graphmill.settings.kge import KgeSettings
from graphmill.support.errors import InputError, suggest
from graphmill.support.threads import sync_torch_threads

_BROADCAST_FLOATS = 1 << 21  # The most that queries x candidates x width comes to in one call, for one query or more.

sync_torch_threads()


class Custom(ScoreFunction):
    fused = threaded = False  # PyTorch has threads of its own, and a module has state.

    def __init__(self, settings: KgeSettings, score: Callable[..., Any] | str) -> None:
        super().__init__(settings)
        with _seeded(settings.seed):
            function = _import(score) if isinstance(score, str) else score
            try:
                self.function = function() if isinstance(function, type) else function
            except TypeError as error:
                raise InputError(
                    f"{function.__name__} cannot be built by itself: {error}. Name an instance of it."
                ) from error
        self.module = self.function if isinstance(self.function, torch.nn.Module) else torch.nn.Module()
        self.weights = {f"score.{name}": weight for name, weight in self.module.named_parameters() if weight.numel()}
        tensors = self.weights | {f"score.{name}": kept for name, kept in self.module.named_buffers() if kept.numel()}
        self._arrays = {
            name: tensor.detach().numpy().reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
            for name, tensor in tensors.items()
            if tensor.dtype == torch.float32 and tensor.is_contiguous() and tensor.device.type == "cpu"
        }
        if unusable := self.weights.keys() - self._arrays.keys():
            raise InputError(f"the parameter {min(unusable)} must be a contiguous float32 tensor on the CPU.")

    def widths(self) -> dict[str, int]:
        return {ENTITIES: self.dim, RELATIONS: self.settings.relation_dim or self.dim}

    def parameters(self) -> dict[str, Array]:
        return self._arrays

    def probe(self) -> list[float]:
        if self._arrays:  # They change in training.
            return []
        self.module.eval()
        widths = self.dim, self.widths()[RELATIONS], self.dim
        waves = (torch.arange(4.0 * width).mul(at).sin().reshape(4, 1, width) for at, width in enumerate(widths, 1))
        with _seeded(0), torch.no_grad():
            head, relation, tail = waves
            return list(self.call(head, relation, tail, False).nan_to_num().flatten().tolist())

    def encode(self, inputs: QueryRows, scratch: Scratch) -> EncodedQueries:
        self.module.eval()
        ends, relations = inputs.rows[ENTITIES], inputs.rows[RELATIONS][inputs.slots]
        return _TorchQueries(self, torch.from_numpy(ends), torch.from_numpy(relations), inputs.asks_head)

    def gradients(self, inputs: QueryRows, loss: Loss, d: dict[str, Array], scratch: Scratch) -> float:
        self.module.train()
        count, width = len(inputs.slots), len(loss.chunk.bonuses)
        leaves = {name: torch.from_numpy(inputs.rows[name]).requires_grad_() for name in self.widths()} | self.weights
        entities, total = leaves[ENTITIES], 0.0
        for gradient in d.values():
            gradient.fill(0)
        with _seeded(int(loss.chunk.key)), torch.enable_grad():
            for queries, asks_head in self.groups(inputs.asks_head, width):
                ends, relations = entities[inputs.ends[queries], None], leaves[RELATIONS][inputs.slots[queries], None]
                positives = self.call(ends, relations, entities[inputs.ends[queries + count], None], asks_head)
                negatives = self.call(ends, relations, entities[inputs.ends[-width:]][None], asks_head)
                scores, d_scores = (scratch.scores(name, len(queries), width) for name in ("scores", "d scores"))
                scores[:, :width], d_positives = negatives.detach().numpy(), np.empty(len(queries), np.float32)
                total += loss(positives.detach().numpy()[:, 0].copy(), scores, d_positives, d_scores, queries)
                seeds = torch.from_numpy(d_positives[:, None]), torch.from_numpy(d_scores[:, :width])
                wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
                found = torch.autograd.grad([positives, negatives], [*wanted.values()], seeds, allow_unused=True)
                for name, tensor in zip(wanted, found, strict=True):
                    if tensor is not None:
                        d[name] += tensor.numpy().reshape(d[name].shape)
        return total

    def groups(self, asks_head: Array, candidates: int) -> Iterator[tuple[Array, bool]]:
        """Queries that ask for the same end, few enough for one call."""
        size = max(1, _BROADCAST_FLOATS // (candidates * self.dim))
        for side in (False, True):
            queries = np.flatnonzero(asks_head == side)
            yield from ((queries[start : start + size], side) for start in range(0, len(queries), size))

    def call(self, ends: torch.Tensor, relations: torch.Tensor, others: torch.Tensor, asks_head: bool) -> torch.Tensor:
        """[Q, 1, dim], [Q, 1, relation_dim] and [1 or Q, K, dim] to [Q, K]."""
        operands = (others, relations, ends) if asks_head else (ends, relations, others)
        shapes, wanted = ", ".join(str(list(operand.shape)) for operand in operands), (len(ends), others.shape[1])
        try:
            scores = self.function(*operands)
        except Exception as error:
            raise InputError(
                f"the score function failed on tensors of {shapes}: {type(error).__name__}: {error}"
            ) from error
        if not isinstance(scores, torch.Tensor) or scores.shape != wanted:
            got = list(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
            raise InputError(
                f"the score function made {got} of tensors of {shapes}, and should make {list(wanted)}. "
                "Let the leading dimensions broadcast, and reduce the last one, as in `(h * r * t).sum(-1)`."
            )
        if torch.is_grad_enabled() and not scores.requires_grad:
            raise InputError(
                "the score function's result has no gradient. Compute it with PyTorch, from its arguments."
            )
        return scores.float()


@dataclass(frozen=True)
class _TorchQueries:
    model: Custom
    ends: torch.Tensor
    relations: torch.Tensor
    asks_head: Array

    def scores(self, tile: Tile, out: Array, scratch: Scratch) -> None:
        others = torch.tensor(tile.rows)[None]
        for queries, asks_head in self.model.groups(self.asks_head, len(tile.ids)):
            out[queries, : len(tile.ids)] = self._call(queries, others, asks_head)

    def pair_scores(self, rows: Array, scratch: Scratch) -> Array:
        out = np.empty(len(rows), np.float32)
        for queries, asks_head in self.model.groups(self.asks_head, 1):
            out[queries] = self._call(queries, torch.from_numpy(rows[queries, None]), asks_head)[:, 0]
        return out

    def _call(self, queries: Array, others: torch.Tensor, asks_head: bool) -> Array:
        with torch.no_grad():
            return self.model.call(self.ends[queries, None], self.relations[queries, None], others, asks_head).numpy()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed % 2**63)
        yield


def _import(name: str) -> Any:
    """`file.py:name` or `module:name`, as the user gave it. What a run recorded is never imported."""
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise InputError(f"{name!r} names no score function. Write it as file.py:function or module:function.")
    try:
        spec = importlib.util.spec_from_file_location(f"_score_{Path(place).stem}", place)
        if spec and spec.loader:
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(place)
    except Exception as error:
        raise InputError(f"{place}: cannot be imported: {type(error).__name__}: {error}") from error
    if not callable(getattr(module, attribute, None)):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{place}: has no function {attribute!r}. {suggest(attribute, functions)}")
    return getattr(module, attribute)
