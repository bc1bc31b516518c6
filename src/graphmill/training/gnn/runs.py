"""The model that a run kept, and the graph that it predicts on: its own, or another of the same schema."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from graphmill.ingest.edges import MIRRORED
from graphmill.ingest.encoding import Encoding, Encodings, store_encodings
from graphmill.ingest.recoding import derived, with_encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.models.base import Model
from graphmill.models.building import build_model
from graphmill.models.gnn.base import NeuralModel
from graphmill.models.gnn.encoder_model import TABLE_NAME, EncoderModel
from graphmill.models.registry import find_model
from graphmill.models.spec import UNDIRECTED, ModelSpec
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import AUTO, COMPLETION, GRAPHS, LABELS, RECOMMENDER, RunFolder, RunRecord
from graphmill.sampling.shards import is_sharded
from graphmill.settings.gnn import END, make_settings
from graphmill.sources.base import SnapshotSource
from graphmill.sources.edge_rows import is_row_type
from graphmill.sources.examples import KnownLabels
from graphmill.sources.ids import IdIndex, ids_of, match_rows, read_row_ids, write_row_ids
from graphmill.sources.message_graph import MessageGraph
from graphmill.sources.opening import hold_to_read, open_graph
from graphmill.sources.partition import own_shard
from graphmill.sources.times import dated_types
from graphmill.store import FEATURES, Graph, SparseMatrix
from graphmill.store.columns import names_to_arrow
from graphmill.store.manifest import ENCODING
from graphmill.store.tensors import Arrays, read_tensors, write_tensors
from graphmill.strategies.gnn.sharded_rows import ShardedRows
from graphmill.support.errors import InputError
from graphmill.tasks.examples.as_of import is_column, own_name

_LABELS_FORMAT = "graphmill-labels"

log = logging.getLogger("graphmill")


def load_model(run: str | Path) -> Any:
    """A run's best module, in evaluation mode, or its estimator. It scales its input as training did.

    Of a run that tried several kinds of model, it is the best network.
    """
    folder, record = network_of(RunFolder(Path(run)))
    model = restore_model(record, folder.read_model())
    if isinstance(model, EncoderModel):
        model.module.run = folder, record
    return model.module if isinstance(model, NeuralModel) else model


def restore_model(record: RunRecord, weights: Arrays, without_rows: bool = False) -> Model:
    """`without_rows` is for parts. The embedding tables stay empty, and `fit_to_source` gives each rank its rows of
    them, so only rank 0's `weights` need have those."""
    spec = ModelSpec.of(record)
    model = build_model(spec, make_settings(record.settings), dict.fromkeys(spec.nodes, 0) if without_rows else None)
    model.use_precision(record.precision)
    if without_rows and isinstance(model, EncoderModel):
        weights = dict(weights)
        for name, one in model.named_tables().items():
            one.saved_rows, weights[name] = weights.get(name), one.rows.numpy()
    model.load(weights)
    if isinstance(model, NeuralModel):
        model.module.eval()
    return model


def restore_on_ranks(record: RunRecord, folder: RunFolder, graph: Graph, ranks: Ranks) -> Model:
    """Rank 0 alone reads the run's weights."""
    weights, on_parts = {} if ranks.rank else folder.read_model(), is_sharded(graph)
    shared = {name: array for name, array in weights.items() if not (on_parts and TABLE_NAME.fullmatch(name))}
    return restore_model(record, weights | ranks.broadcast_arrays(shared), without_rows=on_parts)


def network_of(folder: RunFolder) -> tuple[RunFolder, RunRecord]:
    """The run itself, or the best network of a search. That goes by the search's store, which may have moved."""
    if (record := folder.read_record()).task not in (AUTO, RECOMMENDER):
        return folder, read_gnn_record(folder)
    from graphmill.training.auto.files import AutoFolder
    from graphmill.training.links.files import RecommenderFolder

    search = AutoFolder(folder.path) if record.task == AUTO else RecommenderFolder(folder.path)
    own = read_gnn_record(inner := RunFolder(search.best_network()))
    beside = os.path.relpath(folder.path.resolve() / record.store.relative_path, inner.path.resolve())
    own.store = msgspec.structs.replace(record.store, relative_path=beside)
    return inner, own


