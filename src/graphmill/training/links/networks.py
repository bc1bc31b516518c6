"""Networks as candidates and signals of a ranker. Each is an ordinary run of `gnn train`, in a folder of its own.

Torch is imported only by the functions that need it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphmill.kernels.cpu.jit import Array
from graphmill.settings.gnn import GnnSettings
from graphmill.store import Graph
from graphmill.support.progress import quietly
from graphmill.training.auto.problem import Fitted, Trial

if TYPE_CHECKING:
    from graphmill.tasks.examples.links import LinkExamples

_OF_THE_SPLIT = "edge_type", "split", "split_fractions", "as_of", "repeats", "seed", "top_k"


@dataclass(frozen=True)
class NetworkScorer:
    sources: Array  # float32 [source nodes, d]
    targets: Array  # float32 [target nodes, d]. The products of the two retrieve.
    pairs: Callable[[Array, Array], Array] | None = None  # a closer score of (sources, targets), for any thread


def plan_networks(
    links: LinkExamples, settings: GnnSettings, seconds: float, memory: int | None, wanted: Sequence[str]
) -> list[Trial]:
    """The best bet first, with steps that take about `seconds` in all on two cores. `wanted` names models."""
    shared: dict[str, Any] = {name: getattr(settings, name) for name in _OF_THE_SPLIT}
    shared = {name: value for name, value in shared.items() if value is not None} | {"edge_type": links.name}
    names = list(wanted) or ["sage"]
    steps = max(1, min(int(seconds / len(names) / 0.02), 20 * -(-len(links.train) // 512)))
    return [Trial(name, "network", shared | {"model": name, "max_steps": steps}, steps * 0.02) for name in names]


def fit_network(graph: Graph, trial: Trial, place: Path, deadline: float) -> Fitted:
    """On the training links of `graph`, a store. It scores no held-out link, since the ranker learns on those.

    An unfinished fit at `place` is resumed, and a finished one is only read. `deadline` is of `time.monotonic`.
    """
    from graphmill.training.gnn.train import train_nested

    with quietly():
        results = train_nested(graph, place, trial.settings | {"task": "link", "evaluate": False}, deadline)
    return Fitted(results["epochs"], None, results["ended_by"] == "deadline")


def network_scorer(place: Path, known: Graph) -> NetworkScorer:
    """`known` has just the edges that may be seen, and its store's report (`ingest.recoding.derived`).

    Its nodes may be other than the run's: learned rows go by id.
    """
    from graphmill.inference.base import InferenceOptions, in_memory
    from graphmill.models.gnn.encoder_model import EncoderModel
    from graphmill.runtime.ranks import Ranks
    from graphmill.runtime.run_folder import RunFolder
    from graphmill.sources.base import Sampling
    from graphmill.sources.opening import open_source
    from graphmill.tasks.examples.links import LinkExamples
    from graphmill.training.gnn.runs import as_trained, fit_to_source, read_gnn_record, restore_model

    record = read_gnn_record(folder := RunFolder(place))
    model = restore_model(record, folder.read_model())
    assert isinstance(model, EncoderModel)
    with quietly():
        graph = as_trained(record, known, folder)
        messages = LinkExamples.unsplit(graph, model.spec.subject, model.settings).graph
        source = replace(open_source(graph, Ranks()), graph=messages, sampling=Sampling.of(model.settings))
        fit_to_source(model, source, folder, known.digest == record.store.digest)
    embeddings = model.infer(source, InferenceOptions()).embeddings
    sources, targets = (in_memory(embeddings[kind]) for kind in model.spec.edges[model.spec.subject])
    return NetworkScorer(model.link_queries(sources), targets)
