"""The tables that `predict` writes from a `RunPredictor`, a piece at a time."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec import Struct

from graphmill.inference.base import OutputChunk
from graphmill.inference.scratch import ScratchFile
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.gnn.published import PublishedPredictor
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.sources.id_files import read_id_file
from graphmill.sources.ids import IdIndex, ids_of
from graphmill.store import NODE, Text
from graphmill.store.arrays import gather_mapped
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError, suggest
from graphmill.tasks.targets import Target

_PIECE_ROWS, _PIECE_FLOATS = 1 << 16, 1 << 21
_USUAL_TOP_K = 10


class PredictionQuery(Struct):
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
    version: int | None = None  # of a stream

    @property
    def about_links(self) -> bool:
        return bool(self.top_k or self.keep_known or self.candidates is not None or self.candidates_file)

    @property
    def names_nodes(self) -> bool:
        return self.ids is not None or self.ids_file is not None


def answer(predictor: RunPredictor, query: PredictionQuery) -> Iterator[pa.Table]:
    task, run = predictor.task, predictor.folder.path
    if query.about_links and (task in ("node", "edge") or query.embeddings):
        cause = "writes embeddings" if task in ("link", "embed") else "does not predict links"
        raise InputError(f"{run}: {cause} here. Leave out --top-k, --candidates and --keep-known.")
    other_type = query.node_type not in (None, predictor.node_type)
    if (task != "node" or other_type) and (query.embeddings or (task == "embed" and not query.about_links)):
        _refuse(query.split, "--split", "embeddings of this run")
        return _embeddings(predictor, query)
    _refuse(other_type, "--node-type", f"predictions, which are for {predictor.node_type!r}; it does to --embeddings")
    if task == "edge":
        _refuse(query.names_nodes, "--ids", "predictions for edges")
        return _edges(predictor, query.split)
    if task == "node":
        return _nodes(predictor, query)
    _refuse(query.split, "--split", "recommendations")
    return _links(predictor, query)


def with_embeddings(table: pa.Table, rows: Array) -> pa.Table:
    return table.append_column("embedding", pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1]))


def _refuse(given: object, flag: str, what: str) -> None:
    if given:
        raise InputError(f"{flag}: does not apply to {what}. Leave it out.")


def in_pieces(rows: Array, width: int) -> Iterator[Array]:
    """Each row gives `width` numbers. There is at least one piece, so that a file without rows has its header."""
    size = min(_PIECE_ROWS, max(1, _PIECE_FLOATS // width))
    return (rows[start : start + size] for start in range(0, max(1, len(rows)), size))


def _chosen(predictor: RunPredictor, query: PredictionQuery, kind: str) -> Array:
    if not query.names_nodes:
        return np.arange(predictor.graph.node_sets[kind].count)
    return listed_nodes(query, predictor.graph.node_sets, predictor.index(kind))


def listed_nodes(query: PredictionQuery, node_types: Collection[str], index: IdIndex) -> Array:
    if query.ids_file:
        return read_id_file(query.ids_file, node_types, index, encoding=query.encoding)[0]
    return index.numbers(query.ids or ())


def _split(predictor: RunPredictor, splits: dict[str, Array], name: str) -> Array:
    if name not in splits:
        raise InputError(f"{predictor.graph.name}: has no split {name!r}. {suggest(name, splits)}")
    return splits[name]


def _nodes(predictor: RunPredictor, query: PredictionQuery) -> Iterator[pa.Table]:
    """The ranks divide the inference, and no table of all nodes' outputs is ever in memory."""
    kind, listed = predictor.node_type, None
    nodes = predictor.graph.node_sets[kind]
    members = _split(predictor, nodes.splits, query.split) if query.split else None
    if query.names_nodes and predictor.ranks.rank == 0:
        listed = listed_nodes(query, predictor.graph.node_sets, predictor.index())
        listed = listed if members is None else listed[np.isin(listed, members)]
    ids, target, chunks = names_to_arrow(ids_of(nodes)), predictor.target, predictor.chunks(query.embeddings, listed)
    if listed is not None:
        return _in_listed_order(ids, target, chunks, listed, predictor.scratch)
    wanted = np.full(nodes.count, members is None)
    wanted[members if members is not None else []] = True

    def table_of(chunk: OutputChunk) -> pa.Table:
        table = pa.table({"id": ids[chunk.start : chunk.stop], **target.predictions(chunk.logits)})
        table = table if chunk.embeddings is None else with_embeddings(table, chunk.embeddings)
        return table if members is None else table.filter(wanted[chunk.start : chunk.stop])

    return map(table_of, chunks)


