"""Serving several batches with one pass through a feature table on disk.

A disk gives a whole file faster than a few per cent of its rows one by one, so a pass costs much the same for one batch
as for many. When a batch's rows are first asked for, the batches after it are sampled, and get the answer to the same
question in that pass. A layer asks for sums, which take a fraction of the room of the rows that go into them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.batch import Batch
from graphmill.sampling.neighborhoods import Neighborhoods, Numbering
from graphmill.sampling.packed_rows import Picks, bytes_needed, entries_of, read_packed
from graphmill.store.budget import MAX_BATCHES, MemoryBudget
from graphmill.store.packed import PackedMatrix

Inputs = Neighborhoods | Numbering
READ_REQUESTS = "_tickets"  # Under this name the fetch stages leave them in a batch.


@dataclass(eq=False)
class ReadRequest:
    """One batch's claim on one table."""

    table: PackedMatrix
    inputs: Inputs
    later: Callable[[], Iterator[ReadRequest]] | None = None  # the claims of the batches that follow
    answers: dict[Hashable, Array] = field(default_factory=dict)

    def read(self, view: PackedMatrix, asker: Hashable, picks: Callable[[Inputs], Picks]) -> Array:
        """`view` is the table or a scaled view of it. The same `asker` must have the same `picks` for every batch."""
        question = view, asker
        if question in self.answers:
            return self.answers.pop(question)
        assert view.file
        read_requests, requests = [self], [picks(self.inputs)]
        used = size = bytes_needed(view, requests[0])
        room = view.file.budget.room(view.file, size, entries_of(requests[0])) if self.later else 0
        # An answer that nobody took shows that batches are not all asked the same, and then nothing is guessed.
        later = self.later() if self.later and not self.answers and len(view.file.hot) < view.file.rows else iter(())
        self.answers.clear()
        while len(read_requests) < MAX_BATCHES and used + size <= room and (read_request := next(later, None)):
            request = picks(read_request.inputs)
            used += bytes_needed(view, request)
            if used > room or read_request.answers:
                break
            read_requests.append(read_request)
            requests.append(request)
        own, *others = read_packed(view, requests)
        for read_request, answer in zip(read_requests[1:], others, strict=True):
            read_request.answers[question] = answer
        return own


def reading_ahead(batches: Iterator[Batch]) -> Generator[Batch, None, None]:
    """The same batches. Those without a table on disk are made no earlier than they would be."""
    waiting: deque[Batch | Exception] = deque()

    def later(table: PackedMatrix) -> Iterator[ReadRequest]:
        for at in count():
            if at == len(waiting):
                try:
                    waiting.append(next(batches))
                except StopIteration:
                    return
                except Exception as error:  # It belongs to that batch's turn.
                    waiting.append(error)
            if isinstance(coming := waiting[at], Exception):
                return
            yield from [
                read_request for read_request in coming.data.get(READ_REQUESTS, ()) if read_request.table is table
            ][:1]

    try:
        while batch := waiting.popleft() if waiting else next(batches, None):
            if isinstance(batch, Exception):
                raise batch
            read_requests: list[ReadRequest] = batch.data.pop(READ_REQUESTS, []) if isinstance(batch, Batch) else []
            budgets: set[MemoryBudget] = {
                read_request.table.file.budget for read_request in read_requests if read_request.table.file
            }
            for read_request in read_requests:
                read_request.later = partial(later, read_request.table)
            for budget in budgets:
                budget.before_step()
            try:
                yield batch
            finally:
                for read_request in read_requests:
                    read_request.later = None
                    read_request.answers.clear()
            for budget in budgets:
                budget.after_step()
    finally:
        waiting.clear()
