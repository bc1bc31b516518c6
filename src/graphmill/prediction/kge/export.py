"""Embeddings in files that other tools read."""

from __future__ import annotations

import csv
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES, RELATIONS
from graphmill.settings.kge import EXPORT_FORMATS
from graphmill.sources.vocabularies import Vocabularies, Vocabulary
from graphmill.store.tensors import pieces, row_ranges
from graphmill.support.errors import InputError, suggest
from graphmill.support.files import not_ours, replacing
from graphmill.support.spreadsheets import Escaper

FORMAT, VERSION = "graphmill-embeddings", 1
INDEX = "embeddings.json"
_NAMES_AT_A_TIME = 1 << 16


class _Index(msgspec.Struct):
    format: str
    files: list[str]
    earlier_files: list[str] = []  # of an export in another format, which this one did not replace


def export(
    embeddings: Embeddings, names: Vocabularies, out: Path, format: str | None, force: bool, escaper: Escaper
) -> list[Path]:
    """`out` is a folder; or one .parquet file, which gets the entities. No file appears until all are written."""
    if format not in (None, *EXPORT_FORMATS):
        raise InputError(f"{format!r} is not a format. {suggest(str(format), EXPORT_FORMATS)}")
    if out.suffix.lower() == ".parquet" and format != "npy" and not out.is_dir():
        files: dict[Path, Callable[[Path], object]] = {
            out: partial(_parquet, embeddings.entities.rows, names.entities, names)
        }
    elif out.is_file() or (out.suffix.lower() in (".npy", ".csv", ".tsv", ".parquet") and not out.is_dir()):
        raise InputError(f"{out}: an export is a folder of several files, or one .parquet file. Name one of those.")
    else:
        earlier = _exported_files(out)
        writers = _folder(embeddings, names, format or "npy", escaper, earlier)
        files = {out / name: write for name, write in writers.items()}
        for path in files:
            if path.exists() and path.name not in earlier:
                raise not_ours(path)
    for path in files:
        if path.exists() and not force:
            raise InputError(f"{path}: is already there. Choose another place, or add --force to replace it.")
    next(iter(files)).parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for path, write in files.items():
            write(stack.enter_context(replacing(path)))
    escaper.announce(out)
    return list(files)


def _exported_files(folder: Path) -> list[str]:
    """Those that earlier exports wrote there. A user's own entities.tsv has the same name as theirs."""
    with suppress(OSError, msgspec.MsgspecError, UnicodeError, RecursionError):
        index = msgspec.json.decode((folder / INDEX).read_bytes(), type=_Index)
        if index.format == FORMAT:
            return [INDEX, *index.files, *index.earlier_files]
    return []


def _folder(
    embeddings: Embeddings, names: Vocabularies, format: str, escaper: Escaper, earlier: list[str]
) -> dict[str, Callable[[Path], object]]:
    model, matrices = embeddings.model, dict[str, Array]()
    for name in model.widths():
        rows = embeddings.tables[name].rows
        twofold = model.settings.reciprocal and name != ENTITIES
        matrices |= {name: rows[::2], f"reciprocal_{name}": rows[1::2]} if twofold else {name: rows}
    files: dict[str, Callable[[Path], object]] = {}
    for name, rows in matrices.items():
        vocabulary = names.entities if name == ENTITIES else names.relations
        files[f"{name}.{format}"] = (
            partial(_npy, rows) if format == "npy" else partial(_parquet, rows, vocabulary, names)
        )
    if format == "npy":
        files |= {f"{ENTITIES}.tsv": partial(_map, names.entities, escaper)}
        files |= {f"{RELATIONS}.tsv": partial(_map, names.relations, escaper)}
    facts = {"format": FORMAT, "version": VERSION, "model": model.settings.model, "dim": model.dim}
    facts |= {"gamma": model.gamma, "reciprocal": model.settings.reciprocal, "files": list(files)}
    if others := [name for name in earlier if name not in (INDEX, *files)]:
        facts["earlier_files"] = others
    return files | {INDEX: lambda path: path.write_bytes(msgspec.json.format(msgspec.json.encode(facts)))}


def _npy(rows: Array, path: Path) -> None:
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": rows.shape})
        for piece in pieces(rows):
            file.write(np.ascontiguousarray(piece).data)


def _map(names: Vocabulary, escaper: Escaper, path: Path) -> None:
    """`row<TAB>name`. Only a name with a tab, a quote or a line break is quoted."""
    with path.open("w", encoding="utf-8", newline="") as file:
        plain = csv.writer(file, delimiter="\t", lineterminator="\n")
        quoted = csv.writer(file, delimiter="\t", lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        for start in range(0, len(names), _NAMES_AT_A_TIME):
            for line in enumerate(escaper.column(names.text[start : start + _NAMES_AT_A_TIME]).to_pylist(), start):
                (quoted if "\r" in line[1] else plain).writerow(line)


def _parquet(rows: Array, vocabulary: Vocabulary, names: Vocabularies, path: Path) -> None:
    with ExitStack() as stack:
        writer = None
        for span, piece in zip(row_ranges(rows), pieces(rows), strict=True):
            columns = {"id": vocabulary.arrow[span]}
            if vocabulary is names.entities and names.entity_types is not None:
                codes = names.entity_types[span]
                columns["type"] = names.types.arrow.take(pa.array(codes, mask=codes < 0))
            table = pa.table(
                columns | {"embedding": pa.FixedSizeListArray.from_arrays(piece.reshape(-1), rows.shape[1])}
            )
            writer = writer or stack.enter_context(
                pyarrow.parquet.ParquetWriter(path, table.schema, use_dictionary=False)
            )
            writer.write_table(table)
