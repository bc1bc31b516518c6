"""How well held-out links are told from uniform negatives, and found in the whole catalogue."""

from typing import Any

import numpy as np

from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.decoder import Decoder
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.sharded import sweep_together
from graphmill.ranking.top_k import TopK
from graphmill.runtime.ranks import Ranks
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.sharding import anywhere, gathered, total
from graphmill.support.errors import InputError
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.link_baselines import baselines
from graphmill.tasks.metrics import rank_metrics, ranking_metrics
from graphmill.tasks.targets import Metrics

MAX_PAIRS = 1 << 20  # Beyond these, a sample of the held-out links is scored, and of their sources ranked.
RANKED_SCORES = {"valid": 1 << 29, "test": 1 << 32}
LEAST_RANKED = 1000

Intervals = dict[str, list[float]]  # 95%, of the metrics that are means over sources

_REDRAWS = 20


def link_metrics(k: int) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(("auc", "ap", "accuracy", "loss", "mrr", "hits@1", f"hits@{k}", f"recall@{k}", f"ndcg@{k}"))
    )


class LinkEvaluation:
    """A held-out split's queries and negatives, which are the same for every epoch, model and baseline."""

    def __init__(
        self,
        links: LinkExamples,
        split: str,
        settings: GnnSettings,
        sources: int | None = None,
        known: EdgePairs | None = None,
    ) -> None:
        """With a number of `sources`, only the links of a sample of so many are scored. `known` are those that the
        model can leave out of its lists, by default all of the earlier splits."""
        self.links, self.k, self._repeats = links, settings.top_k, bool(settings.repeats)
        earlier = links.held_out.get("valid") if split == "test" and not settings.repeats else None
        keys, before = _keys(links.held_out.get(split)), _keys(earlier)
        before = before if known is None else before[np.isin(before, known.keys())]
        if links.one_type:
            keys = keys[keys >> 32 != keys & 0xFFFFFFFF]
        if not settings.repeats:
            keys = keys[~(links.trains_on(keys >> 32, keys & 0xFFFFFFFF) | np.isin(keys, before))]
        self.count = total(ranks := links.train.ranks, len(keys))
        if not self.count:
            raise InputError(
                f"{links.whole.name}: its {split} split has no {'' if settings.repeats else 'new '}link. Give it more "
                "with --split-fractions, try --split random or --repeats, or train with --no-eval."
            )

        def some(numbers: Array, most: int) -> Array:
            """On a divided graph the keys so far are this rank's, and from here on all ranks have the same."""
            own = _some(numbers, most, settings.seed)
            return own if ranks.size == 1 else _some(np.unique(gathered(ranks, own)), most, settings.seed)

        if sources is not None:
            keys = keys[np.isin(keys >> 32, some(np.unique(keys >> 32), sources))]
        chosen = some(keys, MAX_PAIRS)
        self.sources, self.targets = chosen >> 32, chosen & 0xFFFFFFFF
        self.candidates = links.targets_for(split)
        self.negatives = self._draw_negatives(np.random.default_rng([settings.seed, split == "test"]))
        most = sources or max(LEAST_RANKED, RANKED_SCORES[split] // len(self.candidates))
        self.ranked = some(np.unique(keys >> 32), most)
        self.answers = self._lists(keys)
        self.left_out = links.left_out(self.ranked, known=not settings.repeats) | self._lists(before)

    def metrics(self, decoder: Decoder, ranks: Ranks | None = None) -> Metrics:
        return self.judge(decoder, ranks)[0]

    def judge(
        self, decoder: Decoder, ranks: Ranks | None = None, scores: Array | None = None
    ) -> tuple[Metrics, Intervals]:
        """`scores` are those of the links and then of their negatives, if not the decoder's."""
        if scores is None:
            scores = np.concatenate([decoder.pair_scores(self.sources, one) for one in (self.targets, self.negatives)])
        truth, k = np.arange(len(scores)) < len(self.sources), self.k
        best, answer_ranks = self.rank(decoder, ranks or Ranks())
        auc, ap = ranking_metrics(truth, scores) or (None, None)
        by_source = self.list_metrics(best.numbers)
        figures = {
            "accuracy": ((scores > 0) == truth).mean(),
            "loss": np.logaddexp(0, np.where(truth, -scores, scores)).mean(dtype=np.float64),
            **rank_metrics(answer_ranks, ("mrr", "hits@1", f"hits@{k}")),
            **{name: values.mean() for name, values in by_source.items()},
        }
        metrics = {"auc": auc, "ap": ap} | {name: float(value) for name, value in figures.items()}
        return metrics, {name: _interval(values) for name, values in by_source.items() if len(values) >= 10}

    def list_metrics(self, best: Array) -> dict[str, Array]:
        """For each ranked source, from its best targets [sources, at most k]."""
        hits, wanted, gains = self.answers.contain(best), self.answers.sizes, 1 / np.log2(np.arange(best.shape[1]) + 2)
        ideal = np.cumsum(gains)[np.minimum(wanted, len(gains)) - 1]
        return {f"recall@{self.k}": hits.sum(1) / wanted, f"ndcg@{self.k}": (hits * gains).sum(1) / ideal}

    def baselines(self, history: EdgePairs | None = None) -> dict[str, Decoder]:
        scored = np.concatenate([self.sources << 32 | targets for targets in (self.targets, self.negatives)])
        return baselines(self.links, self.ranked, scored, self._repeats, history)

    def baseline_metrics(self, history: EdgePairs | None = None, ranks: Ranks | None = None) -> dict[str, Metrics]:
        found = {name: self.metrics(decoder, ranks) for name, decoder in self.baselines(history).items()}
        for metrics in found.values():
            del metrics["loss"], metrics["accuracy"]  # A baseline's scores are no logits.
        return found

    def rank(self, decoder: Decoder, ranks: Ranks) -> tuple[TopK, Array]:
        """The top k of each ranked source, and the rank of each of `answers.pairs()`."""
        how: dict[str, Any] = {"answers": self.answers, "exclude": self.left_out, "among": self.candidates}
        return sweep_together(decoder, self.ranked, ranks, k=self.k, **how)

    def _lists(self, keys: Array) -> CandidateLists:
        keys = gathered(self.links.train.ranks, keys[np.isin(keys >> 32, self.ranked)])
        return CandidateLists.of(np.searchsorted(self.ranked, keys >> 32), keys & 0xFFFFFFFF, len(self.ranked))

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
            linked = anywhere(links.train.ranks, links.trains_on(sources, drawn) | np.isin(sources << 32 | drawn, held))
            if not len(open_ := open_[linked | (links.one_type & (sources == drawn))]):
                break
        return negatives


def _interval(values: Array) -> list[float]:
    reach = 1.96 * values.std(ddof=1) / np.sqrt(len(values))
    return [float(values.mean() - reach), float(values.mean() + reach)]


def _keys(pairs: EdgePairs | None) -> Array:
    return np.empty(0, np.int64) if pairs is None else np.unique(pairs.keys())


def _some(numbers: Array, most: int, seed: int) -> Array:
    return (
        numbers
        if len(numbers) <= most
        else np.sort(numbers[np.argsort(scramble(numbers, seed + 1), kind="stable")[:most]])
    )
