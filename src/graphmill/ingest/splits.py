"""Train, validation and test nodes: as given, at random, or by time."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphmill.ingest.edges import EDGE_SPLIT, check_node_count
from graphmill.ingest.options import Options
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.kernels.cpu.random import derive_key
from graphmill.store import TIME, EdgeSet
from graphmill.support.errors import InputError, suggest

SPLITS = ("train", "valid", "test")
RANDOM, BY_TIME = "random", "time"  # The values of --split that name no column.
NO_SPLIT = -1
EDGE_FRACTIONS, LINK_FRACTIONS = (0.8, 0.1, 0.1), (0.85, 0.05, 0.1)  # Training's defaults: labelled edges, and links.
SPLIT_OF_EDGES = "split_of_edges"  # In a store's report: the settings by which training is to split its edges.

_SPLITTING = -4  # Stands where a hop's number would, so that the split has a stream of its own.
_SAMPLE_EDGES = 1 << 22

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("valid", "val", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}


@dataclass(frozen=True)
class GivenSplits:
    codes: Array  # int8 [nodes]: a position in SPLITS, or NO_SPLIT
    named: frozenset[int]  # the splits that the user gave, even if empty
    where: str


def splits_from_arrays(arrays: Mapping[str, Array], num_nodes: int, where: str) -> GivenSplits:
    """Each array lists node numbers or is a mask."""
    check_node_count(num_nodes, where)
    codes = np.full(num_nodes, NO_SPLIT, np.int8)
    named = set()
    for name, array in arrays.items():
        code = SPLIT_WORDS.get(str(name).casefold())
        if code is None:
            raise InputError(f"{where}: {name!r} is not a split. {suggest(str(name), SPLITS)}")
        nodes = _members(array, num_nodes, f"{where}, split {name!r}")
        taken = nodes[(codes[nodes] != NO_SPLIT) & (codes[nodes] != code)]
        if len(taken):
            raise InputError(
                f"{where}: node {taken[0]} is in both {SPLITS[codes[taken[0]]]!r} and {name!r}, which would "
                "flatter the results. Put each node in one split."
            )
        codes[nodes] = code
        named.add(code)
    return GivenSplits(codes, frozenset(named), where)


def build_splits(
    given: GivenSplits | None, labelled: Array | None, times: Array | None, options: Options, workspace: Workspace
) -> dict[str, Array]:
    """`labelled` is a mask, or None in a graph without labels. In `times`, NaN and NaT mean not known."""
    if given is not None:
        workspace.report["split"] = "given"
        return _as_given(given, labelled, workspace)
    if labelled is None:
        return {}
    by_time = options.split == BY_TIME or (times is not None and options.split != RANDOM)
    if by_time and times is None:
        raise InputError("--split time: the nodes have no times. Name a column of times with --time.")
    nodes = np.flatnonzero(labelled)
    if times is not None and by_time:
        timed = times[nodes] == times[nodes]
        workspace.count("nodes_without_time", len(nodes) - timed.sum(), "labelled nodes without a time (in no split)")
        nodes = nodes[timed]
        parts = split_by_time(nodes, times[nodes], options.split_fractions)
    else:
        order = np.argsort(np.random.PCG64(options.seed).random_raw(len(nodes)), kind="stable")
        parts = np.split(nodes[order], split_cuts(len(nodes), options.split_fractions))
    workspace.report["split"] = BY_TIME if by_time else RANDOM
    shares = "/".join(f"{100 * fraction:g}" for fraction in options.split_fractions)
    manner = "by time, earliest first" if by_time else f"at random, with seed {options.seed}"
    preface = "no split was given, so " if options.split is None else ""
    log.info(f"{preface}the {len(nodes):,} labelled nodes are split {shares} {manner}")
    return _without_empty(parts)


def _members(array: Array, num_nodes: int, where: str) -> Array:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or (array.dtype.kind not in "biu" and len(array)):
        raise InputError(f"{where}: is {array.dtype} of shape {array.shape}. Give node numbers, or a boolean mask.")
    if array.dtype.kind == "b" or (len(array) == num_nodes > 2 and array.min() >= 0 and array.max() <= 1):
        if len(array) != num_nodes:
            raise InputError(f"{where}: is a mask of {len(array):,} for {num_nodes:,} nodes. Give one value a node.")
        return np.flatnonzero(array)
    outside = (array < 0) | (array >= num_nodes)
    if outside.any():
        row = int(np.argmax(outside))
        raise InputError(
            f"{where}, row {row} (counted from 0): {array[row]} is not a node. Nodes are 0 to {num_nodes - 1}."
        )
    return array.astype(np.int64, copy=False)


def _as_given(given: GivenSplits, labelled: Array | None, workspace: Workspace) -> dict[str, Array]:
    codes = given.codes
    if labelled is not None:
        dropped = np.count_nonzero((codes != NO_SPLIT) & ~labelled)
        workspace.count("unlabelled_in_splits", dropped, "nodes left out of their split for lack of a label")
        codes = np.where(labelled, codes, NO_SPLIT)
    parts = [np.flatnonzero(codes == code) for code in range(len(SPLITS))]
    for code in sorted(given.named | {0}):
        if not len(parts[code]):
            cause = "none of its nodes has a label" if (given.codes == code).any() else "no node is in it"
            raise InputError(
                f"{given.where}: the {SPLITS[code]} split is empty: {cause}. "
                "Put labelled nodes in it, or ask for --split random."
            )
    return _without_empty(parts)


def split_cuts(size: int, fractions: tuple[float, float, float]) -> list[int]:
    """Where train and validation end. While there are nodes enough, no split that was asked for is empty."""
    valid, test = (max(round(size * fraction), 1) if fraction and size >= 3 else 0 for fraction in fractions[1:])
    train = max(size - valid - test, 1)
    return [train, max(size - test, train)]


def split_by_time(nodes: Array, times: Array, fractions: tuple[float, float, float]) -> list[Array]:
    """Nodes of the same time stay together, so each cut moves to the nearest change of time."""
    order = np.argsort(times, kind="stable")
    changes = np.flatnonzero(times[order][1:] != times[order][:-1]) + 1
    later = [fraction > 0 for fraction in fractions[1:]]
    if len(changes) < sum(later) or not len(nodes):
        raise InputError(
            "--time: the labelled nodes have too few different times, so a split by time would be empty. "
            "Use --split random, or give a split column."
        )
    wanted = split_cuts(len(nodes), fractions)

    def nearest(choices: Array, cut: int) -> int:
        return int(choices[np.argmin(np.abs(choices - cut))])

    train = nearest(changes[:-1] if all(later) else changes, wanted[0]) if any(later) else len(nodes)
    valid = nearest(changes[changes > train], wanted[1]) if all(later) else len(nodes) if later[0] else train
    return np.split(nodes[order], [train, valid])


def scramble(numbers: Array, seed: int) -> Array:
    """32 random bits for each, by SplitMix64's finaliser."""
    bits = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + derive_key(seed, 0, _SPLITTING)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits >> np.uint64(32), np.uint32)


