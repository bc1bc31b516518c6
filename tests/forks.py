"""Real Python processes that start with PyTorch and Numba loaded, which saves three seconds each.

A server, which runs this file, imports those libraries and nothing of graphmill's. Each process is a fork of it that is
handed to the caller as its own child, so signals, exit statuses, pipes and `getppid` are as ever. A test of what a
process loads, of its memory or of how it starts needs `subprocess` instead.
"""

import ctypes
import gc
import inspect
import json
import os
import resource
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

SERVER_NAME = "fork server"  # in /proc, where a fork has the server's command line and environment
_LIBRARIES = "numpy.random", "pytest", "scipy.sparse", "torch", "torch.distributed.run"
_READ_AT_START = "PYTHON", "OMP_", "OPENBLAS_", "MKL_", "NUMBA_", "TRITON_", "CUDA_", "LD_", "LC_", "LANG"
_READ_LATER = "PYTHONPATH", "OMP_NUM_THREADS", "NUMBA_CACHE_DIR"
_START_RANKS = {"--procs", "torch.distributed.run"}
# Variables of a fork's environment: a namespace to enter as by `ip netns exec`, and the bytes that a file may have.
NETWORK, LARGEST_FILE = "FORK_NETWORK", "FORK_LARGEST_FILE"
_PIPES = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER, _CLONE_NEWNET = 15, 36, 0x40000000

_connection = _settings = None  # of this process's server
_asking = threading.Lock()


class Popen(subprocess.Popen):
    """Forks for `python -m` and `python -c`. What a fork could not honour starts in the usual way."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        python, *words = map(str, given["args"])
        words, environment = words[words[:1] == ["-u"] :], dict(given["env"] or os.environ)
        is_plain = python == sys.executable and words[0] in ("-m", "-c")
        if not is_plain or given["preexec_fn"] or given["pass_fds"] or _settings_of(environment) != _settings:
            return super()._execute_child(*arguments)
        streams = [number if given[end] == -1 else given[end] for number, end in enumerate(_PIPES[:1] + _PIPES[3::2])]
        is_unbuffered = given["args"][1] == "-u" or bool(environment.get("PYTHONUNBUFFERED"))
        request = words, environment, str(Path(given["cwd"] or "").absolute()), given["start_new_session"]
        with _asking, _adopting_orphans():
            socket.send_fds(_connection, [json.dumps([*request, is_unbuffered]).encode()], streams)
            self.pid, self._child_created = int(_connection.recv(32)), True
        return self._close_pipe_fds(*(given[end] for end in _PIPES))


def run(command, **options):
    """Like `subprocess.run` with `capture_output` and `text`."""
    with Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            printed = process.communicate()
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *printed)


@contextmanager
def serving():
    """Outside this, and off Linux, `Popen` is the usual one."""
    global _connection, _settings
    if sys.platform != "linux":
        yield
        return
    _connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command, _settings = [sys.executable, __file__, str(theirs.fileno())], _settings_of(os.environ)
    with theirs:
        server = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    try:
        yield
    finally:
        _settings = None
        _connection.close()
        server.kill()
        server.wait()


def _settings_of(environment):
    return {key: environment[key] for key in environment if key.startswith(_READ_AT_START) and key not in _READ_LATER}


def _prctl(option, value):
    assert ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0


@contextmanager
def _adopting_orphans():
    """Linux gives an orphan to the nearest ancestor that asks for it."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _serve(connection):
    """Returns only in a fork, with the words that it is to run."""
    global _connection, _settings
    _prctl(_PR_SET_NAME, SERVER_NAME.encode())
    while True:
        request, streams, *_ = socket.recv_fds(connection, 1 << 20, 3)
        if not request:
            os._exit(0)
        if not (between := os.fork()):
            break
        for stream in streams:
            os.close(stream)
        os.waitpid(between, 0)
    between = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == between:
        time.sleep(0.001)
    words, *request = json.loads(request)
    _become(streams, *request)
    with connection:
        connection.send(str(os.getpid()).encode())
    _settings = None
    if _START_RANKS.intersection(words):  # They must be its children, so it needs a server of its own.
        _connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not os.fork():
            _connection.close()
            with Path(os.devnull).open("r+") as nothing:
                for number in range(3):
                    os.dup2(nothing.fileno(), number)
            return _serve(theirs)
        theirs.close()
        _settings = _settings_of(os.environ)
    return words


def _become(streams, environment, folder, has_session, is_unbuffered):
    """All that a new interpreter would have taken from its surroundings."""
    import numpy as np
    import torch

    if has_session:
        os.setsid()
    if network := environment.pop(NETWORK, None):
        with Path("/run/netns", network).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0
    if size := environment.pop(LARGEST_FILE, None):
        sys.dont_write_bytecode = True  # Python would keep a file that was cut short.
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), int(size)))
    os.chdir(folder)
    for number, (stream, name) in enumerate(zip(streams, ("stdin", "stdout", "stderr"), strict=True)):
        os.dup2(stream, number)
        os.close(stream)
        errors = getattr(sys, name).errors
        file = os.fdopen(number, "rww"[number], 1 if number == 2 or is_unbuffered else -1, errors=errors, closefd=False)
        vars(sys).update({name: file, f"__{name}__": file})
    inherited = _python_path()
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = _python_path() + [place for place in sys.path if place not in inherited]
    tempfile.tempdir = None
    np.random.seed()
    torch.default_generator.seed()
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    _prctl(_PR_SET_NAME, (f"rank {environment['RANK']}" if "RANK" in environment else "python").encode())


def _python_path():
    return [str(Path(place).absolute()) for place in os.environ.get("PYTHONPATH", "").split(os.pathsep) if place]


def _run(kind, program, *arguments):
    sys.argv[:] = kind, *arguments
    sys.path.insert(0, str(Path.cwd()) if kind == "-m" else "")
    if kind == "-m":
        sys.modules.pop(program, None)
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = ModuleType("__main__")
        exec(compile(program, "<string>", "exec"), vars(main))


def _main():
    del sys.path[0]
    subprocess.Popen = Popen  # before torchrun imports the name
    gc.disable()
    for name in _LIBRARIES:
        import_module(name)
    import_module("numba.core.registry").cpu_target.target_context.refresh()
    gc.freeze()  # or a fork's collections would copy all these pages
    gc.enable()
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))


if __name__ == "__main__":
    _main()
