"""Summary recipes, and where they are registered."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

from graphmill.profile.exports.tables import Table
from graphmill.profile.readers.capture import Capture
from graphmill.support.errors import InputError, suggest

ENTRY_POINTS = "graphmill.profile.recipes"
COMMUNICATION_MODES = ("all", "communication_time", "communication_matrix")
_BUILT_IN = {
    "cann_api_sum": "CannApiSum",
    "hccl_sum": "HcclSum",
    "compute_op_sum": "ComputeOpSum",
    "mstx_sum": "MstxSum",
}


class Recipe(ABC):
    """A summary in two steps. A package adds one as an entry point of the group graphmill.profile.recipes."""

    needs = "the events that this recipe reads"  # Completes "Collect ...", for when no rank has any.

    def __init__(self, top_num: int = 15, exclude_op_name: bool = False) -> None:
        self.top_num, self.exclude_op_name = top_num, exclude_op_name

    @abstractmethod
    def read(self, capture: Capture) -> Any:
        """What is needed of one rank, or None if it has nothing. Several threads call this at once."""

    @abstractmethod
    def tables(self, ranks: dict[int, Any]) -> list[Table]:
        """Combine what `read` returned, in order of rank. The terminal shows the head of the first table."""


def is_built_in(mode: str) -> bool:
    return mode in COMMUNICATION_MODES or mode in _BUILT_IN


def find_recipe(mode: str) -> type[Recipe]:
    if mode in _BUILT_IN:
        recipe = getattr(import_module(f"graphmill.profile.recipes.{mode}"), _BUILT_IN[mode])
    else:
        from importlib.metadata import entry_points

        added = {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}
        if mode not in added:
            raise InputError(f"{mode!r} is not a mode. {suggest(mode, [*COMMUNICATION_MODES, *_BUILT_IN, *added])}")
        try:
            recipe = added[mode].load()
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"mode {mode}: {added[mode].value} cannot be loaded: {error}. Reinstall its package."
            ) from error
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise InputError(f"mode {mode}: its entry point must name a subclass of graphmill.profile.Recipe.")
    return recipe
