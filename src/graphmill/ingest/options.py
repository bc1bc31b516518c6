"""What the flags of `graphmill import` ask for."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from graphmill.support.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the flag of that name. None means that it was not given."""

    # Columns, by name or by position from 1.
    src: str | None = None
    dst: str | None = None
    id: str | None = None
    graph_id: str | None = None
    label: str | None = None
    time: str | None = None
    node_time: str | None = None
    as_of: str | None = None  # or a time, or "end"
    weight: str | None = None
    feature_columns: str | None = None
    categorical: str | None = None
    edge_id: str | None = None
    edge_label: str | None = None
    edge_split: str | None = None
    edge_features: str | None = None
    encoding_from: Path | None = None
    text_model: str | None = None
    # Edges.
    undirected: bool | None = None
    one_sided: bool | None = None
    duplicates: Literal["keep", "merge"] | None = None
    self_loops: Literal["keep", "drop"] | None = None
    # Triples.
    columns: str | None = None
    numbered: bool | None = None  # False is --named.
    type_prefix: str | None = None
    quoted: bool | None = None
    verbatim: bool = False  # No flag: each line is a triple, as DGL-KE has it, and nothing is guessed.
    # Labels and splits.
    label_kind: Literal["classes", "numbers"] | None = None
    label_separator: str | None = None
    unlabelled: str | None = None
    split: str | None = None
    split_fractions: tuple[float, float, float] = (0.8, 0.1, 0.1)
    fractions_given: bool = False  # No flag: the shares are the user's.
    seed: int = 0
    # How files are read. The first two hold the tables they apply to: "edges", "nodes", "features", "triples".
    header: tuple[str, ...] = ()
    no_header: tuple[str, ...] = ()
    delimiter: str | None = None
    encoding: str | None = None
    decimal: Literal["point", "comma"] | None = None
    hash_rows: Literal["ids", "comments"] | None = None
    time_format: str | None = None
    feature_lists: Literal["vectors", "indices"] | None = None
    expected: tuple[str, ...] = ()  # No flag: further names that show a first row to be the header.


def parse_delimiter(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if text != "::" and (len(text) != 1 or not text.isascii() or text in '\0\r\n"'):
        raise InputError(f"{text!r} is not one ASCII character, '::', 'tab' or 'space'")
    return text


def parse_encoding(text: str) -> str:
    try:
        "".encode(text)
        b"\0\0\0\0".decode(text, "ignore")
    except (LookupError, ValueError):
        raise InputError(f"{text!r} is not an encoding, such as cp1252 or utf-16") from None
    return codecs.lookup(text).name
