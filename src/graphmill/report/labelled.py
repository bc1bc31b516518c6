"""What the examples of a split add to a run's record, once a report has read their labels."""

from __future__ import annotations

import numpy as np
import xxhash

from graphmill.report.experiment import Array, Experiment, Outcome
from graphmill.tasks.targets import Regression, Target
from graphmill.training.auto.files import CONSTANT
from graphmill.training.auto.scoring import Scorer, constant_logits


def add_constant_baseline(
    experiment: Experiment, split: str, target: Target, condensed: Array, rows: Array, train: Array
) -> None:
    """A single network's run has recorded no baseline and no interval."""
    if (known := experiment.outcome) and known.split == split:
        scorer = Scorer(target, rows, rows, known.metric)
        constant = np.array(constant_logits(target, train, known.metric), np.float32)
        simple = scorer.metrics(np.broadcast_to(constant, (len(rows), len(constant))).copy())
        experiment.outcome = Outcome(
            split, known.metric, known.figures, scorer.interval_of(condensed), {CONSTANT: simple}
        )


def identify(
    experiment: Experiment, split: str, target: Target, rows: Array, id_hashes: Array, times: Array | None = None
) -> None:
    """So runs on two stores are known to share their examples, as after a change of features."""
    if experiment.held_out and experiment.outcome and experiment.outcome.split == split:
        order = np.argsort(id_hashes) if times is None else np.lexsort((times, id_hashes))
        digest = xxhash.xxh3_64(b"" if isinstance(target, Regression) else ascii(target.names.tolist()).encode())
        for part in id_hashes, target.take(rows), *([] if times is None else [times]):
            digest.update(part[order].astype(np.float64).tobytes())
        experiment.held_out.digest = digest.hexdigest()
