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
TICKETS = "_tickets"  # Under this name the fetch stages leave them in a batch.


@dataclass(eq=False)
class Ticket:
    """One batch's claim on one table."""

    table: PackedMatrix
    inputs: Inputs
    later: Callable[[], Iterator[Ticket]] | None = None  # the claims of the batches that follow
    answers: dict[Hashable, Array] = field(default_factory=dict)

    def read(self, view: PackedMatrix, asker: Hashable, picks: Callable[[Inputs], Picks]) -> Array:
        """`view` is the table or a scaled view of it. The same `asker` must have the same `picks` for every batch."""
        question = view, asker
        if question in self.answers:
            return self.answers.pop(question)
        assert view.file
        tickets, requests = [self], [picks(self.inputs)]
        used = size = bytes_needed(view, requests[0])
        room = view.file.budget.room(view.file, size, entries_of(requests[0])) if self.later else 0
        # An answer that nobody took shows that batches are not all asked the same, and then nothing is guessed.
        later = self.later() if self.later and not self.answers and len(view.file.hot) < view.file.rows else iter(())
        self.answers.clear()
        while len(tickets) < MAX_BATCHES and used + size <= room and (ticket := next(later, None)):
            request = picks(ticket.inputs)
            used += bytes_needed(view, request)
            if used > room or ticket.answers:
                break
            tickets.append(ticket)
            requests.append(request)
        own, *others = read_packed(view, requests)
        for ticket, answer in zip(tickets[1:], others, strict=True):
            ticket.answers[question] = answer
        return own


def reading_ahead(batches: Iterator[Batch]) -> Generator[Batch, None, None]:
    """The same batches. Those without a table on disk are made no earlier than they would be."""
    waiting: deque[Batch | Exception] = deque()

    def later(table: PackedMatrix) -> Iterator[Ticket]:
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
            yield from [ticket for ticket in coming.data.get(TICKETS, ()) if ticket.table is table][:1]

    try:
        while batch := waiting.popleft() if waiting else next(batches, None):
            if isinstance(batch, Exception):
                raise batch
            tickets: list[Ticket] = batch.data.pop(TICKETS, []) if isinstance(batch, Batch) else []
            budgets: set[MemoryBudget] = {ticket.table.file.budget for ticket in tickets if ticket.table.file}
            for ticket in tickets:
                ticket.later = partial(later, ticket.table)
            for budget in budgets:
                budget.before_step()
            try:
                yield batch
            finally:
                for ticket in tickets:
                    ticket.later = None
                    ticket.answers.clear()
            for budget in budgets:
                budget.after_step()
    finally:
        waiting.clear()
