"""`gm.explain` on a stream's folder."""

from pathlib import Path
from typing import Any

from graphmill.prediction.kge.predictor import TriplePredictor
from graphmill.prediction.opening import trained_predictor
from graphmill.prediction.tables_only import TablesOnly
from graphmill.stream.executors.learner import SETTINGS
from graphmill.stream.versions import OpenVersion
from graphmill.support.errors import InputError


def explain(folder: Path, number: int | None, id: object, top: int) -> dict[str, Any]:
    predictor = trained_predictor(version := OpenVersion.read(folder, number))
    if isinstance(predictor, TablesOnly):
        raise InputError(f"{folder}: publishes only your own tables, which predict nothing. Try `report`.")
    if isinstance(predictor, TriplePredictor):
        from graphmill.prediction.kge.explanation import explain_one as explain_entity

        if id is None:
            raise InputError(f"{folder}: a stream's embeddings are explained for one entity. Give --id, or try `eval`.")
        found = explain_entity(predictor, id, top)
    else:
        from graphmill.prediction.gnn.published import PublishedPredictor
        from graphmill.prediction.streams.explanation import explain_one, explain_overall

        assert isinstance(predictor, PublishedPredictor)
        found = explain_overall(predictor, top) if id is None else explain_one(predictor, id, top)
    return {"run": str(folder), "version": predictor.version, "model": version.model.notes[SETTINGS]["model"], **found}
