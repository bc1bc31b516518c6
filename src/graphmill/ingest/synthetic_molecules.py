"""`generate --like molecules`: invented molecules, most of which are active if a ring of five holds a nitrogen."""

import numpy as np
import pyarrow as pa

_MOLECULES = 2000  # at scale 1
_ELEMENTS, _SHARES = np.array(["C", "N", "O", "S", "Cl"]), [0.66, 0.16, 0.12, 0.03, 0.03]
_MISLABELLED = 0.03


def molecule_tables(scale: float, seed: int) -> dict[str, pa.Table]:
    """Chains and rings, joined in a tree. Atoms are numbered within their molecule, and a bond is listed once."""
    random, count = np.random.default_rng(seed), max(20, round(_MOLECULES * scale))
    atoms, bonds, active = list[tuple[str, int, str]](), list[tuple[str, int, int, str]](), list[bool]()
    names = [f"m{number}" for number in range(count)]
    for name in names:
        size, has_motif = 0, False
        for _ in range(random.integers(3, 9)):
            length = int(random.choice([1, 2, 3, 4, 5, 5, 5, 6, 6]))
            elements = random.choice(_ELEMENTS, length, p=_SHARES).tolist()
            is_ring = length > 4 and random.random() < 0.7
            has_motif |= is_ring and length == 5 and "N" in elements
            ends = [(size + at, size + (at + 1) % length) for at in range(length - (not is_ring))]
            ends += [(int(random.integers(size)), size)] if size else []
            atoms += [(name, size + at, element) for at, element in enumerate(elements)]
            bonds += [(name, *pair, "double" if random.random() < 0.2 else "single") for pair in ends]
            size += length
        active.append(has_motif != (random.random() < _MISLABELLED))
    return {
        "molecules": pa.table({"molecule": names, "active": np.where(active, "yes", "no")}),
        "atoms": pa.table(list(zip(*atoms, strict=True)), names=["molecule", "atom", "element"]),
        "bonds": pa.table(list(zip(*bonds, strict=True)), names=["molecule", "source", "target", "bond"]),
    }
