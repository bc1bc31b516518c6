"""The labels that a store has, on nodes or on edges, with the times and the splits that `gnn train` gives them."""

from typing import Any, cast

import numpy as np

from graphmill.ingest.dates import as_floats
from graphmill.ingest.labels import known, take_labels
from graphmill.ingest.splits import SPLIT_OF_EDGES, SPLITS
from graphmill.kernels.cpu.jit import Array
from graphmill.questions.base import Labelled, Question
from graphmill.settings.gnn import OWN_TIME, GnnSettings
from graphmill.sources.edge_lists import choose_edge_type, edge_listing, usual_split_of
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.store import LABEL, Categories, Graph
from graphmill.store.sets import LABEL_TIME
from graphmill.store.times import times_of
from graphmill.support.errors import InputError
from graphmill.tasks.examples.as_of import example_times, fixed_time, is_column, node_as_of, pair_as_of
from graphmill.tasks.examples.edges import EdgeExamples, edge_labels


def own_question(graph: Graph, named: str | None, given: dict[str, Any]) -> Question:
    """`named` is a type of node or of edge."""
    nodes = [name for name, one in graph.node_sets.items() if LABEL in one.columns and named in (None, name)]
    edges = [name for name, one in graph.edge_sets.items() if LABEL in one.columns]
    if len(nodes) > 1:
        raise InputError(f"{graph.name}: {' and '.join(nodes)} have labels. Name one with --for.")
    if nodes and given.get("task") != "edge":
        as_of = node_as_of(graph, nodes[0], given)
        return Question(Subject("node", nodes[0], as_of == OWN_TIME), "labels", timed=is_column(as_of), as_of=as_of)
    if not edges or named in graph.node_sets:
        raise InputError(
            f"{graph.name}: has no labels{f' on {named}' * bool(named)}. Ask about the future with --for, --target, "
            "--over and --window; give labels with --examples; import it with --label; or give --task link."
        )
    name = choose_edge_type(graph, named, edges)
    as_of, imported = pair_as_of(graph, name, given), graph._report.get(SPLIT_OF_EDGES, {})
    question = Question(Subject("edge", name, as_of == OWN_TIME), "labels", timed=as_of == OWN_TIME, as_of=as_of)
    question.split = given.get("split") or imported.get("split") or usual_split_of(graph, name)
    train, valid, test = given.get("split_fractions") or imported.get("split_fractions") or question.split_fractions
    question.split_fractions = train, valid, test
    return question


def own_rows(graph: Graph, question: Question) -> Array:
    """Every node, or every edge that the user gave, in the order of the user's table."""
    subject = question.subject
    if subject.kind == "node":
        return np.arange(graph.node_sets[subject.name].count)
    return _edges(graph, question).given.astype(np.int64)


def at_own_times(graph: Graph, question: Question, rows: Array) -> ExampleRows:
    """A node without a time is asked about now: its time is infinite."""
    subject = question.subject
    if not question.timed:
        time = fixed_time(graph, question.as_of)
        return ExampleRows(rows, None if time is None else np.full(len(rows), as_floats(time)))
    if subject.kind == "node":
        times = example_times(graph, subject.name, str(question.as_of))
    elif (times := times_of(graph.edge_sets[subject.name])) is None:  # type: ignore[assignment]
        raise InputError(
            f"{graph.name}: its edges have no times, and the run was trained with them. Import it with --time."
        )
    else:
        times = edge_listing(graph, subject.name).array(times)
    return ExampleRows(rows, np.nan_to_num(as_floats(times[rows]), nan=np.inf, posinf=np.inf))


def own_labelled(graph: Graph, question: Question) -> Labelled | None:
    subject = question.subject
    columns = (graph.node_sets if subject.kind == "node" else graph.edge_sets)[subject.name].columns
    labels = columns.get(LABEL) if subject.kind == "node" else edge_labels(graph, subject.name)
    if not isinstance(labels, np.ndarray | Categories):
        return None
    rows = own_rows(graph, question)
    rows = rows[known(labels)[rows]]
    splits = graph.node_sets[subject.name].splits if subject.kind == "node" else _edges(graph, question).splits
    codes = np.full(len(labels), -1, np.int8)
    for code, name in enumerate(SPLITS):
        codes[splits.get(name, [])] = code
    arrived = cast(Array, columns[LABEL_TIME])[rows] if LABEL_TIME in columns else None
    return Labelled(at_own_times(graph, question, rows), take_labels(labels, rows), codes[rows], arrived)


def _edges(graph: Graph, question: Question) -> EdgeExamples:
    split: Any = usual_split_of(graph, question.subject.name) if question.split == "given" else question.split
    settings = GnnSettings(task="edge", split=split, split_fractions=question.split_fractions, seed=question.seed)
    return EdgeExamples(graph, question.subject.name, settings)
