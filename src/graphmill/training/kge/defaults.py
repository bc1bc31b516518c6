"""The settings that a user leaves out, by model, loss and the size of the graph. All were chosen on validation."""

from __future__ import annotations

import logging
from typing import Any

from graphmill.settings.kge import KgeSettings, make_settings
from graphmill.sources.triples import KnowledgeGraph
from graphmill.support.memory import machine_memory

BILINEAR = ("complex", "distmult", "simple", "rescal")
_SUMS_DISTANCES = ("rotate", "transe_l1", "transr")  # No matrix product scores them, so a negative costs thrice.
_DIMS = {"rotate": 512, "rescal": 128, "transr": 96, "transe_l2": 128, "custom": 128}
PATIENCE = 4
BORROWED_NEGATIVES = ("in_batch", "self_negatives")
_FEW_ENTITIES = 512  # All of them then cost no more than a sample.
_ROUND_EXAMPLES, _MOST_ROUND_EXAMPLES = 500_000, 50_000_000  # between validations
_MOST_TEST_PRODUCTS = 2e13  # About five minutes on two cores.

log = logging.getLogger("graphmill")


def choose_settings(graph: KnowledgeGraph, chosen: dict[str, Any], inherited: dict[str, Any]) -> KgeSettings:
    """What was `chosen` by flag or preset stands. A warm start's settings are `inherited`, but for its schedule."""
    schedule: dict[str, Any] = {"decay_epochs": 0, "max_steps": None, "epochs_given": False, "evaluate": True}
    outdated: list[str] = []
    if inherited.get("negatives") == "all" or chosen.keys() & {"negatives", "typed_negatives"}:
        outdated += ["negatives", *BORROWED_NEGATIVES]
    if chosen.get("loss", inherited.get("loss")) != inherited.get("loss"):
        outdated += ["margin", "temperature", "regularization", "negatives", *BORROWED_NEGATIVES]
    inherited = {name: value for name, value in inherited.items() if name not in outdated}
    fixed = inherited | schedule | chosen
    first = make_settings(
        {"dim": _dim(graph, fixed.get("model", "complex")), "in_batch": fixed.get("negatives") != "all"} | fixed
    )
    values = (
        _for_model(first, graph.entities / graph.graph.num_edges)
        | _negatives(first, graph, fixed)
        | inherited
        | schedule
    )
    return make_settings(values | _schedule(first, graph, chosen) | chosen)


def slice_settings(chosen: dict[str, Any], entities: int, edges: int) -> KgeSettings:
    """For a slice of a stream, whose whole graph has that many `entities` and `edges` so far."""
    model, given_negatives = chosen.get("model", "complex"), "negatives" in chosen
    first = make_settings({"dim": _DIMS.get(model, 256), "in_batch": chosen.get("negatives") != "all"} | chosen)
    size = 64 if model in _SUMS_DISTANCES or model == "rescal" else 256
    borrows = first.loss == "softmax" and not (first.typed_negatives or model in ("rescal", "transr"))
    in_batch = first.negatives == 0 if given_negatives else borrows
    negatives = {"negatives": 256 if not borrows else size, "in_batch": in_batch, "chunk_size": size, "batch_size": 512}
    return make_settings(_for_model(first, entities / max(1, edges)) | negatives | chosen)


def test_sample(graph: KnowledgeGraph, settings: KgeSettings) -> int | None:
    """How many test triples `train` ranks at its end, if all of them would take too long."""
    cost = 2 * graph.entities * settings.dim * (4 if settings.model in _SUMS_DISTANCES else 1)
    affordable = max(1000, int(_MOST_TEST_PRODUCTS / cost))
    if affordable >= len(graph.held_out["test"]):
        return None
    log.info(f"the test ranks a sample of {affordable:,} triples among all entities; `kge eval` ranks them all")
    return affordable


def _dim(graph: KnowledgeGraph, model: str) -> int:
    dim = _DIMS.get(model, 256) // (1 if graph.entities < 1_000_000 else 2)
    matrices = 2 * graph.relations * (model in ("rescal", "transr"))
    room = machine_memory() // 2 * graph.ranks.size // graph.ranks.local_size
    while dim > 32 and 4 * dim * (graph.entities + matrices * dim) > room:
        dim //= 2
    return dim


