"""Opening and verifying a store."""

from pathlib import Path

from graphmill.store.arrays import map_array, verify_array
from graphmill.store.columns import Categories, Column, Names, SparseMatrix, Text
from graphmill.store.graph import Graph, imported
from graphmill.store.manifest import MANIFEST, REIMPORT, ColumnEntry, EdgeListEntry, Manifest, read_manifest
from graphmill.store.on_disk import under_budget
from graphmill.store.packed import STORED_AS, PackedMatrix
from graphmill.store.sets import EdgeList, EdgeSet, NodeSet
from graphmill.support.errors import InputError
from graphmill.support.files import allow_open_files
from graphmill.support.memory import as_bytes
from graphmill.support.progress import progress


def open_store(
    path: str | Path, *, memory: int | str | None = None, cache: int | str | None = None, direct_io: bool | None = None
) -> Graph:
    """Map a store into memory, in a time that does not depend on its size. Its arrays are read-only.

    The segments of a stream's store are instead merged in memory, as they are at this moment.

    Args:
        memory: A limit on the whole process, such as "2G". Features that do not fit stay on disk.
        cache: How much of that holds their most often sampled rows.
        direct_io: Whether they are read past the system's page cache. By default, if they are too large for it.
    """
    path, limit = Path(path), as_bytes(memory)
    if limit:
        return under_budget(open_store(path), limit, as_bytes(cache), direct_io)
    if memory is not None or cache is not None or direct_io:
        raise InputError("features stay on disk only under a limit. Give memory=, such as '2G'.")
    manifest = read_manifest(path)
    try:
        return _map_graph(path, manifest)
    except InputError:
        # An import may have replaced the store, and removed these files, since the manifest was read.
        if read_manifest(path) == manifest:
            raise
        return open_store(path)


def verify_store(path: Path) -> None:
    """Read every file of the store, and name those that are missing, truncated or altered."""
    manifest = read_manifest(path)
    if manifest.appended:
        from graphmill.store.appended import verify_appended

        return verify_appended(path, manifest)
    files = [(path / part.folder, entry) for part in manifest.segments for entry in part.files()]
    faults = []
    with progress("verifying", len(files)) as advance:
        for folder, entry in files:
            try:
                verify_array(folder, entry)
            except InputError as fault:
                faults.append(str(fault))
            advance()
    if faults:
        raise InputError("\n".join(faults))
    return None


def _map_graph(path: Path, manifest: Manifest) -> Graph:
    if manifest.appended:
        from graphmill.store.appended import merged_graph

        return merged_graph(path, manifest)
    if len(manifest.segments) != 1:
        raise InputError(f"{path / MANIFEST}: has appended segments, which this graphmill cannot read. Upgrade it.")
    segment = manifest.segments[0]
    folder = path / segment.folder
    allow_open_files(4 * sum(1 for _ in segment.files()))  # Each map keeps one, and a store may be opened again.
    node_sets = {
        name: NodeSet(
            nodes.count,
            _map_names(folder, nodes.ids) if nodes.ids else None,
            {key: _map_column(folder, column) for key, column in nodes.columns.items()},
            {key: map_array(folder, split) for key, split in nodes.splits.items()},
        )
        for name, nodes in segment.nodes.items()
    }
    edge_sets = {}
    for name, edges in segment.edges.items():
        kind = manifest.edge_types[name]
        columns = {key: _map_column(folder, column) for key, column in edges.columns.items()}
        offsets, sources = map_array(folder, edges.offsets), map_array(folder, edges.sources)
        held_out = {key: _map_edge_list(folder, held) for key, held in edges.held_out.items()}
        edge_sets[name] = EdgeSet(
            offsets, sources, columns, kind.source_type, kind.target_type, kind.undirected, held_out
        )
    return imported(Graph(node_sets, edge_sets, path, manifest.digest()), manifest.report)


def _map_edge_list(folder: Path, entry: EdgeListEntry) -> EdgeList:
    columns = {key: _map_column(folder, column) for key, column in entry.columns.items()}
    return EdgeList(map_array(folder, entry.sources), map_array(folder, entry.targets), columns)


def _map_names(folder: Path, entry: ColumnEntry) -> Names:
    arrays = {name: map_array(folder, array) for name, array in entry.arrays.items()}
    return Text(**arrays) if entry.kind == "text" else arrays["values"]


def _map_packed(folder: Path, entry: ColumnEntry) -> PackedMatrix:
    """The kernels trust these types and shapes."""
    assert entry.element
    arrays = {key: map_array(folder, array) for key, array in entry.arrays.items()}
    shape = arrays["values"].shape if "values" in arrays else ()
    expected: dict[str, object] = {"values": (STORED_AS[entry.element], shape)}
    expected |= dict.fromkeys(("shift", "step") if entry.element == "int8" else (), ("f4", shape[1:]))
    if len(shape) != 2 or {key: (array.dtype, array.shape) for key, array in arrays.items()} != expected:
        raise InputError(f"{folder.parent / MANIFEST}: is damaged: its arrays are not {entry.element} rows. {REIMPORT}")
    return PackedMatrix(arrays["values"], entry.element, arrays.get("shift"), arrays.get("step"))


def _map_column(folder: Path, entry: ColumnEntry) -> Column:
    if entry.element:
        return _map_packed(folder, entry)
    if entry.names:
        return Categories(map_array(folder, entry.arrays["codes"]), _map_names(folder, entry.names))
    if entry.width is not None:
        return SparseMatrix(**{key: map_array(folder, array) for key, array in entry.arrays.items()}, width=entry.width)
    return _map_names(folder, entry)
