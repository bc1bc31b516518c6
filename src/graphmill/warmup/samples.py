"""Small random tables in the forms that users bring, since a kernel is compiled for the types of its arrays."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy import sparse

_NODES, _EDGES, _ITEMS = 3000, 12000, 200
_SCHEMA = """
nodes: {user: {file: nodes.csv, label: label, features: dense.npy}}
edges:
  - {file: edges.csv, source: user, relation: pays, target: user}
  - {file: buys.csv, source: user, relation: buys, target: item}
"""
_STREAMS = {
    "triples": "data: {path: slices, kind: triples}\nexecutor: [{class: evaluate}, {class: kge}]",
    "edges": "data: {path: edges.csv, kind: edges, time: when, nodes: nodes.csv, features: dense.npy}\n"
    "executor: [{class: evaluate}, {class: gnn}]",
}


def write_samples(folder: Path) -> None:
    def write(name: str, header: str, rows: Iterable[str]) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(header + "".join(f"{row}\n" for row in rows), "utf-8")

    random = np.random.default_rng(0)
    edges = [(*ends, 1 + 4 * at // _EDGES) for at, ends in enumerate(random.integers(_NODES, size=(_EDGES, 2)))]
    write("nodes.csv", "id,label\n", (f"n{node},c{node % 40}" for node in range(_NODES)))
    write("dated.csv", "id,label,seen\n", (f"n{node},c{node % 5},2024-01-0{2 + node % 3}" for node in range(_NODES)))
    write("ids.csv", "id\n", ["n0", "n1"])
    payments = (f"n{a},n{b},2024-01-0{day},{1 + a % 7},{b % 2}" for a, b, day in edges)
    write("edges.csv", "src,dst,when,amount,fraud\n", payments)
    write("buys.csv", "user,item,when\n", (f"n{a},{b % _ITEMS},2024-01-0{day}" for a, b, day in edges))
    triples = [f"n{a}\tr{(a + b) % 4}\tn{b}" for a, b, _ in edges]
    write("triples.tsv", "", triples)
    for day in range(3):
        write(f"slices/2024010{day + 1}/triples.tsv", "", triples[day::3])
    write("schema.yaml", _SCHEMA, [])
    for kind, config in _STREAMS.items():
        write(f"{kind}.yaml", f"out: {kind}-stream\ninterval: 1d\n", [config])
    np.save(folder / "dense.npy", random.standard_normal((_NODES, 100), np.float32))
    sparse.save_npz(folder / "sparse.npz", sparse.csr_array((random.random((_NODES, 1000)) < 0.01).astype(np.float32)))
