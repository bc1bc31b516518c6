"""The known answers of some queries, which filtered ranking and prediction leave out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sources.triples import Triples, query_keys


@dataclass(frozen=True, eq=False)
class Known:
    keys: Array  # of a query, once for each of its answers; ascending
    answers: Array  # ascending within a query

    @classmethod
    def find(cls, wanted: Array, splits: Iterable[Triples], entities: int, holders: Ranks | None = None) -> Known:
        """In one pass over the triples, which keeps only the answers of the `wanted` queries.

        With `holders`, each of those ranks has some of the triples.
        """
        wanted = np.unique(wanted)
        is_given = np.zeros(entities, bool)
        is_given[wanted % entities] = True
        keys, answers = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for piece in (piece for split in splits for piece in split.pieces()):
            for asks_head, given, asked in (False, piece.heads, piece.tails), (True, piece.tails, piece.heads):
                near = np.flatnonzero(is_given[given])
                found = query_keys(given[near], piece.relations[near], asks_head, entities)
                hits = wanted[np.minimum(wanted.searchsorted(found), len(wanted) - 1)] == found
                keys.append(found[hits])
                answers.append(asked[near[hits]])
        key, answer = np.concatenate(keys), np.concatenate(answers)
        if holders:
            key, answer = np.concatenate(holders.all_gather(key)), np.concatenate(holders.all_gather(answer))
        order = np.lexsort([answer, key])
        return cls(key[order], answer[order])

    def of(self, keys: Array) -> tuple[Array, Array, Array]:
        """(starts, stops, answers): those of query i are `answers[starts[i]:stops[i]]`."""
        return self.keys.searchsorted(keys), self.keys.searchsorted(keys, "right"), self.answers

    def has(self, keys: Array, answers: Array, entities: int) -> Array:
        """For each query, whether that answer is a known one."""
        queries, known = np.unique(self.keys, return_inverse=True)
        asked = queries.searchsorted(keys) * entities + answers
        return np.asarray(np.isin(keys, queries) & np.isin(asked, known * entities + self.answers))


NOTHING_KNOWN = Known(np.empty(0, np.int64), np.empty(0, np.int64))
