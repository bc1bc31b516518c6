"""The `graphmill` command: parsing, output and exit statuses."""

import argparse
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from keyword import iskeyword

from graphmill import __version__
from graphmill.cli.command import Result, add_common_flags
from graphmill.support.errors import InputError, Interrupted, RankFailed
from graphmill.support.threads import set_threads

COMMANDS = ["import", "generate", "info", "share", "partition", "gnn", "kge", "dglke", "stream", "rollback", "profile"]
COMMANDS += ["serve", "report"]
FAILED, BAD_INPUT, SIGNALLED = 1, 2, 128


def build_parser(first_word: str = "") -> argparse.ArgumentParser:
    """With every command, or if `first_word` names one, with that alone: the others would only add to its start-up."""
    parser = argparse.ArgumentParser(
        "graphmill",
        description="Graph neural networks and knowledge-graph embeddings on large graphs: tables in, predictions out.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"graphmill {__version__}")
    add_common_flags(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [first_word] if first_word in COMMANDS else COMMANDS:
        import_module(f"graphmill.cli.{name}{'_' * iskeyword(name)}").register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = _normalise(sys.argv[1:] if argv is None else argv) or ["--help"]
    # A seed of None means "not given", which a resumed run tells apart from 0.
    args = build_parser(words[0]).parse_args(words, argparse.Namespace(json=False, threads=None, seed=None))
    logger, notices = logging.getLogger("graphmill"), _Notices()
    logger.addHandler(notices)
    logger.setLevel(logging.INFO)
    try:
        if args.threads:
            set_threads(args.threads)
        with redirect_stdout(sys.stderr):  # Whatever a library prints, stdout holds the result alone.
            result: Result = args.run_command(args)
    except InputError as error:
        return _fail(str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}. Check the path, its permissions and the room on its disk.")
    except MemoryError as error:
        return _fail(f"out of memory. {error}. Use a smaller --batch-size, --fanout or --memory.", FAILED)
    except RankFailed as error:
        return _fail(str(error), FAILED)
    except KeyboardInterrupt as stop:
        print(str(stop) or "interrupted", file=sys.stderr)
        return SIGNALLED + (stop.signal if isinstance(stop, Interrupted) else signal.SIGINT)
    finally:
        logger.removeHandler(notices)
    if result.silent:
        return result.status
    try:
        print(json.dumps(result.fields, allow_nan=False) if args.json else printable(result.text), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Python would try again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return result.status


def printable(text: str) -> str:
    """Users' text must not steer the terminal, so control characters are shown as escapes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(printable(prefix + record.getMessage()), file=sys.stderr, flush=True)


def _fail(message: str, status: int = BAD_INPUT) -> int:
    print(printable(f"error: {message}"), file=sys.stderr)
    return status


def _normalise(words: Sequence[str]) -> list[str]:
    """Let long flags take `_` for `-`, and values that start like a negative number, as in `--fanout -1,-1`."""
    result: list[str] = []
    for position, word in enumerate(words):
        if word == "--":
            return [*result, *words[position:]]
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            result.append(flag.replace("_", "-") + equals + value)
        elif re.match(r"-\d", word) and result and re.fullmatch(r"--[\w-]+", result[-1]):
            result[-1] += f"={word}"
        else:
            result.append(word)
    return result
