"""A stream of format 1, brought to format 2 when a trainer takes it up."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from graphmill.stream.appending import truncated
from graphmill.stream.config import Config
from graphmill.stream.feeds.gaps import advance, without
from graphmill.stream.ledger import STORE, VERSION, Cursor, Ledger
from graphmill.stream.monitor import read_log
from graphmill.stream.publisher import Publisher
from graphmill.stream.rollbacks import restore_version
from graphmill.stream.versions import slice_end


def with_gaps(config: Config, folder: Path, ledger: Ledger) -> Cursor:
    """Format 1 kept no gaps. The log and the versions tell them, and so whether a misdated slice stalled the stream."""
    old = ledger.cursor
    if old.index is None or old.first is None or old.skipped is not None:
        return old
    ends = [(one.get("index"), one.get("missing_before", 0)) for one in read_log(folder, ledger)]
    ends += [(ledger.current.index, ledger.current.missing_before)] if ledger.current else []
    ends += [(after, after - before - 1) for before, after in pairwise(sorted(old.taken))]
    missing = {index: count for index, count in ends if isinstance(index, int) and isinstance(count, int)}
    cursor = advance(config, Cursor(), old.first, watched=False)
    for index in sorted(index for index in missing if old.first < index <= old.index):
        cursor = replace(cursor, index=index - 1 - missing[index], features=old.features, headings=old.headings)
        cursor = advance(config, cursor, index, watched=False)
    # An older gap may have been filled since, and nothing recorded that.
    skipped = [gap for gap in cursor.skipped or () if gap[1] < old.first or gap[1] >= old.index - config.late]
    for index in old.taken:
        skipped = without(skipped, index)
    before = cursor.before_leap and replace(cursor.before_leap, skipped=[])
    return replace(old, skipped=skipped, widest_gap=cursor.widest_gap, before_leap=before, since_leap=cursor.since_leap)


def drop_undone_slices(publisher: Publisher) -> None:
    """Format 1 left held slices in the model and the store, and those that were rolled back in the store."""
    ledger, latest = publisher.ledger, publisher.ledger.versions[-1]
    is_old, ledger.version = ledger.version < VERSION, VERSION
    if is_old and (gate := ledger.gate).held:
        restore_version(publisher, latest, slice_end(ledger, latest))
        ledger.gate = gate
        publisher.commit()
    elif is_old and latest.restores is not None and ledger.current is None:
        latest.earlier_store = ledger.store
        ledger.store = truncated(publisher.folder / STORE, ledger.store, slice_end(ledger, latest))
        publisher.commit()
