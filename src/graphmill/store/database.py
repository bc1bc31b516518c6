"""A relational database in a store: a row is a node, and a reference an edge each way. docs/formats.md describes it."""

from typing import Literal

import msgspec
from msgspec import Struct

from graphmill.store.edge_types import edge_type_name
from graphmill.store.graph import Graph
from graphmill.store.manifest import TABLES as TABLES

TEXT_MODEL = "text_model"  # In a store's report: the sentence model that made its embeddings.
UNMATCHED = "unmatched_references"  # In a store's report: by table and column, how many are "blank" and "dangling".
# Prefixes of a table's node columns, ahead of the user's name for the column.
VALUES = "column:"  # the cells as they were, in the form of their `ColumnKind`
REFERENCE = "reference:"  # the number of the row that is referred to, or -1
TERMS = "terms:"  # of free text: a `SparseMatrix` that is 1 in the bucket of each of a cell's words
EMBEDDING = "embedding:"  # of free text, if a sentence model was named: float32 [rows, width], NaN for a blank cell

# A number is int64, or float64 with NaN for a gap. A boolean is float32, with NaN for a gap. A date is datetime64[us],
# with NaT. A category is `Categories`, text is `Text` with "" for a gap, and a vector is float32 [rows, width].
ColumnKind = Literal["number", "boolean", "date", "category", "text", "vector"]


class TableSchema(Struct, omit_defaults=True):
    """Names are the user's."""

    columns: dict[str, ColumnKind]  # all but the id, the time, the references, the label and the split
    references: dict[str, str] = {}  # from a column to the table that it refers to
    id: str | None = None
    time: str | None = None  # None too where the rows take their times from those that they refer to
    unused: list[str] = []  # Those of `columns` that SQL may read, and no model.
    label: str | None = None  # if it is one column


def database_of(graph: Graph) -> dict[str, TableSchema]:
    """Empty for a graph that was not imported from a database."""
    return msgspec.convert(graph._report.get(TABLES, {}), dict[str, TableSchema])


def reference_edges(table: str, column: str, parent: str) -> str:
    """The edge type from a table's rows to those that they refer to. The edges into a row are in order of time."""
    return edge_type_name(table, column, parent)
