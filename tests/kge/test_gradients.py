"""The fused step against autograd on the formulas."""

import numpy as np
import pytest
import torch

from graphmill.kernels.cpu.embedding.turns import turn
from graphmill.models.kge.chunks import ChunkSampler
from graphmill.models.kge.fused import FusedSteps
from graphmill.models.kge.gradients import chunk_gradients, row_ids
from graphmill.models.kge.scores.custom import Custom
from graphmill.ranking.scratch import Scratch
from graphmill.settings.kge import LOSSES, MODELS
from graphmill.sources.triples import KnowledgeGraph
from tests.triples import as_complex, plain_loss, plain_score, random_embeddings, random_knowledge_graph

GRAPH = KnowledgeGraph(random_knowledge_graph(weights=np.linspace(0.5, 2, 240)))


def first_chunk(embeddings):
    model = embeddings.model
    chunk = ChunkSampler(GRAPH, model.settings, model.one_relation).draw(0, 0)
    return chunk, {name: embeddings.tables[name].gather(ids) for name, ids in row_ids(model, chunk).items()}


def reference(model, chunk, rows, mask=1):
    settings, count = model.settings, len(chunk.slots)
    leaves = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in rows.items()}
    entities, first = (leaves["entities"] * mask)[chunk.places], 2 * count
    others = {name: leaves[name][chunk.slots, None] for name in ("relations", "projections") if name in leaves}

    def scores(asked):
        given, reverse = entities[:count, None], torch.tensor(chunk.asks_head)[:, None, None]
        h, t = torch.where(reverse, asked, given), torch.where(reverse, given, asked)
        return plain_score(settings.model, h, others["relations"], t, others.get("projections"))

    is_answer = torch.tensor(chunk.drawn[count : 2 * count, None] == chunk.drawn[first:])
    negatives = (scores(entities[None, first:]) + torch.tensor(chunk.bonuses)).masked_fill(is_answer, -torch.inf)
    weights = torch.tensor(chunk.weights)
    loss = (
        weights @ plain_loss(settings, model.gamma, scores(entities[count : 2 * count, None])[:, 0], negatives).float()
    )

    def penalty(used, is_complex):
        sizes = as_complex(used).abs() if is_complex and settings.regularizer == "n3" else used.abs()
        return settings.regularization * (sizes ** int(settings.regularizer[1])).sum(-1)

    used = penalty(leaves["entities"][chunk.places], settings.model in ("complex", "rotate"))
    loss = (
        loss + weights.double().repeat(2) @ used[: 2 * count] + settings.regularize_negatives * used[2 * count :].sum()
    )
    if settings.model != "rotate":
        loss = loss + weights.double() @ penalty(others["relations"][:, 0], settings.model == "complex")
    loss.backward()
    return loss.item(), {name: leaf.grad.numpy() for name, leaf in leaves.items()}


def check(**values):
    embeddings = random_embeddings(40, 4, **{"dim": 10, "batch_size": 19, "negatives": 21, "gamma": 2} | values)
    chunk, rows = first_chunk(embeddings)
    loss, gradients = reference(embeddings.model, chunk, rows)
    embeddings.model.narrow = True
    found = chunk_gradients(embeddings.model, chunk, rows, Scratch())
    assert found.loss == pytest.approx(loss, rel=5e-3)
    for name, gradient in gradients.items():  # In 16 bits, a few differences of L1 have the other sign, or none.
        assert np.linalg.norm(found.rows[name] - gradient) <= 0.02 * np.linalg.norm(gradient) + 1e-4, name
    embeddings.model.narrow = False
    found = chunk_gradients(embeddings.model, chunk, rows, Scratch())
    tolerance = 3e-3 if values.get("model") == "rotate" else 5e-5  # RotatE trains with a rough root.
    assert found.loss == pytest.approx(loss, rel=tolerance)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(
            found.rows[name], gradient, atol=tolerance * max(0.1, np.abs(gradient).max()), err_msg=name
        )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "values",
    [
        {},
        {"dim": 2, "batch_size": 1, "negatives": 3},
        {"dim": 48, "reciprocal": True, "in_batch": True, "regularization": 0.3},
        {"dim": 34, "negatives": "all", "loss": "logistic", "temperature": 0.7},
        {"dim": 6, "negatives": 300, "batch_size": 300, "chunk_size": 300, "typed_negatives": 0.5},
    ],
)
def test_each_models_gradients_are_autograds(model, values):
    check(model=model, **values)


@pytest.mark.parametrize("model", ["complex", "rotate", "transe_l1", "transe_l2"])
def test_rows_wider_than_a_panel_and_chunks_taller_than_a_tile(model):
    check(model=model, dim=602, init_scale=0.02)
    check(model=model, dim=8, negatives=17, batch_size=400, chunk_size=400)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("temperature", [0, 1.5])
@pytest.mark.parametrize("model", ["distmult", "transe_l2"])
def test_each_loss(model, loss, temperature):
    check(model=model, loss=loss, temperature=temperature, margin=0.4)


