"""Check a command without running it, with the parser of the program that it names."""

import re
import shlex
import subprocess
from importlib.metadata import metadata
from pathlib import Path

from graphmill.cli.main import _normalise, build_parser
from tests.docs.pages import ROOT


def parse(line):
    words = shlex.split(re.sub(r"\$\w+", "1", line).removesuffix("&"))
    for at, word in enumerate(words):  # Past `exec`, `srun` and the like.
        if word in _PARSERS:
            return _PARSERS[word](words[at + 1 :])
    assert "graphmill" not in line, "no parser knows this line"
    return None


def _graphmill(words):
    words = _normalise(words)
    build_parser(words[0]).parse_args(words)


def _torchrun(words):
    from torch.distributed.run import get_args_parser

    args = get_args_parser().parse_args([word for word in words if word != "..."])
    if args.module:
        assert args.training_script == "graphmill"
        _graphmill(args.training_script_args)
    else:
        _source(args.training_script)


def _make(words):
    command = ["make", "--dry-run", "--no-print-directory", "--directory", ROOT, *words]
    recipes = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    for line in recipes.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line)
        if program.endswith("/graphmill"):
            _graphmill(words)


def _pip(words):
    verb, wanted = words
    extras = re.fullmatch(r"\.(?:\[(.*)\])?", wanted)[1]
    assert verb == "install"
    assert set(extras.split(",") if extras else ()) <= set(metadata("graphmill").get_all("Provides-Extra"))


def _script(words):
    """The benchmarks build their parsers as they run, so their flags are looked up in the source."""
    source = _source(words[0])
    assert [word for word in words if word.startswith("--") and f'"{word}"' not in source] == []


def _source(script):
    """The page has saved it, or the repository has it."""
    return (Path(script) if Path(script).exists() else ROOT / script).read_text()


_PARSERS = {"graphmill": _graphmill, "torchrun": _torchrun, "make": _make, "pip": _pip, "python": _script}
