"""A recommender and the simple methods on links that none of them has seen, from the lists that each would deliver."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr, top_products
from graphmill.models.recommender import Recommender, batches, keys, side_by_side, union
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.plan import Path
from graphmill.retrieval.signals import Retriever, Signals
from graphmill.retrieval.similarities import pairs_as_csr
from graphmill.sources.edge_lists import EdgePairs
from graphmill.stream.tasks.base import Unseen, with_baselines
from graphmill.tasks.metrics import ranking_metrics
from graphmill.training.links.steps import list_metrics

DEPTH = 100  # of a list. An answer that lies deeper counts for nothing.


def sampled_answers(links: EdgePairs, one_type: bool, most: int | None, seed: int) -> tuple[Array, Csr]:
    """The sources of about `most` links, and all the targets of each."""
    links = links.take(np.flatnonzero(links.sources != links.targets)) if one_type else links
    sources, queries = np.unique(links.sources, return_inverse=True)
    answers = pairs_as_csr(queries, links.targets, len(sources))
    order = np.argsort(scramble(sources, seed), kind="stable")
    chosen = order[: 1 + int(np.cumsum(answers.sizes[order]).searchsorted(most or np.inf))]
    return sources[chosen], answers.take(chosen)


def queries_of(
    index: LinkIndex, links: EdgePairs, most: int | None, seed: int, depth: int = 0
) -> Iterator[tuple[Signals, Csr]]:
    """Batches of such sources, with the targets that could be recommended to them."""
    sources, answers = sampled_answers(links, index.plan.one_type, most, seed)
    sources = np.where(sources < len(index.arrays["source values"]), sources, -1)
    for rows in batches(len(sources), depth):
        signals = Signals(index, sources[rows], keep_known=index.plan.repeats)
        wanted = answers.take(np.arange(rows.start, rows.stop))
        yield signals, wanted.where(~np.isin(keys(wanted), keys(signals.left_out)))


def score_links(index: LinkIndex, model: Recommender, links: EdgePairs, k: int, unseen: Unseen) -> dict[str, float]:
    """Numbers past the index's are of new nodes. A new source gets what is popular, and a new target is a miss."""
    depth = max(DEPTH, k)
    figures: dict[str, dict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
    draws, scores, new = np.random.default_rng(unseen.seed), list[Array](), list[Array]()
    for signals, wanted in queries_of(index, links, unseen.most, unseen.seed, depth):
        new.append(wanted.columns >= index.targets)
        known = wanted.where(~new[-1])
        pairs = (
            np.tile(known.rows(), 2),
            np.append(known.columns, draws.integers(index.targets, size=len(known.columns))),
        )
        ranked = model.rank(signals, depth, pairs)
        scores.append(ranked.pair_scores.reshape(2, -1))
        for name, lists in ({"": ranked.best} | _baselines(signals, depth)).items():
            for metric, values in list_metrics(lists, wanted, k).items():
                figures[name][metric].append(values)
    if not (count := sum(map(len, new))):
        return {}
    means = {name: {key: np.concatenate(one).mean() for key, one in own.items()} for name, own in figures.items()}
    both = np.concatenate(scores, 1)
    auc = ranking_metrics(np.arange(both.size) < both.shape[1], both.ravel()) if both.size else None
    means[""] |= {"auc": auc and auc[0], "unknown": np.concatenate(new).mean(), "examples": count}
    return with_baselines(means, ("mrr", f"recall@{k}", f"ndcg@{k}"))


def _baselines(signals: Signals, depth: int) -> dict[str, Csr]:
    plan, index, left_out = signals.plan, signals.index, signals.left_out
    counts = index.arrays["links"]
    top = np.argsort(-counts, kind="stable")[: depth + left_out.sizes.max(initial=0)]
    each = Csr.of(np.ones(left_out.count, np.int64), np.zeros(left_out.count), np.ones(left_out.count))
    one_row = Csr.of(np.array([len(top)]), top, np.arange(len(top), 0, -1))
    found = {"most_popular": top_products(each, one_row, depth, signals.retrievable, left_out)}
    own = {"item_neighbors": signals.retrieved(Retriever(Path(plan.history, "alike"), "all"))}
    if plan.order == "time":
        found["recently_popular"] = signals.most_popular(depth, left_out)
    if plan.order != "random" and plan.repeats:
        latest = signals.neighbors[plan.history].head(depth)
        own["most_recent"] = latest.having(np.ones(len(latest.columns))).where(~np.isin(keys(latest), keys(left_out)))
    for name, lists in own.items():
        found[name] = side_by_side(lists, signals.most_popular(depth, union([left_out, lists]))).head(depth)
    return found
