"""`graphmill train` for labels: from a store and a question to a run."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from graphmill.ingest.encoding import store_encodings
from graphmill.models.registry import load_plugins, plugins_for_ranks
from graphmill.questions.files import example_columns
from graphmill.runtime.distributed_run import DistributedRun
from graphmill.runtime.modes import TIMEOUT
from graphmill.runtime.ranks import Ranks, run_job
from graphmill.runtime.ranks.service import serving
from graphmill.runtime.result_files import TableFile
from graphmill.runtime.run_folder import AUTO, DATA, TRIALS, RunRecord
from graphmill.settings.auto import AutoSettings, QuestionFlags
from graphmill.settings.keywords import convert_settings
from graphmill.sources.opening import MemoryLimit, check_same_graph, hold_to_read, open_graph
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.training.auto.files import AutoFolder, Search
from graphmill.training.auto.preparing import Preparation
from graphmill.training.auto.search import RowSearcher
from graphmill.training.refits import StreamRefit, start_of

_PATHS = "examples", "warm_start"  # They may differ from one machine to the next.


class _Request(msgspec.Struct):
    parts: Path | None
    out: Path
    given: dict[str, Any]
    resume: bool
    force: bool
    memory: int | None
    plugins: list[str]


def train_best(
    graph: Graph,
    out: Path,
    given: dict[str, Any],
    *,
    resume: bool,
    force: bool,
    memory: int | None,
    refit: StreamRefit | None = None,
) -> dict[str, Any]:
    """`given` has fields of `AutoSettings`."""
    return _search(Ranks(), graph, _Request(None, out, given, resume, force, memory, []), refit)


def train_best_on_parts(
    parts: Path,
    out: Path,
    given: dict[str, Any],
    *,
    resume: bool,
    force: bool,
    memory: int | None,
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
) -> dict[str, Any]:
    request = _Request(parts, out, given, resume, force, memory, plugins_for_ranks())
    return run_job(_train_best, request, procs=procs, timeout=rank_timeout)


def _train_best(ranks: Ranks, request: _Request) -> dict[str, Any]:
    load_plugins(request.plugins if ranks.rank and not ranks.launched else ())
    flags = {f"--{name.replace('_', '-')}": value for name, value in request.given.items() if name not in _PATHS}
    ranks.require_equal(flags | {"--resume": request.resume, "--memory": request.memory})
    return _search(ranks, hold_to_read(open_graph(request.parts, None), ranks), request)


def _search(ranks: Ranks, graph: Graph, request: _Request, refit: StreamRefit | None = None) -> dict[str, Any]:
    """Every rank runs this. Rank 0 alone writes the run's folder."""
    started, folder, out, given = start_of(refit), AutoFolder(request.out), request.out, request.given
    run = DistributedRun(folder, ranks, resume=request.resume, force=request.force)
    if earlier := run.earlier_record(AUTO):
        check_same_graph(folder, earlier, graph)
    own: Any = None if ranks.rank else _resumed(out, earlier, given) if earlier else _settings(given)
    settings: AutoSettings = ranks.broadcast_json(own, AutoSettings) if ranks.size > 1 else own
    if earlier and earlier.status == "finished" and not ranks.broadcast_json(folder.replacement.exists()):
        return {"run": str(out), **earlier.results, "settings": earlier.settings}
    with ExitStack() as stack:
        stack.enter_context(serving(ranks))
        warm, own = None, settings
        if settings.warm_start:
            warm = stack.enter_context(AutoFolder(Path(settings.warm_start)).readable_by(ranks)).path
        if ranks.rank and given.get("examples"):  # Every rank reads them, from a path of its own.
            own = msgspec.structs.replace(settings, examples=given["examples"])
        limited = MemoryLimit(request.memory, None, None).apply(graph, ranks)
        prepared = Preparation(limited, own, request.memory, warm)
        search = prepared.search()
        ranks.require_equal({"their examples": search.examples})
        if earlier and Search.of(earlier).examples != search.examples:
            raise InputError(f"{out}: was started on other examples than {settings.examples} has now. Start a new run.")
        if earlier:  # Its machine may have had other memory.
            search.trials = Search.of(earlier).trials
        for trial in search.trials if refit else ():
            trial.settings |= refit.network if refit and trial.kind == "network" else {}
        model = prepared.target.describe() | search.entry() | store_encodings(graph).entry()  # for --encoding-from
        record = RunRecord(AUTO, folder.describe_store(graph), msgspec.to_builtins(settings), model)
        with run.writing(record):
            _write_problem(folder, prepared, search, run.is_main)
            results = RowSearcher(prepared, search, folder, started).run()
            record.model |= prepared.target.describe() | search.entry()
            run.finish(record, results)
    return {"run": str(out), **record.results, "settings": record.settings}


def _write_problem(folder: AutoFolder, prepared: Preparation, search: Search, is_main: bool) -> None:
    examples = example_columns(prepared.graph, search.question.subject, prepared.made, search.question.dated)
    if is_main:
        folder.make_own(DATA, TRIALS)
        folder.write_features(*prepared.planned[:2])
        with TableFile(folder.examples, force=True, verbatim=True).writing() as write:
            write(pa.table(examples))


def _settings(given: dict[str, Any]) -> AutoSettings:
    """A warm start asks its run's question, unless it is given anew."""
    if (path := given.get("warm_start")) is not None:
        record, _ = AutoFolder(Path(path)).finished()
        names = {*QuestionFlags.__struct_fields__, "metric", "keep_columns"} - {"examples"}
        if record.settings["examples"] and not given.get("examples"):
            raise InputError(
                f"--warm-start {path}: learned from a file of examples. Give the newer ones with --examples."
            )
        given = {name: record.settings[name] for name in names} | given | {"warm_start": str(Path(path).resolve())}
    if given.get("examples") and Path(given["examples"]).exists():
        given = given | {"examples": str(Path(given["examples"]).absolute())}
    return convert_settings(given, AutoSettings, "train")


def _resumed(out: Path, earlier: RunRecord, given: dict[str, Any]) -> AutoSettings:
    wanted = _settings(earlier.settings | given)
    check_unchanged(out, wanted, earlier, given.keys() - {"examples"})  # Those may have moved, and go by their digest.
    return convert_settings(earlier.settings | {"examples": wanted.examples}, AutoSettings, "train")


def check_unchanged(out: Path, settings: AutoSettings, earlier: RunRecord, names: Iterable[str]) -> None:
    wanted = msgspec.json.decode(msgspec.json.encode(settings))
    for name in names:
        if wanted[name] != earlier.settings[name]:
            flag = {"table": "for", "models": "model", "keep_columns": "keep-column"}.get(name, name.replace("_", "-"))
            raise InputError(
                f"{out}: was started with another --{flag}, and cannot resume with this. Leave the flag out."
            )
