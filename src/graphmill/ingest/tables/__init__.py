"""Tables in any file format, read a batch of rows at a time."""

from pathlib import Path

from graphmill.ingest.array_files import NPY_MAGIC, is_npz, require_file
from graphmill.ingest.options import Options
from graphmill.ingest.tables.binary import ParquetTable, open_array_table
from graphmill.ingest.tables.table import Batch, Table
from graphmill.ingest.tables.text import TextTable
from graphmill.ingest.workspace import Workspace

__all__ = ["Batch", "Table", "file_format", "open_table"]


def file_format(path: Path) -> str:
    """One of parquet, npy, npz and text, by what is in the file."""
    if path.is_dir() and any(path.glob("*.parquet")):
        return "parquet"
    require_file(path)
    with path.open("rb") as file:
        magic = file.read(8)
    if magic.startswith(NPY_MAGIC) or path.suffix.lower() == ".npy":
        return "npy"
    if magic.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
        return "parquet"
    return "npz" if is_npz(path) else "text"


def open_table(path: Path, role: str, options: Options, workspace: Workspace) -> Table:
    """`role` is the flag that named the file: edges, nodes or features."""
    form = file_format(path)
    if form == "text":
        from graphmill.ingest.formats import open_graph

        return open_graph(path, role, options, workspace) or TextTable(path, role, options, workspace)
    return ParquetTable(path, workspace) if form == "parquet" else open_array_table(path, form, role, workspace)
