"""Ranking under DGL-KE's flags, and its lines of metrics."""

import time
from typing import Any

import numpy as np

from graphmill.dglke.data import DataFiles
from graphmill.dglke.options import RankingOptions
from graphmill.dglke.saved import SavedModel
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.embeddings import Embeddings
from graphmill.runtime.hardware import HardwareRequest
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.strategies.kge.placement import place_ranking
from graphmill.tasks.metrics import RANK_METRICS, rank_metrics
from graphmill.tasks.triples import TripleQueries, sample, sample_entities, sample_triples

_SAMPLES = 16  # of candidates, each for a share of the triples. A single one would add its luck to every rank.
_BOTH = slice(None)
_OWN_ENDS = 2  # A stream of draws


class SplitEvaluator:
    """A split, ready to be ranked any number of times."""

    def __init__(self, graph: KnowledgeGraph, split: str, options: RankingOptions, seed: int) -> None:
        whole, filtered = graph.split(split), not options.no_eval_filter
        self.triples = triples = sample_triples(whole, max(1, int(len(whole) * options.eval_percent)), seed)
        size = options.neg_sample_size_eval
        if not 0 < size < graph.entities:
            self._parts = [(TripleQueries(graph, triples, filtered, None), _BOTH)]
            return
        self._parts = []
        for number in range(min(_SAMPLES, len(triples))):
            share, own_seed = triples[np.arange(number, len(triples), _SAMPLES)], (seed * _SAMPLES + number) % 2**63
            uniform = sample_entities(graph.entities, size, own_seed)
            assert uniform is not None
            if not options.neg_deg_sample_eval:
                self._parts.append((TripleQueries(graph, share, filtered, uniform), _BOTH))
                continue
            for side, ends in enumerate(_chunk_ends(whole, min(size, options.batch_size_eval), own_seed)):
                self._parts.append(
                    (TripleQueries(graph, share, filtered, np.union1d(uniform, ends)), slice(side, side + 1))
                )

    def figures(self, embeddings: Embeddings) -> dict[str, float]:
        show = len(self._parts) == 1
        return rank_metrics(
            np.concatenate([part.ranks(embeddings, show)[:, sides].ravel() for part, sides in self._parts])
        )


def _chunk_ends(triples: Triples, size: int, seed: int) -> tuple[Array, Array]:
    """The tails and the heads of some triples, which are entities drawn by their degree."""
    chosen = sample(len(triples), size, seed, _OWN_ENDS)
    chunk = triples if chosen is None else triples[chosen]
    return chunk.tails, chunk.heads


def metric_lines(results: dict[str, Any], split: str, procs: int = 1, colon: str = ":") -> list[str]:
    """DGL-KE words the test's lines differently when several processes rank, and `colon` differs by command."""
    figures = {name: results[name] for name in RANK_METRICS}
    if procs == 1:
        return [f"[0]{split} average {name.upper()}: {value}" for name, value in figures.items()]
    lines = [f"{split} average {name.upper()}{colon} {value}" for name, value in figures.items()]
    return [f"{'-' * 14} {split} result {'-' * 14}", *lines, "-" * 41]


def rank_test(graph: KnowledgeGraph, embeddings: Embeddings, options: RankingOptions, seed: int) -> dict[str, Any]:
    started = time.perf_counter()
    ranker = SplitEvaluator(graph, "test", options, seed)
    return ranker.figures(embeddings) | {"eval_seconds": time.perf_counter() - started, "triples": len(ranker.triples)}


def evaluate(
    saved: SavedModel, data: DataFiles, options: RankingOptions, seed: int, hardware_request: HardwareRequest
) -> dict[str, Any]:
    data.require("test")
    with data.opened() as graph:
        saved.check_fits(graph, data.is_raw)
        escaped = data.leave_maps(graph)
        embeddings = place_ranking(hardware_request, saved.embeddings, graph)
        return rank_test(graph, embeddings, options, seed) | {"escaped": escaped}
