"""`graphmill generate`"""

import argparse
from functools import partial

from graphmill.cli.command import Commands, Result, add_command, real
from graphmill.cli.import_ import add_store_flags, describe_new_store


def register(commands: Commands) -> None:
    parser = add_command(commands, "generate", "Make a synthetic graph with labels that can be learned.", run)
    parser.add_argument("--like", choices=["products"], default="products", help="whose size and degree skew it has")
    parser.add_argument(
        "--scale",
        type=real("from 0.001 to 100", lambda scale: 0.001 <= scale <= 100),
        default=1.0,
        metavar="X",
        help="multiplies nodes and edges (default 1: 2.4 million nodes, 124 million edges, 1.4 GiB)",
    )
    add_store_flags(parser, default_memory="1G, and more above --scale 4")


def run(args: argparse.Namespace) -> Result:
    from graphmill.ingest.generate import generate
    from graphmill.ingest.workspace import write_store

    build = partial(generate, args.like, args.scale, args.seed or 0)
    memory = args.memory or int(max(args.scale, 4) * (256 << 20))
    write_store(args.store, build, memory=memory, force=args.force)
    return describe_new_store(args.store)
