"""A published version on a table of examples, or on what its stream took in after it."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.ingest.options import Options
from graphmill.prediction.opening import trained_predictor
from graphmill.runtime.keyed import AdmissionPolicy
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import COMPLETION
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store.records import Records, join
from graphmill.stream.config import DataConfig
from graphmill.stream.executors.evaluate import read_examples
from graphmill.stream.executors.learner import KIND
from graphmill.stream.feeds.reading import SliceReader
from graphmill.stream.feeds.whole_graphs import reader_like
from graphmill.stream.model import ModelState
from graphmill.stream.tasks.runs import RUN
from graphmill.stream.versions import OpenVersion, slice_end
from graphmill.support.errors import InputError

MAX_TRIPLES = 100_000  # that are ranked, by a sample

log = logging.getLogger("graphmill")


def evaluate(version: OpenVersion, examples: Path | None, options: Options) -> dict[str, Any]:
    started, kind = time.monotonic(), version.model.notes.get(KIND)
    if version.task and RUN in version.model.notes:
        figures = _score_search(version, examples, options)
        return _results(version, int(figures.pop("examples")), figures, started)
    trained_predictor(version)  # One that has learned nothing is refused.
    if kind not in ("kge", "gnn"):
        raise InputError(f"{version.folder}: publishes only your own tables, which have no metric. Try `report`.")
    history = version.segments(later_too=examples is None)
    records = _later(version, history) if examples is None else _of_file(version, examples, options)
    if not (count := len(records.sources) if kind == "kge" else len(np.unique(records.label_nodes))):
        what = "triples" if kind == "kge" else "labels"
        if examples is not None:
            raise InputError(f"{examples}: has no {what}. Give some.")
        raise InputError(
            f"{version.folder}: has no {what} that came after version {version.model.version}. Give an earlier "
            "--version, or --examples."
        )
    model = ModelState(AdmissionPolicy(), 0)
    model.restore(version.folder, version.ledger.checkpoints, version.entry.checkpoint)
    if kind == "kge":
        from graphmill.stream.executors.kge import rank_triples

        figures, count = rank_triples(records, model, Ranks(), MAX_TRIPLES, None, 0), min(count, MAX_TRIPLES)
    else:
        from graphmill.stream.executors.gnn import score_labels, stream_model

        labelled = np.unique(records.label_nodes)
        if examples and (
            seen := history.labels_of(records.ids.take(labelled), records.keys[labelled]).astype(bool).sum()
        ):
            log.warning(f"{examples}: the stream has learned a label of {seen:,} of its {count:,} nodes")
        figures = score_labels(records, stream_model(model, history), Ranks(), None, 0, dated=examples is None)
    return _results(version, count, figures, started)


def _score_search(version: OpenVersion, examples: Path | None, options: Options) -> dict[str, float]:
    from graphmill.stream.tasks.base import StreamTask, Unseen

    task, ledger = StreamTask.of(version.model, version.segments(later_too=True)), version.ledger
    most = MAX_TRIPLES if version.task == COMPLETION else None
    unseen = Unseen(task.until, max(task.until, slice_end(ledger, ledger.versions[-1])), most, 0)
    if examples and task.history.formats:
        reader = reader_like(ledger, DataConfig(path=str(examples), kind="edges", encoding=options.encoding))
        unseen = replace(unseen, file=reader.read_examples(examples), formats=reader.formats)
    elif examples:
        unseen = replace(unseen, file=_of_file(version, examples, options))
    if not (figures := task.score(unseen)):
        raise InputError(
            f"{examples}: has nothing new to score. Give rows that the stream has not learned."
            if examples
            else f"{version.folder}: has no examples that came after version {version.model.version}. Give an earlier "
            "--version, or --examples."
        )
    return figures


def _results(version: OpenVersion, count: int, figures: dict[str, float], started: float) -> dict[str, Any]:
    return {
        "run": str(version.folder),
        "version": version.model.version,
        "label": version.model.label,
        "examples": {"test": count},
        **{f"test_{name}": value for name, value in figures.items()},
        "eval_seconds": time.monotonic() - started,
    }


def _later(version: OpenVersion, history: SegmentReader) -> Records:
    start, parts = max(history.since, slice_end(version.ledger, version.entry)), []
    for records in (segment.records for segment in history.segments):
        edges, labels = (slice(times.searchsorted(start), None) for times in (records.edge_times, records.label_times))
        parts.append(
            records.select(edges=edges) if version.model.notes[KIND] == "kge" else records.select(labels=labels)
        )
    return join(parts)


def _of_file(version: OpenVersion, path: Path, options: Options) -> Records:
    kind, notes = "kge" if version.task else version.model.notes[KIND], version.model.notes
    data = DataConfig(
        path=str(path),
        kind="triples" if kind == "kge" else "edges",
        encoding=options.encoding,
        label_kind=None if kind == "kge" else "numbers" if "target" in notes else "classes",
        feature_columns=[],
        categorical=[],
    )
    return read_examples(SliceReader(data, reading=version.ledger.cursor.reading), path, kind)
