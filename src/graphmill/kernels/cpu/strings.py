"""Ids as text, in Arrow's layout: string i is `utf8[offsets[i]:offsets[i + 1]]`."""

import secrets

import numpy as np

from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.random import mix
from graphmill.support.threads import parallel_ranges

_GRAIN = 1 << 14
_NUMBER = 0xFFFFFFFF  # A slot holds the high half of a string's hash and its number plus one; 0 is a free slot.


def parse_integers(offsets: Array, utf8: Array) -> Array | None:
    """The strings as int64, if every one is written just as Python would write that number."""
    numbers = np.empty(len(offsets) - 1, np.int64)
    return numbers if _parse_integers(frozen(offsets), frozen(utf8), numbers) else None


def hash_strings(offsets: Array, utf8: Array) -> Array:
    """32 bits of each, as int64, and the same in every process."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    _hash(frozen(offsets), frozen(utf8), np.uint64(0), hashes)
    return hashes.view(np.int64)


class StringTable:
    """Numbers strings from 0 in the order in which they are added. It takes their bytes and about 30 more each."""

    def __init__(self) -> None:
        self.count = 0
        self._slots = np.zeros(1024, np.uint64)
        self._offsets = np.zeros(1024, np.int64)
        self._utf8 = np.empty(1024, np.uint8)
        self._key = np.uint64(secrets.randbits(64))  # No file can be made to collide. Numbers do not depend on it.

    @property
    def strings(self) -> tuple[Array, Array]:
        return self._offsets[: self.count + 1], self._utf8[: self._offsets[self.count]]

    def number(self, offsets: Array, utf8: Array, *, add: bool) -> Array:
        """int32 [strings]. One that is not known yet is added, or without `add` gives -1."""
        offsets, utf8 = frozen(offsets), frozen(utf8)
        hashes, numbers = np.empty(len(offsets) - 1, np.uint64), np.empty(len(offsets) - 1, np.int32)

        def find(start: int, stop: int) -> None:
            strings, table = (offsets[start : stop + 1], utf8), (self._slots, self._offsets, self._utf8)
            _hash(*strings, self._key, hashes[start:stop])
            _find(*strings, hashes[start:stop], *table, numbers[start:stop])

        parallel_ranges(find, len(numbers), _GRAIN)
        missing = np.flatnonzero(numbers < 0)
        if add and len(missing):
            self._reserve(len(missing), int((offsets[missing + 1] - offsets[missing]).sum()))
            table = self._slots, self._offsets, self._utf8
            self.count = _add(offsets, utf8, hashes, missing, *table, self.count, numbers)
        return numbers

    def _reserve(self, strings: int, size: int) -> None:
        used = int(self._offsets[self.count])
        self._offsets = _with_room(self._offsets, self.count + 1, strings)
        self._utf8 = _with_room(self._utf8, used, size)
        needed = (self.count + strings) * 3 // 2
        if needed > len(self._slots):
            slots = np.zeros(1 << needed.bit_length(), np.uint64)
            _move_slots(self._slots, slots)
            self._slots = slots


def _with_room(array: Array, used: int, more: int) -> Array:
    if used + more <= len(array):
        return array
    larger = np.empty(2 * (used + more), array.dtype)
    larger[:used] = array[:used]
    return larger


@kernel
def _parse_integers(offsets: Array, utf8: Array, numbers: Array) -> bool:
    for row in range(len(numbers)):
        start, stop = offsets[row], offsets[row + 1]
        negative = stop > start and utf8[start] == 45
        start += negative
        if not 0 < stop - start <= 19 or (utf8[start] == 48 and (negative or stop - start > 1)):
            return False
        value = np.uint64(0)
        for place in range(np.uint64(start), np.uint64(stop)):
            digit = np.uint64(utf8[place]) - np.uint64(48)
            if digit > np.uint64(9):
                return False
            value = value * np.uint64(10) + digit
        if np.int64(value) < 0:
            return False
        numbers[row] = -np.int64(value) if negative else np.int64(value)
    return True


@kernel
def _hash(offsets: Array, utf8: Array, key: np.uint64, hashes: Array) -> None:
    for row in range(len(hashes)):
        state, stop = key + np.uint64(offsets[row + 1] - offsets[row]), offsets[row + 1]
        for start in range(offsets[row], stop, 8):
            word = np.int64(0)
            for place in range(np.uint64(start), np.uint64(min(start + 8, stop))):
                word = word << 8 | np.int64(utf8[place])
            state = mix(state, int(word))
        hashes[row] = state >> np.uint64(32)


@inline
def _same(offsets: Array, utf8: Array, row: int, known_offsets: Array, known_utf8: Array, number: int) -> bool:
    start, other, size = offsets[row], known_offsets[number], offsets[row + 1] - offsets[row]
    if known_offsets[number + 1] - other != size:
        return False
    difference = np.int64(0)
    for place in range(size):
        difference |= np.int64(utf8[np.uint64(start + place)] ^ known_utf8[np.uint64(other + place)])
    return bool(difference == 0)


@kernel
def _find(
    offsets: Array, utf8: Array, hashes: Array, slots: Array, known_offsets: Array, known_utf8: Array, numbers: Array
) -> int:
    """Sets a string's number where the first slot with its hash is truly its own, or a later one is; else -1.

    A look-up is three cache misses, each waiting for the last. So a group of strings takes each step together, in a
    loop without branches whose misses overlap. What those loops read is returned, to keep them from being removed.
    """
    mask, read = np.uint64(len(slots) - 1), np.int64(0)
    for start in range(0, len(numbers), 256):
        stop = min(start + 256, len(numbers))
        for row in range(start, stop):
            read += np.int64(slots[hashes[row] & mask])
        for row in range(start, stop):
            place = hashes[row] & mask
            while slots[place] and slots[place] >> np.uint64(32) != hashes[row]:
                place = (place + np.uint64(1)) & mask
            numbers[row] = np.int64(slots[place] & np.uint64(_NUMBER)) - 1
        for row in range(start, stop):
            read += known_utf8[min(known_offsets[max(numbers[row], 0)], len(known_utf8) - 1)]
        for row in range(start, stop):
            if numbers[row] >= 0 and not _same(offsets, utf8, row, known_offsets, known_utf8, numbers[row]):
                place = _slot_of(offsets, utf8, row, hashes[row], slots, known_offsets, known_utf8)
                numbers[row] = np.int64(slots[place] & np.uint64(_NUMBER)) - 1
    return int(read)


@inline
def _slot_of(
    offsets: Array, utf8: Array, row: int, hashed: np.uint64, slots: Array, known_offsets: Array, known_utf8: Array
) -> np.uint64:
    """The string's slot, or the free one where it belongs."""
    mask = np.uint64(len(slots) - 1)
    place = hashed & mask
    while slots[place]:
        number = int(np.int64(slots[place] & np.uint64(_NUMBER)) - 1)
        if slots[place] >> np.uint64(32) == hashed and _same(offsets, utf8, row, known_offsets, known_utf8, number):
            break
        place = (place + np.uint64(1)) & mask
    return place


@kernel
def _add(
    offsets: Array,
    utf8: Array,
    hashes: Array,
    rows: Array,
    slots: Array,
    known_offsets: Array,
    known_utf8: Array,
    count: int,
    numbers: Array,
) -> int:
    for row in rows:
        place = _slot_of(offsets, utf8, row, hashes[row], slots, known_offsets, known_utf8)
        if not slots[place]:
            size = offsets[row + 1] - offsets[row]
            for byte in range(size):
                known_utf8[known_offsets[count] + byte] = utf8[offsets[row] + byte]
            known_offsets[count + 1] = known_offsets[count] + size
            count += 1
            slots[place] = hashes[row] << np.uint64(32) | np.uint64(count)
        numbers[row] = np.int64(slots[place] & np.uint64(_NUMBER)) - 1
    return count


@kernel
def _move_slots(old: Array, new: Array) -> None:
    mask = np.uint64(len(new) - 1)
    for slot in old:
        if slot:
            place = slot >> np.uint64(32) & mask
            while new[place]:
                place = (place + np.uint64(1)) & mask
            new[place] = slot
