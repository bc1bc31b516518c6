"""How often `graphmill profile` names the fault that was planted in a real PyTorch job, and nothing else.

python benchmarks/profile_faults.py --repeats 3
python benchmarks/profile_faults.py --keep tests/profile/recorded     records the tests' traces again
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from graphmill.profile import analyse

JOB = Path(__file__).parents[1] / "examples/slow_cluster.py"

# The job's flags, and the findings that it should draw: their kinds, ranks and causes.
CASES = {
    "healthy": ("", []),
    "healthy-own-loader": ("--own-loader", []),
    "healthy-workers": ("--workers 1", []),
    "loader-on-all": ("--fault loader-on-all", [("input_bound", None, None)]),
    "loader-on-all-own-loader": ("--fault loader-on-all --own-loader", [("input_bound", None, None)]),
    "loader-on-all-workers": ("--fault loader-on-all --workers 1", [("input_bound", None, None)]),
    "loader-on-one": ("--fault loader-on-one --ranks 3", [("straggler", 2, "input")]),
    "loader-on-one-own-loader": ("--fault loader-on-one --own-loader", [("straggler", 1, "input")]),
    "moving-loader": ("--fault moving-loader", [("moving_stall", None, "input")]),
    "moving-stall": ("--fault moving-stall --ranks 3", [("moving_stall", None, "host")]),
}


def found(result: dict) -> list[tuple]:
    return [(one["kind"], one.get("rank"), one["evidence"].get("cause")) for one in result["findings"]]


def keep(traces: Path, folder: Path) -> None:
    """Without the machine's names, and the events and fields that the analyser does not read."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in traces.glob("*.json.gz"):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        fields = "ph", "cat", "name", "tid", "ts", "dur"
        events = [{name: one[name] for name in fields} for one in trace["traceEvents"] if one.keys() >= {*fields}]
        kept = {"distributedInfo": trace["distributedInfo"], "traceEvents": events}
        (folder / path.name).write_bytes(gzip.compress(json.dumps(kept, separators=(",", ":")).encode(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder for the last traces of each case")
    args = parser.parse_args()
    counts = dict.fromkeys(["faulty", "faulty_right", "healthy", "healthy_right"], 0)
    for seed in range(args.repeats):
        for name, (flags, wanted) in CASES.items():
            with tempfile.TemporaryDirectory() as folder:
                job = [sys.executable, JOB, folder, f"--seed={seed}", *flags.split()]
                subprocess.run(job, check=True, capture_output=True)
                if args.keep:
                    keep(Path(folder), args.keep / name)
                named, kind = found(analyse(folder)), "faulty" if wanted else "healthy"
            counts[kind] += 1
            counts[f"{kind}_right"] += named == wanted
            if named != wanted:
                print(json.dumps({"case": name, "seed": seed, "found": named}), flush=True)
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
