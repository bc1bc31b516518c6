"""The names of the places where a run works, and of its arithmetic. `--help` reads this, so it imports nothing."""

CPU_MODE, COPYING, PINNED, RESIDENT = "cpu-cpu", "cpu-cuda", "pinned-cuda", "cuda-cuda"
MODES = (RESIDENT, PINNED, COPYING, CPU_MODE)  # Where the data lies, then where the model runs. The fastest first.
FULL, NARROW = "fp32", "int16"
CPU_PRECISIONS, GPU_PRECISIONS = (FULL, NARROW), (FULL, "tf32", "bf16")
PRECISIONS = (*CPU_PRECISIONS, *GPU_PRECISIONS[1:])
USUAL_GPU_PRECISION = "tf32"
