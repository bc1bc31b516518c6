"""Kernels for batches of whole graphs."""
