"""Dealing the rows of a store's columns out to the stores of several parts, in one pass each."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.partition.sweeps import ranges
from graphmill.store import Categories, Column, SparseMatrix, StoreWriter, Text
from graphmill.store.arrays import release_pages
from graphmill.store.packed import Dense, release_rows


class Splitter:
    """Writes the parts from `first` on, one for each writer. `parts` arguments hold each row's part."""

    def __init__(self, writers: Sequence[StoreWriter], first: int, piece: int) -> None:
        self.writers, self.first, self.piece = writers, first, piece

    def columns(self, columns: Mapping[str, Column], parts: Array) -> list[dict[str, Column]]:
        split = {key: self.column(column, parts) for key, column in columns.items()}
        return [{key: own[at] for key, own in split.items()} for at in range(len(self.writers))]

    def column(self, column: Column, parts: Array) -> list[Column]:
        if isinstance(column, Text):
            return [Text(*arrays) for arrays in self.ragged(column.offsets, [column.utf8], parts)]
        if isinstance(column, SparseMatrix):
            split = self.ragged(column.offsets, [column.indices, column.values], parts)
            return [SparseMatrix(offsets, indices, values, column.width) for offsets, indices, values in split]
        if isinstance(column, Categories):
            return [Categories(codes, column.names) for codes in self.rows(column.codes, parts)]
        return list(self.rows(column, parts))

    def rows(self, array: Dense, parts: Array) -> list[Array]:
        """Narrow features are widened, for the ranks exchange float32 rows."""
        outs = [writer.new_array(array.dtype, array.shape[1:]) for writer in self.writers]
        step = max(1, 4 * self.piece // max(4, array[:1].nbytes))
        for start in range(0, len(array), step):
            rows, theirs = array[start : start + step], parts[start : start + step]
            for out, chosen in zip(outs, self.group(theirs), strict=True):
                out.append(rows[chosen])
            release_rows(array, start, start + step)
            release_pages(theirs)
        return [writer.finish(out) for writer, out in zip(self.writers, outs, strict=True)]

    def ragged(self, offsets: Array, arrays: Sequence[Array], parts: Array) -> list[list[Array]]:
        """For each part, its rows' offsets and then their entries of each array."""
        outs = [[writer.new_array(array.dtype) for array in (offsets, *arrays)] for writer in self.writers]
        for out in outs:
            out[0].append(np.zeros(1, np.int64))
        for start, stop in ranges(offsets, self.piece):
            firsts, lengths = offsets[start:stop], np.diff(offsets[start : stop + 1])
            for out, chosen in zip(outs, self.group(parts[start:stop]), strict=True):
                ends = np.cumsum(lengths[chosen])
                entries = np.repeat(firsts[chosen] + lengths[chosen] - ends, lengths[chosen])
                entries += np.arange(len(entries))
                out[0].append(ends + out[1].rows)
                for values, array in zip(out[1:], arrays, strict=True):
                    values.append(array[entries])
            for array in arrays:
                release_pages(array[offsets[start] : offsets[stop]])
        return [[writer.finish(array) for array in out] for writer, out in zip(self.writers, outs, strict=True)]

    def tails(self, offsets: Array, edge_parts: Array, dtype: np.dtype) -> list[tuple[Array, Array]]:
        """For each part, the nodes that its edges go into, and their offsets among those edges."""
        outs = [(writer.new_array(dtype), writer.new_array(np.int64)) for writer in self.writers]
        totals = [0] * len(outs)
        for _, ends in outs:
            ends.append(np.zeros(1, np.int64))
        for start, stop in ranges(offsets, self.piece):
            targets = np.repeat(np.arange(start, stop, dtype=dtype), np.diff(offsets[start : stop + 1]))
            theirs = edge_parts[offsets[start] : offsets[stop]]
            for at, ((nodes, ends), chosen) in enumerate(zip(outs, self.group(theirs), strict=True)):
                last = np.flatnonzero(np.diff(targets[chosen], append=-1))
                nodes.append(targets[chosen[last]])
                ends.append(totals[at] + last + 1)
                totals[at] += len(chosen)
            release_pages(theirs)
        return [(w.finish(nodes), w.finish(ends)) for w, (nodes, ends) in zip(self.writers, outs, strict=True)]

    def members(self, parts: Array, dtype: np.dtype) -> list[Array]:
        """For each part, the numbers of its rows."""
        outs = [writer.new_array(dtype) for writer in self.writers]
        for start in range(0, len(parts), self.piece):
            for out, chosen in zip(outs, self.group(parts[start : start + self.piece]), strict=True):
                out.append(chosen + start)
        return [writer.finish(out) for writer, out in zip(self.writers, outs, strict=True)]

    def group(self, parts: Array) -> list[Array]:
        """For each part, the ascending positions at which `parts` names it."""
        last = self.first + len(self.writers)
        bounds = np.concatenate([[0], np.cumsum(np.bincount(parts, minlength=last))])
        order = np.argsort(parts, kind="stable")
        return [order[bounds[part] : bounds[part + 1]] for part in range(self.first, last)]
