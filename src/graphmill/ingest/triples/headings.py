"""What the columns of a table of triples are usually called."""

import re
from collections.abc import Sequence

from graphmill.ingest.tables.table import plain

HEAD_NAMES = ("head", "subject", "subj", "sub", "source", "src", "from", "start", "lhs", "entity1", "node1")
RELATION_NAMES = ("relation", "predicate", "pred", "rel", "relationship", "property", "metaedge", "interaction")
RELATION_NAMES_TOO = ("edge", "link", "type", "label")  # Only where no column has a plainer name.
TAIL_NAMES = (
    "tail",
    "object",
    "obj",
    "target",
    "tgt",
    "dst",
    "dest",
    "destination",
    "to",
    "end",
    "rhs",
    "entity2",
    "node2",
)
WEIGHT_NAMES = ("weight", "weights", "importance")
TIME_NAMES = ("time", "timestamp", "date", "datetime", "year")

_ENDINGS = "(|id|idx|index|name|entity|node|label|uri|iri|entityid|nodeid)"


def triple_columns(names: Sequence[str]) -> tuple[int, int, int] | None:
    """The positions of head, relation and tail, if `names` has all three."""
    spelled = [plain(name) for name in names]
    for letters in ("hrt", "spo"):
        if set(letters) <= set(spelled):
            return spelled.index(letters[0]), spelled.index(letters[1]), spelled.index(letters[2])

    def find(usual: Sequence[str], kind: str = "") -> int | None:
        for ending in ("", f"{kind}{_ENDINGS}"):
            for name in usual:
                for column, other in enumerate(spelled):
                    if re.fullmatch(name + ending, other):
                        return column
        return None

    head, tail = find(HEAD_NAMES), find(TAIL_NAMES)
    relation = find(RELATION_NAMES, "(type)?")
    relation = find(RELATION_NAMES_TOO, "(type)?") if relation is None else relation
    return None if head is None or relation is None or tail is None else (head, relation, tail)
