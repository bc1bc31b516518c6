"""The triples that rules are applied to, and the queries that are put to them."""

from __future__ import annotations

import threading
from copy import copy
from functools import cached_property

import numpy as np

from graphmill.ingest.dates import as_floats
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.rules import evidence
from graphmill.kernels.cpu.rules.adjacency import (
    HOPS,
    PATHS,
    SLOTS,
    TRACED,
    Adjacency,
    Queries,
    Work,
    find_facts,
    find_runs,
)
from graphmill.kernels.cpu.rules.paths import BODY_BITS
from graphmill.models.completion.growing import GrowingLists, grown
from graphmill.ranking.lists import CandidateLists, different
from graphmill.sources.triples import Triples
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size, machine_memory

MAX_FACTS, MAX_RELATIONS = 1 << 30, (1 << BODY_BITS - 1) - 1
_BYTES = 220  # of a triple, at the peak
_AGES = 256  # The unit of ages is this part of the history, or else the usual step from one time to the next.


class Facts:
    """Any number of threads may ask at once, while none adds to it."""

    def __init__(
        self, triples: Triples, entities: int, relations: int, types: Array | None = None, unit: float | None = None
    ) -> None:
        """`types` has a number for each entity, or -1. `unit` is that of ages, if it is not to follow from these."""
        self.entities, self.relations, self.timed = 0, relations, triples.times is not None
        self._edges = GrowingLists(np.int32, np.int32, *[np.float64] * self.timed)  # neighbors, reverse and times
        self._entity_runs, self._relation_runs = GrowingLists(np.int64), GrowingLists(np.int32)
        self._run_entity, self._run_relation, self._kinds = (np.zeros(0, np.int32) for _ in range(3))
        self._first_time, self._moments, self._stride = np.zeros(0), np.zeros(0), 2 * relations
        self.moments, self._count, self._runs, self._types = self._moments, 0, 0, 1
        self._candidates: Array | None = None
        self.add(triples, entities, relations)
        self.unit = unit or _unit_of(self.moments)
        if types is not None:
            self.set_types(np.arange(entities), types)

    def add(self, triples: Triples, entities: int, relations: int, arrivals: Array | None = None) -> None:
        """Triples of later times, or without times of later `arrivals`. However they are divided among calls, the
        answers are the same. There are now so many `entities` and `relations`."""
        _check_size(self._count + len(triples), relations)
        self._reserve(entities, relations)
        if arrivals is not None and not self.timed:
            rows = _first_mentions(triples)
            rows = rows[~self.have(triples[rows])]
            triples, arrivals = triples[rows], arrivals[rows]
        times = as_floats(triples.times) if self.timed else arrivals
        if len(triples):
            self._add_edges(triples, times)
        if self.timed:
            new, known = different(np.asarray(times)), len(self.moments)
            self._moments = grown(self._moments, known + len(new))
            self.moments = self._moments[: known + len(new)]
            self.moments[known:] = new
        self._count += len(triples)
        self._changed()

    def set_types(self, entities: Array, types: Array) -> None:
        self._kinds[entities], self._types = types + 1, max(self._types, int(types.max(initial=-1)) + 2)
        self._changed()

    def among(self, candidates: Array, entities: int, relations: int, withheld: Array | None = None) -> Facts:
        """The same facts, until more are added, where a row of scores has only the `candidates`: each query's anchor
        is one. There may be more `entities` and `relations`, without facts. The columns `withheld` are never listed."""
        view = copy(self)
        for name in "_entity_runs", "_relation_runs":
            setattr(view, name, copy(getattr(self, name)))
        view._candidates = candidates.astype(np.int32)
        view._reserve(entities, relations)
        if withheld is not None:
            (times := view.adjacency.first_time.copy())[withheld] = np.inf
            view.adjacency = view.adjacency._replace(first_time=frozen(times))
        return view

    @property
    def width(self) -> int:
        """Of a row of scores."""
        return self.entities if self._candidates is None else len(self._candidates)

    @cached_property
    def adjacency(self) -> Adjacency:
        candidates = np.arange(self.entities, dtype=np.int32) if self._candidates is None else self._candidates
        return self._adjacency(candidates)

    def have(self, triples: Triples) -> Array:
        """Whether each is a fact, at any time."""
        heads, relations, tails = (one.astype(np.int64) for one in (triples.heads, triples.relations, triples.tails))
        find_facts(self._adjacency(), heads, relations, tails, found := np.empty(len(triples), bool))
        return found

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

    def runs_of(self, entity: int) -> Array:
        """In the order of their relations."""
        facts = self.adjacency
        return facts.entity_runs[facts.first_run[entity] : facts.last_run[entity]] & 0xFFFFFFFF

    def edges_of(self, entity: int, relation: int, before: float) -> slice:
        """Those that leave it by that relation."""
        facts, runs = self.adjacency, self.runs_of(entity)
        if not len(own := runs[facts.run_relation[runs] == relation]):
            return slice(0, 0)
        start, stop = int(facts.run_start[own[0]]), int(facts.run_end[own[0]])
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
        own = relations.astype(np.int64) << 32 | sizes[relations]
        ends = self._sizes.searchsorted(relations.astype(np.int64) + 1 << 32)
        more, as_many = (ends - self._sizes.searchsorted(own + extra) for extra in (1, 0))
        return np.asarray(np.log((more + 0.5) / (np.where(sizes[relations], as_many, self.entities) + 1)))

    @cached_property
    def _sizes(self) -> Array:
        """Of the runs, after their relations, in order."""
        facts = self.adjacency
        return np.sort(facts.run_relation.astype(np.int64) << 32 | facts.run_end - facts.run_start)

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
                state=np.array([0, 0, -1, -1]),
                trace=np.zeros((TRACED, 5)),
            )
        work: Work = self._threads.work
        return work

    def _changed(self) -> None:
        self._threads = threading.local()
        for name in "adjacency", "_sizes":
            vars(self).pop(name, None)

    def _reserve(self, entities: int, relations: int) -> None:
        self.entities, self.relations = entities, relations
        self._entity_runs.reserve(entities)
        self._relation_runs.reserve(2 * relations)
        self._kinds, self._first_time = grown(self._kinds, entities), grown(self._first_time, entities, np.inf)
        self._changed()

    def _adjacency(self, candidates: Array | None = None) -> Adjacency:
        """Without `candidates` it serves to look facts up."""
        columns = np.full(0 if candidates is None else self.entities, -1, np.int32)
        candidates = columns if candidates is None else candidates
        columns[candidates] = np.arange(len(candidates))
        of_entities, edges, of_relations, runs = self._entity_runs, self._edges, self._relation_runs, self._runs
        arrays = (
            *(of_entities.starts, of_entities.stops, *of_entities.columns),
            *(self._run_relation[:runs], self._run_entity[:runs], edges.starts[:runs], edges.stops[:runs]),
            *(*edges.columns, *[np.zeros(0)] * (not self.timed)),
            *(of_relations.starts, of_relations.stops, *of_relations.columns),
            *(self._kinds, candidates, columns, self._first_time[candidates]),
        )
        return Adjacency(*map(frozen, arrays))

    def _add_edges(self, triples: Triples, times: Array | None) -> None:
        """A fact that is given twice counts once."""
        anchors = np.concatenate([triples.heads, triples.tails]).astype(np.int64)
        roles = np.concatenate([2 * triples.relations, 2 * triples.relations + 1]).astype(np.uint32)
        neighbors = np.concatenate([triples.tails, triples.heads]).astype(np.uint32)
        # One to one within a run, so that equal facts meet.
        shuffled = (anchors * self._stride + roles).astype(np.uint32) * np.uint32(0x85EBCA6B)
        shuffled, keys = (neighbors + shuffled) * np.uint32(0x9E3779B1), anchors << 32 | roles
        del anchors, roles
        times = None if times is None else np.tile(times, 2)
        order = np.lexsort((shuffled, keys) if times is None else (shuffled, times, keys))
        keys, neighbors, times = keys[order], neighbors[order], None if times is None else times[order]
        del shuffled
        starts_run = np.ones(len(keys), bool)
        starts_run[1:] = keys[1:] != keys[:-1]
        is_new = starts_run.copy()
        is_new[1:] |= (neighbors[1:] != neighbors[:-1]) | (times is not None and times[1:] != times[:-1])
        keys = keys[starts_run]
        runs = self._runs_for(keys, None if times is None else times[starts_run])
        del keys
        run_of = np.empty(len(order), np.int32)
        run_of[order] = runs[starts_run.cumsum(dtype=np.int32) - 1]
        items = [neighbors[is_new].view(np.int32), np.roll(run_of, len(triples))[order[is_new]]]
        items += [times[is_new]] if times is not None and self.timed else []
        self._edges.append(runs, np.diff(np.flatnonzero(starts_run[is_new]), append=len(items[0])), *items)

    def _runs_for(self, keys: Array, times: Array | None) -> Array:
        """For ascending keys of entity and relation, with the times of their first edges. New ones are made."""
        runs, known = np.full(len(keys), -1, np.int32), self._runs
        if known:
            find_runs(self._adjacency(), keys >> 32, keys & 0xFFFFFFFF, runs)
        keys, times = keys[is_new := runs < 0], None if times is None else times[is_new]
        self._runs += len(keys)
        runs[is_new] = new = np.arange(known, self._runs, dtype=np.int32)
        entities, roles = (keys >> 32).astype(np.int32), keys.astype(np.int32)
        del keys
        self._edges.reserve(self._runs)
        self._run_entity, self._run_relation = (
            grown(one, self._runs) for one in (self._run_entity, self._run_relation)
        )
        self._run_entity[new], self._run_relation[new] = entities, roles
        np.minimum.at(self._first_time, entities, times if times is not None and self.timed else -np.inf)
        order = np.argsort(roles, kind="stable") if times is None or self.timed else np.lexsort((times, roles))
        self._relation_runs.append(*_groups(roles[order]), new[order])
        (owners, sizes), lists = _groups(entities), self._entity_runs
        lists.append(owners, sizes, roles.astype(np.int64) << 32 | new)
        if known:
            own = lists.columns[0][places := lists.places(owners)]
            lists.columns[0][places] = own[np.lexsort((own, self._run_entity[own & 0xFFFFFFFF]))]
        return runs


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


def _check_size(triples: int, relations: int) -> None:
    if triples > MAX_FACTS or relations > MAX_RELATIONS:
        raise InputError(
            f"rules take {MAX_FACTS:,} triples and {MAX_RELATIONS:,} relations at most. Use `graphmill kge train`."
        )
    if triples * _BYTES > machine_memory():
        raise InputError(
            f"sorting {triples:,} triples takes {format_size(triples * _BYTES)}, more than this machine "
            "has. Use `graphmill kge train` and `graphmill kge predict`."
        )


def _first_mentions(triples: Triples) -> Array:
    columns = triples.tails, triples.relations, triples.heads
    order, is_new = np.lexsort(columns), np.ones(len(triples), bool)
    is_new[1:] = np.any([np.diff(column[order]) != 0 for column in columns], 0)
    return order[is_new]


def _groups(ascending: Array) -> tuple[Array, Array]:
    """The different numbers, and how often each stands."""
    firsts = np.flatnonzero(np.diff(ascending, prepend=-1))
    return ascending[firsts], np.diff(firsts, append=len(ascending))
