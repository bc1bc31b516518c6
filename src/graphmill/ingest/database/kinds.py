"""Which kind a column is, by its name and its profile, and whether it only identifies its row."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.column_names import names_people, words_of
from graphmill.ingest.database.profiles import ColumnProfile, has_examples, is_textual
from graphmill.ingest.database.terms import split_words
from graphmill.ingest.tables import RowBatch, TableReader, values
from graphmill.ingest.tables.times import EPOCH_FORMATS, TimeColumn
from graphmill.store.database import ColumnKind

TRUE_WORDS, FALSE_WORDS = ("true", "t", "yes", "y"), ("false", "f", "no", "n")
MAX_CATEGORIES = 1 << 20
IDENTIFIER, BLANK = "identifies its row", "is blank throughout"

_MOSTLY = 0.9  # Of a column's values. The others are mistakes then, and are reported.
_FEW_CODES, _FEW_SENTENCES, _PROSE_WORDS = 1000, 50, 3
# The last word of a column's name.
_CODES = {"id", "uuid", "guid", "key", "code", "zip", "zipcode", "postcode", "postalcode", "sku", "fk"}
_SERIALS = {"no", "nr", "num", "number", "ref", "index", "idx"}
_PROSE = {"text", "title", "description", "comment", "comments", "note", "notes", "review", "body", "message"}
_PROSE |= {"summary", "subject", "tags", "keywords", "content", "feedback", "bio", "remarks"}
_PERSONAL = {"email", "mail", "phone", "telephone", "fax", "address", "street", "url", "password", "ssn", "iban"}
_PERSONAL |= {"surname", "forename", "firstname", "lastname", "fullname", "username", "nickname"}
_OF_A_NAME = {"first", "last", "middle", "full", "given", "family", "display", "contact"}
_ADDRESS = r"^(\S+@\S+\.\S+|[a-z]+://\S+)$"


class Guess(NamedTuple):
    kind: ColumnKind
    unused: str | None = None  # why no model should read it


def guess_kind(
    name: str, table: TableReader, column: int, profile: ColumnProfile, time_format: str | None
) -> Guess | None:
    """`name` is the table's. None for a column that a store cannot hold."""
    if not has_examples(profile.type):
        kind = "text" if pa.types.is_null(profile.type) else _kind_of_type(profile.type)
        return Guess(kind, None if profile.filled else BLANK) if kind else None
    if column in table.declared.ignored:
        return None
    examples, words = profile.values(), words_of(table.names[column]) or [""]
    if not len(examples):
        return Guess("text" if is_textual(profile.type) else "number", BLANK)
    sample = RowBatch(table, {column: examples}, lambda _: str(table.path))
    numeric = column not in table.declared.texts and values.numeric_share(sample, column) >= _MOSTLY
    if _are_booleans(examples):
        return Guess("boolean")
    if is_textual(profile.type) and date_reader(table, column, profile, time_format):
        return Guess("date")
    if numeric:
        return _guess_numbers(table, column, profile, words)
    if values.holds_vectors(sample, column):
        return Guess("vector")
    repeats = profile.distinct <= min(MAX_CATEGORIES, max(profile.filled / 2, min(0.8 * profile.filled, _FEW_CODES)))
    if _is_personal(name, words) or _share(examples, _ADDRESS) >= _MOSTLY:
        return Guess("category") if _is_setting(profile) else Guess("text", IDENTIFIER)
    few = profile.distinct <= (_FEW_CODES if words[-1] == "name" else _FEW_SENTENCES)
    if (words[-1] in _PROSE or _is_prose(examples)) and not (repeats and few):
        return Guess("text")
    return Guess("category") if repeats else Guess("text", IDENTIFIER)


def time_reader(table: TableReader, column: int, profile: ColumnProfile, time_format: str | None) -> TimeColumn:
    """One that goes by values from all over the column."""
    examples = profile.values()
    return TimeColumn(table, column, time_format, RowBatch(table, {column: examples}, str) if len(examples) else None)


