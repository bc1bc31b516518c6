"""Rank 0's part: it takes the slices, appends them to the store, and publishes."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from graphmill.runtime.signals import StopRequest
from graphmill.store.manifest import Appended
from graphmill.store.records import join
from graphmill.stream import gate
from graphmill.stream.appending import Compactor, append, show_to_readers, with_catalogue
from graphmill.stream.clock import SECOND
from graphmill.stream.config import Config
from graphmill.stream.history import History
from graphmill.stream.ledger import LEDGER, STORE, Checkpoint, Cursor, Entry, Ledger, is_stream, read_ledger
from graphmill.stream.model import Model
from graphmill.stream.monitor import LOG, PROMETHEUS, STATUS, Monitor, add_to_totals
from graphmill.stream.publisher import FOLDERS, Publisher
from graphmill.stream.rollbacks import serve_request
from graphmill.stream.sources.arrivals import Arrival, Waiting
from graphmill.stream.sources.feed import Feed
from graphmill.stream.summary import format_slice
from graphmill.support.errors import InputError
from graphmill.support.folders import LOCK, Busy, exclusive

_ORDER_SECONDS = 0.2  # While nothing comes, the other ranks and a signal are attended to this often.

log = logging.getLogger("graphmill")


class Order(Struct):
    """What every rank does next."""

    what: Literal["wait", "restore", "learn", "finish", "stop"]
    entry: Entry | None = None
    store: Appended | None = None
    segment: str | None = None
    executors_done: int = 0
    checkpoints: list[Checkpoint] = []  # to restore


@contextmanager
def leading(config: Config, until: int | None, model: Model, history: History) -> Iterator[Leader]:
    """Hold the stream's folder. However the block ends, the folder is left as its last commit has it."""
    out = config.out
    _check_folder(out)
    with ExitStack() as stack:
        feed = None if is_stream(out) else Feed(config, Cursor(), until)  # Now, so that bad input leaves no folder.
        try:
            stack.enter_context(exclusive(out))
        except Busy:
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
    def __init__(self, config: Config, ledger: Ledger, model: Model, history: History, feed: Feed) -> None:
        self.config, self.ledger, self.model, self.history, self.feed = config, ledger, model, history, feed
        self.publisher = Publisher(config.out, ledger, model, config.written.publish.keep_bases)
        self.monitor, self.compactor = Monitor(config.out), Compactor(config.out / STORE)
        self.ending = "stopped"
        self._awaited, self._started = "", time.perf_counter()

    def recover(self) -> None:
        """Finish what the last trainer had committed, but not yet shown. The model has been restored."""
        self.publisher.tidy(self.ledger)
        self.monitor.write_log(self.ledger)
        if self.ledger.versions:
            show_to_readers(self.config.out / STORE, self.ledger.store)
            self.publisher.write_what_is_due(self.config.base_every)
            if resumed := self.ledger.current or self.ledger.last:
                log.info(
                    f"{self.config.out}: resumes {'in' if self.ledger.current else 'after'} the slice {resumed.label}"
                )

    def begin(self) -> None:
        """The executors have started, so a new stream has its first base."""
        if not self.ledger.versions:
            self.publisher.write_base()
            self.publisher.write_checkpoint(full=True)
            self.publisher.commit()
        self.monitor.show("starting", "", self.ledger)

    def next_order(self, request: StopRequest) -> Order:
        ledger = self.ledger
        if request.signal:
            return Order("stop")
        if serve_request(self.publisher):
            return Order("restore", checkpoints=ledger.checkpoints)
        self._started = time.perf_counter()
        if ledger.current is None:
            item = self.feed.next(_ORDER_SECONDS)
            if item is None:
                self._finish_compaction()
                self.ending = "finished"
                return Order("finish")
            if isinstance(item, Waiting):
                if item.reason:
                    log.info(f"waiting for {item.reason}")
                self._awaited = item.reason or self._awaited
                self.monitor.show("waiting", self._awaited and f"for {self._awaited}", ledger)
                return Order("wait")
            self._started, self._awaited = time.perf_counter(), ""
            self._take_in(item)
        assert ledger.current
        self.monitor.show("learning", ledger.current.label, ledger)
        return Order("learn", ledger.current, ledger.store, ledger.segment, ledger.executors_done)

    def commit(self, entry: Entry, executors_done: int, final: bool) -> None:
        """Publish the model if the gate lets it, and make all that the slice has done so far last."""
        ledger, started = self.ledger, time.perf_counter()
        entry.held_back = gate.objection(self.config.written.gate, ledger.gate, entry.metrics, final)
        if not entry.held_back and (self.model.changed or not entry.published):
            version = self.publisher.write_delta(entry.label)
            assert version.delta
            entry.published, entry.versions = True, [*entry.versions, version.number]
            entry.delta_bytes += version.delta.bytes
        self.publisher.write_checkpoint(full=False)
        entry.seconds["publish"] = entry.seconds.get("publish", 0) + time.perf_counter() - started
        entry.seconds["total"] = entry.seconds.get("total", 0) + time.perf_counter() - self._started
        self._started = time.perf_counter()
        ledger.current, ledger.executors_done = entry, executors_done
        if final:
            self._close_slice(entry)
        self.publisher.commit()
        if final:
            self.monitor.write_log(ledger)
            self.monitor.show("waiting", "", ledger, anew=True)
            (log.warning if entry.held_back else log.info)(format_slice(msgspec.to_builtins(entry)))
            self.history.show(ledger.store)
            self.compactor.start(self.history)
            self.publisher.write_what_is_due(self.config.base_every)

    def close(self, state: str, detail: str) -> None:
        self.compactor.close()
        with suppress(InputError, OSError):
            committed = read_ledger(self.config.out)
            self.publisher.tidy(committed)
            self.monitor.show(state, detail, committed)

    def _take_in(self, arrival: Arrival) -> None:
        config, ledger, records = self.config, self.ledger, arrival.records
        for fault in arrival.set_aside:
            log.warning(f"the slice {fault.label} is set aside: {fault.message}")
        if self.feed.catalogue:
            records = with_catalogue(records, self.feed.catalogue, self.history)
        records = (records.mirrored() if config.data.undirected else join([records])).at(
            config.interval.start(arrival.index)
        )
        expiry = config.expire_after
        since = None if expiry is None else config.interval.start(max(arrival.index + 1 - expiry, _earliest(config)))
        ledger.store, ledger.segment = append(config.out / STORE, ledger.store, records, since)
        ledger.cursor, ledger.executors_done = arrival.cursor, 0
        ledger.current = Entry(
            label=arrival.label,
            index=arrival.index,
            examples=arrival.examples,
            late_examples=arrival.late_examples,
            missing_before=arrival.missing,
            set_aside=[fault.message for fault in arrival.set_aside],
            ready_at=arrival.ready_at,
            seconds={"read": arrival.read_seconds, "append": time.perf_counter() - self._started},
        )

    def _close_slice(self, entry: Entry) -> None:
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


def _earliest(config: Config) -> int:
    """A slice whose start is sure to fit 64 bits."""
    return -(2**62) // config.interval.length


def _fixed(config: Config) -> dict[str, object]:
    return {
        "interval": [config.interval.size, config.interval.unit],
        "data.kind": "triples" if config.triples else "edges",
        "data.undirected": config.data.undirected,
    }


def _new_ledger(config: Config) -> Ledger:
    store = Appended(config.triples, config.data.undirected, config.interval.dated)
    return Ledger(identity=secrets.token_hex(8), fixed=_fixed(config), store=store)


def _resumed_ledger(config: Config) -> Ledger:
    ledger = read_ledger(config.out)
    for key, value in _fixed(config).items():
        if ledger.fixed[key] != value:
            message = f"is not what {config.out} was started with. Change it back, or choose another `out`."
            raise config.file.fault(tuple(key.split(".")), message)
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
