"""Someone who reads a page from the top, and does what each block says in the current folder."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from tests.docs.parsing import parse

_NEVER_END = ("graphmill serve", "graphmill share")


class Reader:
    def __init__(self, cli, spawn, monkeypatch):
        self.cli, self.spawn, self.monkeypatch = cli, spawn, monkeypatch
        self.names = {}  # The variables of the page's Python.
        self.address = None  # of the server that the page started
        self.processes = []
        self.trains_briefly = False

    def follow(self, block):
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "python" and block.runs():
            self.run_python("\n" * (block.line - 1) + block.text, block.page)
        elif block.language == "sh":
            for line in block.commands():
                self.type(line) if block.runs(line) else parse(line)

    def run_python(self, source, page):
        exec(compile(source, page, "exec"), self.names)

    def type(self, line):
        """graphmill's commands run in this process, which saves loading PyTorch for each, unless they never end."""
        program, *words = shlex.split(line.removesuffix("&"))
        if line.startswith(_NEVER_END):
            self.processes.append(process := self.spawn(*words, *["--port", 0] * (words[0] == "serve"), "--json"))
            ready = json.loads(process.stdout.readline() or sys.exit(f"{line}\n{process.stderr.read()}"))
            self.address = ready.get("url", self.address)
        elif program == "export":
            self.monkeypatch.setenv(*words[0].split("=", 1))
        elif program == "graphmill":
            is_brief = self.trains_briefly and words[:2] == ["gnn", "train"]
            outcome = self.cli(*words, *["--max-steps", 20] * is_brief)
            assert outcome.status == 0, f"{line}\n{outcome.stderr}"
        else:
            assert program == "curl", f"{line}\nMark the block `parse only`."
            (url,) = (word for word in words if word.startswith("localhost:8000/"))
            words[words.index(url)] = url.replace("localhost:8000", self.address)  # It has a port that was free.
            answer = subprocess.check_output(["curl", "--silent", "--noproxy", "*", *words])
            assert "version" in json.loads(answer), f"{line}\n{answer}"

    def leave(self):
        for process in self.processes:
            process.terminate()
            assert process.wait(60) == 0