def _for_model(settings: KgeSettings, entities_an_edge: float) -> dict[str, Any]:
    """Adagrad's first step moves each float by about `lr`, so that follows the size which the floats should have."""
    model, dim, softmax = settings.model, settings.dim, settings.loss == "softmax"
    values: dict[str, Any] = {"dim": dim, "reciprocal": model != "rotate"}
    values["temperature"] = 0.0 if softmax else 1.0
    values["margin"] = 1.0 if settings.loss in ("margin", "hinge") else 0.0
    # A sparse graph has less to say about each entity, and needs a firmer regulariser. So does softmax.
    sparseness, firmness = min(max(entities_an_edge, 0.015), 0.5), 1 if softmax else 0.1
    if model in BILINEAR or model == "custom":
        size = 0.25 * (256 / max(dim, 16)) ** (1 / 3)
        values |= {"lr": size, "init_scale": 0.8 * size, "regularization": min(0.3 * sparseness, 0.05) * firmness}
        if model == "rescal":
            values |= {"relation_lr": 0.5 / dim**0.5, "lr": 0.6 * size}
    elif model == "transe_l2":
        size = 0.3 * (128 / dim) ** 0.5
        values |= {"lr": size, "init_scale": 0.6 * size, "gamma": 6.0}
    else:  # A sum of distances grows with the width, so the floats shrink, and their cubes much faster.
        size = 0.05 * (512 / dim) ** 0.3
        weight = 35 * (dim / 512) ** 2 * sparseness**0.8 * firmness * (1 if model == "rotate" else 0.1)
        values |= {"lr": size, "init_scale": size / 4, "gamma": 9.0, "regularization": weight}
        values |= {"relation_lr": 0.3} if model == "rotate" else {}
    return {name: float(f"{value:.2g}") if isinstance(value, float) else value for name, value in values.items()}


def _negatives(settings: KgeSettings, graph: KnowledgeGraph, fixed: dict[str, Any]) -> dict[str, Any]:
    """A number that the user gives is the whole number: the chunk's own answers are then not added to it."""
    if "negatives" in fixed:
        size = 256 if settings.negatives == "all" else min(max(settings.negatives, 64), 256)
        return {"chunk_size": size, "in_batch": settings.negatives == 0 and not settings.self_negatives}
    size = 64 if settings.model in _SUMS_DISTANCES or settings.model in ("rescal", "custom") else 256
    if graph.entities <= min(_FEW_ENTITIES, 4 * size) and not (
        fixed.get("in_batch") or settings.self_negatives or settings.typed_negatives
    ):
        return {"negatives": "all", "chunk_size": size}
    # Only softmax can make up for a popular entity's being drawn so often. Chunks of one relation gain nothing by it.
    if settings.loss != "softmax" or settings.typed_negatives or settings.model in ("rescal", "transr"):
        return {"negatives": max(2 * size, 256), "chunk_size": size}
    is_sparse = graph.graph.num_edges < 4 * graph.entities
    borrowed = "self_negatives" if is_sparse and settings.model not in BILINEAR else "in_batch"
    return {"negatives": size, borrowed: True, "chunk_size": size}


def _schedule(settings: KgeSettings, graph: KnowledgeGraph, chosen: dict[str, Any]) -> dict[str, Any]:
    examples = 2 * graph.graph.num_edges
    steps, epochs = -(-examples // settings.batch_size), min(max(round(_ROUND_EXAMPLES / examples), 1), 10)
    interval = min(max(steps * epochs, 100), -(-_MOST_ROUND_EXAMPLES // settings.batch_size))
    epochs, length_given = -(-interval // steps), bool(chosen.keys() & {"epochs", "max_steps"})
    values = {
        "eval_interval": None if interval == steps else interval,
        "plateau_steps": max(1, interval * 9 // 10),  # An epoch's steps vary a little with the chunks and the ranks.
        "decay_on_plateau": not chosen.get("decay_epochs"),
        "stop_on_plateau": not length_given and "patience" not in chosen,
        "patience": 0 if length_given else PATIENCE * -(-interval // chosen.get("eval_interval", interval)),
        "epochs": 100 * epochs,
        "valid_triples": 2000 if settings.model in _SUMS_DISTANCES else 5000,
        "valid_candidates": 100_000 if graph.entities > 200_000 else None,
    }
    if not (length_given or (settings.evaluate and "valid" in graph.held_out)):  # Nothing can tell it when to stop.
        values |= {"epochs": 15 * epochs, "decay_epochs": 15 * epochs}
    return values
