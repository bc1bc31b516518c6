"""The `graphmill` command: parsing, output and exit statuses."""

import argparse
import errno
import io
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
from graphmill.cli.parser import Parser
from graphmill.support.errors import InputError, Interrupted, RankFailed, printable
from graphmill.support.threads import set_threads

COMMANDS = ["import", "generate", "info", "train", "predict", "eval", "explain", "features", "export", "serve"]
COMMANDS += ["report", "gnn", "kge", "stream", "rollback", "share", "partition", "profile", "dglke", "warmup"]
FAILED, BAD_INPUT, SIGNALLED = 1, 2, 128

_SUMMARY = "Graph neural networks and knowledge-graph embeddings on large graphs:\ntables in, predictions out."
_FIRST_STEPS = """from tables to predictions:
  graphmill import shop --from tables/
  graphmill train shop --out run --for customers \\
      --target "count(*) = 0" --over orders --window 30d
  graphmill predict run --out predictions.csv

Exit status 0 is success, 2 bad usage or input, and 1 a lack of memory or a
failed rank."""
_USUAL_REMEDY = "Check the path, its permissions and the room on its disk."
_REMEDIES: dict[int | None, str] = {
    errno.ENOENT: "Check the path.",
    errno.EISDIR: "Name a file.",
    errno.ENOSPC: "Make room on the disk.",
    errno.EMFILE: "Raise the limit, as with `ulimit -n 4096`.",
}


def build_parser(first_word: str = "") -> argparse.ArgumentParser:
    """With every command, or if `first_word` names one, with that alone: the others would only add to its start-up."""
    parser = Parser("graphmill", description=_SUMMARY, epilog=_FIRST_STEPS)
    parser.add_argument("--version", action="version", version=f"graphmill {__version__}")
    add_common_flags(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [first_word] if first_word in COMMANDS else COMMANDS:
        import_module(f"graphmill.cli.{name}{'_' * iskeyword(name)}").register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = _normalise(sys.argv[1:] if argv is None else argv) or ["help"]
    words = [*words[1:], "--help"] if words[0] == "help" else words
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal's encoding lacks must not cost the result.
        sys.stdout.reconfigure(errors="backslashreplace")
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
        return _fail(f"{place}{error.strerror or error}. {_REMEDIES.get(error.errno, _USUAL_REMEDY)}")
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
    if result.abrupt and argv is None:
        sys.stderr.flush()
        os._exit(result.status)
    return result.status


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
