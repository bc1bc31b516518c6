"""Whether a model suits a graph, and what it reads of each type of node and edge."""

import logging
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from graphmill.ingest.encoding import Encodings, store_encodings
from graphmill.ingest.fields import Number
from graphmill.ingest.moments import evenly
from graphmill.layers.scaling import Scaling
from graphmill.models.gnn.building import takes_option
from graphmill.models.gnn.columns import degrees_at, some_columns
from graphmill.models.gnn.edge_pooling import encoding_of_edges
from graphmill.models.registry import find_model, is_estimator
from graphmill.models.spec import ColumnsSpec, EdgeInputSpec, NodeInputSpec
from graphmill.sampling.edge_columns import plain_times
from graphmill.sampling.neighborhoods import Frontier
from graphmill.settings.gnn import MEAN_MODELS, MODEL_NAMES, RECOMMENDERS, GnnSettings, as_flags
from graphmill.sources.base import SnapshotSource
from graphmill.sources.edge_lists import choose_edge_type, edge_features
from graphmill.sources.edge_rows import is_row_type
from graphmill.sources.sharding import Listing, anywhere, total
from graphmill.store import FEATURES, TIME, WEIGHT, Graph, SparseMatrix
from graphmill.store.database import TERMS, VALUES, database_of
from graphmill.store.times import time_columns, times_of
from graphmill.support.errors import InputError
from graphmill.tasks.examples.link_splits import hold_out
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.examples.visibility import Visibility
from graphmill.training.gnn.defaults import STEP_SETTINGS, choose_scaling

_MOST_NUMBERS = 64
_LATEST_LINKS, _OFTEN_NEW = 0.1, 0.25  # a share of the training links, and one of their ends
_LAYER_OPTIONS = {"input_dropout": 0.0, "norm": None, "residual": False}  # and their values where a module has none

log = logging.getLogger("graphmill")


def own_model_values(given: dict[str, Any]) -> dict[str, Any]:
    """What a model of the user's own fixes of the settings. A flag that it would ignore is refused."""
    if (name := given.get("model", "sage")) in MODEL_NAMES:
        return {}
    kind, estimates = next(filter(None, find_model(name))), is_estimator(name)
    fixed: dict[str, Any] = {
        key: value for key, value in _LAYER_OPTIONS.items() if estimates or not takes_option(kind, key)
    }
    if estimates:
        if unused := sorted(given.keys() & STEP_SETTINGS):
            raise InputError(f"{as_flags({unused[0]: given[unused[0]]})}: --model {name} takes no steps. Leave it out.")
        fixed |= {"epochs": 1, "scaling": "none", "learn_rows": "featureless", "class_weights": "none"}
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise InputError(f"{as_flags({key: given[key]})}: --model {name} has no such option. Leave it out.")
    return fixed


def check_suits(graph: Graph, settings: GnnSettings) -> None:
    model, typed = settings.model, len(graph.edge_sets) > 1 or len(graph.node_sets) > 1
    if model in MEAN_MODELS:
        raise InputError(
            f"--model {model}: classifies nodes of one type, with features and uniform samples. Try gcn or sage."
        )
    if typed and model not in ("node2vec", *RECOMMENDERS) and find_model(model)[1] is None:
        cause = f"has several types of node or edge, and --model {model} takes one"
        nearest = "--model sage --aggregation sum" if model == "gin" else "--model rgcn"
        raise InputError(f"{graph.name}: {cause}. The nearest to it is {nearest}; sage, rgcn, gat and gatv2 all do.")
    if model == "sasrec" and TIME not in graph.edge_sets[choose_edge_type(graph, settings.edge_type)].columns:
        cause = "its links have no times, and sasrec reads them in order"
        raise InputError(f"{graph.name}: {cause}. Import it again with --time, or try --model lightgcn.")
    check_edge_columns(graph, settings)


def check_edge_columns(graph: Graph, settings: GnnSettings) -> None:
    columns = {name for edges in graph.edge_sets.values() for name in edges.columns}
    timed = TIME in columns or any(TIME in nodes.columns for nodes in graph.node_sets.values())
    if (settings.weighted or settings.edge_weights) and WEIGHT not in columns:
        raise InputError(f"{graph.name}: its edges have no weights. Import it again with --weight.")
    if settings.temporal and not timed:
        raise InputError(f"{graph.name}: has no times, which --temporal needs. Import it again with --time.")


