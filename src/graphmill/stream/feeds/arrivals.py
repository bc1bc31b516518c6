"""What a source hands to the trainer."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphmill.store.records import Records
from graphmill.stream.ledger import Cursor

HISTORY = "history"  # The label of the slice that holds what came before the stream.


@dataclass(frozen=True)
class RejectedInput:
    label: str
    message: str


@dataclass
class Arrival:
    index: int
    label: str
    cursor: Cursor  # where the source goes on, once this slice is learned
    records: Records = field(default_factory=Records)
    examples: int = 0  # its own input rows
    late_examples: int = 0  # those that came too late for an earlier slice
    ready_at: float | None = None  # Unix time
    read_seconds: float = 0.0
    missing: int = 0  # slices that were skipped just before it
    set_aside: list[RejectedInput] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rewind:
    """The last slices were misdated. The stream forgets them, and goes on from `cursor`."""

    cursor: Cursor
    reason: str


@dataclass(frozen=True)
class Waiting:
    reason: str
    seconds: float  # until the next look
