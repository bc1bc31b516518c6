"""One rank's profile, whatever wrote it, and what becomes of files that cannot be read."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from graphmill.profile.tables import Annotation, Overview, Timings
from graphmill.support.errors import InputError
from graphmill.support.threads import parallel_ranges

MAX_RANK = 1 << 20
MAX_READERS = 4  # Decoding holds the GIL, so more threads would cost memory and gain nothing.

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class UnreadableFile(InputError):
    """A truncated or foreign file. Unlike other input errors, it need not end the analysis."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path, self.cause = path, cause


class FaultLog:
    """Warns of each fault in a file once, or refuses the file if `strict`."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.causes: dict[Path, str] = {}
        self.repairs: set[tuple[Path, str]] = set()  # of files that were read all the same

    def report(self, path: Path, cause: str, outcome: str = "It is skipped.") -> None:
        if self.strict:
            raise InputError(f"{path}: {cause}. Collect or copy it again, or leave out --strict to go on without it.")
        if path not in self.causes:
            self.causes[path] = cause
            logging.getLogger("graphmill").warning("%s: %s. %s", path, cause, outcome)

    def repaired(self, path: Path, cause: str, *, lossless: bool = False) -> None:
        if self.strict and not lossless:
            self.report(path, cause)
        if (path, cause) not in self.repairs:
            self.repairs.add((path, cause))
            outcome = "It is read as the profiler meant it." if lossless else "The figures leave such events out."
            logging.getLogger("graphmill").warning("%s: %s. %s", path, cause, outcome)

    @contextmanager
    def skipping(self) -> Iterator[None]:
        try:
            yield
        except UnreadableFile as error:
            self.report(error.path, error.cause)


class Capture(ABC):
    """One rank's profile. Each method returns a common table, which is empty if the capture lacks the data."""

    source: str  # which profiler wrote it, in which form
    rank: int
    path: Path
    taken: tuple[int, ...]  # orders two captures of one rank

    @abstractmethod
    def overview(self) -> Overview: ...

    def runtime_calls(self) -> Timings:
        """Host calls into CANN, CUDA or HIP, labelled (name,)."""
        return Timings()

    def kernels(self) -> Timings:
        """Compute operations, labelled (type, core, name, input shapes)."""
        return Timings()

    def collective_calls(self) -> Timings:
        """Communication operations, labelled (type, name, group)."""
        return Timings()

    def annotations(self) -> list[Annotation]:
        """The ranges that the user marked: `name`, `step`, `framework_ns`, `runtime_ns` and `device_ns`."""
        return []

    def host_work(self) -> Timings:
        """Time on the host outside `kernels`, labelled (name,). Nested time counts for the inner span only."""
        return Timings()


def parallel_map(work: Callable[[_Item], _Result], items: Iterable[_Item], concurrent: bool = True) -> list[_Result]:
    """Map over files on a few threads. SQLite, zlib and NumPy release the GIL, and nothing needs serialising."""
    items = list(items)
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    waiting = iter(range(len(items)))

    def read(*_: int) -> None:
        while not errors and (at := next(waiting, None)) is not None:
            try:
                results[at] = work(items[at])
            except BaseException as error:
                errors[at] = error

    parallel_ranges(read, MAX_READERS if concurrent else 1, 1)
    if errors:
        raise errors[min(errors)]  # The same, whichever thread was quicker.
    return results
