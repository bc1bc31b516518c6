"""Gradient-boosted trees by LightGBM, whose outputs are logits as a `Target` reads them. They are saved as text."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from graphmill.kernels.cpu.jit import Array
from graphmill.models.lightgbm_library import lightgbm
from graphmill.support.documents import read_document, write_document
from graphmill.support.threads import thread_count
from graphmill.tasks.targets import Binary, MultiClass, MultiLabel, Target

FORMAT, VERSION = "graphmill-trees", 1

QUIET = {"verbosity": -1, "deterministic": True, "force_col_wise": True, "feature_pre_filter": False}
_LEAST_ROUNDS = 20


class _Saved(Struct):
    columns: list[int]
    two_classes: bool
    boosters: list[list[str]]  # the lines of LightGBM's own format


class TreeData(NamedTuple):
    features: Array  # float32 [examples, all features]
    labels: Array  # as `Target.wanted` gives them
    weights: Array | None = None


class Boosted(NamedTuple):
    trees: Trees
    rounds: int
    cut_short: bool


@dataclass(frozen=True)
class Trees:
    boosters: list[lightgbm.Booster]  # several only where an example may have several labels
    columns: list[int]  # the features that they read
    two_classes: bool

    @classmethod
    def fit(
        cls,
        target: Target,
        train: TreeData,
        valid: TreeData | None,
        *,
        columns: Sequence[int],
        categorical: Sequence[int],
        settings: dict[str, Any],
        rounds: int,
        deadline: float,
        start: Trees | None = None,
        advance: Callable[..., None] = lambda: None,
    ) -> Boosted:
        """With `valid`, they keep the rounds whose loss is least there. `settings` are LightGBM's."""
        objective: dict[str, Any] = {"objective": "binary" if isinstance(target, Binary | MultiLabel) else "l2"}
        if type(target) is MultiClass:
            objective = {"objective": "multiclass", "num_class": target.classes}
        parameters = QUIET | objective | settings | {"num_threads": thread_count()}
        own = cls([], list(columns), isinstance(target, Binary))
        places = [at for at, column in enumerate(columns) if column in set(categorical)]
        parts, late, best = train.labels.shape[1] if isinstance(target, MultiLabel) else 1, [], []

        def watch(state: lightgbm.callback.CallbackEnv) -> None:
            advance()
            if time.monotonic() > deadline and state.iteration - state.begin_iteration >= _LEAST_ROUNDS:
                late.append(True)
                raise lightgbm.callback.EarlyStopException(state.iteration, state.evaluation_result_list or [])

        def dataset(data: TreeData, part: int, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
            labels, weights = data.labels, data.weights
            if labels.ndim == 2:  # What is not known weighs nothing.
                labels, weights = labels[:, part] == 1, (labels[:, part] >= 0) * (1.0 if weights is None else weights)
            return lightgbm.Dataset(own._chosen(data.features), labels, reference, weights, categorical_feature=places)

        for part in range(parts):
            learned = dataset(train, part)
            checked = [dataset(valid, part, learned)] if valid else []
            patience = int(np.clip(3 / settings["learning_rate"], 20, 150))
            callbacks: list[Any] = [watch, *([lightgbm.early_stopping(patience, verbose=False)] if valid else [])]
            earlier = start.boosters[part] if start else None
            booster = lightgbm.train(parameters, learned, rounds, checked, init_model=earlier, callbacks=callbacks)
            first = earlier.current_iteration() if earlier else 0
            kept = max(booster.best_iteration or booster.current_iteration(), 0 if earlier else _LEAST_ROUNDS)
            own.boosters.append(lightgbm.Booster(model_str=booster.model_to_string(num_iteration=kept)))
            best.append(max(1, kept - first))
        return Boosted(own, round(float(np.mean(best))), bool(late))

    def logits(self, features: Array) -> Array:
        """float32 [examples, outputs]"""
        return self._predict(features, raw_score=True)[..., 0].astype(np.float32)

    def contributions(self, features: Array) -> Array:
        """Shapley values [examples, outputs, all features]. With a constant, they add up to the logits."""
        own = self._predict(features, pred_contrib=True)
        out = np.zeros((*own.shape[:2], features.shape[1]))
        out[..., self.columns] = own[..., :-1]
        return out

    def _predict(self, features: Array, **what: Any) -> Array:
        threads, width = (
            thread_count() if len(features) > 256 else 1,
            len(self.columns) + 1 if "pred_contrib" in what else 1,
        )
        chosen = self._chosen(features if len(features) else np.zeros((1, features.shape[1]), np.float32))
        parts = [
            np.reshape(one.predict(chosen, num_threads=threads, **what), (len(chosen), -1, width))
            for one in self.boosters
        ]
        out = np.concatenate(parts, 1)[: len(features)]
        return np.concatenate([np.zeros_like(out), out], 1) if self.two_classes else out

    def _chosen(self, features: Array) -> Array:
        return features if len(self.columns) == features.shape[1] else features[:, self.columns]

    def save(self, path: Path) -> None:
        texts = [booster.model_to_string().split("\n") for booster in self.boosters]
        write_document(path, _Saved(self.columns, self.two_classes, texts), FORMAT, VERSION)

    @classmethod
    def load(cls, path: Path) -> Trees:
        saved = read_document(path, _Saved, FORMAT, VERSION, remedy="Restore the run from a copy, or train again.")
        return cls(
            [lightgbm.Booster(model_str="\n".join(lines)) for lines in saved.boosters], saved.columns, saved.two_classes
        )
