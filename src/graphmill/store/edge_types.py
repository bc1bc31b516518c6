"""What edge types are called: `SOURCE:RELATION:TARGET`, and `TARGET:rev_RELATION:SOURCE` for the reverse."""

from graphmill.store.graph import Graph
from graphmill.support.errors import InputError, suggest

REVERSE = "rev_"


def edge_type_name(source: str, relation: str, target: str) -> str:
    return f"{source}:{relation}:{target}"


def relation_of(name: str) -> str:
    parts = name.split(":")
    return parts[1] if len(parts) == 3 else name


def reverse_name(name: str, source: str, target: str) -> str:
    """What the reverse of an edge type from `source` to `target` is called, whether or not a graph has it."""
    relation = relation_of(name)
    relation = relation.removeprefix(REVERSE) if relation.startswith(REVERSE) else REVERSE + relation
    return edge_type_name(target, relation, source)


def reverse_type(graph: Graph, name: str) -> str | None:
    """The edge type that holds the reverses of this one's edges, which for an undirected type is itself."""
    edges = graph.edge_sets[name]
    if edges.undirected:
        return name
    other = reverse_name(name, edges.source_type, edges.target_type)
    return other if other in graph.edge_sets else None


def find_edge_type(graph: Graph, text: str) -> str:
    """By its whole name, or by its relation where only one type has that."""
    found = [text] if text in graph.edge_sets else [name for name in graph.edge_sets if relation_of(name) == text]
    if len(found) != 1:
        cause = f"has {len(found)} edge types called" if found else "has no edge type"
        raise InputError(f"{graph.name}: {cause} {text!r}. {suggest(text, found or graph.edge_sets)}")
    return found[0]
