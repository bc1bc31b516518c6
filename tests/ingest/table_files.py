"""A table, given as a dict of columns, saved as each tool does it. Each writer returns what `import` is given."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from functools import partial

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet


def rows_of(columns):
    return list(zip(*columns.values(), strict=True))


def text_of(columns, delimiter=",", header=None, cell=str, **style):
    text = io.StringIO()
    rows = [["" if value is None else cell(value) for value in row] for row in rows_of(columns)]
    csv.writer(text, delimiter=delimiter, **style).writerows([header or list(columns), *rows])
    return text.getvalue()


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def delta_log(folder, *commits):
    """Each commit is a list of (action, path)."""
    for version, actions in enumerate(commits):
        lines = (json.dumps({action: {"path": path}}) for action, path in actions)
        saved(folder / f"_delta_log/{version:020}.json", "\n".join(lines))
    return folder


def _text(ending, render, pack=bytes):
    return lambda path, columns: saved(path.with_name(path.name + ending), pack(render(columns).encode()))


def _columnar(ending, write):
    def save(path, columns):
        path.parent.mkdir(parents=True, exist_ok=True)
        write(pa.table(columns), str(path) + ending)
        return path.with_name(path.name + ending)

    return save


def _arrow_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


def _zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("table.csv", content)
    return buffer.getvalue()


def _json_lines(columns):
    rows = (
        {name: value for name, value in zip(columns, row, strict=True) if value is not None} for row in rows_of(columns)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def _german(value):
    return f"{value:,}".translate(str.maketrans(".,", ",.")).removesuffix(",0") if isinstance(value, float) else value


def _typed(columns, kind_of, roles=()):
    kinds = {name: kind_of(next(cell for cell in cells if cell is not None)) for name, cells in columns.items()}
    return [f"{name}:{dict(roles).get(name, kind)}" for name, kind in kinds.items()]


def _recbole(columns):
    return text_of(columns, "\t", _typed(columns, lambda cell: "float" if isinstance(cell, float) else "token"))


def _neo4j(columns):
    roles = {"id": "ID", "src": "START_ID", "dst": "END_ID", "head": "START_ID", "relation": "TYPE", "tail": "END_ID"}
    return text_of(columns, ",", _typed(columns, lambda cell: "double" if isinstance(cell, float) else "string", roles))


def _nulls(columns):
    return text_of({name: ["\\N" if cell is None else cell for cell in cells] for name, cells in columns.items()}, "\t")


def _indexed(columns):
    return text_of({"": range(len(rows_of(columns))), **columns})


def _pieces(columns, count=12):
    """More than ten, so that their order by name is not that by number."""
    size = len(rows_of(columns))
    cuts = [size * part // count for part in range(count + 1)]
    return [{name: cells[cuts[at] : cuts[at + 1]] for name, cells in columns.items()} for at in range(count)]


def _parts(name, write):
    def save(path, columns):
        for number, piece in enumerate(_pieces(columns)):
            write(path / name.format(number), piece)
        saved(path / "_SUCCESS", ""), saved(path / ".part-0.crc", b"\0")
        return path

    return save


def _delta(path, columns):
    _parts("part-{}", _parquet)(path, columns)
    _parquet(path / "part-old", _pieces(columns)[0])
    added = [("add", f"part-{number}.parquet") for number in range(12)]
    return delta_log(path, [("add", "part-old.parquet")], [("remove", "part-old.parquet"), *added])


def _glob(path, columns):
    saved(path / "other.csv", "a,b\n1,2\n")
    return _parts("rows.{}", _text(".csv", text_of))(path, columns) / "rows.*.csv"


def _excel(path, columns):
    rows = [["An export"], [], list(columns), *rows_of(columns)]
    return workbook(path.with_suffix(".xlsx"), Notes=[["Read this first"]], Data=rows)


_parquet = _columnar(".parquet", pyarrow.parquet.write_table)
WRITERS = {
    "csv": _text(".csv", text_of),
    "tabs": _text(".tsv", partial(text_of, delimiter="\t")),
    "quoted bars": _text(".txt", partial(text_of, delimiter="|", quoting=csv.QUOTE_ALL)),
    "decimal commas": _text(".csv", partial(text_of, delimiter=";", cell=_german)),
    "two colons": _text(".dat", lambda columns: text_of(columns, "\t").replace("\t", "::")),
    "header behind a hash": _text(".tsv", lambda columns: "#" + text_of(columns, "\t")),
    "utf-16": _text(".csv", text_of, lambda content: content.decode().encode("utf-16")),
    "nulls": _text(".tsv", _nulls),
    "pandas index": _text(".csv", _indexed),
    "recbole": _text(".inter", _recbole),
    "neo4j": _text(".csv", _neo4j),
    "gzip": _text(".csv.gz", text_of, gzip.compress),
    "bzip2": _text(".csv.bz2", text_of, bz2.compress),
    "xz": _text(".csv.xz", text_of, lzma.compress),
    "zstd": _text(".csv.zst", text_of, partial(pa.compress, codec="zstd", asbytes=True)),
    "lz4": _text(".csv.lz4", text_of, partial(pa.compress, codec="lz4", asbytes=True)),
    "zip": _text(".zip", text_of, _zipped),
    "json lines": _text(".jsonl", _json_lines),
    "excel": _excel,
    "parquet": _parquet,
    "nameless parquet": _columnar("", pyarrow.parquet.write_table),
    "feather": _columnar(".feather", pyarrow.feather.write_feather),
    "arrow stream": _columnar(".arrow", _arrow_stream),
    "orc": _columnar(".orc", pyarrow.orc.write_table),
    "spark csv": _parts("part-{}-c000", _text(".csv.gz", text_of, gzip.compress)),
    "spark json": _parts("part-{}", _text(".json", _json_lines)),
    "parquet parts": _parts("part.{}", _parquet),
    "delta": _delta,
    "glob": _glob,
}
