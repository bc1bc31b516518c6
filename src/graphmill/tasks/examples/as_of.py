"""When the labels hold: at each example's own time, at that in another column, at one time, or after all the data."""

import logging
import re
from typing import Any

import numpy as np

from graphmill.ingest.dates import AS_OF, DATE_PREFIX, TIME_COLUMNS, parse_moment
from graphmill.ingest.encoding import dense_piece, store_encodings
from graphmill.ingest.fields import Number
from graphmill.ingest.splits import BY_TIME
from graphmill.kernels.cpu.jit import Array
from graphmill.settings.gnn import END, MEAN_MODELS, OWN_TIME, GnnSettings
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.sharding import anywhere, by_node, ranks_of, whole_column
from graphmill.sources.times import graph_until
from graphmill.store import FEATURES, TIME, Graph
from graphmill.store.database import VALUES, database_of
from graphmill.store.times import check_comparable, time_columns, times_of
from graphmill.support.errors import InputError, suggest

_ASK = (
    "Say when the labels hold: --as-of COLUMN for a column of the nodes, --as-of TIME for one time, or --as-of end if "
    "they tell how things stand after all the edges."
)
_EXACT_IN_FLOAT32 = 1 << 21

log = logging.getLogger("graphmill")


def is_column(as_of: str | None) -> bool:
    """Whether each example has a time of its own."""
    return as_of not in (None, END) and not re.match(r"[-+.]*\d", str(as_of))


def fixed_time(graph: Graph, as_of: str | None) -> Any:
    """The one time that `as_of` names, if it does."""
    if as_of is None or as_of == END or is_column(as_of):
        return None
    if (time := parse_moment(as_of)) is None:
        raise InputError(f"--as-of {as_of}: is neither a number nor a date. Write a date as 2024-12-31T18:00.")
    check_comparable(graph, time)
    return time


def known_graph(graph: Graph, settings: GnnSettings) -> Graph:
    """Where the labels hold at one time, what was there by then."""
    time = fixed_time(graph, settings.as_of)
    return graph if time is None else graph_until(graph, time)


def own_name(graph: Graph, kind: str, as_of: str) -> str:
    """The nodes' own time has one name here, whatever its column was called."""
    text, own = as_of.strip(), graph._report.get(TIME_COLUMNS, {}).get(kind, {}).get(TIME, TIME)
    return {END: END, OWN_TIME: OWN_TIME}.get(text.casefold(), OWN_TIME if text.casefold() == own.casefold() else text)


def example_times(graph: Graph, kind: str, as_of: str) -> Array:
    """[nodes], for an `as_of` that is a column. NaN or NaT stands where a node has no time."""
    columns, called = graph.node_sets[kind].columns, graph._report.get(TIME_COLUMNS, {}).get(kind, {})
    names = {
        key.removeprefix(DATE_PREFIX): key for key in columns if key in (TIME, AS_OF) or key.startswith(DATE_PREFIX)
    }
    if table := database_of(graph).get(kind):
        names |= {name: VALUES + name for name, held in table.columns.items() if held in ("date", "number")}
    names |= {name: key for key, name in called.items() if key in columns}
    key = {name.casefold(): key for name, key in names.items()}.get(as_of.casefold())
    times = _from_features(graph, kind, as_of) if key is None else whole_column(graph, kind, key)
    if times is None:
        raise InputError(
            f"{graph.name}: its nodes have no column of times {as_of!r}. {suggest(as_of, [*names, END])} "
            f"For another column, import it again with --as-of {as_of}."
        )
    check_comparable(graph, times)
    return times


def _from_features(graph: Graph, kind: str, name: str) -> Array | None:
    """Import takes a column of days or years for a feature. Whole numbers that small come back exactly."""
    encoding, table = store_encodings(graph).nodes.get(kind), graph.node_sets[kind].columns.get(FEATURES)
    for start, field in encoding.places() if encoding else ():
        if isinstance(field, Number) and field.name.casefold() == name.casefold():
            firsts = range(0, max(1, len(table)), 1 << 14)  # type: ignore[arg-type]
            rows = np.concatenate([dense_piece(table, at, 1 << 14)[:, start : start + field.width] for at in firsts])  # type: ignore[arg-type]
            values = rows[:, 0].astype(np.float64) * field.spread + field.centre
            values[rows[:, 1:].any(1)] = np.nan
            values = by_node(graph, kind, values)[:]
            if not (np.abs(values) > _EXACT_IN_FLOAT32).any() and not (np.abs(values - values.round()) > 0.01).any():
                return np.asarray(values.round())
    return None


def has_times(graph: Graph) -> bool:
    return bool(time_columns(graph))


