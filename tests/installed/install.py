"""Install the last commit as users do, on the Python that runs this, and run every command and tutorial elsewhere.

    python3.10 tests/installed/install.py [--oldest] [--work DIR] [JOB ...]

It installs by the git URL and then as a wheel, and checks that both give the same files. Each runs the tutorials. The
environment sees this Python's own packages, so a PyTorch that is there already is not downloaded again. This script
needs none.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXTRAS = "[serve,metis,tensorboard]"
TUTORIALS = "tutorials"


def lowest_versions(pyproject):
    """Any PyTorch of the lowest series will do, since that one is too large to fetch without need."""
    claimed = re.findall(r'"([\w-]+)>=([\d.]+)', pyproject[pyproject.index("dependencies") : pyproject.index("dev =")])
    return [f"{name}=={version}{'.*' * (name == 'torch')}" for name, version in claimed]


def check(work, oldest, jobs):
    source, python = work / "source", work / ("venv/Scripts/python.exe" if os.name == "nt" else "venv/bin/python")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        subprocess.run(command, cwd=work, env=environment | {"NUMBA_CACHE_DIR": str(work / "kernels")}, check=True)

    def pip(*words):
        run(python, "-m", "pip", "--quiet", *words)

    def installed_files():
        (package,) = work.glob(
            "venv/Lib/site-packages/graphmill" if os.name == "nt" else "venv/lib/*/site-packages/graphmill"
        )
        return {path: path.read_bytes() for path in package.rglob("*.*") if "__pycache__" not in path.parts}

    def tutorials():
        if not jobs or TUTORIALS in jobs:
            run(python, shutil.copy(Path(__file__).with_name("tutorials.py"), work), work / TUTORIALS)

    for folder in source, work / "wheel", work / TUTORIALS:
        shutil.rmtree(folder, ignore_errors=True)
    run("git", "clone", "--quiet", ROOT, source)
    shutil.copytree(source / "docs/tutorials", work / TUTORIALS)
    shutil.copy(source / "examples/tutorial.ipynb", work / TUTORIALS)
    run(sys.executable, "-m", "venv", "--system-site-packages", work / "venv")
    lowest = lowest_versions((source / "pyproject.toml").read_text()) if oldest else []
    (work / "lowest.txt").write_text("\n".join(lowest))
    pip("uninstall", "--yes", "graphmill")  # from an earlier run in this folder
    pip("install", "--constraint", "lowest.txt", f"git+{source.as_uri()}")
    run(python, "-c", "import graphmill as gm; [getattr(gm, name) for name in gm.__all__]")  # It needs no extra.
    from_git = installed_files()
    pip("install", "--constraint", "lowest.txt", "pandas", "graphmill[serve]")  # the extra of the one that is there
    tutorials()
    pip("wheel", "--no-deps", "--wheel-dir", "wheel", source)
    (wheel,) = work.glob("wheel/graphmill-*-py3-none-any.whl")
    pip("uninstall", "--yes", "graphmill")
    pip("install", "--constraint", "lowest.txt", f"{wheel}{EXTRAS}")
    if installed_files() != from_git:
        sys.exit("The git URL and the wheel install different files.")
    shutil.rmtree(source, ignore_errors=True)  # Windows keeps git's read-only files.
    run(python, "-m", "pip", "list")
    tutorials()
    if (others := [job for job in jobs if job != TUTORIALS]) or not jobs:
        run(python, shutil.copy(Path(__file__).with_name("every_command.py"), work), *others)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="tutorials, or one of every_command.py (default: all)")
    parser.add_argument("--oldest", action="store_true", help="with the lowest libraries that pyproject.toml admits")
    parser.add_argument("--work", type=Path, help="keeps the environment for the next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (work := (args.work or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        check(work, args.oldest, args.jobs)


if __name__ == "__main__":
    main()
