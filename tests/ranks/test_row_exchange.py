"""Rows that travel a step ahead, or stay in a cache, have the values of one table that is updated step by step."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm
from graphmill.models.kge.scores.registry import build_model
from graphmill.runtime.embedding import EmbeddingTable, sum_by_id
from graphmill.runtime.ranks import run_job
from graphmill.runtime.ranks.coalescing import run_coalesced
from graphmill.runtime.shards import ShardedTable
from graphmill.runtime.signals import StopRequest
from graphmill.settings.kge import make_settings
from graphmill.sources.triples import KnowledgeGraph
from graphmill.strategies.kge import row_exchange, sharded
from graphmill.strategies.kge.row_exchange import RowExchange, hottest_remote_rows
from tests.triples import family_triples

COUNT, WIDTH, STEPS = 90, 50, 40


@dataclass
class Request:
    pass


def run_cases(ranks, _):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_exchange, "_FLUSH_BYTES", 2000)
        _rows_travel_while_a_step_is_computed(ranks)
        return {(apart, cached): _train(ranks, apart, cached) for apart in (False, True) for cached in (0, 10, COUNT)}


def _ids(step, rank, apart):
    """With repeats, and sometimes none. If `apart`, each rank has rows of its own, most of which others hold."""
    random = np.random.default_rng([step, rank])
    ids = (COUNT * random.random(random.integers(20) * (step % 7 != rank)) ** 2).astype(np.int64)
    return ids // 3 + rank * COUNT // 3 if apart else ids


def _train(ranks, apart, cached):
    """Returns the bytes that all ranks sent."""
    table = ShardedTable(ranks, (np.arange(COUNT) % ranks.size).astype(np.uint16), WIDTH, 0.1, None)
    plain = EmbeddingTable.create(COUNT, WIDTH, 0.1)
    for one in table, plain:
        one.randomize(np.uint64(1), 1.0)
    uses = np.bincount(np.concatenate([_ids(step, ranks.rank, apart) for step in range(STEPS)]), minlength=COUNT)
    exchange, sent = RowExchange(table, hottest_remote_rows(table, uses, cached)), np.array([-ranks.bytes_sent])
    run_coalesced(ranks, [exchange.during(_ids(0, ranks.rank, apart))])
    run_coalesced(ranks, [exchange.after(plain.rows[:0], 0)])
    for step in range(STEPS):
        ids = [_ids(step, rank, apart) for rank in range(ranks.size)]
        run_coalesced(ranks, [exchange.during(_ids(step + 1, ranks.rank, apart))])
        np.testing.assert_array_equal(exchange.rows, plain.rows[ids[ranks.rank]])
        gradients = [np.sin(plain.rows[own] + rank) for rank, own in enumerate(ids)]
        plain.update(*sum_by_id(ids, gradients), 1 / (1 + step))
        run_coalesced(ranks, [exchange.after(gradients[ranks.rank], 1 / (1 + step))])
        if step % 20 == 19:
            run_coalesced(ranks, [exchange.flush()])
            np.testing.assert_array_equal(table.rows, plain.rows[table.ids])
            np.testing.assert_array_equal(table.accumulators, plain.accumulators[table.ids])
    sent += ranks.bytes_sent
    ranks.all_reduce(sent)
    return int(sent[0])


def _rows_travel_while_a_step_is_computed(ranks):
    """Neither the computing nor the fetching may end before the other has begun."""
    graph = KnowledgeGraph(gm.from_triples(*family_triples(30)), ranks)
    model = build_model(make_settings({"dim": 8, "batch_size": 48, "chunk_size": 16, "negatives": 4}), None, None)
    trainer = sharded.ShardedTrainer(graph, sharded.sharded_embeddings(model, graph, None))
    trainer.embeddings.randomize()
    list(trainer.steps(0, 1, StopRequest()))
    both = threading.Barrier(2, timeout=60)
    for name in "_compute", "_look_ahead":
        setattr(trainer, name, lambda *given, work=getattr(trainer, name): (both.wait(), work(*given))[1])  # noqa: B008
    assert [advance.examples for advance in trainer.steps(1, 4, StopRequest())] == [48] * 3
    assert trainer.exchange_results()["overlapped_share"] > 0.2  # of a graph so small that most rows are in every step


@pytest.fixture(scope="module")
def sent():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        patch.setattr("graphmill.support.threads._chosen", None)
        return run_job(run_cases, Request(), procs=3, timeout=120)


def test_a_larger_cache_sends_less(sent):
    assert sent[False, COUNT] < sent[False, 10] < sent[False, 0]


def test_rows_that_one_rank_alone_uses_stay_with_it(sent):
    assert sent[True, COUNT] < 0.5 * sent[True, 0]
