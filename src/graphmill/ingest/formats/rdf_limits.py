"""What Oxigraph does not bound: its time grows with the square of the nesting, and nested terms overflow its stack."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from xml.parsers import expat

import numpy as np

from graphmill.support.errors import InputError

MAX_DEPTH = 500

_ENTITY_BYTES = 500
_UNBOUNDED_ENTITY = re.compile(
    rb"""<!ENTITY(?!\s{1,99}[\w.-]{1,99}\s{1,99}(?:"[^"&]{0,%d}"|'[^'&]{0,%d}')\s{0,99}>)""" % (2 * (_ENTITY_BYTES,))
)


def within_limits(path: Path, syntax: str, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The same text. Each piece is checked before the parser gets it."""
    if syntax == "RDF/XML":
        return _shallow_elements(path, _plain_entities(path, pieces))
    return (_shallow_json if syntax == "JSON-LD" else _shallow_terms)(path, pieces)


def _too_deep(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: is nested over {MAX_DEPTH} levels deep. Convert the file to N-Triples.")


def _shallow_terms(path: Path, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """A triple term nests only as an object, so all of a chain open before the first closes."""
    depth, line, tail = 0, 1, b""
    for piece in pieces:
        text = tail + piece  # A bracket has three bytes, and may have been cut.
        for bracket in re.finditer(rb"<<\(|\)>>", text) if b"<<(" in text or depth else ():
            if (depth := depth + 1 if bracket[0] == b"<<(" else 0) > MAX_DEPTH:
                raise _too_deep(path, line + text.count(b"\n", len(tail), bracket.start()))
        tail, line = text[-2:], line + piece.count(b"\n")
        yield piece


def _shallow_json(path: Path, pieces: Iterator[bytes]) -> Iterator[bytes]:
    depth, quotes, line, escape = 0, 0, 1, b""
    for piece in filter(None, pieces):
        text = re.sub(rb'\\[\\"]', b"  ", escape + piece)
        codes = np.frombuffer(text, np.uint8)
        in_string = (quotes + np.cumsum(codes == ord('"'))) % 2
        steps = np.isin(codes, list(b"[{")).astype(np.int64) - np.isin(codes, list(b"]}"))
        depths = depth + np.cumsum(steps * (1 - in_string))
        if depths.max() > MAX_DEPTH:
            raise _too_deep(path, line + text.count(b"\n", 0, int(np.argmax(depths > MAX_DEPTH))))
        depth, quotes, line = depths[-1], in_string[-1], line + piece.count(b"\n")
        escape = b"\\" * text.endswith(b"\\")
        yield piece


def _shallow_elements(path: Path, pieces: Iterator[bytes]) -> Iterator[bytes]:
    parser, names = expat.ParserCreate("utf-8"), list[str]()

    def start(name: str, _: object) -> None:
        names.append(name)
        if len(names) > MAX_DEPTH:
            raise _too_deep(path, parser.CurrentLineNumber)

    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: names.pop()
    for piece in pieces:
        try:
            parser.Parse(piece)
        except expat.ExpatError as error:
            cause = expat.ErrorString(error.code)
            raise InputError(f"{path}, line {error.lineno}: cannot be read as RDF/XML ({cause}). Correct it.") from None
        yield piece


def _plain_entities(path: Path, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Ontologies shorten IRIs with XML entities. One that is long, or made of others, can expand without bound."""
    held, line = b"", 1
    for piece in chain(filter(None, pieces), [b""]):
        held += piece
        whole = max(len(held) - 2 * _ENTITY_BYTES, 0) if piece else len(held)  # The rest may go on in the next.
        if (found := _UNBOUNDED_ENTITY.search(held)) and found.start() < whole:
            line += held.count(b"\n", 0, found.start())
            raise InputError(
                f"{path}, line {line}: declares an XML entity that is not a plain text of up to "
                f"{_ENTITY_BYTES} bytes, and could expand without bound. Write its text in place."
            )
        yield held[:whole]
        held, line = held[whole:], line + held.count(b"\n", 0, whole)
