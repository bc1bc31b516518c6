"""The kernels that choose their instructions compile for every set, and are right wherever this processor has it.

Numba reads the processor's features once, so each set takes a process, which runs this file.
"""

import os
import platform
import re
import subprocess
import sys
from pkgutil import resolve_name

import llvmlite.binding as llvm
import pytest

from graphmill.kernels.compiler import ahead, signatures
from graphmill.kernels.cpu.strips import INSTRUCTION_SET

_BASE = "+sse2,+ssse3,+sse4.2,+avx,+fma"
SETS = {  # features, and instructions that have to be in the code
    "portable": ("+sse2", []),
    "AVX2": (f"{_BASE},+avx2", [r"vpmaddwd.*%ymm", r"vpmulhrsw.*%ymm"]),
    "AVX-VNNI": (f"{_BASE},+avx2,+avxvnni", [r"vpdpwssd\s+%ymm", r"vpmulhrsw.*%ymm"]),
    "AVX-512": (f"{_BASE},+avx2,+avx512f,+avx512vl,+avx512bw", [r"vpmaddwd.*%zmm", r"vpmulhrsw.*%zmm"]),
    "AVX-512 VNNI": (f"{_BASE},+avx2,+avx512f,+avx512vl,+avx512bw,+avx512vnni", [r"vpdpwssd.*%zmm"]),
}
_CHOOSES = re.compile(r"narrow_(gated|dense|products|distances)\.|octagons|modulus_gradients")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run this processor's only path")
@pytest.mark.parametrize("name", SETS)
def test_it_compiles_and_is_right_where_it_runs(name, tmp_path):
    features, ours = SETS[name][0], llvm.get_host_cpu_features()
    runs = all(ours.get(feature[1:]) for feature in features.split(","))
    environment = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", __name__, name, "own" if name == INSTRUCTION_SET else "run" if runs else "compile"]
    finished = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]


def compile_and_check(name, how):
    assert name == INSTRUCTION_SET
    chosen = {line.kernel: line.signature for line in ahead.lines() if _CHOOSES.search(line.kernel)}
    missing = SETS[name][1] or ["smlal|smull"]
    for kernel_name, text in chosen.items():
        kernel, signature = resolve_name(ahead.PACKAGE + kernel_name), signatures.from_text(text)
        kernel.compile(signature)
        if name == "portable" or missing:  # To show its assembly, LLVM generates the code again.
            code = for_arm(kernel.inspect_llvm(signature)) if name == "portable" else kernel.inspect_asm(signature)
            missing = [instruction for instruction in missing if not re.search(instruction, code)]
        if how == "own" and not missing:  # The other tests compile and run all of this processor's own.
            return
    assert not missing
    if how == "run":
        check_results()


def for_arm(program):
    """Nothing in the portable path may need x86."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module, triple = llvm.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", program)), "aarch64-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine()
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


def check_results():
    from tests.kernels.test_narrow import assert_near, exact, operands, products

    given = operands(131, 151, 70)
    for found, wanted in zip(products(*given), exact(*given), strict=True):
        assert_near(found, wanted)


if __name__ == "__main__":
    compile_and_check(*sys.argv[1:])
