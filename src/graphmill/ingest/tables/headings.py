"""Whether a row is a header, and what a header says of its columns."""

import re
from collections.abc import Sequence

from graphmill.ingest.column_names import could_be_header
from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.options import Options
from graphmill.ingest.spelling import MISSING_WORDS
from graphmill.ingest.tables.table import ID_NAMES, SOURCE_NAMES, TARGET_NAMES, TELLING_NAMES, Declared, plain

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
_HEADINGS = {*SOURCE_NAMES, *TARGET_NAMES, *ID_NAMES, *TELLING_NAMES}
_HEADINGS |= {"weight", "time", "timestamp", "date", "year", "name", "class", "category", "user", "item", "features"}
_VALUES = {*MISSING_WORDS, "true", "false", "inf"}  # Words that stand among numbers, not above them.

_RECBOLE = re.compile(r"(.+):(token|token_seq|float|float_seq)")
_NEO4J_ROLE = re.compile(r"(.*):(ID|START_ID|END_ID|LABEL|TYPE|IGNORE)(?:\((.*?)\))?(?:\{.*\})?")
_NEO4J_TYPES = "int|long|float|double|boolean|byte|short|char|string|point|(?:local)?(?:date|time|datetime)|duration"
_NEO4J_PROPERTY = re.compile(rf"(.+):({_NEO4J_TYPES})(\[\])?(?:\{{.*\}})?", re.IGNORECASE)
_ROLES = {"ID": ID_NAMES[0], "START_ID": SOURCE_NAMES[0], "END_ID": TARGET_NAMES[0]}


def is_number(cell: str, *, or_gap: bool = False) -> bool:
    return bool(NUMBER.fullmatch(cell.replace(",", ".", 1))) or (or_gap and cell.casefold() in MISSING_WORDS)


def is_header(role: str, options: Options, cells: list[str], later: list[list[str]]) -> bool:
    """Of edges, nodes or features: by names that are usual or that a flag gives, else by standing out from the rest."""
    spelled, below = {plain(cell) for cell in cells}, {cell for row in later for cell in row}
    fresh = {plain(cell) for cell in cells if cell not in below}
    headings = {name for name in spelled & _HEADINGS if len(name) > 1 and name.isalpha()}
    if fresh & _flagged(role, options) or len(headings) >= 2 or plain(cells[0]) in ("id", "nodeid"):
        return True
    if role == "edges" and below.isdisjoint(cells) and could_be_header(cells[:100]):
        return True
    if len(cells) > 2 and cells[1:] == [str(n) for n in range(len(cells) - 1)]:  # A frame with numbered columns.
        return not NUMBER.fullmatch(cells[0]) and _shape(cells[0]) not in {_shape(row[0]) for row in later}
    if any(map(is_number, cells)) or not set(map(_shape, filter(None, cells))).isdisjoint(map(_shape, below)):
        return False
    if spelled & _HEADINGS or (later and re.fullmatch(r"([a-z]{3,})1 (?:\1)2", " ".join(map(plain, cells[:2])))):
        return True  # The second is STRING's protein1 and protein2.
    columns = ([row[column] for row in later if len(row) > column] for column in range(len(cells)))
    return any(
        cell.casefold() not in _VALUES and _stands_out(cell, rest) for cell, rest in zip(cells, columns, strict=True)
    )


def _flagged(role: str, options: Options) -> set[str]:
    """The names that flags give to columns of such a table."""
    flags = [options.time, options.categorical, *options.expected]
    if role == "edges":
        flags += options.src, options.dst, options.weight, options.edge_label, options.edge_features, options.label
    else:
        flags += options.id, options.label, options.node_time, options.feature_columns
    names = {plain(name) for flag in flags if flag for name in (flag, *flag.split(","))}
    return {name for name in names if name and not name.isdigit()}


def _stands_out(cell: str, below: list[str]) -> bool:
    if not (below := [other for other in below if other.casefold() not in MISSING_WORDS]):
        return False
    if all(map(is_number, below)):
        return True
    return not re.search("[0-9]", cell) and len(below) > 2 and all(re.search("[0-9]", other) for other in below)


def _shape(cell: str) -> str:
    return re.sub("[0-9]+", "0", cell)


def is_typed(cells: Sequence[str]) -> bool:
    """Whether it is a header as RecBole writes one, with `user_id:token`, or as Neo4j does, with `:START_ID`."""
    return any(map(_NEO4J_ROLE.fullmatch, cells)) or all(map(_RECBOLE.fullmatch, cells))


def without_types(cells: Sequence[str]) -> tuple[list[str], Declared]:
    """The plain names in a typed header, and what it says besides."""
    names, declared, spaces = list(cells), Declared(written={cell: at for at, cell in enumerate(cells)}), {}
    for column, cell in enumerate(cells):
        if found := _NEO4J_ROLE.fullmatch(cell):
            names[column] = found[1] or f":{found[2]}"
            if found[2] in _ROLES:
                declared.roles.setdefault(_ROLES[found[2]], column)
            if found[2] in ("START_ID", "END_ID") and found[3]:
                spaces[found[2]] = found[3].lower()
            if found[2] in ("LABEL", "IGNORE"):  # To Neo4j, a label is a node's type.
                declared.ignored.add(column)
        elif found := _RECBOLE.fullmatch(cell) or _NEO4J_PROPERTY.fullmatch(cell):
            names[column], kind = found[1], "".join(filter(None, found.groups()[1:])).lower()
            if kind in ("float_seq", "float[]", "double[]"):
                declared.vectors.add(column)
            elif kind in ("token", "token_seq", "string"):
                declared.texts.add(column)
    if len(set(spaces.values())) == 2:
        declared.sides = spaces["START_ID"], spaces["END_ID"]
    return names, declared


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
