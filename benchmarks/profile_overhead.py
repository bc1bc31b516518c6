"""What `--profile` adds to a training step.

    python benchmarks/profile_overhead.py STORE --max-steps 2000 [other flags of graphmill gnn train]

Two runs differ by more than the cost in question, so one real run switches the recorder on for a random half of its
steps. The writes to the trace file fall in the recorded steps.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout

from graphmill.cli.main import main
from graphmill.runtime.ranks import traces
from graphmill.runtime.trace import NO_RECORDER, Recorder

WARM_UP_STEPS = 20
steps: list[tuple[float, bool]] = []  # when each began, and whether it was recorded


class HalfTheTime(Recorder):
    def span(self, name, **args):
        if name == "step":
            # Of each pair of steps one is recorded, so that slow spells of the machine weigh on both halves alike.
            steps.append((time.perf_counter(), not steps[-1][1] if len(steps) % 2 else random.random() < 0.5))
        return Recorder.span(self if steps and steps[-1][1] else NO_RECORDER, name, **args)


def run() -> None:
    random.seed(0)
    traces.Recorder = HalfTheTime
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        flags = "--out", f"{folder}/run", "--profile", "--no-eval", "--epochs", "1000000"
        if main(["gnn", "train", *sys.argv[1:], *flags]):
            sys.exit(1)
    pairs = []  # seconds with the recorder, and without
    for index in range(WARM_UP_STEPS, len(steps) - 2, 2):
        (begin, first_recorded), (middle, _), (end, _) = steps[index : index + 3]
        pairs.append((middle - begin, end - middle) if first_recorded else (end - middle, middle - begin))
    plain, extra = statistics.mean(off for _, off in pairs), [on - off for on, off in pairs]
    result = {
        "steps": 2 * len(pairs),
        "step_ms": round(1e3 * plain, 2),
        "overhead_percent": round(100 * statistics.mean(extra) / plain, 2),
        "margin_95_percent": round(100 * 1.96 * statistics.stdev(extra) / len(extra) ** 0.5 / plain, 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    run()
