"""A graph in parts, for jobs in which no machine holds all of it: dividing a store, and reading the parts."""

from graphmill.partition.reader import GraphPart, Partition, PartitionedGraph, is_partition, open_partition

__all__ = ["GraphPart", "Partition", "PartitionedGraph", "is_partition", "open_partition"]
