"""What an empty kernel cache adds to five steps of training, beside the time that importing PyTorch takes.

    python benchmarks/first_run.py [--work DIR] [--rounds 3] [--warmup]

Each time is a whole command with its default threads, on warm file caches and compiled bytecode, and is the median of
rounds that take turns. The weights of a first and a later run are compared too.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = {
    "`gnn train`, 2,449 nodes": ("gnn", "products", 0.001),
    "`gnn train`, 245,000 nodes": ("gnn", "products", 0.1),
    "`kge train`, 10,000 entities": ("kge", "freebase", 0.001),
    "`kge train`, 100,000 entities": ("kge", "freebase", 0.01),
}
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def timed(*words: object, cache: str | None = None) -> tuple[float, str]:
    environment = ENVIRONMENT | ({"NUMBA_CACHE_DIR": cache} if cache else {})
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def first_and_later(family: str, store: Path, run: Path, *flags: str) -> tuple[float, float, bool]:
    """Seconds with an empty cache and with a full one, and whether the two runs wrote the same weights."""
    train = "-m", "graphmill", family, "train", store, "--out", run, "--max-steps", 5, "--force", *flags
    times, weights = [], set()
    with tempfile.TemporaryDirectory(dir=run.parent) as cache:
        for _ in range(2):
            times.append(timed(*train, cache=cache)[0])
            weights.add((run / "model.safetensors").read_bytes())
    return times[0], times[1], len(weights) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "scratch/first-run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warmup", action="store_true", help="also time `graphmill warmup`, and first runs after it")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    timed("-c", "import torch, graphmill.training.gnn.train, graphmill.training.kge.train")
    print("| | Empty cache, s | Full cache, s | `import torch`, s | Difference, in imports | Same weights |")
    print("|---" * 6 + "|")
    run, stores = args.work / "run", []
    for case, (family, like, scale) in CASES.items():
        stores.append((family, store := args.work / f"{like}-{scale}"))
        if not store.exists():
            timed("-m", "graphmill", "generate", store, "--like", like, "--scale", scale)
        rounds = [(*first_and_later(family, store, run), timed("-c", "import torch")[0]) for _ in range(args.rounds)]
        first, later, _, torch = map(statistics.median, zip(*rounds, strict=True))
        if family == "kge":  # Its default is lock-free, so that no two runs are alike.
            rounds = [first_and_later(family, store, run, "--deterministic")]
        same = "yes" if all(one[2] for one in rounds) else "no"
        print(f"| {case} | {first:.1f} | {later:.1f} | {torch:.1f} | {(first - later) / torch:.1f}x | {same} |")
    if args.warmup:
        with tempfile.TemporaryDirectory(dir=args.work) as cache:
            seconds, printed = timed("-m", "graphmill", "warmup", "--json", cache=cache)
            files = set(Path(cache).rglob("*.nbc"))
            mib = sum(file.stat().st_size for file in files) / 2**20
            for family, store in stores:
                timed("-m", "graphmill", family, "train", store, "--out", run, "--max-steps", 5, "--force", cache=cache)
            more = len(set(Path(cache).rglob("*.nbc")) - files)
        print(f"\n`graphmill warmup` compiled {json.loads(printed)['compiled']} kernels, {mib:.0f} MiB, ", end="")
        print(f"in {seconds:.0f} s. After it, these four runs compiled {more} more.")


if __name__ == "__main__":
    main()
