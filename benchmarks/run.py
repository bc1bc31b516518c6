"""Run benchmarks, and put what they print on docs/benchmarks.md. Then redraw the README's figures and chart from it.

    python benchmarks/run.py [NAME ...]                all that this machine can run, or those named
    python benchmarks/run.py --from-output FILE NAME   take what a script printed earlier, on this machine
    python benchmarks/run.py --headlines               only redraw

A benchmark that fails or cannot run keeps its figures. The status is 1 if one failed, or a named one could not run.
"""

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path

from driver import headlines, page, peers
from driver.catalogue import BENCHMARKS, Benchmark

ROOT = Path(__file__).resolve().parents[1]
PAGE, CHART, README = "docs/benchmarks.md", "docs/speed.svg", "README.md"


class Runner:
    def __init__(self, work: Path, peer_folder: Path, shared: Path) -> None:
        places = {"DATA": shared / "data", "SHARED": shared, "PEERS": peer_folder, "WORK": work}
        self.places = {name: path.resolve() for name, path in places.items()}

    def words(self, command: str) -> list[str]:
        program, *words = shlex.split(command)
        words = [re.sub(f"^({'|'.join(self.places)})", lambda name: str(self.places[name[0]]), word) for word in words]
        return [sys.executable, *["-m", "graphmill"] * (program == "graphmill"), *words]

    def lacks(self, benchmark: Benchmark) -> list[str]:
        words = " ".join([*benchmark.before, benchmark.command]).split()
        outside = [word for word in words if word.startswith(("DATA", "SHARED"))]
        lacking = [word for word in outside if not Path(self.words(f"python {word}")[1]).exists()]
        programs = {
            *benchmark.programs,
            *("micromamba" for name in self.to_install(benchmark) if peers.PEERS[name].conda),
        }
        lacking += sorted(program for program in programs if not shutil.which(program))
        return lacking + ["a GPU"] * (benchmark.needs_gpu and not has_gpu())

    def to_install(self, benchmark: Benchmark) -> list[str]:
        return [name for name in benchmark.peers if not peers.is_installed(name, self.places["PEERS"])]

    def run(self, benchmark: Benchmark) -> str:
        self.places["WORK"].mkdir(parents=True, exist_ok=True)
        for name in self.to_install(benchmark):
            print(f"installing {name}", file=sys.stderr, flush=True)
            peers.install(name, self.places["PEERS"])
        for command in benchmark.before:
            subprocess.run(self.words(command), cwd=ROOT, stdout=sys.stderr, check=True)
        return subprocess.check_output(self.words(benchmark.command), cwd=ROOT, text=True)

    def figures(self, benchmark: Benchmark, printed: str) -> str:
        if not printed.strip():
            raise ValueError("it printed nothing")
        for name in sorted(self.places, key=self.places.get, reverse=True):  # The page names no folder of this machine.
            printed = printed.replace(str(self.places[name]), name)
        return f"{page.as_markdown(printed)}\n\n*By `{benchmark.command}`, on {machine()}, {date.today()}.*"


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def measure(name: str, runner: Runner, path: Path, printed: str | None) -> str:
    """What became of it. The page is read anew, since hours may have passed."""
    benchmark = BENCHMARKS[name]
    if printed is None and (lacking := runner.lacks(benchmark)):
        return f"skipped: it needs {', '.join(lacking)}"
    print(f"{name}: {benchmark.command}", file=sys.stderr, flush=True)
    try:
        figures = runner.figures(benchmark, runner.run(benchmark) if printed is None else printed)
    except (subprocess.CalledProcessError, ValueError) as error:
        print(getattr(error, "output", None) or "", end="", file=sys.stderr)
        return f"failed: {error}"
    path.write_text(page.with_figures(path.read_text("utf-8"), name, figures), "utf-8")
    return "written"


def redraw(root: Path) -> None:
    groups, readme = headlines.read((root / PAGE).read_text("utf-8")), root / README
    readme.write_text(page.with_figures(readme.read_text("utf-8"), "headlines", headlines.table(groups)), "utf-8")
    (root / CHART).write_text(headlines.chart(groups), "utf-8")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--list", action="store_true", help="print each benchmark's commands")
    parser.add_argument("--headlines", action="store_true")
    parser.add_argument("--from-output", type=Path, metavar="FILE")
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks/scratch", help="for generated graphs")
    parser.add_argument("--peers", type=Path, help="the peers' environments (default: WORK/peers)")
    parser.add_argument("--shared", type=Path, default=os.environ.get("GRAPHMILL_SHARED", ROOT.parent / "shared"))
    parser.add_argument("--into", type=Path, default=ROOT, help=f"a folder with copies of {README} and {PAGE}")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"{', '.join(sorted(unknown))}: there is no such benchmark. Choose from {', '.join(BENCHMARKS)}.")
    if args.from_output and len(args.names) != 1:
        parser.error("--from-output takes the output of one benchmark. Name it.")
    if args.list:
        for name, benchmark in BENCHMARKS.items():
            print(name, *benchmark.before, benchmark.command, sep="\n    ")
        return 0

    runner, outcomes = Runner(args.work, args.peers or args.work / "peers", args.shared), {}
    for name in [] if args.headlines else args.names or BENCHMARKS:
        outcomes[name] = measure(name, runner, args.into / PAGE, args.from_output and args.from_output.read_text())
    for name, outcome in outcomes.items():
        print(f"{name}: {outcome}")
    redraw(args.into)
    return int(any(one.startswith(("failed", "skipped") if args.names else "failed") for one in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
