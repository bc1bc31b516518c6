"""What labels and ids mean. An import judges a whole column, and a stream all of it that has come so far."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from graphmill.ingest.float_ids import spelled_as_floats, without_fraction
from graphmill.ingest.label_rules import (
    NUMBER,
    UNLABELLED_WORDS,
    are_measurements,
    check_spellings,
    named_unlabelled,
    unlabelled_texts,
)
from graphmill.ingest.options import Options
from graphmill.ingest.spelling import positions, whole_numbers
from graphmill.store.records import strings
from graphmill.stream.ledger import InputSchema
from graphmill.support.errors import InputError

SETTLED_ROWS = 2000  # After so many labels, classes stay classes and numbers numbers.

log = logging.getLogger("graphmill")


def spell_ids(reading: InputSchema, columns: Sequence[pa.Array]) -> tuple[InputSchema, list[pa.Array]]:
    """A column of whole numbers takes the stream's spelling, `3` or `3.0`. Any other stays as it is written."""
    floats = [spelled_as_floats(column) for column in columns]
    is_float = [0 < count == len(column) for count, column in zip(floats, columns, strict=True)]
    if reading.ids is None:
        if any(count and not every for count, every in zip(floats, is_float, strict=True)):
            reading = replace(reading, ids="mixed")
        elif any(pc.any(pc.utf8_is_digit(column)).as_py() for column in columns):
            reading = replace(reading, ids="whole")
        elif any(is_float):
            reading = replace(reading, ids="float")
    if reading.ids == "whole":
        return reading, [without_fraction(one) if every else one for one, every in zip(columns, is_float, strict=True)]
    if reading.ids == "float":
        return reading, [_with_fraction(column) for column in columns]
    return reading, list(columns)


def _with_fraction(column: pa.Array) -> pa.Array:
    if not pc.all(pc.match_substring_regex(column, "^(0|-?[1-9][0-9]*)$")).as_py():
        return column
    return pc.binary_join_element_wise(column, *strings([".0", ""]))


def name_labels(
    reading: InputSchema | None, texts: list[str], counts: Sequence[int], options: Options, where: str
) -> tuple[InputSchema | None, list[str]]:
    """Each of a column's different texts as the stream spells it, or blank if it means no label."""
    if reading is None:
        blank = named_unlabelled(options.unlabelled or "")
        return None, ["" if text in blank else text for text in texts]
    known = reading.labels
    aside = [text for text in texts if text.casefold() in UNLABELLED_WORDS or text == options.unlabelled]
    places = positions(texts, known)
    names = [name if at < 0 else known[at] for name, at in zip(whole_numbers(texts, aside), places, strict=True)]
    decided = set(reading.unlabelled if options.unlabelled is None else ())
    blank = _unlabelled({*known, *names} - decided, options, where)
    if options.unlabelled is None and len(blank) > 1:
        log.info(f"{where}: {', '.join(map(repr, sorted(blank - {''})))} is taken to mean no label (see --unlabelled)")
        reading = replace(reading, unlabelled=sorted(decided | blank - {""}))
    names = ["" if name in blank or name in decided else name for name in names]
    labels = [name for name in dict.fromkeys([*known, *names]) if name and name not in blank]
    rows = reading.label_rows + sum(count for name, count in zip(names, counts, strict=True) if name)
    numeric = options.label_kind == "numbers" if options.label_kind else reading.numeric_labels
    word = next((name for name in labels if not NUMBER.fullmatch(name)), None)
    if numeric and word is not None:
        remedy = "Correct it, or if it means no label, name it with --unlabelled."
        raise InputError(f"{where}: has the label {word[:80]!r}, and the stream's labels are numbers. {remedy}")
    if options.label_kind is None:
        if word is None and reading.label_rows < SETTLED_ROWS:
            numeric = are_measurements(np.unique(np.array(labels, np.float64)), rows, where)
        if not numeric:
            check_spellings(labels, where)
    kept = labels[: 3 if numeric and rows >= SETTLED_ROWS else SETTLED_ROWS]
    return replace(reading, labels=kept, label_rows=rows, numeric_labels=numeric), names


def _unlabelled(texts: set[str], options: Options, where: str) -> set[str]:
    """Until two classes have come, there is nothing to ask about."""
    words = {text for text in texts if text.casefold() in UNLABELLED_WORDS}
    if options.unlabelled is None and len(texts - words - {""}) < 2:
        return words | {""}
    return unlabelled_texts(texts, where, options.unlabelled)
