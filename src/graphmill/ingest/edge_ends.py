"""Which columns of a table are the ends of its edges, and whether their ids are one set or two."""

import numpy as np

from graphmill.ingest.column_names import by_roles, is_called_id, kinds_of, names_events, stem
from graphmill.ingest.options import Options
from graphmill.ingest.table_features import column_list, holds_dates
from graphmill.ingest.tables import TableReader, values
from graphmill.ingest.tables.table import SOURCE_NAMES, TARGET_NAMES, plain
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Workspace, log
from graphmill.support.errors import InputError

ROW_IDS = ("id", "edgeid", "transactionid", "txnid", "txid", "eventid")

_PEOPLE = ("user", "userid", "customer", "customerid")  # The sources of a two-sided table whose types nobody named.
_NO_ENDS = ("time", "timestamp", "date", "datetime", "rating", "weight", "amount", "split", "label")
_SHARED_IDS = 0.3  # of the values in two columns that are evidently ends


def choose_ends(table: TableReader, options: Options, taken: set[int | None], two_sided: bool) -> tuple[int, int]:
    """By flags, else by names, else the first two columns that could be ends."""
    dst = table.choose(options.dst, "--dst", ())
    src = table.choose(options.src, "--src", SOURCE_NAMES, [dst, *taken])
    dst = table.choose(options.dst, "--dst", TARGET_NAMES, [src, *taken])
    digits = [flag for flag in (options.src, options.dst) if flag and flag.isdecimal()]
    if table.named and len({flag in table.names for flag in digits}) == 2:
        raise InputError(
            f"{table.path}: its columns are called {table.names[:20]}, so of --src {options.src} and --dst "
            f"{options.dst} one is a name and the other a position. Give the names of both."
        )
    used = {src, dst, *taken}
    others = [column for column in range(len(table.names)) if column not in used]
    wanted = [src, dst].count(None)
    if wanted == 2 and table.named and (ends := by_roles({column: table.names[column] for column in others})):
        return ends
    if len(others) > wanted:
        described = set(column_list(table, options.edge_features, "--edge-features") if options.edge_features else ())
        others.sort(key=lambda column: table.is_row_counter(column) or column in described)
        if _names_rows(table, others, wanted, two_sided or bool(options.edge_label or options.edge_features)):
            others.append(others.pop(0))
        others.sort(key=lambda column: table.is_row_counter(column) or plain(table.names[column]) in _NO_ENDS)
    if two_sided and src is None and not options.expected:
        others.sort(key=lambda column: plain(table.names[column]) not in _PEOPLE)
    if len(others) < wanted or (src is not None and src == dst):
        raise InputError(
            f"{table.path}: an edge needs two columns, a source and a target, and the columns are {table.names}. "
            "Name them with --src and --dst, or the character between them with --delimiter."
        )
    if wanted == 1 and options.src is None and options.dst is None and _is_no_end(table, others[0], options):
        raise InputError(
            f"{table.path}: its columns are {table.names[:20]}, and none seems to hold the edges' "
            f"{'sources' if src is None else 'targets'}. Name the two ends with --src and --dst."
        )
    src = others.pop(0) if src is None else src
    return src, others.pop(0) if dst is None else dst


def _is_no_end(table: TableReader, column: int, options: Options) -> bool:
    dated = table.sample is not None and holds_dates(table, column, options.time_format)
    return dated or plain(table.names[column]) in _NO_ENDS


def _names_rows(table: TableReader, columns: list[int], wanted: int, events: bool) -> bool:
    """Whether the first is the id of each row, and so no end of it. In `id,parent,depth` it is an end."""
    first, *rest = (at for at in columns if at == columns[0] or plain(table.names[at]) not in _NO_ENDS)
    sample, name = table.sample, table.names[first]
    if sample is None or not wanted or len(rest) < wanted:
        return False
    if any(values.is_list(sample.columns[column]) for column in (first, *rest[:wanted])):
        return False
    own, *later = (set(values.texts(sample, column).to_pylist()) for column in (first, *rest[:wanted]))
    unique, names = len(own) == len(sample), [table.names[column] for column in rest[:wanted]]
    if table.named and plain(name) in ROW_IDS and (plain(name) != "id" or (unique and (events or wanted == 1))):
        return True
    if not unique:
        return False
    if table.named and names_events(name) and not set(stem(name)) & set(stem(names[0])):
        return wanted == 1 or not own & later[0] or all(map(is_called_id, names))
    if wanted == 1:
        return False
    if table.named and is_called_id(name) and _are_ends(*names):
        return True
    alike = len(later[0] & later[1]) >= _SHARED_IDS * len(later[0] | later[1])
    if table.named:
        return alike and is_called_id(name) and stem(names[0]) != ["parent"]
    return alike and not own & later[0] and values.numeric_share(sample, rest[0]) == 0


def _are_ends(source: str, target: str) -> bool:
    """By their names: two kinds of node, or `user1` and `user2`."""
    return kinds_of(source, target) == "two" or stem(source) == stem(target) != []


def has_two_kinds(table: TableReader, options: Options, time: int | None, workspace: Workspace, *, alone: bool) -> bool:
    """Whether the table is two-sided unasked, as `user_id,item_id` is where a user and an item share an id.

    Where the names are not clear, or the table is not `alone` without one of nodes, it asks.
    """
    if options.one_sided or not table.named or table.sample is None:
        return False
    taken = {time, *(table.find(name) for name in (options.weight, options.edge_split, options.edge_id) if name)}
    taken.update(column_list(table, options.edge_label, "--edge-label") if options.edge_label else ())
    ends = choose_ends(table, options, taken, False)
    names = [table.names[column] for column in ends]
    kinds = "two" if table.declared.sides else kinds_of(*names)
    if kinds == "unsure" and min(values.numeric_share(table.sample, column) for column in ends) < 1:
        return False  # Names that two columns share are no accident, as numbers from 1 are.
    if table.declared.sides and alone:
        return True
    if kinds == "one" or (shared := _shared_id(table, *ends, workspace)) is None:
        return False
    if kinds == "two" and alone:
        log.info(f"{table.path}: {names[0]!r} and {names[1]!r} are taken as two kinds of node (see --one-sided)")
        return True
    remedy = "add --two-sided" if alone else "list each kind's table in a schema, and give that to --from"
    raise InputError(
        f"{table.path}: the id {shared[:80]!r} is in both {names[0]!r} and {names[1]!r}. If that is one node, add "
        f"--one-sided. If they are two kinds of node, {remedy}."
    )


def _shared_id(table: TableReader, src: int, dst: int, workspace: Workspace) -> str | None:
    """An id that both columns have."""
    vocabulary, sides = VocabularyBuilder(workspace), np.zeros(0, np.uint8)
    for keys in table.read((src, dst), lambda batch: (values.ids(batch, src), values.ids(batch, dst))):
        sources, targets = map(vocabulary.number, keys)
        if vocabulary.count > len(sides):
            sides = np.pad(sides, (0, 2 * vocabulary.count - len(sides)))
        sides[sources] |= 1
        sides[targets] |= 2
        for numbers in (sources, targets):
            if (both := sides[numbers] == 3).any():
                return vocabulary.name(int(numbers[both.argmax()]))
    return None
