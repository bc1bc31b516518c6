"""`graphmill train` for triples: from a store to a run."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from graphmill.kernels.compiler.ahead import compile_ahead
from graphmill.runtime.distributed_run import DistributedRun
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.first_rank import decided
from graphmill.runtime.run_folder import COMPLETION, NAMES, TRIALS, RunRecord
from graphmill.settings.completion import CompletionSettings, make_settings
from graphmill.sources.triples import open_whole
from graphmill.sources.vocabularies import Vocabularies
from graphmill.support.errors import InputError
from graphmill.training.completion.files import CompletionFolder, Search
from graphmill.training.completion.planning import Plan, plan
from graphmill.training.completion.search import Searcher
from graphmill.training.completion.splits import for_learning, has_history, in_one_order, without_times
from graphmill.training.refits import StreamRefit, start_of


def train_completion(
    store: Path,
    out: Path,
    given: dict[str, Any],
    *,
    resume: bool,
    force: bool,
    refit: StreamRefit | None = None,
    ranks: Ranks | None = None,
) -> dict[str, Any]:
    """`given` has fields of `CompletionSettings`. Every rank runs this, inside `serving`."""
    started, folder, ranks = start_of(refit), CompletionFolder(out), ranks or Ranks()
    run = DistributedRun(folder, ranks, resume=resume, force=force)
    earlier = run.earlier_record(COMPLETION)
    settings = _resumed(out, earlier, given) if earlier else make_settings(given)
    if earlier:
        folder.open_store(earlier.store, store)
        if run.is_finished(earlier):
            return {"run": str(out), **earlier.results, "settings": earlier.settings}
    if ranks.local_rank == 0:
        compile_ahead("completion")
    whole = in_one_order(open_whole(store, ranks))
    whole = whole if has_history(whole) else without_times(whole)
    graph = for_learning(whole, settings.seed)
    times, later = graph.train.times, graph.held_out["valid"].times
    if earlier:  # Its machine may have had other memory.
        search = Search.of(earlier)
    else:
        looks_ahead = times is not None and later is not None and (later <= times.max()).mean() > 0.5
        planned = decided(ranks, partial(plan, graph, settings, looks_ahead), Plan)  # Memories differ.
        search = Search(planned, times is not None, times is not None and times.dtype.kind == "M")
    model = {"entities": graph.entities, "relations": graph.relations} | search.entry()
    record = RunRecord(COMPLETION, folder.describe_store(graph.graph), msgspec.to_builtins(settings), model)
    with run.writing(record):
        if run.is_main:
            folder.make_own(TRIALS)
            Vocabularies.of(graph).write(folder.path / NAMES)
        results = Searcher((whole, graph), settings, search, folder, started).run()
        record.model |= search.entry()
        run.finish(record, results)
    return {"run": str(out), **record.results, "settings": record.settings}


def _resumed(out: Path, earlier: RunRecord, given: dict[str, Any]) -> CompletionSettings:
    settings = make_settings(earlier.settings | given)
    for name, value in msgspec.to_builtins(settings).items():
        if value != earlier.settings[name]:
            flag = {"models": "model", "refit": "no-refit"}.get(name, name)
            raise InputError(
                f"{out}: was started with another --{flag}, and cannot resume with this. Leave the flag out."
            )
    return settings
