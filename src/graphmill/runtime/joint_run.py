"""A run that several ranks train. Rank 0 alone has its folder, and hands the others what they need of it."""

from __future__ import annotations

import logging
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import Checkpoint, Position, Record, RunFolder

log = logging.getLogger("graphmill")


class JointRun:
    """Every rank calls its methods, in the order in which they stand."""

    def __init__(self, folder: RunFolder, ranks: Ranks, *, resume: bool, force: bool) -> None:
        self.folder, self.ranks, self.force, self.leads = folder, ranks, force, ranks.rank == 0
        self.resume = resume or ranks.restarted
        self._goes_on = False
        self._checkpoint: Checkpoint | None = None

    def earlier_record(self, task: str | None) -> Record | None:
        """That of the run which is resumed. If there is none, the folder is free for a new one."""
        self._goes_on = self.leads and self.resume and self.folder.exists()
        if self.leads and not self._goes_on:
            self.folder.check_free(self.force)
        own = self.folder.read_record(task) if self._goes_on else None
        record: Record | None = self.ranks.broadcast_json(own, Record | None)
        return record

    @contextmanager
    def writing(self, record: Record) -> Iterator[None]:
        self.ranks.barrier()  # Nothing is replaced before every rank has accepted its input.
        if not self.leads:
            yield
            return
        with self.folder.writing():
            if not self._goes_on:
                self.folder.check_free(self.force)
                self.folder.clear()
            self._checkpoint = found = self.folder.read_checkpoint()
            self.folder.write_record(record)
            self.ranks.mark_begun()
            if self.resume:
                log.info(f"resuming after step {found.position.step:,}" if found else "no checkpoint yet: starting")
            del found
            yield

    def take_checkpoint(self, on_every_rank: bool = True, spread: Container[str] = ()) -> Checkpoint | None:
        """It holds nothing of the number of ranks that wrote it. Without `on_every_rank`, only rank 0 gets arrays;
        nor are the others sent those that are named in `spread`."""
        ranks, own, self._checkpoint = self.ranks, self._checkpoint, None
        position = ranks.broadcast_json(own and own.position, Position | None)
        if position is None:
            return None
        if not on_every_rank:
            return own or Checkpoint(position, {}, {}, {})
        if ranks.launched:
            first = own or Checkpoint(position, {}, {}, {})
            groups = (
                group | ranks.broadcast_arrays({name: array for name, array in group.items() if name not in spread})
                for group in (first.weights, first.optimizer, first.best_weights)
            )
            return Checkpoint(position, *groups)
        own = own or self.folder.read_checkpoint()  # On one machine they map the one file, which may be large.
        ranks.barrier()
        return own

    def finish(self, record: Record, results: dict[str, Any]) -> None:
        """Every rank ends with rank 0's results, whose times are its own."""
        record.status, record.results = "finished", self.ranks.broadcast_json(results)
        if self.leads:
            self.folder.write_record(record)
