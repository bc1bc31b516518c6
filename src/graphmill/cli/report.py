"""`graphmill report`"""

import argparse
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command, split_name
from graphmill.cli.paths import RUN, STREAM, expect, quoted
from graphmill.cli.question import add_version_flag


def register(commands: Commands) -> None:
    parser = add_command(
        commands, "report", "Write one HTML page on a run or a stream, or on several side by side.", run
    )
    add = parser.add_argument
    add("paths", type=Path, nargs="+", metavar="RUN", help="a run, or a stream's folder")
    add("-o", "--out", type=Path, metavar="F.html", help="default: report.html in the run, or for several, here")
    add("--split", type=split_name, choices=["valid", "test"], help="whose errors are shown (default: test)")
    add("--quick", action="store_true", help="do not run the model: no errors, calibration or map")
    add("--exact", action="store_true", help="on a large graph too, run it with all neighbours and on no sample")
    add("--tensorboard", type=Path, metavar="DIR", help="also write the curves there as TensorBoard's logs")
    add("--store", type=Path, metavar="STORE", help="the run's store, if it has moved")
    add("--score", metavar="FILE.py:NAME", help="the score function that a knowledge-graph run was trained with")
    add_version_flag(add)
    add("--force", action="store_true", help="replace an earlier report that differs")


def run(args: argparse.Namespace) -> Result:
    for path in args.paths:
        expect(path, RUN, STREAM)

    from graphmill.report.experiment import ReportOptions
    from graphmill.report.writing import write_report

    options = ReportOptions(args.split, args.store, args.score, args.quick, args.seed or 0, args.exact, args.version)
    fields = write_report(args.paths, args.out, options, tensorboard=args.tensorboard, force=args.force)
    boards = f", or run: tensorboard --logdir {quoted(args.tensorboard)}" if args.tensorboard else ""
    return Result(fields, f"wrote {fields['out']}\nNext: open it in a browser{boards}")
