"""`Examples`: which nodes or edges, at what times, in which split. They know no model."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from graphmill.inference.base import Reduce
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batch, Batches
from graphmill.sources.base import items_of

OWN_ROWS = "own rows"  # in a batch: its examples' rows, over all ranks. Their labels are no input to it.


def with_own_rows(seeds: Batches, rows: Array) -> Batches:
    def note(batch: Batch) -> None:
        batch[OWN_ROWS] = rows[items_of(batch)]

    return seeds.map(note)


class Examples(Protocol):
    """An example goes by its *row*: a node's number, or an edge's position in the store."""

    @property
    def splits(self) -> Mapping[str, Array]: ...

    def batches(self, rows: Array, size: int, *, shuffle: bool = False) -> Batches:
        """The start of a pipeline. A batch's `items` are positions in `rows`."""


class ExampleQuery(NamedTuple):
    """What a model is asked to predict: `reduce(logits, rows)` for each list of rows."""

    examples: Examples
    rows: Mapping[str, Array]
    reduce: Reduce
