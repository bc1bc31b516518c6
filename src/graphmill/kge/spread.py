"""Training on several ranks. Each holds a share of every table, and on a partition only its own triples."""

from __future__ import annotations

import logging
import math
from collections.abc import Generator
from pathlib import Path

import msgspec
import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.kge.chunks import Chunks
from graphmill.kge.embeddings import Embeddings, learning_rate, parameter_tables, table_shapes
from graphmill.kge.gradients import Gradients, chunk_gradients, row_ids
from graphmill.kge.models import ENTITIES, Model
from graphmill.kge.scratch import Scratch
from graphmill.kge.task import KgeTask
from graphmill.kge.triples import KnowledgeGraph
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.runtime.loop import Advance
from graphmill.runtime.shards import ReplicatedTable, ShardedTable
from graphmill.runtime.signals import StopRequest
from graphmill.support.threads import parallel_ranges

log = logging.getLogger("graphmill")


def sharded_embeddings(model: Model, graph: KnowledgeGraph, folder: Path | None) -> Embeddings:
    """Rows go where the partition put their entity or relation, or without one to each rank in turn."""
    ranks, tables = graph.ranks, dict[str, EmbeddingTable]()
    for name, (count, width) in table_shapes(model, graph.entities, graph.relations).items():
        if graph.owners:
            owners = graph.owners[0] if name == ENTITIES else graph.owners[1].repeat(count // graph.relations)
        else:
            owners = np.resize(np.arange(ranks.size, dtype=np.uint16), count)
        tables[name] = ShardedTable(ranks, owners, width, learning_rate(model, name), folder)
    return Embeddings(
        model, tables | {name: ReplicatedTable(ranks, own) for name, own in parameter_tables(model).items()}
    )


class SpreadTask(KgeTask):
    """A step fetches its rows in one exchange for each table, and returns their gradients in another. On a whole
    store the ranks divide the chunks of one process's batch, and reach its deterministic weights bit for bit."""

    def __init__(self, graph: KnowledgeGraph, embeddings: Embeddings) -> None:
        super().__init__(graph, embeddings)
        self.ranks = ranks = graph.ranks
        numbers = range(self.chunks.per_step)
        self.numbers = numbers if graph.owners else numbers[ranks.share(len(numbers))]
        if not graph.owners and len(numbers) < ranks.size:
            wanted = ranks.size * self.settings.chunk_size
            log.warning(
                f"a batch has {len(numbers)} chunks, so some ranks only hold rows. Consider --batch-size {wanted}."
            )
        self.steps_per_epoch = max(ranks.all_gather_json(self.chunks.steps_per_epoch))
        self._scratch, self._scratches = Scratch(), [Scratch() for _ in self.numbers]

    def _plan(self) -> Chunks:
        settings, ranks = self.settings, self.graph.ranks
        if self.graph.owners:
            seed = int(derive_key(settings.seed, ranks.rank)) >> 1
            settings = msgspec.structs.replace(settings, seed=seed, batch_size=-(-settings.batch_size // ranks.size))
        return Chunks(self.graph, settings, self.model.one_relation)

    def compile(self) -> None:
        self._compute(0)

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[Advance, None, None]:
        span = self.recorder.span
        for step in range(first, last):
            with span("step", step=step) as facts:
                found = self._compute(step)
                own = sum(gradients.loss for gradients in found), sum(gradients.examples for gradients in found)
                facts.update(examples=own[1])
                totals = np.array([*own, bool(request.signal)], np.float64)
                with span("exchange") as exchange:
                    sent = self.ranks.bytes_sent
                    self.ranks.add_up(totals)
                    if math.isfinite(totals[0]):
                        self._return(found, self._pace(step))
                    exchange.update(bytes=self.ranks.bytes_sent - sent)
            self.taken = step + 1
            yield Advance(1, float(totals[0]), int(totals[1]), (request.signal or 15) if totals[2] else 0)

    def _compute(self, step: int) -> list[Gradients]:
        epoch, batch = divmod(step, self.steps_per_epoch)  # A rank with fewer triples than another has idle steps.
        numbers = self.numbers if batch < self.chunks.steps_per_epoch else []
        chunks = list(
            filter(None, (self.chunks.draw(epoch * self.chunks.steps_per_epoch + batch, at) for at in numbers))
        )
        rows: list[dict[str, Array]] = [{} for _ in chunks]
        with self.recorder.span("exchange") as exchange:
            sent = self.ranks.bytes_sent
            for name in self.model.widths():
                table, ids = self.embeddings.tables[name], [row_ids(self.model, chunk)[name] for chunk in chunks]
                out = self._scratch.array(name, sum(map(len, ids)), table.width)
                fetched = table.gather(np.concatenate([np.empty(0, np.int64), *ids]), out)
                for own, part in zip(rows, np.split(fetched, np.cumsum([*map(len, ids)], dtype=int)), strict=False):
                    own[name] = part
            exchange.update(bytes=self.ranks.bytes_sent - sent)
        found: dict[int, Gradients] = {}

        def compute(start: int, stop: int) -> None:
            for at in range(start, stop):
                found[at] = chunk_gradients(self.model, chunks[at], rows[at], self._scratches[at])

        with self.recorder.span("compute"):
            parallel_ranges(compute, len(chunks), 1 if self.model.threaded else max(1, len(chunks)))
        return [found[at] for at in range(len(chunks))]

    def _return(self, found: list[Gradients], pace: float) -> None:
        for name, table in self.embeddings.tables.items():
            ids = np.concatenate([np.empty(0, np.int64), *(gradients.ids[name] for gradients in found)])
            rows = self._scratch.array(name, len(ids), table.width)
            table.update(
                ids, np.concatenate([rows[:0], *(gradients.rows[name] for gradients in found)], out=rows), pace
            )
