"""Which columns are ids and references: by what a database declares, by their names and by their values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.column_names import is_called_id, is_role, names_people, same_kind, stem, words_of
from graphmill.ingest.database.listing import ListedTable
from graphmill.ingest.database.profiles import ColumnProfile
from graphmill.ingest.float_ids import without_fraction
from graphmill.ingest.tables import RowBatch, values
from graphmill.ingest.tables.numbers import has_byte
from graphmill.ingest.tables.table import plain
from graphmill.ingest.typed import is_type_name
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Workspace

_WEAK_KEY_WORDS = {"code", "no", "nr", "number", "ref"}  # as often of no table
_KEY_WORDS = {"id", "uuid", "guid", "key", "sku", "pk", "fk", "isbn", "asin", "by", *_WEAK_KEY_WORDS}
_TO_OWN_TABLE = {"parent", "manager", "boss", "supervisor", "reports", "referrer", "referred", "reply", "prev"}
_TO_OWN_TABLE |= {"previous", "mentor", "invited"}
# Such a reference is overwritten as time goes by, so today's value tells of an example's future.
_CHANGING = {"last", "latest", "current", "next", "updated", "modified", "recent", "accepted"}
_MOST, _NEARLY_ALL = 0.5, 0.95  # of a column's distinct values, among a table's ids
_ENOUGH_VALUES = 10
_UNFIT, _NO_NAME, _RELATED_NAME, _ENDS_IN_NAME, _SAME_NAME = range(5)  # how well a column is called after a table

Note = Callable[[ListedTable, str], None]


@dataclass
class _Ids:
    column: int
    vocabulary: VocabularyBuilder
    span: tuple[int, int] | None  # if all are whole numbers

    def share_of(self, profile: ColumnProfile) -> float:
        """Of a column's distinct values."""
        examples = without_fraction(profile.values())
        if not len(examples):
            return 0
        whole = examples.filter(pc.match_substring_regex(examples, "^(0|[1-9][0-9]{0,17})$"))
        keys = values.keys_of(examples if self.vocabulary.holds_text else whole) if len(whole) else examples
        if isinstance(keys, np.ndarray) and self.span:  # Stray numbers would make the vocabulary one of text.
            keys = keys[(keys >= self.span[0]) & (keys <= self.span[1])]
        elif self.span:
            return 0
        return int(np.count_nonzero(self.vocabulary.number(keys, add=False) >= 0)) / len(examples)


