"""A graph on disk: immutable arrays that are mapped, and a manifest that is replaced atomically."""

from graphmill.store.columns import Categories, Column, Names, SparseMatrix, Text
from graphmill.store.graph import (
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
    Graph,
    NodeSet,
    id_dtype,
)
from graphmill.store.packed import PackedMatrix
from graphmill.store.reader import open_store, verify_store
from graphmill.store.writer import StoreWriter, save_store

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
    "save_store",
    "verify_store",
]
