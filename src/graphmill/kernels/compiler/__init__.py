"""How CPU kernels are compiled and cached. Kernels themselves need only `kernels.cpu.jit`."""
