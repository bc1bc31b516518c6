"""The errors and the map of a run of `gnn train`. The model is run as its test was, and so scores the same."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from graphmill.inference.base import InferenceOptions
from graphmill.models.gnn.stack_model import is_costly_to_infer
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.ranking.decoder import Decoder
from graphmill.report import groups
from graphmill.report.experiment import (
    Array,
    EmbeddingMap,
    ErrorAnalysis,
    Experiment,
    Metrics,
    ReportOptions,
    sample_of,
)
from graphmill.report.labelled import add_constant_baseline, identify
from graphmill.report.node_outputs import exactly, quickly
from graphmill.report.projection import map_sample, project
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.sources.examples import Subject
from graphmill.sources.ids import id_hashes
from graphmill.store import LABEL, Categories, Graph
from graphmill.support.errors import InputError
from graphmill.tasks.examples.edges import edge_labels
from graphmill.tasks.examples.labels import read_target, target_of
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.link_evaluation import LinkEvaluation
from graphmill.tasks.targets import MultiClass, MultiLabel, Target

log = logging.getLogger("graphmill")


def examine(experiment: Experiment, folder: RunFolder, record: RunRecord, options: ReportOptions) -> None:
    predictor = RunPredictor.open(folder.path, options.store)
    split = options.split or ("valid" if record.task == "embed" else "test")
    is_quick = not options.exact and is_costly_to_infer(predictor.model, predictor.source)
    if not is_quick:
        log.info(f"{folder.path}: running the model on {predictor.graph.num_nodes:,} nodes; --quick does without")
    if record.task == "node":
        _nodes(experiment, predictor, split, options.seed, is_quick)
    else:
        (_edges if record.task == "edge" else _links)(experiment, predictor, split, options.seed)


def _nodes(experiment: Experiment, predictor: RunPredictor, split: str, seed: int, is_quick: bool) -> None:
    graph, kind = predictor.graph, predictor.node_type
    own = Graph({kind: graph.node_sets[kind]}, {}, graph.path)
    target = read_target(own, ["train", split], regression=predictor.record.model["kind"] == "regression")
    rows = own.splits[split]
    found = quickly(experiment, predictor, target, split, seed) if is_quick else exactly(predictor, target, rows, seed)
    nodes, condensed, drawn = found.nodes, found.condensed, found.drawn
    degrees = _degrees(graph, kind)[nodes]
    experiment.errors = labelled_errors(split, target, condensed, nodes, {"degree": degrees})
    experiment.errors.note = found.errors_note
    add_constant_baseline(experiment, split, target, condensed, nodes, own.splits["train"])
    identify(experiment, split, target, rows, id_hashes(graph, Subject("node", kind), rows))
    ids = [*map(str, predictor.ids(kind, nodes[drawn]).to_pylist())]
    what = sample_of(len(drawn), len(rows), f"{split} nodes") + found.map_note
    experiment.map = shown = EmbeddingMap(what, project(found.embeddings), ids)
    if isinstance(target, MultiClass):
        names, truth, predicted = _names(target), target.codes[nodes[drawn]], condensed[drawn, 0].astype(int)
        shown.coloured_by, shown.groups = "true class", [names[code] for code in truth]
        shown.mistaken_for = [None if a == b else names[b] for a, b in zip(truth, predicted, strict=True)]
    else:
        shown.coloured_by, shown.groups = "degree", _degree_names(degrees[drawn])


def _edges(experiment: Experiment, predictor: RunPredictor, split: str, seed: int) -> None:
    graph, examples = predictor.graph, predictor.examples
    regression = predictor.record.model["kind"] == "regression"
    labels = edge_labels(graph, examples.name, "numbers" if regression else "classes")
    splits = examples.splits
    assert labels is not None
    if not len(edges := splits[split]):
        raise InputError(f"{graph.name}: has no labelled edge in its {split} split. Choose another --split.")
    target = target_of(graph, labels, regression=regression)
    embeddings = predictor.outputs().embeddings
    target.fit(splits["train"])
    logits = predictor.edge_logits(edges)
    degrees = {
        "degree of the source": _degrees(examples.graph, predictor.node_type)[examples.pairs.sources[edges]],
        "degree of the target": _degrees(examples.graph, predictor.target_type)[examples.pairs.targets[edges]],
    }
    experiment.errors = labelled_errors(split, target, condensed := target.condense(logits, edges), edges, degrees)
    add_constant_baseline(experiment, split, target, condensed, edges, splits["train"])
    identify(experiment, split, target, edges, id_hashes(graph, Subject("edge", examples.name), edges))
    experiment.map = _node_map(predictor, examples.graph, embeddings, seed)


def _links(experiment: Experiment, predictor: RunPredictor, split: str, seed: int) -> None:
    model = predictor.encoder
    links = LinkExamples.split(predictor.graph, model.spec.subject, predictor.settings)
    embeddings = model.infer(replace(predictor.source, graph=links.graph), InferenceOptions()).embeddings
    experiment.map = _node_map(predictor, links.graph, embeddings, seed)
    with experiment.optional("The errors are"):
        evaluation = LinkEvaluation(links, split, predictor.settings)
        experiment.errors = link_errors(split, evaluation, model.link_decoder(embeddings, links.graph))


def link_errors(split: str, evaluation: LinkEvaluation, decoder: Decoder) -> ErrorAnalysis:
    train, (queries, answers), ranks = (
        evaluation.links.train,
        evaluation.answers.pairs(),
        evaluation.rank(decoder, Ranks())[1],
    )
    ends = {
        "degree of the source": (train.sources, evaluation.ranked[queries]),
        "degree of the target": (train.targets, answers),
    }
    by = {
        name: groups.by_degree(
            np.bincount(trained, minlength=asked.max() + 1)[asked], lambda some: groups.of_ranks(ranks[some])
        )
        for name, (trained, asked) in ends.items()
    }
    return ErrorAnalysis(split, len(ranks), by, note="A degree counts the links that were trained on.")


def labelled_errors(
    split: str, target: Target, condensed: Array, rows: Array, degrees: dict[str, Array]
) -> ErrorAnalysis:
    """`rows` are the split's nodes or edges."""
    # Within a small group, a ranking or a mean over classes is mostly noise.
    shown = ("rmse", "mae") if target.kind == "regression" else ("accuracy", "loss")

    def score(some: Array) -> Metrics:
        metrics = target.score(condensed[some], rows[some])
        return {name: metrics[name] for name in shown}

    errors = ErrorAnalysis(
        split, len(rows), {name: groups.by_degree(values, score) for name, values in degrees.items()}
    )
    if isinstance(target, MultiClass):
        outcome = target.codes[rows], condensed[:, 0].astype(np.int64), _names(target)
        errors.by["class"], errors.confusions = groups.by_class(*outcome), groups.confusions(*outcome)
    elif isinstance(target, MultiLabel):
        truth, predicted = target.codes[rows] == 1, (condensed > 0) & (target.codes[rows] >= 0)
        counts = (part.sum(0).tolist() for part in (truth & predicted, predicted, truth))
        errors.by["class"] = [groups.class_group(*row) for row in zip(_names(target), *counts, strict=True)]
    return errors


