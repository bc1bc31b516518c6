"""The names of the places where a run works, and of its arithmetic. `--help` reads this, so it is light."""

from typing import Final, Literal, TypeAlias

CPU_MODE, COPYING, PINNED, RESIDENT = "cpu-cpu", "cpu-cuda", "pinned-cuda", "cuda-cuda"
MODES = (RESIDENT, PINNED, COPYING, CPU_MODE)  # Where the data lies, then where the model runs. The fastest first.
Precision: TypeAlias = Literal["fp32", "int16"]  # on the CPU
FULL: Final = "fp32"
NARROW: Final = "int16"
CPU_PRECISIONS, GPU_PRECISIONS = (FULL, NARROW), (FULL, "tf32", "bf16")
PRECISIONS = (*CPU_PRECISIONS, *GPU_PRECISIONS[1:])
USUAL_GPU_PRECISION = "tf32"
TIMEOUT = 600.0  # seconds that a rank waits for another
