"""A data set of the Open Graph Benchmark, as its archive unpacks: raw/ in CSV or binary form, and split/."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from graphmill.ingest.array_files import NamedArrays, edge_ends
from graphmill.ingest.assemble import numbered_edges
from graphmill.ingest.features import check_length, dense_rows
from graphmill.ingest.labels import read_labels
from graphmill.ingest.layouts.bare_csv import read_features, read_integers, read_numbers
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.splits import BY_TIME, RANDOM, SPLITS, GivenSplits, splits_from_arrays
from graphmill.ingest.triples.building import MAX_RELATIONS
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import RELATION
from graphmill.support.errors import InputError, suggest

# The sets to which OGB's loader adds reverse edges. Nothing in their folders says so.
_MIRRORED = re.compile(r"(ogb[nl]-)?(products|proteins|ddi|collab|ppa|ppassoc)(-pyg|-dgl)?")
_SET_OF_SPLIT = {"sales_ranking": "products", "species": "proteins", "throughput": "ppa"}
_RENAMED = {"species": "node_species"}  # by the loader, the first time that it reads ogbn-proteins


def read_ogb(folder: Path, options: Options, workspace: Workspace, name: str | None = None) -> Parts:
    raw = folder / "raw"
    binary = (raw / "data.npz").is_file()
    arrays = _binary_arrays(raw, workspace) if binary else _csv_arrays(raw, workspace)
    places, found = {}, {}
    for key, where, array in arrays:
        places[key], found[key] = where, array[:, 0] if array.shape[1:] == (1,) and key != "edges" else array

    counts = found.pop("num_nodes").reshape(-1)
    if len(counts) != 1 or counts.dtype.kind not in "iu" or counts[0] < 0:
        raise InputError(f"{places['num_nodes']}: lists {len(counts):,} graphs. Import takes the node count of one.")
    count, edges = int(counts[0]), found.pop("edges")
    src, dst = edge_ends(edges, places["edges"]) if binary else edges.T
    if "num_edges" in found and (listed := int(found.pop("num_edges").sum())) != len(src):
        raise InputError(
            f"{places['edges']}: has {len(src):,} edges, and {places['num_edges']} says {listed:,}. Fetch both again."
        )
    for key in found:
        if key.startswith("node_"):
            check_length(len(found[key]), places[key], count, places["num_nodes"])

    columns = {key.removeprefix("edge_"): array for key, array in found.items() if key.startswith("edge_")}
    relations = None
    if "reltype" in columns:
        codes, relations = _relations(columns.pop("reltype"), places["edge_reltype"], workspace)
        columns = {RELATION: codes} | columns
    batches = numbered_edges(src, dst, count, places["edges"], workspace, columns)
    parts = Parts(str(folder), count, batches, relations=relations)
    fill_nodes(parts, {key: (places[key], array) for key, array in found.items() if key.startswith("node_")}, options)
    if scheme := choose_scheme(folder / "split", options.split):
        parts.splits = read_scheme(scheme, count, parts.labels is not None, workspace)
    if parts.splits is None and options.split == BY_TIME:
        parts.times = parts.columns.get("year")
    parts.mirrored = not binary and bool(_MIRRORED.fullmatch(name or _set_name(folder)))
    if parts.mirrored and options.undirected is not False:
        log.info("reverse edges are added, as OGB's loader does for this set; --directed leaves them out")
    return parts


def _relations(numbers: Array, where: str, workspace: Workspace) -> tuple[Array, Array]:
    """Each edge's relation as int32, and the relations' names, which are their numbers."""
    codes, count = workspace.new_array(np.int32), 0
    for _, piece in workspace.pieces(numbers):
        if piece.ndim != 1 or piece.dtype.kind not in "iu" or not 0 <= piece.min() <= piece.max() < MAX_RELATIONS:
            raise InputError(
                f"{where}: should number each edge's relation, from 0 to {MAX_RELATIONS - 1:,}. Fetch it again."
            )
        codes.append(piece)
        count = max(count, int(piece.max()) + 1)
    return codes.finish(), np.arange(count)


def fill_nodes(parts: Parts, found: dict[str, tuple[str, Array]], options: Options) -> None:
    """`found` has each array behind its place, by a key such as node_feat."""
    for key, (where, array) in found.items():
        if key == "node_feat":
            parts.features = dense_rows(array, where)
        elif key == "node_label":
            parts.labels = read_labels(array, where, options)
        else:
            parts.columns[key.removeprefix("node_")] = array


def _binary_arrays(raw: Path, workspace: Workspace) -> Iterator[tuple[str, str, Array]]:
    data = NamedArrays(raw / "data.npz", workspace)
    keys = {"num_nodes_list": "num_nodes", "edge_index": "edges"}
    if "num_edges_list" in data.names:
        keys["num_edges_list"] = "num_edges"
    for name in dict.fromkeys([*keys, *(name for name in data.names if name.startswith(("node_", "edge_")))]):
        array = data[name]
        yield keys.get(name, name), data.where(name), array
    if (raw / "node-label.npz").exists():
        labels = NamedArrays(raw / "node-label.npz", workspace)
        array = labels["node_label"]
        yield "node_label", labels.where("node_label"), array


def _csv_arrays(raw: Path, workspace: Workspace) -> Iterator[tuple[str, str, Array]]:
    for key, stem, width in (
        ("num_nodes", "num-node-list", 1),
        ("num_edges", "num-edge-list", 1),
        ("edges", "edge", 2),
    ):
        path = csv_file(raw, stem)
        if key != "num_edges" or path.exists():
            yield key, str(path), read_integers(path, workspace, width)
    yield from column_files(raw, workspace)


def column_files(raw: Path, workspace: Workspace) -> Iterator[tuple[str, str, Array]]:
    """The key, the place and the rows of each file of node or edge values in a folder."""
    for stem in sorted({path.name.partition(".")[0] for path in raw.glob("*.csv*")}):
        key = _RENAMED.get(stem, stem).replace("-", "_")
        if re.match("(node|edge)_.", key):
            path = csv_file(raw, stem)
            read = read_features if stem.endswith(("-feat", "_weight")) else read_numbers
            array = read(path, workspace)
            if read is read_numbers and stem != "node-label":
                array = _narrowed(array, workspace)
            yield key, str(path), array


def _narrowed(array: Array, workspace: Workspace) -> Array:
    """Integers if all are, as OGB's loader has it."""
    whole = all(((piece == np.floor(piece)) & np.isfinite(piece)).all() for _, piece in workspace.pieces(array))
    result = workspace.new_array(np.int64 if whole else np.float32, array.shape[1:])
    result.append(array)
    return result.finish()


