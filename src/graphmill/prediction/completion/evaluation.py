"""`graphmill eval` for a search on triples."""

from __future__ import annotations

from typing import Any

from graphmill.support.errors import InputError
from graphmill.training.completion.model import RunModel
from graphmill.training.completion.scoring import score_split


def evaluate(model: RunModel) -> dict[str, Any]:
    """The store's test triples, given its training triples as facts; with times, given all that is earlier."""
    graph, record = model.for_evaluation(), model.record
    split = "valid" if "test" not in graph.held_out and not model.is_own else "test"
    if split not in graph.held_out:
        raise InputError(
            f"{graph.name}: has no test triples. Import the facts as --triples and those to rank as --test, "
            "and give that store with --store."
        )
    found = score_split(model.evaluated, model.search.kept, graph, split, None, record.settings["seed"])
    others = {"examples": {"test": found["triples"]}, "period": None, "drift": None, "settings": record.settings}
    return {
        "run": str(model.folder.path),
        "model": model.search.kept,
        "metric": "mrr",
        **record.results,
        **found,
        **others,
    }
