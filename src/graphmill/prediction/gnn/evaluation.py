"""`graphmill eval` for one network: on its test split, or on whatever it has not learned from in other data."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.inference.base import InferenceOptions
from graphmill.ingest.labels import known, take_labels
from graphmill.ingest.options import Options
from graphmill.ingest.splits import SPLITS
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.prediction.learned import among, check_some_left, later_links, own_graph, renumbered
from graphmill.questions.base import Labelled
from graphmill.questions.files import read_examples
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.examples import ExampleRows
from graphmill.store import LABEL, Categories, Graph
from graphmill.support.errors import InputError
from graphmill.tasks.examples.edges import EdgeExamples, edge_labels
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.link_evaluation import LinkEvaluation
from graphmill.tasks.targets import MultiLabel, Regression, Target
from graphmill.training.auto.scoring import Scorer

_LEARNED = "train", "valid"

log = logging.getLogger("graphmill")


def evaluate(predictor: RunPredictor, examples: Path | None, options: Options) -> dict[str, Any]:
    """The keys that differ from those of its training."""
    if examples is not None and predictor.task != "node":
        raise InputError(
            f"--examples: lists nodes, and {predictor.folder.path} predicts edges. Give a --store of them."
        )
    own = own_graph(predictor.folder, predictor.record, predictor.graph, predictor.ranks)
    if predictor.task in ("link", "embed"):
        return _of_links(predictor, own)
    learned, made = _labelled(predictor, own), _unseen(predictor, own, examples, options)
    assert learned is not None
    target, rows = predictor.target.with_labels(made.labels), made.examples.rows
    logits = predictor.edge_logits(rows) if predictor.task == "edge" else _node_logits(predictor, rows)
    metric = predictor.settings.metric or target.metrics[0]
    scorer, constant = Scorer(target, np.arange(len(rows)), rows, metric), _constant(predictor, learned)
    return {
        **{f"test_{name}": value for name, value in scorer.metrics(logits).items()},
        "metric": metric,
        "test_interval": scorer.interval(logits),
        "examples": {"test": len(rows)},
        "baselines": {"constant": scorer.metrics(np.tile(constant, (len(rows), 1)))},
    }


def _labelled(predictor: RunPredictor, graph: Graph) -> Labelled | None:
    """A store's labelled nodes or edges. Only in the run's own do the splits mean anything."""
    labels: Any
    if predictor.task == "edge":
        name = predictor.model.spec.subject
        examples, kind = EdgeExamples(graph, name, predictor.settings), predictor.record.model["kind"]
        labels, rows = edge_labels(graph, name, "numbers" if kind == Regression.kind else "classes"), examples.given
    else:
        nodes = graph.node_sets.get(predictor.node_type) or graph.nodes
        labels, rows = nodes.columns.get(LABEL), np.arange(nodes.count)
    if not isinstance(labels, np.ndarray | Categories):
        return None
    codes, rows = np.full(len(labels), -1, np.int8), rows[known(labels)[rows]]
    if graph.digest == predictor.record.store.digest:
        for code, split in enumerate(SPLITS):
            codes[(examples.splits if predictor.task == "edge" else nodes.splits).get(split, [])] = code
    return Labelled(ExampleRows(rows.astype(np.int64)), take_labels(labels, rows), codes[rows])


def _unseen(predictor: RunPredictor, own: Graph, path: Path | None, options: Options) -> Labelled:
    graph, classes, where = predictor.graph, predictor.record.model["classes"], path or predictor.graph.name
    made: Labelled | None
    if path is not None:
        options = replace(options, label_kind="classes" if classes else "numbers")
        made = read_examples(path, graph, predictor.node_type, options).labelled(path)
        if made.examples.times is not None:
            raise InputError(
                f"{path}: has times, and one network judges a node as it was trained to. Remove the column."
            )
    elif (made := _labelled(predictor, graph)) and graph is own:
        made = made.take(made.splits["test"])
    if not made:
        raise InputError(f"{where}: has no labels to evaluate on. Give a store with some, or --examples.")
    if path is not None or graph is not own:
        earlier = _labelled(predictor, own)
        assert earlier is not None
        rows = earlier.examples.rows[np.concatenate([earlier.splits[name] for name in _LEARNED])]
        if predictor.task == "edge":
            pairs = EdgePairs.of(own, predictor.model.spec.subject).of_all_ranks().take(rows)
            learned = among(
                graph, own, predictor.model.spec.subject, predictor.examples.pairs.take(made.examples.rows), [pairs]
            )
        else:
            learned = np.isin(made.examples.rows, renumbered(graph, own, predictor.node_type, rows))
        check_some_left(learned, where)
        made = made.take(np.flatnonzero(~learned))
    return made.with_classes(classes, where)


def _node_logits(predictor: RunPredictor, rows: Array) -> Array:
    """In bounded memory."""
    nodes, places = np.unique(rows, return_inverse=True)
    parts = [
        chunk.logits[nodes[slice(*nodes.searchsorted([chunk.start, chunk.stop]))] - chunk.start]
        for chunk in predictor.chunks()
    ]
    return np.asarray(predictor.ranks.broadcast_arrays({"": np.concatenate(parts)} if parts else None)[""][places])


def _constant(predictor: RunPredictor, made: Labelled) -> Array:
    """The logits of the training labels' mean."""
    target: Target = predictor.target
    if isinstance(target, Regression):
        return np.zeros(1, np.float32)
    labels = made.take(made.splits["train"]).with_classes(predictor.record.model["classes"], None).labels
    assert isinstance(labels, Categories)
    if isinstance(target, MultiLabel):
        return np.asarray(np.log(((labels.codes == 1).sum(0) + 0.5) / ((labels.codes == 0).sum(0) + 0.5)), np.float32)
    return np.asarray(np.log(np.bincount(labels.codes, minlength=target.classes) + 0.5), np.float32)


def _of_links(predictor: RunPredictor, own: Graph) -> dict[str, Any]:
    model, settings, name = predictor.encoder, predictor.settings, predictor.model.spec.subject
    links = LinkExamples.split(own, name, settings)
    # A run of embeddings holds out validation links alone.
    split = "valid" if own is predictor.graph and predictor.task == "embed" else "test"
    if own is not predictor.graph:
        links = later_links(predictor.graph, links, settings)
    elif split == "valid":
        log.warning(f"{predictor.folder.path}: has no test links, so these are those on which it was validated")
    evaluation = LinkEvaluation(links, split, settings)
    decoder = model.decoder(replace(predictor.source, graph=links.graph), InferenceOptions(predictor.memory))
    return {
        **{f"test_{metric}": value for metric, value in evaluation.metrics(decoder, predictor.ranks).items()},
        "metric": settings.metric,
        "examples": {"test": evaluation.count},
        "ranked_sources": len(evaluation.ranked),
        "baselines": evaluation.baseline_metrics(ranks=predictor.ranks),
    }
