"""The triples that rules are applied to, and the queries that are put to them."""

from __future__ import annotations

import threading
from functools import cached_property

import numpy as np

from graphmill.ingest.dates import as_floats
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.rules import evidence
from graphmill.kernels.cpu.rules.adjacency import HOPS, PATHS, SLOTS, TRACED, Adjacency, Queries, Work
from graphmill.kernels.cpu.rules.paths import BODY_BITS
from graphmill.ranking.lists import CandidateLists, different
from graphmill.sources.triples import Triples
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory

MAX_FACTS, MAX_RELATIONS = 1 << 30, (1 << BODY_BITS - 1) - 1
_BYTES = 180  # of a triple, at the peak
_AGES = 256  # The unit of ages is this part of the history, or else the usual step from one time to the next.


class Facts:
    """It never changes, so any number of threads may ask at once."""

    def __init__(
        self, triples: Triples, entities: int, relations: int, types: Array | None = None, unit: float | None = None
    ) -> None:
        """`types` has a number for each entity, or -1. `unit` is that of ages, if it is not to follow from these."""
        if len(triples) > MAX_FACTS or relations > MAX_RELATIONS:
            raise InputError(
                f"rules take {MAX_FACTS:,} triples and {MAX_RELATIONS:,} relations at most. Use `graphmill kge train`."
            )
        if len(triples) * _BYTES > machine_memory():
            raise InputError(
                f"sorting {len(triples):,} triples takes {format_size(len(triples) * _BYTES)}, more than this machine "
                "has. Use `graphmill kge train` and `graphmill kge predict`."
            )
        self.entities, self.relations, self.timed = entities, relations, triples.times is not None
        times = as_floats(triples.times) if self.timed else np.empty(0)
        self.moments = different(times)
        self.unit = unit or _unit_of(self.moments)
        kinds = np.zeros(entities, np.int32) if types is None else types.astype(np.int32) + 1
        self.adjacency = Adjacency(*map(frozen, (*_arrays(triples, times, entities, 2 * relations), kinds)))
        self._types, self._threads = int(kinds.max(initial=0)) + 1, threading.local()

    def queries(self, keys: Array, before: Array | float | None = None, hidden: Array | None = None) -> Queries:
        """For those `query_keys`. Ages count from the latest fact, since a silence after the data's end is no one's."""
        relations, anchors = np.divmod(keys.astype(np.int64), self.entities)
        limits = np.full(len(keys), np.inf if before is None or not self.timed else before, np.float64)
        now = self.moments[np.maximum(self.moments.searchsorted(limits) - 1, 0)] if self.timed else np.zeros(len(keys))
        hidden = np.full(len(keys), -1) if hidden is None else hidden.astype(np.int64)
        return Queries(anchors, relations, hidden, limits, now, np.full(len(keys), self.unit))

    def queries_of(self, triples: Triples, hide: bool = False) -> tuple[Queries, Array]:
        """Each triple's two queries in turn, at its own time, and their answers."""
        keys, answers = (array.ravel() for array in triples.queries(self.entities))
        before = as_floats(triples.times).repeat(2) if self.timed else None
        return self.queries(keys, before, answers if hide else None), answers

    def runs_of(self, entity: int) -> slice:
        return slice(*self.adjacency.first_run[entity : entity + 2])

    def edges_of(self, entity: int, relation: int, before: float) -> slice:
        """Those that leave it by that relation."""
        facts, runs = self.adjacency, self.runs_of(entity)
        run = runs.start + int(facts.run_relation[runs].searchsorted(relation))
        if run == runs.stop or facts.run_relation[run] != relation:
            return slice(0, 0)
        start, stop = facts.run_start[run : run + 2].tolist()
        return slice(start, start + int(facts.times[start:stop].searchsorted(before)) if self.timed else stop)

    def answers(self, queries: Queries) -> CandidateLists:
        """Those that the facts have for each query, before its time."""
        asked = zip(queries.anchors.tolist(), queries.relations.tolist(), queries.before.tolist(), strict=True)
        lists = [self.adjacency.neighbors[self.edges_of(*query)] for query in asked]
        owners = np.arange(len(lists)).repeat(np.array([*map(len, lists)], np.int64))
        return CandidateLists.of(owners, np.concatenate([np.empty(0, np.int32), *lists]), len(lists))

    def roles_of(self, entity: int, before: float) -> Array:
        """The relations, with their direction, by which its edges leave."""
        facts, runs = self.adjacency, self.runs_of(entity)
        return facts.run_relation[runs][facts.times[facts.run_start[runs]] < before if self.timed else slice(None)]

    def relations_between(self, entity: int, other: int, before: float) -> list[int]:
        roles = self.roles_of(entity, before).tolist()
        return [role for role in roles if other in self.adjacency.neighbors[self.edges_of(entity, role, before)]]

    def openness(self, entity: int, relations: Array, before: float) -> Array:
        """The log of the chance that it has one more edge of each of these relations: the share of the entities with as
        many that have more. With times, it is the relation's share of its edges."""
        sizes = np.zeros(2 * self.relations, np.int64)
        for role in self.roles_of(entity, before).tolist():
            edges = self.edges_of(entity, role, before)
            sizes[role] = edges.stop - edges.start
        if self.timed:
            return np.asarray(np.log((sizes[relations] + 0.01) / (sizes.sum() + 1)))
        own, ends = relations.astype(np.int64) << 32 | sizes[relations], self.adjacency.relation_start[relations + 1]
        more, as_many = (ends - self._sizes.searchsorted(own + extra) for extra in (1, 0))
        return np.asarray(np.log((more + 0.5) / (np.where(sizes[relations], as_many, self.entities) + 1)))

    @cached_property
    def _sizes(self) -> Array:
        """Of the runs, after their relations, in order."""
        return np.sort(self.adjacency.run_relation.astype(np.int64) << 32 | np.diff(self.adjacency.run_start))

    @property
    def work(self) -> Work:
        """This thread's."""
        if not hasattr(self._threads, "work"):
            whole, real, paths = np.int32, np.float32, (HOPS + 1, PATHS)
            self._threads.work = Work(
                ends=np.zeros(paths, whole),
                parents=np.zeros(paths, whole),
                weights=np.zeros(paths, real),
                sizes=np.zeros(HOPS + 1, np.int64),
                strength=np.zeros(self.entities, real),
                touched=np.zeros(SLOTS, whole),
                slot=np.zeros(self.entities, whole),
                members=np.zeros(SLOTS, whole),
                evidence=np.zeros((SLOTS, evidence.COLUMNS), real),
                values=np.zeros(SLOTS, real),
                heap=np.zeros(PATHS, real),
                run_counts=np.zeros(len(self.adjacency.run_relation), whole),
                role_counts=np.zeros(2 * self.relations, real),
                type_marks=np.zeros(self._types, np.uint8),
                state=np.array([0, 0, -1]),
                trace=np.zeros((TRACED, 5)),
            )
        work: Work = self._threads.work
        return work


