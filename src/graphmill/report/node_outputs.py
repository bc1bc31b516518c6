"""What a node model gives for a split, for its errors, and for the nodes of its map.

Exact inference reads every edge in every layer, whatever few nodes are asked about. So on a large graph the errors
come from what the run's own test kept, or else from a sample, and the map from sampled neighbours.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.layers.stack import evaluating
from graphmill.models.gnn.stack_model import StackModel
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.report.experiment import Array, Experiment
from graphmill.report.projection import map_sample
from graphmill.store import FEATURES
from graphmill.store.arrays import release_pages
from graphmill.tasks.targets import Target

MAX_SAMPLED = 10_000  # Their accuracy has a standard error of half a point at most.
_FOR_ALL = 25  # neighbours, in place of a fanout of -1
_MAP_WIDENING = 4  # The map's nodes are few and need a hop less, so they can afford more neighbours.


@dataclass
class SplitOutputs:
    nodes: Array  # ascending: the split, or a sample of it
    condensed: Array  # what scoring needs of each
    drawn: Array  # the positions in `nodes` of those on the map
    embeddings: Array  # of those
    errors_note: str = ""
    map_note: str = ""


def exactly(predictor: RunPredictor, target: Target, split: Array, seed: int) -> SplitOutputs:
    nodes = np.sort(split)
    drawn, condensed, rows = map_sample(len(nodes), seed), [], []
    ascending = nodes, nodes[drawn]
    for chunk in predictor.chunks(embeddings=True):
        assert chunk.embeddings is not None
        some, shown = (part[slice(*part.searchsorted([chunk.start, chunk.stop]))] for part in ascending)
        condensed.append(target.condense(chunk.logits[some - chunk.start], some))
        rows.append(chunk.embeddings[shown - chunk.start])
    return SplitOutputs(nodes, np.concatenate(condensed), drawn, np.concatenate(rows))


def quickly(experiment: Experiment, predictor: RunPredictor, target: Target, name: str, seed: int) -> SplitOutputs:
    split, kept, note = predictor.graph.splits[name], None, ""
    with experiment.optional("The outputs of its test are"):
        kept = predictor.folder.read_outputs(predictor.record).get(name)
    order = np.argsort(split, kind="stable")
    if kept is not None:
        nodes, condensed = split[order], kept[order]
    else:
        nodes = split[order[map_sample(len(split), seed, MAX_SAMPLED)]]
        condensed = target.condense(_on_samples(predictor, nodes, embeddings=False), nodes)
        note = f"They are a sample of its {len(split):,}. " * (len(nodes) < len(split))
        note += "The model read sampled neighbours, as in training; --exact reads them all, for the whole split."
    drawn = map_sample(len(nodes), seed)
    embeddings = _on_samples(predictor, nodes[drawn], embeddings=True)
    return SplitOutputs(nodes, condensed, drawn, embeddings, note, " from sampled neighbours")


def _on_samples(predictor: RunPredictor, nodes: Array, embeddings: bool) -> Array:
    """The logits, or the rows that the last layer reads."""
    model, source = predictor.model, predictor.source
    assert isinstance(model, StackModel)
    fanout = [_FOR_ALL if count < 0 else count for count in source.sampling.fanout]
    if embeddings := embeddings and len(fanout) > 1:
        fanout = [*(count * (_MAP_WIDENING if len(fanout) <= 3 else 1) for count in fanout[:-1]), 0]
    sampled = source.with_fanout(fanout)
    seeds = sampled.seeds(nodes, predictor.node_type, source.sampling.batch_size)
    # All are sampled first, so that the edges and the features are never resident together.
    batches = list(seeds.map(sampled.sample_stage()).epoch(0))
    release_pages(source.graph.edges.sources)
    fetch, rows, inputs = sampled.fetch_stage(), [], list[Any]()
    with evaluating(model.module), model.module.layers[-1].register_forward_pre_hook(lambda _, x: inputs.append(x[1])):
        for batch in batches:
            fetch(batch)
            logits, hidden = model.outputs(batch), inputs.pop()
            rows.append(np.array(hidden[: len(logits)].float().numpy() if embeddings else logits.numpy()))
    if isinstance(features := source.graph.columns[FEATURES], np.ndarray):
        release_pages(features)
    return np.concatenate(rows)
