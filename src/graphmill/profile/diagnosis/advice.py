"""Advice on the run as a whole: the phases of graphmill's own training, and where any run spends its time."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from graphmill.profile.cluster import Cluster, rank_ranges
from graphmill.profile.diagnosis.breakdown import Breakdown
from graphmill.profile.diagnosis.findings import Finding, duration
from graphmill.profile.numerics import ratio
from graphmill.profile.readers.kineto_input import GAP, has_workers

LARGE_SHARE = 0.2  # of the run, from which a phase earns advice
UNBALANCED = 1.15  # the most work on one rank or stage, over the mean

_PHASE_ADVICE = {
    "sample": ("sampler_bound", "Sample in the background with --num-workers if a core is free, or lower --fanout."),
    "fetch": ("fetch_bound", "Keep the store on a local disk and within memory, or fetch ahead with --num-workers."),
    "evaluate": ("evaluation_bound", "Evaluate less often, or use --no-eval and evaluate once at the end."),
    "save": ("checkpoint_bound", "Save less often, or put the run folder on a faster disk."),
}


def training_advice(cluster: Cluster, times: Breakdown) -> Iterator[Finding]:
    """For runs that graphmill recorded, whose spans say what each rank was doing."""
    views = cluster.overviews
    phases = {rank: Counter(view.phases) for rank, view in views.items() if view.phases}
    if not phases:
        return
    mean = {name: sum(us[name] for us in phases.values()) / len(phases) for name in ("step", "wait", *_PHASE_ADVICE)}
    starved = min(mean["wait"], mean["sample"] + mean["fetch"])
    if ratio(starved, mean["step"]) >= LARGE_SHARE:
        cause = "fetch" if mean["fetch"] > mean["sample"] else "sample"
        summary = (
            f"The step is {'fetch' if cause == 'fetch' else 'sampler'}-bound: it waits for its batch "
            f"{starved / mean['step']:.0%} of the time. Sampling takes {duration(mean['sample'])} and fetching "
            f"{duration(mean['fetch'])} in all."
        )
        evidence = {f"{name}_us": mean[name] for name in ("step", "wait", "sample", "fetch")}
        kind, advice = _PHASE_ADVICE[cause]
        yield Finding(kind, summary, advice, starved, evidence, operation=cause)
    for name in ("evaluate", "save"):
        longest = max(us[name] for us in phases.values())  # The others wait for whichever rank does it.
        if (share := ratio(longest, float(np.nansum(times.span, axis=0).max()))) >= LARGE_SHARE:
            kind, advice = _PHASE_ADVICE[name]
            summary = f"{share:.0%} of the run goes to `{name}`, between the steps."
            yield Finding(kind, summary, advice, longest, {f"{name}_us": longest}, operation=name)
    transfer = float(np.nansum(times.transfer[1:])) / len(views)
    if len(views) > 1 and (share := ratio(transfer, mean["step"])) >= LARGE_SHARE:
        summary = f"The step is exchange-bound: moving gradients takes {share:.0%} of it, not counting waiting."
        advice = "Raise --batch-size, so that there is more compute to each exchange, or use fewer ranks."
        yield Finding("exchange_bound", summary, advice, transfer, {"transfer_us": transfer}, operation="exchange")
    edges = {rank: view.edges_per_step for rank, view in views.items() if view.edges_per_step}
    heaviest = max(edges, key=edges.__getitem__, default=0)
    if edges and (factor := edges[heaviest] * len(edges) / sum(edges.values())) >= UNBALANCED:
        summary = f"The partition is unbalanced: rank {heaviest}'s batches have {factor:.2f} times the mean of edges."
        advice = "Deal the training nodes out so that the ranks get as many edges each, rather than as many nodes."
        saving = (phases[heaviest]["compute"] + phases[heaviest]["wait"]) * (1 - 1 / factor)
        evidence = {"edges_per_step": edges[heaviest], "mean_edges_per_step": edges[heaviest] / factor}
        yield Finding("unbalanced_partition", summary, advice, saving, evidence, rank=heaviest)


def input_advice(cluster: Cluster, times: Breakdown) -> Iterator[Finding]:
    """A loader that is slow on most ranks of a pipeline stage. One that is slow on a few makes those stragglers."""
    if cluster.source == "graphmill":  # Its own spans tell more.
        return
    waits = np.nan_to_num(times.input)
    stages = [np.flatnonzero(times.role == role) for role in sorted(set(times.role.tolist()))]
    shared = [float(np.sort(waits[:, columns])[:, (len(columns) - 1) // 2].sum()) for columns in stages]
    us, columns = max(shared), stages[shared.index(max(shared))]
    slow = [times.ranks[column] for column in columns if waits[:, column].sum() >= us / 2]
    name = cluster.overviews[slow[0]].input_from
    # Workers that were faster than another rank's would get ahead, and their rank would never wait. So if it does, they
    # are as slow, and which rank waits longest is a matter of when each began.
    if has_workers(name) and us >= LARGE_SHARE / 2 * times.run_us:
        us = float(waits[:, columns].max(axis=1).sum())
    if (share := ratio(us, times.run_us)) < LARGE_SHARE:
        return
    whose = f"on ranks {rank_ranges(slow)}" if len(slow) < len(times.ranks) else "on all ranks" * (len(slow) > 1)
    summary = (
        f"The data loader is slow {whose}".rstrip() + f": a step waits {duration(us / len(times.steps))} for its batch"
    )
    summary += f", which is {share:.0%} of the run."
    summary += " The trace has no loader events, so this is the gap before each step's work." * (name == GAP)
    evidence = {"input_us": us, "share_of_run_percent": 100 * share, "ranks": slow, "from_gaps": name == GAP}
    yield Finding("input_bound", summary, loader_advice(name), us, evidence, operation=None if name == GAP else name)


def loader_advice(name: str) -> str:
    """`name` is that of the spans in which it waits."""
    if name == GAP:
        return 'Load ahead in workers. To rule out logging, put record_function("data_loading") round the loader.'
    if "_SingleProcessDataLoader" in name:
        return "The DataLoader runs in the training process: give it num_workers, and persistent_workers=True."
    return "Give the loader more workers, or make a sample cheaper: prepare it once, and keep it on a local disk."


def observations(cluster: Cluster, times: Breakdown, stalled_us: float) -> Iterator[Finding]:
    """Costs that every rank shares. They may be by design, so they are kept apart from the findings.

    `stalled_us` is the idle time that a moving stall has accounted for.
    """
    if cluster.source == "graphmill":
        return
    count, span = len(times.ranks), float(np.nansum(times.span)) / len(times.ranks)
    idle = (float(np.nansum(times.idle - times.idle_for_input)) - stalled_us) / count
    if (share := ratio(idle, span)) >= LARGE_SHARE:
        summary = f"The mean rank neither computes nor communicates for {share:.0%} of its time"
        is_known = not np.isnan(times.input).all()
        summary += ", apart from waiting for its batch." if is_known else "."
        loading = "" if is_known else "slow data loading, "
        advice = f"The host is the limit: look for {loading}synchronisations and many small launches."
        yield Finding("idle", summary, advice, idle, {"idle_us": idle, "span_us": span})
    exposed = float(np.nansum(np.maximum(times.exposed - np.nan_to_num(times.wait), 0))) / count
    if (share := ratio(exposed, span)) >= LARGE_SHARE:
        partial = cluster.world_size != count or np.isnan(times.totals()["wait_us"]).any()
        summary = f"Communication that compute does not hide takes {share:.0%} of a rank's time"
        summary += (
            ". Some of it may be waiting that these profiles cannot show." if partial else ", without the waiting."
        )
        advice = (
            "Collect every rank, with its collectives, to tell."
            if partial
            else "Overlap it with compute, or send less."
        )
        yield Finding("exposed_communication", summary, advice, exposed, {"exposed_us": exposed, "span_us": span})
    compute = np.nansum(times.compute, axis=0)
    stages = [float(compute[times.role == role].mean()) for role in sorted(set(times.role.tolist()))]
    if (factor := ratio(max(stages) * len(stages), sum(stages))) >= UNBALANCED:
        summary = f"Pipeline stage {stages.index(max(stages))} computes {factor:.2f} times the mean of the stages."
        saving = max(stages) * (1 - 1 / factor)
        yield Finding("unbalanced_stages", summary, "Move layers out of it.", saving, {"stage_compute_us": stages})
