"""A graph in parts, for jobs in which no machine holds all of it: dividing a store, and reading the parts."""

from graphmill.partition.reader import Outline, Part, Partition, is_partition, open_partition

__all__ = ["Outline", "Part", "Partition", "is_partition", "open_partition"]
