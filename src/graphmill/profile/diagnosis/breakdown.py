"""Where the time of each rank and step went."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmill.profile.cluster import Cluster
from graphmill.profile.numerics import median
from graphmill.profile.tables import Floats, floats, ints


class Breakdown:
    """Arrays are [step, rank] in us, NaN where a rank lacks the step. span = compute + exposed + other + idle.

    `input` is a part of other and idle, as `wait` is of communication.
    """

    def __init__(self, cluster: Cluster) -> None:
        views = cluster.overviews
        self.ranks = list(views)
        labels = dict.fromkeys(label for view in views.values() for label in view.steps.label)
        self.steps = sorted(labels, key=lambda label: (len(label), label))
        self.row = {label: row for row, label in enumerate(self.steps)}
        self.role = ints([cluster.topology.role[rank] for rank in self.ranks])
        grid = np.full((len(self.steps), len(views), 9), np.nan)
        for column, (rank, view) in enumerate(views.items()):
            rows = [self.row[label] for label in view.steps.label]
            grid[rows, column, :6] = 0
            np.add.at(grid[:, column, :6], rows, np.column_stack([view.steps.times[:, :5], view.steps.other]))
            if waits := cluster.waiting.step_wait(rank):
                grid[rows, column, 6] = [waits.get(label, 0) for label in view.steps.label]
            if view.steps.input is not None:
                grid[rows, column, 7:] = 0
                np.add.at(grid[:, column, 7:], rows, view.steps.input)
        measured = grid.transpose(2, 0, 1)
        self.compute, self.exposed, self.overlap, self.communication, free, self.other, wait = measured[:7]
        self.input = measured[7] + measured[8]  # NaN too where the profile does not tell
        self.idle_for_input = np.nan_to_num(measured[8])
        self.idle = free - self.other
        self.span = self.compute + self.exposed + free
        # NaN too where a rank communicates and nothing tells waiting from transfer.
        self.wait = np.where(self.communication == 0, 0, np.minimum(wait, self.communication))
        self.transfer = self.communication - self.wait
        self.run_us = float(median(self.span).sum())

    def columns(self) -> dict[str, Floats]:
        names = "span", "compute", "communication", "overlap", "wait", "transfer", "other", "idle", "input"
        return {f"{name}_us": getattr(self, name) for name in names}

    def totals(self) -> dict[str, Floats]:
        """[rank]. Waiting, transfer and input are NaN unless they are known in each of the rank's steps."""
        return {name: np.where(np.isnan(self.span), 0, grid).sum(axis=0) for name, grid in self.columns().items()}

    def mean_step(self) -> dict[str, float | None]:
        """The mean over all ranks and steps."""
        known = {name: grid[~np.isnan(grid)] for name, grid in self.columns().items()}
        return {name: float(values.mean()) if len(values) else None for name, values in known.items()}

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """(rank, step, *columns), with None for what is unknown."""
        values = np.stack(list(self.columns().values()), axis=2)
        for column, rank in enumerate(self.ranks):
            for row in np.flatnonzero(~np.isnan(self.span[:, column])).tolist():
                yield (rank, self.steps[row], *known_values(floats(values[row, column])))


def known_values(values: Floats) -> list[float | None]:
    return [value if value == value else None for value in values.tolist()]
