"""The tables that `predict` writes from a `Predictor`, a piece at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec import Struct

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.gnn.predictor import Predictor
from graphmill.sources.ids import IdIndex, read_id_file
from graphmill.store import Graph
from graphmill.support.errors import InputError, suggest
from graphmill.tasks.examples.edges import split_examples

_PIECE_ROWS, _PIECE_FLOATS = 1 << 16, 1 << 21
_USUAL_TOP_K = 10


class Question(Struct):
    """The flags of `gnn predict` that say what is written. Ids are listed, or in a file."""

    embeddings: bool = False
    split: str | None = None
    node_type: str | None = None
    ids: list[str] | None = None
    ids_file: Path | None = None
    candidates: list[str] | None = None
    candidates_file: Path | None = None
    top_k: int | None = None
    keep_known: bool = False
    encoding: str | None = None  # of the files
    as_of: str | None = None

    @property
    def about_links(self) -> bool:
        return bool(self.top_k or self.keep_known or self.candidates is not None or self.candidates_file)

    @property
    def names_nodes(self) -> bool:
        return self.ids is not None or self.ids_file is not None


def answer(predictor: Predictor, question: Question) -> Iterator[pa.Table]:
    task, run = predictor.task, predictor.folder.path
    if question.about_links and (task in ("node", "edge") or question.embeddings):
        cause = "writes embeddings" if task in ("link", "embed") else "does not predict links"
        raise InputError(f"{run}: {cause} here. Leave out --top-k, --candidates and --keep-known.")
    other_type = question.node_type not in (None, predictor.node_type)
    if (task != "node" or other_type) and (question.embeddings or (task == "embed" and not question.about_links)):
        _refuse(question.split, "--split", "embeddings of this run")
        return _embeddings(predictor, question)
    _refuse(other_type, "--node-type", f"predictions, which are for {predictor.node_type!r}; it does to --embeddings")
    if task == "edge":
        _refuse(question.names_nodes, "--ids", "predictions for edges")
        return _edges(predictor, question.split)
    if task == "node":
        return _nodes(predictor, question)
    _refuse(question.split, "--split", "recommendations")
    return _links(predictor, question)


def with_embeddings(table: pa.Table, rows: Array) -> pa.Table:
    return table.append_column("embedding", pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1]))


def _refuse(given: object, flag: str, what: str) -> None:
    if given:
        raise InputError(f"{flag}: does not apply to {what}. Leave it out.")


def in_pieces(rows: Array, width: int) -> Iterator[Array]:
    """Each row gives `width` numbers. There is at least one piece, so that a file without rows has its header."""
    size = min(_PIECE_ROWS, max(1, _PIECE_FLOATS // width))
    return (rows[start : start + size] for start in range(0, max(1, len(rows)), size))


def _chosen(predictor: Predictor, question: Question, kind: str) -> Array:
    if not question.names_nodes:
        return np.arange(predictor.graph.node_sets[kind].count)
    return listed_nodes(question, predictor.graph, predictor.index(kind))


def listed_nodes(question: Question, graph: Graph, index: IdIndex) -> Array:
    if question.ids_file:
        return read_id_file(question.ids_file, graph.node_sets, index, encoding=question.encoding)[0]
    return index.numbers(question.ids or ())


def _split(predictor: Predictor, splits: dict[str, Array], name: str) -> Array:
    if name not in splits:
        raise InputError(f"{predictor.graph.name}: has no split {name!r}. {suggest(name, splits)}")
    return splits[name]


def _nodes(predictor: Predictor, question: Question) -> Iterator[pa.Table]:
    kind = predictor.node_type
    nodes = _chosen(predictor, question, kind)
    if question.split:
        nodes = nodes[np.isin(nodes, _split(predictor, predictor.graph.node_sets[kind].splits, question.split))]
    for some in in_pieces(nodes, predictor.settings.hidden if question.embeddings else 1):
        table = predictor.node_table(some)
        yield with_embeddings(table, predictor.embeddings_of(kind, some)) if question.embeddings else table


def _embeddings(predictor: Predictor, question: Question) -> Iterator[pa.Table]:
    """With a column `type` where there are several, whose ids are then all text."""
    one = question.node_type or question.names_nodes
    kinds = [predictor.index(question.node_type).what] if one else list(predictor.graph.node_sets)
    for kind in kinds:
        for some in in_pieces(_chosen(predictor, question, kind), predictor.settings.hidden):
            ids = predictor.ids(kind, some)
            several = {"id": ids.cast(pa.large_string()), "type": pa.repeat(kind, len(some))}
            yield with_embeddings(
                pa.table(several if len(kinds) > 1 else {"id": ids}), predictor.embeddings_of(kind, some)
            )


def _edges(predictor: Predictor, split: str | None) -> Iterator[pa.Table]:
    edges = predictor.examples.given
    if split:
        edges = _split(predictor, split_examples(predictor.graph, predictor.examples, predictor.settings), split)
    return map(predictor.edge_table, in_pieces(edges, 1))


def _links(predictor: Predictor, question: Question) -> Iterator[pa.Table]:
    sources, among = _chosen(predictor, question, predictor.node_type), None
    if question.candidates_file:
        indexes = predictor.index(predictor.target_type), predictor.index()
        *own_sources, among = read_id_file(
            question.candidates_file, predictor.graph.node_sets, indexes[0], indexes[1], question.encoding
        )
        if own_sources:
            asked = np.isin(own_sources[0], sources)
            yield predictor.pair_table(own_sources[0][asked], among[asked], question.top_k)
            return
    elif question.candidates is not None:
        among = predictor.index(predictor.target_type).numbers(question.candidates)
    k = question.top_k or _USUAL_TOP_K
    for some in in_pieces(sources, 2 * k):
        yield predictor.top_table(some, k, among, question.keep_known)
