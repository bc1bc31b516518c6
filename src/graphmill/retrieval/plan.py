"""What a recommender counts: the paths from a source to its targets, and the columns of both ends."""

from typing import Literal

from msgspec import Struct

from graphmill.sources.edge_lists import without_copies
from graphmill.store import Graph
from graphmill.store.edge_types import REVERSE, relation_of, reverse_type

MAX_OTHER_PATHS = 16  # through other edge types and columns
MAX_COLUMNS = 16  # that trees read of one end


class Hop(Struct, frozen=True):
    """Along an edge type, or from a node to its level in a column."""

    name: str
    way: Literal["forward", "backward", "either", "column"]
    start: str
    end: str  # of a column, ""

    @property
    def key(self) -> str:
        return f"{self.way} {self.name}"


Step = Literal["itself", "together", "alike", "follows", "precedes", "near", "ease", "hop", "shared", "group"]


class Path(Struct, frozen=True):
    """A source's own neighbours, and from them a step to the targets, which `similarities` counts in advance."""

    first: Hop
    step: Step
    along: Hop | None = None

    @property
    def matrix(self) -> str:
        return f"{self.step} {self.along.key}" if self.along else self.step


class NodeColumn(Struct, frozen=True):
    name: str
    kind: Literal["number", "category", "matrix"]
    levels: tuple[str, ...] = ()


class SignalPlan(Struct):
    link: Hop
    undirected: bool
    order: Literal["time", "last", "random"]  # of the links: on one clock, within each source's, or none
    repeats: bool
    weighted: bool
    window: int  # So many links are one unit of age.
    source_columns: list[NodeColumn]
    target_columns: list[NodeColumn]
    neighbors: int  # kept for each node of a step
    rank: int  # of the low-rank filter
    paths: list[Path] = []

    @property
    def one_type(self) -> bool:
        return self.link.start == self.link.end

    @property
    def history(self) -> Hop:
        """Between nodes of one type, a link in either direction makes a neighbour."""
        link = self.link
        return Hop(link.name, "either", link.start, link.end) if self.one_type and not self.undirected else link

    @property
    def first_hops(self) -> list[Hop]:
        """Those along which a source has a history."""
        return list(dict.fromkeys([self.link, self.history, *(path.first for path in self.paths)]))


def plan_paths(graph: Graph, plan: SignalPlan, *, ease: bool) -> list[Path]:
    link, history = plan.link, plan.history
    paths = [Path(link, "itself")] * plan.repeats + [Path(history, "together"), Path(history, "alike")]
    if plan.order != "random":
        paths += [Path(link, "follows"), Path(link, "precedes"), Path(link, "near")]
    paths += [Path(link, "ease")] * ease + [Path(history, "hop", history)] * plan.one_type
    if history != link:
        paths += [Path(turned(link), "itself"), Path(link, "hop", link)]
        paths += [Path(history, "itself")] * plan.repeats  # the latest contacts, whoever wrote last
    return paths + _other_paths(graph, plan)[:MAX_OTHER_PATHS]


def read_by_trees(columns: list[NodeColumn]) -> list[NodeColumn]:
    return [one for one in columns if one.kind != "matrix"][:MAX_COLUMNS]


def turned(hop: Hop) -> Hop:
    return Hop(hop.name, "forward" if hop.way == "backward" else "backward", hop.end, hop.start)


def _other_paths(graph: Graph, plan: SignalPlan) -> list[Path]:
    """The shortest first."""
    link, hops = plan.link, list[Hop]()
    for name, edges in sorted(without_copies(graph, link.name).edge_sets.items()):
        if name != link.name and not (relation_of(name).startswith(REVERSE) and reverse_type(graph, name)):
            hop = Hop(name, "forward", edges.source_type, edges.target_type)
            hops += [hop] if edges.undirected else [hop, turned(hop)]
    of_source, of_target = ([hop for hop in hops if hop.start == end] for end in (link.start, link.end))
    paths = [Path(hop, "itself") for hop in of_source if hop.end == link.end]
    paths += [Path(link, "hop" if hop.end == link.end else "shared", hop) for hop in of_target]
    paths += [Path(hop, "together") for hop in of_source if hop.end == link.end]
    for first in of_source:
        onward = [hop for hop in (link, *hops) if (hop.start, hop.end) == (first.end, link.end)]
        paths += [Path(first, "hop", hop) for hop in onward]
        paths += [Path(first, "group", first)] * (first.end not in (link.start, link.end))
    columns = read_by_trees(plan.source_columns)
    levels = [Hop(one.name, "column", link.start, "") for one in columns if one.kind == "category"]
    return paths + [Path(hop, "group", hop) for hop in levels]