def node_inputs(
    source: SnapshotSource, settings: GnnSettings, preset: str | None, visible: Visibility, encodings: Encodings
) -> dict[str, NodeInputSpec]:
    """With a `preset`, each type's scaling is chosen here."""
    graph, inputs, walks = source.graph, {}, settings.model == "node2vec"
    if is_estimator(settings.model):  # It reads the features as they are stored, and learns no rows.
        tables = {name: source.features(name) for name in graph.node_sets}
        return {name: NodeInputSpec(one.local.shape[1] if one else 0, "none", 0) for name, one in tables.items()}
    for name, nodes in graph.node_sets.items():
        if (
            settings.model == "sasrec"
            and name != graph.edge_sets[choose_edge_type(graph, settings.edge_type)].target_type
        ):
            inputs[name] = NodeInputSpec(0, "none", 0)
            continue
        table, encoding = None if walks else source.features(name), encodings.nodes.get(name)
        learns, sparse = (
            (table is None or settings.learn_rows == "all") and settings.learn_rows != "none" and not is_row_type(name),
            bool(table and isinstance(table.local, SparseMatrix)),
        )
        scaling: Scaling = settings.scaling if table else "none"
        if table and preset and not (encoding and encoding.prepared):
            if settings.encode_columns or (sparse and (learns or len(graph.node_sets) > 1)):
                scaling = "standard"  # Rows that sum to 1 are so small that other inputs would drown them.
            else:
                rows = partial(visible.node_rows, graph, name)
                scaling = choose_scaling(table, preset, None, rows, not settings.temporal)
        inputs[name] = NodeInputSpec(table.local.shape[1] if table else 0, scaling, nodes.count * learns, sparse)
    if not walks and (featureless := [name for name, one in inputs.items() if one.rows and not one.features]):
        log.info(f"without features, so each gets a row of an embedding table: {', '.join(featureless)}")
    return inputs


def types_of_new_nodes(links: LinkExamples, seed: int) -> list[str]:
    """Those with features in which links often reach a node that had none. A learned row tells nothing of such a node,
    and in training it would take the features' work from them. The training links alone decide."""
    edges, train, shares = links.edges, links.train, dict[str, list[float]]()
    sides = [(edges.source_type, train.sources), (edges.target_type, train.targets)]
    if not (train.total() and any(FEATURES in links.whole.node_sets[kind].columns for kind, _ in sides)):
        return []
    later = hold_out(train, links.manner, _LATEST_LINKS, seed, either_way=links.one_type)
    for kind, ends in sides if (count := total(train.ranks, np.count_nonzero(later))) else ():
        if FEATURES in links.whole.node_sets[kind].columns:
            seen = np.zeros(links.whole.node_sets[kind].count, bool)
            for nodes in (nodes for other, nodes in sides if other == kind):
                seen[nodes[~later]] = True
            new = np.count_nonzero(~anywhere(train.ranks, seen)[ends[later]])
            shares.setdefault(kind, []).append(total(train.ranks, new) / count)
    return [kind for kind, own in shares.items() if np.mean(own) > _OFTEN_NEW]


def column_inputs(
    source: SnapshotSource, kind: str, settings: GnnSettings, visible: Visibility, stored: Graph
) -> ColumnsSpec:
    """As for scaling, only the rows that training may see decide. `stored` has the import's report."""
    graph, schema = source.graph, database_of(stored).get(kind)
    nodes, rows = graph.node_sets[kind], visible.node_rows(graph, kind)
    moments = None if visible.until is None else plain_times(np.array([visible.until]))
    listing, rows = Listing.of_nodes(graph, kind), rows.astype(np.int32)
    seen = Frontier(own := rows[listing.find(rows)[0]], np.zeros(len(own), np.int32))
    into = [name for name, edges in graph.edge_sets.items() if edges.target_type == kind]
    # A row's references, and an edge's ends, are as many for all.
    varied = listing.anywhere(
        np.array([degrees_at(graph, name, seen, moments, False).max(initial=0) > 2 for name in into], bool)
    )
    spec = ColumnsSpec(degrees=list(compress(into, varied)))
    if table := source.features(kind):
        encoding, width = store_encodings(stored).nodes.get(kind), table.local.shape[1]
        if encoding:
            numbers = [start for start, field in encoding.places() if isinstance(field, Number)]
        else:
            numbers = [] if isinstance(table.local, SparseMatrix) else list(range(width))
        if 0 < len(numbers) <= _MOST_NUMBERS and len(rows):  # More are an embedding, or words.
            read = partial(some_columns, graph, table.local, columns=numbers)
            values = np.sort(listing.computed(evenly(rows, 256), read), 0)
            spec.numbers = [
                at for at, steps in zip(numbers, np.diff(values, axis=0).T, strict=True) if np.count_nonzero(steps) > 1
            ]
    spec.aged = times_of(stored.node_sets.get(kind, nodes)) is not None and bool(time_columns(stored))
    if schema:
        # Against times that are numbers, nobody can tell whether a date is the future.
        comparable = visible.until is None or np.asarray(visible.until).dtype.kind == "M"
        used = {name: one for name, one in schema.columns.items() if name not in schema.unused}
        spec.dates = [VALUES + name for name, one in used.items() if one == "date" and comparable]
        spec.dates = [key for key in spec.dates if key in nodes.columns]
        spec.texts = [TERMS + name for name in used if TERMS + name in nodes.columns]
    return spec


def edge_inputs(featured: Graph, encodings: Encodings) -> dict[str, EdgeInputSpec]:
    inputs = {}
    for name, edges in featured.edge_sets.items():
        encoding, width = encoding_of_edges(encodings, name), edge_features(featured, name).shape[1]
        inputs[name] = EdgeInputSpec(edges.target_type, width, "none" if encoding and encoding.prepared else "standard")
    return inputs
