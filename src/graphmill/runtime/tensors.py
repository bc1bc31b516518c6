"""Moved to `graphmill.store.tensors`."""

from graphmill.store.tensors import PIECE_BYTES, VERSION, Arrays, Rows, pieces, read_tensors, row_ranges, write_tensors

__all__ = ["PIECE_BYTES", "VERSION", "Arrays", "Rows", "pieces", "read_tensors", "row_ranges", "write_tensors"]
