"""The executor `evaluate`: how well the model does on a slice that it has not learned yet, or on a fixed table."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from graphmill.store.records import ALL, Records, join
from graphmill.stream.config import Config
from graphmill.stream.config_file import Key
from graphmill.stream.executors.base import Context, Executor, Slice
from graphmill.stream.executors.baselines import constant, recurrence
from graphmill.stream.executors.learner import KIND, TRAINED
from graphmill.stream.feeds.arrivals import HISTORY
from graphmill.stream.feeds.reading import SliceReader
from graphmill.stream.feeds.remote import Location
from graphmill.stream.feeds.whole_graphs import row_reader
from graphmill.stream.ledger import InputSchema
from graphmill.support.progress import quietly
from graphmill.tasks.triples import sample

_SAMPLE = 1  # A stream of draws
_Count = Annotated[int, Meta(ge=1, le=2**53)] | Literal["all"]


class _Options(Struct):
    data: str | None = None
    examples: _Count = 10_000
    candidates: _Count = 20_000


class Evaluate(Executor):
    def __init__(self, config: Config, options: dict[str, Any], key: Key) -> None:
        self._options, self._config, self._key = config.file.convert(options, _Options, key), config, key
        self._fixed: Records | None = None
        self._read_as: object = None

    @property
    def scores_slices(self) -> bool:
        return not self._options.data

    @staticmethod
    def keys() -> tuple[str, ...]:
        return _Options.__struct_fields__

    def start(self, context: Context) -> None:
        config, kind = self._config, context.model.notes.get(KIND)
        if kind not in ("kge", "gnn", "train"):
            raise config.file.fault(self._key, "has no model to evaluate. Add a `train`, `kge` or `gnn` executor.")
        if not config.by_table:
            self._read_fixed("gnn" if kind == "gnn" else "kge", None)

    def _read_fixed(self, kind: str, reading: InputSchema | None) -> None:
        """With its ids and labels spelled as the stream's are."""
        config = self._config
        like = reading and (reading.ids, reading.numeric_labels or reading.labels, reading.unlabelled)
        if self._options.data and (self._fixed is None or like != self._read_as):
            reader = SliceReader(replace(config.data, feature_columns=[], categorical=[]), reading=reading)
            with Location(config.locate(self._options.data), config.data.storage_options).local([""]) as [path]:
                self._fixed, self._read_as = read_examples(reader, path, kind), like
            if not len(self._fixed.sources if kind == "kge" else self._fixed.labels):
                wanted = "edges" if kind == "kge" else "labels"
                raise config.file.fault((*self._key, "data"), f"{self._options.data} has no {wanted}. Give some.")

    def run(self, slice: Slice, context: Context) -> dict[str, float]:
        model = context.model
        if not model.state.get(TRAINED) or (slice.label == HISTORY and not self._fixed):
            return {}
        if self._config.searches:
            return self._score_search(slice, context)
        self._read_fixed(model.notes[KIND], slice.reading)
        examples, candidates = (None if n == "all" else n for n in (self._options.examples, self._options.candidates))
        # A fixed table meets the same samples each time, so that its figures differ by the model alone.
        records, seed = (self._fixed, self._config.written.seed) if self._fixed else (slice.records, context.seed)
        if model.notes[KIND] == "kge":
            from graphmill.stream.executors.kge import rank_triples

            if not (figures := rank_triples(records, model, context.ranks, examples, candidates, seed)):
                return {}
            chosen = sample(len(records.sources), examples, seed, 0)
            asked = records.select(edges=ALL if chosen is None else chosen)
            return figures | recurrence(asked, context.history, context.slice_start, int(figures["candidates"]))
        from graphmill.stream.executors.gnn import score_labels, stream_model

        if context.numeric_labels != ("target" in model.notes):
            return {}  # The labels have just proved to be of the other kind, and the model begins again.
        network = stream_model(model, context.history)
        if not (figures := score_labels(records, network, context.ranks, examples, seed, dated=not self._fixed)):
            return {}
        labels, before = records.label_names.take(records.labels).to_pylist(), context.slice_start
        return figures | constant(labels, context.history, before, context.key(_SAMPLE), context.numeric_labels)

    def _score_search(self, slice: Slice, context: Context) -> dict[str, float]:
        from graphmill.stream.tasks.base import StreamTask, Unseen

        if context.ranks.rank:
            return {}
        config, task = self._config, StreamTask.of(context.model, context.history)
        most, candidates = (None if n == "all" else n for n in (self._options.examples, self._options.candidates))
        stop = config.interval.start(slice.index + 1)
        if not self._options.data:
            return task.score(Unseen(task.until, stop, most, context.seed, candidates=candidates))
        with Location(config.locate(self._options.data), config.data.storage_options).local([""]) as [path]:
            if config.by_table:
                reader = row_reader(config, slice.reading)
                with quietly():
                    rows, formats = reader.read_examples(path), reader.formats
            else:
                self._read_fixed("kge", slice.reading)
                rows, formats = self._fixed or Records(), None
        return task.score(Unseen(task.until, stop, most, config.written.seed, rows, formats, candidates))


def read_examples(reader: SliceReader, path: Path, kind: str) -> Records:
    return join([reader.read_edges(path) if kind == "kge" else reader.read_nodes(path, None)])
