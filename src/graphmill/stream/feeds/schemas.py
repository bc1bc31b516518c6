"""Which tables a stream has, and how each is read: by its config, by a schema file, or as its first store had them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from graphmill.ingest.database.schema import TableEntry, parse_database
from graphmill.ingest.layouts import find_schema
from graphmill.ingest.options import Options
from graphmill.ingest.schema import entry_options, parse_graph_schema
from graphmill.ingest.tables.table import id_names, plain
from graphmill.ingest.typed import check_types
from graphmill.store.database import REFERENCE
from graphmill.store.edge_types import edge_type_name, relation_of
from graphmill.store.manifest import TableFormat
from graphmill.store.row_tables import LABEL_TEXT, SOURCE, TARGET
from graphmill.stream.config import Config, DataConfig, is_schema
from graphmill.support.errors import InputError


@dataclass(frozen=True)
class TableSource:
    format: TableFormat  # before any row has come
    options: Options
    file: Path | None = None  # whose rows are read at each start
    features: Path | None = None
    entry: TableEntry | None = None  # of a database's table

    def answers_to(self, table: str) -> set[str]:
        """What a slice's file of it may be called."""
        names = [table, relation_of(table), *([self.file.name.partition(".")[0]] if self.file else ())]
        return set(map(plain, names))


def schema_sources(config: Config) -> dict[str, TableSource]:
    """Empty without a schema."""
    data = config.data
    key = "schema" if data.schema or not is_schema(data.path) else "path"
    if not (written := getattr(data, key)):
        return {}
    if (found := find_schema(Path(config.locate(written)))) is None:
        raise config.file.fault(("data", key), f"{config.locate(written)} is no schema file, as `import --from` takes.")
    shared = replace(data.options(), id=None, label=None, time=None, src=None, dst=None)
    return (_of_database if "tables" in found[1] else _of_graph)(*found, shared)


def _of_database(path: Path, document: dict[str, Any], shared: Options) -> dict[str, TableSource]:
    schema, sources = parse_database(path, document), {}
    timed = {name for name, entry in schema.tables.items() if entry.time}
    for _ in schema.tables:
        timed |= {name for name, entry in schema.tables.items() if timed.intersection(entry.references.values())}
    for name, entry in sorted(schema.tables.items()):
        references = {REFERENCE + column: parent for column, parent in sorted(entry.references.items())}
        described = {"columns": {}, "references": entry.references, "id": entry.id, "time": entry.time}
        options = replace(entry_options(entry, shared, path), text_model=schema.text_model)
        format = TableFormat("rows", references, name in timed, schema=described)
        sources[name] = TableSource(format, options, path.parent / str(entry.file), entry=entry)
    return sources


def _of_graph(path: Path, document: dict[str, Any], shared: Options) -> dict[str, TableSource]:
    (nodes, edges), sources = parse_graph_schema(path, document), {}
    check_types(str(path), nodes, [(entry.source, entry.relation, entry.target) for entry in edges])
    directions = {(entry.source, entry.target) for entry in edges}
    for name, listed in nodes.items():
        options = replace(entry_options(listed, shared, path), node_time=listed.time, expected=id_names(name))
        file, features = (path.parent / one if one else None for one in (listed.file, listed.features))
        sources[name] = TableSource(TableFormat("nodes", timed=bool(listed.time)), options, file, features)
    for entry in edges:
        ends, table = (entry.source, entry.target), path.parent / str(entry.file)
        unasked = ends[0] != ends[1] and ends[::-1] not in directions and entry.undirected is not False
        format = TableFormat(
            "edges",
            dict(zip((SOURCE, TARGET), ends, strict=True)),
            timed=bool(entry.time) or not table.exists(),
            undirected=bool(entry.undirected) and ends[0] == ends[1],
            reverse=unasked if entry.reverse is None else entry.reverse,
        )
        options = replace(entry_options(entry, shared, path), expected=id_names(*ends))
        sources[edge_type_name(entry.source, entry.relation, entry.target)] = TableSource(format, options, table)
    return dict(sorted(sources.items()))


def source_like(format: TableFormat, data: DataConfig) -> TableSource:
    """Of a table that no schema lists."""
    options, key = data.options(), "edge_label" if format.kind == "edges" else "label"
    options = replace(options, **{key: getattr(options, key) or format.headings.get(LABEL_TEXT)})  # type: ignore[arg-type]
    if format.kind != "rows":
        kinds = id_names(*format.references.values()) if len({*format.references.values()}) > 1 else ()
        return TableSource(format, replace(options, expected=kinds))
    own = format.schema or {}
    entry = msgspec.convert({key: own[key] for key in ("id", "time", "references", "label") if key in own}, TableEntry)
    return TableSource(
        format,
        replace(options, id=entry.id, label=own.get("label", format.headings.get(LABEL_TEXT)), time=entry.time),
        entry=entry,
    )


def table_of_file(path: Path, sources: dict[str, TableSource]) -> tuple[str, bool]:
    """By its name or its folder's, which may go on as in `orders-0007.csv`; and whether it holds labels alone."""
    for own in map(plain, (path.name.partition(".")[0], path.parent.name)):
        fits = [
            (len(word), name)
            for name, source in sources.items()
            for word in source.answers_to(name)
            if word and own.startswith(word) and (own == word or not own[len(word)].isalpha() or "label" in own)
        ]
        if fits and sum(size == max(fits)[0] for size, _ in fits) == 1:
            return max(fits)[1], own[max(fits)[0] :].startswith("label")
    names = ", ".join(dict.fromkeys(map(relation_of, sources)))
    raise InputError(f"{path}: is called like no one table of the stream. Name it after one of {names}.")
