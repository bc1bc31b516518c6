"""The whole diagnosis of one run, and its JSON form."""

from typing import Any

import msgspec

from graphmill.profile.cluster import Cluster
from graphmill.profile.diagnosis.advice import input_advice, observations, training_advice
from graphmill.profile.diagnosis.breakdown import Breakdown, known_values
from graphmill.profile.diagnosis.links import link_speeds, slow_links
from graphmill.profile.diagnosis.operations import step_operations
from graphmill.profile.diagnosis.stragglers import Stragglers
from graphmill.profile.readers.kineto_input import has_workers

FORMAT, VERSION = "graphmill-diagnosis", 1
TOP_OPERATIONS = 15


class Diagnosis:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.missing_ranks = cluster.missing_ranks
        self.times = Breakdown(cluster)
        stragglers = Stragglers(cluster, self.times)
        self._delay_us = stragglers.delay_us
        self.links = link_speeds(cluster.topology.links)
        self.stragglers, self.slow_links = stragglers.findings(), slow_links(self.links)
        loaders = list(input_advice(cluster, self.times))
        if any(has_workers(one.operation or "") for one in loaders):
            self.stragglers = [one for one in self.stragglers if one.evidence["cause"] != "input"]
        findings = [
            *self.stragglers,
            *stragglers.moving,
            *self.slow_links,
            *loaders,
            *training_advice(cluster, self.times),
        ]
        self.findings = sorted(findings, key=lambda finding: -finding.saving_us)
        stalled_us = sum(one.saving_us for one in stragglers.moving if one.evidence["cause"] == "host")
        self.observations = list(observations(cluster, self.times, stalled_us))
        self.operations = step_operations(cluster)

    def per_rank(self) -> list[dict[str, Any]]:
        totals = {name: known_values(values) for name, values in self.times.totals().items()}
        offsets, rows = self.cluster.waiting.clock_offsets(), []
        for column, (rank, view) in enumerate(self.cluster.overviews.items()):
            row: dict[str, Any] = {"rank": rank} | {name: values[column] for name, values in totals.items()}
            row["overlap_percent"] = (
                100 * row["overlap_us"] / row["communication_us"] if row["communication_us"] else None
            )
            row["idle_for_input_us"] = float(self.times.idle_for_input[:, column].sum())
            row |= {"delay_us": float(self._delay_us[column]), "clock_offset_us": offsets.get(rank)}
            row |= {"steps": len(view.steps.label), "stage": int(self.times.role[column]), "host": view.host or None}
            rows.append(row | {"phases_us": view.phases} if view.phases else row)
        return rows

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "source": self.cluster.source,
            "ranks": len(self.times.ranks),
            "missing_ranks": self.missing_ranks,
            "steps": len(self.times.steps),
            "run_us": self.times.run_us,
            "mean_step": self.times.mean_step(),
            "stragglers": [finding.rank for finding in self.stragglers],
            "slow_links": [list(finding.link or ()) for finding in self.slow_links],
            "findings": _plain(self.findings),
            "observations": _plain(self.observations),
            "top_operations": self.operations[:TOP_OPERATIONS],
            "per_rank": self.per_rank(),
        }


def _plain(findings: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(findings))
