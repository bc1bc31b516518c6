"""`graphmill partition`"""

import argparse
import time
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command, size, whole
from graphmill.cli.paths import STORE, expect, quoted


def register(commands: Commands) -> None:
    summary = "Divide a store into parts, so that each rank of a job holds only its own."
    add = add_command(commands, "partition", summary, run).add_argument
    add("store", type=Path, metavar="STORE", help="any store")
    add("--parts", type=whole(1), required=True, metavar="N", help="usually one for each rank")
    add("-o", "--out", type=Path, required=True, metavar="PARTS", help="a folder, which `train` takes in STORE's place")
    add(
        "--method",
        choices=["stream", "metis"],
        default="stream",
        type=str.lower,
        help="stream (the default) works in bounded memory; metis cuts fewer edges, and holds the whole graph",
    )
    add(
        "--by",
        choices=["nodes", "relations"],
        type=str.lower,
        help="nodes, for networks and graph features; or relations, the default for unlabelled triples",
    )
    add("--memory", type=size, metavar="SIZE", help="the most that the process holds, such as 2G")
    add("--force", action="store_true", help="replace a partition that is in PARTS")


def run(args: argparse.Namespace) -> Result:
    expect(args.store, STORE)

    from graphmill.partition.summary import format_partition, summarise_partition
    from graphmill.partition.writer import write_partition

    started = time.perf_counter()
    options = {"method": args.method, "memory": args.memory, "seed": args.seed or 0, "force": args.force}
    write_partition(args.store, args.out, args.parts, by=args.by, **options)
    summary = summarise_partition(args.out) | {"seconds": time.perf_counter() - started}
    next_step = f"Next: graphmill train {quoted(args.out)} --out RUN --procs {args.parts}"
    return Result(summary, f"{format_partition(summary)}\n{next_step}")
