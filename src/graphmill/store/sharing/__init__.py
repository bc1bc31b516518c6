"""One copy of a graph in shared memory, for all of a user's processes on a machine. docs/sharing.md describes it."""

from graphmill.store.sharing.attached import SharedGraph, attach
from graphmill.store.sharing.folders import is_shared
from graphmill.store.sharing.local_group import LocalGroup, attached_group, machine_group
from graphmill.store.sharing.owner import share

__all__ = ["LocalGroup", "SharedGraph", "attach", "attached_group", "is_shared", "machine_group", "share"]
