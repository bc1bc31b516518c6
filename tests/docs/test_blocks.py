"""The manual's commands and code work."""

import ast
import json
import re
import subprocess

import pytest
import yaml

from tests.docs import scenes
from tests.docs.pages import PAGES, Block, blocks, prose
from tests.docs.parsing import parse
from tests.docs.reader import Reader
from tests.released.surface import commands

try:
    import tomllib
except ImportError:  # Python 3.10
    import tomli as tomllib


def check_yaml(text):
    """With the commands in it, as a cluster's job has."""

    def strings(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return [value] if isinstance(value, str) else [found for one in inner for found in strings(one)]

    for line in strings(list(yaml.safe_load_all(text))):
        if "graphmill " in line:
            parse(line)


SYNTAX = {
    "sh": lambda text: subprocess.run(["bash", "-n"], input=text, text=True, check=True),
    "python": ast.parse,
    "yaml": check_yaml,
    "json": json.loads,
    "toml": tomllib.loads,
    "text": str,
}

# On these pages a training stops after a few steps. The others take the same defaults through their hundreds of epochs.
BRIEF = {f"docs/{name}.md" for name in ("distributed", "larger-than-memory", "precision", "profile", "sharing")}


@pytest.fixture
def reader(cli, spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reader(cli, spawn, monkeypatch)


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))])
def test_a_reader_can_follow_the_page_from_the_top(page, reader):
    scenes.SCENES.get(page, scenes.usual)(reader)
    reader.trains_briefly = page in BRIEF
    for block in blocks(page):
        assert block.language in SYNTAX, f"{page}:{block.line - 1}: give the fence a language"
        assert re.fullmatch(r"|save as: \S+|parse only.*: .+", block.note), f"{page}:{block.line - 2}: unknown comment"
        SYNTAX[block.language](block.text)
        reader.follow(block)
    reader.leave()


def test_commands_in_the_prose_exist_and_have_their_flags():
    known = {name.removeprefix("$ "): flags for name, flags in commands()}
    wrong = []
    for page in PAGES:
        for span in re.findall(r"`((?:graphmill|gnn|kge) [a-z][^`]*)`", prose(page)):
            words = ["graphmill", *span.removeprefix("graphmill ").split()]
            command = next(name for size in (3, 2, 1) if (name := " ".join(words[:size])) in known)
            rest = words[len(command.split()) :]
            has_commands = any(name.startswith(f"{command} ") for name in known)
            used = rest[:1] if has_commands else [word.replace("_", "-") for word in rest if word.startswith("--")]
            wrong += [(page, span) for word in used if word not in known[command] and word != "COMMAND"]
    assert wrong == []


@pytest.mark.parametrize(
    ("note", "text"),
    [
        ("", "graphmill info missing"),
        ("", "torchrun -m graphmill info store"),
        ("parse only `pip`: a reason", "graphmill info missing"),
        ("parse only: a reason", "graphmill info store --verfy"),
        ("parse only: a reason", "srun torchrun --nnodes 2 -m graphmill gnn trian store"),
        ("parse only: a reason", "pip install '.[none]'"),
        ("parse only: a reason", "make nothing"),
        ("parse only: a reason", "python benchmarks/run.py --nothing"),
    ],
)
def test_a_wrong_command_is_noticed(reader, note, text):
    with pytest.raises((AssertionError, SystemExit, subprocess.CalledProcessError)):
        reader.follow(Block("page.md", 1, note, "sh", text))
