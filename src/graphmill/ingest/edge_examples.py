"""Labels, features, splits and ids of edges. They wait in the table's order while only row numbers are sorted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graphmill.ingest.edges import EDGE_ID, EDGE_SPLIT, ROW
from graphmill.ingest.labels import Labels
from graphmill.ingest.workspace import Array
from graphmill.store import LABEL, Categories, EdgeSet, Names, Text
from graphmill.store.columns import names_to_arrow

if TYPE_CHECKING:
    from graphmill.ingest.table_features import FeatureReader


@dataclass(frozen=True)
class EdgeExampleRows:
    count: int  # of the table's rows
    labels: Labels | None
    features: FeatureReader | None  # which is finished once the split is known
    splits: Array | None  # int8: a position in SPLITS, or NO_SPLIT
    ids: Names | None

    def attach(self, edges: EdgeSet) -> None:
        """Add the columns but the features to the sorted edges."""
        rows = table_rows(edges)
        if isinstance(self.labels, Categories):
            edges.columns[LABEL] = Categories(self.labels.codes[rows], self.labels.names)
        elif self.labels is not None:
            edges.columns[LABEL] = self.labels[rows]
        if self.splits is not None:
            edges.columns[EDGE_SPLIT] = self.splits[rows]
        if self.ids is not None:
            edges.columns[EDGE_ID] = _take(self.ids, rows)


def table_rows(edges: EdgeSet) -> Array:
    """The row that each stored edge came from, mirrored copies included."""
    rows = np.asarray(edges.columns[ROW])
    return np.where(rows < 0, ~rows, rows)


def _take(ids: Names, rows: Array) -> Names:
    if not isinstance(ids, Text):
        return np.asarray(ids[rows])
    _, offsets, utf8 = names_to_arrow(ids).take(rows).buffers()
    bounds = np.frombuffer(offsets, np.int64, len(rows) + 1)
    return Text(bounds, np.frombuffer(utf8 or b"", np.uint8, bounds[-1]))
