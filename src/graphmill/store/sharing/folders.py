"""Folders in shared memory: where they are, who owns them, and whether there is room."""

import errno
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphmill.store.sharing import janitor
from graphmill.support.errors import InputError
from graphmill.support.memory import available_memory, format_size

if sys.platform != "win32":
    import fcntl

ROOT_VARIABLE = "GRAPHMILL_SHM_DIR"
MAX_NAME_BYTES = 100
NO_ROOM = (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT, errno.EFBIG)
_CLAIM_SECONDS = 0.5  # Whoever looks at a folder holds its lock for a moment. Only an owner holds it for longer.


def root() -> Path:
    """Without /dev/shm, as on macOS, mapped temporary files are shared through the page cache just the same."""
    default = "/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir()
    return Path(os.environ.get(ROOT_VARIABLE) or default).absolute()


def is_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*", name)) and len(name.encode()) <= MAX_NAME_BYTES


def check_name(name: str, what: str) -> str:
    if not is_name(name):
        raise InputError(
            f"{name!r} cannot be the name of {what}. Use letters, digits and '_', after the first also '.' and '-', "
            f"and at most {MAX_NAME_BYTES} bytes."
        )
    return name


def folder_of(name: str) -> Path:
    """Each user has names of their own. Those that start with + are graphmill's."""
    if sys.platform == "win32":
        raise InputError("shared graphs need Linux or macOS. Open the store in each process: its pages are shared too.")
    return root() / f"graphmill-{os.getuid()}-{name}"


def is_shared(name: str) -> bool:
    return sys.platform != "win32" and is_name(name) and has_owner(folder_of(name))


def shared_names() -> list[str]:
    """Of this user's graphs. Looking also removes what was left by an owner that died along with its janitor."""
    prefix = folder_of("").name
    names = []
    for folder in sorted(root().glob(f"{prefix}*")):
        with suppress(InputError):
            if has_owner(folder):
                names.append(folder.name.removeprefix(prefix))
    return list(filter(is_name, names))


def has_owner(folder: Path) -> bool:
    """A folder that has none is removed."""
    with _opened(folder) as descriptor:
        if descriptor is None:
            return False
        if not _try_lock(descriptor, fcntl.LOCK_SH):
            return True
        if _try_lock(descriptor, fcntl.LOCK_EX):  # Of several who look at once, one removes it.
            janitor.discard(descriptor, folder)
        return False


@contextmanager
def owning(name: str) -> Iterator[Path]:
    """A new folder that only this user can enter. It is gone after the block, or a moment after the process."""
    folder, deadline = folder_of(name), time.monotonic() + _CLAIM_SECONDS
    shared_names()
    while True:
        try:
            folder.mkdir(0o700)
        except FileExistsError:
            if has_owner(folder) and time.monotonic() > deadline:
                raise InputError(
                    f"a graph is already shared as {name!r}. Choose another --name, or end the process that shares it."
                ) from None
            time.sleep(0.01)
            continue
        except OSError as error:
            raise InputError(
                f"{root()}: cannot hold shared memory: {error.strerror}. Name another folder in {ROOT_VARIABLE}."
            ) from error
        with _opened(folder) as descriptor:
            # Until it is locked, it looks abandoned to others, who may remove it.
            if descriptor is not None and _try_lock(descriptor, fcntl.LOCK_EX) and janitor.still_at(descriptor, folder):
                try:
                    _start_janitor(folder)
                    yield folder
                finally:
                    janitor.discard(descriptor, folder)
                return


def check_room(size: int, what: str) -> None:
    """A file system in memory may promise more than the machine has, so both are asked."""
    free, memory = shutil.disk_usage(root()).free, available_memory()
    if size > free:
        raise out_of_room(size, what)
    if size > memory and _is_in_memory(root()):
        raise InputError(
            f"{what} needs {format_size(size)} of shared memory, and only {format_size(memory)} of memory is "
            f"available. End other programs, raise the container's limit, or name a folder on disk in {ROOT_VARIABLE}."
        )


def out_of_room(size: int, what: str) -> InputError:
    usage = shutil.disk_usage(root())
    return InputError(
        f"{what} needs {format_size(size)} of shared memory, and {root()} has {format_size(usage.free)} free of "
        f"{format_size(usage.total)}. Enlarge it (`docker run --shm-size`, an emptyDir with `medium: Memory` in "
        f"Kubernetes, or `mount -o remount,size=`), or name another folder in {ROOT_VARIABLE}."
    )


@contextmanager
def _opened(folder: Path) -> Iterator[int | None]:
    """None if it does not exist. Anyone can write to the root, so a folder there is not trusted for its name."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = None
    except OSError as error:
        raise _not_ours(folder) from error
    if descriptor is None:
        yield None
        return
    try:
        facts = os.fstat(descriptor)
        if facts.st_uid != os.getuid() or facts.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise _not_ours(folder)
        yield descriptor
    finally:
        os.close(descriptor)


def _not_ours(folder: Path) -> InputError:
    return InputError(f"{folder}: is not a folder of this user's alone, so it is not used. Choose another name.")


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _start_janitor(folder: Path) -> None:
    with _opened(folder) as descriptor:  # Opened again: the owner's descriptor would share its lock.
        assert descriptor is not None
        subprocess.run(
            [sys.executable, "-I", "-S", janitor.__file__, str(descriptor), str(folder)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[descriptor],
            cwd="/",
            start_new_session=True,
        )


def _is_in_memory(folder: Path) -> bool:
    with suppress(OSError):
        device = folder.stat().st_dev
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
        return bool(re.search(rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) ", mounts))
    return False
