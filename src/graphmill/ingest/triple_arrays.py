"""`graphmill.from_triples`: a knowledge graph in memory, from arrays, lists or tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphmill.ingest.edges import EdgeRules, build_edges
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import (
    EDGE,
    ENTITY_TYPE,
    NODE,
    RELATION,
    WEIGHT,
    Categories,
    EdgeList,
    EdgeSet,
    Graph,
    Names,
    NodeSet,
    Text,
)


def from_triples(
    train: Any, valid: Any = None, test: Any = None, *, weights: Any = None, entity_types: Any = None
) -> Graph:
    """Make a knowledge graph in memory from rows of (head, relation, tail).

    Integers are the numbers of entities and relations; strings are numbered as they first appear.

    Args:
        weights: One for each training triple.
        entity_types: A type for each entity in the order of their numbers, or a mapping from entity to type.
    """
    given = {"train": train, "valid": valid, "test": test}
    parts = {name: np.asarray(rows).reshape(-1, 3) for name, rows in given.items() if rows is not None}
    rows = np.concatenate(list(parts.values()))
    ends, entities = _number(rows[:, [0, 2]].reshape(-1))
    codes, relations = _number(rows[:, 1])
    cuts = np.cumsum([len(part) for part in parts.values()])[:-1]
    lists = {}
    for name, pairs, part in zip(parts, np.split(ends.reshape(-1, 2), cuts), np.split(codes, cuts), strict=True):
        lists[name] = EdgeBatch(pairs[:, 0].copy(), pairs[:, 1].copy(), {RELATION: part})
        if weights is not None:
            lists[name].columns[WEIGHT] = np.asarray(weights if name == "train" else np.ones(len(part)), np.float32)
    built = build_edges([lists.pop("train")], len(entities), EdgeRules(), Workspace())

    def named(columns: dict[str, Any]) -> dict[str, Any]:
        return columns | {RELATION: Categories(columns[RELATION], relations)}

    held_out = {name: EdgeList(part.src, part.dst, named(part.columns)) for name, part in lists.items()}
    nodes = NodeSet(len(entities), entities if isinstance(entities, Text) else None)
    if entity_types is not None:
        if isinstance(entity_types, Mapping):
            entity_types = [entity_types.get(name) for name in entities.tolist()]
        names = sorted({str(name) for name in entity_types if name is not None})
        types = [-1 if name is None else names.index(str(name)) for name in entity_types]
        nodes.columns[ENTITY_TYPE] = Categories(np.array(types, np.int32), Text.of(names))
    return Graph({NODE: nodes}, {EDGE: EdgeSet(built.offsets, built.sources, named(built.columns), held_out=held_out)})


def _number(values: Array) -> tuple[Array, Names]:
    if values.dtype.kind in "iu":
        return values.astype(np.int32), np.arange(values.max() + 1)
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(str(value), len(numbers)) for value in values], np.int32), Text.of(numbers)
