"""The ways to hold links out: the latest, each source's last, some at random, or as the import had it."""

import logging
from typing import Any, Literal

import numpy as np

from graphmill.ingest.splits import SPLITS, split_in_order
from graphmill.kernels.cpu.jit import Array
from graphmill.settings.gnn import END, OWN_TIME, GnnSettings
from graphmill.sources.edge_lists import TRAIN, EdgePairs, given_split, times_to_split, without_copies
from graphmill.sources.requests import RowRequest
from graphmill.sources.sharding import extreme, total
from graphmill.store import TIME, Graph
from graphmill.store.times import time_columns
from graphmill.support.errors import InputError
from graphmill.tasks.examples.as_of import pair_as_of

Manner = Literal["time", "last", "random"]  # how the held-out links stand to the others
MANNERS = {"given": "as imported", "time": "by time", "last": "by each source's last link", "random": "at random"}

_SLIVER = 0.2  # of a split's usual share

log = logging.getLogger("graphmill")


def divide(graph: Graph, name: str, settings: GnnSettings) -> tuple[Array, dict[str, EdgePairs], Manner]:
    """A mask of the stored edges that train, and the held-out links. No training link gives one of those away."""
    edges, pairs, split = graph.edge_sets[name], EdgePairs.of(graph, name), settings.split
    one_type, manner = edges.source_type == edges.target_type, _manner(graph, name, settings)
    if split == "given":
        trains, held_out = _as_given(graph, name)
        filled = {key for key, some in held_out.items() if some.total()}
        if "test" in filled and "valid" not in filled and settings.evaluate:
            rows, (train, valid, _) = np.flatnonzero(trains), settings.split_fractions
            rows = rows[hold_out(pairs.take(rows), manner, valid / (train + valid), settings.seed, either_way=one_type)]
            taken = total(pairs.ranks, len(rows))
            log.info(f"the split has no validation links, so {taken:,} are taken from training {MANNERS[manner]}")
            trains[rows], held_out = False, {"valid": pairs.take(rows), "test": held_out["test"]}
    elif split == "last":
        if edges.undirected:
            raise InputError(f"--split last: the links of {graph.name} have no direction. Try --split time.")
        times_to_split(graph, pairs)
        codes = np.zeros(len(pairs), np.int8)
        for code in (2, 1):
            rows = np.flatnonzero(codes == TRAIN)
            codes[rows[last_links(pairs.take(rows))]] = code
        trains, held_out = _by_code(pairs, codes)
    else:  # At random, a link's repeats and its reverse would give it away, so they go with it.
        order = times_to_split(graph, pairs) if split == "time" else pairs.hashes(settings.seed, either_way=one_type)
        return *_by_code(pairs, split_in_order(order, settings.split_fractions, pairs.split_sample(order))), manner
    telling = trains & give_away(pairs, not_empty(held_out), either_way=one_type)
    if count := total(pairs.ranks, np.count_nonzero(telling)):
        log.warning(f"training links that would give a held-out one away (left out): {count:,}")
    return trains & ~telling, held_out, manner


def not_empty(held_out: dict[str, EdgePairs]) -> list[EdgePairs]:
    return [pairs for pairs in held_out.values() if pairs.total()]


def hold_out(pairs: EdgePairs, manner: Manner, share: float, seed: int, *, either_way: bool) -> Array:
    """A mask of some more links to hold out. Of each source's last there is one, whatever the `share`."""
    if manner == "last":
        return last_links(pairs)
    order = pairs.columns[TIME] if manner == "time" else pairs.hashes(seed + 1, either_way=either_way)
    return np.asarray(split_in_order(order, (1 - share, share, 0.0), pairs.split_sample(order)) != TRAIN)


def last_links(pairs: EdgePairs) -> Array:
    """A mask of each source's last link, if it has another. Among equal times chance decides, not a file's order."""
    if pairs.shards:  # A source's rank decides.
        request = RowRequest(pairs.shards[0], pairs.ranks, pairs.sources)
        times = {TIME: request.send_back(pairs.columns[TIME])}
        return request.reply(last_links(EdgePairs(request.asked_nodes, request.send_back(pairs.targets), times)))
    order = np.lexsort((pairs.hashes(0, either_way=False), pairs.columns[TIME], pairs.sources))
    mask = np.zeros(len(pairs), bool)
    follows = np.diff(pairs.sources[order], prepend=-1, append=-1) == 0  # [links + 1] of the same source
    mask[order[follows[:-1] & ~follows[1:]]] = True
    return mask


def ends_with_last_links(graph: Graph, name: str) -> bool:
    """Whether the final time holds exactly each source's last link, as where times are positions in a history.

    A split by time then has the same test as `last`, and only `last` has a validation that is like it.
    """
    pairs = EdgePairs.of(graph, name)
    is_alone = len(time_columns(without_copies(graph, name))) == 1
    if pairs.times is None or not is_alone or graph.edge_sets[name].undirected or not pairs.total():
        return False
    final = pairs.times == extreme(pairs.ranks, np.max, pairs.times)
    return not total(pairs.ranks, np.count_nonzero(last_links(pairs) != final))


