"""A network's outputs as two embedding tables, which learn from each slice's links until the next refit."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from graphmill.models.recommender import NetworkVectors
from graphmill.runtime.embedding import sum_by_id
from graphmill.stream.executors.base import Context
from graphmill.stream.model import ModelState

END_NAMES = "sources", "targets"

_BATCH, _NEGATIVES = 256, 512
_RATE = 0.1  # of a step, against the rows' size
_DRAWS = 0


def write_vectors(
    model: ModelState, network: str, vectors: NetworkVectors, sources: pa.Array, targets: pa.Array
) -> str:
    """Returns what the names of its tables begin with. A table keeps its width, and a refit may choose another."""
    prefix = f"{network}-{vectors.sources.shape[1]}."
    for end, ids, rows in zip(END_NAMES, (sources, targets), vectors, strict=True):
        table = model.table(prefix + end, rows.shape[1], scale=0.0)
        table.write(table.admit(ids.to_pylist(), now=0), rows)
        model.state[prefix + end] = float(np.sqrt(np.mean(np.square(rows, dtype=np.float64))))
    model.forget_clocks()
    return prefix


def learn_links(prefix: str, sources: pa.Array, targets: pa.Array, epochs: float, context: Context) -> dict[str, float]:
    """By a softmax over each link's target and uniform negatives."""
    model, slots = context.model, []
    for end, ids in zip(END_NAMES, (sources, targets), strict=True):
        coded = ids.dictionary_encode()
        names, codes = coded.dictionary.to_pylist(), np.asarray(coded.indices)
        context.admit(prefix + end, names, np.bincount(codes))
        slots.append(model.find(prefix + end, names)[codes])
    pairs = np.column_stack(slots)[np.min(slots, 0) >= 0]
    queries, items = (model.tables[prefix + end] for end in END_NAMES)
    # Slots differ after a restart, and the order of the ids does not.
    by_id, draws = np.argsort(items.ids.astype(str)), np.random.default_rng(context.key(_DRAWS))
    order = np.concatenate([draws.permutation(len(pairs)) for _ in range(math.ceil(epochs))])
    order, loss = order[: math.ceil(epochs * len(pairs))], 0.0
    for start in range(0, len(order), _BATCH):
        own, right = pairs[order[start : start + _BATCH]].T
        wrong = by_id[draws.integers(len(by_id), size=_NEGATIVES)]
        asked, answers, others = queries.gather(own), items.gather(right), items.gather(wrong)
        logits = np.column_stack(
            [(asked * answers).sum(1), np.where(right[:, None] == wrong, -np.inf, asked @ others.T)]
        )
        slopes = np.exp(logits - logits.max(1, keepdims=True))  # [links, 1 + negatives]
        slopes /= slopes.sum(1, keepdims=True)
        loss -= float(np.log(slopes[:, 0] + 1e-30).sum())
        slopes[:, 0] -= 1
        of_queries = slopes[:, :1] * answers + slopes[:, 1:] @ others
        of_items = np.concatenate([slopes[:, :1] * asked, slopes[:, 1:].T @ asked])
        queries.update(*sum_by_id([own], [of_queries]), _RATE * model.state[prefix + END_NAMES[0]])
        items.update(*sum_by_id([right, wrong], [of_items]), _RATE * model.state[prefix + END_NAMES[1]])
    return {"train_loss": loss / len(order)} if len(order) else {}
