"""A run of `graphmill train`, asked by id and time."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from graphmill.features.tables import SOURCE, TARGET
from graphmill.ingest.options import Options
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.base import Predictor, run_version
from graphmill.prediction.id_tables import IdTable, StoredTable
from graphmill.questions.files import read_examples, times_to_arrow
from graphmill.questions.own_labels import at_own_times, own_rows
from graphmill.questions.staleness import present
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder
from graphmill.sources.durations import format_time, parse_time
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.ids import IdIndex, ids_of, subject_ids
from graphmill.sources.opening import hold_to_read, open_graph
from graphmill.store import Graph, Text
from graphmill.store.records import as_text
from graphmill.support.errors import InputError, suggest
from graphmill.support.progress import quietly
from graphmill.training.auto.files import AutoFolder
from graphmill.training.auto.model import RunModel

if TYPE_CHECKING:
    from graphmill.prediction.gnn.run_predictor import RunPredictor

_PIECE_EXAMPLES = 1 << 18

log = logging.getLogger("graphmill")


class AutoPredictor(Predictor):
    def __init__(
        self,
        run: str | Path,
        store: str | Path | Graph | None = None,
        memory: int | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """`store` is the run's own if it has moved, or a newer one of the same tables. `ranks` divide the work."""
        self.folder = AutoFolder(Path(run))
        self.record, self.search = self.folder.finished()
        store = store or str(self.folder.open_store(self.record.store).path)
        self.graph = store if isinstance(store, Graph) else hold_to_read(open_graph(store, None), ranks)
        self.is_own_store = self.graph.digest == self.record.store.digest
        self.model = RunModel(self.folder, self.search, self.record.model, self.graph, memory, ranks)
        self.question, self.subject, self.target = self.search.question, self.search.question.subject, self.model.target

    @property
    def version(self) -> str:
        return run_version(self.folder.read_model(), f"{self.graph.digest} {self.record.model} {self.record.settings}")

    @property
    def summary(self) -> str:
        return f"{self.target.kind} {self.record.results['model']} for {self.subject.name}"

    @cached_property
    def tables(self) -> Mapping[str, IdTable]:
        """It has no embeddings of its own."""
        return {self.subject.name: StoredTable(self.index, np.empty((len(self.index.ids), 0), np.float32))}

    @cached_property
    def index(self) -> IdIndex:
        """Its numbers are positions in `indexed`."""
        if self.subject.kind == "node":
            return IdIndex(ids_of(self.graph.node_sets[self.subject.name]), self.subject.name)
        ids = subject_ids(self.graph, self.subject, self.rows)
        names: Text | Array = as_text(ids) if pa.types.is_large_string(ids.type) else ids.to_numpy()
        return IdIndex(names, "edge")

    @cached_property
    def rows(self) -> Array:
        """Every node, or every edge that the user gave."""
        return own_rows(self.graph, self.question)

    @cached_property
    def indexed(self) -> Array:
        """The row of each different id. Of edges that share an id, it stands for the first."""
        if self.subject.kind == "node":
            return self.rows
        return np.asarray(self.rows[np.unique(self.index.find(self.index.ids), return_index=True)[1]])

    @property
    def takes_times(self) -> bool:
        return self.question.timed and self.subject.kind == "node" and not self.subject.strict

    @property
    def kept_networks(self) -> list[str]:
        return [name for name in self.record.results["members"] if self.search.trial(name).kind == "network"]

    def network_predictor(self, name: str) -> RunPredictor:
        """One network alone, on the same store."""
        from graphmill.prediction.gnn.run_predictor import RunPredictor

        with quietly():
            return RunPredictor.on_graph(RunFolder(self.folder.final(self.search, name)), self.graph, self.model.memory)

    @cached_property
    def end(self) -> float:
        return present(self.model.tables, self.question)

    @property
    def just_after(self) -> float:
        """The first time at which a row is later than all of the store's, and than all its labels."""
        assert self.model.tables.span
        last = max(self.model.tables.span[1], self._last_label)
        return last + 1 if self.question.dated else float(np.nextafter(last, np.inf))

    @cached_property
    def _last_label(self) -> float:
        """When a stream's latest label became known. That is often at its slice's end, after all the rows."""
        made = None if self.question.label_delay is None else self.model.labelled
        return -np.inf if not made or made.arrived is None else float(np.fmax.reduce(made.arrived, initial=-np.inf))

    def predictions(self, ids: Iterable[object], at: object = None) -> pa.Table:
        examples = self.examples_of(self.indexed[self.index.numbers(ids)], at)
        return self.table_of(examples, with_time=at is not None)

    def examples_of(self, rows: Array | None, at: object = None, flag: str = "--at") -> ExampleRows:
        """At their own times if they have such, else at the data's end. Without `rows`, all that are asked about."""
        question, tables = self.question, self.model.tables
        if at is None and (question.origin == "labels" or not question.timed):
            rows = self.rows if rows is None else rows
            own = at_own_times(self.graph, question, rows) if question.origin == "labels" else ExampleRows(rows)
            if own.times is None or not tables.span or self._last_label < tables.span[1]:
                return own
            return ExampleRows(rows, np.where(np.isfinite(own.times), own.times, self.just_after))
        self._check_times(flag)
        time = self.end if at is None else parse_time(at, flag, question.dated)
        if rows is None and question.aggregate:
            from graphmill.questions.future import FutureLabels

            rows = FutureLabels(tables, self.subject, question.aggregate).eligible(self.seen_time(time))
        elif rows is None:
            rows = self.rows[tables[self.subject.name].times(self.rows) <= time]
        return ExampleRows(rows, np.full(len(rows), time))

    def seen_time(self, time: float) -> float:
        seen = self.model.seen(ExampleRows(np.zeros(1, np.int64), np.array([time]))).times
        return time if seen is None else float(seen[0])

    def examples_in(self, path: Path, options: Options) -> tuple[ExampleRows, bool]:
        """And whether the file gave their times."""
        if self.subject.kind == "edge":
            raise InputError("--examples: an edge is predicted at its own time. List some with --ids, or leave it out.")
        examples = read_examples(path, self.graph, self.subject.name, options, with_labels=False).examples
        if examples.times is None:
            return self.examples_of(examples.rows), False
        self._check_times(f"{path}, with times")
        return examples, True

    def examples_of_split(self, name: str) -> ExampleRows:
        splits = {} if (made := self.model.labelled) is None else made.splits
        if made is None or name not in splits:
            raise InputError(f"{self.graph.name}: has no split {name!r}. {suggest(name, splits)}")
        return made.examples.take(splits[name])

    def table_of(self, examples: ExampleRows, with_time: bool = False, logits: Array | None = None) -> pa.Table:
        """With `logits`, the model is not asked again."""
        columns = {"id": subject_ids(self.graph, self.subject, examples.rows)}
        if with_time and examples.times is not None:
            columns["time"] = times_to_arrow(examples.times, self.question.dated)
        edges = self.model.tables[self.subject.name]
        for end in (SOURCE, TARGET) if self.subject.kind == "edge" else ():
            columns[end] = subject_ids(
                self.graph, Subject("node", edges.references[end]), edges.referred(end, examples.rows)
            )
        return pa.table(columns | self.target.predictions(self.model.logits(examples) if logits is None else logits))

    def pieces(self, examples: ExampleRows, with_time: bool) -> Iterator[pa.Table]:
        """There is at least one."""
        if examples.times is not None and (lags := self.model.seen(examples).lags) is not None and lags.any():
            last = format_time(self.end, self.question.dated)
            log.warning(
                f"{np.count_nonzero(lags):,} examples lie long after any row, and see the data as it last stood "
                f"(it ends at {last})"
            )
        for start in range(0, max(1, len(examples)), _PIECE_EXAMPLES):
            yield self.table_of(examples.take(slice(start, start + _PIECE_EXAMPLES)), with_time)

    def _check_times(self, what: str) -> None:
        if self.subject.kind == "edge" or self.subject.strict:
            raise InputError(f"{what}: each of the run's examples is judged at its own time. Leave the time out.")
        if not self.question.timed:
            raise InputError(f"{what}: the run was trained on examples without times. Leave the time out.")
