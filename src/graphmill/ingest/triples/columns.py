"""Which column of a table of triples is which."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.options import Options
from graphmill.ingest.splits import BY_TIME, RANDOM, SPLIT_WORDS
from graphmill.ingest.tables import RowBatch, TableReader, values
from graphmill.ingest.tables.headings import TIME_NAMES, WEIGHT_NAMES, triple_columns
from graphmill.ingest.tables.table import SPLIT_NAMES, plain
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.workspace import log
from graphmill.store import TIME, WEIGHT
from graphmill.support.errors import InputError

SPLIT = "split"
KEEP_ALL = "none"  # The value of --split that holds nothing out.

_EXTRAS = {"w": WEIGHT, "d": TIME, "s": SPLIT}
_USUAL = {WEIGHT: WEIGHT_NAMES, TIME: TIME_NAMES, SPLIT: SPLIT_NAMES}
_TRUTH_NAMES = ("label", "truth", "true", "istrue", "correct", "positive")
_ROW_NUMBER_NAMES = ("index", "idx", "row", "rowid", "rownumber", "level0")
_MOST_COMPARED = 200_000  # names of a column
_LETTERS = "h, r and t once each, and w for a weight, d for a date or time, s for a split, x for a column to leave out"


@dataclass
class Columns:
    head: int
    relation: int
    tail: int
    extras: dict[str, int] = field(default_factory=dict)  # by TIME, WEIGHT and SPLIT
    skipped: set[int] = field(default_factory=set)

    @property
    def used(self) -> list[int]:
        return [self.head, self.relation, self.tail, *self.extras.values()]


def is_header(options: Options, cells: list[str], later: list[list[str]]) -> bool:
    def recurs(column: int) -> bool:
        return any(row[column] == cells[column] for row in later)

    if (found := triple_columns(cells)) and not recurs(found[1]):
        return True
    listed = options.columns.split(",") if options.columns and "," in options.columns else []
    spelled = {plain(cell) for cell in cells}
    if listed and not found and all(plain(name) in spelled and not name.strip().isdigit() for name in listed):
        return True
    if any(plain(name) in spelled for name in _flags(options).values() if not name.isdigit()):
        return True
    numeric = sum(all(NUMBER.fullmatch(row[column]) for row in later) for column in range(len(cells)))
    words = not any(re.search("[0-9]", cell) or recurs(column) for column, cell in enumerate(cells))
    return words and len(later) >= 20 and numeric >= 2


def training_columns(
    table: TableReader, options: Options, *, may_split: bool, holds_relations: Callable[[int], bool] | None
) -> Columns:
    """`holds_relations` says whether a column fits the map of relations, if there is one."""
    columns = _stated(table, options)
    if columns is None:
        first, second, third = _in_order(table)
        numbered = not options.verbatim and _starts_with_row_numbers(table, options)
        first, second, third = (1, 2, 3) if numbered else (first, second, third)
        columns = Columns(first, second, third, skipped={0} if numbered else set())
        if holds_relations and not options.verbatim and not holds_relations(second) and holds_relations(third):
            log.info(f"{table.path}: the order is head, tail, relation, for only its third column fits the relations")
            columns = Columns(first, third, second, skipped=columns.skipped)
        elif not options.verbatim:
            _doubt_order(table, columns)
    _add_flagged(table, columns, options)
    if max(columns.used) >= len(table.names):
        raise InputError(f"{table.path}: has {len(table.names)} columns, too few for --columns {options.columns}.")
    if not options.verbatim:
        _guess_others(table, columns, options, may_split)
        _doubt_first_row(table, columns, options)
    return columns


def held_out_columns(table: TableReader, options: Options, train: Columns, train_table: TableReader) -> Columns:
    """By its own header if it has one, else as in the training file. It need not have the weights."""
    _in_order(table)
    columns = _stated(table, options) if table.named else None
    if columns is None:
        ours, theirs = table.is_row_counter(0), train_table.is_row_counter(0) or 0 in train.skipped
        offset = int(theirs and not ours and len(table.names) < len(train_table.names)) - (ours and not theirs)
        head, relation, tail, *extras = (column - offset for column in train.used)
        columns = Columns(head, relation, tail, dict(zip(train.extras, extras, strict=True)))
    else:
        for role, column in train.extras.items():
            named = table.find(train_table.names[column]) if train_table.named else None
            named = table.choose(None, role, _USUAL[role]) if named is None else named
            if named is not None or not train_table.named:
                columns.extras.setdefault(role, column if named is None else named)
    ends = columns.used[:3]
    columns.extras = {role: at for role, at in columns.extras.items() if at < len(table.names) and at not in ends}
    if max(ends) >= len(table.names) or (TIME in train.extras and TIME not in columns.extras):
        lacking = "the times" if max(ends) < len(table.names) else "some columns"
        raise InputError(
            f"{table.path}: has {len(table.names)} columns, and lacks {lacking} of {train_table.path}. "
            "Give every file the same columns, or leave one out with an x, as in --columns hrtx."
        )
    for column in set(range(len(table.names))) - {*columns.used, *columns.skipped, *train.skipped}:
        if not (options.verbatim or table.is_row_counter(column)):
            _refuse_false_triples(table, column)
    return columns


def _flags(options: Options) -> dict[str, str]:
    split = None if options.split in (RANDOM, BY_TIME, KEEP_ALL) else options.split
    return {role: name for role, name in ((TIME, options.time), (WEIGHT, options.weight), (SPLIT, split)) if name}


def _in_order(table: TableReader) -> list[int]:
    if len(table.names) < 3:
        raise InputError(
            f"{table.path}: a triple needs three columns, head, relation and tail, and it has {len(table.names)}. "
            "Name the character between them with --delimiter, or import plain edges with --edges."
        )
    return sorted(range(len(table.names)), key=table.is_row_counter)[:3]


def _starts_with_row_numbers(table: TableReader, options: Options) -> bool:
    """As pandas writes a frame without its header. After a shuffle or a filter, they no longer count up."""
    sample = table.sample
    assert sample is not None
    if len(table.names) < 4 or table.is_row_counter(0) or len(sample) < 2:
        return False
    if table.named:
        return plain(table.names[0]) in _ROW_NUMBER_NAMES
    first, (own, head, _, tail) = values.texts(sample, 0), values.numeric_shares(sample, range(4))
    if (
        own < 1
        or len(first.unique()) < len(first)
        or any(table.find(name) in range(4) for name in _flags(options).values())
    ):
        return False
    words = {text.casefold() for text in _distinct(sample, 3)}
    is_extra = words <= {"", *SPLIT_WORDS} or TimeColumn(table, 3, options.time_format).holds_dates(sample)
    if head < 0.5 and tail < 0.5 and not is_extra:
        log.info(f"{table.path}: column 1 numbers the rows, it seems, and is left out (see --columns)")
        return True
    if len(first) >= 20 and not is_extra and first.to_pylist() == [*map(str, range(len(first)))]:
        raise InputError(
            f"{table.path}: has no header, and column 1 counts from 0, as row numbers do. If it holds those, add "
            "--columns xhrt; if it holds the heads, --columns hrt."
        )
    return False


def _stated(table: TableReader, options: Options) -> Columns | None:
    """What --columns says, else the header."""
    _in_order(table)
    by_header = triple_columns(table.names) if table.named else None
    if options.columns is None:
        return Columns(*by_header) if by_header else None
    names = [name.strip() for name in options.columns.split(",")]
    in_header = table.named and all(table.find(name) is not None for name in names)
    if len(names) == 1 or (not in_header and all(len(name) == 1 and name.isalpha() for name in names)):
        columns = _by_letters("".join(names))
        if by_header and list(by_header) != columns.used[:3]:
            log.warning(f"{table.path}: is read as --columns {options.columns} says, though its header says otherwise")
        return columns
    roles = triple_columns(names)  # As in head,tail,relation, where the words say which is which.
    if roles and not in_header and by_header and by_header != roles:
        raise InputError(
            f"{table.path}: its header is {table.names[:20]}, which has another order than --columns "
            f"{options.columns}. Leave that out, or give the header's own names."
        )
    if roles and not in_header:
        return Columns(*roles)
    if len(names) != 3:
        raise InputError(
            f"--columns {options.columns}: has {len(names)} names. Give those of the head, the relation and the tail; "
            "--weight, --time and --split name other columns."
        )
    head, relation, tail = (table.require(names[role], "--columns") for role in roles or range(3))
    return Columns(head, relation, tail)


def _by_letters(given: str) -> Columns:
    letters = given.lower()
    letters = letters.translate(str.maketrans("spo", "hrt")) if "p" in letters else letters
    once = all(letters.count(letter) == 1 for letter in "hrt") and all(letters.count(letter) < 2 for letter in _EXTRAS)
    if not (once and re.fullmatch("[hrtwdsx_]+", letters)):
        raise InputError(
            f"--columns {given}: is not an order of columns. Give a letter for each, as in htr or hrtw: {_LETTERS}. "
            "Or give three names, with commas between them."
        )
    extras = {role: letters.index(letter) for letter, role in _EXTRAS.items() if letter in letters}
    skipped = {column for column, letter in enumerate(letters) if letter in "x_"}
    return Columns(letters.index("h"), letters.index("r"), letters.index("t"), extras, skipped)


def _add_flagged(table: TableReader, columns: Columns, options: Options) -> None:
    for role, name in _flags(options).items():
        columns.extras[role] = table.require(name, f"--{role}")
    for column in columns.used:
        if columns.used.count(column) > 1:
            raise InputError(
                f"{table.path}: {table.describe(column)} is given two meanings. "
                "Say with --columns where head, relation and tail are, and name other columns for the rest."
            )


def _guess_others(table: TableReader, columns: Columns, options: Options, may_split: bool) -> None:
    """Names, dates and the words of splits speak for themselves. A bare number could be a weight, a time or a label."""
    sample = table.sample
    assert sample is not None
    for column, name in enumerate(table.names):
        if column in columns.used or column in columns.skipped or table.is_row_counter(column):
            continue
        try:
            texts = set(pc.unique(values.texts(sample, column)).to_pylist())
        except InputError:
            texts = {"not text"}
        if texts == {""}:
            continue
        role = next((role for role, usual in _USUAL.items() if table.named and plain(name) in usual), None)
        if role is None and {text.casefold() for text in texts} <= SPLIT_WORDS.keys():
            role = SPLIT
        elif role is None and TimeColumn(table, column, options.time_format).holds_dates(sample):
            role = TIME
        if role == SPLIT and not (may_split and options.split is None):
            role = None
        where = f"{table.path}: {table.describe(column)}"
        if role and role not in columns.extras:
            columns.extras[role] = column
            log.info(f"{where} is taken as the {role} of each triple. An x in --columns leaves a column out")
        else:
            _refuse_false_triples(table, column)
            log.info(f"{where} is left out. To keep it, add --weight {column + 1} or --time {column + 1}")


def _refuse_false_triples(table: TableReader, column: int) -> None:
    """Sets for triple classification mark rows as true or false, and every row would be learned or ranked as true."""
    assert table.sample is not None
    is_truth = table.named and plain(table.names[column]) in _TRUTH_NAMES
    marks = {"1", "+1", "-1", "true", "false", *(("0", "yes", "no") if is_truth else ())}
    if pa.types.is_nested(table.sample.columns[column].type):
        return
    found = {text.casefold() for text in _distinct(table.sample, column)}
    if found <= marks:  # The false ones may all stand at the end.
        found = {text.casefold() for texts in table.read([column], partial(_distinct, column=column)) for text in texts}
    if found <= marks and (false := found & ({"-1", "0", "no", "false"} if is_truth else {"-1"})):
        raise InputError(
            f"{table.path}, {table.describe(column)}: seems to mark false triples with {min(false)}, and every row "
            "would count as true. Remove those rows; or if it means something else, leave it out with an x, as in "
            "--columns hrtx."
        )


def _distinct(batch: RowBatch, column: int) -> set[str]:
    return set(pc.unique(values.texts(batch, column)).to_pylist())


def _doubt_order(table: TableReader, columns: Columns) -> None:
    """Relations are few, and are not also entities. A sorted file's first rows may mislead, so more are read."""
    assert table.sample is not None
    used = columns.used[:3]
    if not _likelier_order(*(_distinct(table.sample, column) for column in used)):
        return
    seen: list[set[str]] = [set(), set(), set()]
    for parts in table.read(used, lambda batch: [_distinct(batch, column) for column in used]):
        for whole, part in zip(seen, parts, strict=True):
            whole |= part
        if max(map(len, seen)) > _MOST_COMPARED:
            break
    if order := _likelier_order(*seen):
        raise InputError(
            f"{table.path}: has no header, and its second column looks like entities, not relations. "
            f"Give the order: --columns {order}, or --columns hrt if it is head, relation, tail after all."
        )


def _likelier_order(heads: set[str], relations: set[str], tails: set[str]) -> str | None:
    for few, other, order in ((tails, heads, "htr"), (heads, tails, "rht")):
        many = min(len(relations), len(other)) > 2 * len(few) and len(relations) > 10
        if many and 20 * len(relations & other) > len(relations):
            return order
    return None


def _doubt_first_row(table: TableReader, columns: Columns, options: Options) -> None:
    sample = table.sample
    assert sample is not None
    if table.named or "triples" in options.no_header or len(sample) < 5:
        return
    texts = [values.texts(sample, column) for column in columns.used[:3]]
    first = [text[0].as_py() for text in texts]
    if not re.search("[0-9]", "".join(first)) and all(pc.index(text[1:], text[0]).as_py() < 0 for text in texts):
        log.warning(
            f"{table.path}: its first row, {first}, is taken as a triple. If it names the columns, add --header"
        )