@pytest.mark.parametrize("loss", LOSSES)
def test_scores_far_beyond_the_range_of_exp(loss):
    check(model="distmult", loss=loss, temperature=1, init_scale=6)


@pytest.mark.parametrize("regularizer", ["n3", "l1", "l2", "l3", "l4"])
@pytest.mark.parametrize("negatives", [False, True])
def test_each_regulariser(regularizer, negatives):
    check(model="complex", regularizer=regularizer, regularization=0.5, regularize_negatives=negatives)


@pytest.mark.parametrize("model", sorted(set(MODELS) - {"rescal", "transr"}))
@pytest.mark.parametrize(
    "values", [{"negatives": 5}, {"in_batch": True, "regularize_negatives": True, "negatives": 30}]
)
def test_learning_in_place_is_the_gradients_and_then_their_update(model, values):
    """For chunks of two sizes, in Python's loop and in the compiled one."""
    values |= {"model": model, "dim": 22, "batch_size": 19, "chunk_size": 10, "regularization": 0.2}
    fused, linked, apart = (random_embeddings(40, 4, **values) for _ in "abc")
    sampler, scales, loss = ChunkSampler(GRAPH, apart.model.settings, False), np.array([0.5, 0.4, 0.3]), 0
    for at, scale in enumerate(scales):
        chunk = sampler.draw(*divmod(at, 2))
        rows = {name: apart.tables[name].gather(ids) for name, ids in row_ids(apart.model, chunk).items()}
        found = chunk_gradients(apart.model, chunk, rows, Scratch())
        loss += found.loss
        for name, table in apart.tables.items():
            table.update(found.ids[name], found.rows[name], scale)
    steps = [FusedSteps(one, sampler.largest, sampler.layout.candidates) for one in (fused, linked)]
    steps[1].link(chunks := sampler.draw_many(range(3)))
    assert steps[0](chunks, scales) == steps[1](chunks, scales) == pytest.approx(loss, rel=1e-4)
    for name, table in apart.tables.items():
        np.testing.assert_array_equal(linked.tables[name].rows, fused.tables[name].rows)
        np.testing.assert_allclose(fused.tables[name].rows, table.rows, atol=1e-4 if model == "rotate" else 1e-6)
        np.testing.assert_allclose(
            fused.tables[name].accumulators, table.accumulators, rtol=1e-3 if model == "rotate" else 1e-6
        )


def test_angles_turn_as_numpys_do():
    angles = np.float32([np.linspace(-300, 300, 1001), np.linspace(-np.pi, np.pi, 1001)])
    turn(angles, turns := np.empty((2, 2002), np.float32))
    np.testing.assert_allclose(turns, np.hstack([np.cos(angles), np.sin(angles)]), atol=4e-7)


def test_transr_with_relations_of_another_width():
    check(model="transr", relation_dim=23, regularization=0.1)


def test_dropout_masks_the_rows_and_their_gradients_alike_and_spares_the_penalty():
    embeddings = random_embeddings(40, 4, model="complex", dim=64, dropout=0.25, regularization=0.1, negatives=30)
    (chunk, rows), scratch = first_chunk(embeddings), Scratch()
    found = chunk_gradients(embeddings.model, chunk, rows, scratch)
    kept = scratch.array("dropped", *rows["entities"].shape) != 0
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    loss, gradients = reference(embeddings.model, chunk, rows, torch.tensor(kept / 0.75))
    assert found.loss == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(found.rows["entities"], gradients["entities"], atol=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("row", [0, 19, -1], ids=["given end", "answer", "negative"])
@pytest.mark.parametrize("model", ["complex", "transe_l2", "rotate"])
def test_a_nan_in_any_row_reaches_the_loss(model, row, loss):
    embeddings = random_embeddings(40, 4, model=model, dim=10, batch_size=19, negatives=21, loss=loss, temperature=1)
    chunk, rows = first_chunk(embeddings)
    rows["entities"][chunk.places[row], 3] = np.nan
    for embeddings.model.narrow in False, True:
        assert np.isnan(chunk_gradients(embeddings.model, chunk, rows, Scratch()).loss)


@pytest.mark.parametrize("in_batch", [False, True])
def test_a_users_score_function_gets_the_gradients_of_the_model_that_it_imitates(in_batch, monkeypatch):
    monkeypatch.setattr("graphmill.models.kge.scores.custom._BROADCAST_FLOATS", 2000)
    embeddings = random_embeddings(40, 4, model="complex", dim=10, batch_size=50, negatives=21, in_batch=in_batch)
    chunk, rows = first_chunk(embeddings)
    own = Custom(embeddings.model.settings, lambda h, r, t: plain_score("complex", h, r, t))
    found, expected = (chunk_gradients(model, chunk, rows, Scratch()) for model in (own, embeddings.model))
    assert found.loss == pytest.approx(expected.loss, rel=1e-5)
    for name in rows:
        np.testing.assert_allclose(found.rows[name], expected.rows[name], atol=1e-5)
