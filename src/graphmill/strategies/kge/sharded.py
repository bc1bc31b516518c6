"""Training on several ranks. Each holds a share of every table, and on a partition only its own triples."""

from __future__ import annotations

import logging
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.models.kge.chunks import Chunk, ChunkSampler
from graphmill.models.kge.embeddings import Embeddings, learning_rate, parameter_tables, table_shapes
from graphmill.models.kge.gradients import Gradients, chunk_gradients, row_ids
from graphmill.models.kge.scores.base import ENTITIES, ScoreFunction
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.runtime.loop import StepTotals, Validation
from graphmill.runtime.ranks.coalescing import Exchanges, Message, run_coalesced
from graphmill.runtime.shards import ReplicatedTable, ShardedTable
from graphmill.runtime.signals import StopRequest
from graphmill.sources.triples import KnowledgeGraph
from graphmill.store.tensors import Arrays, ArraySource
from graphmill.strategies.kge.row_exchange import RowExchange, hottest_remote_rows
from graphmill.strategies.kge.trainer import KgeTrainer
from graphmill.support.threads import parallel_ranges, run_serially

CACHE_SHARE = 0.2  # The cache's default size, as a share of the rank's own rows.

log = logging.getLogger("graphmill")


def sharded_embeddings(model: ScoreFunction, graph: KnowledgeGraph, folder: Path | None) -> Embeddings:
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


