"""What the `gnn` executor fits besides its weights: the scaling, the columns to leave out, and the target.

Each is fitted on what has arrived, and again whenever that has doubled: a first slice may be tiny.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator

import numpy as np

from graphmill.ingest.fields import Category, Number
from graphmill.ingest.leaks import LabelSample
from graphmill.ingest.moments import SAMPLE_FLOATS, fit_moments
from graphmill.models.gnn.stream_model import in_order
from graphmill.store import Categories, Text
from graphmill.store.records import LATEST, Array
from graphmill.stream.executors.base import Context, Slice
from graphmill.stream.ledger import FeatureSchema
from graphmill.tasks.targets import positive_class

AUTO = "auto"  # as a scaling: `standard`, but for sparse columns of handy sizes, such as words

_SPARSE, _FULL = 0.25, 0.9  # the share of values other than 0: in a sparse table, and in a dense column of one
_HANDY = 0.01, 30
_SAMPLE_LABELS = 5000
_SETTLED_LABELS = 1000  # From so many on, what the outputs mean no longer changes.
_MAJORITY = 0.65
_SAMPLE = 3  # A stream of draws

log = logging.getLogger("graphmill")


def count_arrivals(slice: Slice, context: Context) -> None:
    arrived = context.model.state.setdefault("arrived", {"features": 0, "labels": 0})
    arrived["features"] += len(slice.records.features)
    arrived["labels"] += len(slice.records.labels)


def refit(slice: Slice, context: Context) -> None:
    model = context.model
    arrived, fitted = model.state["arrived"], model.state.setdefault("fitted", {})
    due = {name for name, count in arrived.items() if name not in fitted or 0 < count >= 2 * fitted[name]}
    if "features" in due and model.notes["features"] and model.notes["scaling"] in (AUTO, "standard"):
        _fit_scaling(context)
    undecided = len(model.notes["classes"]) == 2 and "positive" not in model.notes
    if due or undecided:
        older = context.history.sample("labels", _SAMPLE_LABELS, context.key(_SAMPLE), LATEST)
        labels, times = context.history.dated_labels(older.ids, older.keys)
        _fit_target(labels.tolist(), context, is_young=fitted.get("labels", 0) < _SETTLED_LABELS)
        if due and slice.schema and model.notes["features"] and context.config.data.feature_columns is None:
            times = times if model.notes["as_of"] != "end" else np.full_like(times, LATEST)
            features, filled = context.history.features_at(older.ids, older.keys, times)
            _leave_out_leaks(features[filled], labels[filled].tolist(), slice.schema, context)
    fitted |= {name: arrived[name] for name in due}


def _fit_scaling(context: Context) -> None:
    model = context.model
    rows = context.history.sample_features(max(256, SAMPLE_FLOATS // model.notes["features"]))
    low, high, centre, spread = fit_moments(rows)
    if model.notes["scaling"] == AUTO:
        filled = np.count_nonzero(rows, axis=0)
        size = np.sqrt(np.square(rows, dtype=np.float64).sum(0) / np.maximum(filled, 1))
        alone = (filled < _FULL * len(rows)) & (size <= _HANDY[1])
        if filled.sum() < _SPARSE * rows.size and size[alone].max(initial=0) >= _HANDY[0]:
            low, high = (
                np.where(alone, np.minimum(low, -_HANDY[1]), low),
                np.where(alone, np.maximum(high, _HANDY[1]), high),
            )
            centre, spread = np.where(alone, 0, centre), np.where(alone, 1, spread)
    largest, moments = np.finfo(np.float32).max, {"low": low, "high": high, "centre": centre, "spread": spread}
    model.weights |= {name: values.clip(-largest, largest).astype(np.float32) for name, values in moments.items()}


def _fit_target(labels: list[str], context: Context, is_young: bool) -> None:
    notes = context.model.notes
    if "target" in notes:
        if is_young:
            moments = fit_moments(np.array(labels, np.float64)[:, None])
            notes["target"] = [float(moments.centre[0]), float(moments.spread[0])]
    elif len(classes := in_order(notes["classes"])) == 2:
        counts, before = Counter(labels), notes.get("positive")
        if before is None or (is_young and counts[before] > _MAJORITY * len(labels)):
            notes["positive"] = classes[positive_class(classes, [counts[name] for name in classes])]


def _leave_out_leaks(features: Array, labels: list[str], schema: FeatureSchema, context: Context) -> None:
    """The reader has judged the first table. But that may have been small, or have had its labels elsewhere."""
    notes, named = context.model.notes, context.config.data.categorical
    named = [*map(str, named)] if isinstance(named, list) else [name.strip() for name in str(named or "").split(",")]
    fields = {one[0]: one[1:] for one in _columns(features, schema) if one[0] not in named}
    if not (fields and labels):
        return
    if "target" in notes:
        sample = LabelSample(np.array(labels, np.float32), None, len(fields))
    else:
        names, codes = np.unique(labels, return_inverse=True)
        sample = LabelSample(Categories(codes.astype(np.int32), Text.of(names.tolist())), None, len(fields))
    columns = {name: (values[sample.rows], numeric) for name, (_, values, numeric) in fields.items()}
    for name, reason in sample.leaks(columns, alone=len(fields) == 1).items():
        if fields[name][0][0] not in notes.setdefault("left_out", []):
            notes["left_out"] = sorted([*notes["left_out"], *fields[name][0]])
            log.warning(f"the column {name!r} {reason}, so it is no feature. `data.feature_columns` takes it")


def _columns(features: Array, schema: FeatureSchema) -> Iterator[tuple[str, range, Array, bool]]:
    """Each column of the table: its features, its values with NaN for a gap, and whether they are numbers."""
    for start, field in schema.encoding.places() if schema.encoding else ():
        own, places = features[:, start : start + field.width], range(start, start + field.width)
        if isinstance(field, Number):
            values = own[:, 0].astype(np.float64) * field.spread + field.centre
            yield field.name, places, np.where(own[:, 1:].any(1), np.nan, values), True
        elif isinstance(field, Category) and field.values:
            codes = np.array([*(at if text else np.nan for at, text in enumerate(field.values)), -1])
            yield field.name, places, codes[np.where(own.any(1), own.argmax(1), -1)], False
