"""Free text as hashed terms."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.tables.values import string_buffers
from graphmill.ingest.workspace import Array
from graphmill.kernels.cpu.strings import hash_strings
from graphmill.store import SparseMatrix

BUCKETS = 1 << 20
FOLDED_BUCKETS = 64  # among a table's features

_BETWEEN_WORDS = r"[^\pL\pM\pN ]+"
_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}])"  # Scripts without spaces, where each character counts as a word.


def split_words(texts: pa.Array) -> tuple[Array, pa.Array]:
    """Each lower-cased run of letters and digits, in order, and before that the row of each."""
    texts = pc.utf8_lower(texts)
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFC"), _UNSPACED, r" \1 ")
    lists = pc.split_pattern(pc.replace_substring_regex(texts, _BETWEEN_WORDS, " "), " ")
    filled = pc.not_equal(words := lists.flatten(), "")
    return pc.list_parent_indices(lists).filter(filled).to_numpy(), words.filter(filled)


def words_of(text: str) -> list[str]:
    """The distinct ones, in order."""
    return list(dict.fromkeys(split_words(pa.array([text], pa.string()))[1].to_pylist()))


def bucket_of(word: str) -> int:
    """Of one of `words_of`."""
    return int(_buckets(pa.array([word], pa.string()))[0])


def hashed_terms(texts: pa.Array) -> SparseMatrix:
    """[texts, BUCKETS], with 1 in the bucket of each word."""
    rows, words = split_words(texts)
    keys = np.sort(rows.astype(np.int64) * BUCKETS + _buckets(words))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    offsets = np.searchsorted(keys, np.arange(len(texts) + 1) * BUCKETS)
    return SparseMatrix(offsets, (keys % BUCKETS).astype(np.int32), np.ones(len(keys), np.float32), BUCKETS)


def folded(terms: SparseMatrix, width: int, start: int = 0, stop: int | None = None) -> Array:
    """float32 [rows, width] of a range of rows, scaled so that a long text weighs about as much as a short one."""
    offsets = terms.offsets[start : None if stop is None else stop + 1]
    lengths = np.diff(offsets)
    cells = np.repeat(np.arange(len(lengths)) * width, lengths) + terms.indices[offsets[0] : offsets[-1]] % width
    counts = np.bincount(cells, minlength=len(lengths) * width).reshape(-1, width)
    return np.asarray(counts / np.sqrt(np.maximum(lengths, 1))[:, None], np.float32)


def _buckets(words: pa.Array) -> Array:
    return hash_strings(*string_buffers(words)) % BUCKETS if len(words) else np.empty(0, np.int64)
