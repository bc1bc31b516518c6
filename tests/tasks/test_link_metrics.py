"""Each figure of a link task against scikit-learn, or against a loop over its definition."""

import numpy as np
import pytest
from scipy.stats import rankdata
from sklearn.metrics import average_precision_score, log_loss, ndcg_score, roc_auc_score

import graphmill as gm
from graphmill.ranking.dot_product import DotProduct
from graphmill.settings.gnn import GnnSettings
from graphmill.store import Graph, NodeSet
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.link_evaluation import LinkEvaluation
from tests.typed_graphs import edge_set

COUNT, K = 40, 5


@pytest.fixture(autouse=True)
def _several_tiles(monkeypatch):
    monkeypatch.setattr("graphmill.ranking.candidates.TILE", 16)
    monkeypatch.setattr("graphmill.ranking.decoder.BLOCK", 7)


def exam_of(two_sided, repeats):
    random, types = np.random.default_rng(0), ("a", "b" if two_sided else "a")
    edges = edge_set(*random.integers(COUNT, size=(2, 500)), COUNT, types, time=random.permutation(500))
    graph = Graph(dict.fromkeys(types, NodeSet(COUNT)), {"link": edges})
    settings = GnnSettings(task="link", split="time", split_fractions=(0.6, 0.2, 0.2), repeats=repeats, top_k=K)
    return LinkEvaluation(LinkExamples.split(graph, "link", settings), "test", settings)


def ranker_of(table):
    return DotProduct(table, np.eye(COUNT, dtype=np.float32))


def pairs_of(*lists):
    return {pair for one in lists for pair in zip(one.sources.tolist(), one.targets.tolist(), strict=True)}


def questions(evaluation, repeats):
    """For each source that is asked about: which targets are offered, and which are right."""
    links = evaluation.links
    banned = set() if repeats else pairs_of(links.train, links.held_out["valid"])
    banned |= {(node, node) for node in range(COUNT) if links.one_type}
    wanted = pairs_of(links.held_out["test"]) - banned
    for source in sorted({source for source, _ in wanted}):
        offered = np.array([target for target in range(COUNT) if (source, target) not in banned])
        yield source, offered, np.array([(source, target) in wanted for target in offered])


def ranks_of(evaluation, repeats, table):
    return np.array(
        [
            rankdata(-np.append(score, table[source, offered[~right]]))[0]
            for source, offered, right in questions(evaluation, repeats)
            for score in table[source, offered[right]]
        ]
    )


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("two_sided", [False, True])
def test_every_figure(two_sided, repeats):
    evaluation, table = (
        exam_of(two_sided, repeats),
        np.random.default_rng(1).standard_normal((COUNT, COUNT), np.float32),
    )
    linked = pairs_of(evaluation.links.train, *evaluation.links.held_out.values())
    assert linked.isdisjoint(zip(evaluation.sources.tolist(), evaluation.negatives.tolist(), strict=True))
    scores = np.r_[
        table[evaluation.sources, evaluation.targets], table[evaluation.sources, evaluation.negatives]
    ].astype(float)
    truth, ranks = np.repeat([1, 0], len(evaluation.sources)), ranks_of(evaluation, repeats, table)
    lists = [(right, table[source, offered]) for source, offered, right in questions(evaluation, repeats)]
    assert evaluation.metrics(ranker_of(table)) == pytest.approx(
        {
            "auc": roc_auc_score(truth, scores),
            "ap": average_precision_score(truth, scores),
            "accuracy": np.mean((scores > 0) == truth),
            "loss": log_loss(truth, 1 / (1 + np.exp(-scores))),
            "mrr": np.mean(1 / ranks),
            "hits@1": np.mean(ranks <= 1),
            "hits@5": np.mean(ranks <= K),
            "recall@5": np.mean([right[np.argsort(-row)[:K]].sum() / right.sum() for right, row in lists]),
            "ndcg@5": np.mean([ndcg_score([right], [row], k=K) for right, row in lists]),
        }
    )


def test_ties_get_the_mean_rank_and_nan_fails_loudly():
    evaluation, table = exam_of(True, False), np.zeros((COUNT, COUNT), np.float32)
    figures = evaluation.metrics(ranker_of(table))
    assert (figures["auc"], figures["hits@1"]) == (0.5, 0)
    assert figures["mrr"] == pytest.approx(np.mean(1 / ranks_of(evaluation, False, table)))
    with pytest.raises(gm.InputError, match="not a finite number"):
        evaluation.metrics(ranker_of(table * np.nan))
