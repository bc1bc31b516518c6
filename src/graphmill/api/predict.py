"""`gm.predict`, for any run."""

from __future__ import annotations

import logging
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import xxhash
from msgspec import Struct

from graphmill.api.frames import takes_frames
from graphmill.api.jobs import load_sent, opened_together, plugins_to_send, task_of_run
from graphmill.runtime.modes import TIMEOUT
from graphmill.runtime.ranks import Ranks, launched_rank, run_job
from graphmill.runtime.result_files import TableFile
from graphmill.runtime.run_folder import AUTO, COMPLETION, GRAPHS, RECOMMENDER, RunFolder
from graphmill.settings.keywords import off_their_defaults
from graphmill.stream.ledger import is_stream, read_ledger
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes

if TYPE_CHECKING:
    from graphmill.ingest.options import Options
    from graphmill.prediction.auto.predictor import AutoPredictor
    from graphmill.sources.examples import ExampleRows

_OF_TRIPLES = "head", "relation", "tail", "queries", "ask", "candidate_type", "exclude_known", "names"
_FILES = "examples", "ids", "links", "candidates", "names", "queries"

log = logging.getLogger("graphmill")


def task_of(run: str | Path) -> str | None:
    """None for what is no run, unless it is a stream of a searched model."""
    if is_stream(Path(run)):
        return read_ledger(Path(run)).task
    folder = RunFolder(Path(run))
    return folder.read_record().task if folder.exists() else None


@takes_frames
def predict(
    run: str | Path,
    out: str | Path | None = None,
    *,
    store: str | Path | None = None,
    at: object = None,
    examples: str | Path | None = None,
    ids: str | Path | Iterable[object] | None = None,
    split: str | None = None,
    embeddings: bool = False,
    node_type: str | None = None,
    top_k: int | None = None,
    candidates: str | Path | Iterable[object] | None = None,
    keep_known: bool = False,
    links: Any = None,
    where: str | Iterable[str] | None = None,
    names: str | Path | None = None,
    head: Any = None,
    relation: Any = None,
    tail: Any = None,
    queries: str | Path | None = None,
    ask: str | None = None,
    candidate_type: Any = None,
    exclude_known: bool = False,
    as_of: object = None,
    version: int | None = None,
    encoding: str | None = None,
    time_format: str | None = None,
    graph_name: str | None = None,
    memory: int | str | None = None,
    direct_io: bool | None = None,
    verbatim: bool = False,
    force: bool = False,
    mode: str | None = None,
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
) -> Any:
    """The predictions of a run, or of a stream's latest or given `version`, as `graphmill predict` gives them.

    The keywords are the command's flags. Wherever it takes a file of a table, a data frame will do.

    Args:
        run: A run's folder, what `gm.train` returned, or a stream's folder.
        out: A `.parquet`, `.csv` or `.tsv` file. In the last two, an id that a spreadsheet would run gets an
            apostrophe, unless `verbatim`.
        store: A newer store of the same tables, a graph or a dict of data frames.
        at: The time as of which to predict. By default the data's end, or each row's own time.
        examples: A table of `id` and `time`.
        ids: Only these: a list, or a file in `encoding`, by default UTF-8. `candidates` is given alike.
        embeddings: Add those of the best network, and give its own predictions.
        top_k: Of links or triples, how many answers each gets.
        links: For a recommender, new links as a table or a list of pairs. Their sources get recommendations.
        where: Conditions on a recommender's targets, such as `["stock>0"]`.
        head: Of triples, give two of `head`, `relation` and `tail`, each a name or a list of them.
        candidate_type: The answers' type, as `--type`.

    Returns:
        An Arrow table, or with `out` what `--json` prints.
    """
    given = off_their_defaults(predict, locals())
    task = task_of_run(Path(run), rank_timeout)
    if task is not None and version is not None and not is_stream(Path(run)):
        raise InputError(f"--version: does not apply to {run}, which is no stream's folder. Leave it out.")

    def as_job() -> Any:
        flags = {name: value for name, value in given.items() if name not in ("procs", "rank_timeout")}
        request = _SearchRequest(
            str(task), Path(run), None if out is None else Path(out), flags, plugins_to_send(procs)
        )
        if is_stream(Path(run)):  # A version is one process's.
            return _search_job(Ranks(), request)
        return run_job(_search_job, request, procs=procs, timeout=rank_timeout)

    if task == RECOMMENDER and not embeddings:
        return as_job()
    for flag in sorted(given.keys() & {"links", "where"}):
        raise InputError(f"--{flag}: applies to the lists of `graphmill train --task link`. Leave it out.")
    if task in (COMPLETION, "kge"):
        return as_job()
    if wrong := [name for name in _OF_TRIPLES if name in given]:
        raise InputError(f"--{wrong[0].replace('_', '-')}: {run} is no model of triples. Leave it out.")
    if task == GRAPHS or (task == AUTO and not embeddings):
        return as_job()
    if "examples" in given:
        raise InputError(f"--examples: {run} is one network, which is asked by --ids and --at. Give those.")
    given |= {"as_of": given.pop("at")} if "at" in given else {}
    given.pop("time_format", None)

    from graphmill.prediction.gnn.predict import predict as predict_network

    if out is not None:
        return predict_network(run, out, **given)
    with tempfile.TemporaryDirectory() as scratch:
        predict_network(run, path := Path(scratch, "predictions.parquet"), **given)
        return pa.table({}) if launched_rank() else pyarrow.parquet.read_table(path)


