"""It breaks a trainer again and again: `kill TASK FOLDER COUNT`, or `fill TASK FOLDER` in a mount namespace.

Each trainer is a fork of this process, so that a start costs no imports. A subscriber watches all the while.
"""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import graphmill as gm
from graphmill.cli.main import main
from graphmill.stream.ledger import is_stream
from graphmill.stream.summary import summarise_stream
from tests.streams import KGE, configure, day, latest, published, put_days
from tests.streams_of_tables import LABELS, LINKS, put_payments

mode, task, folder = *sys.argv[1:3], Path(sys.argv[3])
DAYS = 30 if task == "triples" else 12
STEP = 4 if task == "triples" else 32  # KiB, by which the disk grows


def config(out):
    if task != "triples":
        data = {"two_sided": True} | ({"edge_label": "fraud", "label_delay": 1} if task == "labels" else {})
        executor = {"links": LINKS, "labels": LABELS | {"positive": 1}}[task] | {"refit_every": 6, "budget": "1s"}
        return configure(folder, data, ["evaluate", executor], out=out, publish={"base_every": 5, "keep_bases": 9})
    keys = {"embedding": {"admit_after": 2, "max_age": 3}, "store": {"expire_after": 8}}
    second = KGE | {"is_dump_all_model": False, "name": "again", "epochs": 1}
    return configure(
        folder, None, ["evaluate", KGE, second], out=out, publish={"base_every": 7, "keep_bases": 9}, **keys
    )


def start(path):
    if not (child := os.fork()):
        os._exit(main(["stream", str(path), "--until", day(DAYS - 1), "--json"]))
    return child


def outline(out):
    summary = summarise_stream(out, verify=True)
    slices = [(entry["label"], entry["examples"], entry["metrics"], entry["versions"]) for entry in summary["slices"]]
    files = [[version.get(kind) for kind in ("base", "delta")] for version in summary["versions"]]
    logged = (out / "log.jsonl").read_text().count("\n")
    return slices, files, gm.open(out / "store").digest, logged


def watch(out, seconds, subscriber):
    end = time.monotonic() + seconds
    while is_stream(out):
        subscriber = subscriber or gm.stream.Subscriber(out)
        subscriber.refresh()
        assert published(subscriber.model) == expected[subscriber.model.version]
        if time.monotonic() >= end:
            break
    time.sleep(max(0, end - time.monotonic()))
    return subscriber


if task == "triples":
    put_days(folder, DAYS, drift=1)
else:
    put_payments(folder, DAYS, slice(None) if task == "labels" else ["user", "shop", "time"])
unbroken = gm.stream.run(config("unbroken"), until=day(DAYS - 1))
expected = [latest(folder / "unbroken", number) for number in range(unbroken["version"] + 1)]
slice_seconds = sorted(entry["seconds"]["total"] for entry in unbroken["slices"])[DAYS // 2]
faults = 0

if mode == "kill":
    chance, midway = random.Random(0), False  # On a slow machine, the first kills all come before the first version.
    while faults < int(sys.argv[4]) or not midway:
        out, subscriber, status, patience = folder / f"broken-{faults}", None, None, 1.0
        path = config(out.name)
        while status != 0:
            child, before = start(path), subscriber and subscriber.model.version
            if faults < int(sys.argv[4]) or not midway:
                subscriber = watch(out, chance.uniform(0, 6 * slice_seconds * patience), subscriber)
                os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status in (0, -signal.SIGKILL)
            faults += status != 0
            subscriber = watch(out, 0, subscriber)
            midway |= bool(status and subscriber and subscriber.model.version)
            patience = 1.0 if before != (subscriber and subscriber.model.version) else 1.3 * patience
        assert outline(out) == outline(folder / "unbroken")
else:
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "none", disk], check=True)
    path, out, subscriber = config("disk/out"), disk / "out", None
    while status := os.waitstatus_to_exitcode(os.waitpid(start(path), 0)[1]):
        assert status == 2
        faults, subscriber = faults + 1, watch(out, 0, subscriber)
        subprocess.run(["mount", "-o", f"remount,size={4 + STEP * faults * (1 + faults // 2)}k", disk], check=True)
    assert outline(out) == outline(folder / "unbroken")
print(f"\nfaults {faults}")
