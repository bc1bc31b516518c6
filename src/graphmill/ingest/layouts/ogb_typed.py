"""An OGB data set with several types of node or edge, such as ogbn-mag, in CSV or binary form."""

import csv
import zipfile
from collections.abc import Iterator
from pathlib import Path

from graphmill.ingest.array_files import NamedArrays, edge_ends, require_file
from graphmill.ingest.assemble import numbered_edges
from graphmill.ingest.features import check_length
from graphmill.ingest.layouts.bare_csv import read_integers
from graphmill.ingest.layouts.ogb import choose_scheme, column_files, csv_file, fill_nodes, read_scheme
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.splits import BY_TIME
from graphmill.ingest.tables.streams import decode, read_lines
from graphmill.ingest.typed import Relation, TypedParts, check_types
from graphmill.ingest.workspace import Array, Workspace
from graphmill.support.errors import InputError

_BETWEEN = "___"
_MAX_LIST_BYTES = 1 << 20


def is_typed(folder: Path) -> bool:
    return any((folder / "raw").glob("triplet-type-list.csv*")) or (folder / "raw" / "edge_index_dict.npz").exists()


def read_typed_ogb(folder: Path, options: Options, workspace: Workspace) -> TypedParts:
    raw = folder / "raw"
    binary = (raw / "edge_index_dict.npz").exists()
    counts, triplets = _binary_outline(raw, workspace) if binary else _csv_outline(raw)
    check_types(str(raw), counts, triplets)
    parts, scheme = TypedParts(str(folder), {}, []), choose_scheme(folder / "split", options.split)
    for name, count in counts.items():
        found = dict(_binary_columns(raw, "node", name, workspace) if binary else _csv_nodes(raw, name, workspace))
        for where, array in found.values():
            check_length(len(array), where, count, f"the type {name!r}")
        nodes = parts.nodes[name] = Parts(f"{folder}, type {name!r}", count, ())
        fill_nodes(nodes, found, options)
        if scheme and (nodes.labels is not None or (scheme / name).is_dir()):
            own = scheme / name if (scheme / name).is_dir() else scheme
            nodes.splits = read_scheme(own, count, nodes.labels is not None, workspace)
        if nodes.splits is None and options.split == BY_TIME:
            nodes.times = nodes.columns.get("year")
    for source, relation, target in triplets:
        key = _BETWEEN.join((source, relation, target))
        found = dict(
            _binary_columns(raw, "edge", key, workspace) if binary else _csv_edges(raw / "relations" / key, workspace)
        )
        where, ends = found.pop("edge_index_dict")
        src, dst = edge_ends(ends, where) if binary else ends.T
        found.pop("edge_reltype", None)  # It numbers the relation, which the type already says.
        columns = {name.removeprefix("edge_"): _flat(array) for name, (_, array) in found.items()}
        edges = numbered_edges(src, dst, (counts[source], counts[target]), where, workspace, columns)
        parts.relations.append(Relation(source, relation, target, edges, options))
    return parts


def _flat(array: Array) -> Array:
    return array[:, 0] if array.shape[1:] == (1,) else array


def _rows(path: Path) -> list[list[str]]:
    require_file(path)
    text = b""
    for block in read_lines(path, None, _MAX_LIST_BYTES):
        if len(text := text + block) > _MAX_LIST_BYTES:
            raise InputError(f"{path}: is too large for a list of types. Fetch it again.")
    return [[cell.strip() for cell in row] for row in csv.reader(decode(text, path, 1).splitlines()) if any(row)]


def _csv_outline(raw: Path) -> tuple[dict[str, int], list[tuple[str, str, str]]]:
    rows = _rows(path := csv_file(raw, "num-node-dict"))
    if len(rows) != 2 or len(set(rows[0])) != len(rows[1]) or not all(c.isdecimal() and len(c) < 19 for c in rows[1]):
        raise InputError(f"{path}: should be a row of node types and one row of their counts. Fetch it again.")
    triplets = _rows(path := csv_file(raw, "triplet-type-list"))
    if any(len(row) != 3 for row in triplets):
        raise InputError(
            f"{path}: should have a source type, a relation and a target type in each row. Fetch it again."
        )
    return dict(zip(rows[0], map(int, rows[1]), strict=False)), [(row[0], row[1], row[2]) for row in triplets]


def _csv_nodes(raw: Path, name: str, workspace: Workspace) -> Iterator[tuple[str, tuple[str, Array]]]:
    for folder in (raw / "node-feat" / name, raw / "node-label" / name):
        yield from ((key, (where, _flat(array))) for key, where, array in column_files(folder, workspace))


def _csv_edges(folder: Path, workspace: Workspace) -> Iterator[tuple[str, tuple[str, Array]]]:
    path, listing = csv_file(folder, "edge"), csv_file(folder, "num-edge-list")
    ends = read_integers(path, workspace, 2)
    if listing.exists() and (listed := int(read_integers(listing, workspace, 1).sum())) != len(ends):
        raise InputError(f"{path}: has {len(ends):,} edges, and {listing} says {listed:,}. Fetch both again.")
    yield "edge_index_dict", (str(path), ends)
    yield from ((key, (where, array)) for key, where, array in column_files(folder, workspace))


def _binary_outline(raw: Path, workspace: Workspace) -> tuple[dict[str, int], list[tuple[str, str, str]]]:
    arrays, counts = NamedArrays(raw / "num_nodes_dict.npz", workspace), {}
    for name in _spelled(arrays):
        count = arrays[name.casefold()].reshape(-1)
        if len(count) != 1 or count.dtype.kind not in "iu" or count[0] < 0:
            raise InputError(f"{arrays.where(name)}: lists {len(count):,} graphs. Import takes the node count of one.")
        counts[name] = int(count[0])
    keys = [key.split(_BETWEEN) for key in _spelled(NamedArrays(raw / "edge_index_dict.npz", workspace))]
    if any(len(key) != 3 for key in keys):
        raise InputError(
            f"{raw / 'edge_index_dict.npz'}: its arrays should be called SOURCE___RELATION___TARGET. Fetch it again."
        )
    return counts, [(key[0], key[1], key[2]) for key in keys]


def _spelled(arrays: NamedArrays) -> list[str]:
    """Their names, in the case in which they were saved."""
    with zipfile.ZipFile(arrays.path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _binary_columns(raw: Path, domain: str, key: str, workspace: Workspace) -> Iterator[tuple[str, tuple[str, Array]]]:
    for path in sorted(raw.glob(f"{domain}[-_]*.npz")):
        arrays, name = NamedArrays(path, workspace), path.stem.replace("-", "_")
        if key.casefold() in arrays.names:
            array = arrays[key.casefold()]
            name = name if name == "edge_index_dict" else name.removesuffix("_dict")
            yield name, (arrays.where(key), _flat(array) if domain == "node" else array)
