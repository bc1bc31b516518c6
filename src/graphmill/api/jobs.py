"""What the ranks of a job must agree on before they can tell which command's work to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from graphmill.runtime.distributed_run import readable_run
from graphmill.runtime.ranks import Ranks, run_job
from graphmill.runtime.ranks.service import serving
from graphmill.runtime.run_folder import RunFolder
from graphmill.stream.ledger import is_stream, read_ledger


class _Request(Struct):
    run: Path
    resumed: bool


def plugins_to_send(procs: int) -> list[str]:
    """The files of the user's own models, for the ranks that this process starts."""
    if procs == 1:
        return []
    from graphmill.models.registry import plugins_for_ranks  # It loads PyTorch.

    return plugins_for_ranks()


def load_sent(ranks: Ranks, plugins: list[str]) -> None:
    if plugins and ranks.rank and not ranks.launched:
        from graphmill.models.registry import load_plugins

        load_plugins(plugins)


def task_of_run(run: Path, timeout: float, resumed: bool = False) -> str | None:
    """None for what is no run, unless it is a stream of a searched model.

    Under a launcher only rank 0 may see the run. If it is `resumed`, one that --force began comes first.
    """
    return run_job(_of_first_rank, _Request(run, resumed), timeout=timeout)


def _of_first_rank(ranks: Ranks, request: _Request) -> str | None:
    task, folder = None, RunFolder(request.run)
    if ranks.rank == 0 and folder.exists():
        task = (folder.replacement if request.resumed and folder.replacement.exists() else folder).read_record().task
    elif ranks.rank == 0 and is_stream(request.run):
        task = read_ledger(request.run).task
    agreed: str | None = ranks.broadcast_json(task)
    return agreed


@contextmanager
def opened_together(ranks: Ranks, run: Path, store: Any) -> Iterator[tuple[Path, Any]]:
    """Where each rank reads a run that only the first need see, and the store: the one that is given, or the run's."""
    if store is None and ranks.size > 1:
        own = None if ranks.rank else (folder := RunFolder(run)).open_store(folder.read_record().store).path
        store = ranks.broadcast_json(own and str(own))
    with serving(ranks), readable_run(ranks, RunFolder(run)) as readable:
        yield readable.path, store
