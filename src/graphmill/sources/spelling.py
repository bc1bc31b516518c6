"""The ids that someone may mean by a text: as they type it, and when it is no id."""

from __future__ import annotations

from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.support.errors import spelled

if TYPE_CHECKING:
    import pyarrow as pa

MAX_SEARCHED = 20_000_000  # ids. Every search reads them all.
_COMPARED_ONE_BY_ONE = 500  # Among more than this, only those that share the most n-grams with the text are compared.
_LONGEST = 200  # characters that are compared


class Spelling(NamedTuple):
    id: str | int
    name: str | None = None

    def __str__(self) -> str:
        return spelled(str(self.id)[:_LONGEST]) + (f" ({self.name[:_LONGEST]})" if self.name else "")


class Spellings:
    """Case, accents and spaces at the ends do not count. Any number of threads may search at once."""

    def __init__(self, ids: pa.Array, names: pa.Array | None = None) -> None:
        """`names` has a display name, or null, for each id."""
        self._ids, self._names = ids, names

    def completing(self, text: str, count: int) -> list[Spelling]:
        """Those that begin with the text, then those that hold it, the shortest first. Without any, the nearest."""
        import pyarrow.compute as pc

        if not (typed := _folded_text(text)):
            return self._at(np.arange(min(count, len(self._ids))))
        if len(self._ids) > MAX_SEARCHED:
            return []
        starts = pc.find_substring(self._keys, typed).to_numpy()
        if not len(found := np.flatnonzero(starts >= 0)):
            return self.nearest(text, count)
        order = ((starts[found] > 0) * 1000 + np.minimum(self._lengths[found], 999)) << 32 | found
        if len(order) > 2 * count:  # An id may be found by its name too.
            order = np.partition(order, 2 * count)[: 2 * count]
        return self._at(np.sort(order) & 0xFFFFFFFF)[:count]

    def nearest(self, text: str, count: int = 3) -> list[Spelling]:
        """None, if none is like it. One number is not like another."""
        import pyarrow as pa
        import pyarrow.compute as pc

        wrong, numbered = _folded_text(text), pa.types.is_integer(self._ids.type)
        if not wrong or len(self._ids) > MAX_SEARCHED or (numbered and self._names is None):
            return []
        if len(same := np.flatnonzero(pc.equal(self._keys, wrong))):
            return self._at(same[:count])
        places = self._shortlist(wrong)
        places = places[places >= len(self._ids)] if numbered else places
        keys = [key[: 2 * _LONGEST] for key in self._keys.take(places).to_pylist()]
        place_of = dict(zip(keys[::-1], places[::-1].tolist(), strict=True))
        close = get_close_matches(wrong, place_of, count) or sorted((one for one in place_of if wrong in one), key=len)
        return self._at(np.array([place_of[key] for key in close[:count]], np.int64))

    def _shortlist(self, wrong: str) -> Array:
        import pyarrow.compute as pc

        if len(self._keys) <= _COMPARED_ONE_BY_ONE:
            return np.arange(len(self._keys))
        size, passes = 3 if len(wrong) > 5 else 2, int(np.clip(4 * MAX_SEARCHED // len(self._keys), 8, 16))
        starts = range(0, max(1, len(wrong) - size + 1), 1 + len(wrong) // passes)
        shared = sum(np.asarray(pc.match_substring(self._keys, wrong[at : at + size]), np.int16) for at in starts)
        likeness = shared - np.abs(self._lengths - len(wrong)) / 100
        return np.sort(np.argpartition(-likeness, _COMPARED_ONE_BY_ONE)[:_COMPARED_ONE_BY_ONE])

    @cached_property
    def _keys(self) -> pa.Array:
        """The ids, and after them the names."""
        import pyarrow as pa

        parts = [self._ids] if self._names is None else [self._ids, self._names.fill_null("")]
        return _folded(pa.concat_arrays([part.cast(pa.large_string()) for part in parts]))

    @cached_property
    def _lengths(self) -> Array:
        import pyarrow.compute as pc

        return np.asarray(pc.utf8_length(self._keys), np.int64)

    def _at(self, places: Array) -> list[Spelling]:
        rows = np.array([*dict.fromkeys((places % max(1, len(self._ids))).tolist())], np.int64)
        names = [None] * len(rows) if self._names is None else self._names.take(rows).to_pylist()
        return [*map(Spelling, self._ids.take(rows).to_pylist(), names)]


def did_you_mean(nearest: list[Spelling]) -> str:
    return f"Did you mean {' or '.join(map(str, nearest))}?" if nearest else ""


def _folded(texts: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKD"), "[\u0300-\u036f]", "")
    return pc.utf8_trim_whitespace(pc.utf8_lower(texts))


def _folded_text(text: str) -> str:
    import pyarrow as pa

    return str(_folded(pa.array([text[:_LONGEST].encode(errors="backslashreplace").decode()]))[0].as_py())
