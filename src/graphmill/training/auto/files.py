"""What a run of `graphmill train` holds besides its record. docs/formats.md describes it."""

from __future__ import annotations

from itertools import product
from pathlib import Path
from typing import Any

from msgspec import Struct

from graphmill.features.spec import FeaturePlan
from graphmill.models.blend import Blend
from graphmill.questions.base import Question
from graphmill.runtime.run_folder import AUTO, DATA, TRIALS, RunFolder, RunRecord, SearchEntry
from graphmill.settings.auto import LOWER_IS_BETTER
from graphmill.store.tensors import Arrays, read_tensors, write_tensors
from graphmill.support.documents import read_document, write_document
from graphmill.support.errors import InputError
from graphmill.training.auto.problem import Trial

CONSTANT, NO_GRAPH = "constant", "trees-without-graph"  # the baselines' trials
REFIT = "-refit"
TRIAL_FORMAT = "graphmill-trial"

_FEATURES = "graphmill-features"
_RETRAIN = "Restore the run from a copy, or train again."


class Search(SearchEntry, Struct):
    """Its entry in the run's model, beside the target's."""

    question: Question
    metric: str
    trials: list[Trial]
    left_out: dict[str, dict[str, str]]  # by table and column: why
    examples: str  # their digest
    constant: list[float] = []  # its logits
    blend: Blend | None = None  # what was kept, if only one model
    refitted: list[str] = []
    best_network: str | None = None

    def networks(self, results: dict[str, Any], plain: bool = False) -> list[str]:
        """Those that were tried, the best first. A `plain` one reads only features, so it takes new nodes."""
        metric, sign = f"valid_{self.metric}", 1 if self.metric in LOWER_IS_BETTER else -1
        tried = [one for one in results["tried"] if one["kind"] == "network" and not one.get("skipped")]
        tried.sort(key=lambda one: (one["model"] != self.best_network, sign * (one[metric] or 0)))
        return [
            one["model"] for one in tried if not (plain and self.trial(one["model"]).settings.get("encode_columns"))
        ]

    def trial(self, name: str) -> Trial:
        return next(trial for trial in self.trials if trial.name == name)


class AutoFolder(RunFolder):
    task = AUTO

    @property
    def examples(self) -> Path:
        return self.path / DATA / "examples.parquet"

    def place(self, trial: Trial, refit: bool) -> Path:
        """A network's run, or the trees' file."""
        return self.path / TRIALS / (trial.name + REFIT * refit + ".json" * (trial.kind == "trees"))

    def outcome(self, trial: Trial, refit: bool) -> Path:
        return self.path / TRIALS / f"{trial.name}{REFIT * refit}.safetensors"

    def final(self, search: Search, name: str) -> Path:
        return self.place(search.trial(name), name in search.refitted)

    def finished(self) -> tuple[RunRecord, Search]:
        record = self.read_finished(self.task)
        return record, Search.of(record)

    def best_network(self) -> Path:
        """Its run."""
        search = self.finished()[1]
        if search.best_network is None:
            raise InputError(
                f"{self.path}: has tried no network, and so has no embeddings. Train with --model trees sage."
            )
        return self.final(search, search.best_network)

    def verify(self) -> None:
        """Compare each file with its checksum. An unfinished run may lack any of them."""
        import pyarrow.parquet

        from graphmill.models.trees import Trees

        search = Search.of(record := self.read_record(self.task))
        if (
            record.status == "finished" and self.task == AUTO
        ) or self.examples.exists():  # They are written after the features.
            self.read_features()
            try:
                pyarrow.parquet.read_table(self.examples, page_checksum_verification=True)
            except (OSError, pyarrow.ArrowException) as error:
                raise InputError(f"{self.examples}: cannot be read: {str(error).rstrip('. ')}. {_RETRAIN}") from None
        fits = {(line["model"], False) for line in record.results.get("tried", ()) if not line.get("skipped")}
        fits |= {(name, True) for name in search.refitted}
        for trial, refit in product(search.trials, (False, True)):
            if trial.kind != "constant" and ((trial.name, refit) in fits or self.outcome(trial, refit).exists()):
                read_tensors(self.outcome(trial, refit), TRIAL_FORMAT, remedy=_RETRAIN)
                place = self.place(trial, refit)
                Trees.load(place) if trial.kind == "trees" else RunFolder(place).summarise(verify=True)

    def write_features(self, plan: FeaturePlan, projections: Arrays) -> None:
        write_tensors(self.path / DATA / "projections.safetensors", _FEATURES, projections, None)
        write_document(self.path / DATA / "features.json", plan, _FEATURES, 1)

    def read_features(self) -> tuple[FeaturePlan, Arrays]:
        plan = read_document(self.path / DATA / "features.json", FeaturePlan, _FEATURES, 1, remedy=_RETRAIN)
        return plan, read_tensors(self.path / DATA / "projections.safetensors", _FEATURES, remedy=_RETRAIN)[0]
