"""The names of the places where a run works. Nothing heavy is imported: `--help` reads this."""

CPU_MODE, COPYING, PINNED, RESIDENT = "cpu-cpu", "cpu-cuda", "pinned-cuda", "cuda-cuda"
MODES = (RESIDENT, PINNED, COPYING, CPU_MODE)  # Where the data lies, then where the model runs. The fastest first.
PRECISIONS = ("fp32", "tf32", "bf16")
USUAL_PRECISION = "tf32"