def split_in_order(values: Array, fractions: tuple[float, float, float], sample: Array | None = None) -> Array:
    """int8 codes. The lowest values train, and equal values stay together. If `values` are only some of those that are
    split, `sample` is the `split_sample` of all."""
    ordered, codes = np.sort(split_sample(values) if sample is None else sample), np.zeros(len(values), np.int8)
    changes = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    later = [(code, cut) for code, cut in enumerate(split_cuts(len(ordered), fractions), 1) if fractions[code]]
    for at, (code, cut) in enumerate(later):
        choices = changes[: max(0, len(changes) - (len(later) - 1 - at))]  # Each later split keeps a value.
        if len(choices):
            chosen = choices[np.argmin(np.abs(choices - cut))]
            codes[values >= ordered[chosen]], changes = code, changes[changes > chosen]
    return codes


def split_sample(values: Array) -> Array:
    """Enough of them to place the cuts."""
    return values[:: max(1, len(values) // _SAMPLE_EDGES)]


def has_three_values(values: Array) -> bool:
    """One for each split."""
    return bool(len(values) and ((values > values.min()) & (values < values.max())).any())


def usual_split(edges: EdgeSet) -> str:
    """As the import gave it; else by time, where there are times enough; else at random."""
    if EDGE_SPLIT in edges.columns or edges.held_out:
        return "given"
    times = edges.columns.get(TIME)
    timed = isinstance(times, np.ndarray) and times.ndim == 1 and has_three_values(split_sample(times))
    return BY_TIME if timed else RANDOM


def _without_empty(parts: list[Array]) -> dict[str, Array]:
    splits = {name: np.sort(part).astype(np.int32) for name, part in zip(SPLITS, parts, strict=True) if len(part)}
    for name in SPLITS:
        if name not in splits:
            log.warning(f"there is no {name} split")
    return splits
