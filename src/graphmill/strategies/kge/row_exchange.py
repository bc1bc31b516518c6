"""The rows of a sharded table that each step reads and changes, most of which travel while a step is computed.

Steps are known in advance, and each changes exactly the rows that it reads. So only a row that two steps in a row use
must go to its owner and come back between them. While step t is computed, the other gradients of step t - 1 go home and
the other rows of step t + 1 come. Each row still takes one step for the sum of its gradients, in one process's order.

A row that one rank alone uses in a step, and has a place for in its cache, is *lent* to it. That rank then updates the
row itself, and nothing travels until another rank needs the row and the owner *recalls* it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.partition.rows import copy_rows
from graphmill.runtime.embedding import EmbeddingTable, sum_by_id
from graphmill.runtime.ranks.coalescing import Exchanges, Message
from graphmill.runtime.shards import ShardedTable

# What an owner says of a row that a rank asked for.
_LATE = 1  # The step before uses it too.
_LENT = 2  # The rank is to update it.
_KEPT = 4  # The rank's cache has it as it now is.
_NOBODY = -1
_FLUSH_BYTES = 64 << 20  # Lent rows come back in a round for each so much of a rank's share of the table.


@dataclass
class _Requests:
    """The rows of one step that pass between this rank and its peers, as one end sees them. Both ends list the same
    different (peer, row) pairs in the same order, and so know from their marks what each message holds."""

    peers: Array
    rows: Array  # ids at the end that asks, places in the table at the owner's
    uses: Array  # the pair of each use by a chunk, peer by peer, in the chunks' order
    marks: Array
    urgent: Array  # whether the next step uses the row too

    @classmethod
    def of(cls, peers: Array, rows: Array, count: int) -> _Requests:
        keys, uses = np.unique(peers.astype(np.int64) * count + rows, return_inverse=True)
        return cls(keys // count, keys % count, uses, np.zeros(len(keys), np.uint8), np.zeros(len(keys), bool))

    def marked(self, mark: int) -> Array:
        found: Array = (self.marks & mark) != 0
        return found

    def travelling(self, late: bool) -> Array:
        """The pairs whose rows the owner sends, before or after the end of the step before."""
        return np.flatnonzero(self.marks & (_LATE | _KEPT) == _LATE * late)

    def returning(self, urgent: bool) -> Array:
        """The uses whose gradients go to the owner, before or during the next step."""
        return np.flatnonzero((~self.marked(_LENT) & (self.urgent == urgent))[self.uses])


class _Recalls(NamedTuple):
    places: Array  # of the rows that come back to this rank
    senders: Array
    slots: Array  # in the cache, of those that it sends back
    peers: Array


@dataclass
class _StepRows:
    order: Array  # positions among the chunks' ids, by owner
    wanted: _Requests
    served: _Requests
    rows: Array  # one for each of the chunks' ids
    late_recall: _Recalls
    gradients: Array | None = None  # like `rows`, from the step's end until the last of them have gone home
    lr_scale: float = 1.0


class RowExchange:
    """Each step is `during`, then `after`, and the first is preceded by both. They are collectives."""

    def __init__(self, table: ShardedTable, hot: Array) -> None:
        """`hot` are the ids of other ranks' rows that have a place in this one's cache, ascending."""
        self.table, self.hot = table, hot
        self.cache = EmbeddingTable.create(len(hot), table.width, table.lr)
        self.rows_from_cache = self.rows_from_others = 0
        self._own = EmbeddingTable(table.rows, table.accumulators, table.lr)
        self._borrowers = np.full(len(table.ids), _NOBODY, np.int16)
        self._flags = np.zeros(len(table.ids), bool)  # clear between uses
        self._previous: _StepRows | None = None
        self._current: _StepRows | None = None
        self._next: _StepRows | None = None

    @property
    def rows(self) -> Array:
        """For the ids that `during` was last given, once `after` has followed it."""
        assert self._current
        return self._current.rows

    def forget(self) -> None:
        """Drop whatever is lent or on its way: the owners' rows are the true ones."""
        self._borrowers[:] = _NOBODY
        self._previous = self._current = self._next = None

    def during(self, ids: Array) -> Exchanges:
        """What can travel while this step is computed. `ids` are those of the next, chunk after chunk."""
        table, current = self.table, self._current
        order = table.owners[ids].argsort(kind="stable")
        ids = ids[order]
        owners = table.owners[ids]
        asked, *gradients = yield [Message(2 * ids + self._has_slot(ids), owners), *self._return(self._previous, False)]
        self._apply(self._previous, False, gradients)
        self._previous = None

        wanted = _Requests.of(owners, ids, table.count)
        served = _Requests.of(asked.peers, table.ids.searchsorted(asked.rows >> 1), max(1, len(table.ids)))
        recalled, borrowers, late = self._lend(served, asked.rows & 1)
        sent = [Message(served.marks, served.peers, wanted.peers), Message(2 * table.ids[recalled] + late, borrowers)]
        if current:
            current.served.urgent = self._among(current.served.rows, served.rows)
            sent.append(Message(current.served.urgent, current.served.peers, current.wanted.peers))
        marks, due, *urgent = yield sent
        wanted.marks = marks.rows
        if current:
            current.wanted.urgent = urgent[0].rows

        slots, due_late = self.hot.searchsorted(due.rows >> 1), (due.rows & 1).astype(bool)
        now, later = (
            _Recalls(
                recalled[late == when], borrowers[late == when], slots[due_late == when], due.peers[due_late == when]
            )
            for when in (False, True)
        )
        self._take_back(now, (yield self._give_back(now)))
        self._next = _StepRows(order, wanted, served, buffers.empty((len(ids), table.width)), later)
        yield from self._deliver(self._next, late=False)

    def after(self, gradients: Array, lr_scale: float) -> Exchanges:
        """What the next step must wait for. `gradients` are those of `rows`, and are kept for a while."""
        done, coming = self._current, self._next
        assert coming
        if done:
            done.gradients, done.lr_scale = gradients, lr_scale
            lent = np.flatnonzero(done.wanted.marked(_LENT)[done.wanted.uses])
            slots = self.hot.searchsorted(done.wanted.rows[done.wanted.uses[lent]])
            self.cache.update(*sum_by_id([slots], [_take(gradients, done.order[lent])]), lr_scale)
        received = yield [*self._give_back(coming.late_recall), *self._return(done, True)]
        self._take_back(coming.late_recall, received[:2])
        self._apply(done, True, received[2:])
        yield from self._deliver(coming, late=True)
        kept = np.flatnonzero(coming.wanted.marked(_KEPT))
        self._place(coming, kept, self.cache.rows, self.hot.searchsorted(coming.wanted.rows[kept]))
        self.rows_from_cache += len(kept)
        self.rows_from_others += int(np.count_nonzero(coming.wanted.peers != self.table.ranks.rank)) - len(kept)
        self._previous, self._current, self._next = done, coming, None

    def flush(self) -> Exchanges:
        """Between steps, bring the owners' rows up to date, so that the table can be read. What is lent stays so."""
        table = self.table
        self._apply(self._previous, False, (yield self._return(self._previous, False)))
        self._previous = None
        rounds = -(-4 * table.count * table.width // (table.ranks.size * _FLUSH_BYTES))
        for places in np.array_split(np.flatnonzero(self._borrowers != _NOBODY), rounds):
            places = places[self._borrowers[places].argsort(kind="stable")]
            (due,) = yield [Message(table.ids[places], self._borrowers[places])]
            recall = _Recalls(places, self._borrowers[places], self.hot.searchsorted(due.rows), due.peers)
            self._take_back(recall, (yield self._give_back(recall)))

    def _lend(self, served: _Requests, has_slot: Array) -> tuple[Array, Array, Array]:
        """Mark the rows that were asked for. Returns those to recall, from whom, and whether only after this step."""
        rows, pair_of, users = np.unique(served.rows, return_inverse=True, return_counts=True)
        late = self._among(rows, self._current.served.rows if self._current else rows[:0])
        lent = users[pair_of] == 1
        lent[served.uses] &= has_slot.astype(bool)
        before = self._borrowers[rows]
        served.marks[:] = _LATE * late[pair_of] + _LENT * lent + _KEPT * (before[pair_of] == served.peers)
        self._borrowers[served.rows] = np.where(lent, served.peers, _NOBODY)
        moved = np.flatnonzero((before != _NOBODY) & (before != self._borrowers[rows]))
        moved = moved[before[moved].argsort(kind="stable")]
        return rows[moved], before[moved], late[moved]

    def _deliver(self, step: _StepRows, late: bool) -> Exchanges:
        """A row that is lent takes its accumulator along."""
        served, wanted = step.served, step.wanted
        going, coming = served.travelling(late), wanted.travelling(late)
        lending, borrowing = going[served.marked(_LENT)[going]], np.flatnonzero(wanted.marked(_LENT)[coming])
        rows, accumulators = yield [
            Message(_take(self._own.rows, served.rows[going]), served.peers[going], wanted.peers[coming]),
            Message(
                self._own.accumulators[served.rows[lending]], served.peers[lending], wanted.peers[coming[borrowing]]
            ),
        ]
        slots = self.hot.searchsorted(wanted.rows[coming[borrowing]])
        copy_rows(rows.rows, borrowing, self.cache.rows, slots)
        self.cache.accumulators[slots] = accumulators.rows
        self._place(step, coming, rows.rows, np.arange(len(coming)))

    def _place(self, step: _StepRows, pairs: Array, source: Array, source_rows: Array) -> None:
        """Copy each pair's row to all of its uses."""
        found = np.full(len(step.wanted.rows), -1)
        found[pairs] = source_rows
        found = found[step.wanted.uses]
        copy_rows(source, found[found >= 0], step.rows, step.order[found >= 0])

    def _return(self, step: _StepRows | None, urgent: bool) -> list[Message]:
        if step is None or step.gradients is None:
            return []
        going, coming = step.wanted.returning(urgent), step.served.returning(urgent)
        peers, senders = step.wanted.peers[step.wanted.uses[going]], step.served.peers[step.served.uses[coming]]
        return [Message(_take(step.gradients, step.order[going]), peers, senders)]

    def _apply(self, step: _StepRows | None, urgent: bool, gradients: list[Message]) -> None:
        """An owner adds up rank 0's gradients, then rank 1's: the order of one process that had them all."""
        if step and gradients:
            places = step.served.rows[step.served.uses[step.served.returning(urgent)]]
            self._own.update(*sum_by_id([places], [gradients[0].rows]), step.lr_scale)

    def _give_back(self, recall: _Recalls) -> list[Message]:
        parts = _take(self.cache.rows, recall.slots), self.cache.accumulators[recall.slots]
        return [Message(part, recall.peers, recall.senders) for part in parts]

    def _take_back(self, recall: _Recalls, received: list[Message]) -> None:
        self._own.rows[recall.places], self._own.accumulators[recall.places] = (message.rows for message in received)

    def _has_slot(self, ids: Array) -> Array:
        found: Array = self.hot.searchsorted(ids, "right") - self.hot.searchsorted(ids)
        return found

    def _among(self, places: Array, others: Array) -> Array:
        self._flags[others] = True
        found: Array = self._flags[places]
        self._flags[others] = False
        return found


def _take(rows: Array, places: Array) -> Array:
    return EmbeddingTable(rows).gather(places, buffers.empty((len(places), rows.shape[1])))


def hottest_remote_rows(table: ShardedTable, uses: Array, most: int) -> Array:
    """The `most` ids of other ranks' rows that have the most `uses`, ascending."""
    remote = np.flatnonzero(table.owners != table.ranks.rank)
    if most < len(remote):
        remote = np.sort(remote[np.argpartition(-uses[remote], most)[:most]])
    return remote
