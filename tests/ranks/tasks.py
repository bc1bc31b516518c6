"""Every task that runs on parts, as a user's script under torchrun asks for it."""

import itertools
import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import pytest

import graphmill as gm
from graphmill.runtime.ranks.transport import Transport
from tests.strategies import table
from tests.strategies.cases import CASES, SEARCHES, as_in_tests


class Task(NamedTuple):
    row: str  # of the manual's table
    store: str
    flags: dict


TASKS = {name: Task(table.row_of(case), case.store, case.settings) for name, case in CASES.items() if case.parts}
TASKS |= {name: Task(table.SEARCH_ROWS[case.task][0], case.store, case.flags) for name, case in SEARCHES.items()}
TASKS["triples"] = Task(table.TRIPLES, "world", {"model": "complex", "dim": 32})
ONE_OF_EACH = list({task.row: name for name, task in reversed(TASKS.items())}.values())


def figures(results):
    return {
        key: value
        for key, value in results.items()
        if key.startswith(("test_", "valid_", "mrr", "hits@")) and isinstance(value, float)
    }


def train(name, data, out, **more):
    with pytest.MonkeyPatch.context() as patch:
        as_in_tests(patch)
        return gm.train(data, out, **TASKS[name].flags, **more)


def train_evaluate_and_predict(name, resume=False):
    store, run = TASKS[name].store, Path(name)
    trained = train(name, store, run, resume=resume)
    found = {"ranks": trained.get("ranks"), "trained": figures(trained)}
    if trained["settings"].get("task") != "embed":
        found["evaluated"] = figures(gm.evaluate(run, store=store))
    gm.predict(run, f"{name}.parquet", store=store)
    if os.environ["RANK"] == "0":
        Path(f"{name}.json").write_text(json.dumps(found))


def train_until_killed(name):
    """The last rank dies after two thirds of the exchanges that it makes in an unbroken run."""
    start, calls, fatal = Transport._start, itertools.count(), None

    def counted(*given):
        if threading.current_thread() is threading.main_thread() and next(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return start(*given)

    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        Transport._start = counted
    train(name, TASKS[name].store, Path("unbroken"), force=True)
    fatal = next(calls) * 5 // 3
    train(name, TASKS[name].store, Path(name))


if __name__ == "__main__":
    for word in sys.argv[1:]:
        how, name = word.split(":", 1)
        train_until_killed(name) if how == "kill" else train_evaluate_and_predict(name, how == "resume")
