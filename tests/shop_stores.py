"""The stores of the shop's tables, and runs on them."""

import contextlib
import io

import graphmill as gm
from graphmill.cli.main import main
from tests.shop import write_shop

_STORES = {
    "typed": "--from schema.yaml",
    "two-sided": "--edges buys.csv --two-sided",
    "timed": "--edges buys.csv --two-sided --time when",
    "fraud": "--edges buys.csv --two-sided --time when --edge-label fraud",
    "friends": "--edges follows.csv --nodes users.csv --label taste --weight strength --undirected",
    "amounts": "--edges follows.csv --nodes users.csv --label taste --edge-features strength",
    "dated": "--edges dated.csv --nodes users.csv --label taste --time when --weight strength",
    "follows": "--edges follows.csv --nodes users.csv --label taste --feature-columns=",
}


class Shop:
    """`shop[name]` is a store, and `shop.run(name, ...)` a run on it. Each is made once."""

    def __init__(self, folder):
        self.folder, self._runs = write_shop(folder), {}
        header, *lines = (folder / "follows.csv").read_text().splitlines()
        dated = [f"{line},{at * 617 % 1000}" for at, line in enumerate(lines)]
        (folder / "dated.csv").write_text("\n".join([f"{header},when", *dated]))

    def __getitem__(self, name):
        if not (store := self.folder / name).exists():
            words = [str(self.folder / word) if "." in word else word for word in _STORES[name].split()]
            with contextlib.redirect_stdout(io.StringIO()):
                assert main(["import", str(store), *words]) == 0
        return store

    def run(self, name, **settings):
        if (key := repr((name, settings))) not in self._runs:
            self._runs[key] = gm.train(self[name], self.folder / f"run-{len(self._runs)}", **settings)
        return self._runs[key]
