"""What every decoder must do, against a sort of all its scores by their formula. Each case has ties."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from scipy.stats import rankdata

from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.custom import Custom
from graphmill.ranking.dot_product import DotProduct
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.neighbors import Similarity
from graphmill.ranking.sweep import sweep, top_k
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.settings.gnn import GnnSettings
from graphmill.settings.kge import MODELS, SIMILARITIES
from graphmill.store import Graph, NodeSet
from graphmill.support.errors import NotFinite
from graphmill.support.threads import set_threads
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.link_baselines import baselines
from tests.triples import plain_answer_scores, plain_score, random_embeddings
from tests.typed_graphs import edge_set

COUNT = 70


def rows_with_copies(seed):
    rows = np.random.default_rng(seed).standard_normal((COUNT, 10), np.float32)
    rows[40:] = rows[:30]
    return rows


def triples(model, reciprocal, own=False):
    """Each case is a decoder, and the scores of all its queries against all candidates."""
    embeddings = random_embeddings(COUNT, 2, model=model, dim=22, reciprocal=reciprocal, gamma=3)
    embeddings.entities.rows[40:] = embeddings.entities.rows[:30]
    plain = [plain_answer_scores(embeddings, slice(None), *divmod(directed, 2)) for directed in range(4)]
    if own:
        embeddings = Embeddings(Custom(embeddings.model.settings, partial(plain_score, model)), embeddings.tables)
    return embeddings, np.concatenate(plain) + (3 if model.startswith(("trans", "rotate")) else 0)


def dot_product(on_disk):
    sources, targets = rows_with_copies(0), rows_with_copies(1)
    targets.flags.writeable = not on_disk
    return DotProduct(sources, targets, 0.5), sources.astype(float) @ targets.T + 0.5


def similarity(name):
    rows, vectors = rows_with_copies(0), rows_with_copies(1)
    x, y = vectors[:, None].astype(float), rows[None].astype(float)
    dots, left, right = (x * y).sum(-1), (x * x).sum(-1), (y * y).sum(-1)
    plain = {"dot": dots, "cosine": dots / np.sqrt(left * right), "jaccard": dots / (left + right - dots)}
    plain |= {"l1": -np.abs(x - y).sum(-1), "l2": -np.linalg.norm(x - y, axis=-1)}
    return Similarity(EmbeddingTable(rows), name, vectors), plain[name]


def baseline(name, two_sided):
    random, types = np.random.default_rng(0), ("a", "b" if two_sided else "a")
    edges = edge_set(*random.integers(COUNT, size=(2, 900)), COUNT, types, time=random.permutation(900))
    graph = Graph(dict.fromkeys(types, NodeSet(COUNT)), {"link": edges})
    links = LinkExamples.split(graph, "link", GnnSettings(task="link", split="time"))
    train, counts = links.train, Counter(links.train.targets.tolist())
    popularity = (rankdata([counts[target] for target in range(COUNT)], "dense") - 1) / (COUNT + 1) - 1
    plain = np.tile(popularity, (COUNT, 1))
    for place, at in enumerate(np.argsort(train.times) if name == "most_recent" else [], 1):
        plain[train.sources[at], train.targets[at]] = place
        if not two_sided:
            plain[train.targets[at], train.sources[at]] = place
    return baselines(links, np.arange(COUNT), np.empty(0, np.int64), True)[name], plain


CASES = {
    **{
        f"{model} {side}": partial(triples, model, side == "reciprocal")
        for model in MODELS
        for side in ("plain", "reciprocal")
    },
    "own score": partial(triples, "complex", False, own=True),
    "links": partial(dot_product, False),
    "links on disk": partial(dot_product, True),
    **{name: partial(similarity, name) for name in SIMILARITIES},
    "most popular": partial(baseline, "most_popular", True),
    "most recent": partial(baseline, "most_recent", True),
    "most recent in one type": partial(baseline, "most_recent", False),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """The decoder; queries, in no order and with repeats; and their scores."""
    decoder, plain = CASES[request.param]()
    queries = np.random.default_rng(0).integers(len(plain), size=40)
    queries[-3:] = queries[:3]
    return decoder, queries, plain[queries].round(10)


def some_candidates(queries, share, seed):
    """As lists and as a mask. Equal queries get the same."""
    mask = np.random.default_rng(seed).random((queries.max() + 1, COUNT))[queries] < share
    return CandidateLists.of(*mask.nonzero(), len(queries)), mask


def test_the_scores_of_pairs(case):
    decoder, queries, plain = case
    rows, candidates = np.random.default_rng(1).integers([[len(queries)], [COUNT]], size=(2, 100))
    np.testing.assert_allclose(decoder.pair_scores(queries[rows], candidates), plain[rows, candidates], atol=1e-5)


@pytest.mark.parametrize(("k", "among", "threads"), [(4, None, 1), (80, np.arange(3, COUNT, 2), 3)])
def test_the_top_k_is_that_of_a_stable_sort(case, k, among, threads):
    (decoder, queries, plain), offered = case, np.arange(COUNT) if among is None else among
    exclude, excluded = some_candidates(queries, 0.2, 2)
    set_threads(threads)
    best = top_k(decoder, queries, k, exclude, among)
    assert best.numbers.shape == (len(queries), min(k, len(offered)))
    for row, banned, numbers, scores in zip(plain, excluded, best.numbers, best.scores, strict=True):
        left = offered[~banned[offered]]
        wanted = left[np.argsort(-row[left], kind="stable")][:k]
        assert numbers.tolist() == [*wanted, *[-1] * (len(numbers) - len(wanted))]
        np.testing.assert_allclose(scores[: len(wanted)], row[wanted], atol=1e-4)


@pytest.mark.parametrize(("compete", "among"), [(True, None), (False, np.arange(3, COUNT))])
def test_a_rank_is_the_mean_over_the_orders_of_its_ties(case, compete, among):
    (decoder, queries, plain), offered = case, np.isin(np.arange(COUNT), np.arange(COUNT) if among is None else among)
    (exclude, excluded), (answers, right) = some_candidates(queries, 0.2, 2), some_candidates(queries, 0.06, 3)
    best, ranks = sweep(decoder, queries, k=3, answers=answers, exclude=exclude, among=among, answers_compete=compete)
    wanted = []
    for query, answer in zip(*right.nonzero(), strict=True):
        others = offered & ~excluded[query] & (np.arange(COUNT) != answer) & (compete | ~right[query])
        wanted.append(rankdata(-np.append(plain[query, answer], plain[query, others]))[0])
    assert ranks.tolist() == wanted and (ranks % 1).any()
    np.testing.assert_array_equal(best.numbers, top_k(decoder, queries, 3, exclude, among).numbers)


def test_no_queries_and_no_candidates(case):
    decoder, queries, _ = case
    assert top_k(decoder, queries[:0], 3).numbers.shape == (0, 3)
    assert top_k(decoder, queries[:2], 3, among=queries[:0]).numbers.tolist() == [[-1], [-1]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_a_failure_and_not_a_good_rank(case, bad):
    decoder, queries, _ = case
    rows = decoder.candidates.table.rows
    writeable, kept, rows.flags.writeable = rows.flags.writeable, rows[-1, 0], True
    rows[-1, 0] = bad
    try:
        with pytest.raises(NotFinite):
            sweep(decoder, queries[:1], answers=CandidateLists.one_each(np.array([0])))
    finally:
        rows[-1, 0], rows.flags.writeable = kept, writeable