def fractions_in_time(graph: Graph, name: str, usual: tuple[float, float, float]) -> tuple[float, float, float]:
    """Where times are as coarse as years, the last may be hardly begun. It then tests with those before it."""
    pairs = EdgePairs.of(graph, name)
    times = pairs.split_sample(times_to_split(graph, pairs))
    if (np.bincount(split_in_order(times, usual), minlength=3) >= _SLIVER * len(times) * np.array(usual)).all():
        return usual
    later = np.cumsum(np.unique(times, return_counts=True)[1][::-1]) / len(times)  # the share from each time on
    test = later[later >= _SLIVER * usual[2]][0]
    both = later[later >= min(1, test + _SLIVER * usual[1])][0]
    return (float(1 - both), float(both - test), float(test)) if both <= 0.5 else usual


def link_as_of(graph: Graph, name: str, split: str, given: dict[str, Any]) -> str | None:
    """Only a split in time order lets each link be judged by what came before it."""
    as_of = pair_as_of(graph, name, given)
    if as_of not in (None, END, OWN_TIME):
        raise InputError(f"--as-of {as_of}: links are held out by --split-fractions. Give `end`, or leave it out.")
    if as_of != OWN_TIME or split == "time":
        return as_of
    if split == "given":
        manner, early = _given_order(graph, name)
        if early:
            raise InputError(
                f"{graph.name}: in its split, {early:,} held-out links are earlier than a training link of their "
                "source, so the model would see their future. Give --split time, or --as-of end if their order does "
                "not matter."
            )
        if manner == "time":
            return as_of
        if manner == "last":
            log.info("the split holds out each source's last links, so other sources' later ones are in sight")
    if given.get("as_of"):
        raise InputError(f"--as-of {as_of}: the {split} split is not in time order. Give --split time.")
    return END


def give_away(pairs: EdgePairs, held_out: list[EdgePairs], *, either_way: bool) -> Array:
    """A mask of those that repeat a held-out pair or its reverse, unless they came earlier."""
    if either_way and pairs.shards:  # A reverse lies on the rank of the other end.
        held_out = [*held_out, *(some.turned().routed() for some in held_out)]
    if not sum(map(len, held_out)):
        return np.zeros(len(pairs), bool)
    keys, own = np.concatenate([some.keys(either_way) for some in held_out]), pairs.keys(either_way)
    timed = pairs.times is not None and all(some.times is not None for some in held_out)
    times = np.concatenate([some.columns[TIME] for some in held_out]) if timed else keys
    order = np.lexsort((times, keys))
    first = order[np.searchsorted(keys[order], own).clip(max=len(keys) - 1)]  # the pair's earliest held-out link
    return np.asarray((keys[first] == own) & (pairs.columns[TIME] >= times[first] if timed else True))


def before_their_own(pairs: EdgePairs, held_out: list[EdgePairs], sources: int, *, strict: bool = True) -> Array:
    """A mask of those that are earlier than all the held-out links of their source."""
    later, times = EdgePairs.joined(held_out).gathered(), pairs.columns[TIME]
    later = later.take(np.argsort(later.columns[TIME], kind="stable")[::-1])
    first, has_any = np.zeros(sources, later.columns[TIME].dtype), np.zeros(sources, bool)
    first[later.sources], has_any[later.sources] = later.columns[TIME], True
    return np.asarray(~has_any[pairs.sources] | (np.less if strict else np.less_equal)(times, first[pairs.sources]))


def _manner(graph: Graph, name: str, settings: GnnSettings) -> Manner:
    if settings.split != "given":
        return settings.split or "random"
    if settings.as_of == OWN_TIME:
        return "time"
    return "random" if _given_order(graph, name)[0] == "random" else "last"


def _given_order(graph: Graph, name: str) -> tuple[Manner, int]:
    """And how many held-out links are earlier than a training link of their source, if that decides it."""
    trains, held_out = _as_given(graph, name)
    train, later = EdgePairs.of(graph, name).take(np.flatnonzero(trains)), not_empty(held_out)
    if train.times is None or not (train.total() and later) or any(pairs.times is None for pairs in later):
        return "random", 0
    ranks, held = train.ranks, EdgePairs.joined(later)
    if extreme(ranks, np.max, train.times) <= (first := extreme(ranks, np.min, held.columns[TIME])):
        return "time", 0
    edges = graph.edge_sets[name]
    train, held, last = train.at_sources(), held.at_sources(), np.full(graph.node_sets[edges.source_type].count, first)
    np.maximum.at(last, train.sources, train.columns[TIME])
    early = total(ranks, np.count_nonzero(held.columns[TIME] < last[held.sources]))
    # An undirected link stands both ways round.
    return ("random", int(early)) if early > edges.undirected * held.total() // 2 else ("last", 0)


def _as_given(graph: Graph, name: str) -> tuple[Array, dict[str, EdgePairs]]:
    edges, pairs = graph.edge_sets[name], EdgePairs.of(graph, name)
    if edges.held_out:
        return np.ones(len(pairs), bool), {
            key: EdgePairs.listed(held, pairs.shards) for key, held in edges.held_out.items()
        }
    return _by_code(pairs, given_split(graph, name))


def _by_code(pairs: EdgePairs, codes: Array) -> tuple[Array, dict[str, EdgePairs]]:
    held_out = {key: pairs.take(np.flatnonzero(codes == code)) for code, key in enumerate(SPLITS) if code != TRAIN}
    return codes == TRAIN, held_out
