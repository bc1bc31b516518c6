"""`gm.export`, for any run."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from graphmill.api.frames import takes_frames
from graphmill.api.predict import deliver, task_of
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS
from graphmill.prediction.export.files import earlier_files, embedding_tables, write_folder
from graphmill.prediction.kge.export import export as export_triples
from graphmill.prediction.kge.predictor import TriplePredictor
from graphmill.prediction.opening import open_predictor, published, refuse_flags
from graphmill.runtime.result_files import TableFile
from graphmill.runtime.run_folder import AUTO, COMPLETION, GRAPHS, RECOMMENDER, RunFolder
from graphmill.support.errors import InputError, suggest
from graphmill.support.spreadsheets import Escaper

if TYPE_CHECKING:
    from graphmill.prediction.base import Predictor
    from graphmill.prediction.export.contents import Contents

_TABLES = (".parquet", ".csv", ".tsv", ".gz")


@takes_frames
def export(
    run: str | Path,
    out: str | Path | None = None,
    *,
    store: str | Path | None = None,
    version: int | None = None,
    node_type: str | None = None,
    inputs: bool = True,
    score: Any = None,
    verbatim: bool = False,
    force: bool = False,
) -> Any:
    """A run's embeddings with their ids, and its network in a form that needs no graphmill, as `graphmill export` does.

    Args:
        run: Any run, or a stream's folder. Of a search, it takes the best network or embedding model that was tried.
        out: A folder for everything; a `.parquet` or `.csv` file for one type's embeddings; or None, for those as an
            Arrow table of `id` and `embedding`.
        store: A newer store of the same tables, or the run's own if it has moved.
        version: Of a stream's folder. By default the latest.
        node_type: Whose embeddings go into the file or the table. By default those that the run predicts for.
        inputs: Whether a folder gets the graph as the network reads it.
        score: The function that a knowledge-graph run was trained with, if it was one of your own.

    Returns:
        The table, or what `--json` prints.
    """
    started, run, folder = time.perf_counter(), Path(run), None if out is None else Path(out)
    is_table = folder is None or (folder.suffix.lower() in _TABLES and not folder.is_dir())
    file = TableFile(folder, force=force, verbatim=verbatim) if folder and is_table else None
    if folder and not is_table and node_type is not None:
        raise InputError(f"--node-type: chooses what goes into one file, and {folder} is a folder. Leave it out.")
    earlier = earlier_files(folder, force) if folder and not is_table else []
    predictor = _open(run, store and Path(store), version, score)
    if isinstance(predictor, TriplePredictor) and folder and not is_table:
        files = export_triples(predictor.decoder, predictor.names, folder, "parquet", force, Escaper(verbatim))
        name, sizes = predictor.decoder.model.settings.model, {}
        for (kind, table), stem in zip(predictor.tables.items(), (ENTITIES, RELATIONS), strict=True):
            sizes[kind] = {"file": f"{stem}.parquet", "rows": table.count, "width": table.width}
        return {"out": str(folder), "model": name, "files": [*map(str, files)], "embeddings": sizes, "notes": []}
    contents = _contents(predictor, run)
    if folder and not is_table:
        return {"out": str(folder), **write_folder(contents, folder, earlier, inputs)}
    return deliver(embedding_tables(*_of_type(contents, node_type, run)), file, started)


def _open(run: Path, store: Any, version: int | None, score: Any) -> Predictor:
    if (task := task_of(run)) not in (AUTO, RECOMMENDER, COMPLETION):
        return open_predictor(run, store=store, score=score, version=version)
    if current := published(run, version, store=store, score=score):
        search = current.search
        if (name := search.best_embedding if task == COMPLETION else search.best_network) is None:
            raise InputError(f"{run}: has tried no network and no embeddings. Name some under `model` in its config.")
        return current if task == COMPLETION else current.network_predictor(name)  # type: ignore[no-any-return]
    refuse_flags(run, "a run of `graphmill train`", version=version, score=score)
    if task == COMPLETION:
        return TriplePredictor.of_run(run, store)
    from graphmill.prediction.gnn.run_predictor import RunPredictor

    return RunPredictor.open(run, store)


def _contents(predictor: Predictor, run: Path) -> Contents:
    from graphmill.prediction.export import contents
    from graphmill.prediction.gnn.published import PublishedPredictor
    from graphmill.prediction.gnn.run_predictor import RunPredictor
    from graphmill.prediction.graphs.predictor import GraphsPredictor
    from graphmill.prediction.streams.networks import PublishedNetwork

    if isinstance(predictor, RunPredictor) and not isinstance(predictor, PublishedNetwork):
        found = contents.of_network(predictor)
        found.embeddings = dict(sorted(found.embeddings.items(), key=lambda item: item[0] != predictor.node_type))
    elif isinstance(predictor, GraphsPredictor):
        found = contents.of_whole_graphs(predictor)
    elif isinstance(predictor, PublishedPredictor):
        found = contents.of_version(predictor)
    else:
        tables = {kind: (table.everyone(), table.rows) for kind, table in predictor.tables.items()}
        found = contents.Contents(predictor.summary, tables)
    if task_of(run) in (AUTO, RECOMMENDER, GRAPHS) and RunFolder(run).exists():
        record = RunFolder(run).read_record()
        if (kept := record.results["model"]) != (best := record.model["search"]["best_network"]):
            found.notes.insert(
                0, f"This is the run's best network, {best}. `predict` uses {kept}, so it answers otherwise."
            )
    return found


def _of_type(contents: Contents, kind: str | None, run: Path) -> tuple[pa.Array, Array]:
    if kind is not None and kind not in contents.embeddings:
        raise InputError(f"--node-type {kind}: {run} has no embeddings of that. {suggest(kind, contents.embeddings)}")
    return contents.embeddings[kind or next(iter(contents.embeddings))]