def _in_listed_order(
    ids: pa.Array, target: Target, chunks: Iterator[OutputChunk], nodes: Array, scratch: Path | None
) -> Iterator[pa.Table]:
    """Chunks come in the graph's order and `nodes` in the user's, so their rows wait in a file."""
    ascending, places = np.unique(nodes, return_inverse=True)
    with ExitStack() as files:
        kept: list[ScratchFile] = []  # the logits, and the embeddings if they are wanted
        for chunk in chunks:
            first, stop = ascending.searchsorted([chunk.start, chunk.stop])
            parts = [part for part in (chunk.logits, chunk.embeddings) if part is not None]
            for width in (part.shape[1] for part in parts[len(kept) :]):
                kept.append(files.enter_context(closing(ScratchFile(len(ascending), width, width, scratch))))
            for file, part in zip(kept, parts, strict=True):
                file.write(first, part[ascending[first:stop] - chunk.start] if chunk.nodes is None else part)
        maps = [file.mapped() for file in kept]
    for some in in_pieces(places, sum(rows.shape[1] for rows in maps)):
        logits, *embeddings = (gather_mapped(rows, some) for rows in maps)
        table = pa.table({"id": ids.take(ascending[some]), **target.predictions(logits)})
        yield with_embeddings(table, *embeddings) if embeddings else table


def answer_published(predictor: PublishedPredictor, query: PredictionQuery) -> Iterator[pa.Table]:
    for flag, given in {"--split": query.split, "--top-k": query.about_links}.items():
        _refuse(given, flag, "a stream's model of nodes")
    table, ids = predictor.table(query.node_type), predictor.nodes.everyone()
    if query.names_nodes:
        ids = ids.take(listed_nodes(query, [NODE], IdIndex(Text.of(ids.to_pylist()), NODE)))
    for some in in_pieces(np.arange(len(ids)), table.width):
        rows = predictor.predictions(own := ids.take(some).to_pylist())
        yield with_embeddings(rows, predictor.embeddings(own)) if query.embeddings else rows


def _embeddings(predictor: RunPredictor, query: PredictionQuery) -> Iterator[pa.Table]:
    """With a column `type` where there are several, whose ids are then all text."""
    one = query.node_type or query.names_nodes
    kinds = [predictor.index(query.node_type).what] if one else list(predictor.graph.node_sets)
    for kind in kinds:
        for some in in_pieces(_chosen(predictor, query, kind), predictor.settings.hidden):
            ids = predictor.ids(kind, some)
            several = {"id": ids.cast(pa.large_string()), "type": pa.repeat(kind, len(some))}
            yield with_embeddings(
                pa.table(several if len(kinds) > 1 else {"id": ids}), predictor.embeddings_of(kind, some)
            )


def _edges(predictor: RunPredictor, split: str | None) -> Iterator[pa.Table]:
    edges = predictor.examples.given
    if split:
        edges = _split(predictor, predictor.examples.splits, split)
    return map(predictor.edge_table, in_pieces(edges, 1))


def _links(predictor: RunPredictor, query: PredictionQuery) -> Iterator[pa.Table]:
    sources, among = _chosen(predictor, query, predictor.node_type), None
    if query.candidates_file:
        indexes = predictor.index(predictor.target_type), predictor.index()
        *own_sources, among = read_id_file(
            query.candidates_file, predictor.graph.node_sets, indexes[0], indexes[1], query.encoding
        )
        if own_sources:
            asked = np.isin(own_sources[0], sources)
            yield predictor.pair_table(own_sources[0][asked], among[asked], query.top_k)
            return
    elif query.candidates is not None:
        among = predictor.index(predictor.target_type).numbers(query.candidates)
    k = query.top_k or _USUAL_TOP_K
    for some in in_pieces(sources, 2 * k):
        yield predictor.top_table(some, k, among, query.keep_known)
