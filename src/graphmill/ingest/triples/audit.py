"""What makes figures on held-out triples mislead: answers that stand in training, and entities that do not."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from graphmill.ingest.sorting import sort_edges
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.triples.splitting import scramble
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import RELATION, TIME, Categories, EdgeList, EdgeSet

INVERSE_SHARE = 0.7  # Of two exact inverses, a random 80/10/10 split leaves 0.8 of the reverses in training.
OTHER_SHARE = 0.25  # They must be this much of the other relation too, or a broad one would be everyone's inverse.

_SAMPLE_TRIPLES, _SAMPLE_OF_A_RELATION = 1 << 20, 200
_WORST_NAMED, _WORST_REPORTED = 3, 20
_PART = "part"  # A column of the triples that are looked up: a position among the held-out splits, or _TRAINING.
_TRAINING = 2
_WORDS = {"valid": "validation", "test": "test"}


class _Matches(NamedTuple):
    """Triples that were looked up, each with one relation that joins the same ends in training."""

    rows: Array  # tells the triples apart, within one look-up
    parts: Array
    relations: Array
    trained: Array


def audit(edges: EdgeSet, workspace: Workspace) -> None:
    """Count into the report, and warn."""
    auditor = _Auditor(edges, workspace)
    auditor.count_unseen()
    if edges.held_out:
        auditor.count_repeated()
        auditor.count_inverses()


def _relations(edges: EdgeSet | EdgeList) -> Categories:
    column = edges.columns[RELATION]
    assert isinstance(column, Categories)
    return column


class _Auditor:
    def __init__(self, edges: EdgeSet, workspace: Workspace) -> None:
        self._edges, self._workspace = edges, workspace
        self._codes, self._names = _relations(edges).codes, _relations(edges).names
        self._entities, self._step = len(edges.offsets) - 1, workspace.rows_per_piece(8)
        self._trained = self._tally(self._codes)  # [relations]
        self._held = sum((self._tally(_relations(held).codes) for held in edges.held_out.values()), 0 * self._trained)

    def count_unseen(self) -> None:
        trained = self._edges.offsets[1:] > self._edges.offsets[:-1]
        for _, sources in self._workspace.pieces(self._edges.sources):
            trained[sources] = True
        known, unseen = trained.copy(), np.zeros(_TRAINING, np.int64)
        for batch in self._held_out():
            known[batch.src] = known[batch.dst] = True
            seen = trained[batch.src] & trained[batch.dst] & (self._trained[batch.columns[RELATION]] > 0)
            unseen[batch.columns[_PART][0]] += np.count_nonzero(~seen)
        count, fate = self._workspace.count, "only in validation or test (kept, though no triple trains them)"
        count("entities_not_in_train", np.count_nonzero(known) - np.count_nonzero(trained), f"entities {fate}")
        count("relations_not_in_train", np.count_nonzero(self._held[self._trained == 0]), f"relations {fate}")
        self._report(
            "unseen", unseen, "with such an entity or relation (kept, and ranked like any other)", logging.INFO
        )
        count("entities_without_triples", self._entities - np.count_nonzero(known), "entities in no triple (kept)")

    def count_repeated(self) -> None:
        repeated = np.zeros(_TRAINING, np.int64)
        for found in self._look_up(self._held_out()):
            repeated += np.bincount(found.parts[found.relations == found.trained], minlength=_TRAINING)
        fate = "at some time (ranked)" if TIME in self._edges.columns else "(`graphmill kge` does not rank them)"
        self._report("in_train", repeated, f"that also stand in training {fate}")

    def count_inverses(self) -> None:
        """Of each pair (r, s), count the triples (h, r, t) for which (t, s, h) is in training."""
        size = len(self._names)
        sampled, reversed_ = np.zeros(size, np.int64), np.zeros(_TRAINING + 1, np.int64)
        in_sample: Counter[int] = Counter()
        in_held_out: Counter[int] = Counter()
        for found in self._look_up(_reversed(self._held_out(), self._training_sample(sampled))):
            same = found.relations == found.trained
            reversed_ += np.bincount(found.parts[same], minlength=len(reversed_))
            pairs = found.relations.astype(np.int64) * size + found.trained
            for counter, rows in ((in_sample, found.parts == _TRAINING), (in_held_out, found.parts != _TRAINING)):
                keys, counts = np.unique(pairs[rows & ~same], return_counts=True)
                counter.update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))
        self._report(
            "reversed_in_train", reversed_, "whose inverse stands in training, reversed under the same relation"
        )

        shares = {}
        for pair in sorted(in_held_out, key=lambda pair: (-in_held_out[pair], pair)):
            relation, other = divmod(pair, size)
            matched = in_held_out[pair] + in_sample[pair] * self._trained[relation] / max(sampled[relation], 1)
            share = matched / (self._trained[relation] + self._held[relation])
            if share >= INVERSE_SHARE and (
                matched >= OTHER_SHARE * self._trained[other] or not self._trained[relation]
            ):
                shares[pair] = float(share)
        notice = "whose inverse stands in training under another relation, which flatters the results"
        self._report("inverse_in_train", self._count_by_pairs(np.array(list(shares), np.int64)), notice)
        self._name_inverses(shares, in_held_out)

    def _name_inverses(self, shares: dict[int, float], in_held_out: Counter[int]) -> None:
        size = len(self._names)
        worst: list[dict[str, Any]] = [
            {
                "relation": str(self._names[pair // size]),
                "inverse": str(self._names[pair % size]),
                "share": round(shares[pair], 3),
                "held_out": in_held_out[pair],
            }
            for pair in list(shares)[:_WORST_REPORTED]
        ]
        self._workspace.report["inverse_relations"] = worst
        either_way: dict[frozenset[Any], dict[str, Any]] = {}
        for entry in worst:
            either_way.setdefault(frozenset((entry["relation"], entry["inverse"])), entry)
        for entry in list(either_way.values())[:_WORST_NAMED]:
            log.warning(
                "{inverse!r} is nearly the inverse of {relation!r}: it has the reverse of {share:.0%} of its triples "
                "in training, {held_out:,} of them held out".format(**entry)
            )

    def _count_by_pairs(self, pairs: Array) -> Array:
        """How many triples of each split have an inverse in training by one of `pairs`, each counted once."""
        counts, size = np.zeros(_TRAINING, np.int64), len(self._names)
        if len(pairs):
            counted = np.zeros(int(self._held.sum()), bool)
            batches = (batch.take(np.isin(batch.columns[RELATION], pairs // size)) for batch in self._held_out())
            for found in self._look_up(_reversed(batches)):
                new = np.isin(found.relations.astype(np.int64) * size + found.trained, pairs) & ~counted[found.rows]
                counted[found.rows[new]] = True
                counts += np.bincount(found.parts[new], minlength=_TRAINING)
        return counts

    def _report(self, key: str, counts: Array, notice: str, level: int = logging.WARNING) -> None:
        for part, (name, held) in enumerate(self._edges.held_out.items()):
            self._workspace.report[f"{name}_{key}"] = count = int(counts[part])
            if count:
                log.log(level, f"{_WORDS[name]} triples {notice}: {count:,} of {len(held):,}")

    def _tally(self, codes: Array) -> Array:
        counts = np.zeros(len(self._names), np.int64)
        for _, piece in self._workspace.pieces(codes):
            counts += np.bincount(piece, minlength=len(counts))
        return counts

    def _held_out(self) -> Iterator[EdgeBatch]:
        for part, held in enumerate(self._edges.held_out.values()):
            arrays = held.sources, held.targets, _relations(held).codes
            for start in range(0, len(held), self._step):
                src, dst, relations = (array[start : start + self._step].copy() for array in arrays)
                self._workspace.release(*arrays)
                yield EdgeBatch(src, dst, {RELATION: relations, _PART: np.full(len(src), part, np.int8)})

    def _training_sample(self, sampled: Array) -> Iterator[EdgeBatch]:
        """All of a small graph; of a large one, an even share of each relation, which `sampled` counts."""
        rates = np.maximum(_SAMPLE_TRIPLES / len(self._codes), _SAMPLE_OF_A_RELATION / np.maximum(self._trained, 1))
        limits = (np.minimum(rates, 1) * 2**32).astype(np.uint64)
        for start, codes in self._workspace.pieces(self._codes):
            draws = scramble(np.arange(start, start + len(codes), dtype=np.uint64)) >> np.uint64(32)
            rows = start + np.flatnonzero(draws < limits[codes])
            targets = (np.searchsorted(self._edges.offsets, rows, "right") - 1).astype(np.int32)
            columns = {RELATION: self._codes[rows], _PART: np.full(len(rows), _TRAINING, np.int8)}
            sampled += np.bincount(columns[RELATION], minlength=len(sampled))
            yield EdgeBatch(self._edges.sources[rows], targets, columns)
            self._workspace.release(self._edges.sources)

    def _look_up(self, batches: Iterable[EdgeBatch]) -> Iterator[_Matches]:
        """Sorted as the training triples are, `batches` meet them in one pass, a window of targets at a time."""
        offsets, done = self._edges.offsets, 0
        for part in sort_edges(filter(len, batches), self._entities, self._workspace):
            start = 0
            while start < len(part.sources):
                local = int(np.searchsorted(part.offsets, start, "right")) - 1
                first = part.first_target + local
                last = int(np.searchsorted(offsets, offsets[first] + self._step, "right")) - 1
                size = min(max(last - first, 1), self._step, len(part.offsets) - 1 - local)
                stop = min(int(part.offsets[local + size]), start + self._step)
                asked = _keys(part.offsets[local : local + size + 1].clip(start, stop), part.sources)
                for rows, trained in self._joining(asked, offsets[first : first + size + 1]):
                    rows = rows + start
                    yield _Matches(done + rows, part.columns[_PART][rows], part.columns[RELATION][rows], trained)
                start = stop
            done += len(part.sources)
            del part  # before the next one is sorted

    def _joining(self, asked: Array, offsets: Array) -> Iterator[tuple[Array, Array]]:
        """Rows of `asked` and relations that join their ends: each pair's first, then its second, and so on."""
        keys, codes = _keys(offsets, self._edges.sources), self._codes[offsets[0] : offsets[-1]]
        distinct = np.ones(len(keys), bool)
        distinct[1:] = (keys[1:] != keys[:-1]) | (codes[1:] != codes[:-1])
        keys, codes = np.append(keys[distinct], -1), codes[distinct]
        self._workspace.release(self._edges.sources, self._codes)
        rows, places = np.arange(len(asked)), np.searchsorted(keys[:-1], asked)
        while (found := keys[places] == asked[rows]).any():
            rows, places = rows[found], places[found]
            yield rows, codes[places]
            places = places + 1


def _keys(offsets: Array, sources: Array) -> Array:
    """`target << 32 | source` for the edges within `offsets`, with targets counted from its first."""
    targets = np.repeat(np.arange(len(offsets) - 1, dtype=np.int64) << 32, np.diff(offsets))
    keys: Array = targets | sources[offsets[0] : offsets[-1]]
    return keys


def _reversed(*streams: Iterable[EdgeBatch]) -> Iterator[EdgeBatch]:
    """Without self-loops, which are their own reverses."""
    for stream in streams:
        for batch in stream:
            yield EdgeBatch(batch.dst, batch.src, batch.columns).take(batch.src != batch.dst)
