"""Lock-free training of a model that is `fused`: entities' rows are read and changed where they lie in their table."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphmill.kernels.cpu.embedding.draws import Chunks
from graphmill.kernels.cpu.embedding.examples import backward_and_update, compose_queries
from graphmill.kernels.cpu.embedding.linking import link
from graphmill.kernels.cpu.embedding.rows import adagrad_rows, gather_rows, penalize_rows
from graphmill.kernels.cpu.embedding.step import Space, Stages, Table, Turning, take_chunks
from graphmill.kernels.cpu.embedding.turns import turn, turn_backward
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.losses import loss_kernel
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS
from graphmill.ranking.scratch import Scratch


class FusedSteps:
    """For chunks of at most so many `examples` and `candidates`. Any number of threads may call it at once."""

    def __init__(self, embeddings: Embeddings, examples: int, candidates: int) -> None:
        self._model = model = embeddings.model
        self._largest, self._local = (examples, candidates), threading.local()
        loss, form = loss_kernel(model.settings, model.gamma)
        forward, backward = model.passes
        stages = Stages(
            gather_rows, compose_queries, forward, loss, backward, backward_and_update, penalize_rows, adagrad_rows
        )
        self._kernels = [stages, Turning(turn, turn_backward) if model.angles else None]
        self._entities, relations = (
            Table((table := embeddings.tables[name]).rows, table.accumulators, model.update_of(name, table.lr))
            for name in (ENTITIES, RELATIONS)
        )
        self._origin = self._entities.rows.ctypes.data
        self._fixed = model.composition, model.measure.code, form, self._entities, relations
        self._take: Callable[..., float] = partial(vars(take_chunks)["py_func"], *self._kernels)
        self.linked = False

    def __call__(self, chunks: Chunks, lr_scales: Array, learns: bool = True) -> float:
        """The sum of their losses."""
        return self._take(*self._arguments(chunks, lr_scales, learns))

    def link(self, chunks: Chunks) -> None:
        """From now on the GIL is not taken between two kernels, which changes no result."""
        self._take, self.linked = link(take_chunks, self._kernels, *self._arguments(chunks, np.ones(1), False)), True

    def _arguments(self, chunks: Chunks, lr_scales: Array, learns: bool) -> tuple[Any, ...]:
        if not hasattr(self._local, "space"):
            self._local.space = self._space()
        addresses = chunks.entities * self._entities.rows.strides[0]
        addresses += self._origin
        return *self._fixed, self._local.space, chunks, addresses, lr_scales, learns

    def _space(self) -> Space:
        (examples, candidates), widths, scratch = self._largest, self._model.widths(), Scratch()
        width, ends = widths[ENTITIES], 2 * examples + candidates

        def pair(name: str, *shape: int) -> tuple[Array, Array]:
            return scratch.array(name, *shape), scratch.array(f"d {name}", *shape)

        relations, queries = pair("relations", examples, widths[RELATIONS]), pair("queries", examples, width)
        offered = pair("candidates", candidates, width)
        return Space(
            relations,
            pair("turns", examples, width) if self._model.angles else relations,
            queries,
            (*offered, frozen(offered[0])),
            pair("positives", examples),
            (scratch.scores("scores", *self._largest), scratch.scores("d scores", *self._largest)),
            scratch.array("d entities", ends, width),
            scratch.array("spare", 2, width),
            np.empty(ends, np.int64),
            scratch.work(queries[0], candidates),
        )
