"""What a search on triples tries, and on how much of the data. It follows from the budget and the sizes alone, so that
a run repeats. Costs are seconds of one core, as measured on FB15k-237."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from graphmill.settings.completion import EMBEDDINGS, RULES, CompletionSettings
from graphmill.sources.durations import budget_seconds
from graphmill.sources.triples import KnowledgeGraph
from graphmill.support.memory import machine_memory
from graphmill.training.kge.defaults import BILINEAR, choose_settings

CORES = 2
# A product and a distance err in different ways, so two short runs blend better than one long one.
_USUAL = {"complex": 2.0, "transe_l2": 1.0}  # with their shares of the examples
_EXAMPLE = {"transe_l2": 6e-6, "rotate": 16e-6, "transe_l1": 12e-6, "transr": 60e-6, "rescal": 30e-6}
_USUAL_EXAMPLE = 13e-6
_SUMS_DISTANCES = "rotate", "transe_l1", "transr"
_ROW, _PRODUCT = 5e-9, 4e-11  # of a query: for each entity, and for each of its floats
_OF_EMBEDDINGS, _OF_TUNING, _OF_MINING, _OF_LEARNING, _OF_TESTING = 0.2, 0.04, 0.05, 0.1, 0.13  # shares of the budget
_OF_ONE_EMBEDDING = 0.3  # where two would get too few epochs
_LEAST_EPOCHS, _MOST_EPOCHS, _TUNING_EXAMPLES = 3, 30, 3_600_000


class EmbeddingTrial(Struct):
    name: str
    settings: dict[str, Any]  # of `kge train`
    tune: bool = False  # Trial runs choose the regulariser's weight.
    skipped: str | None = None  # why


class Plan(Struct):
    rules: bool
    embeddings: list[EmbeddingTrial]
    mined: int  # triples on which rules are found and counted
    learned: int  # triples from which the rankers learn, and that validate
    tested: int  # triples


def plan(graph: KnowledgeGraph, settings: CompletionSettings, looks_ahead: bool) -> Plan:
    """`looks_ahead` says that most validation triples are no later than those of training."""
    seconds, asked = CORES * budget_seconds(settings.budget), settings.models or [RULES, EMBEDDINGS]
    shares = {name: 2.0 for name in asked if name not in (RULES, EMBEDDINGS)} | (_USUAL if EMBEDDINGS in asked else {})
    an_example = sum(share * _EXAMPLE.get(name, _USUAL_EXAMPLE) for name, share in shares.items())
    examples = {name: _OF_EMBEDDINGS * seconds * share / an_example for name, share in shares.items()}
    if not settings.models and examples["complex"] < _LEAST_EPOCHS * 2 * len(graph.train):
        examples = {"complex": _OF_ONE_EMBEDDING * seconds / _USUAL_EXAMPLE}
    trials = [_embedding(graph, name, count, seconds, settings) for name, count in examples.items()]
    for trial in trials if looks_ahead else ():
        trial.skipped = "it would learn from later triples"
    floats = sum(one.settings["dim"] * (4 if one.name in _SUMS_DISTANCES else 1) for one in trials if not one.skipped)
    rules = min(3e-4 + 5e-5 * len(graph.train) / graph.entities, 3e-3)  # of a query, by the mean degree
    a_triple = 2 * (rules + graph.entities * (_ROW + floats * _PRODUCT))
    return Plan(
        rules=RULES in asked,
        embeddings=trials,
        mined=max(500, int(_OF_MINING * seconds / max(rules, 1.5e-3))),
        learned=int(min(max(300, _OF_LEARNING * seconds / (a_triple + 1.5e-3)), 60_000)),
        tested=max(1000, int(_OF_TESTING * seconds / a_triple)),
    )


def _embedding(
    graph: KnowledgeGraph, name: str, examples: float, seconds: float, settings: CompletionSettings
) -> EmbeddingTrial:
    """A run of a known length, over which the learning rate falls to nothing."""
    an_epoch = 2 * len(graph.train)
    epochs = int(min(max(round(examples / an_epoch), 1), _MOST_EPOCHS * max(1, seconds / 600)))
    batch = min(1024, max(64, 1 << (an_epoch // 16).bit_length()))
    chosen = {"model": name, "seed": settings.seed, "deterministic": True, "batch_size": batch, "valid_triples": 1000}
    chosen |= {"epochs": epochs, "epochs_given": True, "decay_epochs": epochs, "decay_on_plateau": False}
    chosen |= {"eval_interval": max(1, -(-an_epoch // batch) * epochs // 4)}
    if name in BILINEAR:  # Firmer than `kge train` begins with, since its trial runs mostly end there.
        chosen["regularization"] = round(min(0.7 * graph.entities / len(graph.train), 0.07), 4)
    chosen["dim"] = dim = choose_settings(graph, chosen, {}).dim
    tuning = min(_TUNING_EXAMPLES, 60 * an_epoch) * _EXAMPLE.get(name, _USUAL_EXAMPLE)
    trial = EmbeddingTrial(name, chosen, name in BILINEAR and tuning <= _OF_TUNING * seconds)
    if not settings.models and (examples < an_epoch or 4 * dim * graph.entities > machine_memory() // 8):
        trial.skipped = "an epoch would not fit in the budget" if examples < an_epoch else "too large for the memory"
    return trial
