"""Labels, as text or as arrays, to `Categories` or to numbers."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import TypeAlias

import numpy as np

from graphmill.ingest.features import as_float32
from graphmill.ingest.label_rules import (
    NUMBER,
    are_measurements,
    check_spellings,
    lone_minus_one,
    named_unlabelled,
    unlabelled_texts,
)
from graphmill.ingest.options import Options
from graphmill.ingest.spelling import whole_numbers
from graphmill.ingest.workspace import Array, log
from graphmill.store import Categories, Names, Text
from graphmill.support.errors import InputError

Labels: TypeAlias = Categories | Array
"""Classes, or numbers for regression: float32 [rows], with NaN for not known."""

MAX_CLASSES = 100_000
MAX_LABEL_CELLS = 1 << 33  # nodes x classes, where a node may have several

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def names_of(texts: Sequence[str]) -> Names:
    """Integers where that loses nothing of how they were written, else text."""
    if all(_INTEGER.fullmatch(text) and abs(int(text)) < 2**63 for text in texts):
        return np.array([int(text) for text in texts], np.int64)
    return Text.of(texts)


def known(labels: Labels) -> Array:
    """The mask of the labelled nodes."""
    if not isinstance(labels, Categories):
        return np.asarray(~np.isnan(labels))
    mask: Array = labels.codes >= 0 if labels.codes.ndim == 1 else labels.codes.max(axis=1, initial=-1) >= 0
    return mask


def check_classes(count: int, where: str) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f"{where}: has more than {MAX_CLASSES:,} different labels, which is the limit. "
            "Check that this is the label. For regression, add --label-kind numbers."
        )


def labels_from_texts(
    codes: Array, texts: list[str], where: str, options: Options, separator: str | None = None
) -> Categories:
    """Node i has the label `texts[codes[i]]`, or none if that is empty or the code is -1.

    With `separator`, a text lists any number of classes.
    """
    listed = [[part.strip() for part in text.split(separator)] if separator else [text] for text in texts]
    written = list({name for names in listed for name in names})
    if twins := _accent_twins(written):
        listed, written = (
            [[twins.get(name, name) for name in names] for names in listed],
            list(set(written) - twins.keys()),
        )
    blank = unlabelled_texts(written, where, options.unlabelled)
    if options.unlabelled is None and len(blank) > 1:
        log.info(f"{where}: {', '.join(map(repr, sorted(blank - {''})))} is taken to mean no label (see --unlabelled)")
    spelled = dict(zip(written, whole_numbers(written, list(blank)), strict=True))
    listed = [
        []
        if text in blank or text == options.unlabelled
        else [spelled[name] for name in names if name not in blank] or [""]
        for text, names in zip(texts, listed, strict=True)
    ]
    classes = list({name for names in listed for name in names if name})
    check_classes(len(classes), where)
    if all(map(NUMBER.fullmatch, classes)):
        classes.sort(key=lambda name: (float(name), len(name), name))
    else:
        classes.sort(key=lambda name: (name.casefold(), name))
    if options.label_kind is None:
        check_spellings(classes, where)
    number = {name: code for code, name in enumerate(classes)}
    if separator is None:
        table = np.array([*(number.get(names[0], -1) if names else -1 for names in listed), -1], np.int32)
        return Categories(table[codes], names_of(classes))
    if len(codes) * len(classes) > MAX_LABEL_CELLS:
        raise InputError(
            f"{where}: {len(classes):,} classes for {len(codes):,} nodes are too many. Keep fewer classes."
        )
    table = np.full((len(texts) + 1, len(classes)), -1, np.int8)
    for row, (text, names) in enumerate(zip(texts, listed, strict=True)):
        if text and names:
            table[row] = 0
            table[row, [number[name] for name in names if name]] = 1
    return Categories(table[codes], names_of(classes))


def _accent_twins(texts: list[str]) -> dict[str, str]:
    """Those whose accents are characters of their own, where the column also has them in the usual form."""
    usual, present = {text: unicodedata.normalize("NFC", text) for text in texts}, set(texts)
    return {text: twin for text, twin in usual.items() if twin != text and twin in present}


def read_labels(array: Array, where: str, options: Options) -> Labels:
    """Classes or numbers, as --label-kind says or as the values suggest."""
    flat = array[:, 0] if array.shape[1:] == (1,) else array
    if flat.dtype.kind == "O" and flat.ndim == 1 and all(map(_is_plain_number, flat)):
        array = flat = flat.astype(np.float64)
    measured = options.label_kind == "numbers"
    if options.label_kind is None and flat.ndim == 1 and flat.dtype.kind in "iuf":
        measured = judge_numbers(*np.unique(flat[flat == flat], return_counts=True), where, options.unlabelled)
    if not measured:
        return labels_from_array(array, where, options)
    if flat.ndim != 1 or flat.dtype.kind not in "biuf":
        raise InputError(f"{where}: is {array.dtype} of shape {array.shape}. For regression, give a number a row.")
    missing = flat != flat
    numbers = as_float32(np.where(missing, 0, flat), lambda row: f"{where}, row {row} (counted from 0)")
    return measurements(np.where(missing, np.float32("nan"), numbers), where, options.unlabelled)


def judge_numbers(distinct: Array, counts: Array, where: str, unlabelled: str | None) -> bool:
    """Whether these labels, of that many rows each, are for regression."""
    kept = ~np.isin(distinct, _unlabelled_numbers(distinct, unlabelled))
    return are_measurements(distinct[kept], int(counts[kept].sum()), where)


def measurements(numbers: Array, where: str, unlabelled: str | None) -> Array:
    """With NaN for those that mean no label."""
    if unlabelled is None and not (numbers == -1).any():
        return numbers
    distinct = np.unique(numbers[numbers == numbers])
    if unlabelled is None and set(distinct.tolist()) == {-1, 0, 1}:  # As amounts, these are a scale.
        return numbers
    if (blank := _unlabelled_numbers(distinct, unlabelled)) and unlabelled is None:
        log.info(f"{where}: -1 is taken to mean no label (see --unlabelled)")
    return np.where(np.isin(numbers, np.array(blank, np.float32)), np.float32("nan"), numbers)


def _unlabelled_numbers(distinct: Array, unlabelled: str | None) -> list[float]:
    if unlabelled is None:
        return [-1] if lone_minus_one(distinct) else []
    return [float(text) for text in named_unlabelled(unlabelled) if NUMBER.fullmatch(text)]


def _is_plain_number(value: object) -> bool:
    return value is None or (isinstance(value, Real) and not isinstance(value, bool) and not abs(value) > 2**53)  # type: ignore[operator]


def take_labels(labels: Labels, rows: Array) -> Labels:
    """Those of `rows`, where -1 has none."""
    given = labels.codes if isinstance(labels, Categories) else labels
    taken = given[rows]
    taken[rows < 0] = -1 if isinstance(labels, Categories) else np.nan
    return Categories(taken, labels.names) if isinstance(labels, Categories) else taken


def spread_labels(labels: Labels, rows: Array, count: int) -> Labels:
    """Labels for `count` rows, of which only `rows` have one."""
    given = labels.codes if isinstance(labels, Categories) else labels
    spread = np.full((count, *given.shape[1:]), -1 if isinstance(labels, Categories) else np.nan, given.dtype)
    spread[rows] = given
    return Categories(spread, labels.names) if isinstance(labels, Categories) else spread


def labels_from_array(array: Array, where: str, options: Options) -> Categories:
    """One class a node from [nodes], or several from [nodes, classes] of 0 and 1. NaN and -1 mean not known."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 2 and array.dtype.kind in "biuf":
        return Categories(indicator_codes(array, where), np.arange(array.shape[1]))
    if array.ndim != 1 or array.dtype.kind not in "biufUSOT":
        raise InputError(
            f"{where}: is {array.dtype} of shape {array.shape}, which are not labels. "
            "Give a class for each node, or a row of 0 and 1 for each node."
        )
    if array.dtype.kind == "O":
        array = np.array(["" if value is None or value != value else str(value) for value in array])
    values, codes = np.unique(array, return_inverse=True)
    check_classes(len(values), where)
    if array.dtype.kind == "b":
        return Categories(codes.astype(np.int32), values)
    texts = [_label_text(value, where) for value in values.tolist()]
    # In an array, -1 is the usual way to write no label, also beside 0 and 1.
    if options.unlabelled is None and array.dtype.kind in "if" and lone_minus_one(values[values == values]):
        log.info(f"{where}: -1 is taken to mean no label")
        options = replace(options, unlabelled="-1")
    return labels_from_texts(codes, texts, where, options)


def indicator_codes(array: Array, where: str) -> Array:
    signs = (array == -1).any() and not (array == 0).any()  # The two values are then -1 and 1.
    array = np.where(array == -1, 0, array) if signs else array
    missing = (array == -1) | (array != array)
    wrong = ~missing & (array != 0) & (array != 1)
    if wrong.any():
        row, column = divmod(int(np.argmax(wrong)), array.shape[1])
        raise InputError(
            f"{where}, row {row}, column {column} (counted from 0): is {array[row, column]}. "
            "Labels in several columns must be 0 or 1; give one column for one class a node."
        )
    return np.where(missing, np.int8(-1), (array == 1).astype(np.int8))


def _label_text(value: object, where: str) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if not isinstance(value, float):
        return str(value)
    if value != value:
        return ""
    if not value.is_integer():
        raise InputError(
            f"{where}: holds {value}, and these labels are classes, not measurements. "
            "For regression, give the label kind 'numbers'."
        )
    return str(int(value))
