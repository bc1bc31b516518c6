"""`share`: copying a store into shared memory, and holding it there."""

import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from msgspec import Struct

from graphmill.store.arrays import map_array
from graphmill.store.manifest import MANIFEST, read_manifest, write_manifest
from graphmill.store.reader import open_store, verify_store
from graphmill.store.sharing.folders import NO_ROOM, check_name, check_room, out_of_room, owning
from graphmill.store.summary import store_bytes
from graphmill.support.documents import write_document
from graphmill.support.errors import InputError
from graphmill.support.progress import progress

FORMAT, VERSION = "graphmill-share", 1
NOTICE, STORE = "share.json", "store"
_PIECE_BYTES = 8 << 20


class ShareManifest(Struct):
    """share.json. It is written last, so a folder that has it is ready."""

    name: str
    store: str  # where the graph came from
    digest: str
    nodes: int
    edges: int
    bytes: int
    pid: int
    workspace: str  # The folder of the workers' arrays and barriers. Each sharing of a name has another.


@contextmanager
def share(store: Path, name: str) -> Iterator[ShareManifest]:
    """Hold a copy of the store under `name` for the length of the block."""
    check_name(name, "a shared graph")
    if read_manifest(store).appended:
        raise InputError(
            f"{store}: is a stream's store, which keeps changing. Share a copy of it as it is now: "
            "graphmill.open(store).save(copy)."
        )
    open_store(store)
    with owning(name) as folder:
        size, what = store_bytes(store), f"{store}: sharing it"
        files = sum(1 for segment in read_manifest(store).segments for _ in segment.files())
        check_room(size + mmap.PAGESIZE * (files + 3), what)  # Each file takes whole pages.
        try:
            _copy(store, folder / STORE, size)
        except OSError as error:  # Another program may have taken the room since.
            if error.errno in NO_ROOM:
                raise out_of_room(size, what) from error
            raise
        try:
            verify_store(folder / STORE)
        except InputError:
            verify_store(store)  # So that the message names the user's file.
            raise
        maps = _map_every_page(folder / STORE)
        graph, workspace = open_store(folder / STORE), f"workers-{secrets.token_hex(6)}"
        (folder / workspace).mkdir()
        assert graph.digest
        notice = ShareManifest(
            name, str(store.resolve()), graph.digest, graph.num_nodes, graph.num_edges, size, os.getpid(), workspace
        )
        write_document(folder / NOTICE, notice, FORMAT, VERSION)
        yield notice
        del maps


def _copy(store: Path, copy: Path, size: int) -> None:
    """Whatever files the manifest names. They are written, not mapped, so too little room is no bus error."""
    manifest = read_manifest(store)
    with progress("sharing", size) as advance:
        for segment in manifest.segments:
            for file in {Path(segment.folder, entry.file) for entry in segment.files()}:
                if file.is_absolute() or ".." in file.parts:
                    raise InputError(f"{store / MANIFEST}: names {file}, outside the store. Import the store again.")
                (copy / file).parent.mkdir(parents=True, exist_ok=True)
                with (store / file).open("rb") as source, (copy / file).open("wb") as target:
                    while piece := source.read(_PIECE_BYTES):
                        advance(target.write(piece))
                (copy / file).chmod(0o400)
    write_manifest(copy, manifest)


def _map_every_page(copy: Path) -> list[object]:
    """A page that only one process maps counts as that one's own. This way the graph is the owner's, and a worker's
    private memory is what it really adds."""
    segments = read_manifest(copy).segments
    maps = [map_array(copy / segment.folder, entry) for segment in segments for entry in segment.files()]
    for array in maps:
        data = array.reshape(-1).view(np.uint8)
        data[:: mmap.PAGESIZE].sum(), data[-1:].sum()
    return list(maps)
