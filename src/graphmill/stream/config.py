"""A stream's config. docs/stream.md describes each key."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from graphmill.ingest.options import Options, parse_delimiter, parse_encoding
from graphmill.runtime.keyed import AdmissionPolicy
from graphmill.runtime.run_folder import COMPLETION, GRAPHS, RunFolder
from graphmill.stream.clock import DAY, SECOND, Interval
from graphmill.stream.config_file import ConfigFile, Key
from graphmill.stream.ledger import InputSchema, is_stream, read_ledger
from graphmill.support.errors import InputError
from graphmill.support.threads import MAX_THREADS

Length = str | int  # such as 30d, or a number of slices
Seconds = str | Annotated[float, Meta(ge=0, le=1e9)]
Column = str | int  # a name, or a position from 1
Columns = list[Column] | Column
EARLIER = "earlier"  # as `history`: whatever the data has before `start`
WALKS = "node2vec"

_Positive = Annotated[int, Meta(ge=1, le=2**53)]
_Result = TypeVar("_Result")
_OTHER_NAMES = {"executors": "executor"}
_AS_FLAGS: tuple[str, ...] = ("columns", "src", "dst", "id", "label", "time", "node_time", "weight", "unlabelled")
_AS_FLAGS += (
    "delimiter",
    "encoding",
    "decimal",
    "hash_rows",
    "time_format",
    "label_kind",
    "label_separator",
    "edge_id",
)  # These keys of `data` are flags of `graphmill import`.
_OF_EDGES: tuple[str, ...] = ("nodes", "features", "undirected", "src", "dst", "id", "label", "node_time")
_OF_EDGES += ("unlabelled", "label_kind", "feature_columns", "categorical", "one_sided")
# With any of these, the stream keeps rows by table.
_OF_TABLES: tuple[str, ...] = ("schema", "two_sided", "edge_id", "edge_label", "edge_features", "label_separator")
_OF_TABLES += ("labels", "label_time", "label_delay", "graph_id")
_NOT_OF_GRAPHS = "schema", "two_sided", "nodes", "features", "labels", "edge_label", "node_time", "weight"
_CHECKED = {"delimiter": parse_delimiter, "encoding": parse_encoding}
_SLICES_A_BASE = 30  # where a slice is a day or longer
_MOST_SLICES_A_BASE = 1440  # Each commit rewrites the list of versions, and a restart reads every checkpoint since.


class DataConfig(Struct, kw_only=True, frozen=True):
    path: str
    kind: Literal["triples", "edges", "tables"] = "triples"
    schema: str | None = None
    two_sided: bool | str = False  # or the two types' names
    undirected: bool = False
    one_sided: bool = False
    nodes: str | None = None
    features: str | None = None
    labels: str | None = None
    history: str | None = None
    types: str | None = None
    type_prefix: str | None = None
    start: str | int | None = None
    end: str | int | None = None

    ready_marker: str | None = None
    wait: Seconds | None = None
    settle: Seconds = 1.0
    poll: Seconds | None = None
    late: Length = 24
    on_bad_slice: Literal["stop", "set_aside"] = "stop"
    storage_options: dict[str, Any] = {}

    columns: str | None = None
    src: Column | None = None
    dst: Column | None = None
    id: Column | None = None
    label: Columns | None = None
    label_separator: str | None = None
    label_time: Column | None = None
    label_delay: Length | None = None
    graph_id: str | None = None
    edge_id: Column | None = None
    edge_label: Columns | None = None
    edge_features: Columns | None = None
    time: Column | None = None
    node_time: Column | None = None
    weight: Column | None = None
    unlabelled: str | int | None = None
    label_kind: Literal["classes", "numbers"] | None = None
    delimiter: str | None = None
    encoding: str | None = None
    decimal: Literal["point", "comma"] | None = None
    hash_rows: Literal["ids", "comments"] | None = None
    time_format: str | None = None
    header: bool | None = None
    feature_columns: Columns | None = None
    categorical: Columns | None = None

    def options(self) -> Options:
        given: dict[str, Any] = {
            name: ",".join(map(str, value)) if isinstance(value, list) else str(value)
            for name in (*_AS_FLAGS, "edge_label", "edge_features", "feature_columns", "categorical")
            if (value := getattr(self, name)) is not None
        }
        given |= {name: parse(given[name]) for name, parse in _CHECKED.items() if name in given}
        if self.header is not None:
            given["header" if self.header else "no_header"] = ("triples", "edges")
        return Options(**given)


class StoreConfig(Struct, kw_only=True, frozen=True):
    expire_after: Length | None = None


class EmbeddingConfig(Struct, kw_only=True, frozen=True):
    admit_after: Annotated[float, Meta(gt=0, le=1e7)] = 1.0
    decay: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_count: Annotated[float, Meta(ge=0, le=1e7)] = 0.0
    max_age: Length | None = None
    max_rows: _Positive | None = None


class PublishConfig(Struct, kw_only=True, frozen=True):
    base_every: Length | None = None
    keep_bases: _Positive = 3


class GateConfig(Struct, kw_only=True, frozen=True):
    metric: str
    max_drop: Annotated[float, Meta(ge=0)] | None = None  # a share of the recent mean
    limit: float | None = None
    window: Annotated[int, Meta(ge=1, le=10_000)] = 5
    max_held: _Positive | None = None
    better: Literal["higher", "lower"] | None = None


class ConfigSchema(Struct, kw_only=True, frozen=True):
    out: str
    data: DataConfig
    interval: str | int
    executor: Annotated[list[dict[str, Any] | str], Meta(min_length=1, max_length=100)]
    train_thread_num: Annotated[int, Meta(ge=1, le=MAX_THREADS)] | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    deterministic: bool = True
    imports: list[str] = []
    store: StoreConfig = field(default_factory=StoreConfig)
    embedding: EmbeddingConfig = field(default_factory=EmbeddingConfig)
    publish: PublishConfig = field(default_factory=PublishConfig)
    gate: GateConfig | None = None


@dataclass(frozen=True)
class Config:
    """With its paths resolved, its lengths in slices, and its labels as slices' numbers."""

    file: ConfigFile
    written: ConfigSchema
    out: Path
    interval: Interval
    limits: AdmissionPolicy
    base_every: int
    expire_after: int | None
    late: int
    start: int | None
    end: int | None
    wait: float | None
    settle: float
    poll: float | None
    by_table: bool = False  # Its rows keep their tables, columns and own times.
    searches: bool = False  # Its model is one of `graphmill train`.
    run: Path | None = None  # of that command, from which it starts
    label_delay: int = 0

    @property
    def data(self) -> DataConfig:
        return self.written.data

    @property
    def triples(self) -> bool:
        return self.data.kind == "triples"

    def has_numeric_labels(self, reading: InputSchema | None) -> bool:
        """Whether they are measurements, and not classes."""
        kind = self.data.label_kind
        return kind == "numbers" if kind else bool(reading and reading.numeric_labels)

    def locate(self, written: str) -> str:
        """A URL as it is, and a path from the config's folder."""
        return written if "://" in written else str(self.file.path.parent / os.path.expanduser(written))  # noqa: PTH111


