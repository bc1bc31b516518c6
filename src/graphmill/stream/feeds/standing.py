"""The files that a stream of tables reads at each start: a replayed table, a schema's files, its nodes and labels."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from graphmill.runtime.run_folder import AUTO, RunFolder
from graphmill.sources.segment_rows import SegmentRows
from graphmill.store import NODE
from graphmill.store.manifest import TableFormats
from graphmill.store.records import Array, Records, join
from graphmill.store.row_tables import (
    ARRIVAL,
    ID,
    KEY,
    KNOWN,
    LABEL_TEXT,
    LABELS_OF,
    LATEST,
    UNDATED,
    numbers,
    with_column,
)
from graphmill.stream.config import EARLIER, Config, is_schema
from graphmill.stream.feeds.growing import until_written
from graphmill.stream.feeds.remote import Location
from graphmill.stream.feeds.rows import RowReader


def read_standing(config: Config, reader: RowReader, replayed: bool) -> tuple[Records | None, Records | None]:
    """The rows that come at their own times, in that order; and the catalogue, which has none."""
    data, parts = config.data, list[Records]()
    with ExitStack() as stack:

        def local(written: str | Path | None) -> Path | None:
            if written is None:
                return None
            location = Location(
                config.locate(written) if isinstance(written, str) else str(written), data.storage_options
            )
            for waiting in until_written(location, config.settle, location.poll(config.poll)):
                time.sleep(waiting.seconds)
            return stack.enter_context(location.local([""]))[0]

        for name, source in reader.sources.items():
            if source.file and (replayed or source.file.exists()) and (path := local(source.file)):
                needs_times = source.format.timed and source.format.kind == "edges"
                parts.append(reader.read_table(path, name, needs_times, local(source.features)))
        if path := local(data.nodes):
            parts.append(reader.read_table(path, NODE, features=local(data.features)))
        elif data.features:
            raise config.file.fault(("data", "features"), "needs a table of `nodes` beside it. Give one.")
        if replayed and not is_schema(data.path) and (path := local(data.path)):
            parts.append(reader.read_table(path, None, timed=True))
        if path := local(data.labels):
            parts.append(reader.read_labels(path, timed=True))
    tables, formats = dict(join(parts).tables), reader.formats
    _date_by_parents(tables, formats)
    if replayed:
        _date_labels(tables, formats, lambda times: _ends_of_slices(config, times))
    timed, catalogue, parents = {}, {}, {kind for one in formats.tables.values() for kind in one.references.values()}
    for name, table in tables.items():
        arrival = numbers(table, ARRIVAL)
        if name in parents and config.start is not None and data.history is None:  # Later rows refer to these.
            arrival = np.where(arrival == UNDATED, UNDATED, np.maximum(arrival, config.interval.start(config.start)))
        order = np.argsort(arrival, kind="stable")
        table, undated = with_column(table, ARRIVAL, arrival).take(order), np.count_nonzero(arrival == UNDATED)
        catalogue[name], timed[name] = table.slice(0, undated), table.slice(undated)
    timed_rows, undated_rows = (join([Records(tables=one)]) for one in (timed, catalogue))
    return timed_rows if timed_rows.tables else None, undated_rows if undated_rows.tables else None


def with_examples(config: Config, reader: RowReader, history: Records) -> Records:
    """If the stream's run learned from a file of examples, those are its first labels, and later ones are like them."""
    from graphmill.training.auto.files import AutoFolder

    if config.run is None or config.data.history == EARLIER or RunFolder(config.run).read_record().task != AUTO:
        return history
    question = (folder := AutoFolder(config.run)).finished()[1].question
    if question.origin != "examples":
        return history
    name, delay = question.subject.name, config.label_delay or round((question.label_delay or 0) * reader.formats.ticks)
    own = replace(reader.formats.tables[name], label_kind=None, labels=None)
    reader.formats = replace(reader.formats, tables=reader.formats.tables | {name: own}, examples_delay=0)
    examples = reader.read_labels(folder.examples, name)
    reader.formats = replace(reader.formats, examples_delay=delay)
    return join([history, examples])


def missing_rows(catalogue: Records, stored: SegmentRows) -> Records:
    """Those that the store lacks: by their ids, or else by their number."""
    tables = {}
    for name, table in catalogue.tables.items():
        if ID in table.column_names:
            keys = numbers(table, KEY + ID)
            tables[name] = table.filter(~np.isin(keys, stored.keys(name, ID, stored.find(name, ID, np.unique(keys)))))
        else:
            tables[name] = table.slice(stored.count(name))
    return join([Records(tables=tables)])


def _referred(tables: dict[str, pa.Table], name: str, column: str, parent: str) -> Array:
    return np.asarray(pc.index_in(tables[name][column], tables[parent][ID].combine_chunks()).fill_null(-1))


def _date_by_parents(tables: dict[str, pa.Table], formats: TableFormats) -> None:
    """A database's row without a time arrives with the last of those that it refers to."""
    undated = {name: numbers(table, ARRIVAL) == UNDATED for name, table in tables.items()}
    links = [
        (name, parent, _referred(tables, name, column, parent))
        for name, format in formats.tables.items()
        if format.kind == "rows" and format.timed and name in tables and undated[name].any()
        for column, parent in format.references.items()
        if parent in tables
    ]
    for _ in {name for name, *_ in links}:
        for name, parent, referred in links:
            own, theirs = numbers(tables[name], ARRIVAL), np.append(numbers(tables[parent], ARRIVAL), UNDATED)
            tables[name] = with_column(
                tables[name], ARRIVAL, np.where(undated[name], np.maximum(own, theirs[referred]), own)
            )


def _date_labels(tables: dict[str, pa.Table], formats: TableFormats, slice_end: Callable[[Array], Array]) -> None:
    """In a replay, the label of a node without a time comes with the slice that first names the node."""
    for name, table in list(tables.items()):
        if name in formats.tables and LABEL_TEXT in table.column_names and not formats.tables[name].timed:
            if formats.tables[name].kind == "edges" or ID not in table.column_names:
                continue
            first = np.full(len(table) + 1, LATEST)
            for child, format in formats.tables.items():
                for column in (key for key, kind in format.references.items() if kind == name and child in tables):
                    arrival = numbers(tables[child], ARRIVAL)
                    np.minimum.at(
                        first, _referred(tables, child, column, name), np.where(arrival == UNDATED, LATEST, arrival)
                    )
            first, known = first[:-1], numbers(table, KNOWN)
            kept = np.flatnonzero(((first < LATEST) | (known != UNDATED)) & np.asarray(table[LABEL_TEXT].is_valid()))
            known = np.where(known[kept] == UNDATED, slice_end(first[kept]), known[kept])
            labels = table.select([ID, KEY + ID, LABEL_TEXT]).take(kept)
            labels = with_column(with_column(labels, ARRIVAL, known), KNOWN, known)
            earlier = Records(tables={key: tables[key] for key in tables.keys() & {LABELS_OF + name}})
            tables |= join([Records(tables={LABELS_OF + name: labels}), earlier]).tables
            tables[name] = table.drop_columns([LABEL_TEXT, KNOWN])


def _ends_of_slices(config: Config, times: Array) -> Array:
    indices, places = np.unique(config.interval.indices(np.minimum(times, 2**60)), return_inverse=True)
    return np.array([config.interval.start(index + 1) - 1 for index in indices.tolist()], np.int64)[places]
