"""Several processes doing one job. PyTorch is imported only once there really are several."""

from graphmill.runtime.ranks.collectives import Ranks
from graphmill.runtime.ranks.launch import MAX_RANKS, TIMEOUT, follow, launched_rank, lead, run_job

__all__ = ["MAX_RANKS", "TIMEOUT", "Ranks", "follow", "launched_rank", "lead", "run_job"]
