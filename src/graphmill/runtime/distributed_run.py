"""A run that several ranks train. Rank 0 alone has its folder, and hands the others what they need of it."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.first_rank import readable_folder
from graphmill.runtime.run_folder import (
    CHECKPOINT,
    DATA,
    MODEL,
    SEARCHES,
    Checkpoint,
    RunFolder,
    RunRecord,
    TrainerState,
)
from graphmill.store.tensors import ArraySource, pieces
from graphmill.support.errors import InputError, NotFinite

_Folder = TypeVar("_Folder", bound=RunFolder)

log = logging.getLogger("graphmill")


class DistributedRun:
    """Every rank calls its methods, in the order in which they stand.

    With `force`, the new run is trained in a folder inside the old one, and replaces it only once it has finished.
    """

    def __init__(self, folder: RunFolder, ranks: Ranks, *, resume: bool, force: bool) -> None:
        self.folder, self.ranks, self.force, self.is_main = folder, ranks, force, ranks.rank == 0
        self.resume = resume or ranks.restarted
        self.resumed: RunFolder | None = None  # on rank 0: the folder of the run that goes on
        self._checkpoint: Checkpoint | None = None

    def earlier_record(self, task: str | None) -> RunRecord | None:
        """That of the run which is resumed. If there is none, the folder is free for a new one."""
        folder = RunFolder(self.folder.path)
        if self.is_main and self.resume and folder.exists():
            self.resumed = folder.replacement if folder.replacement.exists() else folder
            if self.resumed is not folder:
                log.info(
                    f"{folder.path}: going on with the run that --force began. To resume the one before it instead, "
                    f"delete {self.resumed.path}."
                )
        elif self.is_main:
            folder.check_free(self.force)
        record: RunRecord | None = self.ranks.broadcast_json(
            self.resumed and self.resumed.read_record(task), RunRecord | None
        )
        return record

    def is_finished(self, earlier: RunRecord) -> bool:
        """Whether a resume has nothing left to do, not even to put the run in the place of the one that it replaces."""
        return earlier.status == "finished" and not self.ranks.agreed(self.folder.replacement.exists())

    @contextmanager
    def writing(self, record: RunRecord) -> Iterator[None]:
        """Inside the block, `folder` points at where the run's files go."""
        self.ranks.barrier()  # Nothing is written before every rank has accepted its input.
        home = RunFolder(self.folder.path)
        with ExitStack() as stack:
            stack.callback(setattr, self.folder, "path", home.path)
            if self.is_main:
                stack.enter_context(home.writing())
                place = self.resumed or self._start(home, Path(record.store.path))
                self.folder.path = place.path
                if place.path != home.path:
                    stack.enter_context(self._replacing(home))
                self._begin(record)
            if self.ranks.broadcast_json(self.folder.path != home.path):
                self.folder.path = home.replacement.path
            yield

    def _start(self, home: RunFolder, store: Path) -> RunFolder:
        home.check_free(self.force)
        if home.holds(store):
            raise InputError(f"{store}: belongs to the run that this one would replace. Choose another --out.")
        if home.has_weights():
            return home.start_replacement()
        home.clear()
        return home

    def _begin(self, record: RunRecord) -> None:
        self._checkpoint = found = self.folder.read_checkpoint()
        self.folder.write_record(record)
        self.ranks.mark_begun()
        if self.resume and record.task not in SEARCHES:
            log.info(f"resuming after step {found.position.step:,}" if found else "no checkpoint yet: starting")

    @contextmanager
    def _replacing(self, home: RunFolder) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            hopeless = isinstance(error, NotFinite) or (isinstance(error, InputError) and not self.folder.has_weights())
            if hopeless and not self.ranks.launched:  # A launcher's restart would take the old run for its own.
                home.discard_replacement()
            log.info(f"{home.path}: keeps its earlier model, since the new run has not finished")
            raise
        home.accept_replacement()

    def take_checkpoint(self, on_every_rank: bool = True, sharded: Container[str] = ()) -> Checkpoint | None:
        """It holds nothing of the number of ranks that wrote it. Without `on_every_rank`, only rank 0 gets arrays;
        nor are the others sent those that are named in `sharded`."""
        ranks, own, self._checkpoint = self.ranks, self._checkpoint, None
        position = ranks.broadcast_json(own and own.position, TrainerState | None)
        if position is None:
            return None
        if not on_every_rank:
            return own or Checkpoint(position, {}, {}, {})
        if ranks.launched:
            first = own or Checkpoint(position, {}, {}, {})
            groups = (
                group | ranks.broadcast_arrays({name: array for name, array in group.items() if name not in sharded})
                for group in (first.weights, first.optimizer, first.best_weights)
            )
            return Checkpoint(position, *groups)
        own = own or self.folder.read_checkpoint()  # On one machine they map the one file, which may be large.
        ranks.barrier()
        return own

    def finish(self, record: RunRecord, results: dict[str, Any]) -> None:
        """Every rank ends with rank 0's results, whose times are its own."""
        record.status, record.results = "finished", self.ranks.broadcast_json(results)
        if self.is_main:
            self.folder.write_record(record)


@contextmanager
def readable_run(ranks: Ranks, folder: _Folder, whole: bool = False) -> Iterator[_Folder]:
    """For every rank, what predicts of rank 0's. A graph that was saved in the run is no part of that. Nor, unless it
    is to be `whole`, are the weights of its GNNs, of which rank 0 sends each rank what that needs."""

    def is_wanted(file: Path) -> bool:
        if file.name in (MODEL, CHECKPOINT) and not whole and (run := RunFolder(folder.path / file.parent)).exists():
            return run.read_record().task in ("kge", *SEARCHES)
        return file.parts[:2] != (DATA, "store")

    with readable_folder(ranks, folder.path, is_wanted) as path:
        yield folder if path == folder.path else type(folder)(path)


def write_model_together(ranks: Ranks, folder: RunFolder, weights: Mapping[str, ArraySource]) -> None:
    """What lies with several ranks passes through the first, a piece at a time."""
    if ranks.rank == 0:
        folder.write_model(weights)
    for name in sorted(weights) if ranks.rank else ():  # in the order in which it writes them
        deque(pieces(weights[name]), maxlen=0)
