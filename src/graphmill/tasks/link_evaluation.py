"""How well held-out links are told from uniform negatives, and found in the whole catalogue; and two baselines."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.catalogue import Lists, Scorer, Sweep, sweep, with_room
from graphmill.runtime.ranks import Ranks
from graphmill.settings.gnn import Settings
from graphmill.sources.edge_lists import EdgePairs, edge_set, find_edges
from graphmill.sources.shard import reorder
from graphmill.store import TIME
from graphmill.support.errors import InputError
from graphmill.tasks.examples.links import Links
from graphmill.tasks.metrics import ranking_metrics
from graphmill.tasks.targets import Metrics

MAX_PAIRS = 1 << 20  # Beyond these, a sample of the held-out links is scored, and of their sources ranked.
RANKED_SCORES = {"valid": 1 << 29, "test": 1 << 32}
LEAST_RANKED = 1000

_REDRAWS = 20


class Ranker(NamedTuple):
    pairs: Callable[[Array, Array], Array]  # a score for each source with its target
    catalogue: Scorer


def link_metrics(k: int) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(("auc", "ap", "accuracy", "loss", "mrr", "hits@1", f"hits@{k}", f"recall@{k}", f"ndcg@{k}"))
    )


class Exam:
    """A held-out split's questions, which are the same for every epoch, model and baseline."""

    def __init__(self, links: Links, split: str, settings: Settings) -> None:
        self.links, self.k = links, settings.top_k
        earlier = links.held_out.get("valid") if split == "test" and not settings.repeats else None
        keys, before = _keys(links.held_out.get(split)), _keys(earlier)
        if links.one_type:
            keys = keys[keys >> 32 != keys & 0xFFFFFFFF]
        if not settings.repeats:
            keys = keys[~(links.trains_on(keys >> 32, keys & 0xFFFFFFFF) | np.isin(keys, before))]
        if not len(keys):
            raise InputError(
                f"{links.whole.name}: its {split} split has no {'' if settings.repeats else 'new '}link. Give it more "
                "with --split-fractions, try --split random or --repeats, or train with --no-eval."
            )
        self.count, chosen = len(keys), _some(keys, MAX_PAIRS, settings.seed)
        self.sources, self.targets = chosen >> 32, chosen & 0xFFFFFFFF
        self.candidates = links.targets_for(split)
        self.negatives = self._draw_negatives(np.random.default_rng([settings.seed, split == "test"]))
        most = max(LEAST_RANKED, RANKED_SCORES[split] // len(self.candidates))
        self.ranked = _some(np.unique(keys >> 32), most, settings.seed)
        self.answers, self.left_out = self._lists(keys), links.left_out(self.ranked, known=not settings.repeats)
        both = np.concatenate([self.left_out.keys, self._lists(before).keys])
        self.left_out = Lists.of(both >> 32, both & 0xFFFFFFFF, len(self.ranked))

    def take(self, ranker: Ranker, ranks: Ranks | None = None) -> Metrics:
        scores = np.concatenate([ranker.pairs(self.sources, ends) for ends in (self.targets, self.negatives)])
        truth, k = np.arange(len(scores)) < len(self.sources), self.k
        found = self._sweep(ranker.catalogue, ranks or Ranks())
        hits = np.isin(np.arange(len(self.ranked))[:, None] << 32 | found.best, self.answers.keys)
        wanted, gains = np.diff(self.answers.offsets), 1 / np.log2(np.arange(hits.shape[1]) + 2)
        auc, ap = ranking_metrics(truth, scores) or (None, None)
        figures = {
            "accuracy": ((scores > 0) == truth).mean(),
            "loss": np.logaddexp(0, np.where(truth, -scores, scores)).mean(dtype=np.float64),
            "mrr": (1 / found.ranks).mean(),
            "hits@1": (found.ranks <= 1).mean(),
            f"hits@{k}": (found.ranks <= k).mean(),
            f"recall@{k}": (hits.sum(1) / wanted).mean(),
            f"ndcg@{k}": ((hits * gains).sum(1) / np.cumsum(gains)[np.minimum(wanted, len(gains)) - 1]).mean(),
        }
        return {"auc": auc, "ap": ap} | {name: float(value) for name, value in figures.items()}

    def _sweep(self, score: Scorer, ranks: Ranks) -> Sweep:
        own = ranks.local_slice(len(self.ranked))
        found = sweep(score, self.ranked[own], self.candidates, self.left_out.part(own), self.k, self.answers.part(own))
        return found.joined(ranks)

    def _lists(self, keys: Array) -> Lists:
        keys = keys[np.isin(keys >> 32, self.ranked)]
        return Lists.of(np.searchsorted(self.ranked, keys >> 32), keys & 0xFFFFFFFF, len(self.ranked))

    def _draw_negatives(self, random: np.random.Generator) -> Array:
        """For each link another target, uniform among those to which its source has no link in any split."""
        links, negatives, open_ = self.links, np.empty_like(self.targets), np.arange(len(self.targets))
        held = np.concatenate([_keys(pairs) for pairs in links.held_out.values()])
        for _ in range(_REDRAWS):
            sources, drawn = (
                self.sources[open_],
                self.candidates[random.integers(len(self.candidates), size=len(open_))],
            )
            negatives[open_] = drawn
            linked = links.trains_on(sources, drawn) | np.isin(sources << 32 | drawn, held)
            if not len(open_ := open_[linked | (links.one_type & (sources == drawn))]):
                break
        return negatives


def baselines(links: Links) -> dict[str, Ranker]:
    """What the training links alone suggest: the most popular targets, and with times a source's latest contacts."""
    counts = np.bincount(links.train.targets, minlength=links.candidates)
    popularity = (np.unique(counts, return_inverse=True)[1] / (len(counts) + 1) - 1).astype(np.float32)  # below 0

    def popular(sources: Array, candidates: Array) -> Array:
        tile = np.zeros((len(sources), with_room(len(candidates))), np.float32)
        tile[:, : len(candidates)] = popularity[candidates]
        return tile

    found = {"most_popular": Ranker(lambda _, targets: popularity[targets], popular)}
    if links.train.times is None:
        return found
    # Between nodes of one type, a contact in either direction counts.
    sides = [links.train.turned(), *([links.train] if links.one_type and not links.edges.undirected else [])]
    ends = np.concatenate([one.sources for one in sides]), np.concatenate([one.targets for one in sides])
    lateness = np.tile(np.unique(links.train.times, return_inverse=True)[1] + 1, len(sides)).astype(np.float32)
    in_order = EdgePairs(*ends, {TIME: lateness}).take(np.argsort(lateness, kind="stable"))
    contacts = edge_set(links.whole, [in_order], links.edges.target_type, links.edges.source_type)
    lateness = np.asarray(contacts.columns[TIME])

    def recent_pairs(sources: Array, targets: Array) -> Array:
        last = find_edges(contacts, targets, sources)
        return np.where(last < 0, popularity[targets], lateness[last])

    def recent(sources: Array, candidates: Array) -> Array:
        tile, rows = popular(sources, candidates), sources.astype(np.int32)
        (offsets, others), (_, when) = (
            reorder(contacts.offsets, values, rows) for values in (contacts.sources, lateness)
        )
        inside = np.isin(others, candidates)
        whose = np.repeat(np.arange(len(sources)), np.diff(offsets))
        np.maximum.at(tile, (whose[inside], np.searchsorted(candidates, others[inside])), when[inside])
        return tile

    return found | {"most_recent": Ranker(recent_pairs, recent)}


def _keys(pairs: EdgePairs | None) -> Array:
    return np.empty(0, np.int64) if pairs is None else np.unique(pairs.keys())


def _some(numbers: Array, most: int, seed: int) -> Array:
    return (
        numbers
        if len(numbers) <= most
        else np.sort(numbers[np.argsort(scramble(numbers, seed + 1), kind="stable")[:most]])
    )
