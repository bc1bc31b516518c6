"""Tables of triples to numbered batches, with one vocabulary over all of them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.options import Options
from graphmill.ingest.splits import NO_SPLIT, SPLIT_WORDS, SPLITS
from graphmill.ingest.spool import EdgeBatch, EdgeSpool
from graphmill.ingest.tables import RowBatch, TableReader, values
from graphmill.ingest.tables.times import TimeColumn
from graphmill.ingest.triples.columns import SPLIT, Columns, held_out_columns, training_columns
from graphmill.ingest.triples.maps import check_count
from graphmill.ingest.triples.numbering import AsWritten, ByAppearance, ByMap, NameMap, NameNumbering, as_numbers
from graphmill.ingest.vocabulary import as_strings
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import RELATION, TIME, WEIGHT
from graphmill.support.errors import InputError, suggest

Ids: TypeAlias = NameMap | AsWritten | None
"""What is known of the entities, or of the relations, before the triples are read."""


@dataclass
class Sources:
    tables: dict[str, TableReader]  # by split, "train" first
    entities: Ids = None
    relations: Ids = None
    types: TableReader | None = None


class SpooledTriples(NamedTuple):
    spool: EdgeSpool  # with the columns RELATION, then TIME, WEIGHT and SPLIT if there are any
    entities: NameNumbering
    relations: NameNumbering


def read_triples(sources: Sources, options: Options, workspace: Workspace) -> SpooledTriples:
    train, given = sources.tables["train"], len(sources.tables) > 1
    sample = train.sample
    if sample is None:
        raise InputError(f"{train.path}: has no triples. Give a row for each, with its head, relation and tail.")
    names = sources.relations
    fits = (lambda column: names.fits(values.ids(sample, column))) if isinstance(names, NameMap) else None
    columns = training_columns(train, options, may_split=not given, holds_relations=fits)
    if given and (options.split or SPLIT in columns.extras):
        raise InputError(
            "--split: makes a split of one file, and these triples are in separate files already. Leave it out, "
            "or import only the training file, with --triples."
        )
    chosen = {"train": columns}
    for name, table in list(sources.tables.items())[1:]:
        if table.sample is None:
            log.warning(f"{table.path}: has no triples")
            check_count(table.path, table.count, 0)
        else:
            chosen[name] = held_out_columns(table, options, columns, train)

    relations = values.ids(sample, columns.relation)
    worded = options.numbered and as_numbers(relations).max() < 0  # Numbered entities may have named relations.
    triples = SpooledTriples(
        EdgeSpool(workspace),
        _numbering(sources.entities, _ends(sample, columns), options, workspace),
        _numbering(sources.relations, relations, replace(options, numbered=None) if worded else options, workspace),
    )
    for name, own in chosen.items():
        table, before = sources.tables[name], triples.spool.rows
        _read_table(table, own, SPLITS.index(name) if given else None, WEIGHT in columns.extras, triples, options)
        check_count(table.path, table.count, triples.spool.rows - before)
    return triples


def _numbering(known: Ids, sample: values.Keys, options: Options, workspace: Workspace) -> NameNumbering:
    if isinstance(known, AsWritten):
        return known
    if known is None:
        return AsWritten() if options.numbered else ByAppearance(workspace, keep_numbers=options.numbered is None)
    numbered = known.is_numbered(sample) if options.numbered is None else options.numbered
    if numbered is None and not known.where.endswith(".dict"):  # With those of DGL-KE, triples hold names.
        raise InputError(
            f"{known.where}: its names are numbers too, so the triples could hold either. "
            "Say which with --named or --numbered."
        )
    return ByMap(known, numbered=bool(numbered))


def _read_table(
    table: TableReader, columns: Columns, split: int | None, weighted: bool, triples: SpooledTriples, options: Options
) -> None:
    extras = columns.extras
    times = TimeColumn(table, extras[TIME], options.time_format) if TIME in extras else None

    def convert(batch: RowBatch) -> tuple[RowBatch, values.Keys, values.Keys, dict[str, Array]]:
        others = {TIME: times.read(batch, required=True)} if times else {}
        if weighted:
            others[WEIGHT] = values.example_weights(batch, extras.get(WEIGHT))
        if split is not None:
            others[SPLIT] = np.full(len(batch), split, np.int8)
        elif SPLIT in extras:
            others[SPLIT] = _splits(batch, extras[SPLIT])
        return batch, _ends(batch, columns), values.ids(batch, columns.relation), others

    for batch, ends, relations, others in table.read(columns.used, convert):
        earlier = triples.spool.dtypes.get(TIME)
        if earlier is not None and (earlier.kind == "M") != (others[TIME].dtype.kind == "M"):
            raise batch.fault(0, extras[TIME], "the times are dates in one file and numbers in another. Use one kind.")
        numbers = _numbers(triples.entities, ends, batch, [columns.head, columns.tail])
        codes = _numbers(triples.relations, relations, batch, [columns.relation])
        triples.spool.append(EdgeBatch(numbers[0::2].copy(), numbers[1::2].copy(), {RELATION: codes, **others}))


def _ends(batch: RowBatch, columns: Columns) -> values.Keys:
    """Head, tail, head, tail, ...: the order in which entities are numbered."""
    heads, tails = values.ids(batch, columns.head), values.ids(batch, columns.tail)
    if isinstance(heads, np.ndarray) and isinstance(tails, np.ndarray):
        return np.column_stack([heads, tails]).reshape(-1)
    both = pa.concat_arrays([as_strings(keys).cast(pa.string()) for keys in (heads, tails)])
    return both.take(np.arange(len(both)).reshape(2, -1).T.reshape(-1))


def _numbers(numbering: NameNumbering, keys: values.Keys, batch: RowBatch, columns: list[int]) -> Array:
    numbers = numbering.number(keys)
    if numbers.min() < 0:
        row, column = divmod(int(np.argmax(numbers < 0)), len(columns))
        text = values.texts(batch, columns[column])[row].as_py()
        raise batch.fault(row, columns[column], f"{text[:200]!r} {numbering.refusal}")
    return numbers


def _splits(batch: RowBatch, column: int) -> Array:
    texts = values.texts(batch, column)
    encoded = texts.dictionary_encode()
    codes = []
    for text in encoded.dictionary.to_pylist():
        word = text.strip().casefold()
        if word and word not in SPLIT_WORDS:
            raise batch.fault(
                pc.index(texts, text).as_py(), column, f"{text[:80]!r} is not a split. {suggest(word, SPLITS)}"
            )
        codes.append(SPLIT_WORDS.get(word, NO_SPLIT))
    return np.asarray(np.array(codes, np.int8)[encoded.indices.to_numpy()])
