"""`graphmill info`"""

import argparse
from pathlib import Path
from typing import Any

from graphmill.cli import completion, gnn, kge, train
from graphmill.cli.command import Commands, Result, add_command
from graphmill.cli.paths import PARTITION, RUN, STORE, STREAM, expect
from graphmill.settings import gnn as gnn_settings
from graphmill.settings import kge as kge_settings
from graphmill.training.auto.summary import describe_question


def register(commands: Commands) -> None:
    parser = add_command(commands, "info", "Describe a store, a partition, a run or a stream's folder.", run)
    parser.add_argument("path", type=Path, metavar="PATH", help="any of those")
    parser.add_argument("--verify", action="store_true", help="read every file and compare it with its checksum")


def run(args: argparse.Namespace) -> Result:
    expect(args.path, STORE, PARTITION, RUN, STREAM)

    from graphmill.partition import is_partition
    from graphmill.partition.summary import format_partition, summarise_partition
    from graphmill.runtime.run_folder import AUTO, COMPLETION, GRAPHS, RECOMMENDER, RunFolder
    from graphmill.store import verify_store
    from graphmill.store.summary import format_summary, summarise_store
    from graphmill.stream.ledger import is_stream
    from graphmill.stream.summary import format_stream, summarise_stream

    if is_stream(args.path):
        summary = summarise_stream(args.path, args.verify)
        text = format_stream(summary)
    elif RunFolder(args.path).exists():
        summary = RunFolder(args.path).summarise(args.verify)
        formats = dict.fromkeys((AUTO, RECOMMENDER, GRAPHS), _format_search) | {COMPLETION: _format_completion}
        text = formats.get(summary["task"], _format_run)(summary)
        if args.verify and summary["task"] == RECOMMENDER:
            from graphmill.training.links.files import RecommenderFolder

            RecommenderFolder(args.path).verify()
        if args.verify and summary["task"] == COMPLETION:
            from graphmill.training.completion.files import CompletionFolder

            CompletionFolder(args.path).verify()
        if args.verify and summary["task"] == AUTO:
            from graphmill.training.auto.files import AutoFolder

            AutoFolder(args.path).verify()
        if args.verify and summary["task"] == GRAPHS:
            from graphmill.training.graphs.model import GraphsFolder

            GraphsFolder(args.path).verify()
    elif is_partition(args.path):
        summary = summarise_partition(args.path, args.verify)
        text = format_partition(summary)
    else:
        if args.verify:
            verify_store(args.path)
        summary = summarise_store(args.path)
        text = format_summary(summary)
    return Result(summary | {"verified": args.verify}, text + "\nEvery file matches its checksum." * args.verify)


def _format_search(summary: dict[str, Any]) -> str:
    search, results = summary["model"]["search"], summary["results"]
    lines = [
        f"{summary['path']}: {summary['status']} {gnn.describe_model(summary)}",
        f"question: {describe_question(summary['settings'], summary['model'])}",
        summary["store_problem"] or f"store: {summary['store']['path']}",
        *(
            f"left out: {table}.{name}, which {why}"
            for table, own in search["left_out"].items()
            for name, why in own.items()
        ),
    ]
    if not results:
        planned = ", ".join(["ranker"] * ("plan" in search) + [trial["name"] for trial in search["trials"]])
        return "\n".join([*lines, f"planned: {planned}. `graphmill train --resume` goes on with it."])
    counts = ", ".join(f"{count:,} {name}" for name, count in results["examples"].items())
    lines += [f"examples: {counts}, with {results['features']:,} graph features"]
    lines += [f"embeddings: those of {search['best_network']}"] if search["best_network"] else []
    return "\n".join([*lines, "", train.format_results(results)])


def _format_completion(summary: dict[str, Any]) -> str:
    results = ["", train.format_completion(summary["results"])] if summary["results"] else []
    return "\n".join([*completion.format_run(summary), *results])


def _format_run(summary: dict[str, Any]) -> str:
    model, settings = summary["model"], summary["settings"]
    if summary["task"] == "kge":
        what = f"{settings['model']} run, {model['entities']:,} entities, {model['relations']:,} relations"
        flags, format_results = kge_settings.as_flags(settings), kge.format_results
    else:
        what = gnn.describe_model(summary)
        flags, format_results = gnn_settings.as_flags(settings), gnn.format_results
    lines = [
        f"{summary['path']}: {summary['status']} {what}",
        summary["store_problem"] or f"store: {summary['store']['path']}",
        f"settings: {flags}",
    ]
    return "\n".join([*lines, format_results(summary["results"])] if summary["results"] else lines)
