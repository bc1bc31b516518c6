"""What every `GraphSource` must do, on one rank or on several. A node is recognised by its first feature."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from graphmill.inference.base import InferenceOptions
from graphmill.inference.exact import exact_inference
from graphmill.nn import GCN, GraphSAGE
from graphmill.sampling import Batch
from graphmill.sources.base import SnapshotSource
from graphmill.store import FEATURES, NODE
from tests.graphs import dense_features, make_graph, to_sparse, whole_graph_model

COUNT, WIDTH = 60, 5


def reference_graph(*, sparse=False):
    """Directed, with repeated edges and self-loops. The last four nodes have no edge."""
    random = np.random.default_rng(0)
    features = random.standard_normal((COUNT, WIDTH), np.float32) * (random.random((COUNT, WIDTH)) < 0.6)
    features[:, 0] = np.arange(COUNT) + 1
    ends = random.integers(COUNT - 4, size=(2, 400))
    return make_graph(*ends, COUNT, feat=to_sparse(features) if sparse else features)


def drawn(source, fanout, seeds, step=0):
    """For each hop from the seeds on, each target with its neighbours. The rows that are fetched must be theirs."""
    source, batch = source.with_fanout(fanout), Batch(torch.tensor(seeds, dtype=torch.int64), step, 7)
    source.sample_stage()(batch)
    source.fetch_stage()(batch)
    x = batch[FEATURES][NODE].tensor()
    nodes = x[:, 0].long() - 1
    assert torch.equal(x, dense_features(reference_graph())[nodes])
    assert nodes[: len(seeds)].tolist() == seeds
    hops = []
    for block in batch.blocks[::-1]:
        sources, targets = nodes[block.edge_index[0]], block.edge_index[1]
        hops.append({int(nodes[row]): Counter(sources[targets == row].tolist()) for row in range(block.num_dst)})
    return hops


def neighbors_of(node):
    edges = reference_graph().edges
    return Counter(edges.sources[edges.offsets[node] : edges.offsets[node + 1]].tolist())


def own_seeds(source):
    """Of several ranks, the first has none."""
    return [] if source.ranks.size > 1 and not source.ranks.rank else [59 - source.ranks.rank, 3, 20, 7, 41]


def takes_every_neighbour_at_fanout_minus_one(source):
    first, second = drawn(source, [-1, -1], own_seeds(source))
    assert second.keys() == first.keys() | {node for own in first.values() for node in own}
    assert all(own == neighbors_of(node) for node, own in second.items())


def draws_without_replacement_as_a_function_of_the_step(source):
    hops, again, later = (drawn(source, [2, 3], own_seeds(source), step) for step in (0, 0, 1))
    for hop, fanout in zip(hops, (3, 2), strict=True):
        for node, own in hop.items():
            assert own <= neighbors_of(node) and own.total() == min(fanout, neighbors_of(node).total())
    assert again == hops and (later != hops or not own_seeds(source))


def maps_each_node_alike_in_any_company(source):
    def sum_of_neighbors(blocks, x):
        return torch.zeros(blocks[0].num_dst, WIDTH).index_add(0, blocks[0].edge_index[1], x[blocks[0].edge_index[0]])

    nodes, features = np.random.default_rng(1).permutation(COUNT), dense_features(reference_graph()).numpy()
    source = replace(source, sampling=replace(source.sampling, batch_size=29))  # The last batch has two nodes.
    expected = [features[list(neighbors_of(node).elements())].sum(0) for node in nodes]
    np.testing.assert_allclose(
        source.with_fanout([-1]).map_nodes(sum_of_neighbors, nodes), expected, rtol=1e-5, atol=1e-5
    )
    together, alone = (source.with_fanout([2]).map_nodes(sum_of_neighbors, some) for some in (nodes, nodes[40:41]))
    np.testing.assert_array_equal(together[40:41], alone)


class Unfused(torch.nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def forward(self, blocks, x):
        return self.stack(blocks, x)


def gives_exact_inference_of_any_module(source):
    for kind, memory in (GraphSAGE, None), (GCN, None), (GraphSAGE, 1 << 20):
        torch.manual_seed(0)
        stack, nodes = kind(WIDTH, 8, 3, layers=2).eval(), {"some": np.array([50, 2, 59, 2])}
        expected = whole_graph_model(stack, reference_graph())[-1].detach().numpy()
        for module in stack, Unfused(stack):
            engine = exact_inference(module, source, InferenceOptions(memory), layers=2, width=3)
            np.testing.assert_allclose(engine.tables()[NODE][:], expected, atol=1e-4)
            np.testing.assert_allclose(
                engine.at(NODE, nodes, lambda rows, _: rows)["some"], expected[nodes["some"]], atol=1e-4
            )
            in_order = [chunk.logits for chunk in engine.chunks(NODE)]
            assert bool(in_order) == (source.ranks.rank == 0)
            np.testing.assert_allclose(np.concatenate(in_order or [expected]), expected, atol=1e-4)


def fits_on_the_rows_that_are_named(source):
    if isinstance(source, SnapshotSource):
        table, rows = source.features(NODE), np.arange(0, COUNT, 3)
        ids = rows + 1.0
        spread = np.sqrt(np.square(ids).mean()) if hasattr(table.local, "indices") else ids.std()
        np.testing.assert_allclose(table.moments(rows).spread[0], spread, rtol=1e-5)
        assert (table.exceeds(COUNT - 1), table.exceeds(COUNT)) == (True, False)


CONTRACT = (
    takes_every_neighbour_at_fanout_minus_one,
    draws_without_replacement_as_a_function_of_the_step,
    maps_each_node_alike_in_any_company,
    gives_exact_inference_of_any_module,
    fits_on_the_rows_that_are_named,
)
