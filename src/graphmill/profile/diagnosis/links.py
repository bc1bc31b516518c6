"""Find the links that are slower than others of their kind.

Bandwidth depends on the transport and on the size of the messages. So a link's traffic is compared only with traffic of
the same transport and operation, and of like volume, on other links.
"""

import math
from collections import defaultdict

import numpy as np
from msgspec import Struct

from graphmill.profile.diagnosis.findings import Finding, duration
from graphmill.profile.numerics import median, median_of_others, ratio
from graphmill.profile.tables import Link, floats

SLOWER_LINK = 1.2  # times the expected transit time
SPREADS, LINKS_FOR_SPREAD = 6.0, 6  # With this many links, it must also be this many median deviations from the rest.
LEAST_MEGABYTES = 0.5  # Less than this measures latency, not bandwidth.


class LinkSpeed(Struct):
    src: int
    dst: int
    transport: str
    megabytes: float = 0.0
    milliseconds: float = 0.0
    # Of the traffic that had something to be compared with:
    compared_megabytes: float = 0.0
    compared_ms: float = 0.0
    expected_ms: float = 0.0
    worst_op: str = ""
    worst_excess_ms: float = 0.0

    @property
    def slowdown(self) -> float:
        return ratio(self.compared_ms, self.expected_ms)


def link_speeds(links: list[Link]) -> list[LinkSpeed]:
    traffic: dict[tuple[int, int, str, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for link in links:
        if link.src != link.dst and link.op.endswith("-total") and link.milliseconds > 0:
            sums = traffic[link.src, link.dst, link.transport, link.op.removesuffix("-total"), link.group]
            sums[0] += link.megabytes
            sums[1] += link.milliseconds
    speeds: dict[tuple[int, int, str], LinkSpeed] = {}
    alike: dict[tuple[str, str, int], dict[tuple[int, int, str], list[float]]] = defaultdict(dict)
    for (src, dst, transport, op, _), (megabytes, ms) in sorted(traffic.items()):
        speed = speeds.setdefault((src, dst, transport), LinkSpeed(src, dst, transport))
        speed.megabytes += megabytes
        speed.milliseconds += ms
        if megabytes >= LEAST_MEGABYTES:
            sums = alike[transport, op, round(math.log(megabytes, 4))].setdefault((src, dst, transport), [0.0, 0.0])
            sums[0] += megabytes
            sums[1] += ms
    for (_, op, _), rows in alike.items():
        usual = median_of_others(floats([[megabytes / ms for megabytes, ms in rows.values()]]))[0]
        for (key, (megabytes, ms)), bandwidth in zip(rows.items(), usual.tolist(), strict=True):
            if bandwidth > 0:
                speed, expected = speeds[key], megabytes / bandwidth
                speed.compared_megabytes += megabytes
                speed.compared_ms += ms
                speed.expected_ms += expected
                speed.worst_excess_ms, speed.worst_op = max(
                    (speed.worst_excess_ms, speed.worst_op), (ms - expected, op)
                )
    return list(speeds.values())


def slow_links(speeds: list[LinkSpeed]) -> list[Finding]:
    """Worst first."""
    findings = []
    for transport in sorted({speed.transport for speed in speeds}):
        compared = [speed for speed in speeds if speed.transport == transport and speed.expected_ms]
        limit = SLOWER_LINK
        if len(compared) >= LINKS_FOR_SPREAD:
            deviation = median(np.abs(floats([[speed.slowdown for speed in compared]]) - 1))[0]
            limit = max(limit, 1 + SPREADS * deviation)
        findings += [_finding(speed, len(compared) - 1) for speed in compared if speed.slowdown >= limit]
    return sorted(findings, key=lambda finding: -finding.saving_us)


def _finding(speed: LinkSpeed, others: int) -> Finding:
    found, usual = (speed.compared_megabytes / ms for ms in (speed.compared_ms, speed.expected_ms))
    lost_us = (speed.compared_ms - speed.expected_ms) * 1e3
    summary = (
        f"The {speed.transport} link from rank {speed.src} to rank {speed.dst} runs at {found:.3g} GB/s, where "
        f"others reach {usual:.3g} GB/s. It adds {duration(lost_us)} of transfer, most of it to {speed.worst_op}."
    )
    evidence = {
        "transport": speed.transport,
        "gb_per_s": found,
        "usual_gb_per_s": usual,
        "slowdown": speed.slowdown,
        "megabytes": speed.compared_megabytes,
        "other_links": others,
    }
    advice = "Check the port, cable and switch between the two for errors and congestion, or place a rank elsewhere."
    return Finding(
        "slow_link", summary, advice, lost_us, evidence, link=(speed.src, speed.dst), operation=speed.worst_op
    )
