"""What a recommender's run holds besides its record. docs/formats.md describes it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from graphmill.models.recommender import RANKER, NetworkVectors, RankerSpec, Recommender
from graphmill.models.trees import Trees
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.plan import SignalPlan
from graphmill.runtime.distributed_run import write_model_together
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RECOMMENDER, TRIALS, RunFolder, RunRecord, SearchEntry
from graphmill.sampling.shards import NodeShard
from graphmill.settings.gnn import GnnSettings
from graphmill.store import Graph
from graphmill.store.tensors import prefixed, under
from graphmill.support.errors import InputError
from graphmill.training.auto.problem import Trial
from graphmill.training.links.networks import network_vectors
from graphmill.training.links.planning import Sizes

_INDEX = "index/"


class Search(SearchEntry, Struct):
    split: dict[str, Any]  # settings of `gnn train`
    plan: SignalPlan
    sizes: Sizes
    metric: str
    trials: list[Trial]  # the networks
    left_out: dict[str, dict[str, str]]  # by node type and column: why
    learned_until: float | None  # the time of the latest training link
    spec: RankerSpec | None = None
    trees: str | None = None  # their file
    signals: list[str] = []  # as the trees number them
    best_network: str | None = None

    @property
    def settings(self) -> GnnSettings:
        return msgspec.convert(self.split, GnnSettings)

    @property
    def networks(self) -> list[str]:
        """Those of the blend."""
        return [name for name in self.spec.blend if name != RANKER] if self.spec else []


class RecommenderFolder(RunFolder):
    def trial(self, name: str) -> Path:
        return self.path / TRIALS / name

    def finished(self) -> tuple[RunRecord, Search]:
        record = self.read_finished(RECOMMENDER)
        return record, Search.of(record)

    def best_network(self) -> Path:
        """Its run."""
        if (name := self.finished()[1].best_network) is None:
            raise InputError(
                f"{self.path}: has tried no network, and so has no embeddings. Train with --model trees sage."
            )
        return self.trial(name)

    def recommender_on(self, search: Search, store: Graph, known: Graph, ranks: Ranks) -> Recommender:
        """Its networks read the edges that are `known`."""
        return self.recommender(
            search, {name: network_vectors(self.trial(name), store, known, ranks) for name in search.networks}
        )

    def recommender(self, search: Search, networks: dict[str, NetworkVectors]) -> Recommender:
        assert search.spec
        return Recommender(search.spec, Trees.load(self.trial(search.trees)) if search.trees else None, networks)

    def write_counts(self, index: LinkIndex, model: Recommender) -> None:
        """Of all the store's links, so that a prediction neither counts nor runs a network."""
        arrays = prefixed(_INDEX, index.of_all_ranks())
        for name, vectors in model.networks.items():
            arrays |= prefixed(f"networks/{name}/", vectors._asdict())
        write_model_together(index.ranks, self, arrays)

    def read_counts(self, search: Search, shard: NodeShard | None = None) -> tuple[LinkIndex, Recommender]:
        arrays = self.read_model()
        networks = {name: NetworkVectors(**under(f"networks/{name}/", arrays)) for name in search.networks}
        return LinkIndex(search.plan, under(_INDEX, arrays), shard=shard), self.recommender(search, networks)

    def verify(self) -> None:
        """Compare each file with its checksum. An unfinished run may lack any of them."""
        search = Search.of(self.read_record(RECOMMENDER))
        for name in {path.name for path in self.trial("").glob(f"{RANKER}*.json")} | {search.trees or ""} - {""}:
            Trees.load(self.trial(name))
        for trial in search.trials:
            if trial.name in (*search.networks, search.best_network) or self.trial(trial.name).exists():
                RunFolder(self.trial(trial.name)).summarise(verify=True)
