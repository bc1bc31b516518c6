"""What a column of labels means, by all its distinct values: which are no label, and whether they are classes."""

import re
import unicodedata
from collections.abc import Collection

import numpy as np

from graphmill.ingest.spelling import respelled
from graphmill.ingest.workspace import Array
from graphmill.support.errors import InputError

NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
UNLABELLED_WORDS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "unknown", "unlabelled", "unlabeled")
MANY_VALUES = 20  # Up to this many numbers that repeat are classes, such as stars.

_ALSO_AMONG_NUMBERS = ("none", "-")  # Among words, these are classes as often as not.


def named_unlabelled(unlabelled: str) -> set[str]:
    """What `--unlabelled` lists. A class may have a comma in its name."""
    listed = {unlabelled, *(part.strip() for part in unlabelled.split(","))}
    return {spelling for text in listed for spelling in (text, respelled(text))}


def unlabelled_texts(texts: Collection[str], where: str, unlabelled: str | None = None) -> set[str]:
    """Those of a column's distinct texts that mean no label, the blank among them. Where that is not clear, it asks.

    `unlabelled`, the user's answer, ends all guessing.
    """
    if unlabelled is not None:
        return {""} | named_unlabelled(unlabelled).intersection(texts)
    found = {text for text in texts if text.strip().casefold() in UNLABELLED_WORDS}
    rest = {text for text in texts if text} - found
    numbers = {text: float(text) for text in rest if NUMBER.fullmatch(text)}
    if len(numbers) > 1 and all(text.casefold() in _ALSO_AMONG_NUMBERS for text in rest - numbers.keys()):
        found, rest = found | (rest - numbers.keys()), set(numbers)
    values = np.array(list(numbers.values()))
    minus_one = {text for text, value in numbers.items() if value == -1}
    if len(rest) == len(numbers) and set(values.tolist()) == {-1, 0, 1}:
        raise _ask(where, min(minus_one), "the lowest of the three classes -1, 0 and 1")
    if len(rest) > 2 and (values < 0).sum() == len(minus_one):
        found, rest = found | minus_one, rest - minus_one
    if found and not (len(rest) == 2 or (len(rest) > 2 and rest <= numbers.keys())):
        raise _ask(where, ",".join(sorted(found)), f"a class beside the other {len(rest):,}")
    return {""} | found


def lone_minus_one(distinct: Array) -> bool:
    """Whether -1 marks the numbers that are not known. In a signed scale it is one of them."""
    negative = distinct[distinct < 0]
    return negative.tolist() == [-1] and not set(distinct.tolist()) <= {-1, 1}


def are_measurements(distinct: Array, rows: int, where: str) -> bool:
    """Whether the `distinct` numbers of that many rows are for regression. Where that is not clear, it asks."""
    distinct = distinct[np.isfinite(distinct)].astype(np.float64)
    count = len(distinct)
    if count <= MANY_VALUES and not (count >= MANY_VALUES / 2 and count > 0.8 * rows):
        return False
    if (distinct != np.floor(distinct)).any():
        return True
    low, high = distinct.min(), distinct.max()
    # Codes count from 0 or 1. In a small sample, some may not have come up.
    if 0 <= low <= max(1, high / 50) and count >= (0.5 if rows >= 5 * count else 0.9) * (high - low + 1):
        return False
    step = np.gcd.reduce((distinct - low).astype(np.int64)) if high - low < 2**62 else 1
    if count <= 100 and rows >= 10 * count and count < 0.5 * ((high - low) / step + 1):
        raise InputError(
            f"{where}: its {count} whole numbers, from {low:.0f} to {high:.0f}, may be codes of classes or amounts. "
            "Say which with --label-kind classes or --label-kind numbers."
        )
    return True


def check_spellings(classes: Collection[str], where: str) -> None:
    """Refuse two classes that look like one."""
    spellings: dict[str, str] = {}
    for name in classes:
        key = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".") or name
        if (other := spellings.setdefault(key.removesuffix(".0") if NUMBER.fullmatch(key) else key, name)) != name:
            raise InputError(
                f"{where}: {other[:80]!r} and {name[:80]!r} look like one class. Spell them alike, or keep them apart "
                "with --label-kind classes."
            )


def _ask(where: str, text: str, otherwise: str) -> InputError:
    return InputError(
        f"{where}: {text!r} may mean that there is no label, or be {otherwise}. "
        f"If it is no label, add --unlabelled={text!r}; if it is a class, add --unlabelled=''."
    )
