"""The cluster profile analyser: which rank, link or operation slows a run, and what to do.

readers -> common tables -> recipes and diagnosis -> exports. Nothing here imports torch or Numba.
"""

from graphmill.profile.analysis import analyse
from graphmill.profile.exports.tables import Table
from graphmill.profile.readers.capture import Capture
from graphmill.profile.recipes.recipe import Recipe

__all__ = ["Capture", "Recipe", "Table", "analyse"]