def read_gnn_record(folder: RunFolder) -> RunRecord:
    record = folder.read_record()
    if record.task == GRAPHS:
        raise InputError(f"{folder.path}: predicts for whole graphs. Use `predict`, or `export` for its network.")
    if record.task in ("kge", COMPLETION):
        folder.read_record("node")  # It says which command to use instead.
    find_model(make_settings(record.settings).model, folder.path)
    return record


def open_for_prediction(
    folder: RunFolder,
    record: RunRecord,
    store: Path | None,
    graph_name: str | None,
    place: Callable[[Graph], Graph] | None = None,
    ranks: Ranks | None = None,
) -> Graph:
    """Unless another is named, the very graph that the run was trained on. Another's features are encoded as those."""
    if store is None and graph_name is None:
        store = folder.open_store(record.store).path
    graph = hold_to_read(open_graph(store, graph_name), ranks)
    return as_trained(record, place(graph) if place else graph, folder)


def as_trained(record: RunRecord, graph: Graph, folder: RunFolder) -> Graph:
    """The graph with its features in the run's encoding. One of another schema is refused."""
    if graph.digest == record.store.digest:
        return with_encodings(graph, Encodings.of(record.model))  # Training may have fitted them on other rows.
    spec, ours, theirs = ModelSpec.of(record), Encodings.of(record.model), store_encodings(graph)
    kinds, is_headless = {name: one for name, one in spec.nodes.items() if not is_row_type(name)}, spec.head == "none"
    if is_headless:
        kinds = {next(iter(graph.node_sets)): spec.nodes[spec.subject]}
        ours.nodes = dict(zip(kinds, ours.nodes.values(), strict=False))
    if kinds.keys() != graph.node_sets.keys():
        raise other_schema(
            folder,
            graph,
            f"has the node types {', '.join(graph.node_sets)}",
            "one" if is_headless else ", ".join(kinds),
        )
    if graph.digest != record.store.digest:
        log.info(f"{graph.name}: is not the store that {folder.path} was trained on, and is taken as one like it")
        _check_directions(record, graph, folder)
    for name, kind in kinds.items():
        if (
            missing := [
                key for key in (*kind.columns.dates, *kind.columns.texts) if key not in graph.node_sets[name].columns
            ]
            if kind.columns
            else []
        ):
            raise other_schema(folder, graph, f"lacks the column {missing[0].partition(':')[2]!r} of {name!r}", "it")
    widths = {name: kind.features for name, kind in kinds.items() if kind.features}
    edge_widths: dict[str, int] = {}
    if record.settings.get("edge_features"):
        edge_widths = {name: one.width for name, one in ours.edges.items() if name in graph.edge_sets}
    if spec.head in ("edge", "link"):
        if (name := spec.subject) not in graph.edge_sets:
            raise other_schema(folder, graph, f"has the edge types {', '.join(graph.edge_sets)}", name)
        edge_widths |= {name: spec.edge_features} if spec.edge_features else {}
    needed = Encodings(
        {name: one for name, one in ours.nodes.items() if name in widths},
        {name: one for name, one in ours.edges.items() if name in edge_widths},
    )
    graph, recorded = with_encodings(graph, needed), ENCODING in record.model
    node_sets, edge_sets = dict(graph.node_sets), dict(graph.edge_sets)
    for name, width in widths.items():
        encodings, kind = (ours.nodes.get(name), theirs.nodes.get(name)), kinds[name]
        nodes = _with_features(node_sets[name], width, *encodings, recorded, f"{graph.name}, {name!r}")
        # A model that centres its columns can do so only in a dense table.
        if kind.scaling == "standard" and not kind.sparse and isinstance(nodes.columns[FEATURES], SparseMatrix):
            nodes.columns[FEATURES] = nodes.columns[FEATURES].dense()
        node_sets[name] = nodes
    for name, width in edge_widths.items():
        encodings = ours.edges.get(name), theirs.edges.get(name)
        edge_sets[name] = _with_features(edge_sets[name], width, *encodings, recorded, f"{graph.name}, {name!r}")
    return derived(graph, node_sets, edge_sets, graph._report)


