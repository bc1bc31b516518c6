"""A stream's store as one ordinary graph."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from graphmill.store.columns import Categories, Column
from graphmill.store.graph import Graph
from graphmill.store.manifest import Manifest, read_manifest
from graphmill.store.records import LATEST, Array, Records, as_text, join, last_rows
from graphmill.store.row_graph import rows_as_graph
from graphmill.store.segments import Segment, by_target
from graphmill.store.sets import EDGE, FEATURES, LABEL, NODE, RELATION, TIME, WEIGHT, EdgeSet, NodeSet
from graphmill.support.errors import InputError


def merged_graph(path: Path, manifest: Manifest) -> Graph:
    """The same graph, and the same digest, however the segments have been compacted."""
    appended = manifest.appended
    assert appended
    segments = [Segment.open(path, file, verify=True) for file in appended.files]
    records = join([segment.records.live(appended.since) for segment in segments], horizon=LATEST)
    if appended.formats:
        return replace(rows_as_graph(records.tables, appended.formats), path=path, digest=manifest.digest())
    graph = as_graph(records, relations=appended.triples, dated=appended.dated, numeric_labels=appended.numeric_labels)
    edges = replace(graph.edges, undirected=appended.undirected)
    return replace(graph, edge_sets={EDGE: edges}, path=path, digest=manifest.digest(), _report=manifest.report)


def verify_appended(path: Path, manifest: Manifest) -> None:
    try:
        for file in manifest.appended.files if manifest.appended else ():
            Segment.open(path, file, verify=True)
    except InputError:
        if (newer := read_manifest(path)) == manifest:
            raise
        verify_appended(path, newer)  # The stream has compacted those files away.


def as_graph(records: Records, *, relations: bool, dated: bool = False, numeric_labels: bool = False) -> Graph:
    """Node numbers are the places in `records.ids`."""
    count = len(records.ids)
    offsets, order = by_target(records.targets, count)
    times = records.edge_times[order]
    edge_columns: dict[str, Column] = {TIME: times.view("datetime64[us]") if dated else times}
    if relations:
        edge_columns[RELATION] = Categories(records.relations[order], as_text(records.relation_names))
    if (records.weights != 1).any():
        edge_columns[WEIGHT] = records.weights[order]
    columns: dict[str, Column] = {}
    splits = {}
    if len(records.features):
        columns[FEATURES] = features = np.zeros((count, records.features.shape[1]), np.float32)
        rows = last_rows(records.feature_nodes, count)
        features[rows >= 0] = records.features[rows[rows >= 0]]
    if len(records.labels):
        codes = np.append(records.labels, np.int32(-1))[last_rows(records.label_nodes, count)]
        columns[LABEL], splits = Categories(codes, as_text(records.label_names)), _splits(records.keys, codes >= 0)
        if numeric_labels:
            columns[LABEL] = np.array([*map(_number, records.label_names.to_pylist()), np.nan], np.float32)[codes]
    nodes = NodeSet(count, as_text(records.ids), columns, splits)
    return Graph({NODE: nodes}, {EDGE: EdgeSet(offsets, records.sources[order], edge_columns)})


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


def _splits(keys: Array, labelled: Array) -> dict[str, Array]:
    """80/10/10 by the id alone, so that a node stays in its split as the graph grows."""
    tenth = keys % 10
    members = {"train": tenth < 8, "valid": tenth == 8, "test": tenth == 9}
    return {name: np.flatnonzero(inside & labelled).astype(np.int32) for name, inside in members.items()}