def load_config(path: Path, seed: int | None = None) -> Config:
    file = ConfigFile.read(path, _OTHER_NAMES)
    written = file.convert(file.values | ({} if seed is None else {"seed": seed}), ConfigSchema)
    written, searches, run = _with_search(file, written)
    data, embedding = written.data, written.embedding

    def at(key: Key, value: Any, parse: Callable[[Any], _Result]) -> _Result | None:
        try:
            return None if value is None else parse(value)
        except InputError as error:
            raise file.fault(key, str(error).removesuffix(".") + ".") from None

    interval = at(("interval",), written.interval, Interval.parse)
    assert interval
    if "://" in written.out:
        raise file.fault(("out",), "must be a local or mounted folder, where files can be locked and renamed.")
    for name, parse in _CHECKED.items():
        at(("data", name), getattr(data, name), parse)
    _check_together(file, written, searches)
    start, end = (
        None if label is None else interval.required_span(label, file.place(("data", key)))
        for key, label in (("start", data.start), ("end", data.end))
    )
    daily = interval.slices_in("1d") if interval.dated and interval.length < DAY else _SLICES_A_BASE
    return Config(
        file=file,
        written=written,
        out=path.parent / os.path.expanduser(written.out),  # noqa: PTH111
        interval=interval,
        limits=AdmissionPolicy(
            admit_after=embedding.admit_after,
            decay=embedding.decay,
            min_count=embedding.min_count,
            max_age=at(("embedding", "max_age"), embedding.max_age, interval.slices_in),
            max_rows=embedding.max_rows,
        ),
        base_every=at(("publish", "base_every"), written.publish.base_every, interval.slices_in)
        or min(daily, _MOST_SLICES_A_BASE),
        expire_after=at(("store", "expire_after"), written.store.expire_after, interval.slices_in),
        late=at(("data", "late"), data.late or None, interval.slices_in) or 0,
        start=start and interval.index(start.start),
        end=end and interval.index(end.stop - 1),
        wait=at(("data", "wait"), data.wait, _seconds),
        settle=at(("data", "settle"), data.settle, _seconds) or 0.0,
        poll=at(("data", "poll"), data.poll, _seconds),
        by_table=searches and data.kind != "triples",
        searches=searches,
        run=run,
        label_delay=at(("data", "label_delay"), data.label_delay, interval.ticks_in) or 0,
    )


