"""ClusterCommunicationTime and ClusterCommunicationBandwidth, which are filled while other work goes on."""

import json
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

from graphmill.profile.cluster import Cluster
from graphmill.profile.exports import copy_calls
from graphmill.profile.exports.output import Output
from graphmill.profile.exports.tables import Table, write_to_database
from graphmill.profile.readers.ascend_db import AscendDatabase
from graphmill.profile.readers.database import read_only_uri
from graphmill.support.threads import thread_count

WORTH_A_PROCESS = 8  # ranks
_TABLES = "ClusterCommunicationTime", "ClusterCommunicationBandwidth"


@contextmanager
def writing_database(cluster: Cluster, output: Output, with_calls: bool) -> Iterator[Callable[[Table], None]]:
    """Yield a function that adds a table. Those gather in memory while the calls are copied to the output."""
    with closing(sqlite3.connect("file::memory:", uri=True, isolation_level=None)) as side:
        with _copying_calls(cluster, output) if with_calls else nullcontext():
            yield partial(write_to_database, side)
        output.adopt_tables(side)


@contextmanager
def _copying_calls(cluster: Cluster, output: Output) -> Iterator[None]:
    captures = (capture for capture in cluster.captures.values() if isinstance(capture, AscendDatabase))
    paths = {
        capture.rank: capture.summaries for capture in captures if capture.summaries and capture.summaries.is_file()
    }
    job = output.database_uri(), [(rank, read_only_uri(path)) for rank, path in paths.items()]
    if thread_count() == 1 or len(paths) < WORTH_A_PROCESS:
        yield
        failures = copy_calls.copy_calls(*job)
    else:
        command = [sys.executable, "-I", "-S", copy_calls.__file__]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as helper:
            assert helper.stdin and helper.stdout
            try:
                with helper.stdin:
                    helper.stdin.write(json.dumps(job).encode())
                cluster.concurrent &= thread_count() > 2  # The helper has one of the cores.
                yield
                failures = json.loads(helper.stdout.read() or b'[[-1, "the process that writes it was killed"]]')
            finally:
                helper.kill()
    for rank, cause in failures:
        if rank < 0:
            raise sqlite3.OperationalError(cause)
        cluster.faults.report(paths[rank], f"is truncated or not a profiler's database: {cause}")
    skipped = [str(rank) for rank, path in paths.items() if path in cluster.faults.causes]
    with closing(sqlite3.connect(job[0], uri=True, isolation_level=None)) as db:
        db.executescript(copy_calls.UNJOURNALED)
        for table in _TABLES if skipped else ():
            db.execute(f"DELETE FROM {table} WHERE rank_id IN ({','.join(skipped)})")
        if not db.execute(f"SELECT 1 FROM {_TABLES[0]} LIMIT 1").fetchall():
            db.executescript("".join(f"DROP TABLE {table};" for table in _TABLES))
