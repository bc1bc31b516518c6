"""The rows that one slice needs, copied into tables of their own, with its triples as a small graph.

The trainer and the ranking of `kge train` then run on it as they are, at a cost that does not grow with the graph.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS, ScoreFunction
from graphmill.runtime.keyed import KeyedTable
from graphmill.runtime.ranks import Ranks
from graphmill.sources.triples import KnowledgeGraph
from graphmill.store import EDGE, NODE, RELATION, WEIGHT, Categories, EdgeSet, Graph, NodeSet
from graphmill.store.records import Records
from graphmill.store.segments import by_target
from graphmill.store.tensors import Arrays
from graphmill.stream.model import ModelState
from graphmill.tasks.triples import sample_entities


def table_names(score: ScoreFunction, name: str, prefix: str = "") -> list[str]:
    """With reciprocal relations, the rows that ask for heads have a table of their own."""
    return [prefix + name, *[f"{prefix}{name}.inverse"] * (name != ENTITIES and score.settings.reciprocal)]


class WorkingSet:
    """Triples with an id that has no row are left out. `others` more entities are drawn from the table."""

    def __init__(
        self, model: ModelState, records: Records, others: int | None, seed: int, ranks: Ranks, prefix: str = ""
    ) -> None:
        self._model, self._prefix, entities = model, prefix, model.tables[prefix + ENTITIES]
        slots = entities.find(records.ids.to_pylist())
        relations = model.tables[prefix + RELATIONS].find(records.relation_names.to_pylist())
        heads, tails, codes = slots[records.sources], slots[records.targets], relations[records.relations]
        known = (heads >= 0) & (tails >= 0) & (codes >= 0)
        drawn = sample_entities(len(entities), others, seed)
        ends = np.concatenate([heads[known], tails[known]])
        self.entities = np.arange(len(entities)) if drawn is None else np.union1d(ends, drawn)  # slots
        self.relations, codes = np.unique(codes[known], return_inverse=True)
        self.unknown, self.graph = int((~known).sum()), None
        if known.any():
            heads, tails = np.split(self.entities.searchsorted(ends).astype(np.int32), 2)
            offsets, order = by_target(tails, len(self.entities))
            columns = {RELATION: Categories(codes.astype(np.int32)[order], self.relations)}
            weights = {WEIGHT: records.weights[known][order]} if records.weights[known].any() else {}
            edges = EdgeSet(offsets, heads[order], {**columns, **weights})
            self.graph = KnowledgeGraph(Graph({NODE: NodeSet(len(self.entities))}, {EDGE: edges}), ranks)
            # Without this a softmax would see too few negatives, and learn to favour whatever the slice leaves out.
            own = self._named = np.unique(np.concatenate([heads, tails]))
            share = (len(entities) - len(own)) / max(1, len(self.entities) - len(own))
            self.graph.multiplicity = np.full(len(self.entities), share, np.float32)
            self.graph.multiplicity[own] = 1

    def read(self, score: ScoreFunction, column: str) -> Arrays:
        """`rows` or `accumulators`, as the trainer numbers them."""
        found = {}
        for name, tables, slots in self._tables(score):
            parts = [getattr(table, column)[slots] for table in tables]
            found[name] = parts[0] if len(parts) == 1 else np.stack(parts, 1).reshape(-1, *parts[0].shape[1:])
        return found

    def write(self, score: ScoreFunction, rows: Arrays, accumulators: Arrays) -> None:
        """Of the `others`, which were only negatives, those that the model most mistook for answers are kept: no
        more than the triples name. So a delta's size follows its slice, however small."""
        table = self._model.tables[self._prefix + ENTITIES]
        pushed = accumulators[ENTITIES] - table.accumulators[self.entities]
        pushed[self._named] = np.inf
        changed = np.sort(np.argsort(-pushed, kind="stable")[: 2 * len(self._named)])
        for name, tables, slots in self._tables(score):
            kept = changed if name == ENTITIES else slice(None)
            for side, table in enumerate(tables):
                table.write(slots[kept], *(new[name][side :: len(tables)][kept] for new in (rows, accumulators)))

    def _tables(self, score: ScoreFunction) -> Iterator[tuple[str, list[KeyedTable], Array]]:
        """The relations' tables admit the same names in the same order, so they share their slots."""
        for name in score.widths():
            tables = [self._model.tables[own] for own in table_names(score, name, self._prefix)]
            yield name, tables, self.entities if name == ENTITIES else self.relations
