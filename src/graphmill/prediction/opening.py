"""From a path to its `Predictor`. Each kind is loaded on demand, since a knowledge graph's does without torch."""

from pathlib import Path
from typing import Any

from graphmill.prediction.base import Predictor
from graphmill.prediction.id_tables import PublishedTable
from graphmill.prediction.tables_only import TablesOnly
from graphmill.runtime.run_folder import AUTO, COMPLETION, GRAPHS, RECOMMENDER, RunFolder
from graphmill.stream.executors.learner import KIND
from graphmill.stream.ledger import is_stream
from graphmill.stream.versions import OpenVersion
from graphmill.support.errors import InputError


def open_predictor(
    path: Path, *, store: Path | None = None, score: Any = None, as_of: str | None = None, version: int | None = None
) -> Predictor:
    """A run's best model, or a version in a stream's folder: by default the latest."""
    if is_stream(path):
        opened = OpenVersion.read(path, version)
        refuse_flags(path, "a stream's folder", store=store, score=score, as_of=None if opened.task else as_of)
        return trained_predictor(opened, as_of)
    refuse_flags(path, "no stream's folder", version=version)
    if not RunFolder(path).exists():
        cause = "is neither a run nor a stream's folder" if path.exists() else "does not exist"
        raise InputError(f"{path}: {cause}. Give the --out of `graphmill train`, or a stream's `out`.")
    if (task := RunFolder(path).read_record().task) == AUTO:
        from graphmill.prediction.auto.predictor import AutoPredictor

        refuse_flags(path, "a run of `graphmill train`", score=score)
        return AutoPredictor(path, store)  # Each question to it brings its own time.
    if task == GRAPHS:
        from graphmill.prediction.graphs.predictor import GraphsPredictor

        refuse_flags(path, "a model of whole graphs", score=score, as_of=as_of)
        return GraphsPredictor(path, store)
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


def published(path: Path, version: int | None, at: object = None, memory: int | None = None, **refused: object) -> Any:
    """The predictor of a stream's version, where the caller knows its task. None for a run."""
    if not is_stream(path):
        return None
    refuse_flags(path, "a stream's folder", **refused)
    return trained_predictor(OpenVersion.read(path, version), at, memory)


def trained_predictor(version: OpenVersion, at: object = None, memory: int | None = None) -> Predictor:
    if found := predictor_of_version(version, at, memory):
        return found
    if version.entry != version.ledger.versions[-1]:
        raise InputError(f"{version.folder}: version {version.model.version} has learned nothing. Give a later one.")
    raise InputError(f"{version.folder}: the stream has published no trained model yet. Try again later.")


def predictor_of_version(version: OpenVersion, at: object = None, memory: int | None = None) -> Predictor | None:
    """None until it has learned anything."""
    if version.task:
        from graphmill.prediction.streams.searches import search_predictor

        return search_predictor(version, at, memory)
    model, segments = version.model, version.segments()
    if model.notes.get(KIND) == "kge":
        from graphmill.prediction.kge.predictor import TriplePredictor

        return TriplePredictor.of_version(model, segments)
    if model.notes.get(KIND) == "gnn":
        from graphmill.prediction.gnn.published import PublishedPredictor

        features = version.ledger.cursor.features
        return PublishedPredictor.of_version(model, segments, features.encoding if features else None)
    tables = {name: PublishedTable(name, model, name) for name in model.tables if len(model.rows(name))}
    return TablesOnly(model.version, tables) if tables else None


def refuse_flags(path: Path, what: str, **flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')}: does not apply to {path}, which is {what}. Leave it out.")
