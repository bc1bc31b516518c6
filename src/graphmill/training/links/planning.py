"""From a store and flags to the split, and to what is counted and tried. It reads no clock, so a job repeats."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from graphmill.features.planning import sample_of
from graphmill.features.tables import Tables
from graphmill.features.tracking import counting_columns, future_columns, latest_columns
from graphmill.ingest.recoding import without_columns
from graphmill.ingest.splits import SPLIT_OF_EDGES
from graphmill.kernels.cpu.jit import Array
from graphmill.retrieval.content import plan_columns
from graphmill.retrieval.neighbors import float_times
from graphmill.retrieval.plan import Hop, SignalPlan, plan_paths
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.ranks.first_rank import decided
from graphmill.settings.auto import AutoSettings
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.edge_lists import EdgePairs, choose_edge_type, usual_split_of
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.sources.sharding import ALONE, gathered
from graphmill.sources.times import nodes_before
from graphmill.store import TIME, WEIGHT, Graph
from graphmill.store.database import database_of
from graphmill.support.errors import InputError
from graphmill.support.memory import machine_memory
from graphmill.tasks.examples.link_splits import MANNERS, ends_with_last_links, fractions_in_time, link_as_of
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.examples.table_links import table_links, with_table_links

NETWORK_SHARE = 0.25  # of the budget
MAX_FOLDS, MAX_ROUNDS, CANDIDATES = 12, 600, 120

# Seconds on two cores: to count on a link, and for each singular vector; to invert; to rank for a source.
_LINK_SECONDS, _RANK_SECONDS, _EASE_SECONDS, _SOURCE_SECONDS = 2.5e-6, 1.5e-8, 2e-11, 6e-4
_COUNTING_SHARE, _EASE_SHARE, _RANKING_SHARE = 0.2, 0.08, 0.12
_QUERIES_A_SECOND, _WANTED_QUERIES = 170, 60_000  # that the ranker learns from
_LEAST_SOURCES = 2000

log = logging.getLogger("graphmill")


class Sizes(Struct):
    folds: int  # earlier splits of the training links
    queries: int  # of each of them
    ranked: dict[str, int]  # sources, by split
    rounds: int


@dataclass(frozen=True)
class LinkProblem:
    graph: Graph
    settings: GnnSettings  # of the split, as `gnn train` takes them
    links: LinkExamples
    tables: Tables
    plan: SignalPlan
    sizes: Sizes
    left_out: dict[str, dict[str, str]]  # by node type and column: why


def link_problem(
    graph: Graph, flags: AutoSettings, seconds: float, memory: int | None, ranks: Ranks = ALONE
) -> LinkProblem:
    """Every rank gets the same: where machines may differ, the first decides."""
    settings = split_settings(graph := with_table_links(graph, flags.table, flags.over), flags)
    links = LinkExamples.split(graph, str(settings.edge_type), settings)
    if not ((count := links.train.total()) and links.sizes().get("valid")):
        raise InputError(
            f"{graph.name}: a split {MANNERS[str(settings.split)]} leaves no links to "
            f"{'validate' if count else 'train'} on. Import more, or try --split random."
        )
    settings = replace(settings, repeats=links.usually_repeat(settings) if flags.repeats is None else flags.repeats)
    links.announce(settings)
    tables, edges = Tables(graph, memory, ranks), links.edges
    left_out = _telling_columns(tables, links, flags.keep_columns)
    ends = edges.source_type, edges.target_type
    columns = [plan_columns(tables[kind], seen_nodes(links, kind), left_out.get(kind, ())) for kind in ends]
    sizes, neighbors, rank, ease = _sizes(links, seconds, ranks.broadcast_json(memory or machine_memory() // 2))
    plan = SignalPlan(
        Hop(links.name, "forward", *ends),
        edges.undirected,
        links.manner,
        bool(settings.repeats),
        WEIGHT in links.train.columns,
        max(1, count // 17),
        columns[0],
        columns[1],
        neighbors,
        rank,
    )
    plan.paths = plan_paths(graph, plan, ease=ease)
    graph = without_columns(graph, {kind: [*names] for kind, names in left_out.items()})  # for the networks
    return LinkProblem(graph, settings, dataclasses.replace(links, whole=graph), tables, plan, sizes, left_out)


def split_settings(graph: Graph, flags: AutoSettings) -> GnnSettings:
    if database_of(graph) and not (flags.table or flags.over):
        raise InputError(
            f"{graph.name}: is a database. Say whose links which table holds, as in --for customers --over orders."
        )
    name = (
        table_links(graph, flags.table, flags.over).name
        if flags.over
        else choose_edge_type(graph, flags.table, flag="--for")
    )
    values: dict[str, Any] = dict(graph._report.get(SPLIT_OF_EDGES, {}))
    values |= {key: value for key in ("split", "split_fractions", "top_k") if (value := getattr(flags, key))}
    if "split" not in values:
        values["split"] = usual_split_of(graph, name)
        if values["split"] == "time" and "split_fractions" not in values and ends_with_last_links(graph, name):
            log.info("the final time holds just each source's last link, so validation takes the link before that")
            values["split"] = "last"
    if values["split"] == "time" and "split_fractions" not in values:
        values["split_fractions"] = fractions_in_time(graph, name, GnnSettings().split_fractions)
    values["as_of"] = link_as_of(graph, name, values["split"], {"as_of": flags.as_of})
    if "split_fractions" in values:
        values["split_fractions"] = tuple(values["split_fractions"])
    return GnnSettings(task="link", edge_type=name, seed=flags.seed, **values)


def tree_settings(queries: int, seed: int) -> dict[str, Any]:
    """LightGBM's. Few examples get small trees and short steps."""
    few = queries < 5000
    shape = {"learning_rate": 0.05 if few else 0.1, "num_leaves": 15 if few else 31, "max_bin": 63}
    bounds = {"min_data_in_leaf": 50, "min_sum_hessian_in_leaf": 2, "lambda_l2": 10, "feature_fraction": 0.5}
    return shape | bounds | {"seed": seed}


