"""ClusterCommunicationTime and ClusterCommunicationBandwidth: each rank's rows, and its totals.

The rows go from database to database inside SQLite, and never become Python objects.
"""

import sqlite3

from graphmill.profile.cluster import Cluster
from graphmill.profile.exports.output import Output
from graphmill.profile.readers.ascend import TOTAL
from graphmill.profile.readers.ascend_db import AscendDatabase
from graphmill.profile.readers.capture import Unreadable
from graphmill.profile.readers.database import read_only_uri

_SCHEMA = """
CREATE TABLE ClusterCommunicationTime (
    step TEXT, rank_id INTEGER, hccl_op_name TEXT, group_name TEXT, start_timestamp REAL, elapsed_time REAL,
    transit_time REAL, wait_time REAL, synchronization_time REAL, idle_time REAL, synchronization_time_ratio REAL,
    wait_time_ratio REAL);
CREATE TABLE ClusterCommunicationBandwidth (
    step TEXT, rank_id INTEGER, hccl_op_name TEXT, group_name TEXT, band_type TEXT, transit_size REAL,
    transit_time REAL, bandwidth REAL, large_packet_ratio REAL, package_size REAL, count INTEGER, total_duration REAL);
"""
_TIMES = """
INSERT INTO ClusterCommunicationTime
SELECT {step}, :rank, hccl_op_name, group_name, start_timestamp, elapse_time, transit_time, wait_time,
    synchronization_time, idle_time, 0, 0
FROM source.CommAnalyzerTime
UNION ALL
SELECT {step}, :rank, :total, group_name, 0, total(elapse_time), total(transit_time), total(wait_time),
    total(synchronization_time), total(idle_time),
    ifnull(round(total(synchronization_time) / (total(synchronization_time) + total(transit_time)), 4), 0),
    ifnull(round(total(wait_time) / (total(wait_time) + total(transit_time)), 4), 0)
FROM source.CommAnalyzerTime GROUP BY 1, group_name
"""
# The input has a row for each packet size, and each repeats the operation's size and time, which must count once.
_BANDWIDTHS = """
INSERT INTO ClusterCommunicationBandwidth
WITH calls AS (
    SELECT {step} AS step, group_name, transport_type, transit_size, transit_time
    FROM source.CommAnalyzerBandwidth GROUP BY hccl_op_name, transport_type, 1, group_name
), transit AS (
    SELECT step, group_name, transport_type, total(transit_size) AS size, total(transit_time) AS time
    FROM calls GROUP BY 1, 3, 2
), packets AS (
    SELECT {step} AS step, group_name, transport_type, package_size, sum(count) AS count,
        total(total_duration) AS duration
    FROM source.CommAnalyzerBandwidth GROUP BY 4, 1, 3, 2
)
SELECT {step}, :rank, hccl_op_name, group_name, transport_type, transit_size, transit_time, bandwidth,
    large_packet_ratio, package_size, count, total_duration
FROM source.CommAnalyzerBandwidth
UNION ALL
SELECT step, :rank, :total, group_name, transport_type, size, time, ifnull(round(size / time, 4), 0), 0,
    package_size, count, duration
FROM packets JOIN transit USING (step, group_name, transport_type)
"""
_COPIES = [("CommAnalyzerTime", _TIMES), ("CommAnalyzerBandwidth", _BANDWIDTHS)]


def write_call_tables(cluster: Cluster, output: Output) -> None:
    db = output.database()
    db.executescript(_SCHEMA)
    for rank in cluster.overviews:
        capture = cluster.captures[rank]
        if isinstance(capture, AscendDatabase) and capture.summaries and capture.summaries not in cluster.damage.causes:
            db.execute("ATTACH ? AS source", [read_only_uri(capture.summaries)])
            with cluster.damage.skipping():
                try:
                    _copy(db, rank)
                except sqlite3.Error as error:
                    if "disk is full" in str(error) or "I/O" in str(error):
                        raise
                    raise Unreadable(
                        capture.summaries, f"is truncated or not a profiler's database: {error}"
                    ) from error
            db.execute("DETACH source")


def _copy(db: sqlite3.Connection, rank: int) -> None:
    tables = {name for (name,) in db.execute("SELECT name FROM source.sqlite_master WHERE type = 'table'")}
    for table, statement in _COPIES:
        if table in tables:
            stepped = any(row[1] == "step" for row in db.execute(f"PRAGMA source.table_info({table})"))
            db.execute(statement.format(step="step" if stepped else "'step'"), {"rank": rank, "total": TOTAL})