class KeyFinder:
    """`note` is told what was passed over, and why."""

    def __init__(self, tables: Sequence[ListedTable], note: Note, workspace: Workspace) -> None:
        self._tables, self._note, self._workspace = tables, note, workspace
        self.changing: dict[ListedTable, list[int]] = {table: [] for table in tables}  # references, to be ignored
        words = {table: [_singular(word) for word in words_of(table.name.rpartition(".")[2])] for table in tables}
        shared = set.intersection(*map(set, words.values())) if len(tables) > 2 else set()  # as in tbl_orders
        self._words = {table: [word for word in own if word not in shared] or own for table, own in words.items()}
        self._ids = {table: ids for table in tables if (ids := self._find_ids(table))}

    def id_of(self, table: ListedTable) -> int | None:
        return self._ids[table].column if table in self._ids else None

    def _find_ids(self, table: ListedTable) -> _Ids | None:
        for column in dict.fromkeys(self._id_candidates(table)):
            profile = table.profiles[column]
            plausible = profile.filled == profile.rows and profile.is_nearly_unique
            if plausible and (ids := self._read_ids(table, column)):
                return ids
            name = table.reader.names[column]
            if table.declared.primary == [name] or plain(name) == "id" or self._is_named_after(name, table):
                self._note(table, f"{name!r} is not taken for the id: some rows repeat it or lack it")
        return None

    def _id_candidates(self, table: ListedTable) -> Iterator[int]:
        """The likeliest first."""
        reader, names = table.reader, table.reader.names
        foreign = (key for other in self._tables for key in other.declared.foreign if self._called(key.parent) is table)
        targets = [key.parent_columns or table.declared.primary for key in foreign]
        for key in (*sorted(targets, key=targets.count, reverse=True), table.declared.primary):
            if len(key) == 1 and (column := reader.find(key[0])) is not None:
                yield column
        free = [at for at in range(len(names)) if not reader.is_row_counter(at) and _could_be_keys(table.profiles[at])]
        yield from (at for at in free if plain(names[at]) == "id")
        keyed = [at for at in free if _is_key_name(names[at])]
        yield from (at for at in keyed if self._is_named_after(names[at], table))
        others = [other for other in self._tables if other is not table]
        elsewhere = {plain(name) for other in others for name in other.reader.names}
        own = [at for at in free if not any(self._is_named_after(names[at], other) for other in others)]
        yield from (at for at in own if at in keyed and (at == free[0] or plain(names[at]) in elsewhere))
        for at in own[:1] if own[:1] == free[:1] else ():  # a first column of any name
            if any(self._has_values_of(other, table.profiles[at]) for other in others):
                yield at

    def _has_values_of(self, table: ListedTable, profile: ColumnProfile) -> bool:
        """Samples by hash overlap wherever the columns do."""
        shared = (len(np.intersect1d(own.hashes, profile.hashes)) for own in table.profiles)
        return max(shared) >= min(_ENOUGH_VALUES, max(profile.distinct // 2, 2))

    def _read_ids(self, table: ListedTable, column: int) -> _Ids | None:
        vocabulary, rows, ends, whole = VocabularyBuilder(self._workspace), 0, [], True
        for keys in table.reader.read([column], partial(_keys, column=column)):
            vocabulary.number(keys)
            rows += len(keys)
            if vocabulary.count < rows:
                return None
            whole &= isinstance(keys, np.ndarray)
            ends += [int(keys.min()), int(keys.max())] if whole else []
        return _Ids(column, vocabulary, (min(ends), max(ends)) if whole else None)

    def _called(self, name: str) -> ListedTable | None:
        return next((table for table in self._tables if (table.inner or "").lower() == name.lower()), None)

    def _is_named_after(self, name: str, table: ListedTable) -> bool:
        """As `driverStandingsId` is after driver_standings, and `cust_id` after customers."""
        ours, theirs = "".join(map(_singular, _stem(name))), "".join(self._words[table])
        abbreviated = len(ours) >= 4 and len(self._words[table]) == 1 and theirs.startswith(ours)
        exact = any(ours == "".join(words) for words in self._words.values())
        return bool(ours) and (ours == theirs or (abbreviated and not exact))

    def references(self, table: ListedTable) -> dict[int, ListedTable]:
        declared, found = self._declared(table), {}
        for column, name in enumerate(table.reader.names):
            if (parent := declared.get(column) or self._guess_parent(table, column)) is None:
                continue
            if not is_type_name(name):
                self._note(table, f"{name!r} refers to {parent.name}, but edges cannot have that name: rename it")
            elif _CHANGING.intersection(words_of(name)) - set(self._words[parent]):
                self._note(
                    table, f"{name!r} refers to {parent.name}, and is ignored: it changes, so it tells the future"
                )
                self.changing[table].append(column)
            else:
                found[column] = parent
        return found

    def _declared(self, table: ListedTable) -> dict[int, ListedTable]:
        found = {}
        for key in table.declared.foreign:
            parent, column = self._called(key.parent), table.reader.find(key.columns[0])
            target = [name.lower() for name in key.parent_columns or (parent.declared.primary if parent else [])]
            ids = self._ids.get(parent) if parent else None
            to_id = parent and ids and target == [parent.reader.names[ids.column].lower()]
            profile = table.profiles[column or 0]
            if parent and ids and to_id and column is not None and (not profile.distinct or ids.share_of(profile)):
                found[column] = parent
            else:
                self._note(table, f"the foreign key {key.columns} is passed over: it holds no ids of {key.parent}")
        return found

    def _guess_parent(self, table: ListedTable, column: int) -> ListedTable | None:
        name, profile = table.reader.names[column], table.profiles[column]
        declared = any(name in key.columns for key in table.declared.foreign)
        if declared or table.reader.is_row_counter(column) or not _could_be_keys(profile):
            return None
        fits: list[tuple[tuple[int, float], ListedTable]] = []
        for parent, ids in self._ids.items():
            by_name = self._name_fit(name, table, parent)
            if column == self.id_of(table) and not (by_name == _SAME_NAME and self._extends(table, parent)):
                continue
            if plain(name) == "id":  # one that repeats
                continue
            share = ids.share_of(profile)
            if _is_enough(by_name, share, name, profile, ids):
                fits.append(((by_name, round(share, 1)), parent))
            elif by_name == _SAME_NAME and _is_key_name(name):
                self._note(
                    table, f"{name!r} is not taken to refer to {parent.name}, which has {share:.0%} of its values"
                )
        best = [parent for fit, parent in fits if fit == max(fit for fit, _ in fits)]
        best = [parent for parent in best if not any(self._extends(parent, other) for other in best)]
        if len(best) > 1:
            self._note(table, f"{name!r} may refer to {' or '.join(one.name for one in best)}: say which")
        return best[0] if len(best) == 1 else None

    def _extends(self, table: ListedTable, other: ListedTable) -> bool:
        """Whether they have the same ids, and `other` is the one that those belong to."""
        names = [one.reader.names[self._ids[one].column] for one in (table, other)]
        if table is other or not (plain(names[0]) == plain(names[1]) != "id" or self._is_named_after(names[0], other)):
            return False

        def claim(one: ListedTable) -> tuple[bool, int, int, str]:
            return self._is_named_after(names[0], one), one.rows, len(one.profiles), one.name

        return claim(other) > claim(table)

    def _name_fit(self, name: str, table: ListedTable, parent: ListedTable) -> int:
        own, words = parent.reader.names[self._ids[parent].column], self._words[parent]
        ours, theirs = _stem(name), _stem(own)
        same = plain(name) == plain(own) and plain(name) not in ("id", "uuid", "key", "code", "name", "number")
        # A column `orders` counts them.
        singular = _is_key_name(name) or ours == [*map(_singular, ours)]
        if same or (singular and self._is_named_after(name, parent)) or (_is_key_name(name) and ours == theirs != []):
            # Beside `driver_id`, `driver_number` is something else.
            rivals = (other for other in table.reader.names if other != name and _stem(other) == ours)
            outdone = not same and any(is_called_id(other) or plain(other) == plain(own) for other in rivals)
            return _UNFIT if parent is table or outdone else _SAME_NAME
        if any(ending and ours[-len(ending) :] == ending for ending in (words, theirs)):
            return _ENDS_IN_NAME
        if parent is table and _TO_OWN_TABLE.intersection(ours):
            return _ENDS_IN_NAME
        if not (ours and words) or any(self._is_named_after(name, other) for other in self._tables):
            return _NO_NAME
        person = is_role(ours[-1]) or ours[-1] == "by"
        return _RELATED_NAME if same_kind(ours[-1], words[-1]) or (person and names_people(words[-1])) else _NO_NAME


def _is_enough(by_name: int, share: float, name: str, profile: ColumnProfile, ids: _Ids) -> bool:
    """Any column of small whole numbers lies among ids that count from 1, so there the values alone say little."""
    keyed = _is_key_name(name) or any(map(is_role, _stem(name)[-1:])) or bool(_TO_OWN_TABLE & {*_stem(name)})
    if by_name >= _ENDS_IN_NAME and (keyed or by_name == _SAME_NAME or not ids.span):
        return share >= (_MOST if keyed or not ids.span else _NEARLY_ALL)
    if share < _NEARLY_ALL or by_name == _UNFIT:
        return False
    if not ids.span:
        return by_name > _NO_NAME or profile.distinct >= min(_ENOUGH_VALUES, max(ids.vocabulary.count // 2, 3))
    if by_name > _NO_NAME and keyed:
        return True
    low, high = ids.span
    numbers = profile.whole_numbers()
    sparse = ids.vocabulary.count <= 0.2 * (high - low + 1) and numbers.min() > 2 * ids.vocabulary.count
    spans = numbers.max() >= high - 0.1 * (high - low) and numbers.min() <= low + 0.1 * (high - low)
    named = by_name > _NO_NAME or (keyed and (words_of(name) or [""])[-1] not in _WEAK_KEY_WORDS)
    return profile.distinct >= _ENOUGH_VALUES and bool(sparse or (spans and named))


def _keys(batch: RowBatch, column: int) -> values.Keys:
    if pa.types.is_string(batch.columns[column].type) and has_byte(batch.columns[column], b"."):
        values.ids(batch, column)  # It refuses floats that are too large to be exact.
        return values.keys_of(without_fraction(values.texts(batch, column)))
    return values.ids(batch, column)


def _could_be_keys(profile: ColumnProfile) -> bool:
    """No measurements, dates or sentences."""
    examples = profile.values()
    others = r"^-?[0-9]*[.,][0-9]*[1-9][0-9]*$|^[0-9]{4}-[0-9]{2}-[0-9]{2}\b|(\s\S+){5}"
    return bool(len(examples)) and 2 * pc.sum(pc.match_substring_regex(examples, others)).as_py() < len(examples)


def _is_key_name(name: str) -> bool:
    last = (words_of(name) or [""])[-1]
    return last in _KEY_WORDS or last.endswith("key") or (last.endswith("id") and len(last) > 5)


def _stem(name: str) -> list[str]:
    """Without what says "key", and without a prefix for the table, as in `o_custkey`."""
    words = [word for word in stem(name) if word not in ("pk", "fk", "guid", "ref")]
    words = words[1:] if len(words) > 1 and len(words[0]) == 1 else words
    if words and len(words[-1]) > 5:
        words[-1] = words[-1].removesuffix("key").removesuffix("id")
    return words


def _singular(word: str) -> str:
    for plural, singular in (("ies", "y"), ("ie", "y"), ("sses", "ss"), ("uses", "us"), ("xes", "x"), ("ches", "ch")):
        if word.endswith(plural):
            return word.removesuffix(plural) + singular
    return word.removesuffix("e" if word.endswith("use") else "" if word.endswith(("ss", "us")) else "s")
