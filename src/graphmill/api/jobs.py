"""What the ranks of a job must agree on before they can tell which command's work to do."""

from pathlib import Path

from msgspec import Struct

from graphmill.partition import is_partition
from graphmill.runtime.ranks import Ranks, launched_rank, run_job
from graphmill.runtime.run_folder import RunFolder
from graphmill.stream.ledger import is_stream, read_ledger
from graphmill.support.errors import InputError


class RunFacts(Struct):
    task: str | None = None  # None for what is no run, unless it is a stream of a searched model
    on_parts: bool = False  # whether its graph, or the one that is named in its place, is a partition


class _Request(Struct):
    run: Path
    store: Path | None
    resumed: bool


def is_job(procs: int) -> bool:
    return procs != 1 or launched_rank() is not None


def plugins_to_send(procs: int) -> list[str]:
    """The files of the user's own models, for the ranks that this process starts."""
    if procs == 1:
        return []
    from graphmill.models.registry import plugins_for_ranks  # It loads PyTorch.

    return plugins_for_ranks()


def load_sent(ranks: Ranks, plugins: list[str]) -> None:
    if ranks.rank and not ranks.launched:
        from graphmill.models.registry import load_plugins

        load_plugins(plugins)


def run_facts(run: Path, store: object, timeout: float, resumed: bool = False) -> RunFacts:
    """Under a launcher only rank 0 may see the run. If it is `resumed`, one that --force began comes first."""
    request = _Request(run, Path(store) if isinstance(store, str | Path) else None, resumed)
    return run_job(_of_first_rank, request, timeout=timeout)


def _of_first_rank(ranks: Ranks, request: _Request) -> RunFacts:
    facts, folder = RunFacts(), RunFolder(request.run)
    if ranks.rank == 0 and folder.exists():
        record = (folder.replacement if request.resumed and folder.replacement.exists() else folder).read_record()
        try:
            store = request.store or folder.open_store(record.store).path
        except InputError:  # Whatever needs the store says so.
            store = None
        facts = RunFacts(record.task, store is not None and is_partition(store))
    elif ranks.rank == 0 and is_stream(request.run):
        facts = RunFacts(read_ledger(request.run).task)
    agreed: RunFacts = ranks.broadcast_json(facts, RunFacts)
    return agreed
