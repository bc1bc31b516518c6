"""What was known at some point, and the links that came next. A recommender learns and is judged on such pairs.

On a divided graph all of it is collective.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.sources.edge_lists import EdgePairs, edge_set, without_copies
from graphmill.sources.sharding import extreme, total
from graphmill.sources.times import graph_until, nodes_before
from graphmill.store import TIME, EdgeSet, Graph
from graphmill.tasks.examples.known_edges import known_graph
from graphmill.tasks.examples.link_splits import Manner, before_their_own, give_away, hold_out, not_empty
from graphmill.tasks.examples.links import LinkExamples


class Snapshot(NamedTuple):
    known: Graph
    answers: EdgePairs
    offered: Array  # a mask of the targets that are there by the time of the last answer


def snapshot_of(links: LinkExamples, split: str) -> Snapshot:
    """The test knows the validation links too, as far as they came before it."""
    answers, history, cutoff = links.held_out[split], links.train, links.cutoff
    later = not_empty(links.held_out) if split == "valid" else [answers]
    if split == "test" and (valid := links.held_out.get("valid")) is not None and valid.total():
        kept = ~give_away(valid, later, either_way=links.one_type)
        if links.manner == "time":
            kept &= valid.columns[TIME] < (cutoff := _time(np.min, answers))
        elif links.manner == "last":
            kept &= before_their_own(valid, later, links.whole.node_sets[links.edges.source_type].count, strict=False)
        history = EdgePairs.joined([history, valid.take(np.flatnonzero(kept))])
    return _snapshot(links, history, answers, later, cutoff)


def earlier_snapshots(links: LinkExamples, size: int, seed: int) -> Iterator[Snapshot]:
    """The training links, split again and again as the validation was, with about `size` answers each."""
    history, later, at_first = links.train, not_empty(links.held_out), links.train.total()
    while 3 * (count := history.total()) > at_first and count > 2 * size:
        seed += 1
        held = hold_out(history, links.manner, size / count, seed, either_way=links.one_type)
        if not 0 < total(history.ranks, np.count_nonzero(held)) < count:
            return
        answers, rest = history.take(np.flatnonzero(held)), history.take(np.flatnonzero(~held))
        if links.manner == "last":
            rest = rest.take(np.flatnonzero(~give_away(rest, [answers], either_way=links.one_type)))
        cutoff = _time(np.min, answers) if links.manner == "time" else None
        yield _snapshot(links, rest, answers, [*later, answers], cutoff)
        if links.manner != "random":
            history, later = rest, [*later, answers]


def all_links(graph: Graph, name: str, manner: Manner, until: Any = None) -> Graph:
    """With the links that were imported apart as held out, and if given a time with nothing after it."""
    edges, graph = graph.edge_sets[name], without_copies(graph, name)
    if edges.held_out:
        apart = [EdgePairs.listed(one) for one in edges.held_out.values()]
        every = EdgePairs.joined(
            [EdgePairs.of(graph, name), *apart, *[one.turned() for one in apart] * edges.undirected]
        )
        graph = replace(graph, edge_sets=graph.edge_sets | {name: _as_edges(graph, edges, every)})
    graph = graph if until is None else graph_until(graph, until)
    return known_graph(graph, name, graph.edge_sets[name], [], None, manner, [EdgePairs.of(graph, name)])


def _snapshot(
    links: LinkExamples, history: EdgePairs, answers: EdgePairs, later: list[EdgePairs], cutoff: Any
) -> Snapshot:
    graph, end = links.whole, None if cutoff is None else _time(np.max, answers)
    known = known_graph(
        graph, links.name, _as_edges(graph, links.edges, history), later, cutoff, links.manner, [history]
    )
    return Snapshot(known, answers, nodes_before(graph.node_sets[links.edges.target_type], end, strict=False))


def _time(reduce: Callable[[Array], Any], pairs: EdgePairs) -> Any:
    return extreme(pairs.ranks, reduce, pairs.columns[TIME])


def _as_edges(graph: Graph, like: EdgeSet, pairs: EdgePairs) -> EdgeSet:
    return edge_set(graph, [pairs], like.source_type, like.target_type, like.undirected)
