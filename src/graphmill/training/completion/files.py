"""What a run of `graphmill train` on triples holds besides its record. docs/formats.md describes it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec import Struct

from graphmill.kernels.cpu.rules.adjacency import HOPS
from graphmill.kernels.cpu.rules.paths import GRADES, RuleTable
from graphmill.models.completion.completer import Coverage
from graphmill.models.completion.ranker import Ranker
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.registry import built_in
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import COMPLETION, NAMES, TRIALS, RunFolder, RunRecord, SearchEntry
from graphmill.settings.completion import BLEND, RULES
from graphmill.settings.kge import make_settings
from graphmill.sources.triples import Triples, open_graph
from graphmill.sources.vocabularies import Vocabularies
from graphmill.store.tensors import Arrays, prefixed, read_tensors, under
from graphmill.support.errors import InputError
from graphmill.training.completion.planning import Plan
from graphmill.training.kge.run_files import fitting_weights, read_record, stored_graph
from graphmill.training.kge.trained_triples import read_trained

TRIAL_FORMAT = "graphmill-trial"

_PATHS = "paths."
_RETRAIN = "Restore the run from a copy, or train again."


class Search(SearchEntry, Struct):
    """Its entry in the run's model. Times are numbers, and dates microseconds since 1970."""

    plan: Plan
    timed: bool
    dated: bool
    unit: float = 1.0  # of ages
    kept: str = ""
    embeddings: list[str] = []  # those that were trained, in the order in which the blend reads them
    best_embedding: str | None = None
    refitted: list[str] = []
    trained_until: float | None = None  # the time of the latest triple that the embeddings have learned
    refitted_until: float | None = None

    @property
    def needed(self) -> list[str]:
        """The embeddings that the kept model reads."""
        return [name for name in self.embeddings if self.kept in (name, BLEND)]


class CompletionFolder(RunFolder):
    def nested(self, name: str, refit: bool = False) -> RunFolder:
        return RunFolder(self.path / TRIALS / (name + "-refit" * refit))

    def outcome(self, name: str) -> Path:
        return self.path / TRIALS / f"{name}.safetensors"

    def finished(self) -> tuple[RunRecord, Search]:
        record = self.read_finished(COMPLETION)
        return record, Search.of(record)

    def best_embedding(self, refit: bool = True) -> Path:
        """Its run of `kge train`. One that was fitted again has no triple left to be tested on."""
        if (name := (search := self.finished()[1]).best_embedding) is None:
            raise InputError(f"{self.path}: has tried no embeddings. Train with --model rules embeddings.")
        return self.nested(name, refit and name in search.refitted).path

    def read_embeddings(self, name: str, refit: bool = False) -> Embeddings:
        record = read_record(nested := self.nested(name, refit))
        model = built_in(make_settings(record.settings))
        return Embeddings.of(model, fitting_weights(nested, model, record.model["entities"], record.model["relations"]))

    def read_triples(self, name: str, refit: bool = False) -> Triples:
        """Those that the embeddings were trained on."""
        if (triples := read_trained(nested := self.nested(name, refit)).get("own")) is None:
            raise InputError(f"{nested.path}: lacks the list of its triples. {_RETRAIN}")
        return triples

    def read_coverage(self, name: str, until: float | None, refit: bool = False) -> Coverage:
        record, triples = read_record(self.nested(name, refit)), self.read_triples(name, refit)
        entities, relations = np.zeros(record.model["entities"], bool), np.zeros(record.model["relations"], bool)
        entities[triples.heads] = entities[triples.tails] = relations[triples.relations] = True
        return Coverage(entities, relations, -np.inf if until is None else until)

    def verify(self) -> None:
        """Compare each file with its checksum. An unfinished run may lack any of them."""
        search = Search.of(record := self.read_record(COMPLETION))
        if record.status == "finished" or (self.path / NAMES).exists():
            Vocabularies.read(self.path / NAMES)
        for path in sorted((self.path / TRIALS).glob("*.safetensors")):
            read_tensors(path, TRIAL_FORMAT, remedy=_RETRAIN)
        for name, refit in ((trial.name, refit) for trial in search.plan.embeddings for refit in (False, True)):
            if name in (search.refitted if refit else search.embeddings) or self.nested(name, refit).exists():
                self.nested(name, refit).summarise(verify=True)
                read_trained(self.nested(name, refit))


class OneModelFolder(CompletionFolder):
    """A run of `kge train`, read as a search that has tried those embeddings alone."""

    stored_triples: Triples | None = None  # Its store's, if they are open. A rank may see only some of the parts.

    def nested(self, name: str, refit: bool = False) -> RunFolder:
        return RunFolder(self.path)

    def finished(self) -> tuple[RunRecord, Search]:
        if (name := (record := read_record(self)).settings["model"]) == "custom":
            raise InputError(f"{self.path}: has a score function of your own. Use `graphmill kge predict --score`.")
        return record, Search(Plan(False, [], 0, 0, 0), False, False, kept=name, embeddings=[name], best_embedding=name)

    def read_model(self) -> Arrays:
        return {}

    def read_triples(self, name: str, refit: bool = False) -> Triples:
        """A run of release 0.1 or of a partition keeps no list, so its store must still be there."""
        known = read_trained(self).get("own") or self.stored_triples
        return known or open_graph(stored_graph(self, read_record(self), None), Ranks()).train


def open_folder(run: Path) -> CompletionFolder:
    return (CompletionFolder if RunFolder(run).read_record().task == COMPLETION else OneModelFolder)(run)


def pack(rules: RuleTable | None, rankers: Mapping[str, Ranker]) -> Arrays:
    arrays = prefixed(_PATHS, rules._asdict()) if rules else {}
    return arrays | {f"{model}.{name}": one for model, own in rankers.items() for name, one in own.weights.items()}


def unpack(arrays: Arrays, relations: int, path: Path) -> tuple[RuleTable | None, dict[str, Ranker]]:
    """Kernels do not check addresses, so the rules' are checked here."""
    arrays = {name: np.array(array) for name, array in arrays.items()}
    rules = RuleTable(**own) if (own := under(_PATHS, arrays)) else None
    if rules and not (
        rules.starts.shape == (2 * relations + 1,)
        and (np.diff(rules.starts, prepend=0) >= 0).all()
        and rules.bodies.shape == (rules.starts[-1], HOPS)
        and rules.counts.shape == (rules.starts[-1], GRADES + 1, 2)
    ):
        raise InputError(f"{path}: its rules belong to another run. {_RETRAIN}")
    return rules, {model: Ranker(own) for model in (RULES, BLEND) if (own := under(f"{model}.", arrays))}
