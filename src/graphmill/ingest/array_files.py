"""Users' .npy and .npz files, mapped and never unpickled."""

import math
import re
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from graphmill.ingest.features import MAX_WIDTH, FeatureRows, dense_rows
from graphmill.ingest.workspace import Array, Workspace
from graphmill.store import SparseMatrix
from graphmill.support.errors import InputError, suggest

EDGE_NAMES = ("edges", "edge_index", "edge_list")
FEATURE_NAMES = ("features", "node_features", "node_feat", "feat", "feats", "x")

_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/")
NPY_MAGIC = b"\x93NUMPY"
ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


def load_npy(path: Path, where: str | None = None) -> Array:
    where = where or str(path)
    require_file(path)
    with path.open("rb") as file:
        if file.read(len(NPY_MAGIC)) != NPY_MAGIC:
            raise InputError(f"{where}: is not a .npy file. Save the array with numpy.save.")
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        if "Python objects" in str(error):
            raise InputError(
                f"{where}: holds pickled Python objects, which graphmill never loads. Save numbers or plain strings."
            ) from error
        raise InputError(f"{where}: is truncated or damaged ({error}). Copy or save it again.") from error


def require_file(path: Path) -> None:
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path}: {cause}. Give the path of a file.")
    if path.stat().st_size < 1024 and _LFS_POINTER.match(path.read_bytes()):
        raise InputError(f"{path}: is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")


def is_npz(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except ZIP_FAULTS:
        return path.suffix.lower() == ".npz"


class NamedArrays:
    """The arrays of a .npz file, or the .npy files of a folder. Names are matched without regard to case."""

    def __init__(self, path: Path, workspace: Workspace) -> None:
        self.path, self._workspace, self._is_folder = path, workspace, path.is_dir()
        if self._is_folder:
            files = sorted(entry.name for entry in path.iterdir())
        else:
            require_file(path)
            try:
                with zipfile.ZipFile(path) as archive:
                    files = archive.namelist()
            except ZIP_FAULTS as error:
                raise self._damaged(error) from error
        self._files = {file[:-4].casefold(): file for file in files if file.endswith(".npy")}

    @property
    def names(self) -> list[str]:
        return list(self._files)

    def find(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self._files), None)

    def where(self, name: str) -> str:
        return str(self.path / self._files[name]) if self._is_folder else f"{self.path}, array {name!r}"

    def __getitem__(self, name: str) -> Array:
        if name not in self._files:
            raise InputError(f"{self.path}: has no array {name!r}. {suggest(name, self._files)}")
        if self._is_folder:
            return load_npy(self.path / self._files[name])
        copy = self._workspace.scratch_file()  # Unpacked to the disk, so that it can be mapped whatever its size.
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(self._files[name]) as member:
                require_room(copy.parent, archive.getinfo(self._files[name]).file_size, self.where(name))
                with copy.open("wb") as file:
                    shutil.copyfileobj(member, file, 1 << 20)
        except ZIP_FAULTS as error:
            raise self._damaged(error) from error
        return load_npy(copy, self.where(name))

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.path}: is truncated, damaged or not a .npz file ({error}). Copy or save it again.")


def require_room(folder: Path, size: int, where: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise InputError(f"{where}: needs {size:,} bytes, and the disk has {free:,} free. Make room.")


def check_offsets(offsets: Array, entries: int, where: str) -> Array:
    """The row pointers of a compressed matrix, as int64."""
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not len(offsets):
        raise InputError(f"{where}: is {offsets.dtype} of shape {offsets.shape}. Offsets are a flat array of integers.")
    offsets = offsets.astype(np.int64)
    falls = np.flatnonzero(np.diff(offsets) < 0)
    if len(falls) or offsets[0] != 0 or offsets[-1] != entries:
        cause = f"falls at position {falls[0] + 1}" if len(falls) else f"runs from {offsets[0]} to {offsets[-1]}"
        raise InputError(f"{where}: {cause}. It must rise from 0 to the number of indices, {entries}. Save it again.")
    return offsets


def read_feature_arrays(arrays: NamedArrays, workspace: Workspace) -> FeatureRows:
    """The features in a .npz file: its only array, the one named like features, or SciPy's sparse matrix."""
    if {"format", "shape", "data"} <= set(arrays.names):
        return sparse_rows(arrays, "", workspace)
    name = arrays.names[0] if len(arrays.names) == 1 else arrays.find(FEATURE_NAMES)
    if name is None:
        raise InputError(f"{arrays.path}: holds the arrays {arrays.names}. Name the one to take 'features'.")
    return dense_rows(arrays[name], arrays.where(name))


def sparse_rows(arrays: NamedArrays, prefix: str, workspace: Workspace) -> FeatureRows:
    """A matrix as `scipy.sparse.save_npz` writes it. Compressed rows stay on disk; other forms are turned in memory."""
    where = str(arrays.path)
    form = str(arrays["format"].astype(str)) if not prefix else "csr"
    shape, values = arrays[f"{prefix}shape"], arrays[f"{prefix}data"]
    if form not in ("csr", "csc", "coo") or shape.shape != (2,) or values.ndim != 1 or values.dtype.kind not in "biuf":
        raise InputError(f"{where}: is a sparse {form} matrix that cannot be read. Save matrix.tocsr(), of numbers.")
    height, width = map(int, shape)
    if not (0 <= height < 2**31 and 0 < width <= MAX_WIDTH):
        raise InputError(f"{where}: has shape {height} x {width}. Give from 1 to {MAX_WIDTH:,} features a node.")

    def indices(array: Array, bound: int) -> Array:
        fits = array.dtype.kind in "iu" and array.shape == values.shape
        if not fits or any(piece.min() < 0 or piece.max() >= bound for _, piece in workspace.pieces(array)):
            raise InputError(f"{where}: its indices do not fit its shape, {height} x {width}. Save it again.")
        return array

    if form == "coo":
        rows, columns = arrays["coords"] if "coords" in arrays.names else (arrays["row"], arrays["col"])
    else:
        offsets = check_offsets(arrays[f"{prefix}indptr"], math.prod(values.shape), arrays.where(f"{prefix}indptr"))
        if len(offsets) - 1 != (height if form == "csr" else width):
            raise InputError(f"{where}: its offsets do not fit its shape, {height} x {width}. Save it again.")
        if form == "csr":
            return FeatureRows(SparseMatrix(offsets, indices(arrays[f"{prefix}indices"], width), values, width), where)
        rows, columns = arrays["indices"], np.repeat(np.arange(width), np.diff(offsets))
    order = np.argsort(indices(rows, height), kind="stable")
    offsets = np.searchsorted(rows[order], np.arange(height + 1))
    return FeatureRows(SparseMatrix(offsets, indices(columns, width)[order], values[order], width), where)


def edge_ends(array: Array, where: str) -> tuple[Array, Array]:
    """Sources and targets from [2, edges] or [edges, 2]. Two by two is read as the former, as PyG has it."""
    if array.ndim != 2 or 2 not in array.shape:
        raise InputError(f"{where}: has shape {array.shape}. Give edges as [2, edges] or [edges, 2].")
    return (array[0], array[1]) if len(array) == 2 else (array[:, 0], array[:, 1])
