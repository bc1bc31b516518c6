"""`-m all`, `communication_time` and `communication_matrix`: groups, step times, and the two kinds of detail.

As in msprof-analyze, databases give tables, and every other input gives files.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import msgspec

from graphmill.profile.cluster import Cluster
from graphmill.profile.exports.output import Output
from graphmill.profile.exports.tables import Table, write_csv
from graphmill.profile.numerics import ratio
from graphmill.profile.readers.ascend import TOTAL
from graphmill.profile.readers.ascend_db import AscendDatabase
from graphmill.profile.tables import STEP_COLUMNS, Link
from graphmill.profile.topology import Topology, summed

_KINDS = ("collective", "p2p")
_GROUP_COLUMNS = ("type", "rank_set", "group_name", "group_id", "pg_name")
_MATRIX_COLUMNS = (
    "step hccl_op_name group_name src_rank dst_rank transport_type op_name transit_size transit_time bandwidth"
)
_LEVEL1 = "Level0 records none: collect with profiler_level=ProfilerLevel.Level1 or higher"


@contextmanager
def writing_communication(cluster: Cluster, output: Output, mode: str) -> Iterator[None]:
    """The outputs are whole when the block ends. Part of the work goes on beside it."""
    ascend, in_database = cluster.source.startswith("Ascend"), cluster.source == AscendDatabase.source
    with_calls, with_links = mode != "communication_matrix", mode != "communication_time"
    if in_database:
        from graphmill.profile.recipes.communication_db import writing_database
    with writing_database(cluster, output, with_calls) if in_database else nullcontext() as add_table:
        yield
        calls = [view.collectives for view in cluster.overviews.values() if view.collectives.name]
        timed = any(table.reported_wait is not None for table in calls) if ascend else bool(calls)
        links = _with_totals(cluster.topology.links) if with_links else []
        grouped = timed or bool(cluster.topology.links)
        if add_table:
            for table in _tables(cluster, grouped, links):
                add_table(table)
    if not in_database:
        from graphmill.profile.recipes.communication_json import write_call_file

        _write_files(cluster, output, grouped)
        if with_calls and timed:
            write_call_file(cluster, output)
        if links:
            _write_matrix_file(cluster.topology, links, output)
    if with_calls and not timed and (ascend or mode != "all"):
        _lacks(
            cluster, "times of single communication operations", _LEVEL1 if ascend else "Profile a run of several ranks"
        )
    if with_links and not links and (mode != "all" or (ascend and timed)):
        advice = "Only Ascend profiles of Level1 or higher record them. Use -m communication_time or -m hccl_sum"
        _lacks(cluster, "figures for links", _LEVEL1 if ascend else advice)


def _lacks(cluster: Cluster, what: str, remedy: str) -> None:
    logging.getLogger("graphmill").warning("%s: has no %s. %s.", cluster.path, what, remedy)


def _groups(topology: Topology) -> list[tuple[str, list[int], str, str, str]]:
    return [
        (
            _KINDS[p2p],
            list(topology.members(p2p, name)),
            name,
            topology.declared[name].id,
            topology.declared[name].label,
        )
        for p2p, name in sorted(topology.reporting)
    ]


def _step_rows(cluster: Cluster, grouped: bool) -> list[list[Any]]:
    """[step, type, rank or tuple of ranks, *times]: each rank's own rows, then each stage's maxima."""
    rows = [
        [label, "rank", rank, *times]
        for rank, view in cluster.overviews.items()
        for label, times in zip(view.steps.label, view.steps.times.tolist(), strict=True)
    ]
    stage_of = {rank: stage for stage in map(tuple, cluster.topology.stages() if grouped else ()) for rank in stage}
    of_stage = defaultdict(list)
    for label, _, rank, *times in rows:
        if rank in stage_of:
            of_stage[label, stage_of[rank][0]].append(times)
    return rows + [
        [label, "stage", stage_of[first], *map(max, zip(*times, strict=True))]
        for (label, first), times in of_stage.items()
    ]


def _parallel_indices(cluster: Cluster, rows: list[list[Any]]) -> list[tuple[Any, ...]] | None:
    indices = {rank: cluster.topology.parallel_index(rank) for rank in cluster.overviews}
    known = all(indices.values())
    return [(indices[row[2]] if row[1] == "rank" else None) or ("NA",) * 3 for row in rows] if known else None


def _write_files(cluster: Cluster, output: Output, grouped: bool) -> None:
    topology, rows = cluster.topology, _step_rows(cluster, grouped)
    groups: dict[str, list[Any]] = {
        kind: [ranks for (is_p2p, _), ranks in sorted(topology.reporting.items()) if is_p2p == p2p]
        for p2p, kind in enumerate(_KINDS)
    }
    groups["comm_group_parallel_info"] = [dict(zip(_GROUP_COLUMNS, row, strict=True)) for row in _groups(topology)]
    output.write_text("communication_group.json", json.dumps(groups))
    headers = ["Step", "Type", "Index", *STEP_COLUMNS.values()]
    if indices := _parallel_indices(cluster, rows):
        headers += ["DP Index", "PP Index", "TP Index"]
        rows = [[*row, *index] for row, index in zip(rows, indices, strict=True)]
    write_csv(output.file("cluster_step_trace_time.csv"), headers, rows, output.escaper)


def _tables(cluster: Cluster, grouped: bool, links: list[Link]) -> list[Table]:
    def listed(ranks: Any) -> str:
        return str(ranks) if isinstance(ranks, int) else f"({','.join(map(str, ranks))})"

    topology, rows, views = cluster.topology, _step_rows(cluster, grouped), cluster.overviews
    indices = _parallel_indices(cluster, rows) or [(0, 0, 0)] * len(rows)
    steps = [
        (row[0] or None, row[1], listed(row[2]), *row[3:], *index) for row, index in zip(rows, indices, strict=True)
    ]
    groups = [(kind, listed(ranks), *names) for kind, ranks, *names in (_groups(topology) if grouped else ())]
    hosts = list({view.host_id: view.host for view in views.values() if view.host_id}.items())
    paths = {rank: str(cluster.captures[rank].path.absolute()).encode(errors="replace").decode() for rank in views}
    devices = [(rank, view.device, view.host_id, paths[rank]) for rank, view in views.items() if view.host_id]
    sizes = {name: size for name, size in topology.parallel_sizes.items() if name != "rank"}
    tables = (
        Table(
            "ClusterStepTraceTime", ["step", "type", "index", *STEP_COLUMNS, "dp_index", "pp_index", "tp_index"], steps
        ),
        Table("CommunicationGroupMapping", _GROUP_COLUMNS, groups),
        Table("HostInfo", ["hostUid", "hostName"], hosts),
        Table("RankDeviceMap", ["rankId", "deviceId", "hostUid", "profilePath"], devices),
        Table("ClusterBaseInfo", ["key", "value"], [("distributed_args", json.dumps(sizes))] if sizes else []),
        Table("ClusterCommunicationMatrix", _MATRIX_COLUMNS.split(), _matrix_rows(links)),
    )
    return [table for table in tables if table.rows]


def _with_totals(links: list[Link]) -> list[Link]:
    return links + summed(
        msgspec.structs.replace(link, op=TOTAL, sample="") for link in links if link.op.endswith("-total")
    )


def _matrix_rows(links: list[Link]) -> list[tuple[Any, ...]]:
    return [
        (step, op, group, float(src), float(dst), transport, sample, megabytes, ms, megabytes / ms if ms else 0.0)
        for step, _, op, group, src, dst, transport, megabytes, ms, sample in map(msgspec.structs.astuple, links)
    ]


def _write_matrix_file(topology: Topology, links: list[Link], output: Output) -> None:
    rank_sets = {key: str(tuple(ranks)) for key, ranks in topology.reporting.items()}
    tree: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for link in links:
        tree[rank_sets[link.p2p, link.group]][link.step][f"{link.op}@{link.group}"][f"{link.src}-{link.dst}"] = {
            "Transport Type": link.transport,
            "Transit Time(ms)": link.milliseconds,
            "Transit Size(MB)": link.megabytes,
            "Op Name": link.sample,
            "Bandwidth(GB/s)": round(ratio(link.megabytes, link.milliseconds), 4),
        }
    output.file("cluster_communication_matrix.json").write_bytes(msgspec.json.encode(tree))
