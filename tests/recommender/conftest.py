"""A shop whose customers walk along shelves: the next purchase is mostly one of the next few items."""

import numpy as np
import pytest

import graphmill as gm
from graphmill.cli.main import main
from tests.shop import write_rows

USERS, ITEMS, EACH = 240, 160, 8
SCHEMA = """
nodes:
  user: {file: users.csv}
  item: {file: items.csv}
edges:
  - {file: buys.csv, source: user, target: item, relation: buys%s}
"""


def purchases():
    """(user, item, time), in the order of time. Nobody buys an item twice."""
    random, rows = np.random.default_rng(0), []
    for user in range(USERS):
        items = (random.integers(ITEMS) + np.cumsum(random.choice([1, 1, 2, 3, 17], EACH))) % ITEMS
        rows += zip([f"u{user}"] * EACH, [f"i{item}" for item in items], np.sort(random.random(EACH)), strict=True)
    return [(user, item, time) for time, (user, item, _) in enumerate(sorted(rows, key=lambda row: row[2]))]


def shop_store(folder, rows, third="when", more_items=()):
    folder.mkdir(exist_ok=True)
    write_rows(folder / "users.csv", ["user_id", "country"], [(f"u{at}", ["de", "fr"][at % 2]) for at in range(USERS)])
    items = [(f"i{at}", f"shelf {at // 20}", at % 3, at + 0.99) for at in range(ITEMS)]
    write_rows(folder / "items.csv", ["item_id", "shelf", "stock", "price"], [*items, *more_items])
    write_rows(folder / "buys.csv", ["user_id", "item_id", third], rows)
    (folder / "schema.yaml").write_text(SCHEMA % {"when": ", time: when", "split": ", split: split"}[third])
    assert main(["import", str(folder / "store"), "--from", str(folder / "schema.yaml")]) == 0
    return folder / "store"


def recommender(store, out, model="trees", **flags):
    """The budget is one that no slow machine runs out of, so that runs repeat."""
    return gm.train(store, out, task="link", model=model, budget="1h", **flags)


@pytest.fixture(scope="module", autouse=True)
def _small_plans():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphmill.training.links.planning.MAX_FOLDS", 2)
        patch.setattr("graphmill.training.links.planning.MAX_ROUNDS", 30)
        patch.setattr("graphmill.training.links.train.NETWORK_SHARE", 1e-4)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory, _small_plans):
    folder = tmp_path_factory.mktemp("recommender")
    return recommender(shop_store(folder, purchases()), folder / "run", ["trees", "sasrec"], split="last")
