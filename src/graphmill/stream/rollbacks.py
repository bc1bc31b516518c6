"""Returning to an earlier version. The trainer's model and the store go back too, and the slices since stay out."""

from __future__ import annotations

import logging
import re
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from graphmill.runtime.keyed import AdmissionPolicy
from graphmill.store.records import UNDATED
from graphmill.stream.appending import truncated
from graphmill.stream.feeds.arrivals import Rewind
from graphmill.stream.ledger import STORE, VERSION, GateState, Ledger, Version, read_ledger
from graphmill.stream.model import ModelState
from graphmill.stream.publisher import Publisher
from graphmill.stream.versions import slice_end, store_after
from graphmill.support.documents import read_document, write_document
from graphmill.support.errors import InputError, suggest
from graphmill.support.folders import FolderLocked, exclusive

REQUEST = "rollback.json"
_FORMAT, _VERSION = "graphmill-rollback", 1

log = logging.getLogger("graphmill")


class _Request(Struct):
    to: int
    after: int  # The latest version when it was asked for. It is done once a later one restores `to`.


def rollback(folder: str | Path, *, to: str | None = None, version: int | None = None) -> dict[str, Any]:
    """Publish an earlier model again, as the newest version: by default the one before the latest.

    If the trainer is running, it does so between two slices, and this waits for it.

    Args:
        to: The label of the last slice that the model should have learned.
        version: Or its number.
    """
    folder = Path(folder)
    ledger = read_ledger(folder)
    request = _Request(_target(folder, ledger, to, version).number, ledger.versions[-1].number)
    write_document(folder / REQUEST, request, _FORMAT, _VERSION)
    try:
        announced = False
        while (folder / REQUEST).exists() and not _try_alone(folder):
            if not announced:
                log.info("the trainer is running, and rolls back as soon as it has finished its slice")
            announced = True
            time.sleep(0.1)
    finally:
        (folder / REQUEST).unlink(missing_ok=True)
    if not (done := _outcome(read_ledger(folder), request)):
        raise InputError(f"{folder}: version {request.to} could not be restored. The trainer's messages say why.")
    return {"version": done.number, "restores": request.to, "label": done.label}


def serve_request(publisher: Publisher) -> bool:
    """Carry out the rollback that was asked for, if one was. Returns whether the model changed."""
    path, ledger = publisher.folder / REQUEST, publisher.ledger
    if not path.exists():
        return False
    try:
        request = read_document(path, _Request, _FORMAT, _VERSION, remedy="Ask for the rollback again.")
        target = None if _outcome(ledger, request) else _target(publisher.folder, ledger, None, request.to)
        if target:  # A damaged checkpoint must show before the trainer's own model is given up.
            ModelState(AdmissionPolicy(), 0).restore(publisher.folder, ledger.checkpoints, target.checkpoint)
    except InputError as error:
        log.warning(f"no rollback: {error}")
        target = None
    if target:
        restore_version(publisher, target, slice_end(ledger, target))
        publisher.commit()
    path.unlink(missing_ok=True)
    return target is not None


def rewind(publisher: Publisher, to: Rewind) -> None:
    """Go back to before slices that were misdated, so that the source can go on from there."""
    ledger, index = publisher.ledger, to.cursor.index
    stop = UNDATED if index is None else ledger.interval.start(index + 1)
    target = next((one for one in reversed(ledger.versions) if slice_end(ledger, one) <= stop), None)
    if target is None:
        log.warning("no version from before it is kept, so the model goes on as it is")
        target = replace(ledger.versions[-1], label=None if index is None else ledger.interval.label(index))
    restore_version(publisher, target, stop)
    if ledger.store.since >= stop:  # The next slice says anew what has expired.
        ledger.store = replace(ledger.store, since=UNDATED)
    ledger.cursor, ledger.base_index, ledger.checkpoint_index = to.cursor, index, index
    publisher.commit()


def restore_version(publisher: Publisher, target: Version, stop: int) -> None:
    """Publish its model again, with the store as it was before the time `stop`."""
    ledger, model = publisher.ledger, publisher.model
    model.restore(publisher.folder, ledger.checkpoints, target.checkpoint)
    model.forget_clocks()
    store = truncated(publisher.folder / STORE, store_after(ledger, target), stop)
    version = publisher.write_base(target.label, restores=target.number)
    version.earlier_store = ledger.published_store
    publisher.write_checkpoint(full=True)
    ledger.store, ledger.fallback, ledger.gate, ledger.version = store, None, GateState(ledger.gate.recent), VERSION
    ledger.segment = None  # A slice that is partly done ends as an empty one.
    log.info(f"version {version.number} restores version {target.number}")


def _try_alone(folder: Path) -> bool:
    with ExitStack() as stack:
        try:
            stack.enter_context(exclusive(folder))
        except FolderLocked:
            return False
        serve_request(Publisher(folder, read_ledger(folder), ModelState(AdmissionPolicy(), 0), keep_bases=None))
    return True


def _outcome(ledger: Ledger, request: _Request) -> Version | None:
    return next((one for one in ledger.versions if one.number > request.after and one.restores == request.to), None)


def _target(folder: Path, ledger: Ledger, label: str | None, number: int | None) -> Version:
    versions = ledger.versions
    if label is not None:
        if number is not None:
            raise InputError("a rollback goes to a slice or to a version. Give one of them.")
        digits = re.sub(r"\D", "", str(label))
        found = [
            one for one in versions if one.label == label or (digits and re.sub(r"\D", "", one.label or "") == digits)
        ]
        if not found:
            labels = dict.fromkeys(one.label for one in reversed(versions) if one.label)
            raise InputError(f"{folder}: keeps no version of the slice {label!r}. {suggest(str(label), labels)}")
        return found[-1]
    by_number = {one.number: one for one in versions}
    if number is None:  # Each further rollback goes further back.
        number = versions[-1].number
        while number in by_number and (restored := by_number[number].restores) is not None:
            number = restored
        number -= 1
    if number not in by_number:
        kept = f"{versions[0].number} to {versions[-1].number}"
        raise InputError(f"{folder}: has no version {number} to return to. It keeps the versions {kept}.")
    return by_number[number]
