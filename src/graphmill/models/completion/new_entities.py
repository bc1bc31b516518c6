"""Embeddings for another store than they were trained on, with rows for its new entities."""

from __future__ import annotations

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.completion.completer import Coverage
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES
from graphmill.ranking.decoder import slabs
from graphmill.sources.triples import Triples
from graphmill.tasks.triples import sample_triples

_ROUNDS, _ROLE_SAMPLE = 2, 100_000


def renumbered(model: Embeddings, coverage: Coverage, rows: Array, relations: int) -> tuple[Embeddings, Coverage]:
    """`rows` has each entity's number in training, or -1, and then it gets the mean row. New relations come last."""
    more, weights = relations - len(coverage.relations), {}
    for name, table in model.tables.items():
        pad = (0, more * len(table.rows) // len(coverage.relations)), (0, 0)
        weights[name] = table.rows[rows] if name == ENTITIES else np.pad(table.rows, pad)
    is_trained = (rows >= 0) & coverage.entities[rows]
    weights[ENTITIES][~is_trained] = model.entities.rows.mean(0)
    return Embeddings.of(model.model, weights), Coverage(
        is_trained, np.pad(coverage.relations, (0, more)), coverage.until
    )


def role_means(model: Embeddings, trained: Triples, relations: int) -> Array:
    """[2 * relations, dim + 1]: the mean row of the answers of each relation and direction, and their mean norm."""
    keys, answers = (array.ravel() for array in sample_triples(trained, _ROLE_SAMPLE, 0).queries(model.entities.count))
    sums, roles = np.zeros((2 * relations, model.entities.width + 1), np.float32), keys // model.entities.count
    for slab in slabs(len(roles), model.entities.width):
        rows = model.entities.rows[answers[slab]]
        _add_rows(sums, roles[slab], np.hstack([rows, _norms(rows)]))
    return sums / np.maximum(np.bincount(roles, minlength=len(sums)), 1).astype(np.float32)[:, None]


def folded_in(model: Embeddings, coverage: Coverage, triples: Triples, roles: Array) -> Embeddings:
    """An untrained entity's row becomes the mean of what its triples ask for: the vector of each query that it answers.
    Where that query's anchor is new too, the mean row of the `roles` stands in, and later the anchor's own new row."""
    count, width = model.entities.rows.shape
    touches = ~(coverage.entities[triples.heads] & coverage.entities[triples.tails])
    keys, answers = (
        one.ravel() for one in triples[np.flatnonzero(touches & coverage.relations[triples.relations])].queries(count)
    )
    keys, answers = keys[~coverage.entities[answers]], answers[~coverage.entities[answers]]
    if not len(keys):
        return model
    weights = {name: table.rows for name, table in model.tables.items()} | {ENTITIES: model.entities.rows.copy()}
    new, places = np.unique(answers, return_inverse=True)
    folded, (relations, anchors) = Embeddings.of(model.model, weights), np.divmod(keys, count)
    has_vectors = model.model.settings.model != "transr"  # Its queries lie in another space.
    norms = (np.bincount(places, roles[relations, -1]) / np.bincount(places))[:, None]
    for step in range(_ROUNDS):
        sums = np.zeros((len(new), width), np.float32)
        for slab in slabs(len(keys), width):
            usual = roles[relations[slab], :-1]
            asked = folded.query_vectors(keys[slab]) if has_vectors else usual
            if model.similarity == "dot":  # Only a query's direction tells of the row.
                asked *= _norms(usual) / np.maximum(_norms(asked), 1e-12)
            trust = np.where(coverage.entities[anchors[slab]], 1, step / _ROUNDS).astype(np.float32)[:, None]
            _add_rows(sums, places[slab], trust * asked + (1 - trust) * usual)
        weights[ENTITIES][new] = sums / np.bincount(places)[:, None]
        if model.similarity != "dot":  # A mean lies nearer the centre than trained rows, and so near every query.
            weights[ENTITIES][new] *= norms / np.maximum(_norms(weights[ENTITIES][new]), 1e-12)
    return folded


def _norms(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows, axis=1, keepdims=True))


def _add_rows(sums: Array, places: Array, rows: Array) -> None:
    order = np.argsort(places, kind="stable")
    own, starts = np.unique(places[order], return_index=True)
    sums[own] += np.add.reduceat(rows[order], starts)
