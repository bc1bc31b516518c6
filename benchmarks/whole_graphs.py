"""A training step on whole graphs beside PyG's, and how well `graphmill train` tells graphs apart by structure alone.

    python benchmarks/whole_graphs.py [--lines step quality] [--steps 40] [--rounds 5]

A step is the batch, the forward and backward passes and Adam, for the same network on the same inputs: the script
first checks that both give the same logits. PyG runs in every way that it offers, and its fastest counts. Two of them
get their batches ready made, outside the clock. Each figure is the median of the rounds, which take turns.
"""

import argparse
import itertools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator

import networkx as nx
import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric as pyg
from torch import nn

import graphmill as gm
from graphmill.ingest.synthetic_molecules import molecule_tables
from graphmill.models.graphs.data import GraphData
from graphmill.models.graphs.encoder import Encoded, GraphEncoder
from graphmill.models.graphs.network import GraphNetwork, NetworkSettings
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.whole_graphs import DividedGraphs
from graphmill.tasks.targets import Target
from graphmill.training.auto.problem import Problem
from graphmill.training.graphs.examples import EncodedExamples
from graphmill.training.graphs.networks import GraphTrainer

# Those that `graphmill train` tries, and a wide one like that of OGB's example for molecules.
SHAPES = [(3, 64, 32), (3, 64, 128), (5, 128, 128), (5, 256, 32)]


