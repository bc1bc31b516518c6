"""Tables of examples: `id`, and optionally `time`, `label` and `split`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from graphmill.ingest.dates import as_floats
from graphmill.ingest.labels import Labels, known, take_labels
from graphmill.ingest.options import Options
from graphmill.ingest.splits import SPLITS
from graphmill.ingest.table_labels import LabelReader, split_codes, split_columns
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.table import ID_NAMES, LABEL_NAMES, id_names, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.workspace import Workspace
from graphmill.kernels.cpu.jit import Array
from graphmill.questions.base import Labelled, log
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.ids import IdIndex, ids_of, subject_ids
from graphmill.store import Categories, Graph
from graphmill.store.columns import names_to_arrow
from graphmill.store.database import database_of
from graphmill.store.times import time_columns
from graphmill.support.errors import InputError

_TIME_NAMES = ("time", "timestamp", "date", "datetime", "asof", "at", "cutoff")
_LABEL_NAMES = (*LABEL_NAMES, "target", "y")


class ExampleFile(NamedTuple):
    """In the file's order."""

    examples: ExampleRows
    labels: Labels | None
    split: Array | None

    def labelled(self, path: Path) -> Labelled:
        if self.labels is None:
            raise InputError(f"{path}: has no column of labels. Call it `label`.")
        split = np.full(len(self.examples), -1, np.int8) if self.split is None else self.split
        rows = np.flatnonzero(known(self.labels))
        if not len(rows):
            raise InputError(f"{path}: every label is blank. Fill some in.")
        return Labelled(self.examples.take(rows), take_labels(self.labels, rows), split[rows])


def read_examples(
    path: Path, graph: Graph, kind: str, options: Options, *, with_labels: bool = True, skip_unknown: bool = False
) -> ExampleFile:
    """With `skip_unknown`, an id that the store lacks gets the row -1."""
    schema = database_of(graph).get(kind)
    own = (*([schema.id] if schema and schema.id else []), *id_names(kind, kind.removesuffix("s")))
    options = replace(options, expected=(*own, *ID_NAMES, *_TIME_NAMES, *_LABEL_NAMES))
    with Workspace() as workspace:
        table = open_table(path, "nodes", options, workspace)
        if table.sample is None:
            raise InputError(f"{path}: has no rows. Give an example in each.")
        at, when, label, splits = _columns(table, own, with_labels)
        index, labels = IdIndex(ids_of(graph.node_sets[kind]), kind), LabelReader(table, label, options)
        clock = None if when is None else TimeColumn(table, when, options.time_format)
        dated = [times.dtype.kind == "M" for times in time_columns(graph)]

        def convert(batch: RowBatch) -> tuple[RowBatch, Array, Array, Array]:
            rows = index.find(texts := values.texts(batch, at))
            if (rows < 0).any() and not skip_unknown:
                raise batch.fault(row := int(rows.argmin()), at, index.unknown(texts[row].as_py()))
            times = clock.read(batch, required=True) if clock else np.empty(0)
            if when is not None and dated and (times.dtype.kind == "M") != dated[0]:
                wanted = "dates, such as 2024-12-31" if dated[0] else "numbers"
                raise batch.fault(0, when, f"the store's times are {wanted}. Write these the same way.")
            return batch, rows, as_floats(times), split_codes(batch, splits) if splits else np.empty(0, np.int8)

        parts = []
        for batch, *arrays in table.read([at, *([] if when is None else [when]), *label, *splits], convert):
            labels.add(batch)
            parts.append(arrays)
        rows, times, split = map(np.concatenate, zip(*parts, strict=True))
        return ExampleFile(
            ExampleRows(rows, None if when is None else times), labels.finish(), split if splits else None
        )


def _columns(
    table: TableReader, own: tuple[str, ...], with_labels: bool
) -> tuple[int, int | None, list[int], list[int]]:
    """Those of the id, the time, the label and the split. One that is left over is taken for the label."""
    at = table.choose(None, "--examples", [*ID_NAMES, *map(plain, own)]) if table.named else None
    if at is None:
        raise InputError(f"{table.path}: has no column of ids. Give it a header, such as id,time,label.")
    when = table.choose(None, "--examples", _TIME_NAMES, [at])
    splits = split_columns(table, None, "--examples")
    label = table.choose(None, "--examples", _LABEL_NAMES, [at, when])
    others = [
        one
        for one in range(len(table.names))
        if one not in (at, when, label, *splits) and not table.is_row_counter(one)
    ]
    assert table.sample is not None
    dates = [one for one in others if when is None and TimeColumn(table, one, None).holds_dates(table.sample)]
    if len(dates) > 1:
        raise InputError(f"{table.path}: has {len(dates)} columns of dates. Call that of the examples `time`.")
    when, others = next(iter(dates), when), [one for one in others if one not in dates]
    if label is None and len(others) == 1 and with_labels:
        label = others.pop()
        log.info(f"{table.path}: the labels are in {table.describe(label)}")
    if others and with_labels:
        if when is None:  # It may be the time, and without that the examples would see everything.
            raise InputError(
                f"{table.path}: has no column `time`, and {table.describe(others[0])} has no use. Call it `time` if it "
                "says when the labels hold, or else remove it."
            )
        log.info(
            f"{table.path}: {', '.join(map(table.describe, others[:5]))} is not used; features come from the store"
        )
    return at, when, [label] if with_labels and label is not None else [], splits if with_labels else []


def times_to_arrow(times: Array, dated: bool) -> pa.Array:
    if dated:
        return pa.array(times.astype(np.int64), pa.timestamp("us"))
    return pa.array(
        times.astype(np.int64) if (times == times.round()).all() and (np.abs(times) < 2**62).all() else times
    )


def example_columns(graph: Graph, subject: Subject, made: Labelled, dated: bool) -> dict[str, pa.Array]:
    """As `read_examples` takes them."""
    columns, labels = {"id": subject_ids(graph, subject, made.examples.rows)}, made.labels
    if made.examples.times is not None:
        columns["time"] = times_to_arrow(made.examples.times, dated)
    if not isinstance(labels, Categories):
        columns["label"] = pa.array(labels)
    elif labels.codes.ndim == 1:
        columns["label"] = names_to_arrow(labels.names).take(labels.codes)
    else:
        offsets = np.concatenate([[0], np.cumsum((labels.codes == 1).sum(1))]).astype(np.int32)
        columns["label"] = pa.ListArray.from_arrays(
            offsets, names_to_arrow(labels.names).take(np.nonzero(labels.codes == 1)[1])
        )
    return columns | {"split": pa.array([*SPLITS, ""]).take(np.where(made.split < 0, len(SPLITS), made.split))}
