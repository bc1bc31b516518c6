"""A recommender: the signals that it rests on, and its errors. It is run as in its test, and scores the same."""

from graphmill.prediction.links.evaluation import held_out
from graphmill.prediction.links.explanation import explain_overall
from graphmill.prediction.links.predictor import LinkPredictor
from graphmill.report.experiment import Experiment, ReportOptions
from graphmill.report.networks import link_errors
from graphmill.runtime.run_folder import RunFolder, RunRecord

_SHOWN = 15


def examine(experiment: Experiment, folder: RunFolder, record: RunRecord, options: ReportOptions) -> None:
    predictor = LinkPredictor(folder.path, options.store)
    assert experiment.search
    experiment.search.explanation = explain_overall(predictor, _SHOWN)
    split = options.split or ("test" if record.results["examples"].get("test") else "valid")
    asked, model, _ = held_out(predictor, split)
    experiment.errors = link_errors(split, asked.evaluation, asked.run(model).decoder)
    experiment.errors.note += " The ranker has learned from this split." * (
        split != "test" and bool(record.results["refitted"])
    )
