"""Trees on graph features, and networks, on a stream: for labels of nodes, rows and edges, or a question's answers.

Features follow from the rows alone, so a delta need not carry them. `aggregates` keeps what makes them quick to read.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.features.tables import Tables
from graphmill.ingest.dates import as_floats
from graphmill.ingest.encoding import Encodings, store_encodings
from graphmill.ingest.leaks import LabelSample
from graphmill.ingest.recoding import with_encodings, without_columns
from graphmill.ingest.splits import SPLITS, split_in_order
from graphmill.kernels.cpu.jit import Array
from graphmill.questions.base import Labelled
from graphmill.runtime.result_files import TableFile
from graphmill.runtime.run_folder import TRIALS, RunRecord
from graphmill.sources.examples import ExampleRows
from graphmill.sources.ids import IdIndex, ids_of
from graphmill.sources.segment_rows import SegmentRows
from graphmill.store import LABEL, TIME, Graph
from graphmill.store.row_columns import labels_of
from graphmill.store.row_tables import ID, KNOWN, LABEL_TEXT, LABELS_OF, SEPARATOR, numbers
from graphmill.store.sets import AS_OF, LABEL_TIME, NodeSet
from graphmill.store.tensors import Arrays
from graphmill.stream.tasks.base import FITTED_UNTIL, StreamTask, Unseen, saved, with_baselines
from graphmill.stream.tasks.new_examples import NewExamples
from graphmill.stream.tasks.runs import RUN, of_trials, pack_run, run_digest
from graphmill.support.folders import ScratchFolder
from graphmill.tasks.targets import Target
from graphmill.training.auto.files import CONSTANT, NO_GRAPH, AutoFolder, Search
from graphmill.training.auto.model import RunModel, standardised
from graphmill.training.auto.problem import Fit, Problem
from graphmill.training.auto.train import train_best
from graphmill.training.refits import StreamRefit

if TYPE_CHECKING:
    from graphmill.stream.executors.base import Context, Slice
    from graphmill.stream.executors.train import TrainSearch

_VALIDATED = 0.15
_VALIDATED_IN_TIME = 0.03, 0.67  # Rows of one time stay together, so their share varies.
_SLOWER = 0.1  # A network's rate on a slice, against that of its training.
_REPLAY = 0  # A stream of draws
_SEARCH = "search"  # in the notes: the digest of the run before its networks went on learning


log = logging.getLogger("graphmill")


class LabelTask(StreamTask):
    @property
    def found(self) -> Search:
        return self.run.once("search", lambda: Search.of(self.run.record))

    @property
    def networks(self) -> list[str]:
        """Those that the model keeps."""
        return [name for name in self.run.record.results["members"] if self.found.trial(name).kind == "network"]

    @property
    def search_digest(self) -> str:
        """It stays while the networks learn."""
        return str(self.model.notes.get(_SEARCH, self.model.notes[RUN]))

    def count(self, flags: dict[str, Any], stop: int) -> int:
        rows = SegmentRows.of(self.history, stop)
        return sum(map(rows.count if flags.get("target") else rows.count_labels, rows.formats.tables))

    def may_refit(self, stop: int) -> bool:
        """A label that looks ahead takes its window to be known, and the model stays until one has judged it."""
        question, ticks = self.found.question, SegmentRows.of(self.history).formats.ticks
        ahead = question.aggregate.window + question.aggregate.step if question.aggregate else question.label_delay
        return question.origin == "labels" or stop > self.model.notes[FITTED_UNTIL] + (ahead or 0) * ticks

    def search(self, flags: dict[str, Any], refit: StreamRefit, stop: int, scratch: Path) -> Path:
        rows, fractions = SegmentRows.of(self.history, stop), (1 - _VALIDATED, _VALIDATED, 0.0)
        graph, given = rows.graph(held_out=fractions[1:]), flags | {"split_fractions": fractions}
        if rows.formats.examples_delay is not None:
            given["examples"] = str(_write_examples(rows, graph, flags["table"], scratch / "examples.parquet"))
        elif not flags.get("target"):
            graph = without_leaks(graph, rows)
            if any(LABEL in nodes.columns for nodes in graph.node_sets.values()) and flags.get("task") != "edge":
                del given["split_fractions"]
                graph = replace(
                    graph, node_sets={name: _in_time(one, fractions) for name, one in graph.node_sets.items()}
                )
            else:
                given["split"] = "time" if _splits_in_time(graph, fractions) else "random"
        train_best(saved(graph, scratch), scratch / "run", given, resume=False, force=True, memory=None, refit=refit)
        return scratch / "run"

    def model_on(self, graph: Graph, rows: SegmentRows) -> RunModel:
        model = RunModel(AutoFolder(self.run.path), self.found, self.run.record.model, graph)
        model.loaded_trees = self.run.once("trees", dict)
        if self.found.question.origin == "examples":
            model.more_labels = self._examples(rows, graph, model)
        return model

    def score(self, unseen: Unseen) -> dict[str, float]:
        rows = unseen.rows(self.history)
        if not (found := NewExamples(self, rows, unseen.since, unseen.most).find(kept=unseen.file is None)):
            return {}
        model, every = found
        return label_figures(
            self.run.record, model.target, every, lambda made, names: model.member_logits(made.examples, names)
        )

    def learn(self, learner: TrainSearch, slice: Slice, context: Context, stop: int) -> dict[str, float]:
        """Each network that is kept goes on with the new labels, and with as many older ones."""
        rows = SegmentRows.of(self.history, stop)
        draws = np.random.default_rng(context.key(_REPLAY))
        if not self.networks or not (found := NewExamples(self, rows, self.until, replay=draws).find()):
            return {}
        from graphmill.training.auto.networks import fit_network

        (model, made), question = found, self.found.question
        splits = {"train": np.arange(1, len(made)), "valid": np.arange(1), "test": np.arange(0)}
        left_out = {table: list(columns) for table, columns in self.found.left_out.items()}
        with ScratchFolder() as scratch:
            problem = Problem(
                saved(model.graph, scratch),
                question.subject,
                model.seen(made.examples),
                splits,
                model.target.with_labels(made.labels),
                self.found.metric,
                None,
                context.seed % 2**31,
                left_out,
                as_of=question.as_of,
                known=standardised(model.labels, model.target),
            )
            for name in self.networks:
                before = model.folder.final(self.found, name)
                settings = AutoFolder(before).read_record().settings
                rate = context.model.state.setdefault("rates", {}).setdefault(name, _SLOWER * settings["lr"])
                steps = math.ceil(learner.epochs(1) * len(made) / settings["batch_size"])
                lengths = {"max_steps": steps, "epochs": math.ceil(learner.epochs(1))}
                trial = msgspec.structs.replace(
                    self.found.trial(name), settings=lengths | {"batch_size": settings["batch_size"]}
                )
                fit_network(
                    replace(problem, histories=model.histories.get(name)),
                    trial,
                    Fit(Path(scratch, TRIALS, before.name), math.inf, steps, before, rate),
                )
            context.model.fitted |= (learned := pack_run(scratch, lambda file: file.startswith(TRIALS)))
        context.model.notes |= {_SEARCH: self.search_digest, RUN: self.search_digest + run_digest(learned)}
        return {}

    def _examples(self, rows: SegmentRows, graph: Graph, model: RunModel) -> Labelled | None:
        name = self.found.question.subject.name
        if (table := _known_examples(rows, graph, name)) is None:
            return None
        nodes = IdIndex(ids_of(graph.node_sets[name]), name).find(table[ID].combine_chunks())
        times = as_floats(table[TIME].to_numpy()) if self.found.question.timed else None
        labels: Any = labels_of(table[LABEL_TEXT].combine_chunks(), rows.formats.tables[name].label_kind)
        made = Labelled(
            ExampleRows(nodes, times), labels, np.zeros(len(nodes), np.int8), numbers(table, KNOWN) / rows.formats.ticks
        )
        return made.with_classes(model.classes, None)

    def _pack(self, run: Path) -> Arrays:
        return pack_kept(AutoFolder(run))

    def _take_up(self, model: Any, run: Path, stop: int) -> None:
        model.state.pop("rates", None)
        model.notes.pop(_SEARCH, None)


def label_figures(
    record: RunRecord, target: Target, every: Labelled, logits_of: Callable[[Labelled, list[str]], Arrays]
) -> dict[str, float]:
    """Of what the run kept and of its baselines, from those members' logits. A new class waits for a refit."""
    search, classes = Search.of(record), record.model["classes"]
    if not len(made := every.with_classes(classes, None)):
        return {"unknown": 1.0, "examples": len(every)}
    assert search.blend
    tried = {line["model"] for line in record.results["tried"] if not line.get("skipped")}
    baselines = [name for name in (CONSTANT, NO_GRAPH) if name in tried]
    logits = logits_of(made, [*dict.fromkeys([*search.blend.weights, *baselines])])
    target, each = target.with_labels(made.labels), np.arange(len(made))
    outputs = {"": search.blend.logits(logits, target)} | {name: logits[name] for name in baselines}
    figures = {name: target.score(target.condense(own, each), each) for name, own in outputs.items()}
    figures[""] |= {"examples": len(every)} | ({"unknown": 1 - len(made) / len(every)} if classes else {})
    return with_baselines(figures, (search.metric, "loss"))


