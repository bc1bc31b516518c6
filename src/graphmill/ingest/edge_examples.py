"""Labels, features, splits and ids of edges. They wait in the table's order while only row numbers are sorted."""

from dataclasses import dataclass

import numpy as np

from graphmill.ingest.edges import EDGE_ID, EDGE_SPLIT, ROW
from graphmill.ingest.encoding import Encoding
from graphmill.ingest.features import take_dense
from graphmill.ingest.labels import Labels
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import FEATURES, LABEL, Categories, EdgeSet, Names, SparseMatrix, Text
from graphmill.store.columns import names_to_arrow


@dataclass(frozen=True)
class EdgeExamples:
    labels: Labels | None
    features: tuple[Array | SparseMatrix, Encoding] | None
    splits: Array | None  # int8: a position in SPLITS, or NO_SPLIT
    ids: Names | None

    def attach(self, name: str, edges: EdgeSet, workspace: Workspace) -> dict[str, Encoding]:
        """Add the columns to the sorted edges. Returns the features' encoding, if there is one, under `name`."""
        rows = np.asarray(edges.columns[ROW])
        rows = np.where(rows < 0, ~rows, rows)
        if isinstance(self.labels, Categories):
            edges.columns[LABEL] = Categories(self.labels.codes[rows], self.labels.names)
        elif self.labels is not None:
            edges.columns[LABEL] = self.labels[rows]
        if self.splits is not None:
            edges.columns[EDGE_SPLIT] = self.splits[rows]
        if self.ids is not None:
            edges.columns[EDGE_ID] = _take(self.ids, rows)
        if self.features is None:
            return {}
        edges.columns[FEATURES] = take_dense(self.features[0], rows, workspace)
        return {name: self.features[1]}


def _take(ids: Names, rows: Array) -> Names:
    if not isinstance(ids, Text):
        return np.asarray(ids[rows])
    _, offsets, utf8 = names_to_arrow(ids).take(rows).buffers()
    bounds = np.frombuffer(offsets, np.int64, len(rows) + 1)
    return Text(bounds, np.frombuffer(utf8 or b"", np.uint8, bounds[-1]))
