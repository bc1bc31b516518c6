"""The one reader of users' tables, in any format and from anywhere, a batch of rows at a time."""

from functools import partial
from pathlib import Path

from graphmill.ingest.array_files import require_file
from graphmill.ingest.locations import local, split_sheet
from graphmill.ingest.options import Options
from graphmill.ingest.tables.binary import ColumnarTable, is_parquet, open_array_table
from graphmill.ingest.tables.dialect import HeaderTest
from graphmill.ingest.tables.folders import is_pattern, list_parts
from graphmill.ingest.tables.json_lines import JsonLinesTable, json_kind
from graphmill.ingest.tables.ntriples import NTriplesTable
from graphmill.ingest.tables.parts import PartsTable
from graphmill.ingest.tables.streams import plain_name
from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.tables.text import TextTable
from graphmill.ingest.tables.workbooks import SheetTable
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError

__all__ = ["RowBatch", "TableReader", "file_format", "is_table_name", "open_table"]

_ENDINGS = {
    "Parquet": "parquet parq pq",
    "Arrow": "arrow arrows feather ipc",
    "ORC": "orc",
    "npy": "npy",
    "npz": "npz",
    "workbook": "xlsx xlsm xlsb xls ods",
    "JSON Lines": "jsonl ndjson",
    "N-Triples": "nt nq",
    "text": "csv tsv txt",
}
_FORMATS = {f".{ending}": form for form, endings in _ENDINGS.items() for ending in endings.split()}


def is_table_name(path: Path) -> bool:
    """Whether its ending is that of one table with named columns. A .txt file is as likely a note."""
    ending = plain_name(path).suffix
    return _FORMATS.get(ending) not in (None, "npy", "npz", "N-Triples") and ending != ".txt"


def file_format(path: Path, encoding: str | None = None) -> str:
    """A key of `_ENDINGS`, by the name. Else "parts" for a folder or a glob, or "JSON" for one document."""
    if split_sheet(str(path))[1] is not None:
        return "workbook"
    if path.is_dir() or is_pattern(path):
        return "parts"
    require_file(path)
    form = _FORMATS.get(plain_name(path).suffix) or ("Parquet" if is_parquet(path) else "text")
    if form == "text" and (kind := json_kind(path, encoding)):
        return kind
    return form


def open_table(
    location: str | Path, role: str, options: Options, workspace: Workspace, is_header: HeaderTest | None = None
) -> TableReader:
    """`role` says what the rows are, such as edges, nodes, features or triples.

    Tables of mostly words bring their own test of a header, for the usual one would cost them their first row.
    """
    path = local(location, workspace)
    open_file = partial(_open_file, role, workspace, is_header)
    if file_format(path, options.encoding) != "parts":
        return open_file(path, options)
    parts = list_parts(path)
    if len(parts) == 1 and not parts[0].partition:
        return open_file(parts[0].path, options)
    return PartsTable(path, parts, role, options, workspace, partial(open_file, is_part=True))


def _open_file(
    role: str, workspace: Workspace, is_header: HeaderTest | None, path: Path, options: Options, is_part: bool = False
) -> TableReader:
    from graphmill.ingest.formats import GraphTable, open_graph

    form, table = file_format(path, options.encoding), None
    if form in ("text", "JSON") and not options.verbatim:
        table = open_graph(path, role, options, workspace)
    if is_part and isinstance(table, GraphTable):
        raise InputError(f"{path}: is a whole graph, and no part of a table. Import it alone.")
    if table:
        return table
    if form == "workbook":
        return SheetTable(path, role, options, workspace, is_header)
    if form == "N-Triples":
        if role != "triples":
            raise InputError(f"{path}: is N-Triples, which holds triples. Import it with --triples.")
        return NTriplesTable(path, options.encoding, workspace)
    if form in ("npy", "npz"):
        table = open_array_table(path, form, role, workspace)
    elif form == "JSON Lines" or (form == "JSON" and is_part):
        table = JsonLinesTable(path, options.encoding, workspace)
    elif form == "JSON":
        raise InputError(f"{path}: is JSON, and the {role} must be a table. Save them as JSON Lines, CSV or Parquet.")
    elif form == "text":
        table = TextTable(path, role, options, workspace, is_header)
    else:
        table = ColumnarTable(path, form, workspace)
    table.decimal = options.decimal
    return table
