"""Stores, runs, published models and traces, with one file damaged or gone."""

import shutil
from contextlib import suppress
from pathlib import Path

import graphmill as gm
from tests.fuzz.mutations import spoil
from tests.fuzz.parsers import command
from tests.profile.builders import ascend_rank, gpu_cluster, own_run

RELEASED = Path(__file__).parents[1] / "released/0.1.0"

# By job and folder: the commands that read it. @ is the folder.
USES = {
    "nodes/store": ["info @", "info @ --verify", "partition @ --parts 2 --out @/../out"],
    "nodes/attention": ["info @ --verify", "gnn predict @ --out @/../out.csv", "report @ --quick --force"],
    "typed/tastes": ["info @", "gnn predict @ --out @/../out.csv", "report @ --quick --force"],
    "knowledge/run": ["info @ --verify", "kge eval @", "kge similar @ --all", "report @ --quick --force"],
    "ranks/parts": ["info @", "info @ --verify"],
    "stream_of_triples/published": ["info @ --verify", "report @ --quick --force", "subscribe", "rollback @"],
    "traces/kineto": ["profile @"],
    "traces/own": ["profile @"],
    "traces/ascend": ["profile @"],
}
TRACES = {
    "kineto": lambda folder: gpu_cluster(folder, 2, 2),
    "own": lambda folder: own_run(folder, 2, 3),
    "ascend": lambda folder: [ascend_rank(folder, rank) for rank in range(2)],
}


def use_damaged(name, scratch, rng, spoil=spoil):
    """Every use must end in a result or an `InputError`. Returns how many were refused."""
    job, own = name.split("/")
    shutil.rmtree(scratch / job, ignore_errors=True)
    folder, refused = scratch / name, len(USES[name])
    TRACES[own](folder) if job == "traces" else shutil.copytree(RELEASED / job, scratch / job)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    path = rng.choice(files + 4 * [path for path in files if ".json" in path.name])
    path.unlink() if rng.random() < 0.1 else path.write_bytes(spoil(path.read_bytes(), rng))
    for use in USES[name]:
        with suppress(gm.InputError):
            if use == "subscribe":
                gm.stream.Subscriber(folder)
            else:
                command(*(word.replace("@", str(folder)) for word in use.split()))
            refused -= 1
    return refused
