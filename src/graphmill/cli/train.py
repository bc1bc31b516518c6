"""`graphmill train`"""

import argparse
from pathlib import Path
from typing import Any

from graphmill.cli import completion, gnn, kge
from graphmill.cli.command import Commands, Result, add_command, size, whole
from graphmill.cli.paths import PARTITION, STORE, expect, other_uses, quoted
from graphmill.cli.question import add_question_flags, given_flags, question_of
from graphmill.cli.ranks import add_rank_flags, job_result, rank_flags
from graphmill.settings.auto import BUDGET
from graphmill.settings.gnn import MAX_TOP_K, TASK_NAMES
from graphmill.training.auto.summary import format_figure, format_interval, trial_note, verdict


def register(commands: Commands) -> None:
    parser = add_command(commands, "train", "Try several kinds of model on a store, and keep the best.", run)
    parser.add_argument("store", type=Path, metavar="STORE", help="what `graphmill import` or `partition` wrote")
    parser.add_argument("-o", "--out", type=Path, metavar="RUN", help="the folder for the model (default ./STORE-run)")
    parser.add_argument(
        "--task", choices=TASK_NAMES, help="link for recommendations (default: by what the store holds)"
    )
    parser.add_argument("--resume", action="store_true", help="go on with what RUN has yet to try")
    parser.add_argument("--force", action="store_true", help="replace a run that is in RUN")
    add_question_flags(parser)
    add = parser.add_argument_group("the search").add_argument
    add("--budget", metavar="LENGTH", help=f"the time that it plans for, on two cores (default {BUDGET})")
    models = (
        "try only these, beside the baselines: trees, networks, or one such as sage; of triples, rules or embeddings"
    )
    add("--model", type=gnn.model_name, nargs="+", action="extend", metavar="NAME", help=models)
    add("--metric", metavar="NAME", help="that chooses, such as f1 or rmse (default: auc, accuracy, or mae or rmse)")
    add("--positive", metavar="CLASS", help="of two classes (default: a word such as yes or fraud, else the rarer)")
    add("--no-refit", dest="refit", action="store_const", const=False, help="do not learn from the validation examples")
    add("--warm-start", type=Path, metavar="RUN", help="go on from that run's model, on this newer store")
    add(
        "-k",
        "--top-k",
        type=whole(1, MAX_TOP_K),
        metavar="K",
        help="of links: the lists' length in the metrics (default 10)",
    )
    repeats = "of links: whether a source may link to a target again (default: if over a tenth do)"
    add("--repeats", action=argparse.BooleanOptionalAction, help=repeats)
    add("--memory", type=size, metavar="SIZE", help="limit on resident memory, such as 4G")
    add_rank_flags(parser)


def run(args: argparse.Namespace) -> Result:
    expect(args.store, STORE, PARTITION)

    from graphmill.api.train import train

    out = args.out or Path(f"{args.store.resolve().name}-run")
    names = (
        "budget",
        "model",
        "metric",
        "positive",
        "refit",
        "warm_start",
        "top_k",
        "repeats",
        "memory",
        "resume",
        "force",
    )
    results, run = (
        train(args.store, out, **question_of(args), **given_flags(args, *names), **rank_flags(args)),
        quoted(out),
    )
    if "mrr" in results:
        text = format_completion(results) if "rules" in results else kge.format_results(results)
        return job_result(results, f"{text}\nNext: graphmill predict {run} --head H --relation R")
    text = format_results(results) if "members" in results else gnn.format_results(results)
    explain = f"\n  or: graphmill explain {run}" * ("members" in results)
    return job_result(
        results, f"{text}\nNext: graphmill predict {run} --out predictions.csv{explain}\n{other_uses(run)}"
    )


def format_results(results: dict[str, Any]) -> str:
    gain = [verdict(results)] if "graph_gain" in results else []
    return "\n".join([_format_tried(results), "", *gain, format_test(results)])


def format_completion(results: dict[str, Any]) -> str:
    return f"{_format_tried(results)}\n\n{completion.format_test(results)}"


def _format_tried(results: dict[str, Any]) -> str:
    metric = results["metric"]
    rows = [["model", f"valid {metric}", "95% interval", "seconds", ""]]
    for line in results["tried"]:
        name, seconds = line["model"], line.get("seconds")
        figures = (
            format_figure(line[f"valid_{metric}"]),
            format_interval(line["interval"]),
            "" if seconds is None else f"{seconds:.1f}",
        )
        rows.append([name, *figures, trial_note(results, line)])
    return aligned(rows, left=(0, 4))


def format_test(results: dict[str, Any]) -> str:
    metric = results["metric"]
    if results[f"test_{metric}"] is None and results["test_loss"] is None:
        return "There is no test split."
    scores = {key.removeprefix("test_"): value for key, value in results.items() if key.startswith("test_")}
    interval = f" ({format_interval(scores['interval'])})" * bool(scores["interval"])
    others = "".join(
        f", {name} {value:.4f}" for name, value in scores.items() if name != metric and isinstance(value, float)
    )
    lines = [f"test: {metric} {format_figure(scores[metric])}{interval}{others}"]
    lines += [
        f"test, {name.replace('_', ' ')}: {metric} {format_figure(own[metric])}"
        for name, own in results["baselines"].items()
    ]
    if "threshold" in results:
        lines.append(f"{results['positive']} is predicted from a probability of {results['threshold']:.3f}")
    return "\n".join(lines)


def aligned(rows: list[list[str]], left: tuple[int, ...]) -> str:
    """The other columns are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        [
            cell.ljust(width) if at in left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)
