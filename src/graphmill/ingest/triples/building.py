"""From the tables of a knowledge graph to its `Graph`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from graphmill.ingest.arrays import unless_numbers
from graphmill.ingest.edges import EdgeRules, build_edges, check_node_count
from graphmill.ingest.options import Options
from graphmill.ingest.splits import NO_SPLIT, SPLITS
from graphmill.ingest.spool import EdgeBatch, EdgeSpool
from graphmill.ingest.triples.audit import audit
from graphmill.ingest.triples.columns import KEEP_ALL, SPLIT
from graphmill.ingest.triples.entity_types import ListedTypes, types_by_prefix
from graphmill.ingest.triples.numbering import Numbered
from graphmill.ingest.triples.reading import Sources, read_triples
from graphmill.ingest.triples.splitting import Rule, choose_rule
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import Graph
from graphmill.store.columns import Categories, Column, Names, Text
from graphmill.store.sets import EDGE, ENTITY_TYPE, NODE, RELATION, EdgeList, EdgeSet, NodeSet
from graphmill.support.errors import InputError

MAX_RELATIONS = 1 << 24


def build_graph(sources: Sources, options: Options, workspace: Workspace) -> Graph:
    where = str(sources.tables["train"].path)
    spool, entity_numbering, relation_numbering = read_triples(sources, options, workspace)
    listed = ListedTypes(sources.types, entity_numbering, workspace) if sources.types else None
    entities, relations = entity_numbering.finish(), relation_numbering.finish()
    check_node_count(entities.count, where)
    if relations.count > MAX_RELATIONS:
        raise InputError(
            f"{where}: has {relations.count:,} relations, and the limit is {MAX_RELATIONS:,}. "
            "Check the order of its columns, and that numbered relations count from 0."
        )
    prefix = "" if options.verbatim and options.type_prefix is None else options.type_prefix
    types = listed.finish(entities) if listed else types_by_prefix(entities, prefix, workspace)
    ids = _stored(None if entities.names is None else unless_numbers(entities.names), workspace)
    entities = replace(entities, names=None)
    nodes = NodeSet(entities.count, ids, {ENTITY_TYPE: types} if types else {})

    router = _Router(spool, entities, relations, workspace)
    training = router.training(choose_rule(spool, entities.count, relations.count, options, workspace))
    built = build_edges(training, entities.count, replace(EdgeRules.of(options), triples=True), workspace)
    if not len(built.sources):
        raise InputError(f"{where}: leaves no triple for training. Put some in the train split.")
    names = np.arange(relations.count) if relations.names is None else relations.names
    held_out = router.held_out(names)
    for name in SPLITS[1:]:
        if name not in held_out and workspace.report["split"] != KEEP_ALL:
            log.warning(f"there is no {name} split")
    edges = EdgeSet(built.offsets, built.sources, _with_names(built.columns, names), held_out=held_out)
    audit(edges, workspace)
    return Graph({NODE: nodes}, {EDGE: edges})


def _stored(names: Names | None, workspace: Workspace) -> Names | None:
    """Write text ids to the store now, which leaves their memory to the sort."""
    if not (workspace.writer and isinstance(names, Text)):
        return names
    offsets, utf8 = workspace.new_array(np.int64), workspace.new_array(np.uint8)
    offsets.append(names.offsets)
    utf8.append(names.utf8)
    return Text(offsets.finish(), utf8.finish())


def _with_names(columns: dict[str, Column], names: Names) -> dict[str, Column]:
    codes = columns[RELATION]
    assert isinstance(codes, np.ndarray)
    return columns | {RELATION: Categories(codes, names)}


class _Router:
    """Sends training triples on to be sorted, and writes the others down in their order."""

    def __init__(self, spool: EdgeSpool, entities: Numbered, relations: Numbered, workspace: Workspace) -> None:
        self._spool, self._entities, self._relations, self._workspace = spool, entities, relations, workspace
        self._dtypes = {name: dtype for name, dtype in spool.dtypes.items() if name != SPLIT}
        dtypes = [np.dtype(np.int32), np.dtype(np.int32), *self._dtypes.values()]
        self._held = {name: [workspace.new_array(dtype) for dtype in dtypes] for name in SPLITS[1:]}

    def training(self, rule: Rule) -> Iterator[EdgeBatch]:
        left_out = 0
        for given in self._spool.drain():
            codes = rule(given)
            columns = {name: given.columns[name] for name in self._dtypes}
            columns[RELATION] = _final(columns[RELATION], self._relations)
            batch = EdgeBatch(_final(given.src, self._entities), _final(given.dst, self._entities), columns)
            if codes.any():
                left_out += int(np.count_nonzero(codes == NO_SPLIT))
                for name, arrays in self._held.items():
                    for array, rows in zip(arrays, batch.take(codes == SPLITS.index(name)).arrays, strict=True):
                        array.append(rows)
                batch = batch.take(codes == 0)
            if len(batch):
                yield batch
        if left_out:
            self._workspace.count("triples_without_split", left_out, "triples whose split is blank (left out)")

    def held_out(self, names: Names) -> dict[str, EdgeList]:
        lists = {}
        for name, arrays in self._held.items():
            sources, targets, *columns = (array.finish() for array in arrays)
            if len(sources):
                lists[name] = EdgeList(
                    sources, targets, _with_names(dict(zip(self._dtypes, columns, strict=True)), names)
                )
        return lists


def _final(numbers: Array, numbered: Numbered) -> Array:
    return numbers if numbered.renumber is None else numbered.renumber.take(numbers)
