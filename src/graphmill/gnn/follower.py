"""The program of every rank but the first: `python -m graphmill.gnn.follower RUN WORKERS PROFILE [GRAPH_NAME]`.

Rank 0 has written the run's record, which says all the rest.
"""

import sys
from pathlib import Path

from graphmill.gnn.graph_source import reopen_graph
from graphmill.gnn.node_task import read_target
from graphmill.gnn.settings import make_settings
from graphmill.gnn.training import make_task, run_rank
from graphmill.runtime.ranks import follow
from graphmill.runtime.run_folder import RunFolder
from graphmill.support.errors import InputError, Interrupted, RankFailed


def main(run: str, workers: str, profile: str, graph_name: str | None = None) -> int:
    folder = RunFolder(Path(run))
    record = folder.read_record()
    graph = reopen_graph(folder, record, graph_name)
    task = make_task(graph, read_target(graph), make_settings(record.settings), int(workers))
    try:
        with follow() as ranks:
            run_rank(task, folder, ranks, profile == "1")
    except (InputError, Interrupted, RankFailed):  # Rank 0 meets the same, and reports it.
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
