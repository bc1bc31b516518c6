"""Rank 0's part: it takes the slices, appends them to the store, and publishes."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from graphmill.runtime.signals import StopRequest
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.segment_rows import SegmentRows
from graphmill.store.manifest import StreamSegments, TableFormats
from graphmill.store.records import LATEST, UNDATED, Array, Records, join
from graphmill.store.row_tables import ARRIVAL, numbers
from graphmill.stream import gate
from graphmill.stream.appending import Compactor, append, show_to_readers, with_catalogue
from graphmill.stream.clock import SECOND
from graphmill.stream.config import Config
from graphmill.stream.executors.learner import KIND, SEARCH, TASK
from graphmill.stream.feeds.arrivals import HISTORY, Arrival, Rewind, Waiting
from graphmill.stream.feeds.feed import Feed
from graphmill.stream.feeds.gaps import LEAP
from graphmill.stream.feeds.standing import missing_rows
from graphmill.stream.ledger import (
    LEDGER,
    STORE,
    CheckpointEntry,
    Cursor,
    Fallback,
    FeatureSchema,
    InputSchema,
    Ledger,
    LogEntry,
    is_stream,
    read_ledger,
)
from graphmill.stream.model import ModelState
from graphmill.stream.monitor import LOG, PROMETHEUS, STATUS, Monitor, add_to_totals
from graphmill.stream.publisher import FOLDERS, Publisher
from graphmill.stream.rollbacks import REQUEST, rewind, serve_request
from graphmill.stream.summary import format_slice
from graphmill.stream.upgrading import drop_undone_slices, with_gaps
from graphmill.stream.versions import slice_end
from graphmill.support.errors import InputError
from graphmill.support.folders import LOCK, FolderLocked, exclusive

_ORDER_SECONDS = 0.2  # While nothing comes, the other ranks and a signal are attended to this often.

log = logging.getLogger("graphmill")


class Command(Struct):
    """What every rank does next."""

    what: Literal["wait", "restore", "learn", "finish", "stop"]
    entry: LogEntry | None = None
    store: StreamSegments | None = None
    segment: str | None = None
    executors_done: int = 0
    schema: FeatureSchema | None = None
    reading: InputSchema | None = None
    checkpoints: list[CheckpointEntry] = []  # to restore, as rank 0 has


@dataclass
class _PendingSlice:
    """A slice that has not been committed, and the ledger's state before it."""

    arrival: Arrival
    cursor: Cursor
    store: StreamSegments
    on_fallback: bool


@contextmanager
def leading(config: Config, until: int | None, model: ModelState, history: SegmentReader) -> Iterator[Leader]:
    """Hold the stream's folder. However the block ends, the folder is left as its last commit has it."""
    out = config.out
    _check_folder(out)
    with ExitStack() as stack:
        feed = None if is_stream(out) else Feed(config, Cursor(), until)  # Now, so that bad input leaves no folder.
        if feed and model.notes.get(KIND) == "gnn" and not feed.may_have_labels:
            raise config.file.fault(
                ("data",),
                "has no labels of nodes, so `gnn` would learn nothing. Give a table of `nodes` with a `label` column. "
                "To learn from the edges alone, use `kge`.",
            )
        try:
            stack.enter_context(exclusive(out))
        except FolderLocked:
            raise InputError(
                f"{out}: another trainer is running on this folder. Stop it, or choose another `out`."
            ) from None
        ledger = _resumed_ledger(config) if is_stream(out) else _new_ledger(config)
        if feed is None or ledger.versions:
            feed = Feed(config, ledger.cursor, until)
        leader = Leader(config, ledger, model, history, stack.enter_context(feed))
        try:
            yield leader
        except BaseException as error:
            leader.close("stopped" if isinstance(error, KeyboardInterrupt) else "failed", str(error))
            raise
        leader.close(leader.ending, "")


