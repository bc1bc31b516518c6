"""The errors, curves and map of a run of `graphmill train`. What it kept is run as in its test, and scores the same."""

from __future__ import annotations

import numpy as np

from graphmill.features.paths import descend
from graphmill.features.planning import sample_of as sample_rows
from graphmill.features.spec import Step
from graphmill.features.tables import SOURCE, TARGET, Tables
from graphmill.ingest.options import Options
from graphmill.kernels.cpu.windows.aggregates import locate
from graphmill.prediction.auto.evaluation import unseen_examples
from graphmill.prediction.auto.explanation import explain_overall
from graphmill.prediction.auto.predictor import AutoPredictor
from graphmill.questions.base import Labelled
from graphmill.report import groups, networks
from graphmill.report.experiment import Array, EmbeddingMap, ExampleGroup, Experiment, ReportOptions, sample_of
from graphmill.report.labelled import identify
from graphmill.report.probabilities import curves_of
from graphmill.report.projection import map_sample, project
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.sources.durations import format_time
from graphmill.sources.examples import ExampleRows, cutoffs
from graphmill.sources.ids import id_hashes
from graphmill.store.tensors import read_tensors
from graphmill.support.errors import InputError
from graphmill.tasks.targets import MultiClass, Target
from graphmill.training.auto.files import TRIAL_FORMAT
from graphmill.training.auto.planning import MAX_TESTED

_PERIODS, _SHOWN = 12, 15
_MAX_MAPPED_EDGES = 10_000_000


def examine(experiment: Experiment, folder: RunFolder, record: RunRecord, options: ReportOptions) -> None:
    predictor, findings = AutoPredictor(folder.path, options.store), experiment.search
    assert findings
    with experiment.optional("What matters is"):
        findings.explanation = explain_overall(predictor, None, _SHOWN)
    split = options.split or ("test" if record.results["examples"]["test"] else "valid")
    made, logits = _tested(predictor) if split == "test" else _validated(predictor)
    target, rows = predictor.target.with_labels(made.labels), np.arange(len(made))
    condensed = target.condense(logits, rows)
    experiment.errors = errors = networks.labelled_errors(split, target, condensed, rows, _degrees(predictor, made))
    times = made.examples.times if predictor.question.timed else None
    keys = id_hashes(predictor.graph, predictor.subject, made.examples.rows)
    identify(experiment, split, target, rows, keys, None if predictor.question.origin == "labels" else times)
    if times is not None:
        errors.note = "A degree counts the rows that an example could see at its time."
        if len(periods := _by_period(predictor, target, condensed, times)) > 1:
            errors.by["period"] = periods
    if len(made) < (count := record.results["examples"][split]):
        errors.note += f" They are a sample of its {count:,}."
    findings.split, findings.curves = split, curves_of(target, logits, rows)
    # With times, a node's embedding is that after all the data, and has seen what its label tells.
    if predictor.search.best_network and predictor.subject.kind == "node" and times is None:
        with experiment.optional("The map is"):
            experiment.map = _map(predictor, made, target, options, split)


def _tested(predictor: AutoPredictor) -> tuple[Labelled, Array]:
    made = unseen_examples(predictor, None, Options())
    made = made.take(sample_rows(len(made), MAX_TESTED))
    return made, predictor.model.logits(made.examples)


def _validated(predictor: AutoPredictor) -> tuple[Labelled, Array]:
    """From what each fit kept, since a refit has learned these examples."""
    search, folder, made = predictor.search, predictor.folder, predictor.model.labelled
    assert search.blend and made
    made = made.take(made.splits["valid"])
    if predictor.record.settings["warm_start"] and predictor.question.origin == "labels":
        raise InputError(f"{folder.path}: its warm start chose other validation examples. Leave out --split.")
    members = {
        name: np.tile(np.array(search.constant, np.float32), (len(made), 1))
        if (trial := search.trial(name)).kind == "constant"
        else read_tensors(folder.outcome(trial, False), TRIAL_FORMAT, remedy="Leave out --split.")[0]["valid"]
        for name in search.blend.weights
    }
    if any(len(logits) != len(made) for logits in members.values()):
        raise InputError(f"{folder.path}: was validated on a sample of that split. Leave out --split.")
    return made, search.blend.logits(members, predictor.target)


def _by_period(predictor: AutoPredictor, target: Target, condensed: Array, times: Array) -> list[ExampleGroup]:
    """Of about as many examples each, and named by their first time."""
    starts = np.unique(times)
    if len(starts) > _PERIODS:
        count = int(np.clip(len(times) // 100, 2, _PERIODS))
        starts = np.unique(np.sort(times)[np.arange(count) * len(times) // count])
    names = [format_time(time, predictor.question.dated) if np.isfinite(time) else "no time" for time in starts]
    days = [name.partition(" ")[0] if np.isfinite(time) else name for name, time in zip(names, starts, strict=True)]
    names, metric = days if len(set(days)) == len(days) else names, predictor.search.metric

    def score(some: Array) -> dict[str, float | None]:
        metrics = target.score(condensed[some], some)
        return {metric: metrics[metric]} | metrics

    return groups.by_name(starts.searchsorted(times, "right") - 1, names.__getitem__, score)


def _degrees(predictor: AutoPredictor, made: Labelled) -> dict[str, Array]:
    tables, subject, examples = predictor.model.tables, predictor.subject, made.examples
    latest = cutoffs(ExampleRows(examples.rows, examples.times), subject)
    if subject.kind == "node":
        return {"degree": _rows_by(tables, subject.name, examples.rows, latest)}
    edges = tables[subject.name]
    return {
        f"degree of the {end}": _rows_by(tables, edges.references[end], edges.referred(end, examples.rows), latest)
        for end in (SOURCE, TARGET)
    }


def _rows_by(tables: Tables, name: str, nodes: Array, latest: Array) -> Array:
    """How many rows refer to each of `nodes` by its time."""
    order, counts = np.lexsort((latest, nodes)), np.zeros(len(nodes), np.int64)
    distinct, firsts = np.unique(nodes[order].astype(np.int64), return_index=True)
    firsts = np.append(firsts, len(nodes))
    for table, reference in tables.children(name):
        lists = descend(tables, distinct, None, [Step(table.name, reference, "", down=True)], None)
        (ends,) = locate(lists.starts, lists.times, firsts, latest[order][None])
        counts[order] += ends - np.repeat(lists.starts[:-1], np.diff(firsts))
    return counts


def _map(predictor: AutoPredictor, made: Labelled, target: Target, options: ReportOptions, split: str) -> EmbeddingMap:
    name, kind = str(predictor.search.best_network), predictor.subject.name
    if predictor.graph.num_edges > _MAX_MAPPED_EDGES and not options.exact:
        raise InputError(f"the graph has over {_MAX_MAPPED_EDGES:,} edges. Add --exact to run {name} on it.")
    network, drawn = predictor.network_predictor(name), map_sample(len(made), options.seed)
    nodes = made.examples.rows[drawn]
    what = f"{sample_of(len(drawn), len(made), f'{split} nodes')} in {name}"
    ids = [*map(str, network.ids(kind, nodes).to_pylist())]
    shown = EmbeddingMap(what, project(network.embeddings_of(network.node_type, nodes)), ids)
    if isinstance(target, MultiClass):
        names = [*map(str, target.names.tolist())]
        shown.coloured_by, shown.groups = "true class", [names[code] for code in target.codes[drawn]]
    return shown
