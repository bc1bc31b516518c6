"""A run's learning, its speed, and where its time went."""

from __future__ import annotations

from graphmill.pages.blocks import Html, Meter, figures, quiet, table
from graphmill.pages.charts import Line, lines
from graphmill.report.sections.common import Shown, keys_for, line, run_legend, seconds, union


def learning(studies: Shown) -> Html:
    runs = {key: study for key, study in studies.items() if study.rounds or study.laps}
    losses = [
        line(key, [lap.step for lap in study.laps], [lap.loss for lap in study.laps])
        if study.laps and study.laps[0].step == study.laps[0].steps  # They cover the run from its start.
        else line(key, study.logged("step"), study.logged("loss"))
        for key, study in runs.items()
    ]
    charts = {"Training loss": lines("Training loss", "step", losses)}
    chosen = union([study.metric] for study in runs.values())
    for name in union([chosen, *(row for study in runs.values() for row in study.rounds[-1:])]):
        if name.startswith("valid_"):
            title = name.replace("valid_", "Validation ")
            charts[title] = lines(title, "step", _validation(runs, name, by_time=False))
            if name in chosen:
                charts[f"{title}, by time"] = lines(title, "seconds", _validation(runs, name, by_time=True))
    has_ring = any(study.best_step in study.logged("step") for study in runs.values())
    content = figures(charts)
    return content and quiet("A ring marks the model that was kept.") * has_ring + run_legend(runs, studies) + content


def _validation(runs: Shown, name: str, by_time: bool) -> list[Line]:
    drawn = []
    for key, study in runs.items():
        if study.laps or not by_time:
            steps, best = study.logged("step"), [study.best_step] if study.best_step else []
            x, ringed = (study.seconds_at(part).tolist() if by_time else part for part in (steps, best))
            drawn.append(line(key, x, study.logged(name), ringed))
    return drawn


def speed(studies: Shown) -> Html:
    runs = {key: study.laps for key, study in studies.items() if study.laps}
    rates = [line(key, [lap.step for lap in laps], [lap.rate for lap in laps]) for key, laps in runs.items()]
    title = "Examples a second, while it trains"
    charts = {title: rates and run_legend(runs, studies) + lines(title, "step", rates, from_zero=True)}
    colours = keys_for(union(study.stages for study in studies.values()))
    for key, study in studies.items():
        if total := sum(study.stages.values()):
            rows: list[list[str | Meter]] = [
                [name, seconds(spent), f"{spent / total:.1%}", Meter(spent / total, colours[name].css)]
                for name, spent in study.stages.items()
                if spent > total / 2000  # or its share would read as 0
            ]
            charts[f"Where the {seconds(total)} of {key.name} went"] = table([["Stage", "Time", "Share", ""], *rows])
    return figures({title: content for title, content in charts.items() if content})