class Leader:
    def __init__(self, config: Config, ledger: Ledger, model: ModelState, history: SegmentReader, feed: Feed) -> None:
        self.config, self.ledger, self.model, self.history, self.feed = config, ledger, model, history, feed
        self.publisher = Publisher(config.out, ledger, model, config.written.publish.keep_bases)
        self.monitor, self.compactor = Monitor(config.out), Compactor(config.out / STORE)
        self.ending = "stopped"
        self._awaited, self._started = "", time.perf_counter()
        self._turn: _PendingSlice | None = None
        self._has_catalogue = False
        self._restored: list[CheckpointEntry] = []  # from which this rank has taken its model, and the others not yet

    def recover(self) -> None:
        """Finish what the last trainer had committed, but not yet shown. The model has been restored."""
        self.publisher.tidy(self.ledger)
        self.monitor.write_log(self.ledger)
        if self.ledger.versions:
            drop_undone_slices(self.publisher)
            show_to_readers(self.config.out / STORE, self.ledger.published_store)
            self.publisher.write_what_is_due(self.config.base_every)
            if resumed := self.ledger.current or self.ledger.last:
                log.info(
                    f"{self.config.out}: resumes {'in' if self.ledger.current else 'after'} the slice {resumed.label}"
                )

    def begin(self) -> None:
        """The executors have started, so a new stream has its first base."""
        if not self.ledger.versions:
            self.ledger.task = self.model.notes[TASK] if self.model.notes.get(KIND) == SEARCH else None
            self.publisher.write_base()
            self.publisher.write_checkpoint(full=True)
            self.publisher.commit()
        self.monitor.show("starting", "", self.ledger)

    def next_order(self, request: StopRequest) -> Command:
        ledger = self.ledger
        if request.signal:
            return Command("stop")
        self._started = time.perf_counter()
        if not self._restored and ledger.current is None and self._turn is None:
            order = None if self._roll_back() else self._next_turn()
            if order:
                return order
        elif not self._restored and self._turn is None:
            self._roll_back()
        if self._restored:
            order, self._restored, self._has_catalogue = Command("restore", checkpoints=self._restored), [], False
            return order
        if ledger.current is None:
            self._take_in()
        assert ledger.current
        self.monitor.show("learning", ledger.current.label, ledger)
        about = ledger.cursor.features, ledger.cursor.reading
        return Command("learn", ledger.current, ledger.store, ledger.segment, ledger.executors_done, *about)

    def commit(self, entry: LogEntry, executors_done: int, final: bool) -> None:
        """Publish the model if the gate lets it, and make all that the slice has done so far last."""
        ledger, turn, rules, started = self.ledger, self._turn, self.config.written.gate, time.perf_counter()
        if not final and (ledger.fallback or gate.objection(rules, ledger.gate, entry.metrics, final)):
            return  # No reader may see a slice that may yet be undone.
        if turn and turn.on_fallback:
            if not gate.passes(rules, ledger.gate, entry.metrics):
                self._undo(turn)
                ledger.cursor, ledger.current, turn.on_fallback = turn.cursor, None, False
                return
            self._return_to_fallback()
        entry.held_back = gate.objection(rules, ledger.gate, entry.metrics, final)
        if not entry.held_back:
            self._publish(entry)
        elif turn and rules and rules.metric in entry.metrics and not ledger.fallback:
            if gate.model_is_behind(ledger.gate):
                ledger.fallback = Fallback(ledger.checkpoints[-1].number, turn.store)
            else:
                self._undo(turn)
        self.publisher.write_checkpoint(full=False)
        entry.seconds["publish"] = entry.seconds.get("publish", 0) + time.perf_counter() - started
        entry.seconds["total"] = entry.seconds.get("total", 0) + time.perf_counter() - self._started
        self._started, self._turn = time.perf_counter(), None
        ledger.current, ledger.executors_done = entry, executors_done
        if final:
            self._close_slice(entry)
        self.publisher.commit()
        if final:
            self.monitor.write_log(ledger)
            self.monitor.show("waiting", "", ledger, anew=True)
            (log.warning if entry.held_back else log.info)(format_slice(msgspec.to_builtins(entry)))
            self.history.show(ledger.store)
            self.compactor.start(self.history, min(ledger.store.since, slice_end(ledger, ledger.versions[0])))
            self.publisher.write_what_is_due(self.config.base_every)
        if self._restored:  # The commit may have retired those files.
            self._restored = ledger.checkpoints

    def close(self, state: str, detail: str) -> None:
        self.compactor.close()
        with suppress(InputError, OSError):
            committed = read_ledger(self.config.out)
            self.publisher.tidy(committed)
            self.monitor.show(state, detail, committed)

    def _next_turn(self) -> Command | None:
        """An order, if there is nothing to learn or to restore."""
        ledger, item = self.ledger, self.feed.next(_ORDER_SECONDS)
        if item is None:
            self._finish_compaction()
            self.ending = "finished"
            return Command("finish")
        if isinstance(item, Waiting):
            if item.reason:
                log.info(f"waiting for {item.reason}")
            self._awaited = item.reason or self._awaited
            self.monitor.show("waiting", self._awaited and f"for {self._awaited}", ledger)
            return Command("wait")
        self._started, self._awaited = time.perf_counter(), ""
        if isinstance(item, Rewind):
            log.warning(item.reason)
            self.compactor.cancel()
            rewind(self.publisher, item)
            self._restored = ledger.checkpoints
            return None
        for fault in item.set_aside:
            log.warning(f"the slice {fault.label} is set aside: {fault.message}")
        self._turn = _PendingSlice(item, ledger.cursor, ledger.store, on_fallback=ledger.fallback is not None)
        if ledger.fallback:
            self._restore(ledger.fallback.checkpoint)
        return None

    def _roll_back(self) -> bool:
        if (self.config.out / REQUEST).exists():
            self.compactor.cancel()
            if serve_request(self.publisher):
                self._restored = self.ledger.checkpoints
        return bool(self._restored)

    def _restore(self, checkpoint: int) -> None:
        self._restored = [one for one in self.ledger.checkpoints if one.number <= checkpoint]
        self.model.restore(self.config.out, self._restored, checkpoint)

    def _undo(self, turn: _PendingSlice) -> None:
        ledger = self.ledger
        self.publisher.discard(ledger.segment)
        ledger.store, ledger.segment = turn.store, None
        self.history.show(ledger.store)
        self._restore(ledger.checkpoints[-1].number)

    def _return_to_fallback(self) -> None:
        assert self.ledger.fallback
        self.compactor.cancel()
        self.publisher.forget_checkpoints(after=self.ledger.fallback.checkpoint)
        self.ledger.fallback = None

    def _publish(self, entry: LogEntry) -> None:
        ledger = self.ledger
        if ledger.fallback:
            log.warning(
                f"{entry.label}: passes the gate only with the slices that were learned behind it, so they stay"
            )
            ledger.fallback = None
        if self.model.changed or not entry.published:
            version = self.publisher.write_delta(entry.label)
            assert version.delta
            entry.published, entry.versions = True, [*entry.versions, version.number]
            entry.delta_bytes += version.delta.bytes
            if self._turn and entry.missing_before >= LEAP and self.config.expire_after:
                version.earlier_store = self._turn.store  # If its date is wrong, so is what it made expire.

    def _take_in(self) -> None:
        assert self._turn
        config, ledger, arrival = self.config, self.ledger, self._turn.arrival
        store, records = ledger.published_store if self._turn.on_fallback else ledger.store, arrival.records
        formats = arrival.cursor.reading and arrival.cursor.reading.formats
        if self.feed.catalogue and formats:
            records = join([self._missing_rows(store, records), records])
        elif self.feed.catalogue:
            self.history.show(store)
            records = with_catalogue(records, self.feed.catalogue, self.history)
        records = records.mirrored() if config.data.undirected and not config.by_table else join([records])
        start, stop = config.interval.times(arrival.index)
        expiry, since = config.expire_after, None
        if arrival.label == HISTORY and (dated := _own_times(records, config)).size:
            start = min(start, int(dated.min()))  # Its labels must not see what came after them.
        elif expiry is not None:
            since = config.interval.times(arrival.index + 1 - expiry).start
        if not (
            config.searches or (records.label_times != UNDATED).any()
        ):  # Only a label's own time needs those of the edges.
            records = records.at(UNDATED)
        ledger.store, ledger.segment = append(config.out / STORE, store, records.within(start, stop), since)
        ledger.store = replace(ledger.store, numeric_labels=config.has_numeric_labels(arrival.cursor.reading))
        ledger.store = replace(ledger.store, formats=formats)
        ledger.cursor, ledger.executors_done = arrival.cursor, 0
        ledger.current = LogEntry(
            label=arrival.label,
            index=arrival.index,
            examples=arrival.examples,
            late_examples=arrival.late_examples,
            missing_before=arrival.missing,
            set_aside=[fault.message for fault in arrival.set_aside],
            left_out=arrival.left_out,
            ready_at=arrival.ready_at,
            seconds={"read": arrival.read_seconds, "append": time.perf_counter() - self._started},
        )

    def _missing_rows(self, store: StreamSegments, arriving: Records) -> Records:
        """The catalogue is compared with the store until that has all of it, and again after each restore."""
        if self._has_catalogue:
            return Records()
        assert self.feed.catalogue
        self.history.show(store)
        stored = SegmentRows.of(self.history, LATEST - 1).followed_by(arriving, TableFormats())
        self._has_catalogue = not (missing := missing_rows(self.feed.catalogue, stored)).tables
        return missing

    def _close_slice(self, entry: LogEntry) -> None:
        ledger, interval = self.ledger, self.config.interval
        entry.rows, entry.edges, entry.finished_at = self.model.rows, self.history.edges, time.time()
        entry.seconds = {stage: round(seconds, 6) for stage, seconds in entry.seconds.items()}
        if entry.ready_at is not None:
            entry.lag_seconds = max(0.0, entry.finished_at - entry.ready_at)
        if interval.dated:
            entry.event_lag_seconds = entry.finished_at - interval.start(entry.index + 1) / SECOND
        ledger.store = self.compactor.apply(ledger.store, self.history)
        ledger.current, ledger.segment, ledger.executors_done = None, None, 0
        ledger.last, ledger.log_bytes, ledger.totals = (
            entry,
            self.monitor.log_bytes,
            add_to_totals(ledger.totals, entry),
        )

    def _finish_compaction(self) -> None:
        """A trainer that is started for one slice at a time would otherwise never keep a merge."""
        if (store := self.compactor.apply(self.ledger.store, self.history, wait=True)) != self.ledger.store:
            self.ledger.store = store
            self.publisher.commit()


