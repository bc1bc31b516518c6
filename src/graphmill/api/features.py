"""`gm.graph_features`: graph features for a model of the user's own. For a database, nothing here loads torch."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.api.frames import takes_frames
from graphmill.api.predict import deliver, task_of
from graphmill.api.train import as_settings
from graphmill.features.computing import GraphFeatures
from graphmill.features.planning import FeatureRequest, plan_features
from graphmill.features.spec import FeaturePlan
from graphmill.features.tables import Tables
from graphmill.ingest.options import Options
from graphmill.kernels.cpu.jit import Array
from graphmill.questions import asking
from graphmill.questions.base import Labelled, Question
from graphmill.questions.files import example_columns, read_examples, times_to_arrow
from graphmill.questions.staleness import data_end
from graphmill.runtime.result_files import TableFile
from graphmill.settings.auto import AutoSettings
from graphmill.settings.keywords import convert_settings, given_keywords
from graphmill.sources.durations import parse_duration, parse_time
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.ids import subject_ids
from graphmill.sources.opening import hold_to_read, open_graph
from graphmill.store import LABEL, Graph
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes

_MAX_MADE = 100_000_000  # examples of a question about the future

Columns = Callable[[slice], dict[str, pa.Array]]


@takes_frames
def graph_features(
    source: str | Path | Graph,
    out: str | Path | None = None,
    *,
    at: object = None,
    store: str | Path | None = None,
    memory: int | str | None = None,
    verbatim: bool = False,
    force: bool = False,
    **question: Any,
) -> Any:
    """Graph features, as `graphmill features` writes them: an Arrow table, or with `out` what `--json` prints.

    `source` is a store, with the flags of a question as `train` takes them; or a run, whose own features they are.
    """
    started, given, limit = time.perf_counter(), as_settings(given_keywords(question)), as_bytes(memory)
    inputs = [Path(given["examples"])] if "examples" in given else []
    file = None if out is None else TableFile(Path(out), force=bool(force), verbatim=bool(verbatim), inputs=inputs)
    settings = convert_settings(given, AutoSettings, "features")
    if not isinstance(source, Graph) and task_of(source):
        if wrong := sorted(given.keys() - {"examples", "encoding", "time_format", "seed"}):
            raise InputError(
                f"--{wrong[0].replace('_', '-').replace('table', 'for')}: the run has its question. Leave it out."
            )
        return deliver(_of_run(Path(source), store, settings, at, limit), file, started)
    if store is not None:
        raise InputError("--store: is for a run's features on another store. Leave it out.")
    tables = Tables(source if isinstance(source, Graph) else hold_to_read(open_graph(source, None)), limit)
    return deliver(_of_store(tables, settings, at), file, started)


def _of_run(
    run: Path, store: str | Path | None, settings: AutoSettings, at: object, memory: int | None
) -> Iterator[pa.Table]:
    from graphmill.prediction.auto.predictor import AutoPredictor

    predictor = AutoPredictor(run, store, memory)
    model, graph, subject, dated = predictor.model, predictor.graph, predictor.subject, predictor.question.dated
    if settings.examples:
        examples, _ = predictor.examples_in(Path(settings.examples), _options(settings))
    elif at is None and (made := model.labelled) is not None:
        seen = model.seen(made.examples)
        return _tables(model.features(seen), seen, _labelled_columns(graph, subject, made, dated))
    else:
        examples = predictor.examples_of(None, at)
    return _tables(model.features(seen := model.seen(examples)), seen, _plain_columns(graph, subject, examples, dated))


def _of_store(tables: Tables, settings: AutoSettings, at: object) -> Iterator[pa.Table]:
    graph, parts = tables.graph, [*tables.graph.node_sets.values(), *tables.graph.edge_sets.values()]
    if at is not None and (settings.examples or settings.target):
        raise InputError("--at: the examples have their times. For a run's features at a time, give the run.")
    if not settings.target:
        asked = _without_labels(tables, settings, at, any(LABEL in part.columns for part in parts))  # type: ignore[attr-defined]
        if asked is not None:
            question = Question(Subject("node", asking.entity_table(tables, settings.table)), "examples")
            window = parse_duration(settings.window, "--window", tables.dated) if settings.window else None
            left_out = asking.columns_to_leave_out(tables, question, asked, settings.keep_columns)
            request = FeatureRequest(
                question.subject, asked, window=window, left_out={name: [*own] for name, own in left_out.items()}
            )
            computer = GraphFeatures(*plan_features(tables, request)[:2], tables)
            return _tables(computer, asked, _plain_columns(graph, question.subject, asked, tables.dated))
    question, made = asking.ask(tables, settings, settings.seed, _MAX_MADE)
    train = made.splits["train"]
    if not len(train):
        raise InputError(f"{graph.name}: no example is in the train split, from which features are chosen. Give some.")
    if question.origin == "target":
        known = learned = asking.own_past(tables, question, made.classes, made.examples)
    else:
        known, learned = (
            asking.as_known(question, made.take(some)) for some in (asking.readable(made, question), train)
        )
        known = known if question.timed else learned  # The user's model is validated on the others.
    left_out = asking.columns_to_leave_out(tables, question, made.examples.take(train), settings.keep_columns)
    request = FeatureRequest(
        question.subject,
        made.examples.take(train),
        lambda chosen: made.outputs(train[chosen]),
        learned,
        made.label_columns(),
        question.aggregate.window if question.aggregate else None,
        {name: [*own] for name, own in left_out.items()},
        np.setdiff1d(made.examples.rows[made.split > 0], made.examples.rows[train]),
    )
    computer = GraphFeatures(*plan_features(tables, request)[:2], tables, known)
    return _tables(computer, made.examples, _labelled_columns(graph, question.subject, made, tables.dated))


def _options(settings: AutoSettings) -> Options:
    return Options(encoding=settings.encoding, time_format=settings.time_format)


def _without_labels(tables: Tables, settings: AutoSettings, at: object, has_labels: bool) -> ExampleRows | None:
    """The examples, if there are no labels to go with them."""
    if settings.examples:
        kind = asking.entity_table(tables, settings.table)
        file = read_examples(Path(settings.examples), tables.graph, kind, _options(settings))
        return file.examples if file.labels is None else None
    if has_labels and at is None:
        return None
    table = tables[asking.entity_table(tables, settings.table)]
    rows = np.arange(table.count)
    if tables.span is None:
        if at is not None:
            raise InputError(f"--at {at}: {tables.graph.name} has no times. Leave it out.")
        return ExampleRows(rows)
    moment = data_end(tables, table.name) if at is None else parse_time(at, "--at", tables.dated)
    rows = rows[table.times(rows) <= moment]
    return ExampleRows(rows, np.full(len(rows), moment))


def _plain_columns(graph: Graph, subject: Subject, examples: ExampleRows, dated: bool) -> Columns:
    times = None if examples.times is None else times_to_arrow(examples.times, dated)
    return lambda some: (
        {"id": subject_ids(graph, subject, examples.rows[some])} | ({} if times is None else {"time": times[some]})
    )


def _labelled_columns(graph: Graph, subject: Subject, made: Labelled, dated: bool) -> Columns:
    columns = example_columns(graph, subject, made, dated)
    return lambda some: {name: column[some] for name, column in columns.items()}


def _tables(computer: GraphFeatures, examples: ExampleRows, first: Columns) -> Iterator[pa.Table]:
    for some, matrix in computer.chunks(examples):
        columns = first(some)
        for name, column in _feature_columns(computer.plan, matrix):
            columns[f"{name} (feature)" if name in columns else name] = column
        yield pa.table(columns)


def _feature_columns(plan: FeaturePlan, matrix: Array) -> Iterator[tuple[str, pa.Array]]:
    """A category has its levels' names, and "other" for the rare ones. A missing number is NaN."""
    for feature, values in zip(plan.features(), matrix.T, strict=True):
        if feature.levels:
            codes = pa.array(np.nan_to_num(values).astype(np.int32), mask=np.isnan(values))
            yield feature.name, pa.array([*feature.levels, "other"]).take(codes)
        else:
            yield feature.name, pa.array(values)
