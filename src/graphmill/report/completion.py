"""A search on triples: what it tried, its errors by relation, its rules, and the map of its best embeddings."""

from __future__ import annotations

from graphmill.prediction.completion.explanation import Explainer
from graphmill.prediction.completion.predictor import CompletionPredictor
from graphmill.report import triples
from graphmill.report.experiment import Experiment, ReportOptions
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.tasks.triples import unseen_sample
from graphmill.training.completion.splits import filtered_ranks

_SHOWN, _MOST_TRIPLES = 15, 5000


def examine(experiment: Experiment, folder: RunFolder, record: RunRecord, options: ReportOptions) -> None:
    if record.model["search"]["best_embedding"]:
        with experiment.optional("The map is"):
            triples.add_map(experiment, folder, options, None)
    predictor = CompletionPredictor(folder.path, options.store, as_evaluated=True)
    assert experiment.search
    experiment.search.rules = Explainer(predictor, None, _SHOWN).rules()
    graph, split = predictor.graph, triples.split_of(predictor.graph, options)
    ranked, seen = unseen_sample(graph, split, min(_MOST_TRIPLES, predictor.search.plan.tested), options.seed)
    ranks = filtered_ranks(predictor.completer, predictor.search.kept, graph, ranked)
    experiment.errors = triples.errors_of(graph, split, ranked, seen, ranks)
    experiment.errors.note += " The ranker has learned from this split." * (split != "test")
