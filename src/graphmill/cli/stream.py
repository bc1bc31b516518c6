"""`graphmill stream`"""

import argparse
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command
from graphmill.cli.paths import STREAM, kind_of, quoted
from graphmill.cli.ranks import add_rank_flags, job_result
from graphmill.support.errors import InputError


def register(commands: Commands) -> None:
    summary = "Learn from slices of data as they arrive, and publish the model after each."
    parser = add_command(commands, "stream", summary, run)
    parser.add_argument("config", type=Path, metavar="CONFIG.yaml", help="as in examples/stream/config.yaml")
    parser.add_argument("--until", metavar="LABEL", help="end with this slice, such as 20141130 or 20141130/0930")
    add_rank_flags(parser)


def run(args: argparse.Namespace) -> Result:
    if kind_of(args.config) is STREAM:
        raise InputError(f"{args.config}: is a stream's folder. To go on with it, give the config that started it.")

    from graphmill.stream import trainer
    from graphmill.stream.summary import format_stream

    flags = {name: getattr(args, name) for name in ("until", "seed", "threads", "procs", "rank_timeout")}
    summary = trainer.run(args.config, **flags)
    text = summary and f"{format_stream(summary)}\nNext: graphmill serve {quoted(summary['path'])}"
    return job_result(summary, text or "")
