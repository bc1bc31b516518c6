"""Each model's embeddings as dots."""

from __future__ import annotations

from collections import Counter

from graphmill.pages.blocks import COLOURS, Html, LegendKey, figures, legend, quiet
from graphmill.pages.charts import scatter
from graphmill.report.experiment import EmbeddingMap
from graphmill.report.sections.common import Shown, keys_for

_LONGEST = 80  # characters of a name


def maps(experiments: Shown) -> Html:
    found = {key.name: experiment.map for key, experiment in experiments.items() if experiment.map}
    counts: dict[str, Counter[str]] = {}  # A group has one colour in all the maps.
    for one in found.values():
        counts.setdefault(one.coloured_by, Counter()).update(one.groups or ())
    keys = {by: keys_for(name for name, _ in counted.most_common(COLOURS)) for by, counted in counts.items()}
    drawn = {
        f"{name}: {one.what}" + f", by {one.coloured_by}" * bool(one.groups): _map(one, keys[one.coloured_by])
        for name, one in found.items()
    }
    note = "Dots that lie together have like embeddings; the distance between clusters means little (t-SNE)."
    note += " A ringed dot is classified wrongly." * any(any(one.mistaken_for or ()) for one in found.values())
    return quiet(f"{note} Point at a dot for its id.") + figures(drawn) if found else ""


def _in_order(key: LegendKey) -> tuple[int, str]:
    """2-3 comes before 16-31."""
    return len(key.name) * key.name[:1].isdigit(), key.name


def _map(one: EmbeddingMap, keys: dict[str, LegendKey]) -> Html:
    rest, blanks = LegendKey("the others", "rest"), [None] * len(one.ids)
    used, dots = set(), []
    for at, (name, group, wrong) in enumerate(
        zip(one.ids, one.groups or blanks, one.mistaken_for or blanks, strict=True)
    ):
        used.add(key := LegendKey("", "c0") if group is None else keys.get(group, rest))
        told = name[:_LONGEST] + (f": {group[:_LONGEST]}" if group else "")
        told += "" if wrong is None else f", taken for {wrong[:_LONGEST]}"
        dots.append((key is not rest, at, key.css + " wrong" * (wrong is not None), told))
    _, order, classes, words = zip(*sorted(dots), strict=True)  # the grey ones underneath
    shown = [
        key._replace(name=key.name[:_LONGEST]) for key in [*sorted(keys.values(), key=_in_order), rest] if key in used
    ]
    return scatter(one.what, one.places[list(order)], classes, words) + legend(shown)
