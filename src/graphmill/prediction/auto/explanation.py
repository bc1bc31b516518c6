"""`graphmill explain`: what matters to a run, in the user's own names.

The effects of trees' features are Shapley values. That of a column on a network, and that of a row on any model, is how
much the answer moves when it is taken away.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from graphmill.features.computing import GraphFeatures
from graphmill.features.planning import sample_of
from graphmill.features.spec import Feature, Group
from graphmill.features.tables import LABELS, SOURCE, TARGET, EdgeTable, Table
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.ablation import ablations, as_encoded, without_edges
from graphmill.prediction.auto.predictor import AutoPredictor
from graphmill.prediction.effects import (
    EXAMPLES,
    largest,
    mean_effects,
    output_weights,
    own_effects,
    plain_cells,
    unit_of,
)
from graphmill.sources.durations import format_time
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.ids import subject_ids
from graphmill.store import Graph
from graphmill.store.database import reference_edges

_ROWS_OF_A_PATH, _ROWS_TRIED = 12, 48
_MAX_ABLATED_EDGES = 5_000_000

log = logging.getLogger("graphmill")


class _Effects:
    """On some examples: of each graph feature, and of each column."""

    def __init__(self, predictor: AutoPredictor, examples: ExampleRows) -> None:
        self.model = model = predictor.model
        assert predictor.search.blend
        self.blend, self.seen, self.features = predictor.search.blend, model.seen(examples), model.plan.features()
        self.computer = model.features(self.seen)
        self.matrix, self.weights = (
            self.computer.matrix(self.seen),
            output_weights(predictor.target, model.logits(examples)),
        )
        self.trees, self.networks = (
            [name for name in self.blend.weights if predictor.search.trial(name).kind == kind]
            for kind in ("trees", "network")
        )
        if self.networks and model.graph.num_edges > _MAX_ABLATED_EDGES:
            log.warning(f"only the trees are explained: networks are, on up to {_MAX_ABLATED_EDGES:,} edges")
            self.networks = []
        self.of_features = np.zeros(self.matrix.shape)
        for name in self.trees:
            own = model.trees(name).contributions(self.matrix)
            self.of_features += self.blend.factor(name) * np.einsum("eof,eo->ef", own, self.weights)
        self.of_columns: dict[str, Array] = defaultdict(lambda: np.zeros(len(examples)))
        for feature, effects in zip(self.features, self.of_features.T, strict=True):
            self.of_columns[feature.source] += effects
        if self.networks:
            self.graph = as_encoded(model.graph)
            self.whole = self.of_networks(self.graph)
            self._add_networks(predictor.subject.name)

    def of_trees(self, computer: GraphFeatures) -> Array:
        matrix = computer.matrix(self.seen)
        return self._summed(self.trees, lambda name: self.model.trees(name).logits(matrix))

    def of_networks(self, graph: Graph, with_labels: bool = True) -> Array:
        labels = self.model.labels if with_labels else None
        return self._summed(self.networks, lambda name: self.model.network_on(name, graph, labels).logits(self.seen))

    def _summed(self, names: list[str], logits: Callable[[str], Array]) -> Array:
        return sum(
            ((self.blend.factor(name) * logits(name) * self.weights).sum(1) for name in names), np.zeros(len(self.seen))
        )

    def _add_networks(self, subject: str) -> None:
        known = sorted(self.of_columns, key=len)
        for name, graph in ablations(self.graph, subject):  # Under the trees' name for it, which has its path.
            is_other = "." in name or name in self.model.tables  # and no column of the subject's own
            same = (one for one in known if one == name or (is_other and one.endswith(f".{name}")))
            self.of_columns[next(same, name)] += self.whole - self.of_networks(graph)
        if self.model.labels is not None:
            name = next(
                (
                    one.source
                    for one in self.features
                    if one.group >= 0 and self.model.plan.groups[one.group].reads_labels
                ),
                "label",
            )
            self.of_columns[name] += self.whole - self.of_networks(self.graph, with_labels=False)


def explain_overall(predictor: AutoPredictor, at: object, top: int) -> dict[str, Any]:
    made = predictor.model.labelled if at is None and predictor.is_own_store else None
    examples = made.examples.take(np.flatnonzero(made.split > 0)) if made else predictor.examples_of(None, at)
    effects = _Effects(predictor, examples.take(sample_of(len(examples), EXAMPLES)))
    of_features = np.abs(effects.of_features).mean(0)
    features = [
        {
            "feature": effects.features[at].name,
            "column": effects.features[at].source,
            "effect": float(of_features[at]),
            "direction": _direction(effects, at),
        }
        for at in np.argsort(-of_features, kind="stable")[:top].tolist()
        if of_features[at]
    ]
    return {
        "run": str(predictor.folder.path),
        "model": predictor.record.results["model"],
        "effect_on": unit_of(predictor.target),
        "examples": len(effects.seen),
        "columns": mean_effects(effects.of_columns, top),
        "features": features,
        "left_out": predictor.search.left_out,
    }


def _direction(effects: _Effects, at: int) -> str:
    values, own = effects.matrix[:, at], effects.of_features[:, at]
    values, own = values[known := ~np.isnan(values)], own[known]
    if (levels := effects.features[at].levels) and len(values):
        means = {code: own[values == code].mean() for code in np.unique(values)}
        return f"highest for {_level(levels, max(means, key=lambda code: means[code]))}"
    if len(values) < 3 or not np.ptp(values) or not np.ptp(own):
        return ""
    agreement = np.corrcoef(np.sort(values).searchsorted(values), own)[0, 1]
    return "rises with it" if agreement > 0.4 else "falls with it" if agreement < -0.4 else "mixed"


def _level(levels: tuple[str, ...], code: float) -> str:
    return (*levels, "other")[int(code)]


def _shown(feature: Feature, value: float) -> object:
    return None if np.isnan(value) else _level(feature.levels, value) if feature.levels else float(f"{value:.6g}")


def explain_one(predictor: AutoPredictor, id: object, at: object, top: int) -> dict[str, Any]:
    example = predictor.examples_of(predictor.indexed[predictor.index.numbers([id])], at)
    return {"run": str(predictor.folder.path), **explain_example(predictor, example, top)}


def explain_example(predictor: AutoPredictor, example: ExampleRows, top: int) -> dict[str, Any]:
    effects, question = _Effects(predictor, example), predictor.question
    own = effects.of_features[0]
    features = [
        {
            "feature": (one := effects.features[at]).name,
            "column": one.source,
            "value": _shown(one, effects.matrix[0, at]),
            "effect": float(own[at]),
        }
        for at in np.argsort(-np.abs(own), kind="stable")[:top].tolist()
        if own[at]
    ]
    timed = example.times is not None and np.isfinite(example.times[0])
    return {
        **predictor.table_of(example).to_pylist()[0],
        "time": format_time(example.times[0], question.dated) if timed and example.times is not None else None,
        "effect_on": unit_of(predictor.target),
        "features": features,
        "columns": own_effects(effects.of_columns, top),
        "rows": largest(_rows(effects), top),
    }


def _rows(effects: _Effects) -> list[dict[str, Any]]:
    """A row that the example refers to has the effect of its columns. Of others, each path's latest are tried."""
    plan, computer, lines = effects.model.plan, effects.computer, []
    signed = [
        effects.of_features[0, start:stop] for start, stop in zip(computer.starts, computer.starts[1:], strict=False)
    ]
    tried: dict[tuple[str, int], str] = {}
    for number in np.argsort([-np.abs(own).sum() for own in signed], kind="stable").tolist():
        group = plan.groups[number]
        last = max((at for at, step in enumerate(group.path) if step.down and step.table != LABELS), default=None)
        if group.is_single and group.path:
            table, rows = computer.rows_behind(group, effects.seen)
            lines += [
                _described(effects, table, int(row), None) | {"effect": float(signed[number].sum())} for row in rows
            ]
        elif last is not None and len(tried) < (_ROWS_TRIED // 2 if effects.networks else _ROWS_TRIED):
            table, rows = computer.rows_behind(Group(group.path[: last + 1]), effects.seen)
            tried |= {(table.name, int(row)): group.path[last].reference for row in rows[-_ROWS_OF_A_PATH:]}
    whole = effects.of_trees(computer)
    for (name, row), reference in tried.items():
        effect = whole - effects.of_trees(computer.without_row(name, row)) if effects.trees else 0 * whole
        table = computer.tables[name]
        if effects.networks and name != plan.subject.name:  # Without one of the subject's edges, the rest would move.
            effect = effect + effects.whole - effects.of_networks(_without_row(effects.graph, table, reference, row))
        lines.append(_described(effects, table, row, reference) | {"effect": float(effect[0])})
    return lines


def _without_row(graph: Graph, table: Table, reference: str, row: int) -> Graph:
    if isinstance(table, EdgeTable):
        return without_edges(graph, table.name, np.array([row]))
    name = reference_edges(table.name, reference, table.references[reference])
    return without_edges(graph, name, np.flatnonzero(graph.edge_sets[name].sources == row))


def _described(effects: _Effects, table: Table, row: int, reference: str | None) -> dict[str, Any]:
    """An edge is shown with the columns of its far end."""
    tables, rows, is_edge = effects.computer.tables, np.array([row]), isinstance(table, EdgeTable)
    cells = plain_cells(tables, table, rows)
    if is_edge:
        far = SOURCE if reference == TARGET else TARGET
        cells |= plain_cells(tables, tables[table.references[far]], table.referred(far, rows), f"{far}.")
    return {
        "table": table.name,
        "id": subject_ids(tables.graph, Subject("edge" if is_edge else "node", table.name), rows)[0].as_py(),
        "cells": cells,
    }
