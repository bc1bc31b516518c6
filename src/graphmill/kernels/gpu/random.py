"""The hashes of `kernels.cpu.random`, bit for bit."""

from graphmill.kernels.gpu.jit import inline, tl


@inline
def load_key(pointer):
    return tl.load(pointer).to(tl.uint64, bitcast=True)


@inline
def mix(key, counter):
    bits = key + (counter.to(tl.uint64) + 1) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return bits ^ (bits >> 31)


@inline
def below(bits, bound):
    unit = (bits >> 11).to(tl.float64) * tl.full((), 2.0**-53, tl.float64)
    return (unit * bound.to(tl.float64)).to(tl.int64)


@inline
def dropout_bits(row_key, column):
    """The 32 bits that decide whether a column of a row is kept."""
    bits = row_key.to(tl.uint32) + column.to(tl.uint32) * tl.full((), 0x9E3779B9, tl.uint32)
    bits = (bits ^ (bits >> 16)) * tl.full((), 0x21F0AAAD, tl.uint32)
    bits = bits ^ (row_key >> 32).to(tl.uint32)
    return (bits ^ (bits >> 15)) * tl.full((), 0x735A2D97, tl.uint32)
