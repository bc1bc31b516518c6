"""Sums over the paths from a query to its candidates, as products of sparse matrices."""
