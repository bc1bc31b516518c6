"""Batches of whole graphs, pooling, the structure that models read, and the fused step."""

import networkx as nx
import numpy as np
import pytest
import torch
import torch_geometric as pyg

import graphmill as gm
from graphmill.layers.common import set_precision
from graphmill.models.graphs.data import GraphData
from graphmill.models.graphs.encoder import GraphEncoder
from graphmill.models.graphs.fused import FusedGin
from graphmill.models.graphs.network import GraphNetwork, NetworkSettings
from graphmill.models.graphs.structure import closed_walks
from graphmill.sampling.whole_graphs import WholeGraphs
from graphmill.store import Categories
from graphmill.tasks.targets import Target


def random_graphs(count=40, seed=0):
    """Directed, with loops and repeated edges. One has no edge, and one no node."""
    random, graphs = torch.Generator().manual_seed(seed), []
    for at in range(count):
        size = 0 if at == 3 else int(torch.randint(1, 45, (), generator=random))
        edges = torch.randint(max(1, size), (2, 0 if at == 5 else 2 * size), generator=random)
        x = torch.cat([torch.randn(size, 2, generator=random), torch.randint(4, (size, 1), generator=random)], 1)
        of_edges = torch.randint(3, (edges.shape[1], 1), generator=random).float()
        graphs.append(pyg.data.Data(x, edges, of_edges, y=torch.tensor([at % 3])))
    return graphs


def data_of(graphs):
    return GraphData.of(WholeGraphs(gm.from_pyg(graphs)), np.arange(len(graphs)))


def test_a_batch_and_a_model_of_ones_own_give_what_pygs_do():
    graphs = random_graphs()
    ours, theirs = gm.nn.SAGEConv(3, 8), pyg.nn.SAGEConv(3, 8)
    theirs.load_state_dict({"lin_l.weight": ours.weight.T, "lin_l.bias": ours.bias, "lin_r.weight": ours.weight_self.T})
    batches = gm.graph_batches(gm.from_pyg(graphs), np.arange(40), 16, layers=2, shuffle=True).prefetch()
    for batch in batches:
        expected = pyg.data.Batch.from_data_list([graphs[at] for at in batch.seeds])
        assert len(batch.blocks) == 2 and torch.equal(batch["batch"], expected.batch)
        assert torch.equal(batch["label"], expected.y) and torch.equal(batch["feat"], expected.x)
        assert batch.blocks[0].edge_column("feat").sum() == expected.edge_attr.sum()
        torch.testing.assert_close(ours(batch.blocks[0], batch["feat"]), theirs(expected.x, expected.edge_index))


@pytest.mark.parametrize("name", ["global_add_pool", "global_mean_pool", "global_max_pool"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pooling_and_its_gradient_are_pygs(name, dtype):
    torch.manual_seed(0)
    x, batch = torch.randn(50, 19, dtype=dtype, requires_grad=True), 2 * torch.randint(4, (50,))
    ours, theirs = (getattr(module, name)(x, batch, 9) for module in (gm.nn, pyg.nn))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (ours, theirs)))
    with pytest.raises(gm.InputError, match="Number them from 0 to 2"):
        getattr(gm.nn, name)(x.float(), batch, 3)


def test_closed_walks_are_those_of_the_matrix_of_edges():
    graphs = [nx.gnm_random_graph(size, 3 * size // 2, size) for size in (9, 70, 33)] + [nx.star_graph(40)]
    listed = [pyg.data.Data(edge_index=pyg.utils.from_networkx(one).edge_index, num_nodes=len(one)) for one in graphs]
    union = data_of(listed).union
    sources, targets = union.sources, union.targets
    onwards = ((targets[:, None] == sources) & (sources[:, None] != targets)).astype(np.float64)
    for length, found in enumerate(closed_walks(union).T, 3):
        walks = np.linalg.matrix_power(onwards, length - 1) * (sources[:, None] == targets)
        np.testing.assert_array_equal(found, np.bincount(sources, walks.sum(1), union.nodes))


def test_what_models_read_depends_on_neither_the_order_of_nodes_nor_the_batch():
    graphs = random_graphs()
    encoder = GraphEncoder.fit(data := data_of(graphs), directed=True, cycles=True)
    assert len(encoder.state["subtrees"]) and len(encoder.state["node_levels"]) == 4
    orders = [torch.randperm(one.num_nodes) for one in graphs]
    turned = [
        pyg.data.Data(one.x[order], order.argsort()[one.edge_index.flip(1)], one.edge_attr.flip(0))
        for one, order in zip(graphs, orders, strict=True)
    ]
    whole, some = encoder.encode(data), encoder.encode(data_of(turned[:-10:-1]))
    np.testing.assert_allclose(some.table, whole.table[:-10:-1], rtol=1e-5, atol=1e-6)
    network = GraphNetwork(NetworkSettings(), whole.x.shape[1], whole.context.shape[1], 3)
    np.testing.assert_allclose(network.infer(some), network.infer(whole)[:-10:-1], atol=1e-4)


LABELS = {
    "classes": Categories(np.arange(40, dtype=np.int32) % 3, np.arange(3)),
    "several": Categories((np.arange(160).reshape(40, 4) % 3 - 1).astype(np.int8), np.arange(4)),
    "numbers": np.linspace(-2, 2, 40, dtype=np.float32),
}


@pytest.mark.parametrize(
    ("kind", "width", "precision"), [*((kind, 64, "fp32") for kind in LABELS), ("classes", 128, "int16")]
)
def test_the_fused_step_has_the_loss_and_the_gradients_of_the_layers(kind, width, precision, monkeypatch):
    torch.manual_seed(0)
    batch = GraphEncoder.fit(data := data_of(random_graphs()), directed=True, cycles=True).encode(data)
    target = Target.of(LABELS[kind])
    wanted = target.wanted(target.take(np.arange(40)))
    network = GraphNetwork(NetworkSettings(hidden=width, dropout=0.2), batch.x.shape[1], 1, target.classes, 20.0)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    fused, found = FusedGin(network, target), []
    set_precision(network, precision)
    for threads in 1, 3:
        monkeypatch.setattr("graphmill.support.threads._chosen", threads)
        torch.manual_seed(1)
        found.append((fused.backward(batch, wanted), fused.flat.grad.numpy().copy()))
    assert found[0][0] == found[1][0] and np.array_equal(found[0][1], found[1][1])

    set_precision(network, "fp32")
    torch.manual_seed(1)
    loss = target.loss_sum(network(batch), wanted, None)
    (loss / 40).backward()
    tolerance = 1e-4 if precision == "fp32" else 0.03
    assert found[0][0] == pytest.approx(loss.item(), rel=tolerance)
    for parameter, gradient in fused.places(found[0][1]):
        assert np.linalg.norm(gradient - parameter.grad.numpy()) <= tolerance * parameter.grad.norm()
