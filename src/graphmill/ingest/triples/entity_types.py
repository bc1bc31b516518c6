"""The types of entities: from a table, or from a prefix of their names, as in `Gene::2157`."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.options import Options
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.table import plain
from graphmill.ingest.triples.numbering import NameNumbering, Numbered
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import Categories, Text
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError

USUAL_PREFIX = "::"
_MAX_GUESSED_TYPES = 1000
_ENTITY_HEADINGS = ("id", "entity", "entityid", "node", "nodeid", "name", "entityname")
_TYPE_HEADINGS = ("type", "entitytype", "nodetype", "kind", "class", "category", "label")


def open_types(path: Path, options: Options, workspace: Workspace) -> TableReader:
    return open_table(path, "types", replace(options, delimiter=None, verbatim=False), workspace, _is_header)


def listed_types(table: TableReader) -> tuple[pa.Array, pa.Array]:
    """Its entities and their types, as text."""
    columns = _columns(table)
    batches = table.read(list(columns), lambda batch: [values.texts(batch, column) for column in columns])
    entities, types = (pa.concat_arrays(own).cast(pa.large_string()) for own in zip(*batches, strict=True))
    return entities.filter(typed := pc.not_equal(types, "")), types.filter(typed)


def has_usual_prefixes(names: pa.Array) -> bool:
    prefixes = pc.list_element(pc.split_pattern(names, USUAL_PREFIX, max_splits=1), 0)
    return (
        bool(pc.min(pc.find_substring(names, USUAL_PREFIX)).as_py() > 0)
        and len(prefixes.unique()) <= _MAX_GUESSED_TYPES
    )


def _columns(table: TableReader) -> tuple[int, int]:
    if len(table.names) < 2 or table.sample is None:
        raise InputError(f"{table.path}: is not a table of types. Give an entity and its type in each row.")
    kind = table.choose(None, "--types", _TYPE_HEADINGS)
    entity = table.choose(None, "--types", _ENTITY_HEADINGS, [kind])
    others = sorted((at for at in range(len(table.names)) if at not in (entity, kind)), key=table.is_row_counter)
    entity_column = others.pop(0) if entity is None else entity
    type_column = others.pop(0) if kind is None else kind
    return entity_column, type_column


def _is_header(cells: list[str], later: list[list[str]]) -> bool:
    spelled = {plain(cell) for cell in cells}
    return not spelled.isdisjoint(_ENTITY_HEADINGS) and not spelled.isdisjoint(_TYPE_HEADINGS)


class ListedTypes:
    """A table's rows of entity and type. It is read while entities can still be looked up."""

    def __init__(self, table: TableReader, entities: NameNumbering, workspace: Workspace) -> None:
        entity_column, type_column = _columns(table)

        def convert(batch: RowBatch) -> tuple[values.Keys, pa.Array]:
            return values.ids(batch, entity_column), values.texts(batch, type_column)

        self._workspace, self._names = workspace, VocabularyBuilder(workspace)
        self._rows: list[tuple[Array, Array]] = []
        strays = matched = 0
        for keys, texts in table.read([entity_column, type_column], convert):
            numbers = entities.find(keys)
            strays += int(np.count_nonzero(numbers < 0))
            matched += int(np.count_nonzero(numbers >= 0))
            typed = (numbers >= 0) & np.asarray(pc.not_equal(texts, ""))
            self._rows.append((numbers[typed], self._names.number(texts.filter(pa.array(typed)))))
        if not matched:
            raise InputError(
                f"{table.path}, {table.describe(entity_column)}: none of its ids, such as "
                f"{table.sample and table.sample.columns[entity_column][0].as_py()!r}, is an entity of the triples. "
                "Put the entity first and its type second, and write entities as the triples do."
            )
        workspace.count("types_without_entity", strays, f"rows of {table.path} whose entity is in no triple (left out)")

    def finish(self, entities: Numbered) -> Categories:
        codes, several = np.full(entities.count, -1, np.int32), np.zeros(entities.count, bool)
        for numbers, kinds in self._rows:
            numbers = numbers if entities.renumber is None else entities.renumber[numbers]
            distinct, first = np.unique(numbers, return_index=True)
            codes[distinct] = np.where(codes[distinct] < 0, kinds[first], codes[distinct])
            several[numbers[codes[numbers] != kinds]] = True
        notice = "entities with several types (each keeps its first)"
        self._workspace.count("entities_with_several_types", np.count_nonzero(several), notice, logging.WARNING)
        return _sorted(codes, self._names, self._workspace)


def types_by_prefix(entities: Numbered, separator: str | None, workspace: Workspace) -> Categories | None:
    """Without a `separator`, the usual one counts if every name has it. An empty one asks for no types."""
    if separator == "":
        return None
    vocabulary, step = VocabularyBuilder(workspace), workspace.rows_per_piece(64)
    names = names_to_arrow(entities.names) if isinstance(entities.names, Text) else pa.array([], pa.string())
    codes = np.empty(len(names), np.int32)
    for start in range(0, len(names), step):
        piece = names[start : start + step]
        typed = np.asarray(pc.find_substring(piece, separator or USUAL_PREFIX)) > 0
        halves = pc.split_pattern(piece.filter(pa.array(typed)), separator or USUAL_PREFIX, max_splits=1)
        prefixes = pc.list_element(halves, 0)
        codes[start : start + step] = -1
        codes[start : start + step][typed] = vocabulary.number(prefixes)
        if separator is None and not (typed.all() and vocabulary.count <= _MAX_GUESSED_TYPES):
            return None
    if not vocabulary.count:
        if separator is None:
            return None
        example = 0 if entities.names is None else entities.names[0]
        raise InputError(
            f"--type-prefix {separator}: no entity has a type and then that in its name; one is {str(example)!r}. "
            "Give what stands between the type and the rest, such as :: for Gene::2157."
        )
    if separator is None:
        log.info(
            f"every entity's name has a prefix before {USUAL_PREFIX}, such as {vocabulary.name(0)!r}, so those are "
            f"their types: {vocabulary.count:,} in all. --type-prefix '' takes none"
        )
    return _sorted(codes, vocabulary, workspace)


def types_of(texts: pa.Array, workspace: Workspace) -> Categories:
    """From a type for each entity, blank where it has none."""
    vocabulary, codes = VocabularyBuilder(workspace), np.full(len(texts), -1, np.int32)
    typed = np.asarray(pc.not_equal(texts, ""))
    codes[typed] = vocabulary.number(texts.filter(pa.array(typed)))
    return _sorted(codes, vocabulary, workspace)


def _sorted(codes: Array, vocabulary: VocabularyBuilder, workspace: Workspace) -> Categories:
    names, renumber = vocabulary.finish(fixed=0)
    workspace.report["entity_types"] = len(names)
    workspace.count("entities_without_type", np.count_nonzero(codes < 0), "entities without a type")
    return Categories(codes if renumber is None else np.append(renumber, np.int32(-1))[codes], names)
