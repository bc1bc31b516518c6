"""Short trial runs that find the regulariser's weight, on which a bilinear model's quality turns and which differs
thirtyfold between graphs."""

from __future__ import annotations

import logging
from collections import deque
from pathlib import Path

from msgspec.structs import replace

from graphmill.models.kge.scores.registry import built_in
from graphmill.runtime.signals import StopRequest
from graphmill.settings.kge import KgeSettings
from graphmill.sources.triples import KnowledgeGraph
from graphmill.strategies.kge.choice import make_trainer
from graphmill.training.kge.defaults import BILINEAR

_FACTOR, _MOST_TRIALS = 2.5, 4
_EXAMPLES = 1_200_000  # of a trial, within 2 to 20 epochs
_MOST_TRIPLES = 1_500_000  # On a larger graph trials would take long, and the weight matters less.
_HEAD_START = 1.02  # for the firmer weight: it learns more slowly, and ends better than a short run shows.

log = logging.getLogger("graphmill")


def can_tune(graph: KnowledgeGraph, settings: KgeSettings) -> bool:
    validates = settings.evaluate and "valid" in graph.held_out
    small = graph.graph.num_edges <= _MOST_TRIPLES and graph.entities <= _MOST_TRIPLES
    return settings.model in BILINEAR and validates and small and graph.ranks.size == 1


def tune_regularization(
    graph: KnowledgeGraph, settings: KgeSettings, table_folder: Path | None, narrow: bool
) -> KgeSettings:
    """Walk up from the default weight while validation gains; or if the first move loses, down."""
    scores: dict[float, float] = {}

    def score(weight: float) -> float:
        if weight not in scores:
            scores[weight] = _trial(graph, replace(settings, regularization=weight), table_folder, narrow)
            log.info(f"trial with --regularization {weight:g}: valid_mrr {scores[weight]:.4f}")
        return scores[weight]

    best = settings.regularization
    while len(scores) < _MOST_TRIALS and score(best) <= _HEAD_START * score(firmer := float(f"{best * _FACTOR:.2g}")):
        best = firmer
    while best <= settings.regularization and len(scores) < _MOST_TRIALS:
        if not score(softer := float(f"{best / _FACTOR:.2g}")) > _HEAD_START * score(best):
            break
        best = softer
    return replace(settings, regularization=best)


def _trial(graph: KnowledgeGraph, settings: KgeSettings, table_folder: Path | None, narrow: bool) -> float:
    epochs = min(max(round(_EXAMPLES / (2 * graph.graph.num_edges)), 2), 20)
    model = built_in(replace(settings, decay_epochs=float(epochs)))
    model.narrow = narrow
    trainer = make_trainer(model, graph, table_folder)
    trainer.embeddings.randomize()
    deque(trainer.steps(0, epochs * trainer.steps_per_epoch, StopRequest()), maxlen=0)
    validation = trainer.validate()
    assert validation
    return validation.score[0]
