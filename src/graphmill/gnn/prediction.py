"""`predict`: from a run to a table of predictions under the user's own ids."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.gnn.graph_source import check_same_graph, open_graph
from graphmill.gnn.layerwise import Chunk, infer_in_chunks
from graphmill.gnn.node_task import read_target
from graphmill.gnn.trained import load_model
from graphmill.runtime.run_folder import RunFolder, open_verified
from graphmill.runtime.tables import TableFile
from graphmill.store import Graph
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError, suggest
from graphmill.support.memory import parse_size

log = logging.getLogger("graphmill")


def predict(
    run: str | Path,
    out: str | Path,
    *,
    embeddings: bool = False,
    split: str | None = None,
    store: str | Path | None = None,
    graph_name: str | None = None,
    memory: int | str | None = None,
    for_spreadsheet: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Write a run's predictions, as `graphmill gnn predict` does, and return what its `--json` prints."""
    started, folder = time.perf_counter(), RunFolder(Path(run))
    budget = parse_size(memory) if isinstance(memory, str) else memory
    record = folder.read_record()
    file = TableFile(Path(out), force=force, for_spreadsheet=for_spreadsheet)
    if graph_name is None:
        graph = open_verified(folder.open_store(record.store, Path(store) if store else None).name)
    else:
        check_same_graph(folder, record, graph := open_graph(store, graph_name))
    if split is not None and split not in graph.splits:
        raise InputError(f"{graph.name}: has no split {split!r}. {suggest(split, graph.splits)}")
    model = load_model(run)
    if record.status != "finished":
        log.warning(f"{folder.path}: is unfinished, so these predictions are from its best model so far")
    with file.writing() as write:
        chunks = infer_in_chunks(model, graph, memory=budget, scratch=file.path.parent, embeddings=embeddings)
        for table in _tables(graph, chunks, split):
            write(table)
    return {"out": str(out), "rows": file.rows, "columns": file.columns, "seconds": time.perf_counter() - started}


def _tables(graph: Graph, chunks: Iterator[Chunk], split: str | None) -> Iterator[pa.Table]:
    target, ids = read_target(graph), names_to_arrow(graph.ids)
    wanted = np.full(graph.nodes.count, split is None)
    if split is not None:
        wanted[graph.splits[split]] = True
    for chunk in chunks:
        columns = {"id": ids[chunk.start : chunk.stop], **target.predictions(chunk.logits)}
        if chunk.embeddings is not None:
            columns["embedding"] = pa.FixedSizeListArray.from_arrays(
                chunk.embeddings.ravel(), chunk.embeddings.shape[1]
            )
        yield pa.table(columns) if split is None else pa.table(columns).filter(wanted[chunk.start : chunk.stop])
