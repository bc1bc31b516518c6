"""Which edges of other types may be seen beside some links: those that tell nothing of the later ones."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.sources.edge_lists import EdgePairs, kept_edges, without_copies
from graphmill.sources.sharding import is_anywhere, ranks_of, summed, total
from graphmill.sources.times import edges_before
from graphmill.store import TIME, EdgeSet, Graph
from graphmill.store.times import check_comparable, times_of
from graphmill.tasks.examples.link_splits import Manner, before_their_own

_STEPS, _MOST_OWNERS = 3, 32  # from an end of the links to what belongs to it; ways in which one type may

Owners = dict[str, list[Array]]  # by node type: for each node the end that it belongs to, or -1

log = logging.getLogger("graphmill")


def known_graph(
    graph: Graph,
    name: str,
    links: EdgeSet,
    later: list[EdgePairs],
    cutoff: Any,
    manner: Manner,
    earlier: Sequence[EdgePairs] = (),
) -> Graph:
    """With `links` as the edge type `name`. What joins a later link's ends gives it away, unless it came before.

    If the same goes for the `earlier` links, then not even the lack of such an edge shows that a pair comes again.
    """
    sets = without_copies(graph, name).edge_sets
    others = {other: one for other, one in sets.items() if other != name}
    masks = {other: _came_before(graph, other, links, later, cutoff, manner) for other in others}
    unordered = [other for other in others if not _is_ordered(graph, others[other], links, manner)]
    if unordered and (hidden := [*later, *earlier]):
        edges = {other: (others[other], EdgePairs.of(graph, other)) for other in unordered}
        for other, twins in _twins(graph, edges, links, hidden).items():
            if (count := total(ranks_of(graph), np.count_nonzero(twins & masks[other]))) and not earlier:
                log.info(f"{other}: edges between the ends of a held-out link (left out): {count:,}")
            masks[other] &= ~twins
    kept = {other: links if other == name else kept_edges(one, masks[other]) for other, one in sets.items()}
    return Graph(graph.node_sets, kept, graph.path)


def _own_times(graph: Graph, edges: EdgeSet, links: EdgeSet) -> tuple[Array | None, int | None]:
    """The edges' times; or else those of an end that is an event, such as an order, and which end that is."""
    if TIME in edges.columns:
        return np.asarray(edges.columns[TIME]), None
    for end, kind in enumerate((edges.source_type, edges.target_type)):
        if (
            kind not in (links.source_type, links.target_type)
            and (times := times_of(graph.node_sets[kind])) is not None
        ):
            return times, end
    return None, None


def _is_ordered(graph: Graph, edges: EdgeSet, links: EdgeSet, manner: Manner) -> bool:
    """Whether times tell which of these came before the later links."""
    at_source = links.source_type in (edges.source_type, edges.target_type)
    return _own_times(graph, edges, links)[0] is not None and (manner == "time" or (manner == "last" and at_source))


def _came_before(
    graph: Graph, other: str, links: EdgeSet, later: list[EdgePairs], cutoff: Any, manner: Manner
) -> Array:
    edges, mask = graph.edge_sets[other], np.array(edges_before(graph, other, cutoff, strict=True))
    if manner == "last" and later and _is_ordered(graph, edges, links, manner):
        check_comparable(graph)
        pairs, (times, end) = EdgePairs.of(graph, other), _own_times(graph, edges, links)
        assert times is not None
        pairs = EdgePairs(
            pairs.sources, pairs.targets, {TIME: times if end is None else times[(pairs.sources, pairs.targets)[end]]}
        )
        for kind, own in (edges.source_type, pairs), (edges.target_type, pairs.turned()):
            if kind == links.source_type:
                mask &= before_their_own(own, later, graph.node_sets[kind].count)
    return mask


def _twins(
    graph: Graph, edges: dict[str, tuple[EdgeSet, EdgePairs]], links: EdgeSet, hidden: list[EdgePairs]
) -> dict[str, Array]:
    """Masks of those that join a hidden link's ends, or what belongs to them: a user's review, and its item."""
    ends, one_type = (links.source_type, links.target_type), links.source_type == links.target_type
    ways = [
        way
        for other, (own, pairs) in edges.items()
        for way in (
            (other, own.source_type, own.target_type, pairs),
            (other, own.target_type, own.source_type, pairs.turned()),
        )
    ]
    of_source, of_target = (_owners(graph, [way[1:] for way in ways], end, ends) for end in ends)
    keys, found = np.concatenate([some.keys(one_type) for some in hidden]), dict[str, Array]()
    for other, start, end, pairs in ways:
        for sources in of_source.get(start, ()):
            for targets in of_target.get(end, ()):
                joined = EdgePairs(sources[pairs.sources], targets[pairs.targets], {})  # -1 gives a negative key.
                found[other] = found.get(other, False) | is_anywhere(ranks_of(graph), joined.keys(one_type), keys)
    return found


def _owners(graph: Graph, ways: list[tuple[str, str, EdgePairs]], kind: str, ends: tuple[str, str]) -> Owners:
    """A node of a third type belongs to one of `kind` if an edge type leads to it from that one alone."""
    ways = [(start, end, pairs.routed()) for start, end, pairs in ways if end not in ends]
    found = newest = {kind: [np.arange(graph.node_sets[kind].count)]}
    for _ in range(_STEPS):
        reached: Owners = {}
        for start, end, pairs in ways:
            for owners in newest.get(start, ()):
                own, one = owners[pairs.sources], np.full(graph.node_sets[end].count, -1)
                one[pairs.targets] = own
                one[pairs.targets[one[pairs.targets] != own]] = -1
                one = summed(pairs.ranks, one + 1) - 1
                earlier = [*found.get(end, ()), *reached.get(end, ())]
                is_new = not any(((one < 0) | (one == other)).all() for other in earlier)
                if is_new and one.max(initial=-1) >= 0 and len(earlier) < _MOST_OWNERS:
                    reached.setdefault(end, []).append(one)
        found, newest = found | {end: [*found.get(end, ()), *own] for end, own in reached.items()}, reached
    return found
