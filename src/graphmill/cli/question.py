"""The flags that say what is asked, which `train` and `features` share."""

import argparse
from pathlib import Path
from typing import Any

from graphmill.cli.command import whole
from graphmill.cli.import_ import encoding, fractions
from graphmill.settings.auto import QuestionFlags


def add_question_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the question", "Without any of these, it is about the store's own labels."
    ).add_argument
    add("--for", dest="table", metavar="TABLE", help="whose rows are predicted")
    add(
        "--target",
        metavar="SQL",
        help='one aggregate over the rows in the window, such as "count(*) = 0" or "sum(price)"',
    )
    add("--over", metavar="TABLE", help="with --target: the rows that refer to the entity, such as orders")
    add("--window", metavar="LENGTH", help="how far an example looks ahead, such as 30d")
    add("--active", metavar="LENGTH", help="with --target: only entities with such a row in this time before")
    add(
        "--examples",
        type=Path,
        metavar="F",
        help="in place of --target: a table of id, time, label and optionally split",
    )
    add("--label-delay", metavar="LENGTH|never", help="how late labels arrive; earlier ones are a model's input")
    add("--label-kind", choices=["classes", "numbers"], help="numbers are for regression (default: by their values)")
    add("--as-of", metavar="COLUMN|TIME|end", help="when a store's own labels hold (default: at each one's own time)")
    add(
        "--split",
        choices=["random", "time", "last", "given"],
        help="of edges or links (default: as imported, else by time)",
    )
    add("--split-fractions", type=fractions, metavar="A,B,C", help="train, valid and test (default 0.8,0.1,0.1)")
    add(
        "--keep-column",
        dest="keep_columns",
        action="append",
        metavar="TABLE.COLUMN",
        help="though it seems to tell the future",
    )
    add_file_flags(add)


def add_file_flags(add: Any) -> None:
    add("--encoding", type=encoding, metavar="NAME", help="of the file, if it is not UTF-8")
    add("--time-format", metavar="FORMAT", help="of its dates, such as %%d/%%m/%%Y")


def add_version_flag(add: Any) -> None:
    add("--version", type=whole(0), metavar="N", help="of a stream's folder: that version, in place of the latest")


def add_names_flag(add: Any) -> None:
    add("--names", type=Path, metavar="F", help="of links or triples: a table of id and name, for the answers")


def given_flags(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def question_of(args: argparse.Namespace) -> dict[str, Any]:
    return given_flags(args, *QuestionFlags.__struct_fields__, "keep_columns", "seed")
