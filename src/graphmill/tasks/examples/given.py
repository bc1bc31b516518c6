"""Examples that are no part of the store: rows at times, of which a row may have many."""

from collections.abc import Mapping
from dataclasses import dataclass

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling import Batches
from graphmill.sources.examples import ExampleRows
from graphmill.tasks.examples.edges import EdgeExamples
from graphmill.tasks.examples.nodes import NodeExamples


@dataclass(frozen=True)
class GivenExamples:
    """As `Examples`, they go by their positions in `listed`."""

    subject: NodeExamples | EdgeExamples
    listed: ExampleRows
    splits: Mapping[str, Array]

    def batches(self, rows: Array, size: int, *, shuffle: bool = False) -> Batches:
        some = self.listed.take(rows)
        return self.subject.batches(some.rows, size, shuffle=shuffle, times=some.times)
