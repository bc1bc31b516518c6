"""`predict`: from a run to a table of predictions under the user's own ids."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct

from graphmill.gnn.divided import Inference
from graphmill.gnn.graph_source import check_same_graph, hold, open_graph
from graphmill.gnn.layerwise import Chunk
from graphmill.gnn.node_task import read_target
from graphmill.gnn.trained import restore_model
from graphmill.runtime.ranks import TIMEOUT, Ranks, run_job
from graphmill.runtime.run_folder import Record, RunFolder
from graphmill.runtime.tables import TableFile
from graphmill.store import Graph
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError, suggest
from graphmill.support.memory import parse_size

log = logging.getLogger("graphmill")


class _Request(Struct):
    run: Path
    out: Path
    embeddings: bool
    split: str | None
    store: Path | None
    graph_name: str | None
    memory: int | None
    for_spreadsheet: bool
    force: bool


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
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
) -> dict[str, Any]:
    """Write a run's predictions, as `graphmill gnn predict` does, and return what its `--json` prints."""
    started, budget = time.perf_counter(), parse_size(memory) if isinstance(memory, str) else memory
    source, flags = (Path(store) if store else None, graph_name), (bool(for_spreadsheet), bool(force))
    request = _Request(Path(run), Path(out), bool(embeddings), split, *source, budget, *flags)
    rows, columns = run_job(_predict, request, procs=procs, timeout=rank_timeout)
    return {"out": str(out), "rows": rows, "columns": columns, "seconds": time.perf_counter() - started}


def _predict(ranks: Ranks, request: _Request) -> tuple[int, list[str]]:
    """Every rank runs this. Rank 0 alone reads the run and writes the file."""
    folder, split, leads = RunFolder(request.run), request.split, ranks.rank == 0
    ranks.agree({"--embeddings": request.embeddings, "--split": split})
    record = ranks.broadcast_json(folder.read_record("node") if leads else None, Record)
    file = TableFile(request.out, force=request.force, for_spreadsheet=request.for_spreadsheet) if leads else None
    if request.graph_name is None:
        graph = open_graph(folder.open_store(record.store, request.store).path, None)
    else:
        check_same_graph(folder, record, graph := open_graph(request.store, request.graph_name))
    if split is not None and split not in graph.splits:
        raise InputError(f"{graph.name}: has no split {split!r}. {suggest(split, graph.splits)}")
    model = restore_model(record, ranks.broadcast_arrays(folder.read_model() if leads else None))
    if record.status != "finished":
        log.warning(f"{folder.path}: is unfinished, so these predictions are from its best model so far")
    scratch = request.out.parent if leads or request.out.parent.is_dir() else None
    chunks = Inference(hold(graph, ranks), model).chunks_for_rank_zero(request.memory, scratch, request.embeddings)
    if file:
        with file.writing() as write:
            for table in _tables(graph, chunks, split):
                write(table)
    else:
        next(chunks, None)  # There is none for this rank, so it does all of its share.
    rows, columns = ranks.broadcast_json(file and (file.rows, file.columns))
    return rows, columns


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
