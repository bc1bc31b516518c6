"""What a run's record says of its held-out examples, and of how the model did on them."""

from __future__ import annotations

from typing import Any

from graphmill.report.experiment import HeldOutSet, Metrics, Outcome
from graphmill.runtime.run_folder import AUTO, COMPLETION, RECOMMENDER, RunRecord

KGE_METRICS = ("mrr", "mr", "hits@1", "hits@3", "hits@10")


def outcome_of(record: RunRecord) -> Outcome | None:
    """On the test split, or without one on validation. None until it has been scored."""
    results = record.results
    metric = results.get("metric") or record.settings.get("metric") or "mrr"
    if record.task in ("kge", COMPLETION) and results.get("mrr") is not None:
        results = results | {f"{results.get('split', 'test')}_{name}": results.get(name) for name in KGE_METRICS}
    for split in "test", "valid":
        prefix = f"{split}_"
        figures: Metrics = {key.removeprefix(prefix): one for key, one in results.items() if key.startswith(prefix)}
        figures = {name: value for name, value in figures.items() if name != "interval" and value is not None}
        if figures:
            metric = metric if metric in figures else next(iter(figures))
            if split == results.get("split", "test"):
                return Outcome(split, metric, figures, results.get("test_interval"), dict(results.get("baselines", {})))
            return Outcome(split, metric, figures)
    return None


def held_out_of(record: RunRecord) -> HeldOutSet:
    question, split = _question(record)
    sizes = record.results.get("split_edges") or record.results.get("examples") or {}
    how = (split["split"], split["split_fractions"], split["split"] == "random" and split["seed"]) if split else None
    traits = {"questions": question, "stores": record.store.digest, "splits": how, "sizes": sizes.get("test")}
    # A link that has been seen before may count as an answer or not, and a test of triples may be a sample.
    return HeldOutSet(traits | {"answers": split.get("repeats"), "samples": record.results.get("triples")})


def _question(record: RunRecord) -> tuple[object, dict[str, Any]]:
    """What is predicted, and the settings that split its examples, unless the store does."""
    settings = record.settings
    if record.task in ("kge", COMPLETION):
        return "triples", {}
    if record.task in (RECOMMENDER, "link", "embed"):
        split = {"seed": settings["seed"]} | (
            record.model["search"]["split"] if record.task == RECOMMENDER else settings
        )
        return ("links", split["edge_type"]), split
    if record.task != AUTO:
        return (record.task, record.model["kind"]), settings if record.task == "edge" else {}
    asked = record.model["search"]["question"]
    own = [settings[name] for name in ("table", "examples", "target", "over", "window", "active", "as_of")]
    question = asked["subject"]["kind"], record.model["kind"], *(own if asked["origin"] != "labels" else ())
    return question, settings if settings["split"] or settings["split_fractions"] else {}
