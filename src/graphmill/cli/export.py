"""`graphmill export`"""

import argparse
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command, add_verbatim_flag
from graphmill.cli.paths import RUN, STREAM, expect
from graphmill.cli.question import add_version_flag, given_flags


def register(commands: Commands) -> None:
    add = add_command(
        commands, "export", "Write a run's embeddings, and its network for plain PyTorch.", run
    ).add_argument
    add("run", type=Path, metavar="RUN", help="the folder that training wrote, or a stream's")
    add("-o", "--out", type=Path, required=True, metavar="DIR", help="or for embeddings alone, a .parquet or .csv file")
    add("--store", type=Path, metavar="STORE", help="a newer store of the same tables, or the run's if it has moved")
    add("--node-type", metavar="NAME", help="whose embeddings go into a file (default: those that are predicted for)")
    add("--no-inputs", dest="inputs", action="store_false", help="leave out the graph as the network reads it")
    add("--score", metavar="FILE.py:NAME", help="the score function that a knowledge-graph run was trained with")
    add_version_flag(add)
    add_verbatim_flag(add)
    add("--force", action="store_true", help="replace an earlier export")


def run(args: argparse.Namespace) -> Result:
    expect(args.run, RUN, STREAM)

    from graphmill.api.export import export

    flags = given_flags(args, "store", "node_type", "inputs", "score", "version", "verbatim", "force")
    found = export(args.run, args.out, **flags)
    if "files" not in found:
        return Result(found, f"{found['out']}: {found['rows']:,} embeddings")
    sizes = {
        one["file"]: f": {one['rows']:,} of {kind}, {one['width']} wide" for kind, one in found["embeddings"].items()
    }
    names = [Path(file).name for file in found["files"]]
    lines = [
        f"{found['out']}: {found['model']}",
        *(f"  {name}{sizes.get(name, '')}" for name in names),
        *found["notes"],
    ]
    return Result(found, "\n".join(lines + ["The top of network.py says how to run it."] * ("network.py" in names)))
