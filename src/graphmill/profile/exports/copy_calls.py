"""Copy each rank's communication calls into the cluster's database, and add its totals.

The rows go from database to database inside SQLite. That is half of the work on database input, so it runs as a process
of its own beside the diagnosis, and imports the standard library only in order to start at once.
"""

import json
import sqlite3
import sys
from contextlib import closing

# A result moves into place only once it is whole, so it needs no journal.
UNJOURNALED = "PRAGMA page_size=32768; PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA locking_mode=EXCLUSIVE;"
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
SELECT {step}, :rank, 'Total Op Info', group_name, 0, total(elapse_time), total(transit_time), total(wait_time),
    total(synchronization_time), total(idle_time),
    ifnull(round(total(synchronization_time) / (total(synchronization_time) + total(transit_time)), 4), 0),
    ifnull(round(total(wait_time) / (total(wait_time) + total(transit_time)), 4), 0)
FROM source.CommAnalyzerTime GROUP BY 1, group_name
"""
# There is a row for each packet size, and each repeats the operation's size and time, so repeats are taken off.
_BANDWIDTHS = """
INSERT INTO ClusterCommunicationBandwidth
WITH packets AS (
    SELECT {step} AS step, group_name, transport_type, package_size, sum(count) AS count,
        total(total_duration) AS duration, total(transit_size) AS size, total(transit_time) AS time
    FROM source.CommAnalyzerBandwidth GROUP BY transport_type, package_size, 1, group_name
), repeats AS (
    SELECT {step} AS step, group_name, transport_type, total(transit_size) - transit_size AS size,
        total(transit_time) - transit_time AS time
    FROM source.CommAnalyzerBandwidth GROUP BY hccl_op_name, transport_type, 1, group_name HAVING count(*) > 1
), transit AS (
    SELECT step, group_name, transport_type, total(size) AS all_size, total(time) AS all_time
    FROM (SELECT step, group_name, transport_type, size, time FROM packets
          UNION ALL SELECT step, group_name, transport_type, -size, -time FROM repeats)
    GROUP BY 1, 2, 3
)
SELECT {step}, :rank, hccl_op_name, group_name, transport_type, transit_size, transit_time, bandwidth,
    large_packet_ratio, package_size, count, total_duration
FROM source.CommAnalyzerBandwidth
UNION ALL
SELECT step, :rank, 'Total Op Info', group_name, transport_type, all_size, all_time,
    ifnull(round(all_size / all_time, 4), 0), 0, package_size, count, duration
FROM packets JOIN transit USING (step, group_name, transport_type)
"""
_COPIES = [("CommAnalyzerTime", _TIMES), ("CommAnalyzerBandwidth", _BANDWIDTHS)]


def copy_calls(target: str, sources: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Databases are given by URI. Returns the ranks that could not be read, with the causes; -1 is the target."""
    failures = []
    with closing(sqlite3.connect(target, uri=True, isolation_level=None)) as db:
        try:
            db.executescript(UNJOURNALED + _SCHEMA)
        except sqlite3.Error as error:
            return [(-1, str(error))]
        for rank, source in sources:
            try:
                _copy(db, rank, source)
            except sqlite3.Error as error:
                if "disk is full" in str(error) or "I/O" in str(error):
                    return [(-1, str(error))]
                failures.append((rank, str(error)))
    return failures


def _copy(db: sqlite3.Connection, rank: int, source: str) -> None:
    db.execute("ATTACH ? AS source", [source])
    try:
        tables = {name for (name,) in db.execute("SELECT name FROM source.sqlite_master WHERE type = 'table'")}
        for table, statement in _COPIES:
            if table in tables:
                stepped = "step" in [row[1] for row in db.execute(f"PRAGMA source.table_info({table})")]
                db.execute(statement.format(step="step" if stepped else "'step'"), {"rank": rank})
    finally:
        db.execute("DETACH source")


if __name__ == "__main__":
    json.dump(copy_calls(*json.load(sys.stdin)), sys.stdout)
