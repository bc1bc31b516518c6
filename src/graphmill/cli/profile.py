"""`graphmill profile`"""

import argparse
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphmill.cli.command import Commands, Result, add_command, add_verbatim_flag, whole
from graphmill.cli.paths import RUN, kind_of
from graphmill.support.errors import InputError

_MODES = (
    "all (the default), communication_time or communication_matrix; a summary: cann_api_sum, hccl_sum, "
    "compute_op_sum or mstx_sum; or an installed recipe"
)


def register(commands: Commands) -> None:
    parser = add_command(commands, "profile", "Find the rank, link or operation that slows a distributed run.", run)
    holds = "holds Ascend profiles, torch.profiler traces, or a run trained with --profile"
    parser.add_argument("folder", type=Path, nargs="?", metavar="DIR", help=holds)
    parser.add_argument("-d", "--collection-path", "--profiling-path", type=Path, metavar="DIR", help="the same")
    parser.add_argument("-m", "--mode", default="all", help=_MODES)
    parser.add_argument(
        "-o",
        "--output-path",
        "--output",
        "--out",
        type=Path,
        metavar="DIR",
        help="default: cluster_analysis_output inside DIR",
    )
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another run's profiles to compare with")
    parser.add_argument("--strict", action="store_true", help="refuse a truncated or foreign file; do not skip it")
    parser.add_argument("--force", action="store_true", help="replace earlier results that differ")
    add_verbatim_flag(parser.add_argument)
    summaries = parser.add_argument_group("for the summaries")
    summaries.add_argument("--parallel-mode", choices=["concurrent", "sequential"], help="default: concurrent")
    summaries.add_argument("--export-type", choices=["db", "notebook", "text"], help="default: db")
    summaries.add_argument(
        "--top-num", type=whole(1), metavar="N", help="hccl_sum: the slowest N operations (default 15)"
    )
    summaries.add_argument("--exclude-op-name", action="store_true", default=None, help="compute_op_sum: by type only")


def run(args: argparse.Namespace) -> Result:
    if (args.folder is None) == (args.collection_path is None):
        raise InputError("give one folder of profiles, as in `graphmill profile DIR` or with -d DIR.")
    folder = args.folder or args.collection_path
    if kind_of(folder) is RUN and not any(path.is_dir() for path in folder.iterdir()):
        raise InputError(f"{folder}: was trained without --profile, so it has no trace. Train again with that flag.")
    with _without_overheads():
        from graphmill.profile import analyse
        from graphmill.profile.exports.terminal import format_analysis
        from graphmill.profile.recipes.recipe import is_built_in

        names = "baseline", "strict", "force", "verbatim", "parallel_mode", "export_type", "top_num", "exclude_op_name"
        options = {name: getattr(args, name) for name in names}
        fields = analyse(folder, args.mode, output=args.output_path, diagnose=args.json, **options)
    return Result(fields, format_analysis(fields), abrupt=is_built_in(args.mode))


@contextmanager
def _without_overheads() -> Iterator[None]:
    """An analysis makes millions of objects and no cycles. It multiplies no matrices either, and the threads that
    NumPy's BLAS starts would spin on the other cores for much of a short run."""
    collecting, blas_chosen = gc.isenabled(), "OPENBLAS_NUM_THREADS" in os.environ
    gc.disable()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        yield
    finally:
        if not blas_chosen:
            del os.environ["OPENBLAS_NUM_THREADS"]
        if collecting:
            gc.enable()
