"""Labels, as text or as arrays, to `Categories` or to numbers."""

import re
import unicodedata
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from graphmill.ingest.features import as_float32
from graphmill.ingest.options import Options
from graphmill.ingest.workspace import Array, log
from graphmill.store import Categories, Names, Text
from graphmill.support.errors import InputError

Labels: TypeAlias = Categories | Array
"""Classes, or numbers for regression: float32 [rows], with NaN for not known."""

MAX_CLASSES = 100_000
MANY_VALUES = 20  # With more than this, fractions among them, labels are measurements and not classes.
MAX_LABEL_CELLS = 1 << 33  # nodes x classes, where a node may have several

NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_LIKE_MISSING = {"na", "n/a", "#n/a", "nan", "null", "\\n", "?"}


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
    codes: Array, texts: list[str], where: str, *, separator: str | None = None, unlabelled: str | None = None
) -> Categories:
    """Node i has the label `texts[codes[i]]`, or none if that is empty or the code is -1.

    With `separator`, a text lists any number of classes.
    """
    listed = [
        [] if text == unlabelled else [part.strip() for part in text.split(separator)] if separator else [text]
        for text in texts
    ]
    classes = list({name for names in listed for name in names if name})
    check_classes(len(classes), where)
    if all(map(NUMBER.fullmatch, classes)):
        classes.sort(key=lambda name: (float(name), len(name), name))
    else:
        classes.sort(key=lambda name: (name.casefold(), name))
    like_missing = _LIKE_MISSING | ({"-1"} if "0" in classes else set())
    if suspect := next((name for name in classes if name.casefold() in like_missing), None):
        log.warning(f"{where}: {suspect!r} is taken as a class. If it means no label, add --unlabelled {suspect!r}.")
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(" ."), name)
        if other != name:
            log.warning(f"{where}: {other!r} and {name!r} are taken as two classes. If they are one, spell them alike.")
            break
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


def are_measurements(numbers: Array) -> bool:
    distinct = np.unique(numbers[np.isfinite(numbers)])
    return len(distinct) > MANY_VALUES and bool((distinct != np.floor(distinct)).any())


def read_labels(array: Array, where: str, options: Options) -> Labels:
    """Classes or numbers, as --label-kind says or as the values suggest."""
    flat = array[:, 0] if array.shape[1:] == (1,) else array
    guessed = options.label_kind is None and flat.ndim == 1 and flat.dtype.kind == "f" and are_measurements(flat)
    if not (guessed or options.label_kind == "numbers"):
        return labels_from_array(array, where, options.unlabelled)
    if flat.ndim != 1 or flat.dtype.kind not in "biuf":
        raise InputError(f"{where}: is {array.dtype} of shape {array.shape}. For regression, give a number a row.")
    missing = flat != flat
    numbers = as_float32(np.where(missing, 0, flat), lambda row: f"{where}, row {row} (counted from 0)")
    return np.where(missing, np.float32("nan"), numbers)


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


def labels_from_array(array: Array, where: str, unlabelled: str | None = None) -> Categories:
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
    # Classes -1 and 1 are a common way to write two; beside any others, -1 is the common way to write none.
    if unlabelled is None and array.dtype.kind in "if" and "-1" in texts and set(texts) - {""} != {"-1", "1"}:
        log.info(f"{where}: -1 is taken to mean no label")
        unlabelled = "-1"
    return labels_from_texts(codes, texts, where, unlabelled=unlabelled)


def indicator_codes(array: Array, where: str) -> Array:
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