class _SearchRequest(Struct):
    task: str
    run: Path
    out: Path | None
    flags: dict[str, Any]
    plugins: list[str]


@dataclass(frozen=True)
class Delivery:
    """Where the predictions of a job go. Every rank goes through them, which is its share of the work."""

    ranks: Ranks
    out: Path | None
    file: TableFile | None  # on rank 0
    started: float

    def require_same(self, *asked: Any) -> None:
        """Each rank has read its own files. `asked` are the arrays that it has made of them, or None."""
        digest = xxhash.xxh3_64()
        for array in asked if self.ranks.size > 1 else ():
            digest.update(b"" if array is None else np.asarray(array, np.float64).tobytes())
        self.ranks.require_equal({"what is asked": digest.hexdigest()})

    def __call__(self, tables: Iterator[pa.Table]) -> Any:
        if self.out is None:
            return deliver(tables, None, self.started)
        if self.file is None:
            deque(tables, maxlen=0)
        return self.ranks.broadcast_json(self.file and deliver(tables, self.file, self.started))


def _search_job(ranks: Ranks, request: _SearchRequest) -> Any:
    load_sent(ranks, request.plugins)
    flags, file, started = dict(request.flags), None, time.perf_counter()
    # Paths may differ from one machine to the next.
    ranks.require_equal(
        {f"--{name.replace('_', '-')}": name in _FILES or flags[name] for name in flags if name != "store"}
    )
    how = {name: bool(flags.pop(name, False)) for name in ("force", "verbatim")}
    if request.out is not None and ranks.rank == 0:
        inputs = [Path(flags[name]) for name in _FILES if isinstance(flags.get(name), str | Path)]
        file = TableFile(request.out, inputs=inputs, **how)
    work: Callable[..., Any]
    if request.task == AUTO:
        work = _of_labels
    elif request.task == GRAPHS:
        work = _of_whole_graphs
    elif request.task == RECOMMENDER:
        from graphmill.api.links import predict as work
    else:
        from graphmill.api.completion import predict as work
    store = flags.pop("store", None)
    with opened_together(ranks, request.run, store or flags.get("graph_name")) as (run, found):
        store = store if flags.get("graph_name") else found
        return work(run, Delivery(ranks, request.out, file, started), store=store, **flags)


