"""Small knowledge graphs for tests, and the models and losses in plain PyTorch."""

import numpy as np
import torch
from torch.nn import functional as F

import graphmill as gm
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.registry import built_in
from graphmill.settings.kge import make_settings


def random_triples(entities=40, relations=4, count=300, seed=0):
    rows = np.random.default_rng(seed).integers([entities, relations, entities], size=(count, 3))
    rows[0] = entities - 1, relations - 1, 0
    return rows


def random_knowledge_graph(entities=40, relations=4, count=300, **options):
    rows = random_triples(entities, relations, count)
    return gm.from_triples(rows[: count - 60], rows[-60:-30], rows[-30:], **options)


def family_triples(people=60, towns=6):
    """People, towns and lands, whose relations follow from one another. Names carry their type."""
    rows = [(f"Town::{town}", "lies in", f"Land::{town % 3}") for town in range(towns)]
    for person in range(people):
        name, town = f"Person::p{person}", person % towns
        rows += [(name, "lives in", f"Town::{town}"), (name, "citizen of", f"Land::{town % 3}")]
        rows += [(name, "knows", f"Person::p{other}") for other in range(town, people, towns) if other != person]
    order = np.random.default_rng(0).permutation(len(rows))
    rows = [rows[at] for at in order]
    return rows[80:], rows[:40], rows[40:80]


def random_embeddings(entities, relations, **values):
    settings = make_settings({"init_scale": 0.5} | values)
    embeddings = Embeddings.create(built_in(settings), entities, relations)
    embeddings.randomize()
    return embeddings


def as_complex(rows):
    return torch.complex(*rows.chunk(2, -1))


def plain_score(model, h, r, t, projection=None):
    """Without gamma. The leading dimensions broadcast."""
    if model == "transr":
        matrix = projection.unflatten(-1, (h.shape[-1], -1))
        h, t = ((end[..., None] * matrix).sum(-2) for end in (h, t))
    if model in ("transe_l1", "transe_l2", "transr"):
        return -(h + r - t).norm(2 if model == "transe_l2" else 1, -1)
    if model == "rescal":
        return ((h[..., None] * r.unflatten(-1, (h.shape[-1], -1))).sum(-2) * t).sum(-1)
    if model == "complex":
        return (as_complex(h) * as_complex(r) * as_complex(t).conj()).real.sum(-1)
    if model == "rotate":
        return -(as_complex(h) * torch.exp(1j * r) - as_complex(t)).abs().sum(-1)
    if model == "simple":
        (h1, h2), (r1, r2), (t1, t2) = (rows.chunk(2, -1) for rows in (h, r, t))
        return (h1 * r1 * t2 + t1 * r2 * h2).sum(-1) / 2
    return (h * r * t).sum(-1)


def plain_answer_scores(embeddings, given, relation, asks_head):
    """[..., entities]: every entity as the answer of the queries of one or of many `given` entities."""
    settings = embeddings.model.settings
    tables = {name: torch.tensor(table.rows).double() for name, table in embeddings.tables.items()}
    row = 2 * relation + asks_head if settings.reciprocal else relation
    ends = tables["entities"][given].unsqueeze(-2), tables["entities"]
    h, t = ends[::-1] if asks_head and not settings.reciprocal else ends
    projection = tables["projections"][row] if "projections" in tables else None
    return plain_score(settings.model, h, tables["relations"][row], t, projection).numpy()


def plain_loss(settings, gamma, positives, negatives):
    """[queries]. A negative that does not count is -inf."""
    if settings.loss == "softmax":
        return -torch.cat([positives[:, None] - settings.margin, negatives], 1).log_softmax(1)[:, 0]
    cost = F.relu if settings.loss in ("margin", "hinge") else F.softplus
    weights = (settings.temperature * negatives).softmax(1).detach() if settings.temperature else 1 / negatives.shape[1]
    if settings.loss in ("margin", "pairwise_logistic"):
        return (weights * cost(settings.margin + negatives - positives[:, None])).sum(1)
    return (
        cost(settings.margin - gamma - positives) + (weights * cost(settings.margin + gamma + negatives)).sum(1)
    ) / 2
