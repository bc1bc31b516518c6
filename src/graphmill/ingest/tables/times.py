"""A column of times: whole numbers, other numbers, or dates, which are kept as microseconds in UTC."""

import re
from contextlib import suppress
from datetime import datetime, timezone

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.tables import values
from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.workspace import Array

_DATE = np.dtype("datetime64[us]")
_DAYS: tuple[str, ...] = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d.%m.%y",
)
_DAYS += ("%d/%m/%y", "%m/%d/%y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%Y-%m")
EPOCH_FORMATS = {"%s": 1, "%Q": 1000}  # Counts since 1970, with how many make a second.
_LAST_SECOND = 253_402_300_800  # of the year 9999
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


class TimeColumn:
    """The table's first rows settle how its times are written, so that every row is read the same way."""

    def __init__(self, table: TableReader, column: int, format: str | None, sample: RowBatch | None = None) -> None:
        """`sample` has other rows to go by."""
        self.column = column
        self._day_formats: tuple[str, ...] = ()
        self._format = format
        self._dates = format is not None
        sample = sample or table.sample
        if sample is None or format or not pa.types.is_string(sample.columns[column].type):
            return
        texts = [text for text in pc.unique(values.texts(sample, column)).to_pylist() if text][:500]
        self._dates = bool(texts) and not NUMBER.fullmatch(texts[0].replace(",", "."))
        unusual = [text for text in texts if re.search("[0-9]", text) and _iso(text) is None] if self._dates else []
        fits = {day: sum(_parse(text, day) is not None for text in unusual) for day in _DAYS}
        self._day_formats = tuple(day for day in _DAYS if fits[day] == max(fits.values()) > 0)

    def holds_dates(self, sample: RowBatch) -> bool:
        """Whether each of the first values is a date, though perhaps one that can be read in two ways."""
        array = sample.columns[self.column]
        if not pa.types.is_string(array.type):
            return bool(pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)) and not array.null_count
        texts = pc.unique(values.texts(sample, self.column))[:500].to_pylist()
        return self._dates and all(map(self._readings, texts))

    def read(self, batch: RowBatch, *, required: bool) -> Array:
        """Where not `required`, a blank gives NaN or NaT."""
        times = self._convert(batch)
        missing = np.isnat(times) if times.dtype.kind == "M" else np.isinf(times) | (np.isnan(times) & required)
        if missing.any() and (required or times.dtype.kind != "M"):
            message = "the time is missing or not finite. Fill it in, or remove the row."
            raise batch.fault(int(np.argmax(missing)), self.column, message)
        return times

    def _convert(self, batch: RowBatch) -> Array:
        array = batch.columns[self.column]
        if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
            return np.asarray(array.to_numpy(zero_copy_only=False), _DATE)
        if not self._dates:
            if pa.types.is_string(array.type) or pa.types.is_integer(array.type):
                with suppress(pa.ArrowInvalid):
                    if not array.null_count:
                        return np.asarray(array.cast(pa.int64()))
            return values.numbers(batch, self.column).astype(np.float64)
        if self._format in EPOCH_FORMATS:
            return self._from_epoch(batch, EPOCH_FORMATS[self._format])
        strings = values.texts(batch, self.column)
        filled = pc.if_else(pc.equal(strings, ""), None, strings)
        for zone in () if self._format else (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                filled[:16].cast(pa.timestamp("us", zone))  # Arrow is slow to fail.
                return np.asarray(filled.cast(pa.timestamp("us", zone)).to_numpy(zero_copy_only=False), _DATE)
        encoded = strings.dictionary_encode()
        distinct = np.empty(len(encoded.dictionary), _DATE)
        for code, text in enumerate(encoded.dictionary.to_pylist()):
            readings = self._readings(text) if text else {None}
            if len(readings) != 1:
                cause = "may have the day or the month first" if readings else "is not a time like the others"
                message = f"{text[:80]!r} {cause}. Write dates as 2024-12-31, or give --time-format, such as %d/%m/%Y."
                raise batch.fault(pc.index(strings, text).as_py(), self.column, message)
            distinct[code] = readings.pop() or np.datetime64("NaT")
        return np.asarray(distinct[encoded.indices.to_numpy()])

    def _from_epoch(self, batch: RowBatch, per_second: int) -> Array:
        counts = values.numbers(batch, self.column).astype(np.float64)
        if (wild := np.abs(counts) >= _LAST_SECOND * per_second).any():
            message = "is past the year 9999. The time format %s is for seconds since 1970, and %Q for milliseconds."
            raise batch.fault(int(wild.argmax()), self.column, f"{counts[wild][0]:.0f} {message}")
        microseconds = np.rint(np.nan_to_num(counts) * (1e6 / per_second)).astype(np.int64)
        return np.where(np.isnan(counts), np.datetime64("NaT", "us"), microseconds.view(_DATE))

    def _readings(self, text: str) -> set[datetime | None]:
        if self._format:
            readings = {_strptime(text, self._format)}
        else:
            readings = {_iso(text)} if _iso(text) else {_parse(text, day) for day in self._day_formats}
        return readings - {None}


def _iso(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-\d\d-\d\d", text):
            return _utc(datetime.fromisoformat(re.sub(r"(Z| ?UTC)$", "+00:00", text)))
    return None


def _parse(text: str, day: str) -> datetime | None:
    return next(filter(None, (_strptime(text, day + clock) for clock in (_CLOCKS if ":" in text else [""]))), None)


def _strptime(text: str, format: str) -> datetime | None:
    with suppress(ValueError, OverflowError, re.error):
        return _utc(datetime.strptime(text, format))
    return None


def _utc(time: datetime) -> datetime:
    return time.astimezone(timezone.utc).replace(tzinfo=None) if time.tzinfo else time
