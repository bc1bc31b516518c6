"""Screening in 16-bit integers must give float32's very ranks, lists and scores."""

import numpy as np
import pytest

import graphmill as gm
from graphmill.ranking import screening
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.sweep import sweep
from graphmill.support.errors import NotFinite
from tests.triples import random_embeddings

COUNT, MODELS = 330, ["distmult", "transe_l2", "transe_l1", "rotate", "transr"]


@pytest.fixture
def found(monkeypatch):
    """For each run of tiles that screening has been offered, how many candidates it took."""
    counts, linked = [], screening._linked
    for name, value in {"LEAST_QUERIES": 1, "LEAST_WIDTH": 1}.items():
        monkeypatch.setattr(screening, name, value)
    for name, value in {"sweep.LEAST_PRODUCTS": 0, "candidates.TILE": 70, "sweep.SLAB_FLOATS": 9999}.items():
        monkeypatch.setattr(f"graphmill.ranking.{name}", value)

    def watched(measure):
        return lambda *given: counts.append(linked(measure)(*given)) or counts[-1]

    monkeypatch.setattr(screening, "_linked", watched)
    return counts


def compare(embeddings, k):
    queries, random = np.arange(0, 2 * COUNT, 11), np.random.default_rng(0)
    answers, exclude = (
        CandidateLists.of(*(random.random((len(queries), COUNT)) < share).nonzero(), len(queries))
        for share in (0.005, 0.1)
    )
    results = []
    for embeddings.model.narrow in False, True:
        best, ranks = sweep(embeddings, queries, k=k, answers=answers, exclude=exclude)
        results.append([best.numbers, best.scores, ranks])
    np.testing.assert_equal(*results)
    return ranks


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("dim", "k"), [(6, 0), (70, 2)])
def test_among_ties_and_scores_that_differ_in_their_last_bits(model, dim, k, found):
    embeddings = random_embeddings(COUNT, 1, model=model, dim=dim)
    rows = embeddings.entities.rows
    noise = np.random.default_rng(1).standard_normal((3, 66, dim)) * np.array([2e-7, 1e-5, 3e-4])[:, None, None]
    rows[66:132], rows[132:] = rows[:66], (rows[:66] * (1 + noise)).reshape(-1, dim)
    assert (compare(embeddings, k) % 1).any() and max(found) > 0


@pytest.mark.parametrize("model", MODELS[:4])
@pytest.mark.parametrize("size", [0, 1e-20, 1e-6, 1e3, 1e15])
def test_rows_of_any_size(model, size, found):
    embeddings = random_embeddings(COUNT, 1, model=model, dim=34)
    embeddings.entities.rows[5:200:30] *= size
    embeddings.entities.rows[3, 3] *= 50
    compare(embeddings, 1)
    assert found


def test_the_bound_holds_where_every_number_is_rounded_the_same_way(found):
    """A row is a large number and many equal ones, whose errors then add up."""
    embeddings = random_embeddings(COUNT, 1, model="distmult", dim=64)
    rows, embeddings.tables["relations"].rows[:] = embeddings.entities.rows, 1
    rows[:, 0], rows[:, 1:] = 0.3, np.geomspace(1e-5, 0.2, COUNT)[:, None]
    rows[::2, 0] = 0
    compare(embeddings, 0)
    assert max(found) > 0


def test_it_gives_up_ever_longer_where_all_scores_tie(found):
    gm.set_threads(1)  # More would cut the tiles into pieces, each of which starts anew.
    embeddings = random_embeddings(COUNT, 1, model="distmult", dim=8)
    embeddings.entities.rows[:] = 1
    compare(embeddings, 0)
    found.clear()
    sweep(embeddings, np.arange(3), answers=CandidateLists.one_each(np.arange(3)))
    assert found == [0, 0]  # of five tiles, the first and the last


@pytest.mark.parametrize("model", MODELS[:4])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_is_still_a_failure(model, bad, found):
    embeddings = random_embeddings(COUNT, 1, model=model, dim=8)
    embeddings.model.narrow, embeddings.entities.rows[-1, 0] = True, bad
    with pytest.raises(NotFinite):
        sweep(embeddings, np.arange(3), answers=CandidateLists.one_each(np.arange(3)))
    assert sum(found) == 280  # all but the last tile
