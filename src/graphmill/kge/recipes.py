"""The settings that a user leaves out. Each was chosen on validation triples; docs/kge.md says on which."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from graphmill.kge.settings import Settings, make_settings

if TYPE_CHECKING:
    from graphmill.kge.triples import KnowledgeGraph

PRESETS: dict[str, dict[str, dict[str, Any]]] = {"fb15k-237": {}, "wn18rr": {}}

log = logging.getLogger("graphmill")


def preset_values(name: str, model: str | None) -> dict[str, Any]:
    return {}


def choose_settings(
    graph: KnowledgeGraph, preset: str | None, given: dict[str, Any], inherited: dict[str, Any]
) -> Settings:
    return make_settings({"reciprocal": True, "regularization": 0.01, "lr": 0.2, "epochs": 20} | inherited | given)


def test_sample(graph: KnowledgeGraph, settings: Settings) -> int | None:
    return None
