"""What attaching to a shared graph, and reading all of it, adds to an idle worker's private memory. Linux only.

    python benchmarks/shared_memory.py STORE

Private memory is the pages that no other process maps, with the page tables. The peer loads the same arrays, as a
worker without shared memory would. Make a store with `graphmill generate STORE --like products`.
"""

import argparse
import json
import re
import subprocess
import sys
import time
import uuid
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import xxhash

import graphmill as gm


def private_bytes():
    counters = Path("/proc/self/smaps_rollup").read_text() + Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?m)^(?:Private_\w+|VmPTE):\s+(\d+)", counters)))


def arrays_of(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, dict) or is_dataclass(value):
        for part in value.values() if isinstance(value, dict) else (getattr(value, f.name) for f in fields(value)):
            yield from arrays_of(part)


def work(how, source):
    attach, open_store = gm.attach, gm.open  # An idle worker has loaded the library.
    idle, started = private_bytes(), time.perf_counter()
    arrays = list(arrays_of(attach(source)) if how == "attach" else map(np.array, arrays_of(open_store(source))))
    seconds, checksum = time.perf_counter() - started, xxhash.xxh3_128()
    for array in arrays:
        checksum.update(array.reshape(-1).view(np.uint8).data)
    print(json.dumps({"added": private_bytes() - idle, "seconds": seconds, "checksum": checksum.hexdigest()}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args.worker, args.store)
    name = f"benchmark-{uuid.uuid4().hex}"
    command = [sys.executable, "-m", "graphmill", "share", args.store, "--name", name, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        try:
            size = json.loads(owner.stdout.readline() or sys.exit("the store could not be shared"))["bytes"]
            results = {
                how: json.loads(subprocess.check_output([sys.executable, __file__, source, "--worker", how]))
                for how, source in (("attach", name), ("load", args.store))
            }
        finally:
            owner.terminate()
    if results["attach"]["checksum"] != results["load"]["checksum"]:
        sys.exit("the two workers read different data")
    print(f"The graph has {size / 2**20:,.0f} MiB.\n\n| Worker | Private MiB added | Of the graph | Seconds to open |")
    print("|---|---|---|---|")
    for how, result in results.items():
        print(f"| {how} | {result['added'] / 2**20:,.1f} | {result['added'] / size:.2%} | {result['seconds']:.3f} |")
    return None


if __name__ == "__main__":
    main()
