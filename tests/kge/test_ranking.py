"""What triples add to the sweep, against a sort of every score: both sides, known answers, types and relations."""

import numpy as np
import pytest
from scipy.stats import rankdata

import graphmill as gm
from graphmill.models.kge import search
from graphmill.ranking import known
from graphmill.ranking.neighbors import most_similar
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.tasks.triple_evaluation import EvalOptions, evaluate
from graphmill.tasks.triples import TripleQueries, sample_entities
from tests.triples import plain_answer_scores, random_embeddings, random_triples

ALL = random_triples(70, 4, 900)
ALL = ALL[np.sort(np.unique(ALL, axis=0, return_index=True)[1])]  # A test triple that training has is not ranked.
GRAPH = KnowledgeGraph(gm.from_triples(ALL[:-60], ALL[-60:-30], ALL[-30:], entity_types=list("abc" * 24)[:70]))
TEST = GRAPH.split("test")


def known_answers(given, relation, asks_head):
    return ALL[(ALL[:, 2 * asks_head] == given) & (ALL[:, 1] == relation), 2 - 2 * asks_head]


def plain_ranks(embeddings, filtered, allowed=lambda answer: np.ones(70, bool)):
    ranks = []
    for head, relation, tail in ALL[-30:]:
        for asks_head, (given, answer) in enumerate([(head, tail), (tail, head)]):
            rivals = allowed(answer).copy()
            rivals[known_answers(given, relation, asks_head) if filtered else []] = False
            rivals[answer] = False
            scores = plain_answer_scores(embeddings, given, relation, asks_head).round(10)
            ranks.append(rankdata(-np.append(scores[rivals], scores[answer]))[-1])
    return np.reshape(ranks, (-1, 2))


@pytest.mark.parametrize("filtered", [True, False])
def test_both_ends_of_each_triple_are_ranked(filtered):
    embeddings = random_embeddings(70, 4, dim=22)
    embeddings.entities.rows[40:] = embeddings.entities.rows[:30]
    ranks = TripleQueries(GRAPH, TEST, filtered, None).ranks(embeddings)
    np.testing.assert_array_equal(ranks, plain_ranks(embeddings, filtered))
    assert (ranks % 1).any()


def test_when_all_scores_tie_the_rank_is_the_middle_one():
    embeddings = random_embeddings(70, 4)
    embeddings.entities.rows[:] = 0
    assert (TripleQueries(GRAPH, TEST, False, None).ranks(embeddings) == 35.5).all()


def test_among_a_sample_and_among_a_type():
    embeddings, sample, types = random_embeddings(70, 4, dim=8), sample_entities(70, 33, 0), GRAPH.types.codes
    for options, allowed in [
        (EvalOptions(candidates=33), lambda answer: np.isin(np.arange(70), sample)),
        (EvalOptions(candidates=33, filtered=False), lambda answer: np.isin(np.arange(70), sample)),
        (EvalOptions(same_type=True), lambda answer: types == types[answer]),
    ]:
        assert evaluate(embeddings, GRAPH, options)["mr"] == plain_ranks(embeddings, options.filtered, allowed).mean()


def test_metrics_by_direction_and_by_relation():
    embeddings = random_embeddings(70, 4, dim=8)
    results, ranks = evaluate(embeddings, GRAPH, EvalOptions(by_relation=True)), plain_ranks(embeddings, True)
    assert results["mrr"] == pytest.approx(np.mean(1 / ranks))
    assert (results["hits@10"], results["head"]["mr"]) == (np.mean(ranks <= 10), ranks[:, 1].mean())
    assert sum(line["triples"] for line in results["by_relation"]) == 30
    for line in results["by_relation"]:
        assert line["tail_mrr"] == pytest.approx(np.mean(1 / ranks[TEST.relations == line["relation"], 0]))


@pytest.mark.parametrize(("model", "k"), [("complex", 80), ("transe_l2", 4), ("rotate", 4)])
def test_the_best_entities_leave_out_the_known_answers(model, k):
    embeddings = random_embeddings(70, 4, model=model, dim=12, gamma=3)
    embeddings.entities.rows[40:] = embeddings.entities.rows[:30]
    keys, among = TEST.queries(70)[0].reshape(-1), np.arange(3, 70)
    best = search.best_entities(embeddings, keys, k, known.known_answers(keys, GRAPH.known(), 70), among)
    for key, numbers, scores in zip(keys, best.numbers, best.scores, strict=True):
        query = key % 70, *divmod(key // 70, 2)
        plain, left = plain_answer_scores(embeddings, *query).round(10), np.setdiff1d(among, known_answers(*query))
        wanted = left[np.argsort(-plain[left], kind="stable")][:k]
        assert numbers[numbers >= 0].tolist() == wanted.tolist()
        np.testing.assert_allclose(scores[numbers >= 0], plain[wanted] + embeddings.model.gamma, atol=1e-5)


@pytest.mark.parametrize("model", ["rescal", "rotate"])
def test_the_best_relations_and_the_scores_of_triples(model):
    embeddings = random_embeddings(70, 4, model=model, dim=6, reciprocal=True)
    best = search.best_relations(embeddings, TEST.heads, TEST.tails, 4, GRAPH.known(), np.arange(4))
    for head, tail, numbers in zip(TEST.heads, TEST.tails, best.numbers, strict=True):
        plain = np.array([plain_answer_scores(embeddings, head, relation, 0)[tail] for relation in range(4)])
        linked = ALL[(ALL[:, 0] == head) & (ALL[:, 2] == tail), 1]
        assert numbers[numbers >= 0].tolist() == [relation for relation in np.argsort(-plain) if relation not in linked]
        triples = Triples(np.full(4, head), np.arange(4), np.full(4, tail))
        np.testing.assert_allclose(search.triple_scores(embeddings, triples), plain, atol=1e-5)


def test_a_row_is_most_like_its_copy_at_a_distance_of_exactly_0_and_not_like_itself():
    table = random_embeddings(70, 4, dim=10).entities
    table.rows[35:] = table.rows[:35]
    best = most_similar(table, np.arange(70)[::-1], 1, "l2")
    assert best.numbers[:, 0].tolist() == [(row + 35) % 70 for row in range(70)[::-1]] and not best.scores.any()


@pytest.mark.parametrize("sample", [None, 30])
def test_with_times_only_the_answers_of_the_same_time_are_filtered(sample):
    rows = np.unique(np.random.default_rng(0).integers([12, 2, 70, 3], size=(900, 4)), axis=0)
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    graph = KnowledgeGraph(gm.from_triples(rows[80:], rows[:40], rows[40:80], columns="hrtd"))
    embeddings, test = random_embeddings(70, 2, model="distmult", dim=8), graph.split("test")
    embeddings.entities.rows[20:] = embeddings.entities.rows[np.arange(50) % 20]  # Ties.
    candidates, wanted = sample_entities(70, sample, 0), []
    for head, relation, tail, time in zip(test.heads, test.relations, test.tails, test.times, strict=True):
        for asks_head, given, answer in (0, head, tail), (1, tail, head):
            same = (rows[:, 2 * asks_head] == given) & (rows[:, 1] == relation) & (rows[:, 3] == time)
            rivals = np.setdiff1d(np.arange(70) if sample is None else candidates, rows[same, 2 - 2 * asks_head])
            scores = plain_answer_scores(embeddings, given, relation, asks_head)
            wanted.append(rankdata(-scores[[answer, *rivals]])[0])
    np.testing.assert_array_equal(TripleQueries(graph, test, True, candidates).ranks(embeddings).ravel(), wanted)