def pack_kept(folder: AutoFolder) -> Arrays:
    record, search = folder.finished()
    plain = search.networks(record.results, plain=True)[:1]
    names = {NO_GRAPH, *record.results["members"], search.best_network, *plain}
    return pack_run(
        folder.path, of_trials({folder.final(search, one.name).name for one in search.trials if one.name in names})
    )


def _splits_in_time(graph: Graph, fractions: tuple[float, float, float]) -> bool:
    columns = next((one.columns for one in graph.edge_sets.values() if LABEL in one.columns), {})
    if TIME not in columns:
        return False
    times = as_floats(np.asarray(columns[TIME]))[~np.isnan(np.asarray(columns[LABEL_TIME]))]
    return _split_by_time(times, fractions) is not None


def _in_time(nodes: NodeSet, fractions: tuple[float, float, float]) -> NodeSet:
    if LABEL not in nodes.columns or (times := nodes.columns.get(AS_OF, nodes.columns.get(TIME))) is None:
        return nodes
    labelled = np.sort(np.concatenate([*nodes.splits.values()]))
    if (codes := _split_by_time(np.nan_to_num(as_floats(np.asarray(times)[labelled]), nan=np.inf), fractions)) is None:
        return nodes
    return replace(nodes, splits={name: labelled[codes == code] for code, name in enumerate(SPLITS)})


