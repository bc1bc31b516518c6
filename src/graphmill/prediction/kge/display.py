"""`--names` for any model of triples."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa

from graphmill.prediction.kge.predictor import PARTS, TripleNames
from graphmill.prediction.names import DisplayNames


def display_names(model: TripleNames, path: str | Path | None, encoding: str | None = None) -> DisplayNames | None:
    """One table names entities and relations alike."""
    if path is None:
        return None
    names = DisplayNames.read(path, encoding=encoding)
    names.require_some(pa.concat_arrays([model.names.entities.text, model.names.relations.text]))
    return names


def with_names(table: pa.Table, names: DisplayNames | None) -> pa.Table:
    columns = [column for column in (*PARTS, "id", "prediction") if column in table.column_names]
    return names.added(table, dict.fromkeys(columns)) if names else table
