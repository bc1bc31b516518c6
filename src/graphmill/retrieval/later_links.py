"""An index with the links that came after it was built, at a cost that follows those and the catalogue.

Each source's history, and each target's popularity and recency, are what a new index would have. The steps from one
target to another stay as they were counted.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.paths.products import Csr, sampled_products
from graphmill.retrieval.index import IndexBuilder, LinkIndex
from graphmill.retrieval.neighbors import AGE, COUNT, ELAPSED, HEAT, after
from graphmill.retrieval.plan import Hop
from graphmill.sources.edge_lists import EdgePairs, edge_set
from graphmill.store import Graph, NodeSet
from graphmill.store.tensors import Arrays, prefixed

_HALF_LIFE = "links, half-life "
_GAPS = "source values", "target values", "target/since last", "target/since first", "target/age"


@dataclass(frozen=True, eq=False)
class ExtendedIndex(LinkIndex):
    later: dict[str, Csr]  # by hop: the neighbours by the later links alone
    windows: float  # of links that have passed since the rest was counted
    elapsed: float  # and of time

    def histories(self, hop: Hop, sources: Array) -> Csr:
        known = super().histories(hop, sources)
        known.values[:, AGE] += self.windows
        known.values[:, ELAPSED] += self.elapsed
        known.values[:, HEAT] *= 0.5**self.windows
        return after(self.later[hop.key].take(sources), known) if hop.key in self.later else known


def extended(index: LinkIndex, links: EdgePairs, sources: int, targets: int, counted_at: float) -> LinkIndex:
    """There are now so many `sources` and `targets`, the new ones last. `counted_at` is the time of the index's last
    link. An undirected link is among `links` each way."""
    plan, link = index.plan, index.plan.link
    arrays = _padded(index.arrays, sources - len(index.arrays["source values"]), targets - index.targets)
    if not len(links):
        return LinkIndex(plan, arrays)
    nodes = Graph({link.start: NodeSet(sources), link.end: NodeSet(targets)}, {})
    graph = Graph(nodes.node_sets, {link.name: edge_set(nodes, [links], link.start, link.end, plan.undirected)})
    earlier, builder = LinkIndex(plan, arrays), IndexBuilder(graph, plan, index.content)
    hops = {link, plan.history, *(one.first for one in plan.paths if one.first.name == link.name)}
    later = {hop.key: builder.neighbors(hop) for hop in hops if hop.way != "column"}
    in_time = plan.order == "time"
    windows, elapsed = in_time * len(links) / plan.window, in_time * max(0.0, builder.clock.now - counted_at)
    first = {hop: _first_meetings(earlier.csr(hop.key), later[hop.key], targets) for hop in (link, plan.history)}
    statistics = _statistics(earlier.statistics, builder.statistics(), first[link], windows)
    counts = arrays["links"] + np.bincount(links.targets, minlength=targets)
    degrees = arrays["degrees"] + np.bincount(first[plan.history].columns, minlength=targets)
    popularity = statistics[f"{_HALF_LIFE}1"] + 1e-3 * counts if in_time else counts
    changed = {"links": counts, "degrees": degrees, "popularity": popularity} | prefixed("target/", statistics)
    arrays |= {name: one.astype(np.float32) for name, one in changed.items()}
    return ExtendedIndex(plan, arrays | {"known": arrays["known"] | (degrees > 0)}, later, windows, elapsed)


def _padded(arrays: Arrays, sources: int, targets: int) -> Arrays:
    """A matrix gets empty rows enough for either end."""
    padded = dict(arrays)
    for name, array in arrays.items() if sources or targets else ():
        if name.endswith("/offsets"):
            padded[name] = np.pad(array, (0, max(sources, targets)), "edge")
        elif not name.endswith(("/columns", "/values")):
            more = [(0, sources if name == "source values" else targets), *[(0, 0)] * (array.ndim - 1)]
            padded[name] = np.pad(array, more, constant_values=np.nan if name in _GAPS else 0)
    return padded


def _first_meetings(known: Csr, later: Csr, targets: int) -> Csr:
    known = known._replace(offsets=known.offsets[: later.count + 1])
    return later.where(sampled_products(known, None, targets, later).sums[:, COUNT] == 0)


def _statistics(old: Arrays, new: Arrays, first: Csr, windows: float) -> Arrays:
    """`new` are those of the later links alone. Means over a target's sources are kept, where it had any."""
    found = {name: np.where(old["sources"] > 0, one, new.get(name, one)) for name, one in old.items()}
    found["sources"] = old["sources"] + np.bincount(first.columns, minlength=len(old["sources"]))
    for name, one in old.items():
        if name.startswith(_HALF_LIFE) or name == "own heat":
            found[name] = one * 0.5 ** (windows / float(name.removeprefix(_HALF_LIFE) if name != "own heat" else 1))
            found[name] += new[name]
        elif name in ("links", "own links"):
            found[name] = one + (new[name] if name == "links" else first.sizes)
        elif name in ("since first", "age"):
            found[name] = np.where(np.isnan(one), new["since first"], one + windows)
    if "trend" in old:
        found["since last"] = np.where(np.isnan(new["since last"]), old["since last"] + windows, new["since last"])
        found["trend"] = found[f"{_HALF_LIFE}1"] / (found[f"{_HALF_LIFE}16"] + 1)
    return found
