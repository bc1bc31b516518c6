"""What every command shares: its result, the common flags, and flag types."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from graphmill.support.errors import InputError
from graphmill.support.memory import parse_size
from graphmill.support.threads import MAX_THREADS


class Commands(Protocol):
    """What `add_subparsers` returns."""

    def add_parser(self, name: str, *, help: str, description: str) -> argparse.ArgumentParser: ...


class Result(NamedTuple):
    fields: dict[str, Any]  # printed with --json
    text: str  # printed without
    status: int = 0
    silent: bool = False  # Another process of the job prints it.
    abrupt: bool = False  # Nothing is left to do at exit, so the program need not take its modules apart.


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], Result]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run_command=run)
    add_common_flags(parser)
    return parser


def add_group(commands: Commands, name: str, summary: str) -> Commands:
    """A command that has commands of its own."""
    parser = commands.add_parser(name, help=summary, description=summary)
    add_common_flags(parser)
    return parser.add_subparsers(title="commands", metavar="COMMAND", required=True)


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    """They have no defaults here, so that they may stand before the command's name as well as after it."""
    group = parser.add_argument_group("on every command", argument_default=argparse.SUPPRESS)
    group.add_argument("--json", action="store_true", help="print one JSON object on stdout, and nothing else there")
    group.add_argument("--threads", type=whole(1, MAX_THREADS), metavar="N", help="default: every core")
    group.add_argument("--seed", type=whole(0), metavar="N", help="decides every random draw (default 0)")


def add_verbatim_flag(add: Callable[..., object]) -> None:
    add("--verbatim", action="store_true", help="in CSV and TSV, put no apostrophe before text such as =1+1")


def whole(least: int, most: int = 2**63 - 1) -> Callable[[str], int]:
    """A flag type: a whole number in a range."""

    def parse(text: str) -> int:
        try:
            if least <= int(text) <= most:
                return int(text)
        except ValueError:
            pass
        limit = f"from {least} to {most:,}" if most < 2**63 - 1 else f"of at least {least}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limit}")

    return parse


def real(wanted: str, accept: Callable[[float], bool]) -> Callable[[str], float]:
    """A flag type: a finite number that `accept` takes, which `wanted` puts in words."""

    def parse(text: str) -> float:
        try:
            if math.isfinite(float(text)) and accept(float(text)):
                return float(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a number {wanted}")

    return parse


def split_name(text: str) -> str:
    """A flag type: a split, by any of the words that import takes for it."""
    word = text.casefold().removesuffix("ing")
    return "valid" if word in ("valid", "val", "validation", "dev") else word if word in ("train", "test") else text


def size_or_zero(text: str) -> int:
    return 0 if text == "0" else size(text)


def size(text: str) -> int:
    """A flag type: bytes, written like 2G."""
    try:
        return parse_size(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
