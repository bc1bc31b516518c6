"""What every kind of table offers: named columns, and batches of rows that can say where they came from."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from graphmill.ingest.tables.wide import Cells
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError, suggest
from graphmill.support.progress import progress
from graphmill.support.threads import run_serially, thread_count

_Result = TypeVar("_Result")

# Column names that mean something without a flag, as `plain` spells them, the likeliest first.
SOURCE_NAMES: tuple[str, ...] = ("src", "source", "from", "srcid", "sourceid", "fromid", "srcnode", "sourcenode")
SOURCE_NAMES += (
    "fromnode",
    "fromnodeid",
    "sourcenodeid",
    "startid",
    "head",
    "sender",
    "citing",
    "follower",
    "id1",
    "node1",
    "u",
)
TARGET_NAMES: tuple[str, ...] = (
    "dst",
    "target",
    "to",
    "dest",
    "destination",
    "dstid",
    "targetid",
    "toid",
    "dstnode",
    "targetnode",
)
TARGET_NAMES += ("tonode", "tonodeid", "targetnodeid", "destid", "destinationid", "tgt", "endid", "tail", "receiver")
TARGET_NAMES += ("recipient", "cited", "followee", "id2", "node2", "v")
ID_NAMES = ("id", "nodeid", "node")
LABEL_NAMES = ("label", "labels")
SPLIT_NAMES = ("split", "splits")
MASK_NAMES = {"trainmask": "train", "valmask": "valid", "validmask": "valid", "testmask": "test"}  # as DGL and PyG say
TELLING_NAMES = (*LABEL_NAMES, *SPLIT_NAMES, *MASK_NAMES)  # As features, such columns would give the answer away.


def plain(name: str) -> str:
    return folded if (folded := name.casefold()).isalnum() else re.sub(r"[\W_]", "", folded)


def id_names(*types: str) -> tuple[str, ...]:
    """What a column with the ids of one of these node types may be called."""
    return tuple(name for kind in types for name in (kind, f"{kind}_id"))


@dataclass(frozen=True)
class RowBatch:
    table: "TableReader"
    columns: MutableMapping[int, pa.Array]  # by position in the table
    place: Callable[[int], str]  # the file, and the line or row, of a row of this batch

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def stacked(self, columns: Sequence[int]) -> pa.Array | None:
        """One column after the other, so that a single call converts them all. None if they differ in type."""
        if isinstance(self.columns, Cells) and (cells := self.columns.stacked(columns)) is not None:
            return cells
        arrays = [self.columns[column] for column in columns]
        return pa.concat_arrays(arrays) if len({array.type for array in arrays}) == 1 else None

    def by_column(self) -> dict[int, pa.Array]:
        """For a batch whose every column will be looked at."""
        if not isinstance(self.columns, Cells) or (cells := self.columns.stacked(list(self.columns))) is None:
            return dict(self.columns)
        rows = len(self)
        return {column: cells.slice(at * rows, rows) for at, column in enumerate(self.columns)}

    def fault(self, row: int, column: int, message: str) -> InputError:
        return InputError(f"{self.place(row)}, {self.table.describe(column)}: {message}")


@dataclass
class Declared:
    """What a typed header says of the columns, besides their names."""

    written: dict[str, int] = field(default_factory=dict)  # the names with their types, which a flag may give too
    roles: dict[str, int] = field(default_factory=dict)  # by the first of the usual names: id, src and dst
    sides: tuple[str, str] | None = None  # the types of an edge's ends, if they differ
    texts: set[int] = field(default_factory=set)  # no numbers, even if they look so
    vectors: set[int] = field(default_factory=set)
    ignored: set[int] = field(default_factory=set)  # unless a flag names them


class TableReader(ABC):
    may_have_header = False  # The first row was taken as data for lack of any sign that it is not.
    count: int | None = None  # of its rows, if the file states it
    delimiter: str | None = None  # if it is text
    decimal: str | None = None  # "point" or "comma", where the user or the format says so

    def __init__(self, path: Path, names: list[str], workspace: Workspace, *, named: bool = True) -> None:
        self.path, self.names, self.named, self._workspace = path, names, named, workspace
        self._indexes: dict[Callable[[str], str], dict[str, list[int]]] = {}
        self._conversions: dict[int, Callable[[RowBatch, int], pa.Array]] = {}
        self.declared = Declared()

    @abstractmethod
    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        """For each piece of the file in turn, the work that parses it, which any thread may do."""

    @abstractmethod
    def _sample(self) -> RowBatch | None: ...

    @cached_property
    def sample(self) -> RowBatch | None:
        """The first rows with every column, the same whatever the memory limit. None if there are no rows."""
        return self._sample()

    def read(self, columns: Iterable[int], convert: Callable[[RowBatch], _Result]) -> Iterator[_Result]:
        """Each batch in order, through `convert`. Threads parse and convert a few batches ahead."""

        def work(parse: Callable[[], RowBatch]) -> list[_Result]:
            batch = parse()
            return [convert(self._converted(batch))] if len(batch) else []

        threads = max(1, min(thread_count(), 16, self._workspace.memory >> 27))
        ahead: deque[Future[list[_Result]]] = deque()
        with (
            ThreadPoolExecutor(threads, "graphmill-parse", initializer=run_serially) as pool,
            progress(f"reading {self.path.name}", None),
        ):
            for parse in self._pieces(sorted(set(columns))):
                ahead.append(pool.submit(work, parse))
                if len(ahead) > threads:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()

    def scan(self, columns: Iterable[int]) -> Iterator[RowBatch]:
        """Each batch as it is written, on this thread, which may be one that `read` started."""
        return filter(len, (parse() for parse in self._pieces(sorted(set(columns)))))

    def convert(self, column: int, conversion: Callable[[RowBatch, int], pa.Array]) -> None:
        """From now on, `read` and `sample` give the column so."""
        if column not in self._conversions and self.sample is not None:
            self.sample.columns[column], self._conversions[column] = conversion(self.sample, column), conversion

    def _converted(self, batch: RowBatch) -> RowBatch:
        for column in (column for column in self._conversions if column in batch.columns):
            batch.columns[column] = self._conversions[column](batch, column)
        return batch

    def describe(self, column: int) -> str:
        return f"column {self.names[column]!r}" if self.named and self.names[column] else f"column {column + 1}"

    def unique_name(self, column: int) -> str:
        """Its position, where it has no name of its own."""
        own = self.names[column]
        return own if own and len(self.columns_called(own)) == 1 else str(column + 1)

    def columns_called(self, name: str, spell: Callable[[str], str] = str) -> Sequence[int]:
        """Those whose name `spell` makes the same. By an index, since every column of a wide table may be asked for."""
        if spell not in self._indexes:
            index: dict[str, list[int]] = {}
            for column, other in enumerate(self.names):
                index.setdefault(spell(other), []).append(column)
            self._indexes[spell] = index
        return self._indexes[spell].get(spell(name), []) if spell(name) else []

    def find(self, name: str) -> int | None:
        """The column that a flag names: exactly, else in another case or spacing, else by position from 1."""
        if name in self.declared.written:
            return self.declared.written[name]
        for spell in (str, str.casefold, plain) if re.search(r"[^\W\d_]", name) else (str,):  # -1 is not 1.
            found = self.columns_called(name, spell)
            if len(found) > 1:
                raise InputError(
                    f"{self.path}: columns {found[0] + 1} and {found[1] + 1} are both called {name!r}. "
                    "Rename one, or give the position of the one you mean."
                )
            if found:
                return found[0]
        return int(name) - 1 if re.fullmatch("[0-9]{1,9}", name) and 1 <= int(name) <= len(self.names) else None

    def require(self, name: str, flag: str) -> int:
        column = self.find(name)
        if column is None:
            positions = f"It has no header row, so give a position from 1 to {len(self.names)}."
            remedy = suggest(name, self.names) if self.named else positions
            raise InputError(f"{self.path}: has no column {name!r}, which {flag} names. {remedy}")
        return column

    def choose(self, name: str | None, flag: str, usual: Sequence[str], taken: Iterable[int | None] = ()) -> int | None:
        """The column that the flag names; without the flag, one with a usual name."""
        if name is not None:
            return self.require(name, flag)
        used = {*taken, *self.declared.ignored}
        if usual and (declared := self.declared.roles.get(usual[0])) is not None and declared not in used:
            return declared
        return next((self.find(name) for name in usual if not used.issuperset(self.columns_called(name, plain))), None)

    def is_row_counter(self, column: int) -> bool:
        """What pandas and R add when they save a table, and what else its header says to pass over."""
        added = re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__|__null_dask_index__", self.names[column])
        return self.named and bool(added or column in self.declared.ignored)
