"""From a path to its `Predictor`. Each kind is loaded on demand, since a knowledge graph's does without torch."""

from pathlib import Path
from typing import Any

from graphmill.prediction.base import Predictor
from graphmill.prediction.id_tables import PublishedTable
from graphmill.prediction.tables_only import TablesOnly
from graphmill.runtime.run_folder import AUTO, COMPLETION, RECOMMENDER, RunFolder
from graphmill.sources.segment_reader import SegmentReader
from graphmill.stream.executors.learner import KIND
from graphmill.stream.ledger import STORE, Ledger, is_stream, read_ledger
from graphmill.stream.subscriber import PublishedModel, Subscriber
from graphmill.support.errors import InputError


def open_predictor(path: Path, *, store: Path | None = None, score: Any = None, as_of: str | None = None) -> Predictor:
    """A run's best model, or the latest version in a stream's folder."""
    if is_stream(path):
        refuse_flags(path, "a stream's folder", store=store, score=score, as_of=as_of)
        ledger = read_ledger(path)
        if found := predictor_of_version(path, ledger, Subscriber(path, version=ledger.versions[-1].number).model):
            return found
        raise InputError(f"{path}: the stream has published no trained model yet. Try again later.")
    if not RunFolder(path).exists():
        cause = "is neither a run nor a stream's folder" if path.exists() else "does not exist"
        raise InputError(f"{path}: {cause}. Give the --out of `graphmill train`, or a stream's `out`.")
    if (task := RunFolder(path).read_record().task) == AUTO:
        from graphmill.prediction.auto.predictor import AutoPredictor

        refuse_flags(path, "a run of `graphmill train`", score=score)
        return AutoPredictor(path, store)  # Each question to it brings its own time.
    if task == COMPLETION:
        from graphmill.prediction.completion.predictor import CompletionPredictor

        refuse_flags(path, "a run of `graphmill train`", score=score)
        return CompletionPredictor(path, store)
    if task == RECOMMENDER:
        from graphmill.prediction.links.predictor import LinkPredictor

        refuse_flags(path, "a run of `graphmill train`", score=score)
        return LinkPredictor(path, store, as_of)
    if task == "kge":
        from graphmill.prediction.kge.predictor import TriplePredictor

        refuse_flags(path, "a run of `kge train`", as_of=as_of)
        return TriplePredictor.of_run(path, store, score)
    from graphmill.prediction.gnn.run_predictor import RunPredictor

    refuse_flags(path, "a run of `gnn train`", score=score)
    return RunPredictor.open(path, store, as_of=as_of)


def predictor_of_version(folder: Path, ledger: Ledger, model: PublishedModel) -> Predictor | None:
    """`model` is the ledger's latest version. None until it has learned anything."""
    segments = SegmentReader(folder / STORE)
    segments.show(ledger.published_store)
    if model.notes.get(KIND) == "kge":
        from graphmill.prediction.kge.predictor import TriplePredictor

        return TriplePredictor.of_version(model, segments)
    if model.notes.get(KIND) == "gnn":
        from graphmill.prediction.gnn.published import PublishedPredictor

        features = ledger.cursor.features
        return PublishedPredictor.of_version(model, segments, features.encoding if features else None)
    tables = {name: PublishedTable(name, model, name) for name in model.tables if len(model.rows(name))}
    return TablesOnly(model.version, tables) if tables else None


def refuse_flags(path: Path, what: str, **flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')}: does not apply to {path}, which is {what}. Leave it out.")