def csv_file(folder: Path, stem: str) -> Path:
    plain = folder / f"{stem}.csv"
    return plain if plain.exists() else folder / f"{stem}.csv.gz"


def _set_name(folder: Path) -> str:
    """From the release note, else the name of the split, else that of the folder."""
    for note in sorted(folder.glob("RELEASE_v*.txt")):
        with note.open("rb") as file:
            if match := re.search(rb"ogb[nl]-\w+", file.read(4096)):
                return match[0].decode()
    known = (name for split, name in _SET_OF_SPLIT.items() if (folder / "split" / split).is_dir())
    return next(known, folder.resolve().name.lower().replace("_", "-"))


def choose_scheme(folder: Path, choice: str | None) -> Path | None:
    schemes = sorted(path.name for path in folder.glob("*") if path.is_dir())
    if choice not in (*schemes, None, RANDOM, BY_TIME):
        raise InputError(f"{folder}: has no split {choice!r}. {suggest(str(choice), [*schemes, RANDOM])}")
    if not schemes or choice not in (*schemes, None):
        return None
    if len(schemes) > 1 and choice is None:
        log.info(f"{folder}: has the splits {', '.join(schemes)}, and the first is taken. --split takes another")
    return folder / (choice or schemes[0])


def read_scheme(scheme: Path, num_nodes: int, labelled: bool, workspace: Workspace) -> GivenSplits | None:
    files = {name: csv_file(scheme, name) for name in SPLITS if csv_file(scheme, name).exists()}
    if any(scheme.glob("*.pt")):
        message = f"{scheme}: its .pt files are pickles, which graphmill never loads."
        if labelled and not files:
            raise InputError(f"{message} Save the split as train.csv, valid.csv and test.csv, or add --split random.")
        remedy = "" if labelled else " The store has the training edges alone, and none of OGB's validation and test."
        log.warning(f"{message} They are left out.{remedy}")
    arrays = {name: read_integers(path, workspace, 1) for name, path in files.items()}
    return splits_from_arrays(arrays, num_nodes, str(scheme)) if arrays else None