class ShardedTrainer(KgeTrainer):
    """While a step is computed, a thread brings the next one's rows and returns the last one's gradients. On a whole
    store the ranks divide the chunks of one process's batch, and reach its deterministic weights bit for bit.

    Between steps some updates are still with the ranks that made them. `flush` brings them to the tables, and so does
    each method that reads those.
    """

    def __init__(self, graph: KnowledgeGraph, embeddings: Embeddings, cache: int | None = 0) -> None:
        """`cache` is in bytes, for this rank; None for the default."""
        super().__init__(graph, embeddings)
        self.ranks = ranks = graph.ranks
        numbers = range(self.chunks.per_step)
        self.numbers = numbers if graph.owners else numbers[ranks.local_slice(len(numbers))]
        if not graph.owners and len(numbers) < ranks.size:
            wanted = ranks.size * self.settings.chunk_size
            log.info(
                f"a batch has {len(numbers)} chunks, so some ranks only hold rows. Consider --batch-size {wanted}."
            )
        self.steps_per_epoch = max(ranks.all_gather_json(self.chunks.steps_per_epoch))
        self._exchanges = _row_exchanges(graph, embeddings, cache)
        self._ready: tuple[int, list[Chunk]] | None = None  # the step whose rows are here, and its chunks
        self._flushed = True
        self._sent = np.zeros(3, np.int64)  # steps, their bytes, and those of them that were sent beside the computing

    def _sampler(self) -> ChunkSampler:
        settings, ranks = self.settings, self.graph.ranks
        if self.graph.owners:
            seed = int(derive_key(settings.seed, ranks.rank)) >> 1
            settings = msgspec.structs.replace(settings, seed=seed, batch_size=-(-settings.batch_size // ranks.size))
        return ChunkSampler(self.graph, settings, self.model.one_relation)

    def compile(self) -> None:
        self._compute(self._begin(0))
        self._forget()

    def steps(self, first: int, last: int, request: StopRequest) -> Generator[StepTotals, None, None]:
        ranks, span = self.ranks, self.recorder.span
        chunks = self._ready[1] if self._ready and self._ready[0] == first else self._begin(first)
        # The two threads take turns at the collectives, so they need no channel each.
        with ThreadPoolExecutor(1, "graphmill-worker", initializer=run_serially) as worker:
            for step in range(first, last):
                with span("step", step=step) as facts:
                    before, coming = ranks.bytes_sent, worker.submit(self._look_ahead, step + 1)
                    with span("compute"):
                        found = self._compute(chunks)
                    own = sum(gradients.loss for gradients in found), sum(gradients.examples for gradients in found)
                    facts.update(examples=own[1])
                    with span("exchange") as exchange:
                        chunks, beside = coming.result(), ranks.bytes_sent - before
                        loss, examples, requests = self._end(found, self._lr_scale(step), [*own, bool(request.signal)])
                        exchange.update(bytes=ranks.bytes_sent - before - beside)
                self._sent += 1, ranks.bytes_sent - before, beside
                self.taken, self._ready, self._flushed = step + 1, (step + 1, chunks), False
                yield StepTotals(1, loss, int(examples), (request.signal or 15) if requests else 0)

    def flush(self) -> None:
        """A collective."""
        if not self._flushed:
            before = self.ranks.bytes_sent
            run_coalesced(self.ranks, [row_exchange.flush() for row_exchange in self._exchanges.values()])
            self._sent[1] += self.ranks.bytes_sent - before
        self._flushed = True

    def validate(self) -> Validation | None:
        if self.validation:
            self.flush()
        return super().validate()

    def weights(self) -> dict[str, ArraySource]:
        self.flush()
        return super().weights()

    def optimizer_state(self) -> dict[str, ArraySource]:
        self.flush()
        return super().optimizer_state()

    def load(self, weights: Arrays, optimizer_state: Arrays | None = None) -> None:
        self.flush()
        self._forget()
        super().load(weights, optimizer_state)

    def exchange_results(self) -> dict[str, Any]:
        rows = [
            (row_exchange.rows_from_cache, row_exchange.rows_from_others) for row_exchange in self._exchanges.values()
        ]
        totals = np.concatenate([self._sent, np.sum(rows, 0)])
        self.ranks.all_reduce(totals)
        steps, sent, beside, hits, misses = totals.tolist()
        return {
            "exchanged_bytes_per_step": sent * self.ranks.size / steps if steps else None,
            "overlapped_share": beside / sent if sent else None,
            "cache_hit_rate": hits / (hits + misses) if steps and hits + misses else None,
        }

    def _forget(self) -> None:
        self._ready = None
        for row_exchange in self._exchanges.values():
            row_exchange.forget()

    def _begin(self, step: int) -> list[Chunk]:
        """Fetch the rows of a step that does not follow on the last."""
        self.flush()
        self._forget()
        chunks = self._look_ahead(step)
        run_coalesced(
            self.ranks,
            [row_exchange.after(row_exchange.cache.rows[:0], 0) for row_exchange in self._exchanges.values()],
        )
        return chunks

    def _look_ahead(self, step: int) -> list[Chunk]:
        with self.recorder.span("fetch"):
            epoch, batch = divmod(step, self.steps_per_epoch)  # A rank with fewer triples than another has idle steps.
            numbers = self.numbers if batch < self.chunks.steps_per_epoch else []
            drawn = (self.chunks.draw(epoch * self.chunks.steps_per_epoch + batch, at) for at in numbers)
            chunks = list(filter(None, drawn))
            ids = [row_ids(self.model, chunk) for chunk in chunks]
            run_coalesced(
                self.ranks,
                [
                    row_exchange.during(_joined([one[name] for one in ids]))
                    for name, row_exchange in self._exchanges.items()
                ],
            )
        return chunks

    def _compute(self, chunks: list[Chunk]) -> list[Gradients]:
        rows: list[dict[str, Array]] = [{} for _ in chunks]
        for name, row_exchange in self._exchanges.items():
            ends = np.cumsum([len(row_ids(self.model, chunk)[name]) for chunk in chunks], dtype=int)
            for own, part in zip(rows, np.split(row_exchange.rows, ends), strict=False):
                own[name] = part
        found: dict[int, Gradients] = {}

        def compute(start: int, stop: int) -> None:
            for at in range(start, stop):
                found[at] = chunk_gradients(self.model, chunks[at], rows[at], self._scratches[at])

        parallel_ranges(compute, len(chunks), 1 if self.model.threaded else max(1, len(chunks)))
        return [found[at] for at in range(len(chunks))]

    def _end(self, found: list[Gradients], lr_scale: float, scalars: list[float]) -> list[float]:
        """Make the updates that the next step reads. Returns the sums of `scalars` over the ranks."""
        exchanges = [self._all_reduce(scalars)]
        for name, table in self.embeddings.tables.items():
            ids = _joined([gradients.ids[name] for gradients in found])
            rows = buffers.empty((len(ids), table.width))
            np.concatenate([rows[:0], *(gradients.rows[name] for gradients in found)], out=rows)
            if name in self._exchanges:
                exchanges.append(self._exchanges[name].after(rows, lr_scale))
            else:
                table.update(ids, rows, lr_scale)
        sums: list[float] = run_coalesced(self.ranks, exchanges)[0]
        return sums

    def _all_reduce(self, values: list[float]) -> Exchanges:
        everyone = np.arange(self.ranks.size)
        (received,) = yield [Message(np.tile(np.array(values, np.float64), (len(everyone), 1)), everyone, everyone)]
        return received.rows.sum(0).tolist()


def _joined(ids: list[Array]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *ids])


def _row_exchanges(graph: KnowledgeGraph, embeddings: Embeddings, cache: int | None) -> dict[str, RowExchange]:
    """Each table caches the same share of its rows: those that this rank's triples name most often."""
    tables = {name: table for name, table in embeddings.tables.items() if isinstance(table, ShardedTable)}
    whole = sum(4 * table.count * (table.width + 1) for table in tables.values())
    share = CACHE_SHARE / graph.ranks.size if cache is None else cache / whole
    entities, relations = np.zeros(graph.entities, np.int64), np.zeros(graph.relations, np.int64)
    for piece in graph.train.pieces() if share else ():
        for counts, ids in (entities, piece.heads), (entities, piece.tails), (relations, piece.relations):
            np.add.at(counts, ids, 1)
    row_exchange = {}
    for name, table in tables.items():
        uses = entities if name == ENTITIES else relations.repeat(table.count // graph.relations)
        row_exchange[name] = RowExchange(table, hottest_remote_rows(table, uses, int(share * table.count)))
    return row_exchange
