"""`import --dataset`: well-known sets, downloaded once into a cache."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from graphmill.ingest.download import check_zip, discard, download, sha256_of, unpack
from graphmill.ingest.layouts.ogb import read_ogb
from graphmill.ingest.layouts.ogb_typed import is_typed, read_typed_ogb
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.tables.table import plain
from graphmill.ingest.typed import TypedParts
from graphmill.ingest.workspace import Workspace, log
from graphmill.support.errors import InputError, suggest
from graphmill.support.files import sync, write_atomically
from graphmill.support.folders import exclusive

HOME = "https://snap.stanford.edu/ogb/data"
DGL_HOME = "https://data.dgl.ai/dataset"

_TRIPLE_FILES = (
    "train.txt",
    "valid.txt",
    "test.txt",
    "entities.dict",
    "relations.dict",
    "entity2id.txt",
    "relation2id.txt",
)


@dataclass(frozen=True)
class Dataset:
    archive: str  # under `home`, or under a mirror
    sha256: str | None = None
    home: str = HOME


DATASETS = {
    # OGB publishes no digests. This is the one on which several unrelated public projects agree.
    "ogbn-arxiv": Dataset("nodeproppred/arxiv.zip", "49f85c801589ecdcc52cfaca99693aaea7b8af16a9ac3f41dd85a5f3193fe276"),
    "ogbn-products": Dataset("nodeproppred/products.zip"),
    "ogbn-mag": Dataset("nodeproppred/mag.zip"),
    "ogbn-proteins": Dataset("nodeproppred/proteins.zip"),
    "ogbn-papers100M": Dataset("nodeproppred/papers100M-bin.zip"),
    **{f"ogbl-{name}": Dataset(f"linkproppred/{name}.zip") for name in ("biokg", "collab", "ddi", "vessel")},
    "ogbl-citation2": Dataset("linkproppred/citation-v2.zip"),
    "ogbl-ppa": Dataset("linkproppred/ppassoc.zip"),
    "ogbl-wikikg2": Dataset("linkproppred/wikikg-v2.zip"),
    **{name: Dataset(f"{name}.zip", home=DGL_HOME) for name in ("FB15k", "FB15k-237", "wn18", "wn18rr", "Freebase")},
}


def read_dataset(
    name: str, mirror: str | None, sha256: str | None, options: Options, workspace: Workspace
) -> Parts | TypedParts:
    """One of OGB's sets."""
    name = known_name(name)
    folder = workspace.scratch_file().with_name(name)
    archive, digest = _unpacked(
        name, mirror, sha256, folder, lambda path: not {"raw", "split"}.isdisjoint(path.parts[:2])
    )
    raw = next((path for path in [folder / "raw", *sorted(folder.glob("*/raw"))] if path.is_dir()), None)
    if raw is None:
        raise InputError(f"{archive}: has no raw/ folder, so it is not {name}. Delete it, and check --mirror.")
    workspace.report["dataset"] = {"name": name, "sha256": digest}
    if is_typed(raw.parent):
        return read_typed_ogb(raw.parent, options, workspace)
    return read_ogb(raw.parent, options, workspace, name)


def fetch_triples(name: str, folder: Path, mirror: str | None = None, sha256: str | None = None) -> tuple[Path, str]:
    """Unpack one of DGL-KE's sets under the new `folder`. Returns where its files are, and the archive's digest."""
    name = known_name(name)
    archive, digest = _unpacked(name, mirror, sha256, folder, lambda path: path.name in _TRIPLE_FILES)
    train = next(iter([*folder.glob("train.txt"), *sorted(folder.glob("*/train.txt"))]), None)
    if train is None:
        raise InputError(f"{archive}: has no train.txt, so it is not {name}. Delete it, and check --mirror.")
    return train.parent, digest


def known_name(name: str) -> str:
    found = next((known for known in DATASETS if plain(known) == plain(name)), None)
    if found is None:
        raise InputError(f"--dataset {name}: is not a known set. {suggest(name, DATASETS)}")
    return found


def holds_triples(name: str) -> bool:
    return DATASETS[known_name(name)].home == DGL_HOME


def _unpacked(
    name: str, mirror: str | None, sha256: str | None, folder: Path, wanted: Callable[[PurePosixPath], bool]
) -> tuple[Path, str]:
    if sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise InputError(f"--sha256 {sha256}: is not a digest. Give 64 hexadecimal digits, as sha256sum prints them.")
    dataset = DATASETS[name]
    url = f"{_base_url(mirror, dataset.home)}/{dataset.archive}"
    archive = _cache_folder() / name / PurePosixPath(dataset.archive).name
    with exclusive(archive.parent):
        digest = _fetch(url, archive, sha256.lower() if sha256 else dataset.sha256)
        unpack(archive, folder, wanted)
    return archive, digest


def _base_url(mirror: str | None, home: str) -> str:
    url = mirror or os.environ.get("GRAPHMILL_MIRROR") or home
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not re.fullmatch("[!-~]+", url):
        raise InputError(f"the mirror {url!r} is not a web address. Start it with https://; for a folder, use --from.")
    return url.rstrip("/")


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graphmill", "datasets")
    return Path(os.environ.get("GRAPHMILL_DATASETS") or default)


def _fetch(url: str, archive: Path, expected: str | None) -> str:
    """See that a sound copy is at `archive`, and return its digest."""
    record = archive.with_name(archive.name + ".sha256")
    if archive.is_file():
        digest = sha256_of(archive)
        wanted = expected or (record.read_text(errors="replace")[:64] if record.is_file() else None)
        if digest == wanted or (wanted is None and check_zip(archive) is None):
            log.info(f"using the download at {archive}")
            return digest
        log.warning(f"{archive}: does not match its checksum, so it is downloaded again")

    partial = archive.with_name(archive.name + ".partial")
    log.info(f"downloading {url} to {archive.parent}")
    download(url, partial)
    digest = sha256_of(partial)
    fault = (
        f"its SHA-256 is {digest} and should be {expected}" if expected not in (None, digest) else check_zip(partial)
    )
    if fault:
        discard(partial)
        remedy = " If the set was released anew, give its digest with --sha256." if expected else ""
        raise InputError(f"{url}: the download was thrown away, because {fault}. Run the command again.{remedy}")
    if expected is None:
        log.info(f"no digest is known for this set. The archive passes its own checksums, and its SHA-256 is {digest}")
    sync(partial)
    write_atomically(record, f"{digest}  {archive.name}\n".encode())
    partial.replace(archive)
    discard(partial)
    return digest
