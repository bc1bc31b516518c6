"""`predict`: from a run to a table of predictions under the user's own ids."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from msgspec import Struct

from graphmill.models.gnn.stack_model import StackModel
from graphmill.models.registry import load_plugins, plugins_for_ranks
from graphmill.prediction.auto.predictor import AutoPredictor
from graphmill.prediction.gnn.published import PublishedPredictor
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.prediction.gnn.tables import PredictionQuery, answer, answer_published
from graphmill.prediction.links.predictor import LinkPredictor
from graphmill.prediction.opening import open_predictor, refuse_flags
from graphmill.runtime.hardware import HardwareRequest, choose_hardware
from graphmill.runtime.modes import CPU_MODE, TIMEOUT
from graphmill.runtime.ranks import Ranks, run_job
from graphmill.runtime.result_files import TableFile
from graphmill.settings.gnn import check_top_k
from graphmill.sources.opening import MemoryLimit
from graphmill.stream.ledger import is_stream
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes, resident_memory
from graphmill.training.gnn.gpu_needs import prediction_needs

log = logging.getLogger("graphmill")


class _Request(Struct):
    run: Path
    out: Path
    query: PredictionQuery
    store: Path | None
    graph_name: str | None
    limit: MemoryLimit
    verbatim: bool
    force: bool
    hardware_request: HardwareRequest
    plugins: list[str] = []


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
    version: int | None = None,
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
    query = PredictionQuery(
        bool(embeddings), split, node_type, *lists, top_k and int(top_k), bool(keep_known), encoding
    )
    query.as_of, query.version = None if as_of is None else str(as_of), version
    started, budget = (
        time.perf_counter(),
        MemoryLimit(as_bytes(memory), None, None if direct_io is None else bool(direct_io)),
    )
    source, flags = (Path(store) if store else None, graph_name), (bool(verbatim), bool(force))
    request = _Request(Path(run), Path(out), query, *source, budget, *flags, HardwareRequest(mode, "fp32"))
    request.plugins = plugins_for_ranks()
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
    query, is_main = request.query, ranks.rank == 0
    load_plugins(request.plugins if ranks.rank and not ranks.launched else ())
    peak_before = resident_memory().peak
    ranks.require_equal(
        {
            "--embeddings": query.embeddings,
            "--split": query.split,
            "--as-of": query.as_of,
            "--ids": query.names_nodes,
            "--node-type": query.node_type,
            "whether links are asked for": query.about_links,
        }
    )
    inputs = query.ids_file, query.candidates_file
    file = TableFile(request.out, force=request.force, verbatim=request.verbatim, inputs=inputs) if is_main else None
    tables = _of_stream(ranks, request) if is_stream(request.run) else _of_run(ranks, request)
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


def _of_run(ranks: Ranks, request: _Request) -> Iterator[pa.Table]:
    options: dict[str, Any] = {"graph_name": request.graph_name, "limit": request.limit, "as_of": request.query.as_of}
    predictor = RunPredictor.open(request.run, request.store, ranks=ranks, **options)
    predictor.scratch = request.out.parent if ranks.rank == 0 or request.out.parent.is_dir() else None
    model, asked = predictor.model, request.hardware_request
    if isinstance(model, StackModel) and ranks.size == 1 and not request.limit.memory:
        predictor.hardware = choose_hardware(asked, ranks, partial(prediction_needs, model.module, predictor.graph))
    elif asked.mode not in (None, CPU_MODE):
        why = (
            "--procs and --memory are the CPU's"
            if isinstance(model, StackModel)
            else "these predictions are made by the CPU"
        )
        log.warning(f"--mode {asked.mode}: {why}, so this runs as {CPU_MODE}")
    return answer(predictor, request.query)


def _of_stream(ranks: Ranks, request: _Request) -> Iterator[pa.Table]:
    flags = {"graph_name": request.graph_name, "memory": request.limit.memory, "procs": ranks.size > 1 or None}
    refuse_flags(request.run, "a stream's folder", **flags)
    predictor = open_predictor(
        request.run, store=request.store, as_of=request.query.as_of, version=request.query.version
    )
    if isinstance(predictor, AutoPredictor | LinkPredictor):  # Their embeddings are those of the best network.
        if (name := predictor.search.best_network) is None:
            raise InputError(f"{request.run}: {predictor.lacks_embeddings('trees', 'sage')}")
        return answer(predictor.network_predictor(name), request.query)
    if isinstance(predictor, RunPredictor):
        return answer(predictor, request.query)
    if not isinstance(predictor, PublishedPredictor):
        raise InputError(f"{request.run}: publishes {predictor.summary}. Try `kge predict` or `serve`.")
    return answer_published(predictor, request.query)
