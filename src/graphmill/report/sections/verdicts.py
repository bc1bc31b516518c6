"""The head of the page: whether each model is good, and better than what."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from string import ascii_uppercase
from typing import Literal

from graphmill.pages.blocks import Html, LegendKey, beside, card, paragraph, quiet, table
from graphmill.pages.charts import intervals
from graphmill.report.experiment import Experiment, Outcome
from graphmill.report.sections.common import Shown, cell, union
from graphmill.report.streams import MAIN_METRICS
from graphmill.settings.auto import LOWER_IS_BETTER
from graphmill.training.auto.summary import format_figure, format_interval, verdict

_MOST_METRICS = 5
_BASELINES = {
    "constant": "the same answer for all",
    "trees_without_graph": "trees without the graph",
    "most_popular": "the most popular",
    "most_recent": "the latest links again",
    "recently_popular": "the lately popular",
    "item_neighbors": "item-to-item neighbours",
    "frequency": "a relation's commonest answers",
    "recurrence": "earlier answers again",
}
_SCALES = {
    "auc": "An auc of 0.5 is chance, and 1 is perfect.",
    "accuracy": "Accuracy is the share of right answers.",
    "mrr": "The mrr is the mean of 1 / rank of the right answer: 1 if it is always first, 0.1 if it is always tenth.",
    "ndcg": "An ndcg of 1 has all the right answers at the top of each list.",
    "rmse": "The rmse is a typical error, in the label's unit. Lower is better.",
    "mae": "The mae is the mean error, in the label's unit. Lower is better.",
}


def verdicts(experiments: Shown) -> Html:
    runs = [*experiments.values()]
    warning = different_sets(runs)
    parts = [card("bad", *warning) if warning else "", *map(_best_of, _by_set(runs))]
    for key, experiment in experiments.items():
        parts.append(f"<h3>{escape(key.name)}</h3>" * (len(runs) > 1) + _of_one(experiment, key))
    return "".join(parts)


def judge(outcome: Outcome) -> tuple[Literal["good", "bad", "note"], str, str]:
    """A sentence, and the figures behind it. A baseline inside the model's interval is not clearly beaten."""
    metric, own = outcome.metric, outcome.figures[outcome.metric]
    assert own is not None
    told = f"Its {'validation' if outcome.split == 'valid' else outcome.split} {metric} is {format_figure(own)}"
    told += f" (95%: {format_interval(outcome.interval)})" if outcome.interval else ""
    rivals = {_called(name): value for name, one in outcome.baselines.items() if (value := one.get(metric)) is not None}
    if not rivals:
        return "note", "There is no baseline to judge it by.", f"{told}."
    sign = _sign(metric)
    best, (worst_case, best_case) = max(rivals, key=lambda name: sign * rivals[name]), _bounds(outcome, metric)
    told += f", against {format_figure(rivals[best])} for {best}."
    told += " It has no interval, so a small difference may be chance." * (not outcome.interval)
    if sign * rivals[best] < worst_case:
        return (
            "good",
            f"It beats {best}" + (", the best of the baselines." if len(rivals) > 1 else ", the baseline."),
            told,
        )
    if beaten := [name for name, value in rivals.items() if sign * value < worst_case]:
        told += f" It does beat {', and '.join(beaten)}."
    if sign * rivals[best] > best_case:
        return "bad", f"It is worse than {best}.", told
    return "note", f"It is not clearly better than {best}.", told


def different_sets(experiments: Sequence[Experiment]) -> tuple[str, str] | None:
    """The warning, and its grounds, if the runs were not all scored on the same examples."""
    if len(sets := _by_set(experiments)) < 2:
        return None
    firsts = [own[0].held_out for own in sets if own[0].held_out]
    causes = union(one.differences(other)[:1] for at, one in enumerate(firsts) for other in firsts[:at])
    listed = [
        f"Set {letter}: {', '.join(one.name for one in own)}."
        for letter, own in zip(ascii_uppercase, sets, strict=False)
    ]
    warning = "These runs have different held-out sets, so their figures cannot be compared."
    return warning, " ".join([*listed, f"They have different {' and '.join(causes)}."])


def set_letters(experiments: Sequence[Experiment]) -> dict[str, str]:
    """By run, if there are several held-out sets."""
    sets = _by_set(experiments)
    return {one.name: ascii_uppercase[at] for at, own in enumerate(sets) for one in own} if len(sets) > 1 else {}


def _by_set(experiments: Sequence[Experiment]) -> list[list[Experiment]]:
    sets: list[list[Experiment]] = []
    for one in experiments:
        if held_out := one.held_out:
            alike = (own for own in sets if not any(x.held_out and held_out.differences(x.held_out) for x in own))
            if (own := next(alike, None)) is None:
                sets.append(own := [])
            own.append(one)
    return sets


