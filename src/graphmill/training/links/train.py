"""`graphmill train --task link`: from a store to a run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from graphmill.ingest.encoding import store_encodings
from graphmill.kernels.compiler.ahead import compile_ahead
from graphmill.retrieval.neighbors import float_times
from graphmill.runtime.distributed_run import DistributedRun
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RECOMMENDER, TRIALS, RunRecord
from graphmill.settings.auto import NETWORKS, TREES, AutoSettings
from graphmill.settings.keywords import convert_settings
from graphmill.sources.durations import budget_seconds
from graphmill.sources.opening import check_same_graph
from graphmill.sources.sharding import ALONE, extreme
from graphmill.store import TIME, Graph
from graphmill.support.errors import InputError, suggest
from graphmill.tasks.link_evaluation import link_metrics
from graphmill.training.auto.problem import Trial
from graphmill.training.auto.train import check_unchanged
from graphmill.training.links.files import RecommenderFolder, Search
from graphmill.training.links.networks import plan_networks
from graphmill.training.links.planning import NETWORK_SHARE, LinkProblem, link_problem
from graphmill.training.links.search import Searcher
from graphmill.training.refits import StreamRefit, start_of

_FINER = 8  # than the usual window, at most
_OF_LABELS = "positive", "warm_start", "label_delay", "label_kind", "encoding", "time_format"
_OF_THE_SPLIT = "task", "edge_type", "split", "split_fractions", "as_of", "repeats", "top_k", "seed"


def train_recommender(
    graph: Graph,
    out: Path,
    given: dict[str, Any],
    *,
    resume: bool,
    force: bool,
    memory: int | None,
    refit: StreamRefit | None = None,
    ranks: Ranks = ALONE,
) -> dict[str, Any]:
    """`given` has fields of `AutoSettings`. Every rank runs this, inside `serving`, and rank 0 writes the folder."""
    started, folder = start_of(refit), RecommenderFolder(out)
    run = DistributedRun(folder, ranks, resume=resume, force=force)
    if wrong := [name for name in _OF_LABELS if given.get(name) is not None]:
        raise InputError(f"--{wrong[0].replace('_', '-')}: does not apply to --task link. Leave it out.")
    earlier = run.earlier_record(RECOMMENDER)
    flags = convert_settings((earlier.settings if earlier else {}) | given, AutoSettings, "train")
    if earlier:
        check_same_graph(folder, earlier, graph)
        check_unchanged(out, flags, earlier, given.keys())
        if run.is_finished(earlier):
            return {"run": str(out), **earlier.results, "settings": earlier.settings}
    if ranks.local_rank == 0:
        compile_ahead("recommender")
    problem = link_problem(graph, flags, budget_seconds(flags.budget), memory, ranks)
    if refit and problem.plan.order == "time":
        problem.plan.window = _window_of_slices(problem, refit)
    # An earlier one's machine may have had other memory.
    search = Search.of(earlier) if earlier else _search(problem, flags, memory)
    if refit and search.metric in ("auc", "ap"):
        raise InputError(f"--metric {search.metric}: a stream chooses by its lists. Give another, or leave it out.")
    for trial in search.trials:
        trial.settings |= refit.network if refit else {}
    model = {"kind": "link", "classes": []} | search.entry() | store_encodings(graph).entry()
    record = RunRecord(RECOMMENDER, folder.describe_store(graph), msgspec.to_builtins(flags), model)
    with run.writing(record):
        if run.is_main:
            folder.make_own(TRIALS)
        results = Searcher(problem, flags, search, folder, started, refit).run()
        record.model |= search.entry()
        run.finish(record, results)
    return {"run": str(out), **record.results, "settings": record.settings}


def _window_of_slices(problem: LinkProblem, refit: StreamRefit) -> int:
    """A stream looks one slice ahead, so its unit of age is about the links of a recent one, if that is shorter."""
    usual, slices = problem.plan.window, refit.slice_of(problem.links.held_out["valid"].columns[TIME])
    return int(np.clip(len(slices) / len(np.unique(slices)), max(1, usual // _FINER), usual))


def _search(problem: LinkProblem, flags: AutoSettings, memory: int | None) -> Search:
    settings, train = problem.settings, problem.links.train
    metrics = [name for name in link_metrics(settings.top_k) if name not in ("loss", "accuracy")]
    if (metric := flags.metric or metrics[-1]) not in metrics:
        raise InputError(f"--metric {metric}: cannot choose among recommenders. {suggest(metric, metrics)}")
    split = msgspec.to_builtins({name: getattr(settings, name) for name in _OF_THE_SPLIT})
    until = None if train.times is None else max(-1e300, float(extreme(train.ranks, np.max, float_times(train.times))))
    return Search(
        split, problem.plan, problem.sizes, metric, _networks(problem, flags, memory), problem.left_out, until
    )


def _networks(problem: LinkProblem, flags: AutoSettings, memory: int | None) -> list[Trial]:
    named = [name for name in dict.fromkeys(flags.models) if name not in (TREES, NETWORKS)]
    if flags.over and (named or NETWORKS in flags.models):
        raise InputError("--model: networks learn a store's own edges, and not those of --over. Leave it out.")
    if flags.over or (flags.models and not named and NETWORKS not in flags.models):
        return []
    return plan_networks(problem.links, problem.settings, NETWORK_SHARE * budget_seconds(flags.budget), memory, named)
