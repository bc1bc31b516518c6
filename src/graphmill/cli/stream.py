"""`graphmill stream`"""

import argparse
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command
from graphmill.cli.ranks import add_rank_flags, job_result


def register(commands: Commands) -> None:
    summary = "Learn from slices of data as they arrive, and publish the model after each."
    parser = add_command(commands, "stream", summary, run)
    parser.add_argument("config", type=Path, metavar="CONFIG.yaml", help="as in examples/stream/config.yaml")
    parser.add_argument("--until", metavar="LABEL", help="end with this slice, such as 20141130 or 20141130/0930")
    add_rank_flags(parser)


def run(args: argparse.Namespace) -> Result:
    from graphmill.stream import trainer
    from graphmill.stream.summary import format_stream

    flags = {name: getattr(args, name) for name in ("until", "seed", "threads", "procs", "rank_timeout")}
    summary = trainer.run(args.config, **flags)
    return job_result(summary, format_stream(summary) if summary else "")
