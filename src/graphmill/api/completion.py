"""`gm.predict` and `gm.explain` on a search on triples."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.api.predict import Delivery
from graphmill.ingest.options import Options
from graphmill.kernels.cpu.jit import Array
from graphmill.models.completion.facts import distinct
from graphmill.prediction.completion.explanation import Explainer
from graphmill.prediction.completion.predictor import Choice, CompletionPredictor
from graphmill.prediction.kge.display import askable, display_names, with_names
from graphmill.prediction.kge.predictor import BLANK, PARTS, checked_k
from graphmill.prediction.kge.query_files import read_names, read_queries, read_timed_queries
from graphmill.prediction.kge.trained_model import listed, numbered
from graphmill.prediction.names import DisplayNames
from graphmill.prediction.opening import published
from graphmill.sources.vocabularies import Vocabulary
from graphmill.support.errors import InputError

_ROWS_AT_A_TIME = 2_000_000
_ONE_WAY = "give two of --head, --relation and --tail to find the third; or else one of --queries, --ids and --split."

log = logging.getLogger("graphmill")


def predict(
    run: Path,
    delivery: Delivery,
    *,
    store: str | Path | None = None,
    head: Any = None,
    relation: Any = None,
    tail: Any = None,
    queries: str | Path | None = None,
    ask: str | None = None,
    ids: str | Path | Iterable[object] | None = None,
    split: str | None = None,
    embeddings: bool = False,
    at: object = None,
    top_k: int = 10,
    candidates: str | Path | Iterable[object] | None = None,
    candidate_type: Any = None,
    keep_known: bool = False,
    exclude_known: bool = False,
    names: str | Path | None = None,
    encoding: str | None = None,
    time_format: str | None = None,
    version: int | None = None,
    **others: Any,
) -> Any:
    if others:
        remedy = "Give --queries." if "examples" in others else "Leave it out."
        raise InputError(f"--{next(iter(others)).replace('_', '-')}: {run} is a model of triples. {remedy}")
    parts = sum(part is not None for part in (head, relation, tail))
    if parts not in (0, 2) or bool(parts) + sum(one is not None for one in (queries, ids, split)) > 1:
        raise InputError(_ONE_WAY)
    if (ask and queries is None) or ask not in (None, *PARTS):
        raise InputError("--ask names the part, head, relation or tail, that each row of --queries asks for.")
    if embeddings and (parts or any(one is not None for one in (queries, split, at))):
        raise InputError("--embeddings: are those of entities, after all the data. Give --ids, and no query or time.")
    if keep_known and exclude_known:
        raise InputError("--keep-known and --exclude-known contradict each other. Give one.")
    predictor: CompletionPredictor = published(run, version, store=store, split=split)
    predictor = predictor or CompletionPredictor(run, store, as_evaluated=split is not None, ranks=delivery.ranks)
    shown, before = display_names(predictor, names, encoding), predictor.time_of(at)
    known = askable(predictor, shown)
    entities, times = known[0], None
    if embeddings:
        rows = np.arange(len(entities)) if ids is None else _numbers(ids, entities, encoding)
        return delivery(with_names(table, shown) for table in predictor.rows_of(rows))
    if split is not None:
        asked, times = _of_split(predictor, split)
    elif queries is not None and predictor.search.timed:
        options = Options(encoding=encoding, time_format=time_format)
        asked, times = read_timed_queries(Path(queries), known, ask, options, predictor.search.dated)
    elif queries is not None:
        asked = read_queries(Path(queries), known, ask, encoding)
    elif parts:
        asked = numbered((head, relation, tail), known)
    else:
        asked = np.arange(len(entities)) if ids is None else _numbers(ids, entities, encoding)
    times = np.full(len(asked), before) if times is None else np.where(np.isnan(times), before, times)
    asks_relation = asked[:, 1] == BLANK if asked.ndim == 2 else np.zeros(1, bool)
    if (candidates is not None or candidate_type is not None) and asks_relation.any() != asks_relation.all():
        raise InputError(f"{queries}: asks for entities and for relations, so no one set of candidates fits. Split it.")
    answers = known[int(asks_relation.any())]
    kinds = None if candidate_type is None else listed(candidate_type)
    among = predictor.among(answers, None if candidates is None else _numbers(candidates, answers, encoding), kinds)
    delivery.require_same(asked, times, among)
    k = checked_k(top_k, max(len(entities), len(answers)), 1 if delivery.out and len(asked) else len(asked))
    choice = Choice(k, keep_known if keep_known or exclude_known else None, among)
    if parts and len(asked) == 1 and not (asks_relation[0] or keep_known or predictor.search.timed):
        _mention_known(predictor, asked)
    return delivery(_tables(predictor, asked, times, choice, shown))


def explain(
    run: Path,
    id: object,
    parts: tuple[Any, ...],
    at: object,
    store: str | Path | None,
    top: int,
    names: Any,
    encoding: str | None,
    version: int | None = None,
) -> dict[str, Any]:
    given = sum(part is not None for part in parts)
    if given == 1 or (given and id is not None):
        raise InputError("give --id, or two or three of --head, --relation and --tail.")
    predictor: CompletionPredictor = published(run, version, store=store) or CompletionPredictor(run, store)
    known = askable(predictor, shown := display_names(predictor, names, encoding))
    explainer, before = Explainer(predictor, shown, top), predictor.time_of(at)
    if given:
        found = explainer.of_triple(numbered([None if one is None else [one] for one in parts], known)[0], before)
    elif id is not None:
        found = explainer.of_entity(int(known[0].numbers([id])[0]), before)
    else:
        found = explainer.overall()
    return {"run": str(run), "model": predictor.search.kept, **found}


def _tables(
    predictor: CompletionPredictor, asked: Array, times: Array, choice: Choice, shown: DisplayNames | None
) -> Iterator[pa.Table]:
    """`asked` has queries, or entities."""
    for first in range(0, len(asked), step := max(1, _ROWS_AT_A_TIME // (3 * choice.k))):
        some = slice(first, first + step)
        if asked.ndim == 1:
            table = predictor.about(asked[some], times[0], choice)
        else:
            table = predictor.complete(asked[some], times[some], choice, first)
        if np.isfinite(times).any():
            own = times[table["query"].to_numpy()] if asked.ndim == 2 else np.full(len(table), times[0])
            column = pa.array(np.where(np.isfinite(own), own, 0), mask=~np.isfinite(own))
            column = column.cast(pa.int64()).cast(pa.timestamp("us")) if predictor.search.dated else column
            table = table.add_column(table.column_names.index("tail") + 1, "time", column)
        yield with_names(table, shown)


def _mention_known(predictor: CompletionPredictor, query: Array) -> None:
    if count := len(predictor.completer.facts.answers(predictor.queries(query, np.inf)).ids):
        log.info(f"known answers are left out: {count:,}. --keep-known lists them first.")


def _of_split(predictor: CompletionPredictor, split: str) -> tuple[Array, Array]:
    """Its different queries: each triple asks for its tail and for its head."""
    queries, _ = distinct(predictor.completer.facts.queries_of(predictor.graph.split(split))[0])
    asked = np.stack([queries.anchors, queries.relations >> 1, np.full(len(queries.anchors), BLANK)], 1)
    return np.where(queries.relations[:, None] % 2, asked[:, ::-1], asked), queries.before


def _numbers(given: Any, names: Vocabulary, encoding: str | None) -> Array:
    return read_names(Path(given), names, encoding) if isinstance(given, str | Path) else names.numbers(listed(given))
