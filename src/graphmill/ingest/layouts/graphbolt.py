"""GraphBolt's OnDiskDataset: metadata.yaml, and the CSV and .npy files that it names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from graphmill.ingest.array_files import FEATURE_NAMES, load_npy
from graphmill.ingest.assemble import node_numbers, numbered_edges
from graphmill.ingest.features import check_length, dense_rows
from graphmill.ingest.labels import read_labels, spread_labels
from graphmill.ingest.layouts.bare_csv import read_integers
from graphmill.ingest.layouts.metadata import read_metadata
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.splits import BY_TIME, RANDOM, SPLITS, splits_from_arrays
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.typed import Relation, TypedParts, check_types
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import RELATION, EdgeList, Text
from graphmill.support.errors import InputError, suggest


class _File(Struct, kw_only=True):
    format: Literal["csv", "numpy", "torch"]
    path: str
    name: str | None = None
    type: str | None = None
    domain: Literal["node", "edge", "graph"] | None = None


class _Nodes(Struct):
    num: Annotated[int, Meta(ge=0)]
    type: str | None = None


class _Graph(Struct):
    nodes: list[_Nodes]
    edges: list[_File]
    feature_data: list[_File] | None = None


class _Set(Struct):
    data: list[_File]
    type: str | None = None


class _Task(Struct):
    name: Any = None
    train_set: list[_Set] | None = None
    validation_set: list[_Set] | None = None
    test_set: list[_Set] | None = None


class _Metadata(Struct):
    graph: _Graph
    feature_data: list[_File] | None = None
    tasks: list[_Task] | None = None


def read_graphbolt(path: Path, options: Options, workspace: Workspace) -> Parts | TypedParts:
    metadata = _read_metadata(path)
    graph, root = metadata.graph, path.parent
    attached = [*(graph.feature_data or ()), *(metadata.feature_data or ())]
    if len(graph.nodes) != 1:
        return _read_typed(path, metadata, attached, options, workspace)
    count = graph.nodes[0].num
    relations = sorted(graph.edges, key=lambda edges: edges.type or "")
    edge_files = [file for file in attached if file.domain == "edge"]
    parts = Parts(str(path), count, _edges(root, relations, edge_files, count, workspace))
    if len(relations) > 1:
        if options.duplicates == "merge":
            raise InputError(f"{path}: has several edge types, which --duplicates merge would mix. Leave it out.")
        parts.relations = Text.of(edges.type or "" for edges in relations)
        log.info(f"{path}: its {len(relations)} edge types become one, with the column {RELATION!r}")
    _read_columns(path, [file for file in attached if file.domain == "node"], parts, options)
    task = _read_task(path, metadata.tasks or [], {None: parts}, options)
    if task and len(relations) == 1:
        parts.held_out = _link_sets(root, task, None, (count, count))
    elif task:
        log.warning(f"{path}: its sets of links are left out, for the edge types have become one")
    return parts


def _read_typed(
    path: Path, metadata: _Metadata, attached: list[_File], options: Options, workspace: Workspace
) -> TypedParts:
    counts = {nodes.type or "": nodes.num for nodes in metadata.graph.nodes}
    names = [(edges.type or "").split(":") for edges in metadata.graph.edges]
    if len(counts) != len(metadata.graph.nodes) or "" in counts or any(len(name) != 3 for name in names):
        raise InputError(
            f"{path}, graph: lists {len(metadata.graph.nodes)} node types, so each needs a 'type' of its own, and "
            "each list of edges one such as user:likes:item. Add them."
        )
    triplets = [(name[0], name[1], name[2]) for name in names]
    check_types(str(path), counts, triplets)
    known = {"node": list(counts), "edge": [":".join(name) for name in names]}
    for file in attached:
        if file.domain in known and file.type not in known[file.domain]:
            remedy = suggest(str(file.type), known[file.domain])
            raise InputError(
                f"{path}: the feature {file.name!r} has the type {file.type!r}, which is not known. {remedy}"
            )
    parts = TypedParts(str(path), {name: Parts(f"{path}, type {name!r}", n, ()) for name, n in counts.items()}, [])
    for name, nodes in parts.nodes.items():
        _read_columns(path, [file for file in attached if file.domain == "node" and file.type == name], nodes, options)
    for edges, (source, relation, target) in zip(metadata.graph.edges, triplets, strict=True):
        files = [file for file in attached if file.domain == "edge" and file.type == edges.type]
        batches = _edges(path.parent, [edges], files, (counts[source], counts[target]), workspace)
        parts.relations.append(Relation(source, relation, target, batches, options))
    if task := _read_task(path, metadata.tasks or [], dict(parts.nodes.items()), options):
        for one in parts.relations:
            one.held_out = _link_sets(path.parent, task, one.name, (counts[one.source], counts[one.target]))
    return parts


def _read_columns(path: Path, attached: list[_File], parts: Parts, options: Options) -> None:
    root, count, files = path.parent, parts.num_nodes, {str(file.name): file for file in attached}
    for name, file in files.items():
        parts.columns[name] = _column(_load(root, file))
        check_length(len(parts.columns[name]), str(root / file.path), count, str(path))
    if name := next((name for name in ("label", "labels") if name in files), ""):
        parts.labels = read_labels(parts.columns.pop(name), str(root / files[name].path), options)
    matrices = [name for name, column in parts.columns.items() if column.ndim == 2]
    if name := next((name for name in (*FEATURE_NAMES, *matrices) if name in parts.columns), ""):
        parts.features = dense_rows(parts.columns.pop(name), str(root / files[name].path))
        if parts.columns:
            log.info(f"{path}: {name!r} are the features; {', '.join(map(repr, parts.columns))} are stored beside them")


def _read_metadata(path: Path) -> _Metadata:
    document = read_metadata(path)
    try:
        if isinstance(document, dict) and "graph_topology" in document and "graph" not in document:
            raise InputError(
                f"{path}: describes a preprocessed graph, which is a pickle, and graphmill never loads those. "
                "Import the original folder, the one above 'preprocessed'."
            )
        return msgspec.convert(document, _Metadata, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: is not GraphBolt's metadata: {error}. Correct that entry.") from error


def _load(root: Path, file: _File) -> Array:
    if file.format != "numpy":
        cause = "is in torch's format, a pickle, which graphmill never loads" if file.format == "torch" else "is CSV"
        raise InputError(f"{root / file.path}: {cause}. Save it with numpy.save, and write 'format: numpy'.")
    array = load_npy(root / file.path)
    if not array.ndim:
        raise InputError(f"{root / file.path}: holds one value and no rows. Save an array.")
    return array


def _column(array: Array) -> Array:
    return array[:, 0] if array.shape[1:] == (1,) else array


def _edges(
    root: Path, relations: list[_File], files: list[_File], num_nodes: int | tuple[int, int], workspace: Workspace
) -> Iterator[EdgeBatch]:
    attached = [
        {str(file.name): _column(_load(root, file)) for file in files if len(relations) == 1 or file.type == edges.type}
        for edges in relations
    ]
    shared = []
    for name in dict.fromkeys(name for columns in attached for name in columns):
        if len({(c[name].dtype, c[name].shape[1:]) if name in c else None for c in attached}) == 1:
            shared.append(name)
        else:
            log.warning(f"{root}: the edge feature {name!r} is left out, for not every edge type has it in one form")
    for number, (edges, columns) in enumerate(zip(relations, attached, strict=True)):
        path = root / edges.path
        ends = read_integers(path, workspace, 2).T if edges.format == "csv" else _load(root, edges)
        if ends.ndim != 2 or len(ends) != 2:
            raise InputError(f"{path}: has shape {ends.shape}. GraphBolt's edges are [2, edges]: save the transpose.")
        kept = {name: columns[name] for name in shared}
        for batch in numbered_edges(ends[0], ends[1], num_nodes, str(path), workspace, kept):
            if len(relations) > 1:
                batch = EdgeBatch(
                    batch.src, batch.dst, {RELATION: np.full(len(batch), number, np.int32)} | batch.columns
                )
            yield batch


def _read_task(path: Path, tasks: list[_Task], types: dict[str | None, Parts], options: Options) -> _Task | None:
    """The splits and labels of the first task on nodes, or of the one that --split names. None is any type.

    Where there is none on nodes, the first task is returned, for its links.
    """
    rule = options.split in (RANDOM, BY_TIME)
    if options.split is not None and not rule:
        names = [task.name for task in tasks if isinstance(task.name, str)]
        tasks = [task for task in tasks if task.name == options.split]
        if not tasks:
            raise InputError(f"{path}: has no task {options.split!r}. {suggest(options.split, [*names, RANDOM])}")
    for task in tasks:
        found = {kind: sets for kind in types if (sets := _node_sets(path.parent, task, kind))}
        for kind, sets in found.items():
            _apply_sets(path, sets, types[kind], rule, options)
        if found:
            return None
    return tasks[0] if tasks and not rule else None


def _apply_sets(
    path: Path, sets: dict[str, tuple[Array, Array | None]], parts: Parts, rule: bool, options: Options
) -> None:
    splits = splits_from_arrays({name: seeds for name, (seeds, _) in sets.items()}, parts.num_nodes, str(path))
    parts.splits = None if rule else splits
    labelled = [(seeds, labels) for seeds, labels in sets.values() if labels is not None and len(seeds)]
    if labelled:
        if len({labels.shape[1:] for _, labels in labelled}) > 1:
            raise InputError(f"{path}: the labels of its sets differ in shape. Save them all in one form.")
        seeds, labels = map(np.concatenate, zip(*labelled, strict=True))
        parts.labels = spread_labels(read_labels(labels, f"{path}, labels", options), seeds, parts.num_nodes)


def _node_sets(root: Path, task: _Task, kind: str | None) -> dict[str, tuple[Array, Array | None]]:
    """Seeds and labels by split. Empty for a task on links."""
    result = {}
    for name, sets in zip(SPLITS, (task.train_set, task.validation_set, task.test_set), strict=True):
        own = [one for one in sets or () if kind in (None, one.type)]
        if not own:
            continue
        files = {file.name: file for file in own[0].data}
        file = files.get("seeds") or files.get("seed_nodes")  # The name changed in DGL 2.2.
        seeds = _column(_load(root, file)) if file else None
        if seeds is None or seeds.ndim != 1:
            return {}
        labels = _column(_load(root, files["labels"])) if "labels" in files else None
        if labels is not None:
            check_length(len(labels), str(root / files["labels"].path), len(seeds), f"the {name} set")
        result[name] = seeds, labels
    return result


def _link_sets(root: Path, task: _Task, kind: str | None, counts: tuple[int, int]) -> dict[str, EdgeList]:
    """The true links of validation and test. Fixed negatives are left out, and the graph's own edges train."""
    result = {}
    for name, sets in zip(SPLITS[1:], (task.validation_set, task.test_set), strict=True):
        files = next(({file.name: file for file in one.data} for one in sets or () if kind in (None, one.type)), {})
        if not (file := files.get("seeds") or files.get("node_pairs")):
            continue
        where = str(root / file.path)
        if file.format != "numpy" or (pairs := _load(root, file)).shape[1:] != (2,):
            log.warning(f"{where}: is left out, for it is no .npy array of the shape [links, 2]")
            continue
        src, dst = (node_numbers(pairs[:, end], counts[end], where) for end in (0, 1))
        if "labels" in files:
            labels = _column(_load(root, files["labels"]))
            check_length(len(labels), str(root / files["labels"].path), len(pairs), f"the {name} set")
            if labels.ndim != 1 or not np.isin(labels, (0, 1)).all():
                log.warning(f"{where}: is left out, for its labels do not say which pairs are links")
                continue
            src, dst = src[labels == 1], dst[labels == 1]
        result[name] = EdgeList(src, dst)
    return result
