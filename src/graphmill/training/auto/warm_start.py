"""`--warm-start`: going on from what an earlier run kept, on newer data."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet

from graphmill.features.tables import Tables
from graphmill.ingest.dates import as_floats
from graphmill.ingest.splits import scramble, split_in_order
from graphmill.kernels.cpu.jit import Array
from graphmill.questions.base import Labelled, Question, split_by_time
from graphmill.sources.examples import ExampleRows
from graphmill.sources.ids import id_hashes, subject_ids
from graphmill.store import Graph
from graphmill.support.documents import MAX_BYTES
from graphmill.support.errors import InputError
from graphmill.training.auto.files import CONSTANT, NO_GRAPH, AutoFolder
from graphmill.training.auto.problem import Trial

WARM = "-warm"

log = logging.getLogger("graphmill")


class WarmStart:
    def __init__(self, folder: AutoFolder) -> None:
        self.folder, (self.record, self.search) = folder, folder.finished()
        assert self.search.blend
        kept = [name for name in self.search.blend.weights if name != CONSTANT]
        self._members = {name.removesuffix(WARM) + WARM: name for name in kept}

    def examples(self, tables: Tables, question: Question, made: Labelled) -> Labelled:
        """What the earlier model has learned from can neither validate nor test, so it trains."""
        earlier, asked = self.search.question, [one.aggregate for one in (self.search.question, question)]
        targets = [one and (one.sql, one.path, one.window) for one in asked]
        if (earlier.subject, earlier.timed) != (question.subject, question.timed) or targets[0] != targets[1]:
            raise InputError(
                f"--warm-start {self.folder.path}: answers another question. Ask the same, or leave it out."
            )
        made = made.with_classes(self.record.model["classes"], f"the store for --warm-start {self.folder.path}")
        window, times = question.aggregate.window if question.aggregate else 0.0, made.examples.times
        learned = learned_by(self.folder, tables.graph, question, made.examples)
        split, fresh = np.where(learned & (made.split > 0), 0, made.split).astype(np.int8), ~learned & (made.split > 0)
        if (split == 1).sum() < 0.25 * fresh.sum():  # The two share what is new.
            if question.timed and times is not None:
                halves = split_by_time(times[fresh], window, (0.5, 0.0, 0.5))
            else:
                draws = scramble(id_hashes(tables.graph, question.subject, made.examples.rows[fresh]), question.seed)
                halves = split_in_order(draws, (0.5, 0.0, 0.5))
            split[fresh] = np.where(halves == 0, 1, halves) if (halves == 0).any() else 1
        if question.timed and times is not None and (split == 1).any():
            split[(split == 0) & (times + window > times[split == 1].min())] = -1 if window else 0
        if not (split == 1).any():
            raise InputError(f"--warm-start {self.folder.path}: has learned from all these examples. Give newer data.")
        if moved := int(((made.split > 0) & (split == 0)).sum()):
            log.info(f"{moved:,} held-out examples train instead, since {self.folder.path} has learned from them")
        return replace(made, split=split)

    def trials(self, usual: list[Trial]) -> list[Trial]:
        """The baselines, the usual trees from nothing, and each member of the earlier model."""
        fresh = [trial for trial in usual if trial.name in (CONSTANT, NO_GRAPH, "trees")]
        rows = {"rows": fresh[-1].settings["rows"]} if len(fresh) > 1 else {}
        earlier = {name: self.search.trial(own) for name, own in self._members.items()}
        return fresh + [
            Trial(name, one.kind, one.settings | (rows if one.kind == "trees" else {}), one.seconds)
            for name, one in earlier.items()
        ]

    def source(self, trial: Trial) -> Path | None:
        """Trees grow with each warm start, and begin anew before their file could pass its limit."""
        path = self.folder.final(self.search, self._members[trial.name]) if trial.name in self._members else None
        return None if path and path.is_file() and path.stat().st_size > MAX_BYTES // 4 else path


def learned_by(folder: AutoFolder, graph: Graph, question: Question, examples: ExampleRows) -> Array:
    """The mask of the examples that a run was fitted or chosen on. If it was split by time, of all in that period."""
    table = pyarrow.parquet.read_table(folder.examples)
    used = pc.is_in(table["split"], pyarrow.array(["train", "valid"])).to_numpy(zero_copy_only=False)
    ids = [
        own.cast("large_string")
        for own in (subject_ids(graph, question.subject, examples.rows), table["id"].filter(used))
    ]
    if not question.timed or examples.times is None:
        return np.asarray(pc.is_in(ids[0], ids[1].combine_chunks()).to_numpy(zero_copy_only=False))
    times = as_floats(table["time"].to_numpy())
    tested, last = times[pc.equal(table["split"], "test").to_numpy(zero_copy_only=False)], times[used].max()
    if tested.min(initial=np.inf) > last:
        return np.asarray(
            (examples.times <= last)
            | (examples.times < last + (question.aggregate.window if question.aggregate else 0))
        )
    pairs = [
        pc.binary_join_element_wise(own.cast("string"), pyarrow.array(when).cast("string"), " ")
        for own, when in zip(ids, (examples.times, times[used]), strict=True)
    ]
    return np.asarray(pc.is_in(pairs[0], pairs[1].combine_chunks()).to_numpy(zero_copy_only=False))
