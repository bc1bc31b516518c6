"""`python -m tests.kernels.jobs` rewrites the list of the kernels that each job uses, after their types change."""

import os
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from graphmill.cli.main import main
from graphmill.kernels.compiler import ahead, signatures
from graphmill.kernels.compiler.dispatcher import Kernel
from graphmill.settings.warmup import KINDS
from graphmill.warmup.rehearsal import rehearse

HEADER = "# A kernel, the jobs that use it, and its signature. Written by `python -m tests.kernels.jobs`."
FAMILIES = "gnn", "kge", "completion", "recommender"  # as `compile_ahead` is given them


@contextmanager
def recording():
    """Yields the kernels that Python calls, in order. It sees those that this process has used before, too."""
    used = {}

    def call(kernel, *arguments, **keywords):
        name = f"{kernel.__module__}.{kernel.__qualname__}".removeprefix(ahead.PACKAGE)
        if "<locals>" not in name and not keywords:
            used[name, signatures.to_text([*map(kernel.typeof_pyval, arguments)])] = None
        return super(Kernel, kernel).__call__(*arguments, **keywords)

    with mock.patch.object(Kernel, "__call__", call, create=True):
        yield used


def record(commands, folder):
    """The kernels of each of these commands that trains a job."""
    jobs = {}

    def run(words):
        with recording() as used:
            status = main(words)
        if "train" in words[:2] and (job := words[words.index("--out") + 1]).partition("-")[0] in FAMILIES:
            jobs[job] = list(used)
        return status

    start = Path.cwd()
    try:
        with mock.patch.object(ahead, "enabled", False):
            rehearse(commands, folder, run)
    finally:
        os.chdir(start)
    return jobs


def priority(line):
    """Workers begin with what nearly any job of a family needs, the largest first, so that all end together."""
    usual = sum(job in line.jobs for job in ("gnn", "gnn-few", "gnn-large", "gnn-sparse")) + 4 * ("kge" in line.jobs)
    return -min(usual, 4), -(len(next(line.entry.read(), b"")) >> 13), line.kernel, line.signature


def write(lines):
    rows = [f"{line.kernel} {','.join(line.jobs)} {line.signature}" for line in sorted(lines, key=priority)]
    ahead.LIST.write_text("\n".join([HEADER, *rows]) + "\n", "utf-8")


def rewrite():
    users = defaultdict(list)
    with TemporaryDirectory() as folder:
        for kind, commands in KINDS.items():
            print(kind, file=sys.stderr)
            steps = [command for command in commands if {"import", "generate", "train"} & {*command.split()[:2]}]
            for job, used in record(steps if kind != "stores" else [], Path(folder, kind)).items():
                for key in used:
                    users[key].append(job)
    write(ahead.Line(tuple(jobs), *key) for key, jobs in users.items())


if __name__ == "__main__":
    rewrite()
