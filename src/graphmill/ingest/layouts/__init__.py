"""Whole graphs as other tools lay them out. Their nodes are already numbered."""

from pathlib import Path

from graphmill.ingest.array_files import is_npz
from graphmill.ingest.assemble import Parts
from graphmill.ingest.layouts.named_arrays import read_named_arrays
from graphmill.ingest.options import Options
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError


def read_layout(path: Path, options: Options, workspace: Workspace) -> Parts:
    """Tell the layout by its files, and read it. The readers that need PyArrow are loaded only when used."""
    if not path.exists():
        raise InputError(f"{path}: does not exist. Check the path.")
    if path.suffix.lower() in (".yaml", ".yml") or (path / "metadata.yaml").is_file():
        from graphmill.ingest.layouts.graphbolt import read_graphbolt

        return read_graphbolt(path / "metadata.yaml" if path.is_dir() else path, options, workspace)
    if (path / "raw").is_dir():
        from graphmill.ingest.layouts.ogb import read_ogb

        return read_ogb(path, options, workspace)
    if (path / "manifest.json").is_file():
        raise InputError(f"{path}: is a store already. Train on it as it is.")
    if any(path.glob("*.npy")) if path.is_dir() else path.is_file() and is_npz(path):
        return read_named_arrays(path, options, workspace)
    raise InputError(
        f"{path}: is in no layout that --from knows: an OGB folder has raw/, a GraphBolt folder has metadata.yaml, "
        "a CSC folder has indptr.npy and indices.npy, a .npz file has edges, and a folder of triples has train.txt "
        "or the like. For tables, use --edges and --nodes, or --triples."
    )
