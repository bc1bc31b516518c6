"""Giving entities, or relations, their numbers: as they first appear, as a map has them, or as they are written."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.edges import MAX_NODES
from graphmill.ingest.tables.values import Keys
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import Names


@dataclass(frozen=True)
class Numbered:
    count: int
    names: Names | None = None  # None where each is called by its number
    renumber: Array | None = None  # the final number for each one given out, if they differ


class NameNumbering(Protocol):
    def number(self, keys: Keys) -> Array:
        """int32 [keys], for the ids of triples. -1 where `refusal` applies."""

    def find(self, keys: Keys) -> Array:
        """As `number`, but nothing is added."""

    @property
    def refusal(self) -> str:
        """What is wrong with an id that has no number, and the remedy."""

    def finish(self) -> Numbered: ...


class ByAppearance:
    refusal = ""

    def __init__(self, workspace: Workspace, *, keep_numbers: bool) -> None:
        """With `keep_numbers`, ids that turn out to be just 0 to n - 1 are their own numbers."""
        self._vocabulary, self._keep_numbers = VocabularyBuilder(workspace), keep_numbers

    def number(self, keys: Keys) -> Array:
        return self._vocabulary.number(keys)

    def find(self, keys: Keys) -> Array:
        return self._vocabulary.number(keys, add=False)

    def finish(self) -> Numbered:
        names, _ = self._vocabulary.finish(fixed=self._vocabulary.count)
        if self._keep_numbers and isinstance(names, np.ndarray) and (names.min(), names.max()) == (0, len(names) - 1):
            return Numbered(len(names), None, names.astype(np.int32))
        return Numbered(len(names), names)


class AsWritten:
    """Ids are numbers from 0: below `count` if it is known, which `counted_in` then has as many lines as."""

    def __init__(self, count: int | None = None, counted_in: str = "") -> None:
        self._limit = MAX_NODES if count is None else count
        self._count = count or 0
        remedy = f"one for each line of {counted_in}" if counted_in else "as numbered triples have"
        self.refusal = f"is not a number from 0 to {self._limit - 1}, {remedy}. Correct it, or read the ids as names."

    def number(self, keys: Keys) -> Array:
        numbers = _below(as_numbers(keys), self._limit)
        self._count = max(self._count, int(numbers.max()) + 1)
        return numbers

    def find(self, keys: Keys) -> Array:
        return _below(as_numbers(keys), self._count)

    def finish(self) -> Numbered:
        return Numbered(self._count)


@dataclass(frozen=True)
class NameMap:
    where: str
    names: VocabularyBuilder  # in the order of their numbers
    numbers: Array | None = None  # ascending; None where they are 0 to n - 1

    def by_name(self, keys: Keys) -> Array:
        return self.names.number(keys, add=False)

    def by_number(self, keys: Keys) -> Array:
        numbers = as_numbers(keys)
        if self.numbers is None:
            return _below(numbers, self.names.count)
        rows = np.minimum(np.searchsorted(self.numbers, numbers), len(self.numbers) - 1)
        return np.where(self.numbers[rows] == numbers, rows, -1).astype(np.int32)

    def fits(self, keys: Keys) -> bool:
        return bool(self.by_name(keys).min() >= 0 or self.by_number(keys).min() >= 0)

    def is_numbered(self, keys: Keys) -> bool | None:
        """Whether these ids are the map's numbers and not its names. None if they could be either, and it matters."""
        by_name, by_number = self.by_name(keys), self.by_number(keys)
        names, numbers = np.count_nonzero(by_name >= 0), np.count_nonzero(by_number >= 0)
        if names == numbers and isinstance(keys, np.ndarray):
            return None if (by_name != by_number).any() else not names
        return bool(numbers > names)


class ByMap:
    def __init__(self, names: NameMap, *, numbered: bool) -> None:
        self._map = names
        self._look_ups = (names.by_number, names.by_name) if numbered else (names.by_name, names.by_number)
        self.refusal = f"is not among the {'numbers' if numbered else 'names'} of {names.where}. Add it, or correct it."

    def number(self, keys: Keys) -> Array:
        return self._look_ups[0](keys)

    def find(self, keys: Keys) -> Array:
        """Another table may have names where the triples have numbers, or the reverse."""
        return max((look_up(keys) for look_up in self._look_ups), key=lambda found: np.count_nonzero(found >= 0))

    def finish(self) -> Numbered:
        names, _ = self._map.names.finish(fixed=self._map.names.count)
        return Numbered(len(names), names)


def as_numbers(keys: Keys) -> Array:
    """int64, with -1 for what is not a whole number."""
    if isinstance(keys, np.ndarray):
        return keys
    numeric = pc.match_substring_regex(keys, r"^[0-9]{1,18}(\.[0-9]*)?([eE]\+?[0-9]{1,2})?$")
    digits = pc.if_else(numeric, keys, pa.scalar("-1", keys.type))
    with suppress(pa.ArrowInvalid):
        return np.asarray(digits.cast(pa.int64()))
    floats = np.asarray(digits.cast(pa.float64()))  # as numpy.savetxt writes integers
    return np.where((floats == np.floor(floats)) & (floats <= 2**53), floats, -1).astype(np.int64)


def _below(numbers: Array, count: int) -> Array:
    return np.where((numbers >= 0) & (numbers < count), numbers, -1).astype(np.int32)
