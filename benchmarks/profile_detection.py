"""How often `graphmill profile` names exactly the planted rank and link, on generated clusters of random shapes.

python benchmarks/profile_detection.py --shared ../shared --clusters 500
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from graphmill.profile import analyse


def trial(shared: Path, folder: Path, seed: int) -> dict:
    """Every fifth cluster is healthy, and of the rest some have only one of the two faults."""
    draw, stages = random.Random(seed).choice, (1, 2, 2, 3, 4)[seed // 5 % 5]
    shape = {
        "seed": seed,
        "flavour": draw(["text", "db"]),
        "stages": stages,
        "ranks": stages * draw([2, 3, 4, 5, 8, 12]),
        "steps": draw([1, 2, 3, 5]),
        "layers": draw([1, 3, 12]),
        "kernels": draw([1, 4, 8]),
        "rank-factor": draw([1, 1.15, 1.15, 1.15, 1.3, 1.5, 3]) if seed % 5 else 1,
        "link-factor": draw([1, 1.3, 1.5, 2, 4, 8, 20]) if seed % 5 else 1,
    }
    flags = [f"--{name}={value}" for name, value in shape.items()]
    subprocess.run([sys.executable, shared / "peers/make_ascend_profiles.py", folder, *flags], check=True)
    truth, result = json.loads((folder / "truth.json").read_text()), analyse(folder, strict=True)
    planted = [[] if truth[key] is None else [truth[key]] for key in ("slow_rank", "slow_link")]
    others = [one["kind"] for one in result["findings"] if one["kind"] not in ("straggler", "slow_link")]
    return {"shape": shape, "planted": planted, "found": [result["stragglers"], result["slow_links"], *others]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="holds the generator")
    parser.add_argument("--clusters", type=int, default=500)
    args = parser.parse_args()
    counts = dict.fromkeys(["faulty", "faulty_right", "healthy", "healthy_right"], 0)
    for seed in range(args.clusters):
        with tempfile.TemporaryDirectory() as folder:
            outcome = trial(args.shared, Path(folder), seed)
        kind, right = "faulty" if any(outcome["planted"]) else "healthy", outcome["found"] == outcome["planted"]
        counts[kind] += 1
        counts[f"{kind}_right"] += right
        if not right:
            print(json.dumps(outcome), flush=True)
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
