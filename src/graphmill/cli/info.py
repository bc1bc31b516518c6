"""`graphmill info`"""

import argparse
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command


def register(commands: Commands) -> None:
    parser = add_command(commands, "info", "Describe a store or a run.", run)
    parser.add_argument("path", type=Path, metavar="PATH")
    parser.add_argument("--verify", action="store_true", help="read every file and compare it with its checksum")


def run(args: argparse.Namespace) -> Result:
    from graphmill.store import verify_store
    from graphmill.store.summary import format_summary, summarise_store

    if args.verify:
        verify_store(args.path)
    summary = summarise_store(args.path)
    text = format_summary(summary) + ("\nEvery file matches its checksum." if args.verify else "")
    return Result(summary | {"verified": args.verify}, text)
