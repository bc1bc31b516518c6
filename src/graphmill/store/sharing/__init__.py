"""One copy of a graph in shared memory, for all of a user's processes on a machine. docs/sharing.md describes it."""

from graphmill.store.sharing.attached import SharedGraph, attach
from graphmill.store.sharing.folders import is_shared
from graphmill.store.sharing.owner import share
from graphmill.store.sharing.team import Team, attached_team, machine_team

__all__ = ["SharedGraph", "Team", "attach", "attached_team", "is_shared", "machine_team", "share"]
