"""Gaps between slices: which are the data's own, and which come of a wrong date.

A stream only moves forward, so a slice that is dated too late would leave all the real ones behind it. One that is
plainly so waits. One that may be honest is learned, and forgotten again if the data then goes on before it.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from graphmill.stream.clock import DAY, SECOND
from graphmill.stream.config import Config
from graphmill.stream.feeds.arrivals import Rewind
from graphmill.stream.ledger import Cursor

LEAP = 7  # missing slices, from which the stream keeps a way back
EVER = -(2**62)  # as a slice's number

_PROOF = 4  # slices after a leap that show it to be honest
_FAR_TIME, _FAR_SLICES, _FAR_NUMBERS = 730 * DAY, 30, 1000
_MOST_GAPS = 200


def why_it_waits(
    config: Config, cursor: Cursor, index: int, later: Sequence[int], until: int | None, substantial: bool = False
) -> str | None:
    """For the slice that would follow `cursor`. `later` are the next few. A `substantial` one has a slice's rows."""
    last = cursor.index if cursor.index is not None or config.start is None else config.start - 1
    if index == until or (last is not None and index == last + 1):
        return None
    far, later = _far(config, cursor), [other for other in later if other not in cursor.misdated]
    if is_ahead(config, index):
        followed = any(other - index < LEAP for other in later)
        if last is None:
            return "is in the future" if is_ahead(config, index - far) and not followed else None
        if not is_ahead(config, last) and (is_ahead(config, index, DAY) or not followed):
            return "is in the future"
    else:
        followed = _is_current(config, index) or any(not is_ahead(config, other, DAY) for other in later)
    if last is None or followed:
        return None
    if index in cursor.misdated or (index - last > far and not substantial):
        return f"lies {index - last:,} slices after {config.interval.label(last)}, and none follows it"
    return None


def notice(config: Config, where: str, index: int, reason: str) -> str:
    label = config.interval.label(index)
    return (
        f"{where}: the slice {label} {reason}, so it waits until the stream gets there. "
        f"Correct its date, or if that is right, learn it with --until {label}."
    )


def advance(config: Config, cursor: Cursor, index: int, watched: bool = True) -> Cursor:
    """After the slice `index`. `watched`: it is being learned now, so the clock can vouch for it."""
    if cursor.index is None:
        gap, skipped = 0, [(EVER if config.start is None else config.start, index - 1)]
        leaps = is_ahead(config, index, DAY)
    else:
        gap, skipped = index - cursor.index - 1, [*(cursor.skipped or ()), (cursor.index + 1, index - 1)]
        leaps = gap >= LEAP and not (watched and _is_current(config, index))
    before, since = cursor.before_leap, [*cursor.since_leap, index][-_MOST_GAPS:]
    if before and len(since) >= _PROOF and not (before.index is not None and _crosses_now(config, before.index, index)):
        before = None
    if leaps and not before:
        before, since = replace(cursor, before_leap=None, since_leap=[]), [index]
    return replace(
        cursor,
        index=index,
        first=index if cursor.first is None else cursor.first,
        skipped=[(first, last) for first, last in skipped if first <= last][-_MOST_GAPS:],
        widest_gap=max(cursor.widest_gap, gap),
        before_leap=before,
        since_leap=since if before else [],
        misdated=[other for other in cursor.misdated if other > index],
    )


def rewind_for(config: Config, cursor: Cursor, present: Iterable[int], until: int | None) -> Rewind | None:
    """If data has come for the gap of the last leap, too far back to be learned as late."""
    before, label = cursor.before_leap, config.interval.label
    if before is None or cursor.index is None:
        return None
    inside = [index for index in present if leap_start(cursor) <= index < cursor.since_leap[-1]]
    new = [
        index
        for index in inside
        if was_skipped(cursor, index) and (index == until or index <= cursor.index - config.late)
    ]
    if not new:
        return None
    misdated = sorted({*before.misdated, *cursor.misdated, *(index for index in cursor.since_leap if index > min(new))})
    names = ", ".join(label(index) for index in cursor.since_leap[:_PROOF])
    reason = f"the data goes on at {label(min(new))}, long before {names}: that is undone, and waits for its turn"
    return Rewind(replace(before, misdated=misdated), reason)


def leap_start(cursor: Cursor) -> int:
    assert cursor.before_leap
    return EVER if cursor.before_leap.index is None else cursor.before_leap.index + 1


def was_skipped(cursor: Cursor, index: int) -> bool:
    return any(first <= index <= last for first, last in cursor.skipped or ())


def without(gaps: Iterable[tuple[int, int]], index: int) -> list[tuple[int, int]]:
    halves = (half for first, last in gaps for half in ((first, min(last, index - 1)), (max(first, index + 1), last)))
    return [(first, last) for first, last in halves if first <= last]


def is_ahead(config: Config, index: int, margin: int = 0) -> bool:
    """Of the clock. A day's margin covers labels in any time zone."""
    return config.interval.dated and index > config.interval.index(int(time.time() * SECOND) + margin)


def _crosses_now(config: Config, first: int, last: int) -> bool:
    return is_ahead(config, last, DAY) and not is_ahead(config, first, DAY)


def _is_current(config: Config, index: int) -> bool:
    return is_ahead(config, index + 2, -DAY) and not is_ahead(config, index)


def _far(config: Config, cursor: Cursor) -> int:
    least = max(_FAR_SLICES, _FAR_TIME // config.interval.length) if config.interval.dated else _FAR_NUMBERS
    return max(least, 3 * cursor.widest_gap)
