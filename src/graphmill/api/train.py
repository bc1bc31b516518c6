"""`gm.train`: it finds the task, and hands it to whatever trains that."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from msgspec import Struct

from graphmill.api.frames import takes_frames
from graphmill.api.inspect import as_only_trial
from graphmill.api.jobs import load_sent, plugins_to_send, task_of_run
from graphmill.api.results import TrainedRun
from graphmill.runtime.modes import TIMEOUT
from graphmill.runtime.ranks import Ranks, launched_rank, run_job
from graphmill.runtime.ranks.service import serving
from graphmill.runtime.run_folder import (
    AUTO,
    COMPLETION,
    DATA,
    GRAPHS,
    RECOMMENDER,
    SEARCHES,
    RunFolder,
    StoreReference,
)
from graphmill.settings.auto import NETWORKS, TREES, AutoSettings
from graphmill.settings.completion import EMBEDDINGS, RULES
from graphmill.settings.keywords import given_keywords, off_their_defaults
from graphmill.store import LABEL, RELATION, Graph, open_store
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes

_RUNS = Path("graphmill-runs")
_OTHER_NAMES = {"for": "table", "for_": "table", "keep_column": "keep_columns"}
_AS_TEXT = ("examples", "warm_start", "window", "active", "label_delay", "budget", "as_of", "positive")
_PATHS = "examples", "warm_start"  # They may differ from one machine to the next.
_OF_ANY = {"resume", "force", "memory", "model", "node_type", "edge_type", "procs", "rank_timeout"}
_ONLY_OURS = set(AutoSettings.__struct_fields__) - {
    "task",
    "as_of",
    "split",
    "split_fractions",
    "metric",
    "positive",
    "seed",
    "repeats",
    "top_k",
}

log = logging.getLogger("graphmill")


@takes_frames
def train(
    store: str | Path | Graph | Mapping[str, Any] | None,
    out: str | Path | None = None,
    *,
    references: Mapping[str, Any] | None = None,
    label: str | None = None,
    graph_name: str | None = None,
    dataset: str | None = None,
    num_feats: int | None = None,
    preset: str | None = None,
    resume: bool = False,
    force: bool = False,
    mode: str | None = None,
    precision: str | None = None,
    num_workers: int = 0,
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
    memory: int | str | None = None,
    cache: int | str | None = None,
    direct_io: bool | None = None,
    profile: bool = False,
    **settings: Any,
) -> TrainedRun:
    """Train the best model for some data, as `graphmill train` does.

    With a `model`, or any setting of a network such as `epochs`, it trains that one network as `graphmill gnn train`
    does. A list of models, such as `model=["trees", "gat"]`, limits what is tried.

    Args:
        store: A store's path, a `Graph`, or a database as a dict of data frames by name, as `gm.from_tables` takes it.
            What is given in memory is saved in the run.
            `procs` or torchrun divide the search among ranks.
        out: The run's folder. By default a new one in `./graphmill-runs`.
        references: With a dict of data frames, such as `{"orders.customer_id": "customers"}`. Others are found.
        label: With a dict of data frames, a column to predict, such as `"customers.churned"`.
        **settings: The command's other flags, such as `table="customers"` for `--for`, or `budget="10m"`.

    Returns:
        What `--json` prints, as a dict that shows itself as a table. It has `predict`, `evaluate`, `explain` and
        `export`.
    """
    flags = off_their_defaults(train, locals()) | given_keywords(settings)
    given = {
        _OTHER_NAMES.get(name, name): value for name, value in flags.items() if name not in ("references", "label")
    }
    if isinstance(store, Mapping):
        from graphmill.interop.databases import from_tables

        store = from_tables(store, references, label)
    elif references is not None or label is not None:
        name = "references" if label is None else "label"
        raise InputError(f"{name}= describes a dict of data frames. Give one, or leave it out.")
    elif not isinstance(store, str | os.PathLike | Graph | None):
        raise InputError(
            f"a {type(store).__name__} cannot be trained on as it is. Give a dict of data frames by name, or make a "
            "graph of it with gm.from_pandas, gm.from_pyg or gm.from_networkx."
        )
    folder = _new_folder(resume) if out is None else Path(out)
    if type(store) is Graph:
        return TrainedRun(_with_saved_graph(store, RunFolder(folder), lambda path: _route(path, folder, given)))
    return TrainedRun(_route(store, folder, given))


def _new_folder(resume: bool) -> Path:
    """So that a notebook's cell can be run again, and no model is lost by it."""
    if resume or launched_rank() is not None:
        raise InputError(f"{'a resume' if resume else 'every rank'} needs the run's folder. Give it as `out`.")
    numbers = [int(path.name) for path in _RUNS.glob("*") if path.name.isascii() and path.name.isdecimal()]
    return _RUNS.absolute() / str(max(numbers, default=0) + 1)


def _route(store: Any, out: Path, given: dict[str, Any]) -> dict[str, Any]:
    from graphmill.partition import is_partition, open_partition
    from graphmill.partition.reader import holds_whole_graphs

    if holds_whole_graphs(store):
        return _as_job(GRAPHS, Path(store), out, given)
    if not isinstance(store, str | Path):
        return _one_model(store, out, given, triples=False)
    model, timeout = given.get("model"), given.get("rank_timeout", TIMEOUT)
    asks_search = bool(given.keys() & _ONLY_OURS - {"budget", "table"}) or model in (TREES, NETWORKS)
    asks_search |= isinstance(model, list | tuple)
    settings = given.keys() - _OF_ANY - set(AutoSettings.__struct_fields__)
    one = (not asks_search and model is not None) or bool(settings) or given.get("task") == "embed"
    if of_links := given.get("task") == "link":  # A lone network needs no ranker.
        one |= isinstance(model, list | tuple) and len(model) == 1 and model[0] not in (TREES, NETWORKS)
    elif given.keys() & {"repeats", "top_k"}:
        one = True
    parts = open_partition(store) if is_partition(store) else None
    triples = bool(parts and parts.manifest.kind == "triples") or _holds_triples(
        parts.graph if parts else open_store(store), given
    )
    one &= not (triples and model in (RULES, EMBEDDINGS))
    if given.get("resume") and (task := task_of_run(out, timeout, True)):
        one, of_links = task not in SEARCHES, task == RECOMMENDER
    # A warm start on triples goes on with one model's embeddings.
    if (one or "warm_start" in given) if triples else (one and not (asks_search and settings)):
        return _one_model(store, out, given, triples=triples)
    return _as_job(COMPLETION if triples else RECOMMENDER if of_links else AUTO, Path(store), out, given)


