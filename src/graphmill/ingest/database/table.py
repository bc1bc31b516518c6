"""One table of a database. A first pass numbers its ids and profiles its columns, and a second stores them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from graphmill.ingest.database import columns as writers
from graphmill.ingest.database.features import StoredFeatures
from graphmill.ingest.database.kinds import Guess, date_reader, guess_kind, numeric_date_format, time_reader
from graphmill.ingest.database.profiles import GAP_WORDS, ColumnProfile, has_examples
from graphmill.ingest.database.references import Reference, ReferenceReader
from graphmill.ingest.database.schema import TableEntry
from graphmill.ingest.dates import AS_OF, is_moment
from graphmill.ingest.encoding import Encoding
from graphmill.ingest.fields import Category, Cycles, Field, Number, Terms, TextEmbedding
from graphmill.ingest.id_columns import IdColumns
from graphmill.ingest.labels import Labels
from graphmill.ingest.leaks import LabelSample
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts, TableFeatures
from graphmill.ingest.splits import BY_TIME, NO_SPLIT, RANDOM, GivenSplits
from graphmill.ingest.table_features import by_name, column_list
from graphmill.ingest.table_labels import LabelReader, split_codes, split_columns
from graphmill.ingest.tables import RowBatch, TableReader, values
from graphmill.ingest.tables.table import TELLING_NAMES, plain
from graphmill.ingest.vocabulary import VocabularyBuilder
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import TIME, Column, Text
from graphmill.store.database import REFERENCE, VALUES, ColumnKind, TableSchema
from graphmill.support.errors import InputError


class DatabaseTable:
    """Columns are found at once, so that a wrong name is reported before any file is read through."""

    def __init__(
        self,
        name: str,
        entry: TableEntry,
        reader: TableReader,
        options: Options,
        fixed: Encoding | None,
        workspace: Workspace,
    ) -> None:
        if reader.sample is None:
            raise InputError(f"{reader.path}: has no rows. Give it some, or leave the table {name!r} out.")
        self.name, self.reader, self.options, self._fixed, self._workspace = name, reader, options, fixed, workspace
        self.count = 0
        self.columns: dict[str, Column] = {}  # as they are stored
        self.own_times: Array | None = None
        self.id_columns, self.vocabulary = IdColumns(GAP_WORDS), VocabularyBuilder(workspace)
        self.id = reader.require(entry.id, "the schema's 'id'") if entry.id else None
        self.time = reader.require(entry.time, "the schema's 'time'") if entry.time else None
        self.parents = {reader.require(key, "the schema's 'references'"): one for key, one in entry.references.items()}
        self._labels = self._listed(entry.label, "label")
        self._splits = self._split_columns()
        dated = options.as_of and (options.as_of in reader.names or not is_moment(options.as_of))
        self._as_of = reader.require(str(options.as_of), "the schema's 'as_of'") if dated else None
        roles = {self.id, self.time, self._as_of, *self.parents, *self._labels, *self._splits}
        if not {self.id, self.time, *self.parents}.isdisjoint(self._labels):
            raise InputError(f"{reader.path}: its label is its id, its time or a reference too. Name another column.")
        ignored = self._listed(entry.ignore, "ignore")
        self._declared = self._declared_kinds(entry)
        self._named = None if entry.feature_columns is None else self._listed(entry.feature_columns, "feature_columns")
        if taken := roles.intersection([*ignored, *self._declared, *(self._named or ())]):
            raise InputError(
                f"{reader.path}, {reader.describe(cast(int, taken.pop()))}: is the id, the time, a reference, the "
                "label or the split, so the schema cannot ignore it, give it a kind or make it a feature. Correct that."
            )
        self._others = by_name(reader, list(set(range(len(reader.names))).difference(roles, ignored)))
        self.width = len(reader.names) - len(ignored)
        self._profiles: dict[int, ColumnProfile] = {}
        self._kinds: dict[int, Guess] = {}
        self._parts = Parts(str(reader.path), 0, ())

    def _listed(self, names: str | list[str] | None, key: str) -> list[int]:
        return column_list(self.reader, names, f"the schema's {key!r}") if names else []

    def _split_columns(self) -> list[int]:
        split = self.options.split
        if split in (RANDOM, BY_TIME) or not (split or self._labels):
            return []
        return split_columns(self.reader, split, "the schema's 'split'")

    def _declared_kinds(self, entry: TableEntry) -> dict[int, ColumnKind]:
        kinds: dict[int, ColumnKind] = dict.fromkeys(self._listed(entry.categorical, "categorical"), "category")
        for name, kind in entry.columns.items():
            kinds[self.reader.require(name, "the schema's 'columns'")] = cast(ColumnKind, kind)
        return kinds

    def scan(self, profiles: Sequence[ColumnProfile] | None) -> None:
        """The first pass. It reads only the ids if the `profiles` of all columns are known."""
        reader, sample = self.reader, cast(RowBatch, self.reader.sample)
        timed = [column for column in (self.time, self._as_of) if column is not None]
        unknown = {at: ColumnProfile(sample.columns[at].type) for at in (*self._others, *timed) if not profiles}
        self._profiles = dict(enumerate(profiles)) if profiles else unknown

        def convert(batch: RowBatch) -> tuple[RowBatch, values.Keys | None]:
            return batch, None if self.id is None else self.id_columns.keys(batch, self.id)

        wanted = [*unknown, *([] if self.id is None else [self.id])]
        self.count = profiles[0].rows if profiles and not wanted else 0
        for batch, keys in () if self.count else reader.read(wanted or [0], convert):
            if keys is not None:
                self._number(batch, keys)
            for column, profile in unknown.items():
                profile.add(batch, column)
            self.count += len(batch)
        earlier = {reader.find(one.name): one for one in self._fixed.fields} if self._fixed else {}
        for column in self._others:
            if (guess := self._kind(column, earlier.get(column))) is not None:
                self._kinds[column] = guess
            reason = guess.unused if guess else "holds bytes or nested values, and is not kept"
            if reason:
                self._workspace.leave_out(reader.unique_name(column), reason, of_edges=False)

    def _number(self, batch: RowBatch, keys: values.Keys) -> None:
        repeated = self.vocabulary.number(keys) != np.arange(self.count, self.count + len(batch))
        if repeated.any():
            row, column = int(repeated.argmax()), cast(int, self.id)
            name = values.texts(batch, column)[row].as_py()
            raise batch.fault(row, column, f"the id {name!r} is repeated. Give each row its own, or leave 'id' out.")

    def _kind(self, column: int, earlier: Field | None) -> Guess | None:
        if column in self._declared:
            guess: Guess | None = Guess(self._declared[column])
        else:
            guess = guess_kind(self.name, self.reader, column, self._profiles[column], self.options.time_format)
            if earlier and not isinstance(earlier, Cycles):
                guess = Guess(_kind_of(earlier, guess))
        if guess is None:
            return None
        if self._named is not None:
            return Guess(guess.kind, None if column in self._named else "is not among 'feature_columns'")
        if self._labels and plain(self.reader.names[column]) in TELLING_NAMES:
            return Guess(guess.kind, "is called like a label or a split")
        return guess

    def store(self, tables: Mapping[str, "DatabaseTable"]) -> list[Reference]:
        """The second pass, after the first of the tables that it refers to."""
        reader, workspace, name_of = self.reader, self._workspace, self.reader.unique_name
        stored = {column: self._writer(column, guess) for column, guess in self._kinds.items()}
        timed = {role: self._times(at) for role, at in ((TIME, self.time), (AS_OF, self._as_of)) if at is not None}
        referring = [
            ReferenceReader(column, tables[parent].id_columns, tables[parent].vocabulary, workspace)
            for column, parent in self.parents.items()
        ]
        every: list[writers.ColumnWriter | ReferenceReader] = [*stored.values(), *timed.values(), *referring]
        labels, splits, count = LabelReader(reader, self._labels, self.options), [], 0

        def convert(batch: RowBatch) -> tuple[RowBatch, list[Any]]:
            return batch, [self._converted(one, batch) for one in every]

        for batch, cells in reader.read([*(one.column for one in every), *self._labels, *self._splits] or [0], convert):
            for one, converted in zip(every, cells, strict=True):
                one.add(converted)
            labels.add(batch)
            splits += [split_codes(batch, self._splits)] if self._splits else []
            count += len(batch)
        if count != self.count:
            raise InputError(f"{reader.path}: changed while it was read. Import a copy that nothing writes to.")
        for column, writer in stored.items():
            self.columns |= {prefix + name_of(column): cells for prefix, cells in writer.finish().items()}
        self.own_times = timed[TIME].array() if TIME in timed else None
        self._parts = replace(self._parts, num_nodes=count, labels=labels.finish())
        self._parts.columns = {AS_OF: timed[AS_OF].array()} if AS_OF in timed else {}
        self._parts.as_of = None if AS_OF in timed else self.options.as_of
        self._parts.time_names = {role: name_of(one.column) for role, one in timed.items()}
        if splits:
            named = frozenset(np.unique(codes := np.concatenate(splits)).tolist()) - {NO_SPLIT}
            self._parts.splits = GivenSplits(codes, named, f"{reader.path}, {reader.describe(self._splits[0])}")
        references = [one.finish(self.name, name_of(one.column), self.parents[one.column]) for one in referring]
        self.columns |= {REFERENCE + one.column: one.rows for one in references}
        return references

    def _converted(self, writer: writers.ColumnWriter | ReferenceReader, batch: RowBatch) -> Any:
        try:
            return writer.convert(batch)
        except InputError as error:
            if writer.column not in self._kinds:
                raise
            example = f"columns: {{{self.reader.unique_name(writer.column)}: category}}"
            raise InputError(f"{error} Or give it another kind in the schema, as with `{example}`.") from None

    def _times(self, column: int) -> writers.TimesColumn:
        profile = self._profiles[column]
        if not (len(profile.values()) if has_examples(profile.type) else profile.filled):
            where = f"{self.reader.path}, {self.reader.describe(column)}"
            raise InputError(f"{where}: every time is blank. Fill them in, or name another column in the schema.")
        found = self.reader, column, profile, self.options.time_format
        return writers.TimesColumn(time_reader(*found), self._workspace, dates_only=False)

    def _writer(self, column: int, guess: Guess) -> writers.ColumnWriter:
        workspace, profile = self._workspace, self._profiles[column]
        if guess.kind == "date":
            found, form = (self.reader, column, profile), self.options.time_format
            reader = date_reader(*found, form) or time_reader(*found, numeric_date_format(profile) or form)
            return writers.TimesColumn(reader, workspace, dates_only=True)
        if guess.kind == "text":
            return writers.TextColumn(column, workspace, terms=not guess.unused, model=self.options.text_model)
        if guess.kind == "vector":
            cells = profile.values()[:1].to_pylist()
            width = len(cells[0].strip("[]").replace(",", " ").replace(";", " ").split()) if cells else profile.width
            return writers.VectorColumn(column, workspace, max(width, 1))
        if guess.kind == "category":
            return writers.CategoryColumn(column, workspace)
        return (writers.NumberColumn if guess.kind == "number" else writers.BooleanColumn)(column, workspace)

    def drop_reference(self, reference: Reference, reason: str) -> None:
        where = f"{self.reader.path}, column {reference.column!r}"
        log.warning(f"{where}: {reason}, so it tells the future, and is left out")
        self._workspace.leave_out(reference.column, reason, of_edges=False)
        del self.columns[REFERENCE + reference.column]
        self.parents = {at: one for at, one in self.parents.items() if self.reader.unique_name(at) != reference.column}

    def finish_ids(self) -> None:
        """Once no table has references to it left to read."""
        if self.id is not None:
            ids, stored = self.vocabulary.finish(fixed=self.count)[0], self._workspace.stored
            self._parts.ids = Text(stored(ids.offsets), stored(ids.utf8)) if isinstance(ids, Text) else stored(ids)

    def parts(self, times: Array | None) -> Parts:
        """Without its features, and without `columns`, which are not all arrays."""
        return replace(self._parts, times=times)

    def features(self, train: Array | None) -> TableFeatures | None:
        """`train` are the labelled rows that training learns from."""
        if self._parts.labels is not None and train is not None and self._named is None and not self._fixed:
            self._leave_out_leaks(self._parts.labels, train)
        used = [column for column, guess in self._kinds.items() if not guess.unused]
        own_time = None if self.time is None or self.own_times is None else (self.time, self.own_times)
        features = StoredFeatures(self.reader, self.columns, used, own_time, self.options.text_model, self._workspace)
        encoder = features.encoder(set(used) if self._named is None else set(), self._fixed)
        return TableFeatures(encoder, self._parts.where, np.arange(self.count, dtype=np.int32)) if encoder else None

    def _leave_out_leaks(self, labels: Labels, train: Array) -> None:
        """The encoder judges numbers and categories. A date or a text can tell the label by being filled."""
        judged = [at for at, guess in self._kinds.items() if guess.kind in ("date", "text") and not guess.unused]
        if not judged:
            return
        trained, filled = np.zeros(self.count, bool), {}
        trained[train] = True
        sample = LabelSample(labels, trained, len(judged))
        for column in judged:
            cells = self.columns[VALUES + self.reader.unique_name(column)]
            blank = np.diff(cells.offsets) == 0 if isinstance(cells, Text) else np.isnat(np.asarray(cells))
            filled[column] = np.where(blank[sample.rows], np.nan, 1), False
        for column, reason in sample.leaks(filled).items():
            where = f"{self.reader.path}, {self.reader.describe(column)}"
            log.warning(f"{where}: {reason}, so it is no feature. If it is known in advance, see feature_columns")
            self._workspace.leave_out(self.reader.unique_name(column), reason, of_edges=False)
            self._kinds[column] = Guess(self._kinds[column].kind, reason)

    def schema(self) -> TableSchema:
        name_of = self.reader.unique_name
        return TableSchema(
            {name_of(column): guess.kind for column, guess in self._kinds.items()},
            {name_of(column): self.parents[column] for column in by_name(self.reader, list(self.parents))},
            None if self.id is None else name_of(self.id),
            None if self.time is None else name_of(self.time),
            [name_of(column) for column, guess in self._kinds.items() if guess.unused],
            name_of(self._labels[0]) if len(self._labels) == 1 else None,
        )


def _kind_of(field: Field, guess: Guess | None) -> ColumnKind:
    """The kind of column that makes such a feature."""
    if isinstance(field, Number):
        return "boolean" if guess and guess.kind == "boolean" else "number"
    if isinstance(field, Terms | TextEmbedding):
        return "text"
    return "category" if isinstance(field, Category) else "vector"
