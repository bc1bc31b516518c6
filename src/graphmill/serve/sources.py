"""Where the service of the moment comes from: a run, which never changes, or a stream, which is followed."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from graphmill.runtime.run_folder import RunFolder
from graphmill.serve.index import Indexes
from graphmill.serve.limits import Limits, Refused
from graphmill.serve.services.base import Service, Setup
from graphmill.sources.segment_reader import SegmentReader
from graphmill.stream.executors.learner import KIND
from graphmill.stream.ledger import LEDGER, STORE, Ledger, is_stream, read_ledger
from graphmill.stream.subscriber import Subscriber
from graphmill.support.errors import InputError

POLL_SECONDS, RETRY_SECONDS = 0.05, 1.0

log = logging.getLogger("graphmill")


@dataclass(eq=False)
class Held:
    """A service, and the requests that read it. As a context, it ends one of them."""

    service: Service
    readers: int
    changed: threading.Condition

    def __enter__(self) -> Service:
        return self.service

    def __exit__(self, *_: object) -> None:
        with self.changed:
            self.readers -= 1
            self.changed.notify_all()


class Source:
    def __init__(self, path: Path, limits: Limits) -> None:
        self.path, self.setup = path, Setup(limits, Indexes(limits.index_from))
        self.swaps = self.failures = 0
        self.published_at: float | None = None
        self._changed = threading.Condition()
        self._held: Held | None = None

    @property
    def version(self) -> int | str | None:
        return held.service.version if (held := self._held) else None

    def hold(self) -> Held:
        """Whatever is read inside the context is of one version."""
        with self._changed:
            if self._held is None:
                raise Refused("the stream has published no trained model yet. Try again later.", 503)
            self._held.readers += 1
            return self._held

    def close(self) -> None:
        self.setup.indexes.close()

    def _show(self, service: Service) -> Held | None:
        """Returns the one before."""
        with self._changed:
            before, self._held = self._held, Held(service, 0, self._changed)
        return before


def open_source(path: Path, limits: Limits, store: Path | None, score: str | None, as_of: str | None = None) -> Source:
    if is_stream(path):
        _refuse_flags(path, "a stream's folder", store=store, score=score, as_of=as_of)
        return Following(path, limits)
    if not RunFolder(path).exists():
        cause = "is neither a run nor a stream's folder" if path.exists() else "does not exist"
        raise InputError(f"{path}: {cause}. Give the --out of `gnn train` or `kge train`, or a stream's `out`.")
    return Run(path, limits, store, score, as_of)


def _refuse_flags(path: Path, what: str, **flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')}: does not apply to {path}, which is {what}. Leave it out.")


class Run(Source):
    def __init__(self, path: Path, limits: Limits, store: Path | None, score: str | None, as_of: str | None) -> None:
        super().__init__(path, limits)
        service: Service
        if RunFolder(path).read_record().task == "kge":
            from graphmill.serve.services import triples

            _refuse_flags(path, "a run of `kge train`", as_of=as_of)
            service = triples.of_run(path, store, score, self.setup)
        else:
            from graphmill.serve.services import networks

            _refuse_flags(path, "a run of `gnn train`", score=score)
            service = networks.of_run(path, store, self.setup, as_of)
        service.warm_up()
        self._show(service)


class Following(Source):
    """Holds the model twice. Requests read one copy while the next version is applied to the other, and then the two
    change places. So no request waits for a delta or sees part of one, and a damaged file stops nothing."""

    def __init__(self, path: Path, limits: Limits) -> None:
        super().__init__(path, limits)
        self._copies: list[Subscriber | None] = [None, None]  # the spare one first
        self._retired: Held | None = None  # what still may be reading the spare copy
        self._seen: tuple[str, int] | None = None
        self._stop, self._warm = threading.Event(), False
        self._advance(read_ledger(path))
        self._thread = threading.Thread(target=self._follow, name="graphmill-follow", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        super().close()

    def _follow(self) -> None:
        stamp, complaint, pause = None, "", POLL_SECONDS
        while not self._stop.wait(pause):
            try:
                status = (self.path / LEDGER).stat()
                if (now := (status.st_ino, status.st_mtime_ns, status.st_size)) != stamp:
                    self._advance(read_ledger(self.path))
                stamp, complaint, pause = now, "", POLL_SECONDS
            except Exception as error:  # Whatever has happened to the folder, the last good version stays.
                self.failures, pause = self.failures + 1, RETRY_SECONDS
                self._copies[0] = None  # It may be half changed.
                if str(error) != complaint:
                    log.warning(f"version {self.version} is still served: {error}")
                complaint = str(error)

    def _advance(self, ledger: Ledger) -> None:
        latest = ledger.versions[-1]
        if (ledger.identity, latest.number) == self._seen:
            return None
        with self._changed:
            self._changed.wait_for(lambda: not (self._retired and self._retired.readers))
        self._retired, started = None, time.perf_counter()
        history = SegmentReader(self.path / STORE)
        try:
            history.show(ledger.published_store)
            copy = self._copies[0] = self._copies[0] or Subscriber(self.path, version=latest.number)
            copy.refresh(latest.number)
        except InputError:
            if (newer := read_ledger(self.path)) == ledger:
                raise
            return self._advance(newer)  # The trainer has retired a file meanwhile.
        module = {"kge": "triples", "gnn": "networks"}.get(copy.model.notes.get(KIND, ""), "tables")
        setup = replace(self.setup, encoding=ledger.cursor.features.encoding if ledger.cursor.features else None)
        service = import_module(f"graphmill.serve.services.{module}").of_stream(copy.model, history, setup)
        is_other = self._seen is not None and self._seen[0] != ledger.identity
        if is_other:
            self.setup.indexes.forget()
            self._warm = False
        if service is not None:
            if not self._warm:
                service.warm_up()
            self._retired, self._warm, self.published_at = self._show(service), True, latest.published_at
            self._copies.reverse()
            if self._retired:
                self.swaps += 1
                log.info(f"now serving version {latest.number} ({time.perf_counter() - started:.2f} s to load)")
        self._seen = ledger.identity, latest.number
        return None