def _of_labels(
    run: Path,
    delivery: Delivery,
    *,
    store: str | Path | None = None,
    graph_name: str | None = None,
    examples: str | Path | None = None,
    at: object = None,
    as_of: object = None,
    ids: str | Path | Iterable[object] | None = None,
    split: str | None = None,
    encoding: str | None = None,
    time_format: str | None = None,
    memory: int | str | None = None,
    version: int | None = None,
    **others: Any,
) -> Any:
    from graphmill.ingest.options import Options
    from graphmill.prediction.auto.predictor import AutoPredictor
    from graphmill.prediction.opening import published
    from graphmill.sources.opening import open_graph

    resources = "mode", "direct_io"  # They change no answer, and trees have no use for them.
    if wrong := [name for name, value in others.items() if value and name not in resources]:
        raise InputError(
            f"--{wrong[0].replace('_', '-')}: does not apply to {run}, which predicts labels. Leave it out."
        )
    at = as_of if at is None and as_of != "end" else at
    if (examples is not None or split is not None) and sum(one is not None for one in (examples, split, at, ids)) > 1:
        raise InputError(
            "--examples and --split each say which examples, and when. Give one of them, or --ids and --at."
        )
    predictor: AutoPredictor = published(
        run, version, None, limit := as_bytes(memory), store=store or graph_name, split=split
    )
    predictor = predictor or AutoPredictor(
        run, open_graph(store, graph_name) if graph_name else store, limit, delivery.ranks
    )
    asked, with_time = _asked(predictor, examples, split, ids, at, Options(encoding=encoding, time_format=time_format))
    delivery.require_same(asked.rows, asked.times)
    return delivery(predictor.pieces(asked, with_time))


def _asked(
    predictor: AutoPredictor, examples: Any, split: str | None, ids: Any, at: object, options: Options
) -> tuple[ExampleRows, bool]:
    """And whether their times are written."""
    from graphmill.sources.id_files import read_id_file

    if examples is not None:
        return predictor.examples_in(Path(examples), options)
    if split is not None:
        return predictor.examples_of_split(split), predictor.question.origin != "labels"
    numbers = None
    if isinstance(ids, str | Path):
        numbers = read_id_file(Path(ids), predictor.graph.node_sets, predictor.index, encoding=options.encoding)[0]
    elif ids is not None:
        numbers = predictor.index.numbers(ids)
    return predictor.examples_of(None if numbers is None else predictor.indexed[numbers], at), at is not None


def _of_whole_graphs(
    run: Path,
    delivery: Delivery,
    *,
    store: str | Path | None = None,
    ids: str | Path | Iterable[object] | None = None,
    split: str | None = None,
    embeddings: bool = False,
    encoding: str | None = None,
    version: int | None = None,
    **others: Any,
) -> Any:
    from graphmill.prediction.graphs.predictor import GraphsPredictor
    from graphmill.prediction.opening import published, refuse_flags
    from graphmill.sources.id_files import read_id_file

    refuse_flags(run, "a model of whole graphs", **others)
    if ids is not None and split is not None:
        raise InputError("--ids and --split each say which graphs. Give one of them.")
    predictor = published(run, version, store=store, split=split) or GraphsPredictor(run, store, delivery.ranks)
    if isinstance(ids, str | Path):
        graphs = read_id_file(Path(ids), predictor.graph.node_sets, predictor.index, encoding=encoding)[0]
    elif ids is not None:
        graphs = predictor.index.numbers(ids)
    else:
        graphs = np.arange(predictor.count) if split is None else predictor.split(split)
    delivery.ranks.require_equal({"the graphs that are asked for": len(graphs)})
    return delivery(predictor.pieces(graphs, embeddings))


def deliver(tables: Iterator[pa.Table], file: TableFile | None, started: float) -> Any:
    """As one table, or into the file."""
    if file is None:
        return pa.concat_tables(tables)
    with file.writing() as write, ThreadPoolExecutor(1) as writer:  # A piece is written while the next is computed.
        pending = writer.submit(lambda: None)
        for table in tables:
            pending.result()
            pending = writer.submit(write, table)
        pending.result()
    written = {"rows": file.rows, "columns": file.columns, "escaped": file.escaped}
    return {"out": str(file.path), **written, "seconds": time.perf_counter() - started}
