"""`graphmill warmup`"""

import argparse
import logging
import time

from graphmill.cli.command import Commands, Result, add_command
from graphmill.settings.warmup import KINDS
from graphmill.support.errors import InputError

log = logging.getLogger("graphmill")


def register(commands: Commands) -> None:
    parser = add_command(commands, "warmup", "Compile the kernels now, as for an image, so that no job has to.", run)
    parser.add_argument("kinds", nargs="*", type=_kind, metavar="KIND", help=f"{', '.join(KINDS)} (default: all)")


def _kind(text: str) -> str:
    if text not in KINDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a kind of task. Choose from {', '.join(KINDS)}")
    return text


def run(args: argparse.Namespace) -> Result:
    from graphmill.cli.main import main
    from graphmill.kernels.compiler import cache
    from graphmill.warmup.rehearsal import warm_up

    wanted, folder = cache.places()[0], cache.location()
    if folder is None or (folder != wanted and cache.is_named()):
        raise InputError(
            f"{wanted}: kernels cannot be kept here: it cannot be written to, or other users can write to it. "
            "Set NUMBA_CACHE_DIR to a folder of your own."
        )
    began, before, seconds = time.perf_counter(), set(folder.glob("*/*.nbc")), {}
    kinds = list(dict.fromkeys(args.kinds or KINDS))
    for kind, taken in warm_up(kinds, main):
        log.info(f"{kind}: {taken:.1f} s")
        seconds[kind] = round(taken, 1)
    compiled, taken = len(set(folder.glob("*/*.nbc")) - before), round(time.perf_counter() - began, 1)
    fields = {"cache": str(folder), "compiled": compiled, "seconds": taken, "kinds": {k: seconds[k] for k in kinds}}
    return Result(fields, f"{folder}: {compiled} kernels compiled in {taken} s")