def date_reader(table: TableReader, column: int, profile: ColumnProfile, time_format: str | None) -> TimeColumn | None:
    """None unless the column holds dates. The table's `time_format` need not be that of all its dates."""
    if _kind_of_type(profile.type) == "date":
        return TimeColumn(table, column, None)
    examples = profile.values()
    dated = examples.filter(pc.match_substring_regex(examples, "[0-9].*[0-9].*[0-9].*[0-9]"))
    if not len(dated) or len(dated) < _MOSTLY * len(examples):
        return None
    for form in dict.fromkeys([None if time_format in EPOCH_FORMATS else time_format, None]):  # Any number fits those.
        few, many = (RowBatch(table, {column: dated[:count]}, str) for count in (3, 500))  # Trying formats is slow.
        if TimeColumn(table, column, form, few).holds_dates(few):
            return TimeColumn(table, column, form, many)
    return None


def numeric_date_format(profile: ColumnProfile) -> str | None:
    """How a column that is known to hold dates writes them as numbers, by their size."""
    examples = profile.values()
    if not len(examples) or _share(examples, r"^[0-9]{8,13}(\.[0-9]+)?$") < 1:
        return None
    if _share(examples, "^(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])$") == 1:
        return "%Y%m%d"
    low, high = (end.as_py() for end in pc.min_max(examples.cast(pa.float64())).values())
    return next((form for form, per in EPOCH_FORMATS.items() if 3e8 * per <= low and high < 4.2e9 * per), None)


def _kind_of_type(kind: pa.DataType) -> ColumnKind | None:
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "date"
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return "vector" if pa.types.is_floating(kind.value_type) or isinstance(kind, pa.FixedSizeListType) else None
    if pa.types.is_duration(kind):
        return "number"
    return "boolean" if pa.types.is_boolean(kind) else None


def _guess_numbers(table: TableReader, column: int, profile: ColumnProfile, words: list[str]) -> Guess:
    """Whole numbers may be codes, whose size means nothing."""
    examples = profile.values()
    if _share(examples, r"^[-+]?[0-9]+(\.0)?$") < _MOSTLY:
        return Guess("number")
    padded = _share(examples, "^0[0-9]{2,}$") > 0 or _share(examples, r"^\+[0-9]{9,}$") > 0
    plain = _share(examples, r"^-?[0-9]+(\.0)?$") == 1 and not padded
    serial = words[-1] in _SERIALS and profile.is_nearly_unique and profile.filled > _FEW_SENTENCES
    personal = not _PERSONAL.isdisjoint(words[-2:]) and _share(examples, "[0-9]{7}") >= _MOSTLY
    if table.is_row_counter(column) or serial or personal:
        return Guess("number" if plain else "text", IDENTIFIER)
    if not (padded or words[-1] in _CODES):
        return Guess("number")
    if profile.distinct <= min(profile.filled / 2, MAX_CATEGORIES):
        return Guess("category")
    return Guess("number" if plain else "text", IDENTIFIER)


def _are_booleans(examples: pa.Array) -> bool:
    """Of one pair of words: F beside N is something else."""
    found = set(pc.utf8_lower(examples[:16]).to_pylist())
    pairs = ({*pair} for pair in zip(TRUE_WORDS, FALSE_WORDS, strict=True))
    return len(examples) < 16 and any(found == pair or (found < pair and len(min(found)) > 1) for pair in pairs)


def _is_personal(table: str, words: list[str]) -> bool:
    if words[-1] != "name":
        return words[-1] in _PERSONAL or (words[-1] in _SERIALS and not _PERSONAL.isdisjoint(words))
    owner = words[-2] if len(words) > 1 else (words_of(table) or [""])[-1].removesuffix("s")
    return owner in _OF_A_NAME or names_people(owner)


def _is_setting(profile: ColumnProfile) -> bool:
    """A few values for many rows identify nobody, as in a column `email` of `daily` and `weekly`."""
    return profile.distinct <= min(8, profile.filled / 10)


def _is_prose(examples: pa.Array) -> bool:
    words = split_words(examples)[1]
    return bool(pc.sum(pc.utf8_is_alpha(words), min_count=0).as_py() >= _PROSE_WORDS * len(examples))


def _share(texts: pa.Array, pattern: str) -> float:
    return float(pc.sum(pc.match_substring_regex(texts, pattern)).as_py() / len(texts))
