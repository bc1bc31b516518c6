"""Stock PyG layers on graphmill's blocks, and the loader that stands in for PyG's."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import graphmill as gm
from graphmill.pyg import NeighborLoader
from tests.graphs import random_graph
from tests.typed_graphs import market


@pytest.fixture
def data():
    torch.manual_seed(0)
    columns = {
        "edge_attr": torch.randn(500, 2),
        "when": torch.randint(9, (500,)),
        "w": torch.randint(3, (500,)).float(),
    }
    return Data(
        torch.randn(60, 5), torch.randint(56, (2, 500)), y=torch.arange(60), year=torch.arange(60) % 7, **columns
    )


@pytest.mark.parametrize("kind", ["SAGEConv", "sparse", "GATConv", "GATv2Conv"])
def test_stock_layers_take_a_block_and_agree_with_ours(kind):
    graph = random_graph()
    (batch,) = gm.batches(range(10, 30), 20).sample_neighbors(graph, [4]).fetch("feat")
    if "GAT" in kind:
        ours, theirs = getattr(gm.nn, kind)(21, 8, heads=2), getattr(pyg, kind)(21, 4, heads=2, bias=False)
        names = ["att_src", "att_dst", "lin.weight"] if kind == "GATConv" else ["att", "lin_l.weight", "lin_r.weight"]
        values = [*ours.attention[:, None], *(w.T for w in (ours.weight, ours.weight_self) if w is not None)]
    else:
        ours, theirs = gm.nn.SAGEConv(21, 8), pyg.SAGEConv(21, 8, bias=False)
        names, values = ["lin_l.weight", "lin_r.weight"], [ours.weight.T, ours.weight_self.T]
    theirs.load_state_dict(dict(zip(names, values, strict=True)))
    expected = ours(batch.blocks[0], batch["feat"])
    assert_close(theirs(*batch.blocks[0].to_pyg(batch["feat"], sparse=kind == "sparse")), expected)


def test_a_stock_layer_takes_an_edge_type_between_two_node_types():
    (batch,) = gm.batches([0, 1], 2, node_type="item").sample_neighbors(market(), [3]).fetch_by_type("feat")
    x, part = batch["feat"], batch.blocks[0].relation("buys")
    assert pyg.SAGEConv((7, 40), 6)(*part.to_pyg(x["user"], x["item"])).shape == (2, 6)


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "induced"}, {"num_workers": 1}], ids=str)
def test_a_stock_model_gives_on_whole_neighbourhoods_what_it_gives_on_the_graph(data, options):
    model, mask, seen = pyg.GraphSAGE(5, 8, 2, 3), torch.arange(60) % 2 == 1, []
    for batch in NeighborLoader(data, [-1, -1], mask, batch_size=8, shuffle=True, **options):
        seeds = batch.n_id[: batch.batch_size]
        assert torch.equal(batch.y, batch.n_id) and torch.equal(batch.input_id, seeds)
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])
        if "subgraph_type" in options:
            assert batch.num_edges == torch.isin(data.edge_index, batch.n_id).all(0).sum()
        trimming = {f"num_sampled_{what}_per_hop": batch.get(f"num_sampled_{what}") for what in ("nodes", "edges")}
        assert_close(model(batch.x, batch.edge_index, **trimming)[: len(seeds)], model(data.x, data.edge_index)[seeds])
        seen += seeds.tolist()
    assert sorted(seen) == list(range(1, 60, 2)) != seen


def test_the_first_number_is_the_seeds_fanout_and_a_node_is_expanded_once(data):
    def sample(seed):
        torch.manual_seed(seed)
        return next(iter(NeighborLoader(data, [3, 2], torch.arange(5), weight_attr="w", batch_size=5)))

    batch = sample(0)
    usable = torch.bincount(data.edge_index[1], data.w > 0, 60).long()[batch.n_id]
    fanout = torch.tensor([3, 2, 0]).repeat_interleave(torch.tensor(batch.num_sampled_nodes))
    assert torch.equal(torch.bincount(batch.edge_index[1], minlength=batch.num_nodes), usable.minimum(fanout))
    assert batch.w.min() > 0 and len(batch.n_id.unique()) == batch.num_nodes
    assert torch.equal(batch.e_id, sample(0).e_id) and not torch.equal(batch.e_id, sample(1).e_id)
    assert next(iter(NeighborLoader(data, [3], batch_size=5, subgraph_type="bidirectional"))).is_undirected()


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("strategy", ["uniform", "last"])
@pytest.mark.parametrize("attribute", ["when", "year"])
def test_temporal_batches_hold_nothing_from_a_seeds_future(data, attribute, strategy, strict):
    times = torch.arange(60) % 9 if attribute == "when" else None
    options = {"time_attr": attribute, "temporal_strategy": strategy, "strict": strict}
    (batch,) = NeighborLoader(data, [3, 3], input_time=times, batch_size=60, **options)
    source, target = batch.edge_index
    ages = (data.year if times is None else times)[batch.batch[target]]
    ages -= batch.year[source] if times is None else batch.when
    assert torch.equal(batch.batch[source], batch.batch[target]) and ages.min() == strict


@pytest.mark.filterwarnings("ignore:There exist node types")
def test_hetero_data_gives_a_stock_typed_layer_its_whole_graph_output():
    data = gm.to_pyg(market())
    data["shop"].x = torch.randn(3, 2)
    layer = pyg.HeteroConv({kind: pyg.SAGEConv((-1, -1), 4) for kind in data.edge_types})
    expected = layer(data.x_dict, data.edge_index_dict)["item"]
    for batch in NeighborLoader(data, {kind: [-1, 1] for kind in data.edge_types}, "item", batch_size=5):
        seeds = batch["item"].n_id[: batch["item"].batch_size]
        assert_close(layer(batch.x_dict, batch.edge_index_dict)["item"][: len(seeds)], expected[seeds])
        assert batch.validate() and np.sum(batch["user"].num_sampled_nodes) == batch["user"].num_nodes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_attr": "then"}, "no attribute 'then'"),
        ({"time_attr": "when"}, "Give input_time"),
        ({"input_nodes": torch.tensor([60])}, "has no node 60"),
        ({"subgraph_type": "induced", "disjoint": True}, "cannot be disjoint"),
    ],
)
def test_misuse_is_explained(data, options, message):
    with pytest.raises(gm.InputError, match=message):
        next(iter(NeighborLoader(data, [2], **options)))
