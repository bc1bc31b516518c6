"""Aggregates over windows of time, for graph features."""
