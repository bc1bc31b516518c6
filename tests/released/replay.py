"""A job's `replay.json` lists commands on its stored files, each with what the release that wrote them answered."""

import csv
import io
import json
import shlex
from contextlib import redirect_stdout, suppress
from pathlib import Path

import graphmill as gm
from graphmill.cli.main import main

REPLAY = "replay.json"


def answer(command):
    """What a command prints with --json, and the `table` that it wrote. It runs in the current folder."""
    words = shlex.split(command)
    if words[0] in USES:
        return USES[words[0]](*words[1:])
    with redirect_stdout(io.StringIO()) as printed:
        assert main([*words, "--json"]) == 0, command
    result = json.loads(printed.getvalue())
    if "--out" in words and (out := Path(words[words.index("--out") + 1])).suffix == ".csv":
        with out.open(newline="") as file:
            result["table"] = [{name: _number(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    return result


def _subscribe(folder, version, table, *ids):
    model = gm.stream.Subscriber(folder, version=int(version)).model
    return {"label": model.label, "ids": len(model.ids(table)), "rows": model.lookup(table, ids).tolist()}


def _ask(path, route, body):
    from tests.serving import serving

    with serving(path) as client:
        return client.ask(route, **json.loads(body))


USES = {"subscribe": _subscribe, "ask": _ask}  # What users do with stored files, besides commands.


def _number(cell):
    with suppress(ValueError):
        return float(cell)
    return cell


def differences(then, now, place=""):
    """An answer may gain keys. Its numbers may differ as another processor's rounding makes them."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from differences(value, now.get(key, "(missing)"), f"{place}/{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for at, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{place}/{at}")
    elif not (abs(then - now) <= 1e-4 * max(1, abs(then)) if {type(then), type(now)} == {float} else then == now):
        yield f"{place} was {then!r}, and is {now!r}"
