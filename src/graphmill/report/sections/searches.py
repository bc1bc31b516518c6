"""What a run of `graphmill train` tried, and what it rests on."""

from __future__ import annotations

from collections.abc import Callable
from html import escape
from typing import Any

from graphmill.pages.blocks import Html, LegendKey, Meter, beside, figures, legend, paragraph, quiet, table
from graphmill.pages.charts import intervals, lines
from graphmill.report.experiment import Curve, SearchFindings
from graphmill.report.sections.common import Shown, keys_for, line
from graphmill.training.auto.summary import format_figure, format_interval, trial_note

_IDEAL = LegendKey("the diagonal", "rest")


def _for_each(section: Callable[[SearchFindings, LegendKey], Html]) -> Callable[[Shown], Html]:
    """Each run has its own trials and features, so they follow one another."""

    def of_all(experiments: Shown) -> Html:
        parts = {key.name: section(one.search, key) for key, one in experiments.items() if one.search}
        return "".join(
            f"<h3>{escape(name)}</h3>" * (len(experiments) > 1) + part for name, part in parts.items() if part
        )

    return of_all


@_for_each
def tried(found: SearchFindings, key: LegendKey) -> Html:
    if not (results := found.results):
        return ""
    figure, rows, drawn = f"valid_{results['metric']}", [], {}
    for one in results["tried"]:
        name, seconds = one["model"], f"{one['seconds']:.1f}" if "seconds" in one else ""
        rows.append(
            [name, format_figure(one[figure]), format_interval(one["interval"]), seconds, trial_note(results, one)]
        )
        if (value := one[figure]) is not None:
            drawn[LegendKey(name, key.css if name == results["model"] else "rest")] = (
                value,
                *(one["interval"] or [value] * 2),
            )
    axis = f"valid {results['metric']}"
    listed = table([["Model", axis, "95% interval", "Seconds", ""], *rows])
    refitted = f"Then fitted again, with the validation examples: {', '.join(results['refitted'])}."
    counts = ", ".join(f"{count:,} {name}" for name, count in results["examples"].items())
    if "rules" in results:
        sizes = f"Triples: {counts}. Path rules: {results['rules']:,}."
    else:
        sizes = f"Examples: {counts}. Graph features: {results['features']:,}."
    return quiet(sizes) + beside(listed, intervals(axis, drawn)) + quiet(refitted) * bool(results["refitted"])


@_for_each
def curves(found: SearchFindings, key: LegendKey) -> Html:
    charts = figures({title: _chart(title, curve, key) for title, curve in found.curves.items()})
    return charts and quiet(f"On the {found.split} split. A model that is calibrated lies on the diagonal.") + charts


def _chart(title: str, curve: Curve, key: LegendKey) -> Html:
    keys = keys_for(curve.lines) if len(curve.lines) > 1 else {name: key._replace(name=name) for name in curve.lines}
    drawn = [
        line(keys[name], curve.x, y, [] if curve.ringed is None else [curve.ringed]) for name, y in curve.lines.items()
    ]
    ideal = [line(_IDEAL, curve.x[[0, -1]], curve.x[[0, -1]])] * curve.diagonal
    return lines(title, curve.axis, [*ideal, *drawn]) + legend(keys.values()) * (len(keys) > 1)


@_for_each
def what_matters(found: SearchFindings, key: LegendKey) -> Html:
    if found.rules:
        rules = [[one["rule"], f"{one['confidence']:.3f}", f"{one['support']:,}"] for one in found.rules]
        return table([["Rule", "Confidence", "Support"], *rules])
    if not (told := found.explanation):
        return ""
    if not told["columns"]:
        return quiet("The model gives every example the same answer.")
    most = told["columns"][0]["share"]
    columns: list[list[Any]] = [
        [one["column"], f"{one['effect']:.3f}", f"{one['share']:.0%}", Meter(one["share"] / most, key.css)]
        for one in told["columns"]
    ]
    features = [[one["feature"], f"{one['effect']:.3f}", one["direction"]] for one in told["features"]]
    tables = {"By column": table([["Column", "Effect", "Share", ""], *columns])}
    tables |= {"By feature of the trees": table([["Feature", "Effect", "The answer"], *features])} if features else {}
    return quiet(f"The mean effect on {told['effect_on']}, over {told['examples']:,} examples.") + figures(tables)


@_for_each
def left_out(found: SearchFindings, key: LegendKey) -> Html:
    listed = (
        paragraph(f"{name}.{column} {why}, so it would tell the future.")
        for name, own in found.left_out.items()
        for column, why in own.items()
    )
    content = "".join(listed)
    return content and content + quiet("`train --keep-column TABLE.COLUMN` keeps one.")