class PygNetwork(nn.Module):
    """`GraphNetwork`, with its weights."""

    def __init__(self, ours: GraphNetwork) -> None:
        super().__init__()

        def linear(weight: torch.Tensor, bias: torch.Tensor) -> nn.Linear:
            layer = nn.Linear(*weight.shape)
            layer.load_state_dict({"weight": weight.T, "bias": bias})
            return layer

        self.input, self.hidden, self.out = (
            linear(one.weight, one.bias) for one in (ours.input, ours.hidden, ours.out)
        )
        self.convs, self.norms = nn.ModuleList(), nn.ModuleList()
        self.dropout, self.usual_size = ours.dropout, ours.usual_size.item()
        for layer in ours.body.layers:
            self.convs.append(pyg.nn.GINConv(nn.Identity()))  # It would draw its perceptron's weights anew.
            second = linear(layer.second_weight, layer.second_bias)
            self.convs[-1].nn = nn.Sequential(linear(layer.weight, layer.bias), nn.ReLU(inplace=True), second)
            self.norms.append(nn.LayerNorm(layer.out_features))
            self.norms[-1].load_state_dict(layer.normaliser.state_dict())

    def forward(self, x, edges, batch, context, sizes):
        h = self.input(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = h + F.dropout(norm(conv(h, edges)).relu(), self.dropout, self.training)
        sums = pyg.nn.global_add_pool(h, batch, len(sizes))
        rows = [sums / sizes, pyg.nn.global_max_pool(h, batch, len(sizes)), sums / self.usual_size, context]
        return self.out(F.dropout(self.hidden(torch.cat(rows, 1)).relu(), self.dropout, self.training))


def as_pyg(graphs: Encoded, rows: np.ndarray, labels: np.ndarray) -> pyg.data.Data:
    union, x, context, _ = graphs.take(rows)
    edges = torch.from_numpy(np.stack([union.sources, union.targets]).astype(np.int64))
    own = {"context": torch.from_numpy(context), "sizes": torch.from_numpy(union.sizes[:, None].astype(np.float32))}
    return pyg.data.Data(torch.from_numpy(x), edges, y=torch.from_numpy(labels[rows].astype(np.int64)), **own)


def pyg_step(ours: GraphNetwork, batches: Iterator, compiled: bool = False) -> Callable[[], None]:
    model = PygNetwork(ours)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    run = torch.compile(model, dynamic=True) if compiled else model

    def step() -> None:
        batch = next(batches)
        edges = batch.adj_t if "adj_t" in batch else batch.edge_index
        optimizer.zero_grad()
        F.cross_entropy(run(batch.x, edges, batch.batch, batch.context, batch.sizes), batch.y).backward()
        optimizer.step()

    return step


def compare_steps(args: argparse.Namespace) -> None:
    tables = molecule_tables(args.scale, 0)
    flags = {"graphs": tables["molecules"], "graph_id": "molecule", "label": "active", "undirected": True}
    graph = gm.from_arrow(tables["bonds"], tables["atoms"], **flags)
    own, whole = graph.node_sets["graph"], DividedGraphs(graph)
    data, labels = GraphData.of(whole, rows := np.arange(own.count)), own.columns["label"]
    graphs = GraphEncoder.fit(data, directed=False, cycles=True).encode(data)
    problem = Problem(graph, Subject("node", "graph"), ExampleRows(rows), own.splits, Target.of(labels), "auc", None)
    listed = [as_pyg(graphs, rows[at : at + 1], labels.codes) for at in rows]
    ways = ["DataLoader", "ready batches", "ready sparse batches", *["compiled, ready batches"] * args.compile]
    print(
        f"Milliseconds a step, on {torch.get_num_threads()} threads, for molecules of {whole.sizes.mean():.0f} atoms.\n"
    )
    print(f"| Layers | Width | Graphs | graphmill | {' | '.join(f'PyG, {way}' for way in ways)} | Times PyG's best |")
    print("|---" * (5 + len(ways)) + "|")
    for layers, hidden, size in SHAPES:
        settings = NetworkSettings(layers=layers, hidden=hidden, batch_size=size, lr=1e-3)
        trainer = GraphTrainer(problem, EncodedExamples(whole, rows, graphs), settings)
        loader, network = pyg.loader.DataLoader(listed, size, shuffle=True, drop_last=True), trainer.network
        ready, first = list(loader), pyg.data.Batch.from_data_list(listed[:size])
        theirs = PygNetwork(network).eval()(first.x, first.edge_index, first.batch, first.context, first.sizes)
        np.testing.assert_allclose(network.infer(graphs.take(rows[:size])), theirs.detach(), atol=0.02, rtol=0.02)
        sparse = [pyg.transforms.ToSparseTensor(layout=torch.sparse_csr)(batch.clone()) for batch in ready]
        ours = itertools.chain.from_iterable(itertools.repeat(gm.batches(rows, size, shuffle=True, drop_last=True)))
        steps = [
            lambda trainer=trainer, ours=ours: trainer.step(next(ours).seeds.numpy()),
            pyg_step(network, itertools.chain.from_iterable(itertools.repeat(loader))),
            pyg_step(network, itertools.cycle(ready)),
            pyg_step(network, itertools.cycle(sparse)),
            *([pyg_step(network, itertools.cycle(ready), compiled=True)] if args.compile else []),
        ]
        times = [[milliseconds(step, args.steps) for step in steps] for _ in range(args.rounds + 1)][1:]
        own_time, *others = map(statistics.median, zip(*times, strict=True))
        cells = " | ".join(f"{one:.1f}" for one in (own_time, *others))
        print(f"| {layers} | {hidden} | {size} | {cells} | {min(others) / own_time:.1f} |", flush=True)


def milliseconds(step: Callable[[], object], count: int) -> float:
    time.sleep(0.05)  # PyTorch's threads spin for a while after their work.
    start = time.perf_counter()
    for _ in range(count):
        step()
    return 1e3 * (time.perf_counter() - start) / count


def rewired(graph: nx.Graph, seed: int) -> nx.Graph:
    return nx.double_edge_swap(graph.copy(), 3 * len(graph), 10_000, seed)


# Pairs of families without features. Both of a pair have the same sizes and degrees, but for the first.
FAMILIES = {
    "Random or preferential attachment": lambda n, k, s: (
        nx.barabasi_albert_graph(n, 2, s) if k else nx.gnm_random_graph(n, 2 * n - 4, s)
    ),
    "Small world, or rewired": lambda n, k, s: (lambda g: rewired(g, s) if k else g)(
        nx.watts_strogatz_graph(n, 4, 0.2, s)
    ),
    "One ring or two": lambda n, k, s: (
        nx.disjoint_union(nx.cycle_graph(n // 2), nx.cycle_graph(n - n // 2)) if k else nx.cycle_graph(n)
    ),
    "Rings with skips of 5 or of 6": lambda n, k, s: nx.circulant_graph(n + 20, [1, 5 + k]),
}


def compare_quality(args: argparse.Namespace) -> None:
    print("| Test accuracy | `graphmill train` | Without the edges | PyG's GIN |\n" + "|---" * 4 + "|")
    random = np.random.default_rng(0)
    for name, make in FAMILIES.items():
        listed = []
        for at in range(round(300 * args.scale)):
            data = pyg.utils.from_networkx(make(int(random.integers(20, 40)), at % 2, at))
            listed.append(pyg.data.Data(edge_index=data.edge_index, num_nodes=data.num_nodes, y=torch.tensor([at % 2])))
        graph = gm.from_pyg(listed)
        with tempfile.TemporaryDirectory() as folder:
            run = gm.train(graph, f"{folder}/run", metric="accuracy", budget="30s")
        splits = {key: [listed[at] for at in rows] for key, rows in graph.node_sets["graph"].splits.items()}
        figures = run["test_accuracy"], run["baselines"]["trees_without_graph"]["accuracy"], plain_gin(splits)
        print(f"| {name} | {' | '.join(f'{one:.2f}' for one in figures)} |", flush=True)


def plain_gin(splits: dict[str, list], epochs: int = 40) -> float:
    """On features of one, as its authors have it, and at the epoch that validates best."""
    torch.manual_seed(0)
    body, head = pyg.nn.GIN(1, 64, 3, norm="batch_norm"), nn.Linear(64, 2)
    optimizer, scores = torch.optim.Adam([*body.parameters(), *head.parameters()], 1e-3), []

    def logits(batch: pyg.data.Batch) -> torch.Tensor:
        return head(pyg.nn.global_add_pool(body(torch.ones(batch.num_nodes, 1), batch.edge_index), batch.batch))

    held = [pyg.data.Batch.from_data_list(splits[name]) for name in ("valid", "test")]
    for _ in range(epochs):
        body.train()
        for batch in pyg.loader.DataLoader(splits["train"], 32, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(logits(batch), batch.y).backward()
            optimizer.step()
        body.eval()
        scores.append([(logits(batch).argmax(1) == batch.y).float().mean().item() for batch in held])
    return max(scores, key=lambda pair: pair[0])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lines", nargs="+", choices=["step", "quality"], default=["step", "quality"])
    parser.add_argument("--steps", type=int, default=15, help="in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="PyG too, with C++")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for line in args.lines:
        (compare_steps if line == "step" else compare_quality)(args)
        print()


if __name__ == "__main__":
    main()
