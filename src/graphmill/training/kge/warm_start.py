"""Starting from another run's model. Rows are matched by name, so entities and relations may have come and gone."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES
from graphmill.runtime.run_folder import CHECKPOINT, NAMES, RunFolder
from graphmill.sources.triples import KnowledgeGraph
from graphmill.sources.vocabularies import Vocabularies
from graphmill.store.tensors import pieces, row_ranges
from graphmill.support.errors import InputError
from graphmill.training.kge.run_files import read_weights

log = logging.getLogger("graphmill")


class _EarlierRun:
    def __init__(self, run: Path, names: Vocabularies) -> None:
        folder = RunFolder(run)
        self.weights, theirs = read_weights(folder), Vocabularies.read(run / NAMES)
        # Adagrad's first step on a row is its largest, and without its sums it would undo what the row has learnt.
        checkpoint = folder.read_checkpoint() if (run / CHECKPOINT).exists() else None
        self.accumulators = checkpoint.optimizer if checkpoint else {}
        if not checkpoint:
            log.warning(f"{run}: has no checkpoint, so the first steps will move its rows far. Consider a lower --lr.")
        # The new number of each old one, or -1.
        self.entities, self.relations = (
            names.entities.find(theirs.entities.text),
            names.relations.find(theirs.relations.text),
        )
        pa.default_memory_pool().release_unused()
        if (self.entities < 0).all():
            raise InputError(f"{run}: knows none of the store's entities by name. Train without --warm-start.")
        self.counts: dict[str, int] = {}
        for what, numbers, now in (
            ("entities", self.entities, names.entities),
            ("relations", self.relations, names.relations),
        ):
            kept = int((numbers >= 0).sum())
            self.counts |= {
                f"kept_{what}": kept,
                f"new_{what}": len(now) - kept,
                f"dropped_{what}": len(numbers) - kept,
            }
        log.info("warm start: " + ", ".join(f"{count:,} {key.replace('_', ' ')}" for key, count in self.counts.items()))

    def rows(self, embeddings: Embeddings, table: str, accumulators: bool) -> Iterator[tuple[Array, Array]]:
        """Pieces of the old table, with their new ids."""
        if accumulators and not self.accumulators:
            return
        old, model = (self.accumulators if accumulators else self.weights).get(table), embeddings.model
        if old is None or (not accumulators and old.shape[1] != embeddings.tables[table].width):
            raise InputError(
                f"the run of --warm-start has no weights {table} of this shape. Give the --score that it had."
            )
        if table not in model.widths():
            numbers = np.arange(len(old))
        elif table != ENTITIES and model.settings.reciprocal:
            numbers = (2 * self.relations[:, None] + np.arange(2)).reshape(-1)
        else:
            numbers = self.entities if table == ENTITIES else self.relations
        for span, piece in zip(row_ranges(old), pieces(old), strict=True):
            kept = numbers[span] >= 0
            yield numbers[span][kept], piece[kept]


def start_from(run: Path, graph: KnowledgeGraph, embeddings: Embeddings) -> dict[str, int]:
    """Give every row its first values. Rank 0, which alone reads the run, gets the counts of kept and new ones."""
    # Names are matched first: that takes memory, which the tables do only once they are written to.
    start = _EarlierRun(run, Vocabularies.of(graph)) if graph.ranks.rank == 0 else None
    embeddings.randomize()
    for name, table in embeddings.tables.items():
        table.fill(table.rows, start.rows(embeddings, name, False) if start else [])
        table.fill(table.accumulators, start.rows(embeddings, name, True) if start else [])
    return start.counts if start else {}
