"""`graphmill features`"""

import argparse
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command, add_verbatim_flag, size
from graphmill.cli.paths import PARTITION, RUN, STORE, expect
from graphmill.cli.question import add_question_flags, given_flags, question_of


def register(commands: Commands) -> None:
    parser = add_command(commands, "features", "Write graph features for a model of your own.", run)
    add = parser.add_argument
    add("source", type=Path, metavar="STORE|RUN", help="with a run of `graphmill train`, its very features")
    add("-o", "--out", type=Path, required=True, metavar="FILE", help="ending in .parquet, .csv, .tsv or .csv.gz")
    add("--at", metavar="TIME", help="of every entity at that time, without labels")
    add("--store", type=Path, metavar="STORE", help="with a run: a newer store of the same tables")
    add("--memory", type=size, metavar="SIZE", help="limit on resident memory, such as 2G")
    add_verbatim_flag(add)
    add("--force", action="store_true", help="replace FILE")
    add_question_flags(parser)


def run(args: argparse.Namespace) -> Result:
    expect(args.source, STORE, PARTITION, RUN)

    from graphmill.api.features import graph_features

    flags = given_flags(args, "at", "store", "memory", "verbatim", "force")
    results = graph_features(args.source, args.out, **flags, **question_of(args))
    size_ = f"{results['rows']:,} rows of {len(results['columns']):,} columns"
    return Result(results, f"{results['out']}: {size_} in {results['seconds']:.1f} s")
