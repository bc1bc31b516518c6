"""`graphmill train` for labels: from a store and a question to a run."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from graphmill.ingest.encoding import store_encodings
from graphmill.questions.files import example_columns
from graphmill.runtime.distributed_run import DistributedRun, readable_run
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.result_files import TableFile
from graphmill.runtime.run_folder import AUTO, DATA, TRIALS, RunRecord
from graphmill.settings.auto import AutoSettings, QuestionFlags
from graphmill.settings.keywords import convert_settings
from graphmill.sources.opening import MemoryLimit, check_same_graph
from graphmill.sources.sharding import ALONE
from graphmill.store import Graph
from graphmill.support.errors import InputError
from graphmill.training.auto.files import AutoFolder, Search
from graphmill.training.auto.preparing import Preparation
from graphmill.training.auto.search import RowSearcher
from graphmill.training.refits import StreamRefit, start_of


def train_best(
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
    started, folder = start_of(refit), AutoFolder(out)
    run = DistributedRun(folder, ranks, resume=resume, force=force)
    if earlier := run.earlier_record(AUTO):
        check_same_graph(folder, earlier, graph)
    own: Any = None if ranks.rank else _resumed(out, earlier, given) if earlier else _settings(given)
    settings: AutoSettings = ranks.broadcast_json(own, AutoSettings) if ranks.size > 1 else own
    if earlier and run.is_finished(earlier):
        return {"run": str(out), **earlier.results, "settings": earlier.settings}
    with ExitStack() as stack:
        warm, own = None, settings
        if settings.warm_start:
            warm = stack.enter_context(readable_run(ranks, AutoFolder(Path(settings.warm_start)), whole=True)).path
        if ranks.rank and given.get("examples"):  # Every rank reads them, from a path of its own.
            own = msgspec.structs.replace(settings, examples=given["examples"])
        limited = MemoryLimit(memory, None, None).apply(graph, ranks)
        prepared = Preparation(limited, own, memory, warm, ranks)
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
