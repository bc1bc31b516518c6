"""Training on 10 million entities: its speed against that on FB15k-237, and its memory against the tables' size.

    python benchmarks/kge_scale.py --data FB15K_237 [--work DIR] [--scale 1] [--dim 400] [--model complex]

Both graphs get the settings of kge_cpu.py. The tables take scale x dim x 40 MB of memory, and as much disk for the
checkpoint, which is removed. Peak memory is that of the whole command, saving included. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kge_peers.driving import command, command_line, training_flags
from kge_peers.workload import FLOATS, LEARNING_RATES


def train(store, args, steps):
    with tempfile.TemporaryDirectory(dir=args.work) as run:
        flags = training_flags(args.model, steps, args.dim)
        words = command("kge", "train", store, "--out", run, *flags, "--threads", args.threads)
        with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Training on {store} failed.")
    return json.loads(output)["triples_per_second"], usage.ru_maxrss << 10


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of training, validation and test triples")
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "scratch")
    parser.add_argument("--scale", type=float, default=1.0, help="of 10 million entities")
    parser.add_argument("--dim", type=int, default=FLOATS)
    parser.add_argument("--model", choices=LEARNING_RATES, default="complex")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    small, large = args.work / args.data.resolve().name / "store", args.work / f"freebase-{args.scale:g}"
    sources = {small: ["import", "--from", args.data], large: ["generate", "--like", "freebase", "--scale", args.scale]}
    for store, source in sources.items():
        if not (store / "manifest.json").exists():
            command_line(*source, store, "--force")
    train(small, args, 1)  # A first use compiles the kernels, and the compiler's memory would count.

    print("| Graph | Entities | Triples a second | Tables, GiB | Peak memory, GiB |\n|---|---|---|---|---|")
    rates = []
    for name, store in (args.data.resolve().name, small), (large.name, large):
        counts, (rate, peak) = command_line("info", store), train(store, args, args.steps)
        relation_dim = args.dim // 2 if args.model == "rotate" else args.dim
        tables = 4 * (counts["nodes"] * args.dim + counts["relations"] * relation_dim)
        print(f"| {name} | {counts['nodes']:,} | {rate:,.0f} | {tables / 2**30:.2f} | {peak / 2**30:.2f} |", flush=True)
        rates.append(rate)
    print(f"\nA triple takes {rates[0] / rates[1]:.2f} times as long on the large graph.")
    print(f"Its peak memory is {peak / tables:.2f} times its tables.")


if __name__ == "__main__":
    main()
