"""The ranks of triples on the GPU, which also finds the known answers. Always in fp32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.gpu.device import precision, release_memory, upload
from graphmill.kernels.gpu.scores import count_ahead
from graphmill.models.kge.device import memory
from graphmill.models.kge.device.scores import Queries
from graphmill.models.kge.device.tables import DeviceTables
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES
from graphmill.ranking.decoder import not_finite
from graphmill.runtime.hardware import GpuFailed, Hardware
from graphmill.runtime.ranks import Ranks
from graphmill.support.progress import progress
from graphmill.tasks.triples import TripleQueries

BLOCK = 2048  # queries
_SLAB_BLOCKS = 16  # They share one pass over the candidates, which may have to cross from the host.
_PIECE_PAIRS = 1 << 22

_Result = TypeVar("_Result")


class _Block(NamedTuple):
    queries: Queries
    answers: Tensor  # [Q, dim]: their rows
    hashes: Tensor  # [Q]: of those
    own: Tensor  # [Q]: the answers' ids
    keys: Tensor  # the different ones of the queries', ascending
    which: Tensor  # [Q]: each query's among those
    known: tuple[Tensor, Tensor]  # the part of `_known` for these keys. It is a view, and equal queries share it.
    counts: Tensor  # [Q]


class GpuRanker:
    """It places the tables on first use, and again in the next mode whenever the GPU runs out of memory."""

    trains = False

    def __init__(self, embeddings: Embeddings, hardware: Hardware) -> None:
        self.embeddings, self.hardware = embeddings, hardware
        self.tables: DeviceTables | None = None

    @property
    def mode(self) -> str:
        return self.hardware.mode

    def ranks(self, ranking: TripleQueries, show: bool) -> Array | None:
        return self.attempt(lambda tables: _ranks(tables, ranking, show))

    def attempt(self, work: Callable[[DeviceTables], _Result]) -> _Result | None:
        """None once it is the CPU's turn. The host's tables are then up to date."""
        while self.hardware.on_gpu:
            try:
                with self.hardware.together(Ranks(), starting=self.tables is None), self.hardware.in_use():
                    self.tables = self.tables or DeviceTables(self.embeddings, self.hardware, self.trains)
                    return work(self.tables)
            except GpuFailed as failure:
                self.hardware = self.hardware.step_down(str(failure))
            self.release()
            release_memory()
        return None

    def release(self) -> None:
        self.tables = None


def _ranks(tables: DeviceTables, ranking: TripleQueries, show: bool) -> Array:
    ids, width = ranking.candidates, tables.model.dim
    counts, known = torch.zeros(len(ranking.keys), dtype=torch.int64, device=tables.device), _known(tables, ranking)
    spans = list(_spans(tables, ranking))
    tile = max(1, memory.RANKING_FLOATS // max(BLOCK, width))
    with precision("fp32"), progress("ranking", len(counts) if show else 0) as advance:
        for slab in (spans[start : start + _SLAB_BLOCKS] for start in range(0, len(spans), _SLAB_BLOCKS)):
            blocks = [_block(tables, ranking, span, known, counts[span]) for span in slab]
            total = ranking.graph.entities if ids is None else len(ids)
            for start in range(0, total, tile):
                some = np.arange(start, min(total, start + tile)) if ids is None else ids[start : start + tile]
                rows, numbers = tables.take(ENTITIES, some), upload(some.astype(np.int64), tables.device)
                hashes = _row_hashes(rows)
                for block in blocks:
                    _count(block, rows, numbers, hashes)
            advance(slab[-1].stop - slab[0].start)
    twice_ahead: Array = counts.cpu().numpy()
    if (twice_ahead < 0).any():  # The kernel's mark for a score that is not finite.
        raise not_finite()
    return 1 + twice_ahead / 2


def _count(block: _Block, rows: Tensor, ids: Tensor, hashes: Tensor) -> None:
    scores = block.queries.against(torch.cat([rows, block.answers])[None])[0]  # The answers' by the very same product.
    is_known = torch.zeros((len(block.keys), len(ids) + 1), dtype=torch.bool, device=ids.device)
    for keys, entities in zip(*(part.split(_PIECE_PAIRS) for part in block.known), strict=True):
        columns = torch.searchsorted(ids, entities.long()).clamp(max=len(ids) - 1)
        columns = torch.where(ids.index_select(0, columns) == entities, columns, len(ids))  # Others miss this tile.
        is_known.view(-1).index_fill_(0, torch.searchsorted(block.keys, keys) * (len(ids) + 1) + columns, True)
    struck = is_known[:, :-1].index_select(0, block.which) | (block.own[:, None] == ids)
    scores[:, : len(ids)].masked_fill_(struck, -torch.inf)
    count_ahead(scores, torch.cat([hashes, block.hashes]), block.counts)


def _row_hashes(rows: Tensor) -> Tensor:
    """A hash of each row. A library may round equal rows' products differently, by their places in the matrix."""
    factors = np.random.default_rng(0).integers(2**63, size=rows.shape[1]) | 1
    return (rows.view(torch.int32) * upload(factors, rows.device)).sum(1)