def _as_job(task: str, store: Path, out: Path, given: dict[str, Any]) -> dict[str, Any]:
    resume, force = (bool(given.pop(name, False)) for name in ("resume", "force"))
    procs, timeout = given.pop("procs", 1), given.pop("rank_timeout", TIMEOUT)
    memory = None if task == COMPLETION else as_bytes(given.pop("memory", None))
    plugins = plugins_to_send(procs) if task in (AUTO, RECOMMENDER) else []
    request = _SearchRequest(task, store, out, as_settings(given, task), resume, force, memory, plugins)
    return run_job(_search, request, procs=procs, timeout=timeout)


class _SearchRequest(Struct):
    task: str
    store: Path
    out: Path
    given: dict[str, Any]
    resume: bool
    force: bool
    memory: int | None
    plugins: list[str]


def _search(ranks: Ranks, request: _SearchRequest) -> dict[str, Any]:
    load_sent(ranks, request.plugins)
    flags = {f"--{name.replace('_', '-')}": value for name, value in request.given.items() if name not in _PATHS}
    ranks.require_equal(flags | {"--resume": request.resume, "--memory": request.memory, "the task": request.task})
    how: dict[str, Any] = {"resume": request.resume, "force": request.force, "ranks": ranks}
    with serving(ranks):
        if request.task == COMPLETION:
            from graphmill.training.completion.train import train_completion

            return train_completion(request.store, request.out, request.given, **how)

        from graphmill.sources.opening import hold_to_read, open_graph

        search: Callable[..., dict[str, Any]]
        if request.task == GRAPHS:
            from graphmill.training.graphs.train import train_graphs as search
        elif request.task == RECOMMENDER:
            from graphmill.training.links.train import train_recommender as search
        else:
            from graphmill.training.auto.train import train_best as search
        graph = hold_to_read(open_graph(request.store, None), ranks)
        return search(graph, request.out, request.given, memory=request.memory, **how)


def as_settings(given: dict[str, Any], task: str = AUTO) -> dict[str, Any]:
    """With the names and the types of `AutoSettings`. Of whole graphs, a lone `model` differs from a list of one."""
    names = (
        _OTHER_NAMES | {"node_type": "table", "edge_type": "table"} | ({} if task == GRAPHS else {"model": "models"})
    )
    given = {names.get(name, name): _as_text(value) if name in _AS_TEXT else value for name, value in given.items()}
    return given | {name: [given[name]] for name in ("models", "keep_columns") if isinstance(given.get(name), str)}


def _as_text(value: object) -> str:
    if not isinstance(value, timedelta):
        return str(value)
    return f"{value.total_seconds():f}s" if value % timedelta(days=1) else f"{value.days}d"


def _holds_triples(graph: Graph, given: dict[str, Any]) -> bool:
    parts: list[Any] = [*graph.node_sets.values(), *graph.edge_sets.values()]
    related = len(graph.edge_sets) == 1 and RELATION in graph.edges.columns
    asked = given.keys() & {"task", "target", "examples"}
    return related and not asked and not any(LABEL in part.columns for part in parts)


def _one_model(store: Any, out: Path, given: dict[str, Any], *, triples: bool) -> dict[str, Any]:
    """Its own settings decide how long it trains, and no budget."""
    if "budget" in given:
        log.warning("--budget does not apply: this trains one model, for as long as its own settings say")
    given = {name: value for name, value in given.items() if name != "budget"}
    if isinstance(model := given.get("model"), list | tuple) and len(model) == 1:
        given["model"] = model[0]
    if wrong := sorted(given.keys() & _ONLY_OURS - ({"warm_start"} if triples else {"table"})):
        raise InputError(
            f"--{wrong[0].replace('_', '-')}: applies where labels are predicted by a search. Leave it out."
        )
    if triples:
        from graphmill.training.kge.train import train as train_embeddings

        results = train_embeddings(store, out, **given)
    else:
        from graphmill.training.gnn.train import train as train_network

        if "table" in given:
            given["edge_type" if given.get("task") in ("edge", "link", "embed") else "node_type"] = given.pop("table")
        results = train_network(store, out, **given)
    return as_only_trial(results, triples=triples)


def _with_saved_graph(graph: Graph, folder: RunFolder, work: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """The store waits beside the run until that has finished, and so has a folder that is sure to stay."""
    folder.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.path.name}.", dir=folder.path.parent) as scratch:
        graph.save(saved := Path(scratch, "store"))
        try:
            results = work(saved)
        except InputError as error:
            error.args = (str(error).replace(str(saved), "the graph"),)
            raise
        with folder.writing():
            folder.make_own(DATA)
            if not (home := folder.path / DATA / "store").exists():
                shutil.move(saved, home)
            record = folder.read_record()
            record.store = StoreReference(str(home.resolve()), f"{DATA}/store", record.store.digest)
            folder.write_record(record)
    return results