def take(queries: Queries, rows: slice | Array) -> Queries:
    return Queries(*(column[rows] for column in queries))


def distinct(queries: Queries) -> tuple[Queries, Array]:
    """The different ones, in the order of their keys, and the place of each query among them."""
    columns = queries.hidden, queries.before, queries.anchors, queries.relations
    order, is_new = np.lexsort(columns), np.ones(len(queries.anchors), bool)
    is_new[1:] = np.any([column[order[1:]] != column[order[:-1]] for column in columns], 0)
    places = np.empty(len(order), np.int64)
    places[order] = is_new.cumsum() - 1
    return take(queries, order[is_new]), places


def _unit_of(moments: Array) -> float:
    if len(moments) < 2:
        return 1.0
    return float(max((moments[-1] - moments[0]) / _AGES, np.median(np.diff(moments))))


def _arrays(triples: Triples, times: Array, entities: int, relations: int) -> tuple[Array, ...]:
    """Those of `Adjacency`, but for the types. A fact that is given twice counts once."""
    forward, timed = 2 * triples.relations.astype(np.int64), len(times) > 0
    heads, tails = triples.heads.astype(np.int64), triples.tails.astype(np.int64)
    runs = np.concatenate([heads * relations + forward, tails * relations + forward + 1])
    neighbors, times = np.concatenate([tails, heads]).astype(np.uint32), np.tile(times, 2)
    # One to one within a run, so that equal facts meet.
    shuffled = (neighbors + runs.astype(np.uint32) * np.uint32(0x85EBCA6B)) * np.uint32(0x9E3779B1)
    order = np.lexsort((shuffled, times, runs) if timed else (shuffled, runs))
    runs, neighbors, times = runs[order], neighbors[order], times[order] if timed else times
    starts_run = np.ones(len(runs), bool)
    starts_run[1:] = runs[1:] != runs[:-1]
    is_new = starts_run.copy()
    is_new[1:] |= (neighbors[1:] != neighbors[:-1]) | (timed and times[1:] != times[:-1])
    run_of = np.empty(len(order), np.int32)
    run_of[order] = starts_run.cumsum(dtype=np.int32) - 1
    reverse = np.roll(run_of, len(heads))[order[is_new]]
    times, run_start = times[is_new] if timed else times, np.append(np.flatnonzero(starts_run[is_new]), is_new.sum())
    run_entity, run_relation = (part.astype(np.int32) for part in np.divmod(runs[starts_run], relations))
    by_relation = np.argsort(run_relation, kind="stable").astype(np.int32)
    first_time = np.full(entities, np.inf)
    np.minimum.at(first_time, run_entity, times[run_start[:-1]] if timed else -np.inf)
    return (
        run_entity.searchsorted(np.arange(entities + 1)),
        run_relation,
        run_entity,
        run_start,
        neighbors[is_new].view(np.int32),
        reverse,
        times,
        run_relation[by_relation].searchsorted(np.arange(relations + 1)),
        by_relation,
        first_time,
    )
