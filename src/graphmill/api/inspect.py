"""`gm.evaluate` and `gm.explain`, for any run."""

from pathlib import Path
from typing import Any

from graphmill.ingest.options import Options
from graphmill.support.memory import as_bytes


def evaluate(
    run: str | Path,
    *,
    store: str | Path | None = None,
    examples: str | Path | None = None,
    encoding: str | None = None,
    time_format: str | None = None,
    memory: int | str | None = None,
) -> dict[str, Any]:
    """Score a run on labels that it has not learned from, and return what `graphmill eval --json` prints."""
    from graphmill.prediction.auto import evaluation
    from graphmill.prediction.auto.predictor import AutoPredictor

    options = Options(encoding=encoding, time_format=time_format)
    return evaluation.evaluate(
        AutoPredictor(run, store, as_bytes(memory)), Path(examples) if examples else None, options
    )


def explain(
    run: str | Path, id: object = None, *, at: object = None, store: str | Path | None = None, top: int = 10
) -> dict[str, Any]:
    """What matters to a run, overall or for one id: what `graphmill explain --json` prints."""
    from graphmill.prediction.auto.explanation import explain_one, explain_overall
    from graphmill.prediction.auto.predictor import AutoPredictor

    predictor = AutoPredictor(run, store)
    return explain_overall(predictor, at, top) if id is None else explain_one(predictor, id, at, top)
