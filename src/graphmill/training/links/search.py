"""The ranker, the networks, the choice among them on validation, the refit and the test."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from graphmill.models.ranker import RankingData, fit_ranker
from graphmill.models.recommender import FUSION, RANKER, NetworkVectors, RankerSpec, Recommender
from graphmill.models.trees import Trees
from graphmill.retrieval.content import read_content
from graphmill.retrieval.index import LinkIndex
from graphmill.retrieval.signals import category_signals
from graphmill.runtime.distributed_run import readable_run
from graphmill.runtime.ranks.first_rank import decided, readable_folder
from graphmill.runtime.run_folder import RunFolder
from graphmill.settings.auto import AutoSettings
from graphmill.store import Graph
from graphmill.support.errors import NotFinite
from graphmill.tasks.examples.link_snapshots import Snapshot, all_links, earlier_snapshots, snapshot_of
from graphmill.tasks.link_evaluation import Intervals, link_metrics
from graphmill.tasks.targets import Metrics
from graphmill.training.links.blending import MemberScores, calibration
from graphmill.training.links.examples import Queries, fusion_weights, ranking_data
from graphmill.training.links.files import RecommenderFolder, Search
from graphmill.training.links.networks import fit_network, network_vectors
from graphmill.training.links.planning import CANDIDATES, LinkProblem, seen_nodes, tree_settings
from graphmill.training.links.scoring import HeldOutQueries, evaluation_of, score_test
from graphmill.training.links.steps import SteppedQueries, steps_of
from graphmill.training.refits import StreamRefit, allowed_seconds

BLEND = "blend"

# The shares of the budget at which each stage stops, should the machine be slow.
_COUNTING, _BOOSTING, _TRYING, _REFITTING = 0.3, 0.5, 0.75, 0.95
_LATE = "no time for it"

log = logging.getLogger("graphmill")


class Searcher:
    """Trees and networks are written when they end, so a resume only counts again.

    Each of several ranks computes the signals of its own sources. The first has the folder and the clock, and fits
    the trees.
    """

    def __init__(
        self,
        problem: LinkProblem,
        flags: AutoSettings,
        search: Search,
        folder: RecommenderFolder,
        started: float,
        refit: StreamRefit | None = None,
    ) -> None:
        self.problem, self.flags, self.search, self.folder, self.started = problem, flags, search, folder, started
        self.links, self.sizes, self.seed, self.ranks = problem.links, search.sizes, flags.seed, problem.tables.ranks
        self.content = read_content(problem.tables, search.plan, seen_nodes(self.links, search.plan.link.end))
        self.valid = snapshot_of(self.links, "valid")
        self._slice_of, index = (
            refit.slice_of if refit and search.plan.order == "time" else None,
            self._index(self.valid.known),
        )
        self.asked: HeldOutQueries | SteppedQueries
        if self._slice_of:
            steps = self._queries(self.valid, index, self.sizes.ranked["valid"], self.seed)
            self.asked = SteppedQueries(steps, problem.settings.top_k, self.seed)
        else:
            evaluation = evaluation_of(self.links, "valid", problem.settings, self.sizes, self.valid.known)
            self.asked = HeldOutQueries(evaluation, index)
        self.tried: list[dict[str, Any]] = []
        self._seconds, self._rounds, self._is_late = dict[str, float](), 0, False

    def run(self) -> dict[str, Any]:
        """The results. The search then describes what was kept."""
        search = self.search
        if isinstance(self.asked, HeldOutQueries):  # A stream shows its baselines beside each slice.
            for name, decoder in self.asked.evaluation.baselines().items():
                self._note(name, "baseline", *self.asked.evaluation.judge(decoder, self.ranks))
        model, learned, validated = self._fit_ranker()
        networks = self._fit_networks()
        results = self._choose(replace(model, networks=networks))
        refitted = bool(search.trees and self.flags.refit) and self._refit(RankingData.joined([*learned, validated]))
        del learned, validated, networks, self.asked
        with readable_run(self.ranks, self.folder) as folder:
            model_on = partial(folder.recommender_on, search, self.problem.graph, ranks=self.ranks)
            results |= {"refitted": [RANKER] * refitted} | self._test(model_on)
            known = all_links(self.problem.graph, self.links.name, self.links.manner)
            self.folder.write_counts(self._index(known), model_on(known))
        return self._usual_keys(results) | results

    def _index(self, known: Graph) -> LinkIndex:
        return LinkIndex.build(known, self.search.plan, self.content, self.ranks)

    def _queries(self, snapshot: Snapshot, index: LinkIndex, most: int, seed: int) -> list[Queries]:
        if self._slice_of:
            return steps_of(snapshot, index, self._slice_of, most, seed)
        return [Queries.of(snapshot, index, most, seed)]

    def _fit_ranker(self) -> tuple[Recommender, list[RankingData], RankingData]:
        """It learns on earlier splits of the training links, whose counts lack their answers as the test's do."""
        began, sizes, learned = time.monotonic(), self.sizes, list[RankingData]()
        valid, model = self._queries(self.valid, self.asked.index, sizes.queries, self.seed), None
        for fold in islice(earlier_snapshots(self.links, self.valid.answers.total(), self.seed), sizes.folds):
            queries = self._queries(fold, self._index(fold.known), sizes.queries, self.seed + len(learned))
            model = model or Recommender(RankerSpec(fusion_weights(queries), CANDIDATES), None)
            learned.append(ranking_data(queries, model, self.seed + len(learned))[1])
            if len(learned) < sizes.folds and self._is_past(_COUNTING):
                break
        model = model or Recommender(RankerSpec(fusion_weights(valid), CANDIDATES), None)
        self.search.signals, validated = ranking_data(valid, model, self.seed)
        self._seconds[FUSION], began = time.monotonic() - began, time.monotonic()
        log.info(f"{len(self.search.signals)} signals are counted on {len(learned)} earlier splits")
        if self.ranks.agreed(sum(len(one.sizes) for one in learned) and len(validated.sizes)):
            checked = validated.first(sizes.ranked["valid"])
            trees = self._boosted(RANKER, RankingData.joined(learned), checked, sizes.rounds, _BOOSTING)
            assert trees
            model, self._rounds = replace(model, trees=trees), trees.boosters[0].current_iteration()
            self._seconds[RANKER] = time.monotonic() - began
        return model, learned, validated

    def _boosted(
        self, name: str, data: RankingData, valid: RankingData | None, rounds: int, share: float
    ) -> Trees | None:
        """None if there is no validation to tell what unfinished trees are worth."""
        path = self.folder.trial(f"{name}.json")

        def fit() -> bool:
            categorical = category_signals(self.search.plan, self.search.signals)
            settings = tree_settings(len(data.sizes), self.seed)
            boosted = fit_ranker(data, valid, categorical, settings, rounds, self._deadline(share))
            self._is_late |= boosted.cut_short
            if is_kept := valid is not None or not boosted.cut_short:
                boosted.trees.save(path)
            return is_kept

        if not decided(self.ranks, lambda: path.exists() or fit()):
            return None
        self.search.trees = path.name
        with readable_folder(self.ranks, path.parent, lambda file: file.name == path.name) as trials:
            return Trees.load(trials / path.name)

    def _fit_networks(self) -> dict[str, NetworkVectors]:
        found, graph = dict[str, NetworkVectors](), self.problem.graph
        for trial in self.search.trials:
            began, place, why = time.monotonic(), self.folder.trial(trial.name), None
            is_needed = self.ranks.agreed(place.exists()) or trial.name in self.flags.models
            if not is_needed and self._is_past(
                _TRYING - trial.seconds / 2 / allowed_seconds(self.flags.budget, self.ranks)
            ):
                why = _LATE
            else:
                try:
                    deadline = max(self._deadline(_TRYING), began + trial.seconds)
                    self._is_late |= fit_network(graph, trial, place, deadline, self.ranks).cut_short
                    with readable_run(self.ranks, RunFolder(place)) as run:
                        found[trial.name] = network_vectors(run.path, graph, self.valid.known, self.ranks)
                except NotFinite:
                    why = "it diverged"
            self._seconds[trial.name] = time.monotonic() - began
            if why:
                log.info(f"{trial.name}: is not tried: {why}")
                line = {"model": trial.name, "kind": "network", f"valid_{self.search.metric}": None, "interval": None}
                self.tried.append(line | {"skipped": why})
        return found

    def _choose(self, model: Recommender) -> dict[str, Any]:
        """A network is kept only beside the ranker, since it has nothing to say to a source that it has not seen."""
        search, members, merits = self.search, MemberScores(self.asked, model), dict[str, float]()
        options = {FUSION: {FUSION: 1.0}} | ({RANKER: {RANKER: 1.0}} if model.trees else {})
        options |= {name: {name: 1.0} for name in model.networks}
        blend, lift = decided(self.ranks, partial(members.best_blend, [*model.networks]))
        options |= {BLEND: blend} if len(blend) > 1 else {}
        for name, weights in options.items():
            kind = "network" if name in model.networks else "trees" if name == RANKER else name
            merits[name] = self._note(name, kind, *members.ranked(weights, lift * (name == BLEND)).judged())
        search.best_network = max(model.networks, key=merits.__getitem__, default=None)
        kept = max((name for name in options if name not in model.networks), key=merits.__getitem__)
        blend, lift = (blend, lift) if kept == BLEND else ({RANKER: 1.0}, 0.0)
        lists, search.trees = members.ranked(options[kept], lift), None if kept == FUSION else search.trees
        slope, intercept = decided(self.ranks, partial(calibration, lists.pair_scores))
        search.spec = RankerSpec(model.spec.retrievers, model.spec.candidates, blend, lift, (slope, intercept))
        metrics = replace(lists, pair_scores=slope * lists.pair_scores + intercept).judged()[0]
        shares = {name: weight / sum(options[kept].values()) for name, weight in options[kept].items()}
        results = {"model": kept, "members": shares, "metric": search.metric, "tried": self.tried}
        return results | {f"valid_{name}": value for name, value in metrics.items()}

    def _note(self, name: str, kind: str, metrics: Metrics, intervals: Intervals) -> float:
        metric, seconds = self.search.metric, {"seconds": self._seconds[name]} if name in self._seconds else {}
        line = {"model": name, "kind": kind, f"valid_{metric}": metrics[metric], "interval": intervals.get(metric)}
        self.tried.append(line | seconds)
        log.info(f"{name}: valid {metric} {metrics[metric] or 0:.4f}")
        return metrics[metric] or 0.0

    def _refit(self, data: RankingData) -> bool:
        """On the validation links too, which are the most like those to come."""
        name = f"{RANKER}-refit"
        share = _REFITTING - self._seconds[RANKER] / allowed_seconds(self.flags.budget, self.ranks)
        if not self.ranks.agreed(self.folder.trial(f"{name}.json").exists()) and self._is_past(share):
            log.info("the budget leaves no time to refit the ranker")
            return False
        return self._boosted(name, data, None, self._rounds, _REFITTING + 0.2) is not None

    def _test(self, model_on: Callable[[Graph], Recommender]) -> dict[str, Any]:
        """With the counts of the training and validation links, as those of all are used in the end."""
        links, began = self.links, time.monotonic()
        if not links.sizes().get("test"):
            return {}
        known = snapshot_of(links, "test").known
        evaluation = evaluation_of(links, "test", self.problem.settings, self.sizes, known)
        model = model_on(known)
        results = score_test(HeldOutQueries(evaluation, self._index(known)), model, known, self.search.metric)
        return results | {"eval_seconds": time.monotonic() - began}

    def _deadline(self, share: float) -> float:
        return self.started + share * allowed_seconds(self.flags.budget, self.ranks)

    def _is_past(self, share: float) -> bool:
        self._is_late |= (is_past := self.ranks.agreed(time.monotonic() > self._deadline(share)))
        return is_past

    def _usual_keys(self, results: dict[str, Any]) -> dict[str, Any]:
        """Those of `gnn train`."""
        links, metrics = self.links, link_metrics(self.problem.settings.top_k)
        sizes = links.sizes()
        keys: dict[str, Any] = dict.fromkeys(f"test_{name}" for name in (*metrics, "interval"))
        keys |= dict.fromkeys(("step_ms", "epochs", "best_epoch", "eval_seconds", "loss"))
        keys |= {
            "train_seconds": time.monotonic() - self.started - results.get("eval_seconds", 0),
            "ranks": self.ranks.size,
        }
        keys |= {"steps": self._rounds, "ended_by": "budget" if self._is_late else "plan", "baselines": {}}
        return keys | {
            "examples": sizes,
            "split_edges": sizes,
            "features": len(self.search.signals),
            "left_out": self.search.left_out,
        }