def _own_times(records: Records, config: Config) -> Array:
    """Those that the history's rows must keep."""
    times = [records.label_times, *(numbers(table, ARRIVAL) for table in records.tables.values())]
    every = np.concatenate(times + [records.edge_times] * config.searches)
    return np.asarray(every[every != UNDATED])


def _fixed(config: Config) -> dict[str, object]:
    return {
        "interval": [config.interval.size, config.interval.unit],
        "data.kind": "triples" if config.triples else "edges",
        "data.undirected": config.data.undirected,
    }


def _new_ledger(config: Config) -> Ledger:
    store = StreamSegments(config.triples, config.data.undirected, config.interval.dated)
    return Ledger(identity=secrets.token_hex(8), fixed=_fixed(config), store=store)


def _resumed_ledger(config: Config) -> Ledger:
    ledger = read_ledger(config.out)
    if ledger.store.files and bool(ledger.store.formats) != config.by_table:
        message = f"has another task than {config.out} was started with. Change it back, or choose another `out`."
        raise config.file.fault(("executor",), message)
    for key, value in _fixed(config).items():
        if ledger.fixed[key] != value:
            message = f"is not what {config.out} was started with. Change it back, or choose another `out`."
            raise config.file.fault(tuple(key.split(".")), message)
    ledger.cursor = with_gaps(config, config.out, ledger)
    return ledger


def _check_folder(out: Path) -> None:
    if out.exists() and not is_stream(out):
        if not out.is_dir():
            raise InputError(f"{out}: is a file, and `out` is a folder. Choose another.")
        ours = {*FOLDERS, LOCK, LOG, STATUS, PROMETHEUS, f".{LEDGER}.partial", "lost+found"}
        inside = (path.name for name in FOLDERS if (out / name).is_dir() for path in (out / name).iterdir())
        # Before its first commit a stream has written only number 0. Anything more is a stream that lost its ledger.
        if {path.name for path in out.iterdir()} - ours or not all("00000000" in name for name in inside):
            raise InputError(f"{out}: has other files, and no {LEDGER}. Choose a new or an empty folder as `out`.")
