"""`graphmill rollback`"""

import argparse
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command, whole
from graphmill.cli.paths import STREAM, expect


def register(commands: Commands) -> None:
    parser = add_command(commands, "rollback", "Return a stream to an earlier model, running or not.", run)
    parser.add_argument("folder", type=Path, metavar="PUBLISHED", help="the stream's `out` folder")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--to", metavar="LABEL", help="the model after this slice (default: the one before the latest)")
    target.add_argument("--version", type=whole(0), metavar="N", help="or the version with this number")


def run(args: argparse.Namespace) -> Result:
    expect(args.folder, STREAM)

    from graphmill.stream.rollbacks import rollback

    done = rollback(args.folder, to=args.to, version=args.version)
    after = f", the model after {done['label']}" if done["label"] else ""
    return Result(done, f"{args.folder}: version {done['version']} restores version {done['restores']}{after}")
