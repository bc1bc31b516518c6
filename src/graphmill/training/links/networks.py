"""Networks as candidates and signals of a ranker. Each is an ordinary run of `gnn train`, in a folder of its own.

Torch is imported only by the functions that need it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphmill.ingest.recoding import derived
from graphmill.models.recommender import NetworkVectors
from graphmill.runtime.ranks import Ranks
from graphmill.settings.gnn import RECOMMENDERS, GnnSettings
from graphmill.settings.gnn_presets import TASK_DEFAULTS
from graphmill.sources.holding import with_whole_sizes
from graphmill.sources.sharding import ALONE, by_node, own_rows, total
from graphmill.store import FEATURES, Graph, SparseMatrix
from graphmill.support.progress import quietly
from graphmill.training.auto.problem import Fitted, Trial

if TYPE_CHECKING:
    from graphmill.models.gnn.encoder_model import EncoderModel
    from graphmill.tasks.examples.links import LinkExamples

_SHARED = "split", "split_fractions", "as_of", "repeats", "seed", "top_k"
_LEAST_HISTORY = 2  # links of a source, on average


def plan_networks(
    links: LinkExamples, settings: GnnSettings, seconds: float, memory: int | None, wanted: Sequence[str]
) -> list[Trial]:
    """The best bet first, with steps that take about `seconds` in all on two cores. `wanted` names models.

    Without any, those are left out that would not fit in the time or in half of `memory`.
    """
    shared = {name: value for name in _SHARED if (value := getattr(settings, name)) is not None}
    names, trials = list(wanted) or _usual_models(links), list[Trial]()
    costs = {name: _cost(links, name) for name in names}
    if not wanted:
        fitting = {name: cost for name, cost in costs.items() if memory is None or 2 * cost.bytes <= memory}
        costs = {}
        for name, cost in fitting.items():  # Too few steps would make a signal of noise.
            if sum(one.least * one.seconds for one in (*costs.values(), cost)) <= seconds:
                costs[name] = cost
    # What one has no use for goes to the others.
    in_turn = sorted(costs.items(), key=lambda item: item[1].most * item[1].seconds)
    for at, (name, cost) in enumerate(in_turn):
        others = sum(one.least * one.seconds for _, one in in_turn[at + 1 :])
        share = min(seconds - others, max(seconds / (len(costs) - at), cost.least * cost.seconds))
        steps = max(1, min(cost.most, round(share / cost.seconds)))
        given = shared | {"edge_type": links.name, "model": name, "max_steps": steps}
        trials.append(Trial(name, "network", given, steps * cost.seconds))
        seconds -= trials[-1].seconds
    return sorted(trials, key=lambda trial: names.index(trial.name))


def _usual_models(links: LinkExamples) -> list[str]:
    """A sequence model where links have an order, first if each source's next is asked; sage where features tell."""
    edges, names = links.edges, ["lightgcn"]
    sources = links.linked(links.train)[0]
    if links.train.times is not None and not edges.undirected and links.train.total() >= _LEAST_HISTORY * sources:
        names.insert(links.manner != "last", "sasrec")
    featured = any(FEATURES in links.whole.node_sets[kind].columns for kind in (edges.source_type, edges.target_type))
    return names + ["sage"] * featured


class _Cost(NamedTuple):
    seconds: float  # of a step, on two cores
    least: int  # steps that are of any use
    most: int  # and those after which validation was seen to gain no more
    bytes: int


def _cost(links: LinkExamples, model: str) -> _Cost:
    from graphmill.tasks.histories import usual_batch

    graph, count = with_whole_sizes(links.graph), max(1, links.train.total())
    if model not in RECOMMENDERS:
        steps = -(-count // TASK_DEFAULTS["link"]["batch_size"])
        return _Cost(0.025, min(steps, 500), min(30 * steps, max(600, 5 * steps)), 1024 * graph.num_nodes)
    batch, runs = usual_batch(links, model, TASK_DEFAULTS[model]["fanout"][0])
    tables: list[Any] = [nodes.columns[FEATURES] for nodes in graph.node_sets.values() if FEATURES in nodes.columns]
    features = sum(10 * len(one.indices) if isinstance(one, SparseMatrix) else math.prod(one.shape) for one in tables)
    features = total(links.train.ranks, features)
    if model == "lightgcn":
        seconds = 0.005 + 6e-8 * graph.num_edges + 1.4e-6 * graph.num_nodes + 6e-6 * min(batch, runs) + 6e-9 * features
        return _Cost(seconds, 8, 64, 6144 * graph.num_nodes + 48 * graph.num_edges)
    steps = max(1, -(-runs // batch))
    read = min(1, 4 * count / steps / max(1, links.candidates))  # the share of the catalogue that a step meets
    seconds = 0.005 + 1.1e-5 * count / steps + 3e-9 * features * read
    return _Cost(seconds, min(steps, 50), max(64, 10 * steps), 1024 * graph.num_nodes + 48 * count)


def fit_network(graph: Graph, trial: Trial, place: Path, deadline: float, ranks: Ranks = ALONE) -> Fitted:
    """On the training links of `graph`. It scores no held-out link, since the ranker learns on those.

    An unfinished fit at `place` is resumed, and a finished one is only read. `deadline` is of `time.monotonic`.
    """
    from graphmill.training.gnn.train import train_nested

    with quietly():
        results = train_nested(graph, place, trial.settings | {"task": "link", "evaluate": False}, deadline, ranks)
    return Fitted(results["epochs"], None, results["ended_by"] == "deadline")


def network_vectors(place: Path, store: Graph, known: Graph, ranks: Ranks = ALONE) -> NetworkVectors:
    from graphmill.inference.base import in_memory

    model, embeddings = network_outputs(place, store, known, ranks)
    start, end = model.spec.edges[model.spec.subject]
    sources, targets = model.link_queries(in_memory(own_rows(embeddings[start]))), in_memory(embeddings[end][:])
    sources, targets = (np.ascontiguousarray(one, np.float32) for one in (sources, targets))
    return NetworkVectors(by_node(known, start, sources), targets)


def network_outputs(
    place: Path, store: Graph, known: Graph, ranks: Ranks = ALONE
) -> tuple[EncoderModel, dict[str, Any]]:
    """`known` has the store's edges that may be seen. Its nodes may be other than the run's: learned rows go by id."""
    from graphmill.inference.base import InferenceOptions
    from graphmill.models.gnn.encoder_model import EncoderModel
    from graphmill.runtime.run_folder import RunFolder
    from graphmill.sources.base import Sampling
    from graphmill.sources.opening import source_of
    from graphmill.tasks.examples.links import LinkExamples
    from graphmill.training.gnn.runs import as_trained, fit_to_source, read_gnn_record, restore_on_ranks

    record = read_gnn_record(folder := RunFolder(place))
    model = restore_on_ranks(record, folder, store, ranks)
    assert isinstance(model, EncoderModel)
    with quietly():
        graph = as_trained(record, derived(store, known.node_sets, known.edge_sets, store._report), folder)
        messages = LinkExamples.unsplit(graph, model.spec.subject, model.settings).graph
        source = replace(source_of(graph, ranks), graph=messages, sampling=Sampling.of(model.settings))
        fit_to_source(model, source, folder, store.digest == record.store.digest)
    return model, model.infer(source, InferenceOptions()).embeddings