def _with_search(file: ConfigFile, written: ConfigSchema) -> tuple[ConfigSchema, bool, Path | None]:
    """`gnn` is `train` with networks, wherever it has more to learn than a class or a number for one type of node.
    A run to start from tells the kind of data, and its store is the history."""
    data, given = written.data, file.values["data"]
    entries = [{"class": one} if isinstance(one, str) else one for one in written.executor]
    several = isinstance(data.label, list) or "," in str(data.label)
    has_tables = (
        several or data.kind == "tables" or is_schema(data.path) or any(getattr(data, key) for key in _OF_TABLES)
    )
    searching = [
        (at, one)
        for at, one in enumerate(entries)
        if one.get("class") == "train" or (one.get("class") == "gnn" and (has_tables or _needs_more_than_nodes(one)))
    ]
    if len(searching) > 1:
        raise file.fault(("executor", searching[1][0]), "is a second model. Train each in a stream of its own.")
    run, kind = None, data.kind if "kind" in given else "edges" if has_tables else "triples"
    if searching and (path := searching[0][1].get("warm_start")) is not None:
        run = RunFolder(file.path.parent / os.path.expanduser(str(path)))  # noqa: PTH111
        out = file.path.parent / os.path.expanduser(written.out)  # noqa: PTH111
        if is_stream(out) and read_ledger(out).cursor.index is not None:  # The run may be gone by now.
            kind = kind if "kind" in given else read_ledger(out).fixed["data.kind"]
        else:
            record = run.read_record()
            kind = kind if "kind" in given else "triples" if record.task == COMPLETION else "edges"
            if record.task == GRAPHS and data.graph_id is None:
                raise file.fault(("data",), "has whole graphs, as the run does. Name their column with `graph_id`.")
            data = data if data.history else replace(data, history=str(run.open_store(record.store).path))
    elif searching and "kind" not in given:
        own = searching[0][1]
        kind = "edges" if own.keys() & {"task", "for", "target", "decoder"} or own.get("model") == WALKS else kind
    if has_tables and kind != "triples" and not searching and any(one.get("class") == "kge" for one in entries):
        raise file.fault(("executor",), "has `kge`, which takes one set of ids. For these tables, use `train`.")
    searches = bool(searching) or (has_tables and kind != "triples")
    return replace(written, data=replace(data, kind=kind)), searches, run.path if run else None


def _needs_more_than_nodes(entry: dict[str, Any]) -> bool:
    of_links = entry.get("task") in ("link", "edge", "embed") or entry.get("model") == WALKS
    return of_links or bool(entry.keys() & {"warm_start", "decoder"})


def is_schema(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml"))


def _seconds(written: Seconds) -> float:
    if not isinstance(written, str):
        return written
    length = Interval.parse(written)
    return length.length / SECOND if length.dated else length.size


def _check_together(file: ConfigFile, written: ConfigSchema, searches: bool) -> None:
    data, gate = written.data, written.gate
    for key in (*_OF_EDGES, *_OF_TABLES) if data.kind == "triples" else ():
        if getattr(data, key):
            raise file.fault(("data", key), "is for plain edges, and the kind is triples. Add `kind: edges`.")
    for key in ("types", "type_prefix") if data.kind != "triples" or not searches else ():
        if getattr(data, key) is not None:
            raise file.fault(("data", key), "is for triples under the executor `train`. Leave it out.")
    if data.kind != "triples" and data.columns:
        raise file.fault(("data", "columns"), "is for triples. Name the ends of plain edges with `src` and `dst`.")
    for key in ("feature_columns", "categorical") if data.features else ():
        if getattr(data, key):
            raise file.fault(("data", key), "cannot be used beside a file of `features`. Give one or the other.")
    for key in ("nodes", "features", "undirected", "one_sided") if data.two_sided else ():
        if getattr(data, key):
            raise file.fault(("data", key), "is for one type of node. List the tables of both in a `schema`.")
    for key in _NOT_OF_GRAPHS if data.graph_id is not None else ():
        if getattr(data, key):
            raise file.fault(("data", key), "does not apply to whole graphs, whose tables come with each slice.")
    if data.label_time is not None and data.label_delay is not None:
        raise file.fault(("data", "label_delay"), "and `label_time` each say when a label is known. Give one.")
    if data.history == EARLIER and data.start is None:
        raise file.fault(("data", "history"), f"`{EARLIER}` means what lies before `start`. Give a `start`.")
    if written.embedding.min_count and written.embedding.decay == 1:
        raise file.fault(("embedding", "min_count"), "is for counts that fade. Give a `decay` below 1, such as 0.98.")
    if gate and gate.max_drop is None and gate.limit is None:
        raise file.fault(("gate",), "would hold nothing back. Give a `max_drop`, such as 0.2, or a `limit`.")
