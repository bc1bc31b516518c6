"""From seed nodes to batches: blocks of sampled neighbours, lazily fetched rows, and the pipeline of stages."""

from graphmill.sampling.batch import Batch, Pairs
from graphmill.sampling.block import Block
from graphmill.sampling.neighborhoods import Neighborhoods
from graphmill.sampling.pipeline import Batches, batches, pair_batches
from graphmill.sampling.rows import Rows
from graphmill.sampling.walks import random_walks
from graphmill.support.threads import sync_torch_threads

sync_torch_threads()  # Everything that uses torch comes through this package.

__all__ = ["Batch", "Batches", "Block", "Neighborhoods", "Pairs", "Rows", "batches", "pair_batches", "random_walks"]
