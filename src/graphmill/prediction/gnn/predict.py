"""`predict`: from a run to a table of predictions under the user's own ids."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct

from graphmill.inference.device import DeviceInference
from graphmill.inference.distributed import Inference
from graphmill.inference.layerwise import Chunk, room_for_layers
from graphmill.inference.scratch import FileTable
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import Stack
from graphmill.prediction.gnn.predictor import JointPredictor, check_top_k
from graphmill.prediction.gnn.runs import (
    blueprint_of,
    open_for_prediction,
    other_schema,
    read_gnn_record,
    restore_model,
)
from graphmill.prediction.gnn.tables import Question, answer, in_pieces, listed_nodes, with_embeddings
from graphmill.runtime.hardware import Hardware, HardwareRequest, choose_hardware
from graphmill.runtime.modes import CPU_MODE
from graphmill.runtime.ranks import TIMEOUT, Ranks, run_job
from graphmill.runtime.result_files import TableFile
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.sources.ids import IdIndex, ids_of
from graphmill.sources.opening import MemoryLimit, hold
from graphmill.store import Graph
from graphmill.store.arrays import gather_mapped
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError, suggest
from graphmill.support.memory import as_bytes, resident_memory
from graphmill.tasks.targets import Target
from graphmill.training.gnn.gpu_needs import prediction_needs

log = logging.getLogger("graphmill")


class _Request(Struct):
    run: Path
    out: Path
    question: Question
    store: Path | None
    graph_name: str | None
    limit: MemoryLimit
    verbatim: bool
    force: bool
    hardware_request: HardwareRequest


def predict(
    run: str | Path,
    out: str | Path,
    *,
    embeddings: bool = False,
    split: str | None = None,
    ids: str | Path | Iterable[object] | None = None,
    node_type: str | None = None,
    top_k: int | None = None,
    candidates: str | Path | Iterable[object] | None = None,
    keep_known: bool = False,
    as_of: object = None,
    encoding: str | None = None,
    store: str | Path | None = None,
    graph_name: str | None = None,
    memory: int | str | None = None,
    direct_io: bool | None = None,
    verbatim: bool = False,
    force: bool = False,
    mode: str | None = None,
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
) -> dict[str, Any]:
    """Write a run's predictions, as `graphmill gnn predict` does, and return what its `--json` prints.

    `ids` and `candidates` are lists of ids, or the paths of files in `encoding`, by default UTF-8. In CSV and
    TSV, an id that a spreadsheet would run gets an apostrophe, unless `verbatim`.
    """
    if top_k is not None:
        check_top_k(top_k)
    lists = *_listed_or_filed(ids), *_listed_or_filed(candidates)
    question = Question(bool(embeddings), split, node_type, *lists, top_k and int(top_k), bool(keep_known), encoding)
    question.as_of = None if as_of is None else str(as_of)
    started, budget = (
        time.perf_counter(),
        MemoryLimit(as_bytes(memory), None, None if direct_io is None else bool(direct_io)),
    )
    source, flags = (Path(store) if store else None, graph_name), (bool(verbatim), bool(force))
    request = _Request(Path(run), Path(out), question, *source, budget, *flags, HardwareRequest(mode, "fp32"))
    written = run_job(_predict, request, procs=procs, timeout=rank_timeout)
    return {"out": str(out), **written, "seconds": time.perf_counter() - started}


def _listed_or_filed(ids: str | Path | Iterable[object] | None) -> tuple[list[str] | None, Path | None]:
    if ids is None or isinstance(ids, str | Path):
        return None, None if ids is None else Path(ids)
    if not isinstance(ids, Iterable):
        raise InputError(f"{ids!r} is neither a list of ids nor a file's path. Put it in a list.")
    return [str(one) for one in (ids.tolist() if hasattr(ids, "tolist") else ids)], None


def _predict(ranks: Ranks, request: _Request) -> dict[str, Any]:
    """Every rank runs this. Rank 0 alone reads the run and writes the file."""
    folder, question, leads = RunFolder(request.run), request.question, ranks.rank == 0
    peak_before = resident_memory().peak
    ranks.require_equal(
        {
            "--embeddings": question.embeddings,
            "--split": question.split,
            "--as-of": question.as_of,
            "--ids": question.names_nodes,
            "--node-type": question.node_type,
            "whether links are asked for": question.about_links,
        }
    )
    record = ranks.broadcast_json(read_gnn_record(folder) if leads else None, RunRecord)
    inputs = question.ids_file, question.candidates_file
    file = TableFile(request.out, force=request.force, verbatim=request.verbatim, inputs=inputs) if leads else None
    scratch = request.out.parent if leads or request.out.parent.is_dir() else None
    if blueprint_of(record) or question.about_links or question.as_of is not None:
        if ranks.size > 1 and not blueprint_of(record):
            raise InputError(f"{folder.path}: these predictions are made by one process. Leave out --procs.")
        _stay_on_cpu(request.hardware_request, "these predictions are made by the CPU")
        predictor = JointPredictor(
            ranks,
            request.run,
            request.store,
            graph_name=request.graph_name,
            memory=request.limit.memory,
            direct_io=request.limit.direct_io,
            as_of=question.as_of,
        )
        predictor.scratch = scratch
        tables = answer(predictor, question)
    else:
        tables = _layer_by_layer(ranks, request, record, scratch)
    if file:
        with file.writing() as write:
            for table in tables:
                write(table)
    else:
        deque(tables, maxlen=0)  # Going through them is this rank's share of the work.
    written: dict[str, Any] = ranks.broadcast_json(
        file and {"rows": file.rows, "columns": file.columns, "escaped": file.escaped}
    )
    request.limit.warn_if_passed(peak_before)
    return written


def _layer_by_layer(ranks: Ranks, request: _Request, record: RunRecord, scratch: Path | None) -> Iterator[pa.Table]:
    """For a graph of one type with features: divided among the ranks, and never whole in memory."""
    folder, split, leads = RunFolder(request.run), request.question.split, ranks.rank == 0
    graph = open_for_prediction(
        folder, record, request.store, request.graph_name, partial(request.limit.apply, ranks=ranks)
    )
    if split is not None and split not in graph.splits:
        raise InputError(f"{graph.name}: has no split {split!r}. {suggest(split, graph.splits)}")
    kind, nodes = graph.node_type(request.question.node_type), None
    if leads and request.question.names_nodes:
        nodes = listed_nodes(request.question, graph, IdIndex(ids_of(graph.nodes), kind))
        nodes = nodes if split is None else nodes[np.isin(nodes, graph.splits[split])]
    model = restore_model(record, ranks.broadcast_arrays(folder.read_model() if leads else None))
    assert isinstance(model, Stack)
    if record.status != "finished":
        log.warning(f"{folder.path}: is unfinished, so these predictions are from its best model so far")
    shard = hold(graph, ranks)
    if (width := shard.features.shape[1]) != record.model["features"]:
        raise other_schema(folder, graph, f"has {width} features", str(record.model["features"]))
    room = room_for_layers(graph, request.limit.memory, ranks.local_size)
    if ranks.size > 1 or request.limit.memory:
        hardware = _stay_on_cpu(request.hardware_request, "--procs and --memory are the CPU's")
    else:
        hardware = choose_hardware(request.hardware_request, ranks, partial(prediction_needs, model, graph))
    inference = DeviceInference(graph, model, hardware) if hardware.on_gpu else Inference(shard, model)
    chunks = inference.chunks_for_rank_zero(room, scratch, request.question.embeddings)
    target, chunks = Target.described(record.model), _within(hardware, chunks)
    return _tables(graph, target, chunks, split) if nodes is None else _listed(graph, target, chunks, nodes, scratch)


def _stay_on_cpu(hardware_request: HardwareRequest, why: str) -> Hardware:
    if hardware_request.mode not in (None, CPU_MODE):
        log.warning(f"--mode {hardware_request.mode}: {why}, so this runs as {CPU_MODE}")
    return Hardware()


def _within(hardware: Hardware, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    with hardware.in_use():
        yield from chunks


def _tables(graph: Graph, target: Target, chunks: Iterator[Chunk], split: str | None) -> Iterator[pa.Table]:
    ids, wanted = names_to_arrow(graph.ids), np.full(graph.nodes.count, split is None)
    if split is not None:
        wanted[graph.splits[split]] = True
    for chunk in chunks:
        table = pa.table({"id": ids[chunk.start : chunk.stop], **target.predictions(chunk.logits)})
        table = table if chunk.embeddings is None else with_embeddings(table, chunk.embeddings)
        yield table if split is None else table.filter(wanted[chunk.start : chunk.stop])


def _listed(
    graph: Graph, target: Target, chunks: Iterator[Chunk], nodes: Array, scratch: Path | None
) -> Iterator[pa.Table]:
    """Chunks come in the graph's order and `nodes` in the user's, so their rows wait in a file."""
    ascending, places = np.unique(nodes, return_inverse=True)
    with ExitStack() as files:
        kept: list[FileTable] = []  # the logits, and the embeddings if they are wanted
        for chunk in chunks:
            first, stop = ascending.searchsorted([chunk.start, chunk.stop])
            parts = [part for part in (chunk.logits, chunk.embeddings) if part is not None]
            for width in (part.shape[1] for part in parts[len(kept) :]):
                kept.append(files.enter_context(closing(FileTable(len(ascending), width, width, scratch))))
            for file, part in zip(kept, parts, strict=True):
                file.write(first, part[ascending[first:stop] - chunk.start])
        maps = [file.mapped() for file in kept]
    ids = names_to_arrow(graph.ids)
    for some in in_pieces(places, sum(rows.shape[1] for rows in maps)):
        logits, *embeddings = (gather_mapped(rows, some) for rows in maps)
        table = pa.table({"id": ids.take(ascending[some]), **target.predictions(logits)})
        yield with_embeddings(table, *embeddings) if embeddings else table
