"""Whatever value stands in a profile, the analysis ends with a result or an input error, never a traceback."""

import gzip
import json
import random
import sqlite3
from contextlib import closing, suppress

import pytest

from graphmill.profile import analyse
from graphmill.support.errors import InputError
from tests.profile.builders import ascend_events, ascend_rank, gpu_cluster, own_run

VALUES = [None, "", "x", "-1", "NaN", -1, 0, 1e-300, 1e15, -1e300, 2**62, 2**70, [], {}, [[1]], True]
MODES = ["all", "all", "all", "cann_api_sum", "hccl_sum", "compute_op_sum", "mstx_sum"]
BUILDERS = {
    "kineto": lambda folder: gpu_cluster(folder, 2, 3, compute={1: 2}),
    "own": lambda folder: own_run(folder, 2, 3, sample={1: 900}),
    "text": lambda folder: [ascend_rank(folder, rank) for rank in range(2)],
    "summaries": lambda folder: [ascend_rank(folder, rank, db=True) for rank in range(2)],
    "events": lambda folder: [ascend_events(folder, rank, [100, 200]) for rank in range(2)],
}


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def mutate(path, rng):
    if path.suffix == ".db":
        with closing(sqlite3.connect(path)) as db, db:
            (table,) = rng.choice(db.execute("SELECT name FROM sqlite_master").fetchall())
            column = rng.choice(db.execute(f"PRAGMA table_info({table})").fetchall())[1]
            value = rng.choice([*VALUES[:11], b"\xff", float("inf")])
            db.execute(f"UPDATE {table} SET {column} = ? WHERE rowid <= ?", [value, rng.choice([1, 99])])
        return
    tree = [json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())]
    node, key = rng.choice(list(places(tree)))
    node[key] = rng.choice(VALUES)
    content = json.dumps(tree[0]).encode()
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("kind", BUILDERS)
def test_no_value_causes_a_traceback(tmp_path, kind):
    BUILDERS[kind](tmp_path / "in")
    rng, analysed = random.Random(0), 0
    files = sorted(path for path in (tmp_path / "in").rglob("*.*") if path.suffix != ".csv" and "info" not in path.name)
    for number in range(60):
        path = rng.choice(files)
        original = path.read_bytes()
        mutate(path, rng)
        with suppress(InputError):
            json.dumps(analyse(tmp_path / "in", rng.choice(MODES), output=tmp_path / str(number)), allow_nan=False)
            analysed += 1
        path.write_bytes(original)
    assert analysed > 15
