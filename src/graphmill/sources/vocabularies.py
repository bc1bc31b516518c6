"""The users' names for entities, relations and types. A run keeps them, so that it can answer without its store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.sources.spelling import Spellings, did_you_mean
from graphmill.sources.triples import KnowledgeGraph
from graphmill.store import Names, Text
from graphmill.store.columns import names_to_arrow
from graphmill.store.tensors import Arrays, read_tensors, write_tensors
from graphmill.support.errors import InputError, spelled

if TYPE_CHECKING:
    import pyarrow as pa

FORMAT = "graphmill-names"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    what: str  # "entity", "relation" or "type"
    names: Names | int  # a count, where each name is its own number

    def __len__(self) -> int:
        return self.names if isinstance(self.names, int) else len(self.names)

    @property
    def ids(self) -> Names:
        return np.arange(self.names) if isinstance(self.names, int) else self.names

    @cached_property
    def arrow(self) -> pa.Array:
        return names_to_arrow(self.ids)

    @cached_property
    def text(self) -> pa.Array:
        return self.arrow.cast("large_string")

    def take(self, numbers: Array) -> pa.Array:
        return names_to_arrow(numbers) if isinstance(self.names, int) else self.arrow.take(numbers)

    def numbers(self, names: Any, place: Callable[[int], str] | None = None) -> Array:
        """Spaces around a name that is not known are dropped. `place` says where it came from, should that not help."""
        import pyarrow as pa
        import pyarrow.compute as pc

        wanted = (
            names if isinstance(names, pa.Array) else pa.array([_printable(name) for name in names], "large_string")
        )
        found = self.find(wanted := wanted.cast("large_string"))
        if len(unknown := np.flatnonzero(found < 0)):
            found[unknown] = self.find(pc.utf8_trim_whitespace(wanted.take(unknown)))
        if len(unknown := np.flatnonzero(found < 0)):
            name, more = str(wanted[unknown[0]].as_py()), f" Nor are {len(unknown) - 1:,} more." * (len(unknown) > 1)
            start = f"{place(int(unknown[0]))}: " if place else ""
            raise InputError(f"{start}{spelled(name[:200])} is not a known {self.what}.{more} {self._suggest(name)}")
        return found

    def find(self, wanted: pa.Array) -> Array:
        """-1 for a name that is not known. Only `wanted` is hashed, since a few are sought among millions."""
        import pyarrow.compute as pc

        coded = wanted.dictionary_encode(null_encoding="encode")
        hits = pc.index_in(self.text, value_set=coded.dictionary).fill_null(-1).to_numpy()
        numbers, known = np.full(len(coded.dictionary), -1), np.flatnonzero(hits >= 0)
        numbers[hits[known]] = known
        found: Array = numbers[coded.indices.to_numpy()]
        return found

    def _spellings(self) -> Spellings:
        return Spellings(self.arrow)

    def _suggest(self, wrong: str) -> str:
        if not len(self):
            return "There are none."
        return did_you_mean(self._spellings().nearest(wrong)) or f"None is like it; one is {self.text[0].as_py()!r}."


@dataclass(frozen=True, eq=False)
class Vocabularies:
    entities: Vocabulary
    relations: Vocabulary
    types: Vocabulary = Vocabulary("type", 0)
    entity_types: Array | None = None  # [entities] numbers of types; -1 is none

    @classmethod
    def of(cls, graph: KnowledgeGraph) -> Vocabularies:
        ids, types = graph.graph.nodes.ids, graph.types
        named = (
            Vocabulary("entity", graph.entities if ids is None else ids),
            Vocabulary("relation", graph.relation_names),
        )
        return cls(*named) if types is None else cls(*named, Vocabulary("type", types.names), types.codes)

    def write(self, path: Path) -> None:
        arrays: Arrays = {} if self.entity_types is None else {"entity_types": self.entity_types}
        counts = {}
        for vocabulary in self._all():
            names, what = vocabulary.names, vocabulary.what
            counts[what] = len(vocabulary)
            if isinstance(names, Text):
                arrays |= {f"{what}.offsets": names.offsets, f"{what}.utf8": names.utf8}
            elif not isinstance(names, int):
                arrays[f"{what}.values"] = names
        write_tensors(path, FORMAT, arrays, counts)

    @classmethod
    def read(cls, path: Path) -> Vocabularies:
        arrays, counts = read_tensors(path, FORMAT, remedy="Write it again with `kge train --resume`.", mapped=True)

        def vocabulary(what: str) -> Vocabulary:
            if f"{what}.utf8" in arrays:
                return Vocabulary(what, Text(arrays[f"{what}.offsets"], arrays[f"{what}.utf8"]))
            return Vocabulary(what, arrays.get(f"{what}.values", counts[what]))

        return cls(vocabulary("entity"), vocabulary("relation"), vocabulary("type"), arrays.get("entity_types"))

    def _all(self) -> Sequence[Vocabulary]:
        return self.entities, self.relations, self.types


def _printable(name: object) -> str:
    """Bytes of a command line that are not UTF-8 come as surrogates, which Arrow refuses."""
    return str(name).encode(errors="backslashreplace").decode()
