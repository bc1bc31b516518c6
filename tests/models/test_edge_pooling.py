"""The pooled features of a node's edges, against a loop over the edges."""

import numpy as np
import pytest

from graphmill.models.gnn.edge_pooling import POOLED
from graphmill.store import Graph, NodeSet
from tests.planning import trainer_for, training_batches
from tests.typed_graphs import edge_set

BUYS, VIEWS = "user:buys:item", "user:views:item"


@pytest.mark.parametrize("split", ["random", "time"])
def test_a_link_reads_only_other_pairs_edges_or_earlier_ones(split):
    """Views have no times, but their users do."""
    random, born = np.random.default_rng(0), np.arange(12) % 4
    tables = {
        name: dict(zip(("user", "item", "time"), random.integers([12, 9, 30], size=(150, 3)).T, strict=True))
        | {"feat": random.normal(size=(150, 2)).astype(np.float32)}
        for name in (BUYS, VIEWS)
    }
    del tables[VIEWS]["time"]
    sets = {
        name: edge_set(one["user"], one["item"], 9, ("user", "item"), **{key: one[key] for key in [*one][2:]})
        for name, one in tables.items()
    }
    graph = Graph({"user": NodeSet(12, None, {"time": born}), "item": NodeSet(9)}, sets)
    given = {"task": "link", "edge_type": BUYS, "split": split, "hidden": 4, "batch_size": 4, "evaluate": False}
    trainer = trainer_for(graph, given)
    held = {pair for one in trainer.task.links.held_out.values() for pair in zip(one.sources, one.targets, strict=True)}
    for _, batch in zip(range(5), training_batches(trainer), strict=False):
        hop, asked = (
            batch.blocks[0].hop,
            set(zip(batch.pairs.sources.tolist(), batch.pairs.targets.tolist(), strict=True)),
        )
        items, tags = hop.numberings["item"].rows
        for at, item in enumerate(items):
            expected = []
            for (name, scaler), table in zip(trainer.model.module.pooling.into("item"), tables.values(), strict=True):
                seen = table["item"] == item
                if split == "time":
                    seen &= np.maximum(table.get("time", 0), born[table["user"]]) < hop.moments[tags[at]]
                if split == "random" or name == VIEWS:
                    seen &= [(user, item) not in held | asked for user in table["user"]]
                rows = scaler.scale(table["feat"][seen]) if seen.any() else np.zeros((1, 2))
                expected += [*rows.mean(0), *rows.max(0), np.log1p(seen.sum())]
            np.testing.assert_allclose(batch[POOLED]["item"][at], expected, atol=1e-5)
