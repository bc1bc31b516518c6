"""Writing an export. No file appears until all are written, and none is replaced that graphmill did not write."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from safetensors.numpy import save_file

from graphmill.kernels.cpu.jit import Array
from graphmill.store.tensors import Arrays, pieces, row_ranges
from graphmill.support.errors import InputError
from graphmill.support.files import is_plain_name, not_ours, replacing

if TYPE_CHECKING:
    from graphmill.prediction.export.contents import Contents

FORMAT, VERSION, INDEX = "graphmill-export", 1, "export.json"


class _Index(msgspec.Struct):
    format: str
    files: list[str]


def embedding_tables(ids: pa.Array, rows: Array) -> Iterator[pa.Table]:
    for span, piece in zip(row_ranges(rows), pieces(rows), strict=True):
        vectors = pa.FixedSizeListArray.from_arrays(np.ascontiguousarray(piece).reshape(-1), rows.shape[1])
        yield pa.table({"id": ids[span], "embedding": vectors})


def earlier_files(folder: Path, force: bool) -> list[str]:
    """Those of an export that is there, if it may be replaced."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file. Name a folder, or for embeddings alone a .parquet or .csv file.")
    with suppress(OSError, msgspec.MsgspecError, UnicodeError, RecursionError):
        if (index := msgspec.json.decode((folder / INDEX).read_bytes(), type=_Index)).format == FORMAT:
            if not force:
                raise InputError(f"{folder}: holds an export. Choose another folder, or add --force to replace it.")
            return [INDEX, *filter(is_plain_name, index.files)]
    return []


def write_folder(contents: Contents, folder: Path, earlier: list[str], with_inputs: bool) -> dict[str, Any]:
    """Returns the index, without the network."""
    files: dict[str, Callable[[Path], object]] = {}
    embeddings = {}
    for at, (kind, (ids, rows)) in enumerate(contents.embeddings.items()):
        name = (
            f"embeddings-{re.sub('[^a-z0-9_]', '_', kind.lower())[:100]}"
            if len(contents.embeddings) > 1
            else "embeddings"
        )
        name += f"-{at}" * (f"{name}.parquet" in files) + ".parquet"
        files[name], embeddings[kind] = (
            partial(_parquet, ids, rows),
            {"file": name, "rows": len(rows), "width": rows.shape[1]},
        )
    if contents.weights:
        files["weights.safetensors"] = lambda path: _tensors(contents.weights, path)
    if contents.network:
        files["network.py"] = lambda path: path.write_bytes((resources.files(__package__) / "network.py").read_bytes())
    if with_inputs and (inputs := contents.inputs):
        files["inputs.safetensors"] = lambda path: _tensors(inputs(), path)
    index = {"model": contents.model, "files": list(files), "embeddings": embeddings, "notes": contents.notes}
    whole = {"format": FORMAT, "version": VERSION, **index, **contents.facts, "network": contents.network}
    files[INDEX] = lambda path: path.write_bytes(msgspec.json.format(msgspec.json.encode(whole)))
    if taken := [name for name in files if (folder / name).exists() and name not in earlier]:
        raise not_ours(folder / taken[0])
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for name, write in files.items():
            write(stack.enter_context(replacing(folder / name)))
    for name in set(earlier) - files.keys():
        (folder / name).unlink(missing_ok=True)
    return index | {"files": [str(folder / name) for name in files]}


def _parquet(ids: pa.Array, rows: Array, path: Path) -> None:
    first = next(tables := embedding_tables(ids, rows))
    with pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _tensors(arrays: Arrays, path: Path) -> None:
    save_file({name: np.require(array, requirements="C") for name, array in arrays.items()}, path)
