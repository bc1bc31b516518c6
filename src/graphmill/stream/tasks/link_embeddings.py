"""A network's outputs as embedding tables, which learn from each slice's links until the next refit."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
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
        write_rows(model, prefix + end, ids, rows)
    return prefix


def write_rows(model: ModelState, name: str, ids: pa.Array, rows: Array) -> None:
    table = model.table(name, rows.shape[1], scale=0.0)
    table.write(table.admit(ids.to_pylist(), now=0), rows)
    model.state[name] = float(np.sqrt(np.mean(np.square(rows, dtype=np.float64))))
    model.forget_clocks()


def admit_ends(tables: tuple[str, str], sources: pa.Array, targets: pa.Array, context: Context) -> Array:
    """[links, 2]: the slots of those whose ends both have a row. A new one is zeros. The tables may be the same."""
    slots = []
    for table, own in zip(tables, (sources, targets), strict=True):
        counted = (pa.concat_arrays([sources, targets]) if tables[0] == tables[1] else own).value_counts()
        context.admit(table, counted.field("values").to_pylist(), np.asarray(counted.field("counts")))
        slots.append(context.model.find(table, own.to_pylist()))
    return np.asarray(np.column_stack(slots)[np.min(slots, 0) >= 0])


def learn_links(
    tables: tuple[str, str], pairs: Array, epochs: float, context: Context, turn: Array | None = None
) -> dict[str, float]:
    """By a softmax over each link's target and uniform negatives. A source's row times `turn` is its query."""
    model = context.model
    queries, items = (model.tables[name] for name in tables)
    # Slots differ after a restart, and the order of the ids does not.
    by_id, draws = np.argsort(items.ids.astype(str)), np.random.default_rng(context.key(_DRAWS))
    order = np.concatenate([draws.permutation(len(pairs)) for _ in range(math.ceil(epochs))])
    order, loss = order[: math.ceil(epochs * len(pairs))], 0.0
    for start in range(0, len(order), _BATCH):
        own, right = pairs[order[start : start + _BATCH]].T
        wrong = by_id[draws.integers(len(by_id), size=_NEGATIVES)]
        asked, answers, others = queries.gather(own), items.gather(right), items.gather(wrong)
        asked = asked if turn is None else asked @ turn
        logits = np.column_stack(
            [(asked * answers).sum(1), np.where(right[:, None] == wrong, -np.inf, asked @ others.T)]
        )
        slopes = np.exp(logits - logits.max(1, keepdims=True))  # [links, 1 + negatives]
        slopes /= slopes.sum(1, keepdims=True)
        loss -= float(np.log(slopes[:, 0] + 1e-30).sum())
        slopes[:, 0] -= 1
        of_queries = slopes[:, :1] * answers + slopes[:, 1:] @ others
        of_queries = of_queries if turn is None else of_queries @ turn.T
        of_items = np.concatenate([slopes[:, :1] * asked, slopes[:, 1:].T @ asked])
        queries.update(*sum_by_id([own], [of_queries]), _RATE * model.state[tables[0]])
        items.update(*sum_by_id([right, wrong], [of_items]), _RATE * model.state[tables[1]])
    return {"train_loss": loss / len(order)} if len(order) else {}
