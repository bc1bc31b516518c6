"""The last step for a graph with types: each type is assembled as a graph without them is, and reverses are added."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from graphmill.ingest.assemble import assemble, assemble_nodes, split_by_edge_times
from graphmill.ingest.edge_examples import EdgeExampleRows
from graphmill.ingest.edges import MIRRORED, EdgeRules, build_edges
from graphmill.ingest.finishing import finish_graph
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.workspace import Workspace, log
from graphmill.store import TIME, WEIGHT, EdgeList, EdgeSet, Graph, NodeSet
from graphmill.store.edge_types import edge_type_name, reverse_name
from graphmill.support.errors import InputError

MAX_TYPES = 4096  # of nodes, and of edges


@dataclass
class Relation:
    source: str
    relation: str
    target: str
    edges: Iterable[EdgeBatch]
    options: Options
    reverse: bool | None = None  # None: between two node types, unless some relation goes the other way
    examples: EdgeExampleRows | None = None
    held_out: dict[str, EdgeList] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return edge_type_name(self.source, self.relation, self.target)


@dataclass
class TypedParts:
    where: str
    nodes: dict[str, Parts]  # without edges
    relations: list[Relation]
    options: dict[str, Options] = field(default_factory=dict)  # of the node types that have their own


def is_type_name(name: str) -> bool:
    return 0 < len(name) <= 200 and set(name).isdisjoint(":,;=") and name.isprintable()


def check_types(where: str, node_types: Iterable[str], relations: list[tuple[str, str, str]]) -> None:
    known = set(node_types)
    if not relations or max(len(known), len(relations)) > MAX_TYPES:
        count = f"{len(known):,} node types and {len(relations):,} edge types"
        raise InputError(f"{where}: has {count}. Give 1 to {MAX_TYPES:,} of each.")
    for name in sorted({*known, *(relation for _, relation, _ in relations)}):
        if not is_type_name(name):
            raise InputError(f"{where}: {name[:80]!r} cannot name a type. Give up to 200 characters, without : , ; =")
    for parts, count_ in Counter(relations).items():
        if count_ > 1:
            raise InputError(f"{where}: lists {edge_type_name(*parts)!r} twice. Give each a relation of its own.")
        if unknown := {parts[0], parts[2]} - known:
            raise InputError(
                f"{where}: {edge_type_name(*parts)!r} joins {min(unknown)!r}, which is no node type. Add it."
            )


def assemble_any(parts: Parts | TypedParts, options: Options, workspace: Workspace) -> Graph:
    if isinstance(parts, Parts):
        return assemble(parts, options, workspace)
    node_sets, edge_sets = {}, {}
    for name, nodes in sorted(parts.nodes.items()):
        if not nodes.num_nodes:
            raise InputError(f"{parts.where}: the type {name!r} has no nodes. Give it some, or leave it out.")
        with workspace.about(name):
            node_sets[name] = assemble_nodes(nodes, parts.options.get(name, options), workspace)
    given = {relation.name for relation in parts.relations}
    directions = {(relation.source, relation.target) for relation in parts.relations}
    for relation in parts.relations:
        source, target, own = relation.source, relation.target, relation.options
        rules = EdgeRules.of(own if source == target else replace(own, undirected=None))
        with workspace.about(relation.name):
            edges = edge_sets[relation.name] = _build(relation.edges, source, target, node_sets, rules, workspace)
            edges.held_out.update(relation.held_out)
            if relation.examples:
                relation.examples.attach(edges)
        if rules.mirror:
            workspace.report.setdefault(MIRRORED, []).append(relation.name)
        unasked = source != target and (target, source) not in directions and own.undirected is not False
        name = reverse_name(relation.name, source, target)
        if (unasked if relation.reverse is None else relation.reverse) and not edges.undirected and name not in given:
            with workspace.about(name, quiet=True):
                edge_sets[name] = _build(_turned(edges, workspace), target, source, node_sets, EdgeRules(), workspace)
            log.info(f"{name} is added, so that messages pass both ways; --directed leaves it out")
    for name, nodes in parts.nodes.items():
        own = parts.options.get(name, options)
        split_by_edge_times(nodes, node_sets[name], list(edge_sets.values()), own, workspace, name)
    examples = {relation.name: relation.examples for relation in parts.relations if relation.examples}
    return finish_graph(Graph(node_sets, dict(sorted(edge_sets.items()))), parts.nodes, examples, options, workspace)


def _build(
    batches: Iterable[EdgeBatch],
    source: str,
    target: str,
    nodes: dict[str, NodeSet],
    rules: EdgeRules,
    workspace: Workspace,
) -> EdgeSet:
    count, rules = max(nodes[source].count, nodes[target].count), replace(rules, two_sided=source != target)
    edges = build_edges(batches, count, rules, workspace)
    return replace(edges, offsets=edges.offsets[: nodes[target].count + 1], source_type=source, target_type=target)


def _turned(edges: EdgeSet, workspace: Workspace) -> Iterator[EdgeBatch]:
    columns = {name: np.asarray(edges.columns[name]) for name in (TIME, WEIGHT) if name in edges.columns}
    for start, sources in workspace.pieces(edges.sources):
        rows = np.arange(start, start + len(sources))
        targets = (np.searchsorted(edges.offsets, rows, "right") - 1).astype(np.int32)
        yield EdgeBatch(targets, sources.copy(), {name: column[rows] for name, column in columns.items()})
        workspace.release(*columns.values())
