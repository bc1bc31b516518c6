"""Where the service of the moment comes from: a run, which never changes, or a stream, which is followed."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from graphmill.prediction.opening import open_predictor, predictor_of_version, refuse_flags
from graphmill.runtime.run_folder import COMPLETION, RECOMMENDER
from graphmill.serve.index import Indexes
from graphmill.serve.limits import Limits, Refused
from graphmill.serve.services.base import Service, ServiceContext
from graphmill.serve.services.choice import service_for
from graphmill.stream.ledger import LEDGER, Ledger, is_stream, read_ledger
from graphmill.stream.subscriber import Subscriber
from graphmill.stream.versions import OpenVersion
from graphmill.support.errors import InputError

POLL_SECONDS, RETRY_SECONDS = 0.05, 1.0

log = logging.getLogger("graphmill")


@dataclass(eq=False)
class Lease:
    """A service, and the requests that read it. As a context, it ends one of them."""

    service: Service
    name: str  # of its folder when it was read, since a link may be pointed elsewhere
    readers: int
    changed: threading.Condition

    def __enter__(self) -> Service:
        return self.service

    def __exit__(self, *_: object) -> None:
        with self.changed:
            self.readers -= 1
            self.changed.notify_all()


class ModelSource:
    def __init__(self, path: Path, limits: Limits, names: Path | None = None, encoding: str | None = None) -> None:
        self.path, self.context = path, ServiceContext(limits, Indexes(limits.index_from), names, encoding)
        self.swaps = self.failures = 0
        self.published_at: float | None = None
        self._changed = threading.Condition()
        self._lease: Lease | None = None

    @property
    def version(self) -> int | str | None:
        return held.service.version if (held := self._lease) else None

    def hold(self) -> Lease:
        """Whatever is read inside the context is of one version."""
        with self._changed:
            if self._lease is None:
                raise Refused("the stream has published no trained model yet. Try again later.", 503)
            self._lease.readers += 1
            return self._lease

    def close(self) -> None:
        self.context.indexes.close()

    def _show(self, service: Service) -> Lease | None:
        """Returns the one before."""
        name = self.path.resolve().name.encode(errors="replace").decode()
        with self._changed:
            before, self._lease = self._lease, Lease(service, name, 0, self._changed)
        return before


def open_model_source(
    path: Path,
    limits: Limits,
    store: Path | None,
    score: str | None,
    as_of: str | None = None,
    names: Path | None = None,
    version: int | None = None,
    encoding: str | None = None,
) -> ModelSource:
    """A stream is followed, unless a `version` is pinned."""
    if is_stream(path) and version is None:
        refuse_flags(path, "a stream's folder", store=store, score=score, as_of=as_of)
        if read_ledger(path).task not in (RECOMMENDER, COMPLETION):
            refuse_flags(path, "a stream's folder", names=names)
        return StreamSource(path, limits, names, encoding)
    source = ModelSource(path, limits, names, encoding)
    predictor = open_predictor(path, store=store, score=score, as_of=as_of, version=version)
    service = service_for(predictor, source.context, as_of)
    service.warm_up()
    source._show(service)
    return source


class StreamSource(ModelSource):
    """Holds the model twice. Requests read one copy while the next version is applied to the other, and then the two
    change places. So no request waits for a delta or sees part of one, and a damaged file stops nothing."""

    def __init__(self, path: Path, limits: Limits, names: Path | None = None, encoding: str | None = None) -> None:
        super().__init__(path, limits, names, encoding)
        self._copies: list[Subscriber | None] = [None, None]  # the spare one first
        self._retired: Lease | None = None  # what still may be reading the spare copy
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
        try:
            copy = self._copies[0] = self._copies[0] or Subscriber(self.path, version=latest.number)
            copy.refresh(latest.number)
            predictor = predictor_of_version(OpenVersion(self.path, ledger, copy.model))
        except InputError:
            if (newer := read_ledger(self.path)) == ledger:
                raise
            return self._advance(newer)  # The trainer has retired a file meanwhile.
        service = service_for(predictor, self.context) if predictor else None
        is_other = self._seen is not None and self._seen[0] != ledger.identity
        if is_other:
            self.context.indexes.forget()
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