def with_as_of(folder: RunFolder, record: RunRecord, graph: Graph, text: str) -> RunRecord:
    settings = make_settings(record.settings)
    as_of = own_name(graph, settings.node_type or "", text)
    if as_of == (settings.as_of or END):
        return record
    if record.task not in ("node", "edge") or settings.as_of in (None, END):
        raise InputError(f"{folder.path}: always predicts after all the data. Leave out --as-of.")
    if record.task == "edge" and settings.temporal:
        raise InputError(f"{folder.path}: judges each edge at its own time. Leave out --as-of.")
    if is_column(as_of) and not is_column(settings.as_of):
        raise InputError(f"{folder.path}: was trained at one time. Give --as-of a time, or end.")
    return msgspec.structs.replace(record, settings=record.settings | {"as_of": as_of})


def check_dated(model: Model, graph: Graph, folder: RunFolder) -> None:
    if (undated := set(model.spec.dated) - set(dated_types(graph))) and model.settings.as_of != END:
        raise InputError(
            f"{graph.name}: has no times for {', '.join(sorted(undated))}, by which {folder.path} keeps the future "
            "out. Import it again with --time, or give --as-of end."
        )


def fit_to_source(
    model: Model, source: SnapshotSource, folder: RunFolder, is_own_graph: bool, with_labels: bool = True
) -> None:
    """Refuse a graph whose messages are not the model's.

    Learned rows and the run's known labels go by id, and on parts the rows go to their nodes' ranks.
    """
    spec, graph, ranks = model.spec, source.graph, source.ranks
    if not is_own_graph and spec.head != "none":
        featured = graph.featured.edge_sets if isinstance(graph, MessageGraph) and graph.featured else {}
        widths = {name: edges.columns[FEATURES].shape[1] for name, edges in featured.items()}  # type: ignore[union-attr]
        if missing := [name for name, kind in spec.pooled.items() if widths.get(name) != kind.features]:
            raise other_schema(folder, graph, f"lacks the features of the edges {missing[0]!r}", "them")
        if (types := {name: (one.source_type, one.target_type) for name, one in graph.edge_sets.items()}) != spec.edges:
            raise other_schema(folder, graph, f"passes messages along {', '.join(types)}", ", ".join(spec.edges))
    learned = model.learned if isinstance(model, EncoderModel) else {}
    row_ids = read_row_ids(folder) if learned and not (is_own_graph or ranks.rank) else {}
    for kind, one in learned.items():
        rows: Any = one.saved_rows if one.is_sharded else one.rows.numpy()
        if not is_own_graph:
            earlier = np.empty(graph.node_sets[kind].count, np.int64)
            if row_ids:
                earlier[:] = match_rows(row_ids[kind], ids_of(graph.node_sets[kind]), kind, graph.name)
                if new := np.count_nonzero(earlier < 0):
                    log.info(f"{kind}: {new:,} of {len(earlier):,} ids are new, and get the mean of the learned rows")
            if not source.is_collective:
                ranks.broadcast(earlier)
            rows = None if source.is_collective and ranks.rank else _Renumbered(rows, earlier)
        if source.is_collective:
            shard = own_shard(graph, kind)
            ShardedRows(shard, own := np.empty((len(shard.nodes), one.rows.shape[1]), np.float32)).load(rows)
            one.rows, one.saved_rows, one.is_sharded = torch.from_numpy(own), None, True
        elif not is_own_graph:
            one.rows = torch.from_numpy(rows[:])
    if isinstance(model, EncoderModel) and spec.labelled and with_labels:
        arrays = ranks.broadcast_arrays(
            None if ranks.rank else _known_labels(folder, graph, spec.labelled, is_own_graph)
        )
        model.read_labels(graph, KnownLabels(**arrays) if arrays else None)