def _spans(tables: DeviceTables, ranking: TripleQueries) -> Iterator[slice]:
    directed, size = ranking.keys // ranking.graph.entities, min(BLOCK, memory.RANKING_FLOATS // 16 // tables.model.dim)
    changes = (np.flatnonzero(np.diff(directed)) + 1).tolist() if tables.model.one_relation else []
    for first, last in pairwise([0, *changes, len(directed)]):
        yield from (slice(start, min(last, start + size)) for start in range(first, last, size))


def _block(
    tables: DeviceTables, ranking: TripleQueries, span: slice, known: tuple[Tensor, Tensor], counts: Tensor
) -> _Block:
    model, device, (known_keys, known_answers) = tables.model, tables.device, known
    directed, anchors = np.divmod(ranking.keys[span], ranking.graph.entities)
    reciprocal = model.settings.reciprocal
    relations = (directed if reciprocal else directed >> 1)[: 1 if model.one_relation else None]
    rows = {name: tables.take(name, relations)[None] for name in model.widths() if name != ENTITIES}
    signs = upload((1 - 2 * (directed & (not reciprocal))).astype(np.float32), device)
    queries = Queries.of(model, tables.take(ENTITIES, anchors)[None], rows, signs[None])

    keys, which = (upload(part, device) for part in np.unique(ranking.keys[span], return_inverse=True))
    first, last = torch.searchsorted(known_keys, torch.stack([keys[0], keys[-1] + 1])).tolist()
    answers, own = tables.take(ENTITIES, ranking.answers[span]), upload(ranking.answers[span], device)
    part = known_keys[first:last], known_answers[first:last]
    return _Block(queries, answers, _row_hashes(answers), own, keys, which, part, counts)


def _known(tables: DeviceTables, ranking: TripleQueries) -> tuple[Tensor, Tensor]:
    """The key of a query for each of its answers, ascending, and those answers."""
    wanted, entities = upload(ranking.keys, tables.device), ranking.graph.entities
    keys, answers = [wanted[:0]], [wanted[:0]]
    splits = ranking.graph.known(ranking.with_test) if ranking.filtered and len(wanted) else ()
    for piece in (piece for split in splits for piece in split.pieces()):
        heads, relations, tails = (
            upload(ids, tables.device).long() for ids in (piece.heads, piece.relations, piece.tails)
        )
        for asks_head, anchors, others in (0, heads, tails), (1, tails, heads):
            found = (2 * relations + asks_head) * entities + anchors
            hits = wanted.index_select(0, torch.searchsorted(wanted, found).clamp(max=len(wanted) - 1)) == found
            keys.append(found.masked_select(hits))
            answers.append(others.masked_select(hits))
    ascending, order = torch.cat(keys).sort()
    return ascending, torch.cat(answers).index_select(0, order)
