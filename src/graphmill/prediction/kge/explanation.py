"""`graphmill explain` for embeddings of triples. They read no features, so it shows what is alike, and no effects."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.kge.predictor import BLANK, PARTS, TriplePredictor
from graphmill.ranking.neighbors import most_similar
from graphmill.support.errors import InputError
from graphmill.tasks.triple_evaluation import EvalOptions, evaluate

_TRIPLES = 5000  # of the held-out split, that stand for all


def explain_overall(predictor: TriplePredictor, top: int) -> dict[str, Any]:
    """How well each of the commonest relations is predicted."""
    graph = predictor.known.graph
    split = next((name for name in ("test", "valid") if name in graph.held_out), "train")
    found = evaluate(predictor.decoder, graph, EvalOptions(split, triples=_TRIPLES, by_relation=True))
    return {"split": split, "examples": found["triples"], "relations": found["by_relation"][:top]}


def explain_one(predictor: TriplePredictor, id: object, top: int) -> dict[str, Any]:
    """An entity's likeliest new triple, the entities like it, and the training triples most like that one."""
    (entity,) = (entities := predictor.names.entities).numbers([id]).tolist()
    train = predictor.known.learned(np.array([entity]))
    # The relations that it has already suit it. Scores of others, at an end where it never stands, mean little.
    queries = [(entity, one, BLANK) for one in np.unique(train.relations[train.heads == entity]).tolist()]
    queries = queries or [(BLANK, one, entity) for one in np.unique(train.relations[train.tails == entity]).tolist()]
    if not queries:
        raise InputError(
            f"the entity {str(id)[:80]!r} is in no training triple, so nothing is known of it. Try another."
        )
    asked = np.array(queries, np.int64)
    found = predictor.best_entities(asked, 1, predictor.known_answers(asked), None)
    if not (found.numbers >= 0).any():
        raise InputError(f"the entity {str(id)[:80]!r} has every triple of its relations already. Try another.")
    at = int(np.where(found.numbers[:, 0] >= 0, found.scores[:, 0], -np.inf).argmax())
    best = np.where(asked[at] == BLANK, answer := int(found.numbers[at, 0]), asked[at])
    return {
        "id": entities.take(np.array([entity]))[0].as_py(),
        "prediction": entities.take(np.array([answer]))[0].as_py(),
        **explain_triple(predictor, best, top),
        "score": float(found.scores[at, 0]),
        "similar": [
            {"id": entities.take(np.array([number]))[0].as_py(), "similarity": similarity}
            for number, similarity in _nearest(predictor, entity, None, top)
        ],
    }


def explain_triple(predictor: TriplePredictor, triple: Array, top: int) -> dict[str, Any]:
    """Its score, and the training triples that differ from it by one entity, the most similar first."""

    def named(numbers: Array) -> dict[str, Any]:
        parts = zip(PARTS, predictor.part_names, numbers, strict=True)
        return {part: names.take(np.array([number]))[0].as_py() for part, names, number in parts}

    support, train = [], predictor.known.learned(triple[::2])
    for end, varied, other in (0, train.heads, train.tails), (2, train.tails, train.heads):
        among = np.unique(varied[(train.relations == triple[1]) & (other == triple[2 - end])]).astype(np.int64)
        for number, similarity in _nearest(predictor, triple[end], among, top) if len(among) else ():
            support.append(named(np.where(np.arange(3) == end, number, triple)) | {"similarity": similarity})
    return {
        "score": float(predictor.scores(triple[None])[0]),
        "triple": named(triple),
        "support": sorted(support, key=lambda line: -line["similarity"])[:top],
    }


def _nearest(predictor: TriplePredictor, entity: int, among: Array | None, top: int) -> list[tuple[int, float]]:
    alike = most_similar(predictor.decoder.entities, np.array([entity]), top, "cosine", among)
    return [pair for pair in zip(alike.numbers[0].tolist(), alike.scores[0].tolist(), strict=True) if pair[0] >= 0]
