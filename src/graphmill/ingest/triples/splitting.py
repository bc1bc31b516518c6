"""Which triples train and which are held out: as given, at random, or by time.

A rule is settled on an even sample of the triples and then applied batch by batch. So its shares are exact up to
`_SAMPLE_TRIPLES`, and above that within about a thousandth.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from graphmill.ingest.options import Options
from graphmill.ingest.splits import BY_TIME, RANDOM, split_by_time, split_cuts
from graphmill.ingest.spool import EdgeBatch, EdgeSpool
from graphmill.ingest.triples.columns import KEEP_ALL, SPLIT
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.kernels.cpu.random import derive_key
from graphmill.store import RELATION, TIME
from graphmill.support.errors import InputError

Rule: TypeAlias = Callable[[EdgeBatch], Array]
"""For each triple, its position in SPLITS, or NO_SPLIT."""

_SAMPLE_TRIPLES = 1 << 19
_ONE, _TOP = np.uint64(1), np.uint64(63)


def choose_rule(spool: EdgeSpool, entities: int, relations: int, options: Options, workspace: Workspace) -> Rule:
    fractions = options.split_fractions
    if SPLIT in spool.dtypes:
        workspace.report["split"] = "given"
        return lambda batch: batch.columns[SPLIT]
    if options.split == KEEP_ALL or not any(fractions[1:]):
        workspace.report["split"] = KEEP_ALL
        return lambda batch: np.zeros(len(batch), np.int8)
    rule = _by_time(spool, fractions, options.seed) if TIME in spool.dtypes and options.split != RANDOM else None
    if rule is None and options.split == BY_TIME:
        cause = "only one time" if TIME in spool.dtypes else "no times; --time names their column"
        raise InputError(f"--split time: the triples have {cause}. Or use --split random.")
    workspace.report["split"] = BY_TIME if rule else RANDOM
    shares = "/".join(f"{100 * fraction:g}" for fraction in fractions)
    manner = "by time, earliest first" if rule else f"at random, with seed {options.seed}"
    if options.split is None:
        manner += f". --split {KEEP_ALL} keeps them all for training"
    preface = "no split was given, so " if options.split is None else ""
    log.info(f"{preface}the {spool.rows:,} triples are split {shares} {manner}")
    return rule or _AtRandom(spool, entities, relations, options)


def scramble(bits: Array) -> Array:
    """SplitMix64's last step, on uint64."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = bits ^ bits >> np.uint64(31)
    return mixed


def _lots(batch: EdgeBatch, key: np.uint64) -> Array:
    """The same for all triples between two entities."""
    low, high = (end(batch.src, batch.dst).astype(np.uint64) for end in (np.minimum, np.maximum))
    return scramble((low << np.uint64(32) | high) + key)


def _sample(spool: EdgeSpool, measure: Callable[[EdgeBatch], Array]) -> Array:
    stride, start, parts = -(-spool.rows // _SAMPLE_TRIPLES), 0, []
    for batch in spool:
        parts.append(measure(batch.take(slice(-start % stride, None, stride))).copy())
        start += len(batch)
    return np.concatenate(parts)


def _by_time(spool: EdgeSpool, fractions: tuple[float, float, float], seed: int) -> Rule | None:
    times = _sample(spool, lambda batch: batch.columns[TIME])
    if len(different := np.unique(times)) == 1:
        return None
    if len(different) == 2 and all(fractions[1:]):  # The later time has to serve both validation and test.
        tested, key = fractions[2] / sum(fractions[1:]), derive_key(seed)
        return lambda batch: np.where(
            batch.columns[TIME] < different[1], 0, 1 + (_lots(batch, key) < tested * 2.0**64)
        ).astype(np.int8)
    _, *later = split_by_time(times, times, fractions)
    starts = {code: part[0] for code, part in enumerate(later, 1) if len(part)}

    def rule(batch: EdgeBatch) -> Array:
        codes = np.zeros(len(batch), np.int8)
        for code, start in starts.items():
            codes[batch.columns[TIME] >= start] = code
        return codes

    return rule


class _AtRandom:
    """Each pair of entities draws a lot by hashing, and the highest lots are held out. So a triple shares its fate with
    its repeats, its reverse, and its copies under an inverse or a synonymous relation, which would give it away.

    The pair with an entity's or a relation's lowest lot goes below all others. It is held out only if those do not
    suffice, so that otherwise every entity and relation is trained.
    """

    def __init__(self, spool: EdgeSpool, entities: int, relations: int, options: Options) -> None:
        self._key = derive_key(options.seed)
        self._entity_lots, self._relation_lots = (np.full(size, ~np.uint64(0)) for size in (entities, relations))
        for batch in spool:
            lots = _lots(batch, self._key)
            np.minimum.at(self._entity_lots, batch.src, lots)
            np.minimum.at(self._entity_lots, batch.dst, lots)
            np.minimum.at(self._relation_lots, batch.columns[RELATION], lots)
        self._relation_lots.sort()
        ranks = np.sort(_sample(spool, self._ranks))
        train, valid = split_cuts(len(ranks), options.split_fractions)
        self._last_trained = ranks[train - 1]
        # A second draw divides what is held out, so that validation and test are alike.
        draws = np.sort(scramble(ranks[ranks > self._last_trained]))
        tested = round(len(draws) * (len(ranks) - valid) / max(len(ranks) - train, 1))
        self._first_tested = draws[len(draws) - tested] if tested else None

    def __call__(self, batch: EdgeBatch) -> Array:
        ranks = self._ranks(batch)
        codes: Array = (ranks > self._last_trained).astype(np.int8)
        if self._first_tested is not None:
            held = np.flatnonzero(codes)
            codes[held] += scramble(ranks[held]) >= self._first_tested
        return codes

    def _ranks(self, batch: EdgeBatch) -> Array:
        lots, of_relations = _lots(batch, self._key), self._relation_lots
        spare = of_relations.take(of_relations.searchsorted(lots), mode="clip") != lots
        spare &= (self._entity_lots.take(batch.src) != lots) & (self._entity_lots.take(batch.dst) != lots)
        ranks: Array = lots >> _ONE | spare.astype(np.uint64) << _TOP
        return ranks
