"""Why a target is recommended: the retriever that counts most for it, and the neighbour that led there."""

from collections.abc import Callable

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr
from graphmill.models.recommender import Ranked, Recommender
from graphmill.retrieval.index import LOW_RANK
from graphmill.retrieval.plan import Path, SignalPlan
from graphmill.retrieval.signals import LOOKALIKES, POPULAR, Retriever, Signals

POPULAR_NOW, NO_HISTORY = "popular now", "popular now (no history)"

_EMBEDDING = "near in a network's embeddings"
_STEPS = {"follows": "often follows", "precedes": "often comes before", "near": "comes up around"}


def reasons(
    model: Recommender, signals: Signals, ranked: Ranked, named: Callable[[str, Array], list[str]]
) -> list[str]:
    """For each entry of the lists. `named(type, nodes)` gives what a person calls those nodes."""
    best, plan, weights = ranked.best, signals.plan, model.spec.retrievers
    rows, names, retrievers = best.rows(), list(weights), signals.retrievers()
    shares = signals.reciprocal_ranks(names, best) * [weights[name] * _telling(retrievers[name]) for name in names]
    chosen = np.where(shares.any(1), shares.argmax(1), -1)
    texts = np.where(best.places() < ranked.retrieved[rows], _EMBEDDING, POPULAR_NOW).astype(object)
    for at in np.unique(chosen[chosen >= 0]):
        retriever, own = retrievers[names[at]], chosen == at
        texts[own] = _of_retriever(signals, retriever, best.where(own), plan, named)
    texts[signals.is_cold[rows]] = NO_HISTORY
    return list(texts)


def _telling(retriever: Retriever) -> float:
    """How much it tells a person: the pair's own link the most, then a neighbour's name, and popularity the least."""
    if isinstance(path := retriever.source, Path):
        return 1e3 if path.step == "itself" else 1.0
    return {POPULAR: 0.02, LOW_RANK: 0.1}.get(path, 1.0)


def _of_retriever(
    signals: Signals, retriever: Retriever, pairs: Csr, plan: SignalPlan, named: Callable[[str, Array], list[str]]
) -> str | list[str]:
    if not isinstance(path := retriever.source, Path):
        alike = "its features are like " + (
            "the source's own" if retriever.weight == "own" else "those of earlier links"
        )
        usual = {
            POPULAR: POPULAR_NOW,
            LOW_RANK: "others with similar links have it",
            LOOKALIKES: "others with similar features have it",
        }
        return usual.get(path, alike)
    if path.step == "itself":
        back = path.first.way == "backward"
        return ("it linked here before" if back else "linked before") + _by(path.first.name, plan)
    middles = np.maximum(signals.through(retriever, pairs), 0)
    if path.first.way == "column":
        levels = next(one.levels for one in plan.source_columns if one.name == path.first.name)
        return [f"popular where {path.first.name} is {levels[at]}" for at in middles]
    words, middles_named = relation_to_target(path), named(path.first.end, middles)
    if path.step == "group":
        return [f"{words} {path.first.end} {one}" for one in middles_named]
    after = _by(path.along.name if path.step == "hop" and path.along else path.first.name, plan)
    return [f"{words} {one}{after}" for one in middles_named]


def relation_to_target(path: Path) -> str:
    """What the target is to the node in the middle of the path."""
    if path.step == "group":
        return "popular with others of"
    if path.along:
        return f"shares {path.along.end} with" if path.step == "shared" else "a neighbor of"
    return _STEPS.get(path.step, "often with")


def _by(edge_type: str, plan: SignalPlan) -> str:
    return "" if edge_type == plan.link.name else f", by {edge_type}"
