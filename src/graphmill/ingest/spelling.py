"""How tools spell a gap, and `3.0` for `3`, as pandas writes a column of whole numbers once it has one."""

import re
from collections.abc import Sequence

MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?")  # in place of a number
AS_FLOAT = r"^(0|-?[1-9][0-9]*)\.0$"


def whole_numbers(texts: Sequence[str], aside: Sequence[str] = ()) -> list[str]:
    """A column's distinct values without their `.0` if all have it, blanks and `aside` apart. Else as written."""
    if all(not text or text in aside or re.fullmatch(AS_FLOAT, text) for text in texts):
        return [text if text in aside else text[:-2] for text in texts]
    return list(texts)


def positions(texts: Sequence[str], among: Sequence[str]) -> list[int]:
    """Where each distinct value stands `among` others, or -1. `3.0` is `3`, unless either list has both."""
    places, own = {text: at for at, text in enumerate(among)}, set(texts)
    return [places.get(text if text in places or respelled(text) in own else respelled(text), -1) for text in texts]


def respelled(text: str) -> str:
    """`3` for `3.0`, and the reverse. Other text stays."""
    if re.fullmatch(AS_FLOAT, text):
        return text[:-2]
    return text + ".0" if re.fullmatch(AS_FLOAT, text + ".0") else text
