"""Score functions by name, and a user's own in their place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from graphmill.models.kge.scores.base import ScoreFunction
from graphmill.models.kge.scores.bilinear import ComplEx, DistMult, Rescal, SimplE
from graphmill.models.kge.scores.translational import RotatE, TransEL1, TransEL2, TransR
from graphmill.settings.kge import KgeSettings
from graphmill.support.errors import InputError

PROBE = "score_probe"  # In a run's model: what a score function of the user's gave for some fixed rows.

CustomScore: TypeAlias = Callable[..., Any] | str | None

BUILT_IN: dict[str, type[ScoreFunction]] = {
    "transe_l1": TransEL1,
    "transe_l2": TransEL2,
    "transr": TransR,
    "rescal": Rescal,
    "distmult": DistMult,
    "complex": ComplEx,
    "rotate": RotatE,
    "simple": SimplE,
}


def built_in(settings: KgeSettings) -> ScoreFunction:
    return BUILT_IN[settings.model](settings)


def build_model(settings: KgeSettings, score: CustomScore, recorded: dict[str, Any]) -> ScoreFunction:
    """`recorded` is the `model` of the run's record."""
    if settings.model != "custom":
        if score is not None:
            raise InputError(f"the model is {settings.model}, which has its own score function. Leave --score out.")
        return built_in(settings)
    was = f" ({recorded['score']})" if recorded["score"] else ""
    if score is None:
        raise InputError(
            f"the model has a score function of your own{was}, and a run holds no code. "
            "Give it with --score FILE.py:NAME, or in Python with score=."
        )
    from graphmill.models.kge.scores.custom import Custom

    model = Custom(settings, score)
    if PROBE in recorded and (now := model.probe()) and not np.allclose(now, recorded[PROBE], 1e-3, 1e-4):
        raise InputError(
            f"{score_name(score)}: gives other scores than the function that the run was trained with{was}. "
            "Give that one, or train anew."
        )
    return model


def score_name(score: CustomScore) -> str | None:
    if score is None or isinstance(score, str):
        return score
    return str(getattr(score, "__qualname__", type(score).__qualname__))
