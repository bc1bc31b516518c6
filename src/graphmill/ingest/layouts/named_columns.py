"""`--time`, `--node-time` and `--weight` for a layout, whose further columns have names of its own."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from graphmill.ingest.dates import AS_OF
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.typed import Relation, TypedParts
from graphmill.ingest.workspace import Array
from graphmill.store import TIME, WEIGHT
from graphmill.support.errors import InputError, suggest


def name_columns(parts: Parts | TypedParts, options: Options) -> None:
    """Each type that has a column of the flag's name gets it as its times or weights."""
    node_types = list(parts.nodes.values()) if isinstance(parts, TypedParts) else [parts]
    for nodes in node_types if options.as_of else ():
        if nodes.labels is None or AS_OF in nodes.time_names or nodes.as_of:  # A schema's tables have seen to it.
            continue
        if (column := nodes.columns.get(str(options.as_of))) is None:
            nodes.as_of = options.as_of
        else:
            nodes.columns[AS_OF] = _one_number(column, str(options.as_of), nodes.where)
            nodes.time_names[AS_OF] = str(options.as_of)
    if not (options.time or options.node_time or options.weight):
        return
    edge_types: list[Parts | Relation] = [*parts.relations] if isinstance(parts, TypedParts) else [parts]
    of_nodes, of_edges = {name for nodes in node_types for name in nodes.columns}, set[str]()
    roles = {name: role for name, role in ((options.time, TIME), (options.weight, WEIGHT)) if name}
    for one in edge_types:
        batches = iter(one.edges)
        first = list(islice(batches, 1))
        of_edges.update(*(batch.columns for batch in first))
        one.edges = _renamed(chain(first, batches), roles, parts.where)
    for flag, name, known in (
        ("--time", options.time, of_edges if options.node_time else of_edges | of_nodes),
        ("--node-time", options.node_time, of_nodes),
        ("--weight", options.weight, of_edges),
    ):
        if name and name not in known:
            remedy = suggest(name, sorted(known)) if known else "Leave the flag out."
            raise InputError(f"{parts.where}: has no column {name!r}, which {flag} names. {remedy}")
    for nodes in node_types:
        if (name := options.node_time or options.time) in nodes.columns:
            nodes.times = _one_number(nodes.columns.pop(name), name, nodes.where)
            nodes.time_names[TIME] = name


def _renamed(batches: Iterable[EdgeBatch], roles: dict[str, str], where: str) -> Iterator[EdgeBatch]:
    for batch in batches:
        taken = {
            role: _one_number(batch.columns.pop(name), name, where)
            for name, role in roles.items()
            if name in batch.columns
        }
        batch.columns.update(taken)
        yield batch


def _one_number(column: Array, name: str, where: str) -> Array:
    if column.ndim != 1 or column.dtype.kind not in "iufM":
        raise InputError(f"{where}: {name!r} is not one number or date in each row. Name another column.")
    return column
