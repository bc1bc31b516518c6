"""cluster_communication.json: rank set -> step -> operation -> rank -> its times and bandwidths.

That is the input turned inside out, and as large. So the ranks' entries go to a scratch file as they are, and only
their places in it stay in memory.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np
from msgspec import Raw, field

from graphmill.profile.cluster import Cluster
from graphmill.profile.exports.output import Output
from graphmill.profile.numerics import ratio
from graphmill.profile.readers.ascend import TOTAL
from graphmill.profile.readers.ascend_text import (
    BANDWIDTH_INFO,
    CALLS,
    TIME_INFO,
    AscendText,
    Call,
    TimeInfo,
    Transit,
    operations,
)
from graphmill.profile.readers.capture import Capture
from graphmill.profile.readers.files import Amount, decode_json, read_bytes
from graphmill.profile.tables import ints

_Key = tuple[bool, str, str, str]  # is p2p, group, step, name
_encode = msgspec.json.Encoder().encode


class _Band(Transit, gc=False):
    packets: dict[str, tuple[int, Amount]] = field(name="Size Distribution", default_factory=dict)


class _Call(Call, gc=False):
    bands: dict[str, _Band] = field(name=BANDWIDTH_INFO, default_factory=dict)


def write_call_file(cluster: Cluster, output: Output) -> None:
    codes: dict[_Key, int] = {}
    lock = threading.Lock()
    with (output.staging / "entries").open("w+b") as scratch:

        def store(capture: Capture) -> Any:
            entries = list(
                _ascend_entries(capture) if isinstance(capture, AscendText) else _trace_entries(cluster, capture.rank)
            )
            length = ints([len(entry) for _, entry in entries])
            with lock:
                start = scratch.tell() + np.cumsum(length) - length
                scratch.write(b"".join([entry for _, entry in entries]))
                code = ints([codes.setdefault(key, len(codes)) for key, _ in entries])
            return np.stack([code, np.full_like(code, capture.rank), start, length], axis=1)

        cluster.waiting  # noqa: B018 (computed here once, rather than by several threads)
        ranks = [rank for rank, view in cluster.overviews.items() if view.collectives.name]
        places = np.concatenate([np.zeros((0, 4), np.int64), *cluster.map(store, ranks).values()])
        places = places[np.argsort(places[:, 0], kind="stable")]
        scratch.flush()
        rank_sets = {key: str(tuple(members)) for key, members in cluster.topology.reporting.items()}
        tree: Any = defaultdict(lambda: defaultdict(dict))
        # In order of first appearance in the lowest rank, whichever thread came first.
        rows = zip(codes, np.split(places[:, 1:], np.flatnonzero(np.diff(places[:, 0])) + 1), strict=False)
        for (p2p, group, step, name), found in sorted(rows, key=lambda row: row[1][0, :2].tolist()):
            tree[rank_sets[p2p, group]][step][f"{name}@{group}"] = found
        with output.file("cluster_communication.json").open("wb") as file:
            _write_tree(file, scratch.raw, tree)


def _write_tree(file: BinaryIO, scratch: Any, node: Any) -> None:
    file.write(b"{")
    if isinstance(node, dict):
        for index, (key, child) in enumerate(node.items()):
            file.write(b"," * (index > 0) + _encode(key) + b":")
            _write_tree(file, scratch, child)
    else:
        entries = []
        for rank, start, length in node.tolist():
            scratch.seek(start)
            entries.append(b'"%d":%b' % (rank, scratch.read(length)))
        file.write(b",".join(entries))
    file.write(b"}")


def _ascend_entries(capture: AscendText) -> Iterator[tuple[_Key, Any]]:
    path = capture.output / CALLS
    tree = decode_json(path, read_bytes(path), dict[str, dict[str, dict[str, Raw]]])
    found = list(operations(tree))
    calls = decode_json(path, b"[%b]" % b",".join([entry for *_, entry in found]), list[_Call])
    keyed = [((p2p, group, step, name), entry) for step, p2p, name, group, entry in found]
    yield from keyed
    yield from _totals([key for key, _ in keyed], calls)


def _trace_entries(cluster: Cluster, rank: int) -> Iterator[tuple[_Key, Any]]:
    """Traces record neither waiting nor transit, so these come from matching the ranks."""
    table = cluster.overviews[rank].collectives
    keys = list(zip(table.p2p.tolist(), table.group, (f"step{step}" for step in table.step), table.name, strict=True))
    times = (table.start / 1e3, (table.end - table.start) / 1e6, np.nan_to_num(cluster.waiting.call_wait[rank]) / 1e3)
    calls = [
        _Call(TimeInfo(start, elapsed, max(elapsed - wait, 0), wait, wait))
        for start, elapsed, wait in zip(*(column.tolist() for column in times), strict=True)
    ]
    for key, call in zip(keys, calls, strict=True):
        yield key, _encode({TIME_INFO: _with_ratios(call.times), BANDWIDTH_INFO: {}})
    yield from _totals(keys, calls)


def _totals(keys: list[_Key], calls: list[_Call]) -> Iterator[tuple[_Key, bytes]]:
    series = defaultdict(list)
    for (p2p, group, step, _), call in zip(keys, calls, strict=True):
        series[p2p, group, step, TOTAL].append(call)
    for key, members in series.items():
        columns = zip(*[msgspec.structs.astuple(call.times) for call in members], strict=True)
        times = _with_ratios(TimeInfo(*map(sum, columns)))
        del times["Start Timestamp(us)"]
        bands = defaultdict(list)
        for call in members:
            for transport, band in call.bands.items():
                bands[transport].append(band)
        yield key, _encode({TIME_INFO: times, BANDWIDTH_INFO: {name: _band_total(own) for name, own in bands.items()}})


def _with_ratios(times: TimeInfo) -> dict[str, float]:
    fields: dict[str, float] = msgspec.to_builtins(times)
    for name, ms in (("Wait", times.wait), ("Synchronization", times.synchronization)):
        fields[f"{name} Time Ratio"] = round(ratio(ms, ms + times.transit), 4)
    return fields


def _band_total(bands: list[_Band]) -> dict[str, Any]:
    total = _Band(sum([band.megabytes for band in bands]), sum([band.milliseconds for band in bands]))
    for band in bands:
        for size, (count, ms) in band.packets.items():
            before = total.packets.get(size, (0, 0.0))
            total.packets[size] = before[0] + count, before[1] + ms
    fields: dict[str, Any] = msgspec.to_builtins(total)
    return fields | {"Bandwidth(GB/s)": round(ratio(total.megabytes, total.milliseconds), 4)}
