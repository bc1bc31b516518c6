"""Ids written as `3.0`, in Arrow's arrays. Training reads `spelling`, and does without Arrow."""

import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.spelling import AS_FLOAT


def spelled_as_floats(texts: pa.Array) -> int:
    """How many are."""
    ending = texts.filter(pc.ends_with(texts, ".0"))
    return int(pc.sum(pc.match_substring_regex(ending, AS_FLOAT), min_count=0).as_py())


def without_fraction(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, AS_FLOAT, r"\1")
