"""Time `graphmill profile` against msprof-analyze and HolisticTraceAnalysis, on the same inputs in the same run.

    python benchmarks/profile_speed.py --shared ../shared --msprof ENV/bin/msprof-analyze --hta-python ENV/bin/python

Every time is a whole command, start-up included, on warm file caches and compiled bytecode. graphmill's is the median
of runs on either side of the peer's. Memory is the peak resident size of all of a command's processes together. Each
case also checks that both tools give the same answers. `--only scaling` needs no peer. Linux only.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from profile_agreement import SUMMARIES, differences

HTA = """
import json, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
times = analysis.get_temporal_breakdown(visualize=False).merge(analysis.get_comm_comp_overlap(visualize=False))
times.sort_values("rank").to_json(sys.argv[2], orient="records")
"""
CASES = [f"{flavour}-{ranks}-all" for flavour in ("text", "db") for ranks in (64, 256)]
CASES += [f"db-64-{mode}" for mode in SUMMARIES] + ["kineto", "kineto-small", "scaling"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def resident_mib(pid: int) -> float:
    total = 0.0
    with suppress(OSError):
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(resident_mib(int(child)) for child in children.read_text().split())
    return total


def measure(command: list, output: Path) -> tuple[float, float]:
    """Seconds and MiB."""
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    sizes, ended = [0.0], threading.Event()

    def watch() -> None:
        while not ended.wait(0.1):
            sizes.append(resident_mib(process.pid))

    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=ENVIRONMENT)
    threading.Thread(target=watch).start()
    status = process.wait()
    seconds = time.perf_counter() - start
    ended.set()
    if status:
        sys.exit(f"exit status {status} from: {' '.join(map(str, command))}")
    return seconds, max(sizes)


def ours(collection: Path, mode: str, output: Path, runs: int) -> list[tuple[float, float]]:
    command = [sys.executable, "-m", "graphmill", "profile", "-d", collection, "-m", mode, "-o", output]
    return [measure(command, output) for _ in range(runs)]


def ascend_cluster(args: argparse.Namespace, flavour: str, ranks: int) -> Path:
    folder = args.work / f"{flavour}{ranks}"
    if not (folder / "truth.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        shape = ["--flavour", flavour, "--ranks", str(ranks), "--steps", "3", "--layers", "200"]
        subprocess.run([sys.executable, args.shared / "peers/make_ascend_profiles.py", folder, *shape], check=True)
    return folder


def kineto_cluster(args: argparse.Namespace) -> Path:
    folder = args.work / "kineto8"
    if not (folder / "rank7.json.gz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        trace = gzip.decompress((args.shared / "data/profiles/kineto_nccl_6step/rank3.json.gz").read_bytes())
        for rank in range(8):
            renumbered = trace.replace(b'"rank": 3', b'"rank": %d' % rank, 1)
            (folder / f"rank{rank}.json.gz").write_bytes(gzip.compress(renumbered, 6))
    return folder


def kineto_agrees(mine: Path, theirs: Path) -> bool:
    keys = {"compute_us": "compute_time(us)", "idle_us": "idle_time(us)", "overlap_percent": "comp_comm_overlap_pctg"}
    pairs = zip(json.loads(mine.read_text())["per_rank"], json.loads(theirs.read_text()), strict=True)
    return all(abs(one[key] - other[name]) < 0.01 for one, other in pairs for key, name in keys.items())


def against_peer(args: argparse.Namespace, case: str) -> dict:
    mine, theirs = args.work / "ours", args.work / "theirs"
    if case.startswith("kineto"):
        small = args.shared / "data/profiles/kineto_dlrm_8rank"
        collection, mode = kineto_cluster(args) if case == "kineto" else small, "all"
        peer = [args.hta_python, "-c", HTA, collection, theirs / "hta.json"]
    else:
        flavour, ranks, mode = case.split("-")
        collection = ascend_cluster(args, flavour, int(ranks))
        peer = [args.msprof, "cluster", "-d", collection, "-m", mode, "-o", theirs, "--force"]
    runs, peer_runs = ours(collection, mode, mine, 3)[1:], []
    for _ in range(args.peer_runs):
        peer_runs.append(measure(peer, theirs))
        runs += ours(collection, mode, mine, 3)
    seconds, peer_seconds = (statistics.median(seconds for seconds, _ in side) for side in (runs, peer_runs))
    if case.startswith("kineto"):
        same = kineto_agrees(mine / "diagnosis.json", theirs / "hta.json")
    else:
        same = not any(differences(mine, theirs / "cluster_analysis_output"))
    return {
        "case": case,
        "seconds": round(seconds, 2),
        "peer_seconds": round(peer_seconds, 1),
        "speedup": round(peer_seconds / seconds, 1),
        "mib": round(max(mib for _, mib in runs)),
        "peer_mib": round(max(mib for _, mib in peer_runs)),
        "same_answers": same,
    }


def scaling(args: argparse.Namespace, flavour: str, ranks: int) -> dict:
    collection, output = ascend_cluster(args, flavour, ranks), args.work / "ours"
    runs = ours(collection, "all", output, 3)
    seconds = statistics.median(seconds for seconds, _ in runs)
    truth, found = (json.loads(path.read_text()) for path in (collection / "truth.json", output / "diagnosis.json"))
    return {
        "case": f"scaling {flavour}",
        "ranks": ranks,
        "seconds": round(seconds, 2),
        "ms_per_rank": round(1e3 * seconds / ranks, 1),
        "mib": round(max(mib for _, mib in runs)),
        "names_the_planted": found["stragglers"] == [truth["slow_rank"]]
        and found["slow_links"] == [truth["slow_link"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--shared", type=Path, default=Path("../shared"), help="holds the generator and the sample trace"
    )
    parser.add_argument(
        "--work", type=Path, default=Path(__file__).parent / "scratch/profile", help="inputs are kept here"
    )
    parser.add_argument("--msprof", default="msprof-analyze")
    parser.add_argument("--hta-python", default=sys.executable, help="a Python that has HolisticTraceAnalysis")
    parser.add_argument("--peer-runs", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    for case in args.only:
        if case == "scaling":
            results = (scaling(args, flavour, ranks) for flavour in ("text", "db") for ranks in (64, 256, 640))
        else:
            results = iter([against_peer(args, case)])
        for result in results:
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
