"""Running each kind's commands, several kinds at once."""

import io
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from graphmill.kernels.compiler import ahead
from graphmill.settings.warmup import KINDS
from graphmill.support.errors import InputError
from graphmill.support.threads import thread_count
from graphmill.warmup.samples import write_samples

Main = Callable[[Sequence[str]], int]


def warm_up(kinds: Sequence[str], main: Main) -> Iterator[tuple[str, float]]:
    """Yields each kind when it is done, with its seconds. `main` is the command line's."""
    context, earlier = multiprocessing.get_context("spawn"), set(multiprocessing.active_children())
    with (
        TemporaryDirectory(prefix="graphmill-warmup-") as folder,
        ProcessPoolExecutor(min(len(kinds), thread_count()), context, _begin) as pool,
    ):
        try:
            started = {pool.submit(rehearse, KINDS[kind], Path(folder, kind), main): kind for kind in kinds}
            for done in as_completed(started):
                yield started[done], done.result()
        except BaseException:  # The pool would first finish every kind.
            for worker in set(multiprocessing.active_children()) - earlier:
                worker.kill()
            raise


def rehearse(commands: Sequence[str], folder: Path, main: Main) -> float:
    began = time.perf_counter()
    write_samples(folder)
    os.chdir(folder)
    for command in commands:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as notices:
            status = main([*command.split(), "--threads", "2"])
        if status:
            raise InputError(f"`graphmill {command}` failed: {notices.getvalue().rpartition('error: ')[2].strip()}")
    return time.perf_counter() - began


def _begin() -> None:
    def end_with_the_command() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_the_command, daemon=True).start()
    if named := os.environ.get("NUMBA_CACHE_DIR"):  # The commands run in another folder.
        os.environ["NUMBA_CACHE_DIR"] = str(Path(named).absolute())
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # These are the CPU's kernels.
    ahead.enabled = False  # The other kinds keep the cores busy.
