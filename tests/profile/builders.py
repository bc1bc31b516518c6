"""Small profiles whose right answers are known by construction."""

import csv
import gzip
import json
import random
import sqlite3
from contextlib import closing

from graphmill.profile.tables import STEP_COLUMNS

GROUP_ID, GROUP = "group_name_0", "5862276093215481612"  # A pair from a real capture.


def span(cat, name, ts, dur, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur, "args": args}


def write_trace(path, events, rank=None, ranks=0):
    info = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": ranks}}
    content = json.dumps({**info, "traceEvents": events}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path


def gpu_cluster(folder, ranks=4, steps=4, *, compute=None, loading=None, clock=None, jitter=0.0, kernel="gemm", seed=0):
    """Each step loads for 200 us, runs `kernel` for 1,000 and all-reduces for 100. The options, by rank: a factor
    on the kernel, a function from the step to its loading time, and a function from true time to the rank's clock."""
    rng, now, traces = random.Random(seed), 1_000_000.0, [[] for _ in range(ranks)]
    for step in range(steps):
        loads = [(loading or {}).get(rank, lambda _: 200)(step) for rank in range(ranks)]
        works = [1000 * (compute or {}).get(rank, 1) * rng.uniform(1 - jitter, 1 + jitter) for rank in range(ranks)]
        end = now + max(map(sum, zip(loads, works, strict=True))) + 100
        for rank, (events, load, work) in enumerate(zip(traces, loads, works, strict=True)):
            at = (clock or {}).get(rank, lambda time: time)
            events += [
                span("user_annotation", f"ProfilerStep#{step}", at(now), end - now),
                span("user_annotation", "load", at(now), load - 10),
                span("user_annotation", "forward", at(now + load - 10), 9),
                span("cuda_runtime", "cudaLaunchKernel", at(now + load - 8), 2, correlation=2 * step),
                span("cuda_runtime", "cudaLaunchKernel", at(now + load), 4, correlation=2 * step + 1),
                span("kernel", kernel, at(now + load), work, 7, correlation=2 * step),
                span(
                    "kernel",
                    "ncclDevKernel_AllReduce_Sum",
                    at(now + load + work),
                    end - now - load - work,
                    8,
                    correlation=2 * step + 1,
                ),
            ]
        now = end
    for rank, events in enumerate(traces):
        write_trace(folder / f"worker{rank}.pt.trace.json.gz", events, rank, ranks)
    return folder


def own_run(folder, ranks=2, steps=20, *, sample=None, edges=None, evaluate=0):
    """A run as graphmill records it: 100 us of sampling, 1,000 of compute and 50 of exchange a step. `sample` and
    `edges` are by rank, and rank 0 alone evaluates after every fifth step."""
    now, traces = [0.0] * ranks, [[] for _ in range(ranks)]
    waits = [(sample or {}).get(rank, 100) for rank in range(ranks)]
    for step in range(steps):
        end = max(map(sum, zip(now, waits, strict=True))) + 1050
        for rank, (events, start, wait) in enumerate(zip(traces, now, waits, strict=True)):
            events += [
                span("", "step", start, end - start, step=step, edges=(edges or {}).get(rank, 1000)),
                span("", "wait", start, wait),
                span("", "sample", start, wait - 20),
                span("", "fetch", start + wait - 20, 10),
                span("", "compute", start + wait, 1000),
                span("", "exchange", start + wait + 1000, end - start - wait - 1000),
            ]
        now = [end] * ranks
        if evaluate and step % 5 == 4:
            traces[0].append(span("", "evaluate", end, evaluate))
            now[0] += evaluate
    (folder / "profile").mkdir(parents=True)
    for rank, events in enumerate(traces):
        header = {"format": "graphmill-trace", "version": 1, "rank": rank, "ranks": ranks, "epoch_ns": 10**18 + rank}
        lines = map(json.dumps, [{"name": "graphmill", "ph": "M", "args": header}, *events])
        (folder / "profile" / f"rank{rank}.trace.json").write_text("[" + ",\n".join(lines) + "\n]\n")
    return folder


def ascend_rank(root, rank, ranks=2, *, db=False, level=1, stamp=20250101000000000, suffix="pt", compute=700.0, slow=1):
    """One step with two all-reduces of 4 MB, in two packet sizes, to the next rank. `slow` stretches their transit."""
    folder = root / f"host_{rank}_{stamp}_ascend_{suffix}"
    output = folder / "ASCEND_PROFILER_OUTPUT"
    output.mkdir(parents=True)
    (folder / f"profiler_info_{rank}.json").write_text(json.dumps({"rank_id": str(rank)}))
    groups = {GROUP_ID: {"group_name": "dp", "global_ranks": list(range(ranks))}}
    (folder / "profiler_metadata.json").write_text(json.dumps({"parallel_group_info": groups}))
    exposed, ms = 1600 - compute, 0.2 * slow
    step = ["5", compute, exposed, 100, exposed + 100, 400, 2000, 0, exposed, 50]
    calls = [(f"hcom_allReduce__612_{n}_1", 1.7e15 + 1000 * n, 0.5, 0.2, 0.1, 0.05, 0.2) for n in range(2 * level)]
    links = [(rank, rank, "LOCAL", 8, 0.02), (rank, (rank + 1) % ranks, "HCCS", 8, 2 * ms)] * level
    if db:
        _analysis_db(output / "analysis.db", step, calls, links, ms)
        return folder
    with (output / "step_trace_time.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Step", *STEP_COLUMNS.values()], step])
    keys = ["Start Timestamp(us)", *(f"{k} Time(ms)" for k in ("Elapse", "Transit", "Wait", "Synchronization", "Idle"))]
    band = {"Transit Size(MB)": 4, "Transit Time(ms)": ms, "Size Distribution": {"1": [2, ms / 2], "2": [1, ms / 2]}}
    entries = {
        f"{name}@{GROUP}": {
            "Communication Time Info": dict(zip(keys, times, strict=True)),
            "Communication Bandwidth Info": {"HCCS": band},
        }
        for name, *times in calls
    }
    ends = {
        f"{a}-{b}": {"Transport Type": kind, "Transit Size(MB)": mb, "Transit Time(ms)": t}
        for a, b, kind, mb, t in links
    }
    if level:
        entries["Total Op Info"] = next(iter(entries.values()))
        matrix = {f"allreduce-{sample}@{GROUP}": ends for sample in ("top1", "total")}
        for name, content in (("communication", entries), ("communication_matrix", matrix)):
            (output / f"{name}.json").write_text(json.dumps({"step5": {"p2p": {}, "collective": content}}))
    return folder


