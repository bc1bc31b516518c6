"""`graphmill eval`"""

import argparse
from pathlib import Path

from graphmill.cli import completion, kge
from graphmill.cli.command import Commands, Result, add_command, size
from graphmill.cli.paths import RUN, STREAM, expect
from graphmill.cli.question import add_file_flags, add_version_flag, given_flags
from graphmill.cli.ranks import add_rank_flags, is_follower, job_result, rank_flags
from graphmill.cli.train import aligned, format_test


def register(commands: Commands) -> None:
    parser = add_command(commands, "eval", "Score any run on new labels or a later period.", run)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the folder that training wrote, or a stream's")
    add(
        "--store",
        type=Path,
        metavar="STORE",
        help="a newer store, or one of other entities (default: the run's test split)",
    )
    add("--examples", type=Path, metavar="F", help="a table of id, label and, if the run has them, time")
    add("--memory", type=size, metavar="SIZE", help="limit on resident memory, such as 2G")
    add("--score", metavar="FILE.py:NAME", help="the score function that a knowledge-graph run was trained with")
    add_version_flag(add)
    add_file_flags(add)
    add_rank_flags(parser)


def run(args: argparse.Namespace) -> Result:
    if not is_follower():
        expect(args.run, RUN, STREAM)

    from graphmill.api.inspect import evaluate

    results = evaluate(
        args.run,
        **given_flags(args, "store", "examples", "encoding", "time_format", "memory", "score", "version"),
        **rank_flags(args),
    )
    if "version" in results:
        figures = ", ".join(f"{key[5:]} {value:.4g}" for key, value in results.items() if key.startswith("test_"))
        return job_result(
            results, f"version {results['version']}, on {results['examples']['test']:,} examples: {figures}"
        )
    period = f", {' to '.join(dict.fromkeys(results['period']))}" if results["period"] else ""
    head = f"{results['examples']['test']:,} examples that the run has not learned from{period}"
    if "rules" in results:
        return job_result(results, f"{head}\n{completion.format_test(results)}")
    if "mrr" in results:
        return job_result(results, f"{head}\ntest, filtered: {kge.format_ranks(results)}")
    lines = [head, format_test(results), ""]
    if results["drift"] is None:  # One network has no graph features.
        return job_result(results, "\n".join(lines[:-1]))
    if not results["drift"]:
        return job_result(results, "\n".join([*lines, "No feature has drifted since validation."]))
    rows = [["drifted since validation", "most in", "stability index"]]
    rows += [[line["column"], line["feature"], f"{line['psi']:.2f}"] for line in results["drift"]]
    return job_result(results, "\n".join([*lines, aligned(rows, left=(0, 1))]))
