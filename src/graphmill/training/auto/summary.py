"""A run of `graphmill train` in words, for the terminal and the report. Nothing heavy is imported."""

from typing import Any

from graphmill.settings.auto import LOWER_IS_BETTER


def describe_question(settings: dict[str, Any], model: dict[str, Any]) -> str:
    """From a run's record."""
    if "plan" in model["search"]:
        link = model["search"]["plan"]["link"]
        return f"for {link['start']}, the {link['end']} that each links to next"
    if "inputs" in model:
        return "for whole graphs, the store's labels"
    subject = model["search"]["question"]["subject"]
    whose = f"the edges {subject['name']}" if subject["kind"] == "edge" else subject["name"]
    if settings["target"] is None:
        return f"for {whose}, " + (
            f"the labels in {settings['examples']}" if settings["examples"] else "the store's labels"
        )
    active = f", of those with such a row in the {settings['active']} before" if settings["active"] else ""
    return f"for {whose}, {settings['target']} over {settings['over']} in the next {settings['window']}{active}"


def verdict(results: dict[str, Any]) -> str:
    """Whether the graph helped."""
    gain, metric = results["graph_gain"], results["metric"]
    if gain["interval"] is None or results["model"] == gain["over"]:
        return (
            "The graph did not help."
            if gain["interval"]
            else "The validation split is too small to tell whether the graph helped."
        )
    low, high = gain["interval"]
    helped = high < 0 if metric in LOWER_IS_BETTER else low > 0
    verdict = "The graph helped" if helped else "The graph made no sure difference"
    change = f"{(low + high) / 2:+.4f} ({low:+.4f} to {high:+.4f})"
    return f"{verdict}: {metric} {change} against {gain['over']}, on validation."


def trial_note(results: dict[str, Any], line: dict[str, Any]) -> str:
    """What became of one line of `tried`."""
    name, members = line["model"], results.get("members", {})
    note = "kept" if name == results["model"] else f"{members[name]:.0%} of the blend" if name in members else ""
    note = line.get("skipped") or note + ", cut short" * bool(line.get("cut_short"))
    return str(note).removeprefix(", ")


def format_figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def format_interval(interval: list[float] | None) -> str:
    return f"{interval[0]:.4f} to {interval[1]:.4f}" if interval else ""
