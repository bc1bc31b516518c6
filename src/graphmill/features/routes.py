"""The paths along which features are worth looking for, the nearest first."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from graphmill.features.paths import split_path
from graphmill.features.spec import EVERY, Step
from graphmill.features.tables import LABELLED, LABELS, SOURCE, TARGET, EdgeTable, Table, Tables
from graphmill.store.edge_types import relation_of

MAX_ROUTES = 400  # A schema of many tables has more paths than any budget could try.

_MAX_WHOLE_ROWS = 1_000_000  # A feature of the whole table reads all of it, even for one example.
_TO_LABELS = Step(LABELS, LABELLED, "", down=True)


class Route(NamedTuple):
    path: list[Step]
    table: Table  # at its end
    rank: float  # the lower, the likelier to matter
    nested: bool = False  # Its rows' own aggregates are wanted, and not their columns.


def routes_from(tables: Tables, subject: str, strict: bool, own_past: bool) -> list[Route]:
    """`strict` is the subject's. `own_past` says that an entity has labels at several times."""
    root, found = tables[subject], list[Route]()
    for single in _singles(tables, Route([], root, 0)):
        found.append(single)
        for route in _lists(tables, single):
            found += [route, *_onwards(tables, route, len(single.path))]
    found += _pairs(tables, root)
    if strict and root.raw_times is not None and root.count <= _MAX_WHOLE_ROWS:  # How things have been going of late.
        found.append(Route([Step(subject, EVERY, ""), Step(subject, EVERY, "all", down=True)], root, 1.6))
    found = _ranked_by_size(tables, found) if tables.is_database else found
    if LABELS in tables:
        labelled = (one for one in found if one.table is root and not one.nested and (one.path or own_past))
        found += [_labels_of(tables, one) for one in list(labelled)]
    return sorted(found, key=lambda one: one.rank)[:MAX_ROUTES]


def _ranked_by_size(tables: Tables, routes: list[Route]) -> list[Route]:
    """Where several tables lead to the same neighbours, the largest knows them best. The others come last."""
    ranked, reached = [], set[object]()
    for route in sorted(
        routes, key=lambda one: -max((tables[step.table].count for step in one.path if step.down), default=0)
    ):
        ups, downs = split_path(route.path)
        way = tuple(ups), route.table.name, route.nested
        is_repeat = bool(downs) and not route.path[-1].down and way in reached
        reached.add(way if downs and not route.path[-1].down else None)
        ranked += [] if is_repeat and route.nested else [route._replace(rank=route.rank + 2 * is_repeat)]
    return ranked


def inner_routes(tables: Tables, table: Table, subject: str) -> list[Route]:
    """One more hop, from the rows at the end of a nested route."""
    found = list(_lists(tables, Route([], table, 0)))
    found += [up for one in found if isinstance(one.table, EdgeTable) for up in _parents(tables, one, 0)]
    return found + [_labels_of(tables, one) for one in found if LABELS in tables and one.table.name == subject]


def list_routes(tables: Tables, table: Table) -> list[Route]:
    """To the rows that refer to a table's, and to those that refer to them."""
    near = list(_lists(tables, Route([], table, 0)))
    return [*near, *(far for one in near for far in _lists(tables, one))][:MAX_ROUTES]


def _labels_of(tables: Tables, route: Route) -> Route:
    return Route([*route.path, _TO_LABELS], tables[LABELS], route.rank + 0.01)


def _singles(tables: Tables, route: Route) -> Iterator[Route]:
    yield route
    for parent in _parents(tables, route, 0.2) if len(route.path) < 3 else ():
        yield from _singles(tables, parent)


def _parents(tables: Tables, route: Route, cost: float) -> Iterator[Route]:
    table, last = route.table, route.path[-1] if route.path else None
    for reference, parent in table.references.items():
        if last and last.down and last.reference == reference:
            continue
        alike = [*table.references.values()].count(parent) > 1 or parent == table.name
        name = reference if alike or (isinstance(table, EdgeTable) and not last) else parent
        path = [*route.path, Step(table.name, reference, name)]
        if isinstance(table, EdgeTable) and last:  # An edge and its far end are one step to the user.
            before = last.name.replace("edges", "neighbors") if ":" not in table.name else f"{last.name}.{parent}"
            path = [*route.path[:-1], Step(last.table, last.reference, before, True), Step(table.name, reference, "")]
        yield Route(path, tables[parent], route.rank + cost)


def _lists(tables: Tables, route: Route) -> Iterator[Route]:
    for child, reference in tables.children(route.table.name) if len(route.path) < 3 else ():
        if child.name != LABELS:
            step = Step(child.name, reference, _name_down(child, reference), down=True)
            yield Route([*route.path, step], child, route.rank + 1 + 0.5 * max(0, len(route.path) - 1))


def _name_down(child: Table, reference: str) -> str:
    alike = [*child.references.values()].count(child.references[reference]) > 1
    if not isinstance(child, EdgeTable):
        return f"{child.name}[{reference}]" if alike else child.name
    name = relation_of(child.name) if ":" in child.name else "edges"
    return {TARGET: "in_", SOURCE: "out_"}[reference] + name if alike and not child.edges.undirected else name


def _onwards(tables: Tables, route: Route, ups: int) -> Iterator[Route]:
    is_edge = isinstance(route.table, EdgeTable)
    for parent in _parents(tables, route, 0.1 if is_edge else 0.5) if ups < 2 else ():
        yield parent
        yield parent._replace(rank=parent.rank + 0.7, nested=True)
        yield from _parents(tables, parent, 1) if not ups else ()
    for child in _lists(tables, route) if ups < 2 else ():
        yield child._replace(rank=child.rank - 0.4)
        yield from _parents(tables, child, 0.3)


def _pairs(tables: Tables, root: Table) -> Iterator[Route]:
    """The earlier rows that refer to the same two, and for two of one table, to them the other way round and
    to their common neighbours."""
    for first, second in combinations(root.references, 2):
        up = Step(root.name, first, "")
        edge = isinstance(root, EdgeTable)
        name = "pair" if edge else f"{root.name}[same {first}, {second}]"
        yield Route([up, Step(root.name, first, name, True, (second, second))], root, 1.1)
        if root.references[first] == root.references[second] and len(root.followed()) > 1:
            name = "reverse_pair" if edge else f"{root.name}[swapped {first}, {second}]"
            yield Route([up, Step(root.name, second, name, True, (first, second))], root, 1.1)
        for end, other in ((first, second), (second, first)) * (root.references[first] == root.references[second]):
            for own, far in ((first, second), (second, first))[len(root.followed()) < 2 :]:
                name = f"{_name_down(root, own)}[common neighbors]"
                yield Route(
                    [Step(root.name, end, end), Step(root.name, own, name, True, (far, other), True)], root, 1.6
                )
