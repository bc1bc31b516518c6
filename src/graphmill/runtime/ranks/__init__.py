"""Several processes doing one job. PyTorch is imported only once there really are several."""

from graphmill.runtime.ranks.collectives import Ranks
from graphmill.runtime.ranks.launch import run_job
from graphmill.runtime.ranks.torchrun import launched_rank

__all__ = ["Ranks", "launched_rank", "run_job"]
