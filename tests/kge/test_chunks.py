from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import graphmill as gm
from graphmill.kernels.cpu.embedding.draws import shuffled_range
from graphmill.models.kge.chunks import ChunkSampler
from graphmill.settings.kge import make_settings
from graphmill.sources.triples import KnowledgeGraph
from tests.triples import family_triples, random_knowledge_graph, random_triples

GRAPH = KnowledgeGraph(random_knowledge_graph())


def epochs_chunks(graph, epoch=0, one_relation=False, **values):
    plan = ChunkSampler(
        graph, make_settings({"batch_size": 50, "chunk_size": 16, "negatives": 9} | values), one_relation
    )
    steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
    return list(filter(None, (plan.draw(step, number) for step in steps for number in range(plan.per_step))))


def examples_of(chunk, reciprocal=False):
    count, rows = len(chunk.slots), chunk.relations[chunk.slots]
    relations, sides = np.divmod(rows, 2) if reciprocal else (rows, chunk.asks_head)
    for end, answer, relation, side in zip(chunk.drawn, chunk.drawn[count:], relations, sides, strict=False):
        yield (answer, relation, end, "head") if side else (end, relation, answer, "tail")


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_a_shuffled_range_is_a_permutation(size, key):
    assert sorted(shuffled_range(np.uint64(key), 0, size, size)) == list(range(size))


def test_any_number_is_as_likely_at_a_place():
    firsts = [shuffled_range(np.uint64(key), 3, 4, 37)[0] for key in range(5000)]
    assert chisquare(np.bincount(firsts, minlength=37)).pvalue > 1e-3


@pytest.mark.parametrize("reciprocal", [False, True])
@pytest.mark.parametrize("one_relation", [False, True])
def test_an_epoch_asks_for_both_ends_of_every_triple_once(one_relation, reciprocal):
    wanted = Counter((*row, side) for row in random_triples()[:240].tolist() for side in ("head", "tail"))
    orders = []
    for epoch in range(2):
        chunks = epochs_chunks(GRAPH, epoch, one_relation, reciprocal=reciprocal)
        orders.append([example for chunk in chunks for example in examples_of(chunk, reciprocal)])
        assert Counter(orders[-1]) == wanted
        assert max(len(chunk.slots) for chunk in chunks) <= 16
        assert all(len(chunk.relations) == len(set(chunk.asks_head)) == 1 for chunk in chunks) == one_relation
    assert orders[0] != orders[1]


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_chunks_are_the_same_in_whichever_pieces_they_are_drawn(threads):
    settings = make_settings({"batch_size": 50, "chunk_size": 16, "negatives": 9, "in_batch": True})
    plan, alone = (
        ChunkSampler(GRAPH, settings, False),
        [*epochs_chunks(GRAPH, 0, in_batch=True), *epochs_chunks(GRAPH, 1, in_batch=True)],
    )
    pieces = list(plan.pieces(range(2 * plan.steps_per_epoch * plan.per_step), threads))
    assert len(pieces) >= threads
    together = list(filter(None, map(plan.draw_many, pieces)))
    for name in "drawn", "places", "slots", "asks_head", "bonuses":
        found, wanted = (np.concatenate([getattr(one, name) for one in side]) for side in (together, alone))
        np.testing.assert_array_equal(found, wanted)


def test_negatives_are_uniform():
    drawn = np.concatenate([chunk.drawn[-200:] for chunk in epochs_chunks(GRAPH, negatives=200)])
    assert chisquare(np.bincount(drawn, minlength=40)).pvalue > 1e-3


def test_typed_negatives_have_the_answers_type():
    train = family_triples()[0]
    types = {name: name.split("::")[0] for row in train for name in row[::2]}
    graph = KnowledgeGraph(gm.from_triples(train, entity_types=types))
    for chunk in epochs_chunks(graph, typed_negatives=1):
        assert len(set(graph.types.codes[chunk.drawn[len(chunk.slots) :]])) == 1


def test_without_types_they_are_what_training_has_at_that_end_of_the_relation():
    graph = KnowledgeGraph(gm.from_triples(np.char.replace(family_triples()[0], "::", " ")))
    for chunk in epochs_chunks(graph, typed_negatives=1):
        ends = graph.train.heads if chunk.asks_head[0] else graph.train.tails
        assert set(chunk.drawn[-9:]) <= set(ends[graph.train.relations == chunk.relations[0]])


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"in_batch": True},
        {"in_batch": True, "self_negatives": True},
        {"typed_negatives": 0.4, "in_batch": True},
        {"negatives": "all"},
    ],
)
def test_softmaxs_bonuses_make_every_entity_count_once_on_average(values):
    graph = KnowledgeGraph(gm.from_triples(family_triples()[0]))
    chunks = [chunk for epoch in range(12) for chunk in epochs_chunks(graph, epoch, **{"negatives": 30} | values)]
    counted = np.zeros(graph.entities)
    for chunk in chunks:
        np.add.at(counted, chunk.drawn[-len(chunk.bonuses) :], np.exp(chunk.bonuses))
    np.testing.assert_allclose(counted / len(chunks), 1, atol=0.25)
