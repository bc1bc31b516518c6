"""`--names` for any model of triples."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.kge.predictor import PARTS, TripleNames
from graphmill.prediction.names import DisplayNames
from graphmill.sources.spelling import Spellings
from graphmill.sources.vocabularies import Vocabulary
from graphmill.support.errors import spelled


def display_names(model: TripleNames, path: str | Path | None, encoding: str | None = None) -> DisplayNames | None:
    """One table names entities and relations alike."""
    if path is None:
        return None
    names = DisplayNames.read(path, encoding=encoding)
    names.require_some(pa.concat_arrays([model.names.entities.text, model.names.relations.text]))
    return names


def askable(model: TripleNames, names: DisplayNames | None) -> tuple[Vocabulary, Vocabulary, Vocabulary]:
    """The model's `part_names`, which also know each id by its display name."""
    if names is None:
        return model.part_names
    entities, relations = (_WithDisplayNames(own.what, own.names, names) for own in model.part_names[:2])
    return entities, relations, entities


def with_names(table: pa.Table, names: DisplayNames | None) -> pa.Table:
    columns = [column for column in (*PARTS, "id", "prediction") if column in table.column_names]
    return names.added(table, dict.fromkeys(columns)) if names else table


@dataclass(frozen=True, eq=False)
class _WithDisplayNames(Vocabulary):
    """An id goes before a name, and a name that several ids share finds none."""

    table: DisplayNames

    @cached_property
    def _shown(self) -> pa.Array:
        return self.table.of(self.text)

    def find(self, wanted: pa.Array) -> Array:
        found = super().find(wanted)
        if len(missing := np.flatnonzero(found < 0)):
            coded = wanted.take(missing).dictionary_encode()
            hits = pc.index_in(self._shown, value_set=coded.dictionary).fill_null(-1).to_numpy()
            numbers, named = np.full(len(coded.dictionary), -1), np.flatnonzero(hits >= 0)
            numbers[hits[named]] = np.where(np.bincount(hits[named])[hits[named]] == 1, named, -1)
            found[missing] = numbers[coded.indices.to_numpy()]
        return found

    def _suggest(self, wrong: str) -> str:
        if ids := self.text.filter(pc.equal(self._shown, wrong))[:5].to_pylist():
            return f"{self.table.path} gives that name to several. Give an id: {' or '.join(map(spelled, ids))}."
        return super()._suggest(wrong)

    def _spellings(self) -> Spellings:
        return Spellings(self.arrow, self._shown)
