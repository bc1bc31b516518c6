"""`graphmill generate`"""

import argparse
from functools import partial

from graphmill.cli.command import Commands, Result, add_command, real, whole
from graphmill.cli.import_ import add_store_flags, describe_new_store
from graphmill.cli.paths import quoted
from graphmill.support.errors import InputError


def register(commands: Commands) -> None:
    parser = add_command(commands, "generate", "Make a synthetic graph, knowledge graph or database, of any size.", run)
    likeness = "products (the default) has features and labels; freebase is a knowledge graph; "
    likeness += "shop is a database and molecules are whole graphs, both written as CSV files into the folder STORE"
    parser.add_argument(
        "--like", choices=["products", "freebase", "shop", "molecules"], default="products", help=likeness
    )
    parser.add_argument(
        "--scale",
        type=real("from 0.001 to 100", lambda scale: 0.001 <= scale <= 100),
        default=1.0,
        metavar="X",
        help="multiplies nodes and edges (default 1: for products 2.4 million nodes, 124 million edges, 1.4 GiB; "
        "for freebase 10 million entities, 40 million triples, 0.4 GiB; for shop 3,000 customers, 190,000 rows; "
        "for molecules 2,000)",
    )
    parser.add_argument("--width", type=whole(1, 4096), metavar="N", help="features a node (default 100)")
    add_store_flags(parser, default_memory="1G, and more above --scale 4")


def run(args: argparse.Namespace) -> Result:
    if args.like in ("shop", "molecules"):
        return _write_tables(args)

    from graphmill.ingest.generate import generate
    from graphmill.ingest.triples.synthetic import generate_triples
    from graphmill.ingest.workspace import write_store

    seed = args.seed or 0
    knowledge = args.like == "freebase"
    if knowledge and (args.width or args.feature_type):
        raise InputError("--like freebase has no features. Leave out --width and --feature-type.")
    build = (
        partial(generate_triples, args.scale, seed)
        if knowledge
        else partial(generate, args.like, args.scale, seed, width=args.width)
    )
    memory = args.memory or int(max(args.scale, 4) * (256 << 20))
    write_store(args.store, build, memory=memory, force=args.force, feature_type=args.feature_type)
    return describe_new_store(args.store)


def _write_tables(args: argparse.Namespace) -> Result:
    from graphmill.ingest.database.synthetic import shop_tables, write_tables
    from graphmill.ingest.synthetic_molecules import molecule_tables

    if args.width or args.feature_type or args.memory:
        raise InputError(
            f"--like {args.like} writes tables, and no store. Leave out --width, --feature-type and --memory."
        )
    if args.like == "shop":
        make, what, flags = shop_tables, "an invented shop", f"--from {quoted(str(args.store))}"
    else:
        make, what = molecule_tables, "invented molecules"
        files = {"edges": "bonds", "nodes": "atoms", "graphs": "molecules"}
        flags = " ".join(f"--{flag} {quoted(args.store / f'{name}.csv')}" for flag, name in files.items())
        flags += " --graph-id molecule --label active --undirected"
    rows = write_tables(args.store, make(args.scale, args.seed or 0), force=args.force)
    lines = [f"{args.store}: {what}", *(f"  {name}.csv: {count:,} rows" for name, count in rows.items())]
    lines.append(f"Next: graphmill import STORE {flags}")
    return Result({"kind": "tables", "path": str(args.store), "rows": rows}, "\n".join(lines))