def _best_of(experiments: list[Experiment]) -> Html:
    """Of runs that share their held-out set, by the first one's metric."""
    scored = {one.name: one.outcome for one in experiments if one.outcome}
    if not (first := next(iter(scored.values()), None)):
        return ""
    metric, sign = first.metric, _sign(first.metric)
    values = {name: one.figures.get(metric) for name, one in scored.items() if one.split == first.split}
    ranked = sorted(((sign * value, name) for name, value in values.items() if value is not None), key=lambda x: -x[0])
    if len(ranked) < 2:
        return ""
    (top, best), (second, next_best) = ranked[:2]
    is_clear = second < _bounds(scored[best], metric)[0] and top > second
    told = f"{best} is the best of" if is_clear else f"{best} and {next_best} are too close to tell apart, among"
    listed = ", ".join(f"{name} {format_figure(sign * value)}" for value, name in ranked)
    return card("note", f"{told} {len(ranked)} runs with the same {first.split} examples.", f"By {metric}: {listed}.")


def _of_one(experiment: Experiment, key: LegendKey) -> Html:
    outcome, search = experiment.outcome, experiment.search
    asked = paragraph(f"It predicts, {search.question}.") if search else ""
    if outcome is None:
        return _of_slices(experiment) or card("note", "It has not been scored on held-out examples.") + asked
    results, notes = search.results if search else {}, [_SCALES.get(outcome.metric.partition("@")[0], "")]
    asked += paragraph(verdict(results)) if "graph_gain" in results else ""
    if "threshold" in results:
        notes.append(f"{results['positive']} is predicted from a probability of {results['threshold']:.3f}.")
    if not outcome.baselines and not experiment.errors:
        notes.append("A report that runs the model, without --quick, works out a baseline.")
    return (
        card(*judge(outcome))
        + _of_slices(experiment)
        + asked
        + _against_baselines(experiment, outcome, key)
        + quiet(" ".join(notes))
    )


def _against_baselines(experiment: Experiment, outcome: Outcome, key: LegendKey) -> Html:
    if not outcome.baselines:
        return ""
    metric, model = outcome.metric, f"{experiment.summary.get('model')} (this run)"
    shared = [name for name in next(iter(outcome.baselines.values())) if name in outcome.figures and name != "mr"]
    names, models = union([[metric], shared])[:_MOST_METRICS], {model: outcome.figures}
    best_first = sorted(outcome.baselines.items(), key=lambda pair: -_sign(metric) * (pair[1].get(metric) or 0))
    models |= {_called(name): figures for name, figures in best_first}
    rows = [[name, *(format_figure(figures.get(one)) for one in names)] for name, figures in models.items()]
    drawn = {
        LegendKey(name, key.css if name == model else "rest"): (
            value,
            *((name == model and outcome.interval) or [value] * 2),
        )
        for name, figures in models.items()
        if (value := figures.get(metric)) is not None
    }
    return beside(table([["Model", *names], *rows]), intervals(f"{outcome.split} {metric}", drawn))


def _of_slices(experiment: Experiment) -> Html:
    """A stream has no held-out split: it scores each slice before it learns it."""
    if not experiment.slices:
        return ""
    names = union(entry["metrics"] for entry in reversed(experiment.slices))
    if not (metric := next((name for name in MAIN_METRICS if name in names), None)):
        return card("note", "The stream scores no slice.", "Put an `evaluate` executor before the one that learns.")
    values = [value for entry in experiment.slices if (value := entry["metrics"].get(metric)) is not None]
    if not values:
        return card("note", f"No slice has had a {metric} yet.")
    count = max(1, len(values) // 4)
    first, last = (cell(sum(part) / count) for part in (values[:count], values[-count:]))
    told = f"Its {metric} is {last} on the last {count} of {len(values)} scored slices"
    told += f", and was {first} on the first {count}."
    return card(
        "note", told, "Each slice is scored before it is learned. " + _SCALES[metric] * (not experiment.outcome)
    )


def _called(baseline: str) -> str:
    return _BASELINES.get(baseline, baseline.replace("_", " "))


def _sign(metric: str) -> int:
    return -1 if metric in LOWER_IS_BETTER else 1


def _bounds(outcome: Outcome, metric: str) -> list[float]:
    """The worse end of the interval, and the better, signed so that more is better."""
    ends = (metric == outcome.metric and outcome.interval) or [outcome.figures[metric] or 0.0] * 2
    return sorted(_sign(metric) * end for end in ends)