def _node_map(predictor: RunPredictor, messages: Graph, embeddings: dict[str, Array], seed: int) -> EmbeddingMap:
    """Of the nodes at both ends of the edges that were learned."""
    kinds = list(dict.fromkeys([predictor.node_type, predictor.target_type]))
    bounds = np.cumsum([0, *(len(embeddings[kind]) for kind in kinds)])
    drawn = map_sample(bounds[-1], seed)
    parts = {
        kind: drawn[(first <= drawn) & (drawn < stop)] - first
        for kind, first, stop in zip(kinds, bounds, bounds[1:], strict=False)
    }
    places = project(np.concatenate([embeddings[kind][nodes] for kind, nodes in parts.items()]))
    ids = [str(one) for kind, nodes in parts.items() for one in predictor.ids(kind, nodes).to_pylist()]
    shown = EmbeddingMap(sample_of(len(drawn), int(bounds[-1]), "nodes"), places, ids)
    labels = predictor.graph.node_sets[kinds[0]].columns.get(LABEL)
    if len(kinds) > 1:
        shown.coloured_by, shown.groups = "type", [kind for kind, nodes in parts.items() for _ in nodes]
    elif isinstance(labels, Categories) and labels.codes.ndim == 1:
        names = [*map(str, labels.names.tolist()), "none"]
        shown.coloured_by, shown.groups = "label", [names[code] for code in labels.codes[drawn]]
    else:
        shown.coloured_by, shown.groups = "degree", _degree_names(_degrees(messages, kinds[0])[drawn])
    return shown


def _degrees(graph: Graph, kind: str) -> Array:
    """The edges of every type that come into each node."""
    degrees = np.zeros(graph.node_sets[kind].count, np.int64)
    for edges in graph.edge_sets.values():
        if edges.target_type == kind:
            degrees += np.diff(edges.offsets)
    return degrees


def _degree_names(degrees: Array) -> list[str]:
    return [*map(groups.bucket_name, groups.degree_bucket(degrees).tolist())]


def _names(target: Target) -> list[str]:
    return [*map(str, target.names.tolist())]
