"""The inputs of predict and emb_sim: id maps, and lists with an id or a name on each line."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.ingest.array_files import require_file
from graphmill.ingest.options import Options
from graphmill.ingest.tables.streams import decode, read_lines
from graphmill.ingest.triples.maps import read_map
from graphmill.ingest.triples.numbering import as_numbers
from graphmill.ingest.workspace import Workspace
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.kge.query_files import MAX_BYTES
from graphmill.sources.vocabularies import Vocabulary
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size
from graphmill.support.spreadsheets import read_back

_BLOCK_BYTES = 1 << 22


def read_vocabulary(what: str, rows: int, path: Path | None) -> Vocabulary:
    """The names of a table's rows. Without a map they are the rows' numbers."""
    if path is None:
        return Vocabulary(what, rows)
    require_file(path)
    found = read_map(path, Options(delimiter=_delimiter(path), verbatim=True), Workspace())
    if found.numbers is not None or found.names.count != rows:
        ids = "" if found.numbers is None else f", with ids from {found.numbers[0]:,} to {found.numbers[-1]:,}"
        raise InputError(
            f"{path}: has {found.names.count:,} names{ids}, and the {what} table has the rows 0 to {rows - 1:,}. "
            "Give the map that it was trained with: a load of other data renames it, as entities.1.tsv."
        )
    return Vocabulary(what, found.names.finish(fixed=rows)[0])


def read_list(path: Path, vocabulary: Vocabulary, raw: bool) -> Array:
    """Row numbers, in the file's order. Blank lines, and blanks around a line's text, do not count."""
    require_file(path)
    content = bytearray()
    for block in read_lines(path, None, _BLOCK_BYTES):
        content += block
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: holds more than {format_size(MAX_BYTES)}, which is the limit. Split it.")
    lines = decode(bytes(content), path, 1).split("\n")
    places = [at for at, line in enumerate(lines) if line.strip()]
    if not places:
        raise InputError(f"{path}: is empty. Give {'a name' if raw else 'an id'} on each line.")
    texts = pa.array([lines[at].strip() for at in places], pa.large_string())
    if raw:
        return vocabulary.numbers(read_back(texts), lambda at: f"{path}, line {places[at] + 1}")
    numbers = as_numbers(texts)
    if len(wrong := np.flatnonzero((numbers < 0) | (numbers >= len(vocabulary)))):
        raise InputError(
            f"{path}, line {places[wrong[0]] + 1}: {texts[wrong[0]].as_py()[:200]!r} is not one of the "
            f"{vocabulary.what} ids, 0 to {len(vocabulary) - 1}. Correct it, or for names add --raw_data and the maps."
        )
    return numbers.astype(np.int64)


def _delimiter(path: Path) -> str:
    """Training writes its maps with --delimiter, which these commands do not take."""
    first = next(iter(read_lines(path, None, 1 << 16)), b"").lstrip().partition(b"\n")[0]
    after_id = re.match(rb"\d+([^\w\x80-\xff])", first)
    return after_id[1].decode() if after_id and b"\t" not in first else "\t"
