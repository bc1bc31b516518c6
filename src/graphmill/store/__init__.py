"""A graph on disk: immutable arrays that are mapped, and a manifest that is replaced atomically."""

from graphmill.store.columns import Categories, Column, Names, SparseMatrix, Text
from graphmill.store.graph import Graph
from graphmill.store.packed import PackedMatrix
from graphmill.store.reader import open_store, verify_store
from graphmill.store.sets import (
    EDGE,
    ENTITY_TYPE,
    FEATURES,
    LABEL,
    NODE,
    RELATION,
    TIME,
    WEIGHT,
    EdgeList,
    EdgeSet,
    NodeSet,
    id_dtype,
)
from graphmill.store.writer import StoreWriter

__all__ = [
    "EDGE",
    "ENTITY_TYPE",
    "FEATURES",
    "LABEL",
    "NODE",
    "RELATION",
    "TIME",
    "WEIGHT",
    "Categories",
    "Column",
    "EdgeList",
    "EdgeSet",
    "Graph",
    "Names",
    "NodeSet",
    "PackedMatrix",
    "SparseMatrix",
    "StoreWriter",
    "Text",
    "id_dtype",
    "open_store",
    "verify_store",
]