def seen_nodes(links: LinkExamples, kind: str) -> Array:
    """Those that are there when training ends."""
    return np.flatnonzero(nodes_before(links.whole.node_sets[kind], links.cutoff, strict=True))


def _telling_columns(tables: Tables, links: LinkExamples, kept: list[str]) -> dict[str, dict[str, str]]:
    """A column that sums up all of a node's links tells of the held-out ones."""
    edges, train, found = links.edges, links.train.of_all_ranks(), dict[str, dict[str, str]]()
    if train.times is not None:
        some = train.take(sample_of(len(train), 4000))
        examples = ExampleRows(some.sources, float_times(some.columns[TIME]))
        found = decided(tables.ranks, partial(future_columns, tables, Subject("node", edges.source_type), examples))
    found = {kind: found.get(kind, {}) for kind in (edges.source_type, edges.target_type)}
    for kind, reasons in found.items():
        judges = [partial(counting_columns, tables[kind], links.whole_degrees(kind), links.name)]
        if kind == edges.source_type:
            judges.append(partial(latest_columns, tables[kind], tables[edges.target_type], *_last_two(links)))
        for judge in judges:
            reasons |= decided(tables.ranks, judge) | reasons
        for name in [*reasons]:
            if f"{kind}.{name}" in kept:
                del reasons[name]
            else:
                log.warning(f"{kind}.{name} is left out: it {reasons[name]}. --keep-column {kind}.{name} keeps it.")
    return {kind: reasons for kind, reasons in found.items() if reasons}


def _last_two(links: LinkExamples) -> tuple[Array, Array, Array]:
    """The sources with several dated links, in any split, with the targets of their last and of the one before."""
    every = EdgePairs.joined([links.train, *links.held_out.values()])
    if every.times is None:
        return every.sources[:0], every.targets[:0], every.targets[:0]
    every = every.at_sources()
    every = every.take(np.lexsort((every.targets, every.columns[TIME], every.sources)))
    follows = np.diff(every.sources, prepend=-1, append=-1) == 0
    last = np.flatnonzero(follows[:-1] & ~follows[1:])
    found = gathered(every.ranks, np.column_stack([every.sources[last], every.targets[last], every.targets[last - 1]]))
    sources, lasts, before = found[np.argsort(found[:, 0])].T
    return sources, lasts, before


def _sizes(links: LinkExamples, seconds: float, memory: int) -> tuple[Sizes, int, int, bool]:
    """With the neighbours that a step keeps, the filter's rank, and whether EASE is fitted."""
    count = links.train.total() * (1 + (links.one_type and not links.edges.undirected))
    (sources, targets), asked = links.linked(links.train), links.linked(links.held_out["valid"])[0]
    wanted = int(np.clip(seconds * _QUERIES_A_SECOND, _LEAST_SOURCES, 5 * _WANTED_QUERIES))
    # Four snapshots are the least: one to learn from, validation, the test, and all the links.
    each = seconds * _COUNTING_SHARE / 4
    affordable = (each - count * _LINK_SECONDS) / ((count + 30 * targets) * _RANK_SECONDS)
    rank = int(min(256, min(sources, targets) // 6, max(32, affordable), memory // (64 * (sources + targets)))) // 8 * 8
    cost = count * _LINK_SECONDS + rank * (count + 30 * targets) * _RANK_SECONDS + 0.2
    folds = int(np.clip(min(-(-min(wanted, _WANTED_QUERIES) // asked), 4 * each / cost - 3), 1, MAX_FOLDS))
    inverting = targets**3 * _EASE_SECONDS
    ease = 4 * inverting <= seconds * _EASE_SHARE and 16 * targets**2 <= memory
    folds = int(np.clip(seconds * _EASE_SHARE / inverting - 3, 1, folds)) if ease else folds
    neighbors = int(np.clip(memory // (400 * targets), 16, 192))
    most = max(_LEAST_SOURCES, int(seconds * _RANKING_SHARE / _SOURCE_SECONDS))
    rounds = int(min(max(seconds * 2, 50), MAX_ROUNDS))
    return Sizes(folds, -(-wanted // folds), {"valid": most // 5, "test": most * 4 // 5}, rounds), neighbors, rank, ease