def _split_by_time(times: Array, fractions: tuple[float, float, float]) -> Array | None:
    """Even two days are better than a random split, which rewards a model for knowing a day by heart."""
    codes = split_in_order(times, fractions)
    return codes if _VALIDATED_IN_TIME[0] <= codes.mean() <= _VALIDATED_IN_TIME[1] else None


def _known_examples(rows: SegmentRows, graph: Graph, name: str) -> pa.Table | None:
    """Of those with the same id and time, the last."""
    if (table := rows.table(LABELS_OF + name)) is None:
        return None
    known = IdIndex(ids_of(graph.node_sets[name]), name).find(table[ID].combine_chunks()) >= 0
    table = table.filter(known & (numbers(table, KNOWN) < rows.stop))
    table = table.filter(table[TIME].is_valid()) if TIME in table.column_names else table
    numbered = table.append_column("row", pa.array(np.arange(len(table))))
    last = numbered.group_by([one for one in (ID, TIME) if one in table.column_names]).aggregate([("row", "max")])
    return table.take(np.sort(last["row_max"]))


def _write_examples(rows: SegmentRows, graph: Graph, name: str, path: Path) -> Path:
    table = _known_examples(rows, graph, name)
    assert table is not None
    several = rows.formats.tables[name].label_kind == "several"
    columns = {
        "id": table[ID],
        "label": pc.split_pattern(table[LABEL_TEXT], SEPARATOR) if several else table[LABEL_TEXT],
    }
    path.parent.mkdir(exist_ok=True)
    with TableFile(path, force=True, verbatim=True).writing() as write:
        write(pa.table(columns | ({TIME: table[TIME]} if TIME in table.column_names else {})))
    return path


def without_leaks(graph: Graph, rows: SegmentRows) -> Graph:
    """As import leaves out a guessed column that gives the label away. The first file may have had too few labels."""
    for name, format in rows.formats.tables.items():
        labels: Any = (graph.edge_sets if format.kind == "edges" else graph.node_sets)[name].columns.get(LABEL)
        if not format.guessed or labels is None:
            continue
        fields = store_encodings(graph)
        cells = {
            key: one for key, one in Tables(graph)[name].columns.items() if one.kind in ("number", "category", "date")
        }
        sample = LabelSample(labels, None, max(1, len(cells)))
        judged = {key: (one.read(sample.rows), one.kind == "number") for key, one in cells.items()}
        judged |= {
            key: (judged[key][0] * 0, False) for key, one in cells.items() if one.kind == "date"
        }  # by being filled
        leaks = sample.leaks(judged, alone=len(cells) == 1) if cells else {}
        for column, why in leaks.items():
            log.warning(
                f"the column {column!r} {why}, so it is no feature. If it is known in advance, name the features"
            )
        if leaks and format.kind == "edges":
            kept = [one for one in fields.edges[name].fields if one.name not in leaks]
            graph = with_encodings(
                graph, Encodings({}, {name: msgspec.structs.replace(fields.edges[name], fields=kept)})
            )
        elif leaks:
            graph = without_columns(graph, {name: list(leaks)})
    return graph
