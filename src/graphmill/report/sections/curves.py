"""A run's learning, its speed, and where its time went."""

from __future__ import annotations

from graphmill.pages.blocks import Html, Meter, figures, quiet, table
from graphmill.pages.charts import Line, lines
from graphmill.report.sections.common import Shown, keys_for, line, run_legend, seconds, union


def learning(experiments: Shown) -> Html:
    runs = {key: experiment for key, experiment in experiments.items() if experiment.rounds or experiment.intervals}
    losses = [
        line(
            key,
            [interval.step for interval in experiment.intervals],
            [interval.loss for interval in experiment.intervals],
        )
        if experiment.intervals
        and experiment.intervals[0].step == experiment.intervals[0].steps  # They cover the run from its start.
        else line(key, experiment.logged("step"), experiment.logged("loss"))
        for key, experiment in runs.items()
    ]
    charts = {"Training loss": lines("Training loss", "step", losses)}
    chosen = union([experiment.metric] for experiment in runs.values())
    for name in union([chosen, *(row for experiment in runs.values() for row in experiment.rounds[-1:])]):
        if name.startswith("valid_"):
            title = name.replace("valid_", "Validation ")
            charts[title] = lines(title, "step", _validation(runs, name, by_time=False))
            if name in chosen:
                charts[f"{title}, by time"] = lines(title, "seconds", _validation(runs, name, by_time=True))
    has_ring = any(experiment.best_step in experiment.logged("step") for experiment in runs.values())
    content = figures(charts)
    notes = [f"Of {key.name}, they are its best network's, {one.learner}." for key, one in runs.items() if one.learner]
    notes += ["A ring marks the model that was kept."] * has_ring
    return content and quiet(" ".join(notes)) * bool(notes) + run_legend(runs, experiments) + content


def _validation(runs: Shown, name: str, by_time: bool) -> list[Line]:
    drawn = []
    for key, experiment in runs.items():
        if experiment.intervals or not by_time:
            steps, best = experiment.logged("step"), [experiment.best_step] if experiment.best_step else []
            x, ringed = (experiment.seconds_at(part).tolist() if by_time else part for part in (steps, best))
            drawn.append(line(key, x, experiment.logged(name), ringed))
    return drawn


def speed(experiments: Shown) -> Html:
    runs = {key: experiment.intervals for key, experiment in experiments.items() if experiment.intervals}
    rates = [
        line(key, [interval.step for interval in intervals], [interval.rate for interval in intervals])
        for key, intervals in runs.items()
    ]
    title = "Examples a second, while it trains"
    charts = {title: rates and run_legend(runs, experiments) + lines(title, "step", rates, from_zero=True)}
    colours = keys_for(union(experiment.stages for experiment in experiments.values()))
    for key, experiment in experiments.items():
        if total := sum(experiment.stages.values()):
            rows: list[list[str | Meter]] = [
                [name, seconds(spent), f"{spent / total:.1%}", Meter(spent / total, colours[name].css)]
                for name, spent in experiment.stages.items()
                if spent > total / 2000  # or its share would read as 0
            ]
            charts[f"Where the {seconds(total)} of {key.name} went"] = table([["Stage", "Time", "Share", ""], *rows])
    return figures({title: content for title, content in charts.items() if content})
