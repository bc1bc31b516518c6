"""The errors, curves and map of a run on whole graphs."""

from __future__ import annotations

import numpy as np

from graphmill.features.planning import sample_of as sample_rows
from graphmill.prediction.graphs.explanation import explain_overall
from graphmill.prediction.graphs.predictor import GraphsPredictor
from graphmill.report.experiment import EmbeddingMap, Experiment, ReportOptions, sample_of
from graphmill.report.labelled import identify
from graphmill.report.networks import labelled_errors
from graphmill.report.probabilities import curves_of
from graphmill.report.projection import map_sample, project
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.sources.examples import Subject
from graphmill.sources.ids import id_hashes
from graphmill.store.whole_graphs import GRAPH
from graphmill.tasks.targets import MultiClass
from graphmill.training.auto.planning import MAX_TESTED
from graphmill.training.graphs.train import labelled_graphs

_SHOWN = 15


def examine(experiment: Experiment, folder: RunFolder, record: RunRecord, options: ReportOptions) -> None:
    predictor, findings = GraphsPredictor(folder.path, options.store), experiment.search
    split, made = (
        options.split or ("test" if record.results["examples"]["test"] else "valid"),
        labelled_graphs(predictor.graph),
    )
    assert findings and made
    findings.explanation = explain_overall(predictor, _SHOWN)
    predictor.split(split)  # It refuses one that is empty.
    made = made.take(made.splits[split][sample_rows(len(made.splits[split]), MAX_TESTED)])
    graphs, target, rows = made.examples.rows, predictor.target.with_labels(made.labels), np.arange(len(made))
    logits = predictor.logits(graphs)
    sizes = {"degree": predictor.whole.sizes[graphs]}
    experiment.errors = labelled_errors(split, target, target.condense(logits, rows), rows, sizes)
    experiment.errors.note = "A graph's degree is its number of nodes."
    identify(experiment, split, target, rows, id_hashes(predictor.graph, Subject("node", GRAPH), graphs))
    if split != "test" and predictor.search.refitted:
        experiment.errors.note += " The model has learned from this split."
    findings.split, findings.curves = split, curves_of(target, logits, rows)
    if name := predictor.search.best_network:
        drawn = map_sample(len(made), options.seed)
        places = project(np.concatenate([*map(predictor.model.embeddings, predictor.data(graphs[drawn]))]))
        ids = [*map(str, predictor.index.ids.take(graphs[drawn]).to_pylist())]
        experiment.map = EmbeddingMap(f"{sample_of(len(drawn), len(made), f'{split} graphs')} in {name}", places, ids)
        if isinstance(target, MultiClass):
            names = [*map(str, target.names.tolist())]
            experiment.map.coloured_by, experiment.map.groups = (
                "true class",
                [names[code] for code in target.codes[drawn]],
            )
