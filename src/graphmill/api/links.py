"""`gm.predict` for a recommender."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.api.predict import Delivery
from graphmill.ingest.options import Options
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.links.conditions import matching
from graphmill.prediction.links.evaluation import held_out
from graphmill.prediction.links.predictor import Choice, Counts, LinkPredictor
from graphmill.prediction.opening import published
from graphmill.retrieval.signals import NewLinks
from graphmill.settings.gnn import check_top_k
from graphmill.sources.id_files import read_any_ids, read_id_file, read_links
from graphmill.sources.ids import id_texts
from graphmill.sources.opening import open_graph
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes

Ids = str | Path | Iterable[object]

log = logging.getLogger("graphmill")


def predict(
    run: Path,
    delivery: Delivery,
    *,
    store: str | Path | None = None,
    graph_name: str | None = None,
    at: object = None,
    as_of: object = None,
    ids: Ids | None = None,
    links: Any = None,
    split: str | None = None,
    top_k: int | None = None,
    candidates: Ids | None = None,
    where: str | Iterable[str] = (),
    keep_known: bool = False,
    exclude_known: bool = False,
    names: str | Path | None = None,
    encoding: str | None = None,
    time_format: str | None = None,
    memory: int | str | None = None,
    version: int | None = None,
    **others: Any,
) -> Any:
    resources = "mode", "direct_io"  # They change no answer.
    if wrong := [name for name, value in others.items() if value and name not in resources]:
        raise InputError(f"--{wrong[0].replace('_', '-')}: does not apply to {run}, a recommender. Leave it out.")
    if keep_known and exclude_known:
        raise InputError("--keep-known and --exclude-known contradict each other. Give one.")
    if split is not None and (at, as_of, links) != (None, None, None):
        raise InputError("--split says what is known, and when. Leave out --at and --links.")
    graph = open_graph(store, graph_name) if graph_name else store
    at = as_of if at is None else at
    predictor: LinkPredictor = published(run, version, at, as_bytes(memory), store=graph, split=split)
    predictor = predictor or LinkPredictor(run, graph, at, as_bytes(memory), delivery.ranks)
    predictor.read_names(names, encoding)
    check_top_k(k := predictor.search.settings.top_k if top_k is None else top_k)
    options = Options(encoding=encoding, time_format=time_format)
    asked, sources, new_links = _sources(predictor, ids, links, options)
    delivery.require_same(sources, *new_links or ())
    if split is not None:
        queries, model, _ = held_out(predictor, split)
        predictor.counts = Counts(queries.index, model, queries.offered)
        rows = np.flatnonzero(np.isin(sources, queries.evaluation.ranked))
        asked, sources = asked.take(rows), sources[rows]
    among, conditions = None, [where] if isinstance(where, str) else [*map(str, where)]
    if conditions:
        among = matching(predictor.columns[predictor.targets.what], conditions)
    if candidates is not None:
        *own_sources, listed = _candidates(predictor, candidates, encoding)
        delivery.require_same(*own_sources, listed)
        if own_sources:
            if links is not None:
                raise InputError(f"{candidates}: lists pairs, which are scored without --links. List targets alone.")
            kept = np.isin(own_sources[0], sources) & (True if among is None else among[listed])
            return delivery(iter([predictor.pair_table(own_sources[0][kept], listed[kept], top_k)]))
        among = np.isin(np.arange(len(predictor.targets.ids)), listed) & (True if among is None else among)
    if among is not None and not among.any():
        raise InputError(f"no {predictor.targets.what} meets --where and --candidates. Ask for less.")
    choice = Choice(int(k), bool(keep_known), bool(exclude_known), among)
    tables: Iterator[pa.Table] = predictor.top_tables(asked, sources, choice, new_links)
    return delivery(tables)


def _is_file(given: object) -> TypeGuard[str | Path]:
    return isinstance(given, str | Path)


def _candidates(predictor: LinkPredictor, given: Any, encoding: str | None) -> list[Array]:
    if not _is_file(given):
        return [predictor.targets.numbers(given)]
    return read_id_file(Path(given), predictor.graph.node_sets, predictor.targets, predictor.sources, encoding)


def _sources(
    predictor: LinkPredictor, ids: Any, links: Any, options: Options
) -> tuple[pa.Array, Array, NewLinks | None]:
    """Their ids, their numbers or -1, and their new links."""
    index, kinds = predictor.sources, predictor.graph.node_sets
    if ids is None and links is None:
        there = predictor.sources_there()
        return index.ids.take(there), there, None
    whose, targets = _new_links(predictor, links, options)
    asked = pc.unique(whose)
    if ids is not None:
        asked = read_any_ids(Path(ids), kinds, index, options.encoding) if _is_file(ids) else _texts(ids)
    sources, new_links = index.find(asked), None
    is_new = (sources < 0) & ~pc.is_in(asked, whose).to_numpy(zero_copy_only=False)
    if is_new.any():
        first = index.unknown(asked[int(is_new.argmax())].as_py())
        log.warning(f"{is_new.sum():,} of the {len(asked):,} ids are new, and get what is popular now: {first}")
    if len(whose):
        pairs = pa.table({"id": whose, "target": targets, "order": np.arange(len(whose))}).filter(targets >= 0)
        joined = pairs.join(pa.table({"id": asked, "query": np.arange(len(asked))}), "id", join_type="inner")
        joined = joined.sort_by([("query", "ascending"), ("order", "ascending")])
        new_links = NewLinks(joined["query"].to_numpy(), joined["target"].to_numpy())
    return index.ids.take(sources) if (sources >= 0).all() else asked, sources, new_links


def _new_links(predictor: LinkPredictor, links: Any, options: Options) -> tuple[pa.Array, Array]:
    """Their sources' ids and their targets' numbers or -1, the earliest first."""
    if _is_file(links):
        whose, targets, times = read_links(
            Path(links), predictor.graph.node_sets, predictor.sources, predictor.targets, options
        )
        if times is not None and predictor.until is not None:
            if (times.dtype.kind == "M") != isinstance(predictor.until, np.datetime64):
                raise InputError(f"{links}: its times cannot be compared with --at. Write them as the store has them.")
            whose, targets = (ids[: np.count_nonzero(times <= predictor.until)] for ids in (whose, targets))
    else:
        pairs = [] if links is None else list(links)
        if not all(isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2 for pair in pairs):
            raise InputError("links: is neither a table nor a list of pairs. Give pairs of a source and a target.")
        whose, targets = (_texts([pair[end] for pair in pairs]) for end in (0, 1))
    if (unknown := (found := predictor.targets.find(targets)) < 0).any():
        cause = predictor.targets.unknown(targets[int(unknown.argmax())].as_py())
        if unknown.all():
            raise InputError(f"{links if _is_file(links) else 'links'}: {cause}")
        log.warning(f"{unknown.sum():,} of the {len(found):,} new links are passed over: {cause}")
    return whose, found


def _texts(ids: Iterable[object]) -> pa.Array:
    return pa.array(id_texts(ids), pa.large_string())
