"""A run of `graphmill train`, `gnn train` or `kge train`, finished or not."""

from __future__ import annotations

from functools import reduce
from pathlib import Path
from typing import Any

from graphmill.report.experiment import Experiment, ReportOptions, SearchFindings
from graphmill.report.outcomes import KGE_METRICS, held_out_of, outcome_of
from graphmill.runtime.run_folder import AUTO, COMPLETION, GRAPHS, RECOMMENDER, SEARCHES, TRIALS, RunFolder, RunRecord
from graphmill.runtime.timing import StepInterval
from graphmill.support.errors import InputError
from graphmill.training.auto.summary import describe_question

_STAGES = {
    "wait": "sampling and fetching",
    "compute": "compute",
    "exchange": "exchange between ranks",
    "evaluate": "validation",
    "save": "saving",
}
_SPEED = "examples a step", "ms a step", "examples a second"
_COUNTS = {"steps": "steps", "ended_by": "ended by", "train_seconds": "seconds in all, with validation"}


def read_run(name: str, path: Path, options: ReportOptions) -> Experiment:
    if options.version is not None:
        raise InputError(f"--version: does not apply to {path}, which is no stream's folder. Leave it out.")
    folder = RunFolder(path)
    record = folder.read_record()
    if options.store:
        folder.open_store(record.store, options.store)  # One that the user names has to be right.
    if record.task in (AUTO, RECOMMENDER, GRAPHS):
        experiment = _of_search(name, folder, record)
    elif record.task == COMPLETION:
        experiment = _of_completion(name, folder, record)
    else:
        experiment = Experiment(name, path, _summary(record), _scores(record.results), record.settings)
        _add_learning(experiment, folder, record)
    experiment.outcome, experiment.held_out = outcome_of(record), held_out_of(record)
    if not options.quick and (record.task not in SEARCHES or record.status == "finished"):
        if record.task == "kge":
            from graphmill.report.triples import examine
        elif record.task == COMPLETION:
            from graphmill.report.completion import examine
        elif record.task == RECOMMENDER:
            from graphmill.report.recommenders import examine
        elif record.task == GRAPHS:
            from graphmill.report.graphs import examine
        elif record.task == AUTO:
            from graphmill.report.searches import examine
        else:
            from graphmill.report.networks import examine

        with experiment.optional("The errors and the map are"):
            examine(experiment, folder, record, options)
    return experiment


def _add_learning(experiment: Experiment, folder: RunFolder, record: RunRecord) -> None:
    experiment.metric = f"valid_{record.settings.get('metric', 'mrr')}"
    with experiment.optional("The learning curves are"):
        experiment.rounds = folder.read_log()
    experiment.best_step = _best_step(record, experiment.rounds)
    with experiment.optional("The throughput is"):
        _add_times(experiment, folder, record)


def _of_search(name: str, folder: RunFolder, record: RunRecord) -> Experiment:
    """Its learning curves are those of its best network, and its stages are its trials."""
    search, results = record.model["search"], record.results
    summary = _summary(record) | {"model": results.get("model"), "steps": None}
    experiment = Experiment(name, folder.path, summary, _scores(results), record.settings)
    experiment.search = SearchFindings(describe_question(record.settings, record.model), results, search["left_out"])
    if not results:
        planned = ["ranker"] * (record.task == RECOMMENDER) + [one["name"] for one in search["trials"]]
        experiment.notes.append(f"It is yet to choose among {', '.join(planned)}.")
        return experiment
    _add_trials(experiment, folder, results, search["best_network"])
    return experiment


def _of_completion(name: str, folder: RunFolder, record: RunRecord) -> Experiment:
    search, results = record.model["search"], record.results
    summary = _summary(record) | {"model": results.get("model"), "steps": None}
    experiment = Experiment(name, folder.path, summary, _scores(results), record.settings)
    when = ", from what happened before" * search["timed"]
    experiment.search = SearchFindings(
        f"for a head or a tail and a relation, the triple's other end{when}", results, {}
    )
    if results:
        _add_trials(experiment, folder, results, search["best_embedding"])
    return experiment


def _add_trials(experiment: Experiment, folder: RunFolder, results: dict[str, Any], best: str | None) -> None:
    if best:
        with experiment.optional("The learning curves are"):
            network = RunFolder(folder.path / TRIALS / best)
            _add_learning(experiment, network, network.read_record())
            experiment.learner = best
    experiment.summary |= dict.fromkeys(_SPEED)  # They would be one trial's.
    stages = {line["model"]: line.get("seconds", 0.0) for line in results["tried"]}
    stages["examples, blend and refits"] = results["train_seconds"] - sum(stages.values())
    stages["test"] = results["eval_seconds"] or 0.0
    experiment.stages = {stage: seconds for stage, seconds in stages.items() if seconds > 0}


def _summary(record: RunRecord) -> dict[str, Any]:
    results = record.results
    task = "knowledge graph" if record.task in ("kge", COMPLETION) else record.task
    task = (
        record.model["search"]["question"]["subject"]["kind"]
        if task == AUTO
        else "link"
        if task == RECOMMENDER
        else task
    )
    task += f", {record.model['kind']}" if task in ("node", "edge", GRAPHS) else ""
    task += f" (positive: {record.model['positive']})" if "positive" in record.model else ""
    summary = {"task": task, "model": record.settings.get("model"), "store": Path(record.store.path).name}
    return summary | {"status": record.status} | {label: results.get(key) for key, label in _COUNTS.items()}


def _scores(results: dict[str, Any]) -> dict[str, float | None]:
    scores = results | {f"test_{name}": results[name] for name in KGE_METRICS if name in results}
    shown = [key for split in ("test_", "valid_") for key in scores if key.startswith(split) and key != "test_interval"]
    return {key.replace("_", " "): scores[key] for key in shown}


def _best_step(record: RunRecord, rounds: list[dict[str, float | None]]) -> int | None:
    best = record.results.get("best_epoch") or 0
    step = rounds[best - 1].get("step") if 0 < best <= len(rounds) else record.results.get("best_step")
    return None if step is None else int(step)


def _add_times(experiment: Experiment, folder: RunFolder, record: RunRecord) -> None:
    timing, results = folder.read_timing(), record.results
    experiment.intervals = timing.intervals
    stages = {label: timing.stages.get(name, 0.0) for name, label in _STAGES.items()}
    if seconds := sum(interval.seconds for interval in timing.intervals):
        experiment.summary |= _speed(timing.intervals)
    else:
        experiment.summary["ms a step"] = results.get("step_ms")
        experiment.notes.append("It has recorded no times of its steps.")
    stages["other" if seconds else "training"] = (results.get("train_seconds") or 0) - sum(stages.values())
    stages |= {"trials of settings": results.get("trial_seconds") or 0, "test": results.get("eval_seconds") or 0}
    experiment.stages = {name: seconds for name, seconds in stages.items() if seconds > 0}


def _speed(intervals: list[StepInterval]) -> dict[str, float]:
    """All of the same steps, so that they agree. The first step loads or compiles the kernels, and is left out."""
    steady = reduce(StepInterval.then, intervals[1:] or intervals)
    figures = steady.examples / steady.steps, 1e3 * steady.seconds / steady.steps, steady.rate or 0.0
    return dict(zip(_SPEED, figures, strict=True))
