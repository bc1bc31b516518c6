"""A run on disk: its settings and results, its best model, and the checkpoint that a resume starts from."""

from __future__ import annotations

import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from graphmill.pages.blocks import is_page
from graphmill.partition import is_partition, open_partition
from graphmill.runtime import timing
from graphmill.runtime.modes import FULL, Precision
from graphmill.runtime.timing import Timing
from graphmill.runtime.trace import traces_in
from graphmill.store import Graph, open_store, verify_store
from graphmill.store.manifest import MANIFEST
from graphmill.store.summary import store_bytes
from graphmill.store.tensors import Arrays, ArraySource, read_tensors, write_tensors
from graphmill.support.documents import read_document, write_document
from graphmill.support.errors import InputError
from graphmill.support.files import starts_with, sync, write_atomically
from graphmill.support.folders import LOCK, FolderLocked, exclusive
from graphmill.support.memory import machine_memory

FORMAT, VERSION = "graphmill-run", 2
AUTO = "auto"  # the `task` of a run of `graphmill train` that tried several models
COMPLETION, RECOMMENDER = "completion", "recommender"  # and of one that did so on triples, or on links
GRAPHS = "graphs"  # or on whole graphs
SEARCHES = AUTO, COMPLETION, RECOMMENDER, GRAPHS
RECORD, MODEL, CHECKPOINT, LOG, PROFILE = (
    "run.json",
    "model.safetensors",
    "checkpoint.safetensors",
    "log.jsonl",
    "profile",
)
NAMES, TRIPLES, TIMING, REPORT = "names.safetensors", "triples.safetensors", "timing.json", "report.html"
OUTPUTS, LABELS = "outputs.safetensors", "labels.safetensors"
_FILES = MODEL, LOG, CHECKPOINT, NAMES, TRIPLES, TIMING, OUTPUTS, LABELS
DATA, TRIALS = "data", "trials"  # Folders. A user may have one of that name, so ours hold a mark.
_OWN_FOLDERS, _MARK = (DATA, TRIALS), ".graphmill"
_MAX_OUTPUT_BYTES = 256 << 20
# Inside a run: the one that is being trained to replace it, and the same once it is whole and its files move up.
REPLACEMENT, _ACCEPTED = ".replacement", ".replacement-accepted"
_LEFTOVERS = {LOCK, f".{RECORD}.partial", REPLACEMENT, "lost+found"}
_RETRAIN = "Restore the run from a copy, or train again."

_Entry = TypeVar("_Entry", bound="SearchEntry")

log = logging.getLogger("graphmill")


class StoreReference(Struct):
    path: str
    relative_path: str  # from the run, for when both have been moved together
    digest: str


class RunRecord(Struct):
    """run.json"""

    task: str
    store: StoreReference
    settings: dict[str, Any]
    model: dict[str, Any]  # what the task needs, besides the settings, to build the model again
    status: Literal["unfinished", "finished"] = "unfinished"
    results: dict[str, Any] = {}
    precision: Precision = FULL  # of its products on a CPU, in training and in prediction


class SearchEntry(Struct):
    """What a run of `graphmill train` plans and keeps. It stands in the record's `model`."""

    @classmethod
    def of(cls: type[_Entry], record: RunRecord) -> _Entry:
        return msgspec.convert(record.model["search"], cls)

    def entry(self) -> dict[str, Any]:
        return {"search": msgspec.to_builtins(self)}


class TrainerState(Struct):
    """Where the loop stands. With the arrays of a checkpoint, it is all that a resume needs."""

    step: int = 0
    epochs: list[dict[str, Any]] = []  # a line of the log for each round, which by default is an epoch
    loss_sum: float = 0.0  # of the round under way
    examples: int = 0
    best_epoch: int | None = None  # the round, counted from 1
    best_score: list[float] = []  # compared in order; higher is better
    seconds: float = 0.0
    step_seconds: float = 0.0  # the part of `seconds` that was neither validation nor saving
    all_examples: int = 0
    converged: bool = False
    timing: Timing = field(default_factory=Timing)


class BestModelInfo(Struct):
    """The notes of a model's file, where the checkpoint does not hold the best weights."""

    round: int
    step: int
    score: list[float]


