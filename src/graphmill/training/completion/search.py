"""The trials in turn, the choice among them, the test and the refit."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.simd import NARROW_PAYS
from graphmill.models.completion import signals
from graphmill.models.completion.completer import Completer
from graphmill.models.completion.entity_scores import divided
from graphmill.models.completion.facts import Facts
from graphmill.models.completion.ranker import Ranker
from graphmill.models.completion.rules import mine, no_rules
from graphmill.ranking.known import true_answers
from graphmill.runtime.distributed_run import readable_run
from graphmill.runtime.modes import CPU_MODE, FULL
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.first_rank import decided, on_first_rank
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.settings.completion import BLEND, EMBEDDINGS, RULES, CompletionSettings
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.store.tensors import Arrays, prefixed, read_tensors, under, write_tensors
from graphmill.support.errors import NotFinite
from graphmill.support.progress import quietly
from graphmill.tasks.metrics import RANK_METRICS
from graphmill.training.completion.files import TRIAL_FORMAT, CompletionFolder, OneModelFolder, Search, pack, unpack
from graphmill.training.completion.planning import EmbeddingTrial
from graphmill.training.completion.scoring import baselines, score_split
from graphmill.training.completion.splits import facts_of, interval, latest, sample_by_relation
from graphmill.training.completion.validation import Validation, fit_ranker
from graphmill.training.kge.defaults import choose_settings
from graphmill.training.kge.run_files import read_record
from graphmill.training.kge.train import train_nested
from graphmill.training.kge.trial_runs import can_tune, tune_regularization
from graphmill.training.refits import allowed_seconds

# The shares of the budget after which no further embeddings are begun, or refitted, should the machine be slow.
_TRYING, _REFITTING = 0.62, 0.92
_LATE = "no time for it"
_PRETRAINING = 4, 1e-2  # epochs, and the learning rate
_OF_EMBEDDINGS = "steps", "loss", "step_ms", "epochs", "best_step", "trial_seconds", "triples_per_second"

log = logging.getLogger("graphmill")


class Searcher:
    """Each trial's outcome is written when it ends, so that a resume goes on with the next.

    Several ranks divide the embeddings' rows, the relations whose rules are mined, and the queries. Each has all the
    facts. The first has the folder and the clock, and fits the rankers.
    """

    def __init__(
        self,
        graphs: tuple[KnowledgeGraph, KnowledgeGraph],
        settings: CompletionSettings,
        search: Search,
        folder: CompletionFolder,
        started: float,
    ) -> None:
        """`graphs` are the whole one, and that `for_learning`."""
        (self.whole, self.graph), self.settings, self.search = graphs, settings, search
        self.folder, self.started, self.ranks = folder, started, self.graph.ranks
        self.completer = Completer(facts := facts_of(self.graph, None), no_rules(self.graph.relations), job=self.ranks)
        self.valid = Validation(self.graph, facts, search.plan.learned, settings.seed)
        self.tried: list[dict[str, Any]] = []
        self._is_late = False

    def run(self) -> dict[str, Any]:
        """The results. The search then describes what was kept."""
        search, plan = self.search, self.search.plan
        search.unit, search.trained_until = self.completer.facts.unit, latest(self.graph.train)
        search.embeddings, search.refitted = [], []
        for name in baselines(search.timed):
            self._try(name, "baseline", partial(self._ranked, name))
        if plan.rules:
            self._try(RULES, RULES, self._fit_rules)
        for trial in plan.embeddings:
            self._try_embedding(trial)
        if plan.rules and search.embeddings:
            self._try(BLEND, BLEND, self._fit_blend)
        by_merit = sorted(
            (line for line in self.tried[::-1] if "skipped" not in line), key=lambda one: -one["valid_mrr"]
        )
        search.kept = by_merit[0]["model"]
        search.best_embedding = next((line["model"] for line in by_merit if line["kind"] == EMBEDDINGS), None)
        if self.ranks.rank == 0:
            self.folder.write_model(pack(self.completer.rules, self.completer.rankers))
        results: dict[str, Any] = {**dict.fromkeys([*RANK_METRICS, "eval_seconds", "test_interval"]), "baselines": {}}
        if "test" in self.whole.held_out:
            is_same = self.whole.train is self.graph.train and not search.timed
            tested = self.completer if is_same else replace(self.completer, facts=facts_of(self.whole, search.unit))
            results |= score_split(tested, search.kept, self.whole, "test", plan.tested, self.settings.seed)
        self._refit()
        return results | self._describe(by_merit[0], results)

    def _try(self, name: str, kind: str, fit: Callable[[], Arrays]) -> None:
        """`fit` gives the ranks of the validation queries, and what it has learned."""
        if self.ranks.agreed((path := self.folder.outcome(name)).exists()):
            notes, arrays = self._outcome(name)
        else:
            began = time.monotonic()
            arrays, notes = fit(), {"seconds": time.monotonic() - began}
            if self.ranks.rank == 0:
                write_tensors(path, TRIAL_FORMAT, arrays, notes)
        rules, rankers = unpack(arrays, self.graph.relations, path)
        known = self.completer
        self.completer = replace(known, rules=rules or known.rules, rankers={**known.rankers, **rankers})
        merit = float((reciprocal := 1 / arrays["valid"]).mean())
        self.tried.append({"model": name, "kind": kind, "valid_mrr": merit, "interval": interval(reciprocal), **notes})
        log.info(f"{name}: valid mrr {merit:.4f}, {notes['seconds']:.1f} s")

    def _outcome(self, name: str) -> tuple[Any, Arrays]:
        path, remedy = self.folder.outcome(name), "Delete it, and the trial is run again."
        return on_first_rank(self.ranks, lambda: read_tensors(path, TRIAL_FORMAT, remedy=remedy)[::-1])

    def _ranked(self, name: str) -> Arrays:
        return {"valid": self.valid.ranks(self.completer, name)}

    def _fit_rules(self) -> Arrays:
        """The ranker first learns from training triples, each hidden from its own query: more, where few validate."""
        graph, plan, seed, known = self.graph, self.search.plan, self.settings.seed, self.completer.facts
        facts = Facts(graph.train, graph.entities, graph.relations, None, known.unit) if known.timed else known
        valid = self.valid.triples
        examples = graph.train[_later_half(graph.train)] if known.timed else graph.train
        rules = mine(facts, sample_by_relation(examples, valid, plan.mined, seed), self.ranks)
        completer = replace(self.completer, rules=rules)
        ranker = Ranker.create(signals.OF_RULES, graph.relations, seed)
        triples = sample_by_relation(examples, valid, max(plan.learned * 2 // 3 - len(valid), plan.learned // 4), seed)
        others = true_answers(triples, [graph.train], graph.entities)
        lists, _ = completer.examples(*known.queries_of(triples, hide=True), others, blend=False)
        ranker = fit_ranker(self.ranks, ranker, lists, (*_PRETRAINING, seed), (lists.labels == 1).any(1))
        last, ranks = self.valid.fit(completer, RULES, ranker)
        return {"valid": ranks, **pack(completer.rules, {RULES: last}), **prefixed("start.", ranker.weights)}

    def _fit_blend(self) -> Arrays:
        """It starts where the rules' ranker did, which has not seen the validation triples."""
        start = Ranker(under("start.", self._outcome(RULES)[1])).with_embeddings(len(self.search.embeddings))
        ranker, ranks = self.valid.fit(self.completer, BLEND, start)
        return {"valid": ranks, **pack(None, {BLEND: ranker})}

    def _try_embedding(self, trial: EmbeddingTrial) -> None:
        name, why = trial.name, trial.skipped
        is_needed = not (self.search.plan.rules or self.search.embeddings) or self._is_begun(name)
        if not why and not is_needed and self._is_past(_TRYING):
            why = _LATE
        if not why:
            try:
                self._try(name, EMBEDDINGS, partial(self._fit_embedding, trial))
                self._read_embedding(name)
                return self.search.embeddings.append(name)
            except NotFinite:
                why = "it diverged"
        log.info(f"{name}: is not tried: {why}")
        return self.tried.append(
            {"model": name, "kind": EMBEDDINGS, "valid_mrr": None, "interval": None, "skipped": why}
        )

    def _fit_embedding(self, trial: EmbeddingTrial) -> Arrays:
        given, nested = trial.settings, self.folder.nested(trial.name)
        with quietly():
            if self._is_begun(trial.name):
                given = {}
            elif trial.tune:
                given = given | decided(self.ranks, partial(self._tuned, given))
            train_nested(self.graph, nested.path, given)
        self._read_embedding(trial.name)
        return self._ranked(trial.name)

    def _tuned(self, given: dict[str, Any]) -> dict[str, float]:
        """Only small graphs are, whose short steps one process takes faster than ranks."""
        (graph := copy(self.graph)).ranks = Ranks()
        if not can_tune(graph, first := choose_settings(graph, given, {})):
            return {}
        return {"regularization": tune_regularization(graph, first, None, NARROW_PAYS).regularization}

    def _read_embedding(self, name: str) -> None:
        if name in self.completer.embeddings:
            return
        with readable_run(self.ranks, self.folder.nested(name)) as nested:
            folder = OneModelFolder(nested.path)
            embeddings = {**self.completer.embeddings, name: divided(folder.read_embeddings(name), self.ranks)}
            coverage = folder.read_coverage(name, self.search.trained_until)
        self.completer = replace(self.completer, embeddings=embeddings, coverage=coverage)

    def _is_begun(self, name: str, refit: bool = False) -> bool:
        return self.ranks.agreed(self.folder.nested(name, refit).exists())

    def _record(self, nested: RunFolder) -> RunRecord:
        record: RunRecord = decided(self.ranks, partial(read_record, nested), RunRecord)
        return record

    def _refit(self) -> None:
        """The embeddings go on for a while, on the triples of every split. Rules read those as facts anyway."""
        search, everything = self.search, Triples.joined(self.whole.known())
        names = [name for name in search.embeddings if name in (*search.needed, search.best_embedding)]
        if not (self.settings.refit and names):
            return
        if not self._is_begun(names[0], refit=True) and self._is_past(_REFITTING):
            log.info("the budget leaves no time to refit the embeddings")
            return
        graph = self.whole.regrouped(everything)
        if self.whole.held_out:  # So that `kge eval` on the refit ranks none of them.
            graph.inherited = Triples.joined([*self.whole.held_out.values()])
        for name in names:
            first, again = self.folder.nested(name), self.folder.nested(name, refit=True)
            settings = self._record(first).settings
            epochs = max(1, settings["epochs"] // 8)
            given = {"epochs": epochs, "epochs_given": True, "decay_epochs": epochs, "decay_on_plateau": False}
            given |= {"lr": settings["lr"] / 2, "evaluate": False}
            if not (self._is_begun(name, refit=True) and self._record(again).status == "finished"):
                with quietly():
                    train_nested(graph, again.path, given, first.path)
        search.refitted, search.refitted_until = names, latest(everything)

    def _is_past(self, share: float) -> bool:
        is_past = self.ranks.agreed(
            time.monotonic() - self.started > share * allowed_seconds(self.settings.budget, self.ranks)
        )
        self._is_late |= is_past
        return is_past

    def _describe(self, kept: dict[str, Any], tested: dict[str, Any]) -> dict[str, Any]:
        """The keys of `kge train` that tell of steps are those of the best embeddings."""
        search = self.search
        nested = self._record(self.folder.nested(search.best_embedding)).results if search.best_embedding else {}
        sizes = {"train": self.graph.train, "valid": self.valid.triples}
        return {
            **{key: nested.get(key) for key in _OF_EMBEDDINGS},
            "mode": CPU_MODE,
            "ranks": self.ranks.size,
            "precision": nested.get("precision", FULL),
            "ended_by": "budget" if self._is_late else "plan",
            "train_seconds": time.monotonic() - self.started - (tested["eval_seconds"] or 0),
            "model": search.kept,
            "metric": "mrr",
            "valid_mrr": kept["valid_mrr"],
            "tried": self.tried,
            "rules": len(self.completer.rules.bodies),
            "refitted": search.refitted,
            "examples": {name: len(triples) for name, triples in sizes.items()} | {"test": tested.get("triples", 0)},
        }


def _later_half(triples: Triples) -> Array:
    """They have a history, much as the held-out ones do."""
    assert triples.times is not None
    times = np.sort(triples.times)
    return np.flatnonzero(triples.times >= max(times[len(times) // 2], times[times > times[0]][0]))
