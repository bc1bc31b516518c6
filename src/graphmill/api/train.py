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

from graphmill.api.frames import takes_frames
from graphmill.api.inspect import as_only_trial
from graphmill.api.results import TrainedRun
from graphmill.runtime.modes import TIMEOUT
from graphmill.runtime.run_folder import AUTO, COMPLETION, DATA, RECOMMENDER, RunFolder, StoreReference
from graphmill.settings.auto import NETWORKS, TREES, AutoSettings
from graphmill.settings.completion import EMBEDDINGS, RULES
from graphmill.settings.keywords import given_keywords, off_their_defaults
from graphmill.store import LABEL, RELATION, Graph, open_store
from graphmill.store.whole_graphs import holds_whole_graphs
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes

_RUNS = Path("graphmill-runs")
_OTHER_NAMES = {"for": "table", "for_": "table", "keep_column": "keep_columns"}
_AS_TEXT = ("examples", "warm_start", "window", "active", "label_delay", "budget", "as_of", "positive")
_OF_ANY = {"resume", "force", "memory", "model", "node_type", "edge_type"}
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
            On a partition, `procs` or torchrun divide the search among ranks.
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
    from graphmill.runtime.ranks import launched_rank

    if resume or launched_rank() is not None:
        raise InputError(f"{'a resume' if resume else 'every rank'} needs the run's folder. Give it as `out`.")
    numbers = [int(path.name) for path in _RUNS.glob("*") if path.name.isascii() and path.name.isdecimal()]
    return _RUNS.absolute() / str(max(numbers, default=0) + 1)


def _route(store: Any, out: Path, given: dict[str, Any]) -> dict[str, Any]:
    from graphmill.api.jobs import is_job, run_facts
    from graphmill.partition import is_partition, open_partition
    from graphmill.runtime.ranks import launched_rank
    from graphmill.sources.opening import hold_to_read, open_graph

    if holds_whole_graphs(store):
        from graphmill.training.graphs.train import train_graphs

        return train_graphs(store, out, given)
    model, on_parts = given.get("model"), isinstance(store, str | Path) and is_partition(store)
    asks_search = bool(given.keys() & _ONLY_OURS - {"budget", "table"}) or model in (TREES, NETWORKS)
    asks_search |= isinstance(model, list | tuple)
    ranks = {name: given[name] for name in ("procs", "rank_timeout") if name in given and on_parts}
    settings = given.keys() - _OF_ANY - {*AutoSettings.__struct_fields__, *ranks}
    one = (not asks_search and model is not None) or bool(settings) or given.get("task") == "embed"
    if of_links := given.get("task") == "link":  # A lone network needs no ranker.
        one |= isinstance(model, list | tuple) and len(model) == 1 and model[0] not in (TREES, NETWORKS)
    elif given.keys() & {"repeats", "top_k"}:
        one = True
    if not isinstance(store, str | Path) or (launched_rank() is not None and not on_parts):
        return _one_model(store, out, given, triples=False)
    if on_parts and open_partition(store).manifest.kind == "triples":
        return _one_model(store, out, given, triples=True)
    if given.get("resume") and (task := run_facts(out, store, given.get("rank_timeout", TIMEOUT), True).task):
        one, of_links = task not in (AUTO, RECOMMENDER), task == RECOMMENDER
    if not on_parts and _holds_triples(open_store(store), given):
        return _of_triples(store, out, given, one and model not in (RULES, EMBEDDINGS))
    if of_links and not one and on_parts and is_job(given.get("procs", 1)):
        log.warning("on several ranks this trains one network: the counts and the ranker need all links in one process")
        one = True
    if one and not (asks_search and settings):
        return _one_model(store, out, given, triples=False)

    from graphmill.training.auto.train import train_best, train_best_on_parts
    from graphmill.training.links.train import train_recommender

    resources: dict[str, Any] = {name: bool(given.pop(name, False)) for name in ("resume", "force")}
    resources["memory"] = as_bytes(given.pop("memory", None))
    flags = as_settings({key: given[key] for key in given if key not in ranks})
    if on_parts and not of_links:
        return train_best_on_parts(Path(store), out, flags, **resources, **ranks)
    search = train_recommender if of_links else train_best
    return search(hold_to_read(open_graph(store, None)), out, flags, **resources)


def _of_triples(store: str | Path, out: Path, given: dict[str, Any], one: bool) -> dict[str, Any]:
    """A warm start goes on with one model's embeddings."""
    if given.get("resume") and (folder := RunFolder(out)).exists():
        one = (folder.replacement if folder.replacement.exists() else folder).read_record().task != COMPLETION
    if one or "warm_start" in given:
        return _one_model(store, out, given, triples=True)

    from graphmill.training.completion.train import train_completion

    resources: dict[str, Any] = {name: bool(given.pop(name, False)) for name in ("resume", "force")}
    return train_completion(Path(store), out, as_settings(given), **resources)


def as_settings(given: dict[str, Any]) -> dict[str, Any]:
    """With the names and the types of `AutoSettings`."""
    names = _OTHER_NAMES | {"model": "models", "node_type": "table", "edge_type": "table"}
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
