"""What a path holds, told by a glance at it. A wrong one is refused before PyTorch is loaded, with the way onwards."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from graphmill.support.errors import InputError


class Kind(NamedTuple):
    name: str
    use: str  # what to do with one; {} is its path
    origin: str = ""  # how to get one


STORE = Kind(
    "a store",
    "Train on it with `graphmill train {}`.",
    "Make a store with `graphmill import` or `graphmill generate`.",
)
PARTITION = Kind("a partition", "`graphmill train`, `gnn train` and `kge train` take it in a store's place.")
RUN = Kind(
    "a run",
    "`graphmill predict {}` asks it, and `graphmill info {}` names its store. To train on, add --out {} --resume.",
    "Give the folder that `graphmill train` wrote.",
)
STREAM = Kind(
    "a stream's folder",
    "Ask its model through `graphmill serve {}`, or `graphmill predict {}`; its data is the store {}/store.",
    "Give the `out` folder of a stream that has started.",
)
CONFIG = Kind("a YAML file", "Give a schema to `graphmill import STORE --from`, and a config to `graphmill stream`.")
DGLKE_MODEL = Kind("a model in DGL-KE's layout", "Make a run of it with `graphmill dglke to_run --model_path {}`.")
FILE = Kind("a file", "If it is a table, make a store of it with `graphmill import STORE --edges {}`, or --triples.")

_FORMATS = {
    "stream.json": STREAM,
    "run.json": RUN,
    "partition.json": PARTITION,
    "manifest.json": STORE,
}


def kind_of(path: Path) -> Kind | None:
    """None for what is missing, damaged or nothing of ours: the command's own reader knows best what to say."""
    with suppress(OSError):
        if path.is_file():
            return CONFIG if path.suffix.lower() in (".yaml", ".yml") else FILE
        for name, kind in _FORMATS.items():
            if (path / name).is_file():
                with (path / name).open("rb") as file:
                    return kind if re.search(rb'"format": *"graphmill', file.read(64)) else None
        if (path / "config.json").is_file() and any(path.glob("*_entity.npy")):
            return DGLKE_MODEL
    return None


def expect(path: Path | None, *wanted: Kind) -> None:
    if path is None:
        return
    if not os.path.lexists(path) and "WORLD_SIZE" not in os.environ:  # Under torchrun, rank 0 alone may have it.
        raise InputError(f"{path}: does not exist. {wanted[0].origin}")
    if (found := kind_of(path)) not in (None, *wanted):
        assert found
        *others, last = (kind.name for kind in wanted)
        listed = f"{', '.join(others)} or {last}" if others else last
        raise InputError(f"{path}: is not {listed}, but {found.name}. {found.use.replace('{}', quoted(path))}")


def quoted(path: object) -> str:
    """For a command that the user may paste into a shell."""
    return shlex.quote(str(path))


def other_uses(run: str) -> str:
    return f"  or: graphmill report {run}\n  or: graphmill serve {run}"
