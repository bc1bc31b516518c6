"""What `--from` reads: a schema, or a whole graph as another tool lays it out, with its nodes already numbered."""

from pathlib import Path
from typing import Any

from graphmill.ingest.array_files import is_npz
from graphmill.ingest.layouts.named_arrays import read_named_arrays
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.typed import TypedParts
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError


def find_schema(path: Path) -> tuple[Path, dict[str, Any]] | None:
    """A schema file and what it says, if `path` is one or a folder with a schema.yaml."""
    file = path / "schema.yaml" if path.is_dir() else path
    if not (file.is_file() and file.suffix.lower() in (".yaml", ".yml", ".json")):
        return None
    from graphmill.ingest.layouts.metadata import read_metadata

    document = read_metadata(file, as_text=True)
    ours = isinstance(document, dict) and document.keys().isdisjoint({"graph", "graph_topology", "dataset_name"})
    return (file, document) if ours and file.name != "metadata.yaml" else None


def is_layout(path: Path) -> bool:
    """Whether it has the files by which `read_layout` tells a layout or a store."""
    marks = ("schema.yaml", "meta.yaml", "metadata.yaml", "manifest.json", "raw", "*.npy")
    return path.is_dir() and any(any(path.glob(mark)) for mark in marks)


def read_layout(path: Path, options: Options, workspace: Workspace) -> Parts | TypedParts:
    """Tell the layout by its files, and read it. The readers that need PyArrow are loaded only when used."""
    if not path.exists():
        raise InputError(f"{path}: does not exist. Check the path.")
    if (schema := find_schema(path)) is not None:
        from graphmill.ingest.schema import read_schema

        return read_schema(*schema, options, workspace)
    if path.name == "meta.yaml" or ((path / "meta.yaml").is_file() and any(path.glob("*.csv"))):
        from graphmill.ingest.layouts.dgl_csv import read_dgl_csv

        return read_dgl_csv(path / "meta.yaml" if path.is_dir() else path, options, workspace)
    if path.suffix.lower() in (".yaml", ".yml") or (path / "metadata.yaml").is_file():
        from graphmill.ingest.layouts.graphbolt import read_graphbolt

        return read_graphbolt(path / "metadata.yaml" if path.is_dir() else path, options, workspace)
    if (path / "raw").is_dir():
        from graphmill.ingest.layouts.ogb import read_ogb
        from graphmill.ingest.layouts.ogb_typed import is_typed, read_typed_ogb

        return (read_typed_ogb if is_typed(path) else read_ogb)(path, options, workspace)
    if (path / "manifest.json").is_file():
        raise InputError(f"{path}: is a store already. Train on it as it is.")
    if any(path.glob("*.npy")) if path.is_dir() else path.is_file() and is_npz(path):
        return read_named_arrays(path, options, workspace)
    raise InputError(
        f"{path}: is in no layout that --from knows: a schema ends in .yaml, an OGB folder has raw/, "
        "a GraphBolt folder has metadata.yaml, DGL's CSV files have meta.yaml, "
        "a CSC folder has indptr.npy and indices.npy, a .npz file has edges, and a folder of triples has train.txt "
        "or the like. A database is a SQLite or DuckDB file, or a folder of several tables. "
        "For a graph's tables, use --edges and --nodes, or --triples."
    )