class _Renumbered:
    """A table for another graph, whose node i had the row `earlier[i]`. A node that had none, -1, gets the mean row."""

    def __init__(self, table: Array, earlier: Array) -> None:
        self._table, self._earlier, self._mean = table, earlier, table.mean(0, dtype=np.float64)

    def __getitem__(self, nodes: slice) -> Array:
        rows: Array = self._table[np.maximum(self._earlier[nodes], 0)]
        rows[self._earlier[nodes] < 0] = self._mean
        return rows


def write_inputs(folder: RunFolder, graph: Graph, model: Model) -> None:
    """The labels that it reads, and whose those and its learned rows are, so that it can predict on another store."""
    if isinstance(model, EncoderModel):
        kinds = [kind for kind in graph.node_sets if kind in model.learned or kind == model.spec.labelled]
        if kinds:
            write_row_ids(folder, graph, kinds)
        if model.labels:
            write_tensors(folder.path / LABELS, _LABELS_FORMAT, model.labels.arrays(), None)


def _known_labels(folder: RunFolder, graph: Graph, kind: str, is_own_graph: bool) -> Arrays:
    """Those of edges stay behind with their store."""
    arrays = read_tensors(folder.path / LABELS, _LABELS_FORMAT, remedy="Write it again with `train --resume`.")[0]
    if is_own_graph or is_row_type(kind):
        return arrays if is_own_graph else {}
    ids = names_to_arrow(read_row_ids(folder)[kind]).take(arrays["rows"])
    rows = IdIndex(ids_of(graph.node_sets[kind]), kind).find(ids)
    return {name: array[rows >= 0] for name, array in (arrays | {"rows": rows}).items()}


def _check_directions(record: RunRecord, graph: Graph, folder: RunFolder) -> None:
    """Edges that happen to go both ways count as undirected, so only a missing reverse tells of another import."""
    for name in record.model.get(UNDIRECTED, ()):
        if name in graph.edge_sets and not graph.edge_sets[name].undirected:
            raise InputError(
                f"{graph.name}: the edges {name!r} are directed, and {folder.path} was trained on edges that go both "
                "ways. Import it again with --undirected."
            )
    if UNDIRECTED in record.model:
        for name in graph._report.get(MIRRORED, ()):
            if name not in record.model[UNDIRECTED]:
                raise InputError(
                    f"{graph.name}: the edges {name!r} were given their reverses, and {folder.path} was trained on "
                    "directed ones. Import it again without --undirected."
                )


def other_schema(folder: RunFolder, graph: Graph, has: str, trained: str) -> InputError:
    return InputError(
        f"{graph.name}: {has}, and {folder.path} was trained on {trained}. Import it as that run's store was."
    )


def _with_features(
    part: Any, width: int, ours: Encoding | None, theirs: Encoding | None, recorded: bool, where: str
) -> Any:
    """`part` is a set of nodes or of edges. A run of release 0.1 may not have `recorded` that it had a table."""
    table = part.columns.get(FEATURES)
    if table is not None and theirs and not (ours or recorded or theirs.prepared):
        table = _in_table_order(table, theirs, where)
    elif table is not None and bool(ours) != bool(theirs):
        sources = "a table's columns", "an array"
        raise InputError(
            f"{where}: its features came from {sources[not theirs]} and the run's from {sources[not ours]}, so they "
            "cannot be matched by name. Import it as the run's store was."
        )
    found = 0 if table is None else table.shape[1] if isinstance(table, SparseMatrix) else int(np.prod(table.shape[1:]))
    if found != width:
        remedy = "Import it again with --encoding-from RUN." if ours else "Import the same ones."
        raise InputError(f"{where}: has {found} features, and the run was trained on {width}. {remedy}")
    return replace(part, columns=part.columns | {FEATURES: table})


def _in_table_order(table: Any, encoding: Encoding, where: str) -> Any:
    if not encoding.order:
        return table
    places = sorted(encoding.places(), key=lambda place: encoding.order[place[0]])
    return Encoding([field for _, field in places]).translate(table, encoding, where)