def _analysis_db(path, step, calls, links, ms):
    where = "step5", "collective"
    tables = {f"StepTraceTime(step, {', '.join(STEP_COLUMNS)})": [step]}
    if calls:
        tables |= {
            "CommAnalyzerTime(hccl_op_name, group_name, start_timestamp, elapse_time, transit_time, wait_time, "
            "synchronization_time, idle_time, step, type)": [(name, GROUP, *times, *where) for name, *times in calls],
            "CommAnalyzerBandwidth(hccl_op_name, group_name, transport_type, transit_size, transit_time, bandwidth, "
            "large_packet_ratio, package_size, count, total_duration, step, type)": [
                (call[0], GROUP, "HCCS", 4.0, ms, 4 / ms, 0, size, 3 - size, ms / 2, *where)
                for size in (1, 2)
                for call in calls
            ],
            "CommAnalyzerMatrix(hccl_op_name, group_name, src_rank, dst_rank, transport_type, transit_size, "
            "transit_time, step, type, op_name)": [
                (f"allreduce-{sample}", GROUP, str(a), str(b), *rest, *where, "")
                for sample in ("top1", "total")
                for a, b, *rest in links
            ],
        }
    write_database(path, tables)


def ascend_events(root, rank, kernels, name="MatMul", suffix="pt"):
    """A rank with only the profiler's own database: `kernels` ns long and 1,000 ns apart, one call to launch each, a
    collective that overlaps the first, and the marks a(b(b)) and one range."""
    maker = {"pt": "pytorch", "ms": "mindspore"}[suffix]
    folder = root / f"host_{rank}_20250101000000_ascend_{suffix}"
    (folder / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    (folder / f"profiler_info_{rank}.json").write_text("{}")
    epoch, strings = (
        1_750_000_000_000_000_001,
        [name, "AI_CORE", "launch", "hcom_allReduce__612_0_1", "hcom_allReduce_", GROUP_ID],
    )
    marks = ["a_start", "b_start", "b_start", "b_stop", "b_stop", "a_stop"]
    tasks = [(epoch + 1000 * n, epoch + 1000 * n + ns, n, n) for n, ns in enumerate(kernels)]
    tasks += [(epoch + 30 * n, epoch + 30 * n + 7, 100 + n, 100 + n) for n in range(7)]
    write_database(
        folder / f"ASCEND_PROFILER_OUTPUT/ascend_{maker}_profiler_{rank}.db",
        {
            "STRING_IDS(id, value)": list(enumerate([*strings, *marks, "range"])),
            "TASK(startNs, endNs, globalTaskId, connectionId)": tasks,
            "COMPUTE_TASK_INFO(globalTaskId, name, opType, taskType, inputShapes)": [
                (n, 0, 0, 1, None) for n in range(len(kernels))
            ],
            "CANN_API(startNs, endNs, name)": [(epoch, epoch + ns, 2) for ns in kernels],
            "COMMUNICATION_OP(startNs, endNs, opName, opType, groupName)": [(epoch, epoch + 500 + rank, 3, 4, 5)],
            "STEP_TIME(id, startNs, endNs)": [(9, epoch, epoch + 55)],
            "MSTX_EVENTS(startNs, endNs, eventType, message, globalTid, connectionId)": [
                (epoch + 10 * n, epoch + 10 * n + 5, 3 if n < 6 else 2, 6 + n, 1, 100 + n) for n in range(7)
            ],
            "PYTORCH_API(startNs, endNs, connectionId)": [
                (str(epoch + 20 * n), str(epoch + 20 * n + 1), n) for n in range(6)
            ],
            "CONNECTION_IDS(id, connectionId)": [(n, 100 + n) for n in range(6)],
        },
    )
    return folder


def write_database(path, tables):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA synchronous=OFF")
        for schema, rows in tables.items():
            db.execute(f"CREATE TABLE {schema}")
            db.executemany(f"INSERT INTO {schema.partition('(')[0]} VALUES ({','.join('?' * len(rows[0]))})", rows)


def table(result, name, where="1"):
    """The rows of an output table, as dicts."""
    with closing(sqlite3.connect(f"{result['output']}/cluster_analysis.db")) as db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute(f"SELECT * FROM {name} WHERE {where}")]
