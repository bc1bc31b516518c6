import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import forks


@pytest.fixture(autouse=True)
def _other_ranks_find_the_jobs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


@pytest.fixture
def start():
    started = []

    def run(*words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(forks.Popen(list(map(str, words)), **pipes | options))
        return started[-1]

    yield run
    for process in started:
        process.terminate()  # torchrun then ends its ranks.
        process.communicate()


@pytest.fixture
def two_machines():
    """Variables for forks in network namespaces at 10.0.0.1 and 10.0.0.2, joined by a cable and to nothing else."""
    names = [f"graphmill-{secrets.token_hex(4)}" for _ in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for at, name in enumerate(names):
        commands += [
            f"-n {name} {rest}"
            for rest in (f"addr add 10.0.0.{at + 1}/24 dev cable", "link set cable up", "link set lo up")
        ]
    if not shutil.which("ip"):
        pytest.skip("needs `ip`, from iproute2, to make network namespaces")
    try:
        for command in commands:
            if (made := subprocess.run(["ip", *command.split()], capture_output=True, text=True)).returncode:
                pytest.skip(f"cannot make network namespaces here: {made.stderr.strip()}")
        yield [{forks.NETWORK: name} for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
