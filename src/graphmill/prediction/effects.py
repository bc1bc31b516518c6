"""What all explanations share. An *effect* is a change in log-odds, or in a regression of the number itself."""

from typing import Any

import numpy as np

from graphmill.features.tables import Table, Tables
from graphmill.kernels.cpu.jit import Array
from graphmill.questions.future import cells_of
from graphmill.tasks.targets import Binary, MultiClass, Regression, Target

EXAMPLES = 500  # that stand for all


def output_weights(target: Target, logits: Array) -> Array:
    """[examples, outputs], by which logits become the one number that is explained."""
    weights = np.zeros(logits.shape)
    if isinstance(target, Regression):
        return weights + target.spread
    weights[np.arange(len(logits)), target.positive if isinstance(target, Binary) else logits.argmax(1)] = 1
    if isinstance(target, MultiClass):
        return (weights - 1 / target.classes) * target.classes / (target.classes - 1)
    return weights


def unit_of(target: Target) -> str:
    if isinstance(target, Regression):
        return "the predicted number"
    return f"the log-odds of {target.describe()['positive'] if isinstance(target, Binary) else 'the predicted class'}"


def mean_effects(of_columns: dict[str, Array], top: int) -> list[dict[str, Any]]:
    """The columns that matter most over some examples."""
    sizes = {name: float(np.abs(own).mean()) for name, own in of_columns.items()}
    total = sum(sizes.values())
    return largest(
        [{"column": name, "effect": size, "share": size / total} for name, size in sizes.items() if size], top
    )


def own_effects(of_columns: dict[str, Array], top: int) -> list[dict[str, Any]]:
    """Those that matter most to one example."""
    return largest([{"column": name, "effect": float(own[0])} for name, own in of_columns.items()], top)


def largest(lines: list[dict[str, Any]], top: int) -> list[dict[str, Any]]:
    return sorted((line for line in lines if line["effect"]), key=lambda line: -abs(line["effect"]))[:top]


def plain_cells(tables: Tables, table: Table, rows: Array, prefix: str = "") -> dict[str, object]:
    """Of one row, as JSON holds them."""
    cells = {prefix + name: column[0].as_py() for name, column in cells_of(tables, table, rows).items()}
    return {name: cell if isinstance(cell, int | float | str | None) else str(cell) for name, cell in cells.items()}
