"""Which of a table's columns says when its rows came to be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from graphmill.ingest.column_names import words_of
from graphmill.ingest.database.kinds import date_reader, numeric_date_format
from graphmill.ingest.database.listing import ListedTable
from graphmill.ingest.database.profiles import without_gap_words
from graphmill.ingest.dates import as_floats
from graphmill.ingest.tables import RowBatch, values
from graphmill.ingest.tables.times import TimeColumn
from graphmill.support.errors import InputError

_TIME_WORDS = {"date", "time", "timestamp", "datetime", "ts", "at", "on", "dt", "day", "epoch", "unix", "utc", "ms"}
_CREATION = "created creation create inserted added signup signed registered registration joined join placed opened "
_CREATION += "purchase purchased ordered posted written sent occurred event"
# By the words of its name, why a date is not when its row came to be.
_OTHER_DATES = {
    "it changes later": "last latest updated update modified modification changed edited recent seen login lastupdate",
    "it is a birth date": "birth born dob birthday birthdate dateofbirth",
    "it is an end or a plan": "end ended until to expires expiry expiration expired due deleted closed close cancelled "
    "canceled cancellation churn churned left terminated termination death died next estimated expected planned "
    "scheduled required promised renewal deadline limit",
    "it is when the data was copied": "loaded load imported ingested etl extracted exported synced snapshot",
}
_CREATED, _GENERIC, _UNKNOWN = range(3)
_SAMPLE_TIMES = 5000


@dataclass(eq=False)
class DateColumn:
    table: ListedTable
    column: int
    reader: TimeColumn
    numeric_format: str | None = None  # of dates that are written as numbers

    @property
    def name(self) -> str:
        return self.table.reader.unique_name(self.column)

    @cached_property
    def median(self) -> float:
        """NaN if the column cannot be read, which importing it will explain."""
        step = max(self.table.rows // _SAMPLE_TIMES, 1)

        def some(batch: RowBatch) -> RowBatch:
            cells = batch.columns[self.column]
            return RowBatch(batch.table, {self.column: cells[::step]}, batch.place)

        batches = (without_gap_words(batch, self.column) for batch in self.table.reader.read([self.column], some))
        try:
            times = np.concatenate([as_floats(self.reader.read(batch, required=False)) for batch in batches])
        except InputError:
            return math.nan
        return float(np.median(times)) if len(times := times[~np.isnan(times)]) else math.nan

    @property
    def rank(self) -> int:
        words = set(words_of(self.name))
        if words & set(_CREATION.split()):
            return _CREATED
        table = "".join(words_of(self.table.name))
        return _GENERIC if all(len(word) == 1 or word[:-1] in table for word in words - _TIME_WORDS) else _UNKNOWN

    @property
    def objection(self) -> str | None:
        words, profile = set(words_of(self.name)), self.table.profiles[self.column]
        own = {word.removesuffix("s") for word in words_of(self.table.name)}  # In logins, `login_at` is the time.
        for reason, telling in _OTHER_DATES.items():
            if (words - own) & set(telling.split()):
                return reason
        if profile.filled - profile.gap_words < (0.95 if self.rank == _UNKNOWN else 0.5) * profile.rows:
            return "it is often blank"
        return "it is the same in all rows" if profile.rows > 2 and profile.is_constant else None


def date_columns(table: ListedTable, free: Sequence[int], time_format: str | None) -> list[DateColumn]:
    found = []
    for column in free:
        profile, words = table.profiles[column], set(words_of(table.reader.names[column]))
        called_so = words & {*_TIME_WORDS, *_CREATION.split(), "updated", "modified", "login", "seen"} - {"ms", "day"}
        if called_so and (form := numeric_date_format(profile)):
            found.append(DateColumn(table, column, TimeColumn(table.reader, column, form), form))
        elif reader := date_reader(table.reader, column, profile, time_format):
            found.append(DateColumn(table, column, reader))
    return found


def choose_time(dates: list[DateColumn], of_children: list[DateColumn]) -> tuple[DateColumn | None, dict[str, str]]:
    """The time, and why each other date is not. `of_children` are those of the tables that refer to this one."""
    passed = {}
    for one in dates:
        later = not one.objection and one.rank == _UNKNOWN and any(one.median > child.median for child in of_children)
        if reason := "it comes after the rows that refer to it" if later else one.objection:
            passed[one.name] = reason
    fit = [one for one in dates if one.name not in passed]
    best = [one for one in fit if one.rank == min(other.rank for other in fit)]
    chosen = min(best, key=lambda one: (one.median, one.name)) if len(best) > 1 else next(iter(best), None)
    reasons = {True: "it is later", False: "the other is likelier"}
    return chosen, passed | {one.name: reasons[one in best] for one in fit if one is not chosen}


def unreadable_times(table: ListedTable, free: Sequence[int], dates: list[DateColumn]) -> list[str]:
    """The columns that are called like the table's time, and hold no dates."""
    names = (table.reader.names[at] for at in set(free).difference(one.column for one in dates))
    return sorted(name for name in names if _is_called_time(name) or name.lower() in ("created", "placed"))


def _is_called_time(name: str) -> bool:
    words = set(words_of(name))
    telling = {"time", "timestamp", "date", "datetime", "ts", "at", "step", "day"}
    return bool(words & telling) and words <= {*telling, *_CREATION.split(), "order", "transaction"}


def time_counter(table: ListedTable, free: Sequence[int]) -> int | None:
    """For a database without dates: a column of numbers that is called like a time."""
    for column in (column for column in free if _is_called_time(table.reader.names[column])):
        examples: pa.Array = table.profiles[column].values()
        if len(examples) > 2 and values.numeric_share(RowBatch(table.reader, {column: examples}, str), column) == 1:
            return column
    return None
