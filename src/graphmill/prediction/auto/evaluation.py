"""`graphmill eval`: a run on labels that it has not learned from, and how far the features have moved."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.features.drift import NOTABLE, stability
from graphmill.features.planning import sample_of
from graphmill.ingest.options import Options
from graphmill.prediction.auto.predictor import AutoPredictor
from graphmill.questions.base import Labelled
from graphmill.questions.own_labels import own_labelled
from graphmill.questions.staleness import last_time
from graphmill.sources.durations import format_time
from graphmill.sources.sharding import gathered
from graphmill.support.errors import InputError
from graphmill.training.auto.files import CONSTANT, NO_GRAPH
from graphmill.training.auto.scoring import Scorer
from graphmill.training.auto.warm_start import learned_by

_MAX_EXAMPLES = 5_000_000  # that are made for a question about the future
_DRIFT_EXAMPLES, _DRIFTED_SHOWN = 10_000, 10

log = logging.getLogger("graphmill")


def evaluate(predictor: AutoPredictor, examples: Path | None, options: Options) -> dict[str, Any]:
    started, model, search = time.monotonic(), predictor.model, predictor.search
    made, results = unseen_examples(predictor, examples, options), predictor.record.results
    assert search.blend
    tried = {line["model"] for line in results["tried"] if not line.get("skipped")}
    baselines = [name for name in (CONSTANT, NO_GRAPH) if name in tried]
    logits = model.member_logits(made.examples, dict.fromkeys([*search.blend.weights, *baselines]))
    target = model.target.with_labels(made.labels)
    scorer, kept = (
        Scorer(target, np.arange(len(made)), made.examples.rows, search.metric),
        search.blend.logits(logits, target),
    )
    figures: dict[str, Any] = {key: value for key, value in results.items() if not key.startswith("test_")}
    figures |= {"test_accuracy": None} | scorer.tested(kept, {name: logits[name] for name in baselines})
    figures |= {"examples": {"test": len(made)}, "period": None}
    if predictor.question.timed and made.examples.times is not None:
        figures["period"] = [
            format_time(pick(made.examples.times), predictor.question.dated) for pick in (np.min, np.max)
        ]
    return {
        "run": str(predictor.folder.path),
        **figures,
        "settings": predictor.record.settings,
        "drift": _drift(predictor, made),
        "eval_seconds": time.monotonic() - started,
    }


def unseen_examples(predictor: AutoPredictor, path: Path | None, options: Options) -> Labelled:
    model, question, where = predictor.model, predictor.question, path or predictor.graph.name
    made: Labelled | None
    if path is not None:
        predictor.examples_in(path, options)  # It refuses what the run cannot be asked.
        made = model.read(path, options)
        if question.timed and made.examples.times is None and question.origin != "labels":
            raise InputError(
                f"{path}: has no column `time`, and the run's examples have one. Say when each label held."
            )
        if made.examples.times is None:
            made = Labelled(predictor.examples_of(made.examples.rows), made.labels, made.split)
    elif predictor.is_own_store or question.origin == "examples":
        made = model.labelled and model.labelled.take(model.labelled.splits["test"])
    elif question.aggregate:
        from graphmill.questions.future import FutureLabels

        maker, over = (
            FutureLabels(model.tables, question.subject, question.aggregate),
            question.aggregate.path[-1].table,
        )
        end = last_time(model.tables[over], question.dated, announce=True)
        made = maker.examples(maker.aggregate.dates_in(-np.inf, end - question.aggregate.window), _MAX_EXAMPLES, None)
    else:
        made = own_labelled(predictor.graph, question)
    if not made and predictor.is_own_store and path is None:
        raise InputError(f"{predictor.folder.path}: has no test examples. Give a newer --store, or --examples.")
    if not made:
        raise InputError(f"{where}: has no labels to evaluate on. Give a store with some, or --examples.")
    made = made.with_classes(model.classes, where)
    if path is not None and question.origin == "examples" and question.timed:
        model.more_labels = made
    if predictor.is_own_store and path is None and not predictor.record.settings["warm_start"]:
        return made
    if (learned := learned_by(predictor.folder, model.graph, question, made.examples)).all():
        raise InputError(
            f"{where}: the run has learned from all of these examples, or from their period. Give newer ones."
        )
    if learned.any():
        log.info(f"{learned.sum():,} examples are not scored, since the run has learned from them or from their period")
    return made.take(np.flatnonzero(~learned))


def _drift(predictor: AutoPredictor, made: Labelled) -> list[dict[str, Any]]:
    """For each column that has moved, its feature that has moved most."""
    model = predictor.model
    examples = model.seen(made.examples.take(sample_of(len(made), _DRIFT_EXAMPLES)))
    own = examples.take(model.tables.own(predictor.subject.name, examples.rows))
    matrix = gathered(model.tables.ranks, model.features(own).matrix(own))
    indexes, features = stability(predictor.folder.read_model(), matrix), model.plan.features()
    found: dict[str, dict[str, Any]] = {}
    for at in np.argsort(-indexes, kind="stable").tolist():
        if indexes[at] > NOTABLE and features[at].group >= 0 and not features[at].grows:
            found.setdefault(
                features[at].source,
                {"column": features[at].source, "feature": features[at].name, "psi": float(indexes[at])},
            )
    return list(found.values())[:_DRIFTED_SHOWN]