def node_as_of(graph: Graph, kind: str, given: dict[str, Any]) -> str | None:
    """As the user or the import said; else the nodes' own time; else the end, unless something hints at another."""
    columns = graph.node_sets[kind].columns
    imported = graph._report.get(TIME_COLUMNS, {}).get(kind, {}).get(AS_OF, AS_OF) if AS_OF in columns else None
    named = given.get("as_of") or imported or graph._report.get(AS_OF)
    if not has_times(graph):
        if given.get("as_of") not in (None, END):
            raise InputError(f"{graph.name}: has no times, which --as-of needs. Import it again with --time.")
        return given.get("as_of")
    if not named and TIME not in columns:
        if given.get("temporal") or graph._report.get("split") == BY_TIME:
            why = "--temporal has no time to stop at" if given.get("temporal") else "they are split by their first edge"
            raise InputError(f"{graph.name}: the labelled nodes have no times of their own, so {why}. {_ASK}")
        log.info("the labelled nodes have no times, so their labels hold after all the edges (see --as-of)")
        return END
    as_of = own_name(graph, kind, named) if named else OWN_TIME
    if as_of != END and given.get("model") in MEAN_MODELS:
        raise InputError(
            f"{graph.name}: has times, and {given['model']} cannot keep later edges from an example. Use --model sage, "
            "or give --as-of end if the labels tell how things stand after all the edges."
        )
    if is_column(as_of):
        _check_times(graph, kind, example_times(graph, kind, as_of), asked=bool(named))
        log.info(f"a node sees only what came before its {as_of!r}" + " (see --as-of)" * (not named))
    return as_of


def pair_as_of(graph: Graph, name: str, given: dict[str, Any]) -> str | None:
    """For edges and links: as the user or the import said; else each one's own time; else the end."""
    named, timed = given.get("as_of") or graph._report.get(AS_OF), times_of(graph.edge_sets[name]) is not None
    as_of = own_name(graph, "", named) if named else OWN_TIME if timed else END if has_times(graph) else None
    if as_of not in (None, END) and not (timed if is_column(as_of) else has_times(graph)):
        raise InputError(f"{graph.name}: the edges {name!r} have no times, which --as-of needs. Import it with --time.")
    if is_column(as_of) and as_of != OWN_TIME:
        raise InputError(f"--as-of {as_of}: an edge holds at its own time. Give `time` for that, one TIME, or `end`.")
    return as_of


def _check_times(graph: Graph, kind: str, times: Array, *, asked: bool) -> None:
    examples = np.concatenate([np.empty(0, np.int64), *graph.node_sets[kind].splits.values()])
    if missing := np.count_nonzero(times[examples] != times[examples]):
        raise InputError(
            f"{graph.name}: {missing:,} of the {len(examples):,} labelled nodes have no time, so what they may see is "
            "not known. Fill those times in, blank those labels, or give --as-of end."
        )
    if asked:
        return
    linked, with_past, hears, hears_in_time = (int(mask[examples].sum()) for mask in _have_edges(graph, kind, times))
    if 2 * with_past < linked:
        raise InputError(
            f"{graph.name}: {linked - with_past:,} of the {len(examples):,} labelled nodes have no edge before their "
            "own time, as when that is the day of signing up. Only later edges would tell of them, and those may give "
            f"the label away. {_ASK} --as-of time goes on as it is."
        )
    if 10 * hears_in_time < hears:
        raise InputError(
            f"{graph.name}: only {hears_in_time:,} of the {len(examples):,} labelled nodes have an edge from a node "
            "that is dated before them. If their times are those of the labels, import them with --as-of COLUMN in "
            "place of the time. If edges point to earlier nodes, as citations do, import it with --undirected. "
            "--as-of time goes on as it is, and --as-of end sees everything."
        )


def _have_edges(graph: Graph, kind: str, times: Array) -> Array:
    """Masks of nodes: with an edge either way; with an earlier one; with one into it; with one that it sees."""
    masks = np.zeros((4, len(times)), bool)
    for name, edges in graph.edge_sets.items():
        pairs, ends = EdgePairs.of(graph, name), (edges.source_type, edges.target_type)
        for side, (other, own) in (pairs, ends), (pairs.turned(), ends[::-1]):
            if own != kind:
                continue
            theirs, ours, every = times_of(graph.node_sets[other]), times[side.targets], np.ones(len(side), bool)
            from_earlier = every if theirs is None else ~(theirs[side.sources] >= ours)
            earlier = from_earlier if side.times is None else side.times < ours
            chosen = (every, earlier, every, earlier & from_earlier) if side is pairs else (every, earlier)
            for mask, some in zip(masks, chosen, strict=False):
                mask[side.targets[some]] = True
    return anywhere(ranks_of(graph), masks)