@dataclass
class Checkpoint:
    position: TrainerState
    weights: Arrays
    optimizer: Arrays
    best_weights: Arrays  # empty before the first validation


def open_verified(store: str | Path) -> Graph:
    """A store that fits in memory is about to be read anyway, so its checksums are compared first."""
    if isinstance(store, Graph):  # It may have been changed since it was opened, and the run could not find it again.
        raise InputError("a run needs a store on disk. Call graph.save(path), and train on the path.")
    graph = open_store(store)
    if store_bytes(Path(store)) <= machine_memory() // 2:
        verify_store(Path(store))
    return graph


def of_another_command(run: Path, task: str) -> InputError:
    if task in SEARCHES:
        return InputError(f"{run}: is a run of `graphmill train`. Use that, `predict` or `eval` on it.")
    command = "kge" if task == "kge" else "gnn"
    return InputError(f"{run}: is a run of `graphmill {command} train`. Use `graphmill {command}` on it.")


@dataclass
class RunFolder:
    path: Path

    @property
    def home(self) -> Path:
        """Where the run will stay: a replacement is built one level down."""
        return self.path.parent if self.path.name == REPLACEMENT else self.path

    @property
    def replacement(self) -> RunFolder:
        return RunFolder(self.path / REPLACEMENT)

    def exists(self) -> bool:
        return (self.path / RECORD).is_file()

    def check_free(self, force: bool) -> None:
        """Refuse to start a run here, unless nothing would be lost or `force` allows it."""
        if self.exists() and self._is_ours():
            if not force:
                raise InputError(
                    f"{self.path}: a run is already there. Add --resume to go on with it, or --force to replace it."
                )
        elif self.path.exists():
            if not self.path.is_dir():
                raise InputError(f"{self.path}: is a file, and a run is a folder. Choose another --out.")
            if {entry.name for entry in self.path.iterdir()} - _LEFTOVERS:
                raise InputError(f"{self.path}: is a folder with other files, not a run. Choose a new or an empty one.")

    def _is_ours(self) -> bool:
        """Other tools write a run.json too. Ours begins with its format, even if the rest is damaged."""
        return starts_with(self.path / RECORD, b".{,50}" + FORMAT.encode())

    def has_weights(self) -> bool:
        return (self.path / MODEL).exists() or (self.path / CHECKPOINT).exists()

    def make_own(self, *names: str) -> None:
        """Folders that go with the run when it is replaced."""
        for name in names:
            if (place := self.home / name).exists() and not (place / _MARK).exists() and any(place.iterdir()):
                raise InputError(
                    f"{place}: holds other files, and the run needs that name. Move it, or choose another --out."
                )
            (self.path / name).mkdir(exist_ok=True)
            (self.path / name / _MARK).touch()

    def holds(self, path: Path) -> bool:
        """Whether replacing the run would remove that."""
        return any(place.resolve() in path.resolve().parents for place in self._own_folders())

    def _own_folders(self) -> list[Path]:
        return [self.path / name for name in _OWN_FOLDERS if (self.path / name / _MARK).exists()]

    @contextmanager
    def writing(self) -> Iterator[None]:
        with exclusive(self.path):
            self._move_up()
            yield

    def start_replacement(self) -> RunFolder:
        """An empty folder for the run that is to take this one's place. This one stays whole until it is accepted."""
        self.discard_replacement()
        self.replacement.path.mkdir()
        return self.replacement

    def discard_replacement(self) -> None:
        with suppress(FileNotFoundError):
            (self.replacement.path / RECORD).unlink()  # First, so that a kill leaves nothing to resume.
        shutil.rmtree(self.replacement.path, ignore_errors=True)

    def accept_replacement(self) -> None:
        """One rename decides it. If a kill interrupts the moves that follow, whoever opens the run next ends them."""
        self.replacement.path.rename(self.path / _ACCEPTED)
        sync(self.path)
        self._move_up()

    def _move_up(self) -> None:
        if not (accepted := self.path / _ACCEPTED).exists():
            return
        if (accepted / RECORD).exists():  # Its move marks the old files as gone.
            self.clear()
            (accepted / RECORD).replace(self.path / RECORD)
        for name in *_FILES, *_OWN_FOLDERS:
            with suppress(FileNotFoundError):
                (accepted / name).replace(self.path / name)
        for trace in traces_in(accepted / PROFILE):
            place = self.path / PROFILE / trace.name
            while os.path.lexists(place):  # Another tool's trace has that name.
                place = place.with_name(place.name.replace(".trace", ".1.trace"))
            with suppress(OSError):  # A trace that has no place must not keep the run from opening.
                place.parent.mkdir(exist_ok=True)
                shutil.move(trace, place)
        sync(self.path)
        shutil.rmtree(accepted)

    def clear(self) -> None:
        """Remove what graphmill wrote, but the record: that is replaced, so a kill never leaves files without a run."""
        report = [self.path / REPORT] if is_page(self.path / REPORT) else []
        for path in *(self.path / name for name in _FILES), *report, *traces_in(self.path / PROFILE):
            path.unlink(missing_ok=True)
        for place in self._own_folders():
            for entry in place.iterdir():  # The mark goes last.
                if entry.name != _MARK:
                    shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
            shutil.rmtree(place)
        with suppress(OSError):  # It holds other files.
            (self.path / PROFILE).rmdir()

    def read_record(self, task: str | None = None) -> RunRecord:
        while (self.path / _ACCEPTED).exists():
            with suppress(FolderLocked), self.writing():
                break
            time.sleep(0.05)
        if not self.exists():
            cause = f"is not a run: it has no {RECORD}" if self.path.exists() else "does not exist"
            raise InputError(f"{self.path}: {cause}. Give the folder that a `train --out` wrote.")
        record = read_document(self.path / RECORD, RunRecord, FORMAT, VERSION, remedy=_RETRAIN)
        if task and record.task != task:
            raise of_another_command(self.path, record.task)
        return record

    def read_finished(self, task: str) -> RunRecord:
        """Of a search, which has no model before its end."""
        if (record := self.read_record(task)).status != "finished":
            raise InputError(f"{self.path}: has no model yet. Let it train, or go on with it by `train --resume`.")
        return record

    def write_record(self, record: RunRecord) -> None:
        write_document(self.path / RECORD, record, FORMAT, VERSION)

    def read_model(self) -> Arrays:
        """Read-only maps of the file."""
        return self._read_model()[0]

    def read_best(self) -> BestModelInfo | None:
        notes = self._read_model()[1] if (self.path / MODEL).exists() else None
        return notes and msgspec.convert(notes, BestModelInfo)

    def _read_model(self) -> tuple[Arrays, Any]:
        if not (self.path / MODEL).exists():
            raise InputError(f"{self.path}: has no {MODEL} yet. Let it train, or go on with it by --resume.")
        remedy = "Write it again with `train --resume`."
        return read_tensors(self.path / MODEL, "graphmill-model", remedy=remedy, mapped=True)

    def write_model(self, weights: Mapping[str, ArraySource], best: BestModelInfo | None = None) -> None:
        write_tensors(self.path / MODEL, "graphmill-model", weights, best)

    def read_checkpoint(self) -> Checkpoint | None:
        if not (self.path / CHECKPOINT).exists():
            # The log follows the first checkpoint. A run that was converted has neither, and is finished.
            if (self.path / MODEL).exists() and ((self.path / LOG).exists() or self.read_record().status == "finished"):
                raise InputError(
                    f"{self.path / CHECKPOINT}: is missing, so the run can predict but not resume. {_RETRAIN}"
                )
            return None
        arrays, position = read_tensors(self.path / CHECKPOINT, "graphmill-checkpoint", remedy=_RETRAIN, mapped=True)
        groups: dict[str, Arrays] = {"weights": {}, "optimizer": {}, "best_weights": {}}
        for name, array in arrays.items():
            group, _, key = name.partition("/")
            groups[group][key] = array
        return Checkpoint(msgspec.convert(position, TrainerState), **groups)

    def write_checkpoint(
        self,
        position: TrainerState,
        weights: Mapping[str, ArraySource],
        optimizer: Mapping[str, ArraySource],
        best_weights: Mapping[str, ArraySource],
    ) -> None:
        """One file, so that its parts always belong together. The log and the timing are derived from it."""
        groups = {"weights": weights, "optimizer": optimizer, "best_weights": best_weights}
        arrays = {f"{group}/{key}": array for group, members in groups.items() for key, array in members.items()}
        write_tensors(self.path / CHECKPOINT, "graphmill-checkpoint", arrays, position)
        write_document(self.path / TIMING, position.timing, timing.FORMAT, timing.VERSION)
        write_atomically(self.path / LOG, msgspec.json.Encoder().encode_lines(position.epochs))

    def read_log(self) -> list[dict[str, float | None]]:
        """Empty before the first checkpoint."""
        path, lines = self.path / LOG, []
        for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
            try:
                lines += [msgspec.json.decode(line, type=dict[str, float | None])] if line.strip() else []
            except (msgspec.MsgspecError, UnicodeDecodeError) as error:
                raise InputError(f"{path}, line {number}: is damaged: {error}. Delete that line.") from None
        return lines

    def read_timing(self) -> Timing:
        """Empty for a run that has no such file."""
        if not (path := self.path / TIMING).exists():
            return Timing()
        return read_document(path, Timing, timing.FORMAT, timing.VERSION, remedy="Delete it: only reports read it.")

    def write_outputs(self, outputs: Arrays, steps: int) -> None:
        """What the test scored, by split. Only reports read it, so the run goes without one that is too large."""
        if sum(rows.nbytes for rows in outputs.values()) <= _MAX_OUTPUT_BYTES:
            with suppress(InputError):
                write_tensors(self.path / OUTPUTS, "graphmill-outputs", outputs, {"steps": steps})

    def read_outputs(self, record: RunRecord) -> Arrays:
        """Empty if the run has kept none, or has trained on since."""
        if record.status != "finished" or not (path := self.path / OUTPUTS).exists():
            return {}
        outputs, notes = read_tensors(path, "graphmill-outputs", remedy="Delete it: only reports read it.", mapped=True)
        return outputs if notes == {"steps": record.results.get("steps")} else {}

    def describe_store(self, graph: Graph) -> StoreReference:
        assert graph.path and graph.digest
        path = graph.path.resolve()
        return StoreReference(str(path), os.path.relpath(path, self.home.resolve()), graph.digest)

    def open_store(self, used: StoreReference, given: Path | None = None) -> Graph:
        """The very version of the store that the run was trained on, or the outline of a partition of it."""
        places = [given] if given else [Path(used.path), (self.home.resolve() / used.relative_path).resolve()]
        found = [place for place in places if given or is_partition(place) or (place / MANIFEST).exists()]
        graphs = [open_partition(place).graph if is_partition(place) else open_store(place) for place in found]
        for graph in graphs:
            if graph.digest == used.digest:
                return graph
        cause = f"{graphs[0].path} now holds other data" if graphs else f"{used.path} is gone"
        raise InputError(
            f"{self.path}: was trained on version {used.digest[:12]} of its store, and {cause}. "
            "Import the same files again, name the store's new place, or train anew."
        )

    def summarise(self, verify: bool) -> dict[str, Any]:
        """What `graphmill info` says of a run."""
        record = self.read_record()
        if self.replacement.exists():
            log.info(f"{self.path}: a run that is to replace this one is unfinished. `train --resume` goes on with it.")
        if verify:
            if (self.path / CHECKPOINT).exists() or (self.path / LOG).exists():
                self.read_checkpoint()
            # A knowledge-graph run that never validated has its weights in the checkpoint alone.
            has_best = record.task != "kge" or record.results.get("best_step")
            if (record.status == "finished" and has_best) or (self.path / MODEL).exists():
                self.read_model()
            if record.task == "kge":
                read_tensors(self.path / NAMES, "graphmill-names", remedy=_RETRAIN, mapped=True)
        try:
            self.open_store(record.store)
            store_problem = None
        except InputError as error:
            store_problem = str(error)
        fields = {"kind": "run", "path": str(self.path), "format_version": VERSION, "store_problem": store_problem}
        return {**record.results, **fields, **msgspec.to_builtins(record)}
