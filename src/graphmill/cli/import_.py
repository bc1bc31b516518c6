"""`graphmill import`"""

import argparse
import codecs
import math
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from graphmill.cli.command import Commands, Result, add_command, size
from graphmill.support.errors import InputError

if TYPE_CHECKING:
    from graphmill.ingest.assemble import Parts
    from graphmill.ingest.options import Options
    from graphmill.ingest.workspace import Workspace
    from graphmill.store import Graph

_TABLES = ("edges", "nodes", "features")
_FOR_TABLES = (
    *("nodes", "features", "src", "dst", "id", "label", "time", "node_time", "weight", "feature_columns"),
    *("label_separator", "header", "no_header", "delimiter", "encoding", "time_format", "feature_lists"),
)


def register(commands: Commands) -> None:
    parser = add_command(commands, "import", "Make a store from your files, or from a well-known data set.", run)
    add_store_flags(parser, default_memory="half of the machine's")

    inputs = parser.add_argument_group("input")
    source = inputs.add_mutually_exclusive_group(required=True).add_argument
    source("--edges", type=Path, metavar="F", help="a table with a row an edge: text (gzip too), Parquet, .npy, .npz")
    source(
        "--from", type=Path, dest="layout", metavar="PATH", help="an OGB, GraphBolt or CSC folder, or a graph's .npz"
    )
    source("--dataset", metavar="NAME", help="download a well-known set, such as ogbn-products or ogbn-arxiv")
    add = inputs.add_argument
    add("--nodes", type=Path, metavar="F", help="a table with a row a node: id, label, split, numeric features")
    add("--features", type=Path, metavar="F", help="rows in the order of --nodes (.npy, .npz), a table by id, or JSON")
    add("--mirror", metavar="URL", help="where --dataset downloads from (default: $GRAPHMILL_MIRROR, else its home)")
    add("--sha256", metavar="HEX", help="the digest that the download must have")

    add = parser.add_argument_group("columns, by name or by position from 1").add_argument
    add("--src", metavar="C", help="an edge's source (default: one named like it, else the first)")
    add("--dst", metavar="C", help="an edge's target (default: one named like it, else the second)")
    add("--id", metavar="C", help="a node's id (default: id, else the first)")
    add("--label", metavar="C[,C...]", help="a node's class (default: label), or several columns of 0 and 1")
    add("--split", metavar="C", help="train, valid or test (default: split); 'random'; 'time'; with --from, which one")
    add("--time", metavar="C", help="the time of an edge, of a node, or of both")
    add("--node-time", metavar="C", help="the time of a node, if its column is not the one of --time")
    add("--weight", metavar="C", help="an edge's weight")
    add("--feature-columns", metavar="C,C...", help="the features (default: every numeric column); '' for none")

    group = parser.add_argument_group("edges, labels and splits")
    direction = group.add_mutually_exclusive_group().add_argument
    direction("--undirected", action="store_const", const=True, help="add the reverse of each edge")
    direction("--directed", action="store_const", const=False, dest="undirected", help="add none, even if OGB would")
    add = group.add_argument
    add("--duplicates", choices=["keep", "merge"], help="default: merge if --undirected without times or weights")
    add("--self-loops", choices=["keep", "drop"], help="default: keep")
    add("--label-separator", type=_text, metavar="S", help="the label lists several classes, with S between them")
    add("--unlabelled", "--unlabeled", metavar="TEXT", help="a label that means none, as a blank does")
    add("--split-fractions", type=_fractions, metavar="A,B,C", help="at random or by time (default 0.8,0.1,0.1)")

    add = parser.add_argument_group("how files are written, where import cannot tell").add_argument
    for flag, meaning in (("--header", "names the columns"), ("--no-header", "is data")):
        text = f"the first row {meaning} in these of {','.join(_TABLES)} (default: all)"
        add(flag, type=_tables, nargs="?", const=_TABLES, metavar="TABLES", help=text)
    add("--delimiter", type=_delimiter, metavar="CHAR", help="between the fields of text tables; or 'tab', 'space'")
    add("--encoding", type=_encoding, metavar="NAME", help="of text files, such as cp1252 (default: UTF-8)")
    add("--time-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add("--feature-lists", choices=["vectors", "indices"], help="what the lists of a JSON feature file hold")


def add_store_flags(parser: argparse.ArgumentParser, default_memory: str) -> None:
    add = parser.add_argument
    add("store", type=Path, metavar="STORE", help="the folder to write")
    add("--force", action="store_true", help="replace the store that is there")
    add("--memory", type=size, metavar="SIZE", help=f"limit on resident memory, such as 2G (default: {default_memory})")


def run(args: argparse.Namespace) -> Result:
    from graphmill.ingest.assemble import assemble
    from graphmill.ingest.options import Options
    from graphmill.ingest.workspace import write_store

    for owner, names in (("edges", _FOR_TABLES), ("dataset", ("mirror", "sha256"))):
        for name in names:
            if getattr(args, name) is not None and getattr(args, owner) is None:
                raise InputError(f"--{name.replace('_', '-')}: applies only together with --{owner}. Leave it out.")
    given = {field.name: getattr(args, field.name) for field in fields(Options)}
    options = Options(**{name: value for name, value in given.items() if value is not None})

    def build(workspace: "Workspace") -> "Graph":
        return assemble(_read(args, options, workspace), options, workspace)

    write_store(args.store, build, memory=args.memory, force=args.force)
    return describe_new_store(args.store)


def describe_new_store(path: Path) -> Result:
    from graphmill.store.summary import format_summary, summarise_store

    summary = summarise_store(path)
    counts = {key: value for key, value in summary["report"].items() if type(value) is int}
    return Result(counts | summary, format_summary(summary))


def _read(args: argparse.Namespace, options: "Options", workspace: "Workspace") -> "Parts":
    if args.edges:
        from graphmill.ingest.tabular import read_tables

        return read_tables(args.edges, args.nodes, args.features, options, workspace)
    if args.layout:
        from graphmill.ingest.layouts import read_layout

        return read_layout(args.layout, options, workspace)
    from graphmill.ingest.datasets import read_dataset

    return read_dataset(args.dataset, args.mirror, args.sha256, options, workspace)


def _fractions(text: str) -> tuple[float, float, float]:
    try:
        train, valid, test = map(float, text.replace("/", ",").split(","))
    except ValueError:
        train = valid = test = math.nan
    total = train + valid + test
    if not (train > 0 and valid >= 0 and test >= 0 and (abs(total - 1) < 0.011 or abs(total - 100) < 1.1)):
        raise argparse.ArgumentTypeError(f"{text!r} is not three shares that add up to 1, such as 0.6,0.2,0.2")
    return train / total, valid / total, test / total


def _tables(text: str) -> tuple[str, ...]:
    if not set(text.split(",")) <= set(_TABLES):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of tables from {','.join(_TABLES)}")
    return tuple(text.split(","))


def _delimiter(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(text) != 1 or not text.isascii() or text in '\0\r\n"':
        raise argparse.ArgumentTypeError(f"{text!r} is not one ASCII character, 'tab' or 'space'")
    return text


def _encoding(text: str) -> str:
    try:
        "".encode(text)
        b"\0\0\0\0".decode(text, "ignore")
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding, such as cp1252 or utf-16") from None
    return codecs.lookup(text).name


def _text(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it cannot be empty")
    return text
