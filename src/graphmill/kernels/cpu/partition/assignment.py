"""Choosing each node's part from its neighbours' parts, in one sweep over the edges at a time.

`owner` is uint16 [nodes], in which the number of parts stands for "none yet". `loads` is float64 [2, parts]: the nodes
and the edges that each part has, as multiples of an even share, and `units` are what one node and one edge add to that.
`offsets` and `sources` are the edges into a piece of nodes, from the node `first` on. The caller has checked them.
"""

import numpy as np

from graphmill.kernels.cpu.jit import Array, inline, kernel


@inline
def _count_neighbors(offsets: Array, sources: Array, owner: Array, first: int, row: int, by_part: Array) -> None:
    by_part[:] = 0
    for edge in range(offsets[row], offsets[row + 1]):
        by_part[owner[sources[edge]]] += sources[edge] != first + row


@kernel
def stream_nodes(
    offsets: Array, sources: Array, first: int, owner: Array, loads: Array, units: tuple[float, float], most: float
) -> None:
    """Linear deterministic greedy (Stanton and Kliot, 2012): a part's neighbours count by the room that it has left.

    Begun again with empty `loads`, it sees the last sweep's choices for the nodes still to come (Nishimura and Ugander,
    2013). A node minds the room for edges in proportion to how many it brings.
    """
    parts = loads.shape[1]
    votes = np.zeros(parts + 1, np.int64)
    node_load, edge_unit = units
    for row in range(len(offsets) - 1):
        _count_neighbors(offsets, sources, owner, first, row, votes)
        node, edge_load = first + row, (offsets[row + 1] - offsets[row]) * edge_unit
        best, best_score = 0, -np.inf
        for part in range(parts):
            node_room, edge_room = most - loads[0, part] - node_load, most - loads[1, part] - edge_load
            score = min(node_room, edge_room)  # If it fits nowhere, it goes where it sticks out least.
            if score >= 0:
                score = (votes[part] + 1e-3) * (node_load * node_room + edge_load * edge_room)
            if score > best_score:
                best, best_score = part, score
        owner[node] = best
        loads[0, best] += node_load
        loads[1, best] += edge_load


@kernel
def refine_nodes(
    offsets: Array,
    sources: Array,
    first: int,
    owner: Array,
    loads: Array,
    units: tuple[float, float],
    most: float,
    price: float,
) -> int:
    """Move each node to where most of its neighbours are, less `price` times the growth in squared overload.

    Returns how many moved. As the price rises, balance wins over locality.
    """
    parts, moved = loads.shape[1], 0
    votes = np.zeros(parts + 1, np.int64)
    node_load, edge_unit = units
    for row in range(len(offsets) - 1):
        _count_neighbors(offsets, sources, owner, first, row, votes)
        node = first + row
        edge_load, was = (offsets[row + 1] - offsets[row]) * edge_unit, int(np.int64(owner[node]))
        loads[0, was] -= node_load
        loads[1, was] -= edge_load
        best, best_score = was, -np.inf
        for turn in range(parts):  # Its own part first, so that a tie moves nothing.
            part = was + turn - parts * (was + turn >= parts)
            nodes_over, edges_over = loads[0, part] - most, loads[1, part] - most
            growth = max(0.0, nodes_over + node_load) ** 2 - max(0.0, nodes_over) ** 2
            growth += max(0.0, edges_over + edge_load) ** 2 - max(0.0, edges_over) ** 2
            score = votes[part] * edge_unit - price * growth
            if score > best_score:
                best, best_score = part, score
        owner[node] = best
        loads[0, best] += node_load
        loads[1, best] += edge_load
        moved += best != was
    return moved


@kernel
def assign_triples(relations: Array, first_share: Array, share_parts: Array, share_left: Array, out: Array) -> None:
    """Each triple's part. A relation's shares begin at `first_share[relation]`, and are used up in turn."""
    for at in range(len(relations)):
        share = first_share[relations[at]]
        out[at] = share_parts[share]
        share_left[share] -= 1
        first_share[relations[at]] += share_left[share] == 0


@kernel
def count_uses(entities: Array, parts: Array, first: int, uses: Array) -> None:
    """uses[entity - first, part] += 1, for the entities that `uses` has a row for."""
    for at in range(len(entities)):
        if first <= entities[at] < first + len(uses):
            uses[entities[at] - first, parts[at]] += 1


@kernel
def place_entities(uses: Array, order: Array, room: Array, out: Array) -> None:
    """In `order`, each entity takes the part that uses it most and has room; of equals, the one with the most room."""
    for entity in order:
        best = -1
        for part in range(len(room)):
            if room[part] and (best < 0 or (uses[entity, part], room[part]) > (uses[entity, best], room[best])):
                best = part
        out[entity] = best
        room[best] -= 1
