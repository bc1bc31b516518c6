"""A kernel's argument types as text, and back: `(float32[2] const int32[1] int64 (int64 int64))`.

`[2]` is an array of two dimensions in C's order, and a named tuple has its class before its bracket.
"""

import re
from collections.abc import Iterator, Sequence
from pkgutil import resolve_name
from typing import Any

from numba import types


def to_text(arguments: Sequence[Any]) -> str:
    return f"({' '.join(map(_describe, arguments))})"


def from_text(text: str) -> tuple[Any, ...]:
    return _parse(iter(re.findall(r"[^\s()]*\(|\)|[^\s()]+", text)[1:]))


def _describe(kind: Any) -> str:
    if isinstance(kind, types.Array) and kind.aligned:
        return f"{'' if kind.mutable else 'const '}{kind.dtype}[{kind.ndim}{kind.layout.strip('C')}]"
    if isinstance(kind, types.BaseNamedTuple):
        return f"{kind.instance_class.__module__}:{kind.instance_class.__qualname__}{to_text(kind.types)}"
    return to_text(kind.types) if isinstance(kind, types.BaseTuple) else str(kind)


def _parse(words: Iterator[str]) -> tuple[Any, ...]:
    """Up to the closing bracket."""
    kinds = []
    while (word := next(words)) != ")":
        if word.endswith("("):
            kinds.append(types.BaseTuple.from_types(_parse(words), None if word == "(" else resolve_name(word[:-1])))
            continue
        name, _, shape = (next(words) if word == "const" else word).partition("[")
        kind = getattr(types, "boolean" if name == "bool" else name)
        kinds.append(types.Array(kind, int(shape[0]), shape[1:-1] or "C", readonly=word == "const") if shape else kind)
    return tuple(kinds)
