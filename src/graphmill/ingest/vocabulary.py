"""Users' ids to node numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.edges import MAX_NODES
from graphmill.ingest.tables.values import Keys, keys_of, string_buffers
from graphmill.ingest.workspace import Array, Workspace
from graphmill.kernels.cpu.strings import StringTable
from graphmill.store import Names, Text
from graphmill.support.errors import InputError


class VocabularyBuilder:
    """Numbers ids in the order in which they come.

    Small whole numbers, the usual case, index an array. From the first id of another kind on, all are hashed as text.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.count = 0
        self._direct_limit = min(workspace.memory // 32, 1 << 25)
        self._direct = np.zeros(0, np.int32)  # by id: its number plus one, or 0
        self._integers = [np.empty(0, np.int64)]  # by number
        self._strings: StringTable | None = None

    def number(self, keys: Keys, *, add: bool = True) -> Array:
        """int32 [keys]. Without `add`, an id that is not known gives -1."""
        if self.count + len(keys) > MAX_NODES:
            raise InputError(f"the graph has about {MAX_NODES:,} nodes or more, which is the limit. Import a part.")
        if not len(keys):
            return np.empty(0, np.int32)
        if self._strings is None:
            if isinstance(keys, np.ndarray) and self._fits_directly(keys):
                return self._number_directly(keys, add)
            self._strings = StringTable()
            for known in filter(len, self._integers):
                self._strings.number(*string_buffers(as_strings(known)), add=True)
            self._direct, self._integers = self._direct[:0].copy(), []
        numbers = self._strings.number(*string_buffers(as_strings(keys)), add=add)
        self.count = self._strings.count
        return numbers

    @property
    def holds_text(self) -> bool:
        return self._strings is not None

    def name(self, number: int) -> str:
        return str(np.concatenate(self._integers)[number] if self._strings is None else self._texts()[number].as_py())

    def finish(self, fixed: int) -> tuple[Names, Array | None]:
        """The ids of the nodes, and the final number for each number given out, or None if they are the same.

        The first `fixed` keep theirs. The rest are sorted by id, so that the order of the edges leaves no trace.
        """
        ids = np.concatenate(self._integers) if self._strings is None else keys_of(self._texts())
        order = np.arange(self.count, dtype=np.int32)
        rest = ids[fixed:]
        order[fixed:] = fixed + (np.argsort(rest) if isinstance(rest, np.ndarray) else pc.sort_indices(rest).to_numpy())
        self._strings, self._direct, self._integers = None, self._direct[:0].copy(), []
        renumber = None
        if (np.diff(order) != 1).any():
            renumber = np.empty(self.count, np.int32)
            renumber[order] = np.arange(self.count, dtype=np.int32)
            ids = ids.take(order)
        if isinstance(ids, np.ndarray):
            return ids, renumber
        offsets, utf8 = string_buffers(ids)
        return Text(offsets, utf8[: offsets[-1]]), renumber

    def _texts(self) -> pa.Array:
        assert self._strings is not None
        return pa.LargeStringArray.from_buffers(self.count, *map(pa.py_buffer, self._strings.strings))

    def _fits_directly(self, keys: Array) -> bool:
        highest = int(keys.max())
        if keys.min() < 0 or highest >= max(self._direct_limit, 4 * (self.count + len(keys)), len(self._direct)):
            return False
        if highest >= len(self._direct):
            self._direct = np.pad(self._direct, (0, highest * 5 // 4 + 1 - len(self._direct)))
        return True

    def _number_directly(self, keys: Array, add: bool) -> Array:
        numbers = self._direct.take(keys)
        if add and not numbers.all():
            missing = np.flatnonzero(numbers == 0)
            new = keys[missing]
            new = new[np.sort(np.unique(new, return_index=True)[1])]
            self._direct[new] = np.arange(self.count + 1, self.count + 1 + len(new))
            self._integers.append(new)
            self.count += len(new)
            numbers[missing] = self._direct[keys[missing]]
        numbers -= 1
        return numbers


def as_strings(keys: Keys) -> pa.Array:
    return pa.array(keys).cast(pa.large_string()) if isinstance(keys, np.ndarray) else keys
