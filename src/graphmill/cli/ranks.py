"""The flags of the commands that can run as a job of several ranks."""

import argparse
from typing import Any

from graphmill.cli.command import Result, real, whole


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    """They become `args.procs` and `args.rank_timeout`, for `run_job`."""
    add = parser.add_argument_group("ranks", "Under torchrun, each process is one rank of the same job.").add_argument
    add("--procs", type=whole(1), default=1, metavar="N", help="ranks to start on this machine (default 1)")
    add(
        "--rank-timeout",
        type=real("of at least 1", lambda seconds: seconds >= 1),
        default=600.0,
        metavar="SECONDS",
        help="a rank that keeps the others waiting this long ends the job (default 600)",
    )


def rank_flags(args: argparse.Namespace) -> dict[str, Any]:
    """As keywords of the Python functions."""
    return {"procs": args.procs, "rank_timeout": args.rank_timeout}


def is_follower() -> bool:
    """Whether a launcher started this process as another rank than the first, which alone need see a run."""
    from graphmill.runtime.ranks import launched_rank

    return bool(launched_rank())


def job_result(fields: dict[str, Any], text: str) -> Result:
    """Of the ranks that torchrun started, only the first prints the result."""
    return Result(fields, text, silent=is_follower())
