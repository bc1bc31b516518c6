"""`graphmill explain`"""

import argparse
from pathlib import Path
from typing import Any

from graphmill.cli.command import Commands, Result, add_command, whole
from graphmill.cli.paths import RUN, expect
from graphmill.cli.question import given_flags
from graphmill.cli.train import aligned

_CELL_LENGTH, _ROW_LENGTH = 60, 150


def register(commands: Commands) -> None:
    add = add_command(commands, "explain", "Say what matters to a run, overall or for one id.", run).add_argument
    add("run", type=Path, metavar="RUN", help="the folder that training wrote")
    add("--id", metavar="ID", help="the features and the neighbouring rows behind this one's prediction")
    add("--at", metavar="TIME", help="from what was known then (default: the data's end, or its own time)")
    add("--store", type=Path, metavar="STORE", help="a newer store of the same tables, or the run's if it has moved")
    add("--top", type=whole(1, 10_000), metavar="N", help="lines in each list (default 10)")


def run(args: argparse.Namespace) -> Result:
    expect(args.run, RUN)

    from graphmill.api.inspect import explain

    results = explain(args.run, args.id, **given_flags(args, "at", "store", "top"))
    return Result(results, "\n\n".join(filter(None, _overall(results) if args.id is None else _of_one(results))))


def _table(header: list[str], rows: list[list[str]], left: tuple[int, ...]) -> str:
    return aligned([header, *rows], left) if rows else ""


def _overall(results: dict[str, Any]) -> list[str]:
    columns = [[line["column"], f"{line['effect']:.3f}", f"{line['share']:.0%}"] for line in results["columns"]]
    features = [[line["feature"], f"{line['effect']:.3f}", line["direction"]] for line in results["features"]]
    left_out = [
        f"{table}.{name} is left out: it {why}."
        for table, own in results["left_out"].items()
        for name, why in own.items()
    ]
    return [
        f"The mean effect on {results['effect_on']}, over {results['examples']:,} examples:"
        if columns
        else "The model gives every example the same answer.",
        _table(["column", "effect", "share"], columns, (0,)),
        _table(["feature", "effect", ""], features, (0, 2)),
        "\n".join(left_out),
    ]


def _of_one(results: dict[str, Any]) -> list[str]:
    when = f" at {results['time']}" if results["time"] else ""
    sure = "".join(
        f", {name} {results[name]:.3f}"
        for name in ["probability" if "probability" in results else "score"]
        if name in results
    )
    features = [[line["feature"], _cell(line["value"]), f"{line['effect']:+.3f}"] for line in results["features"]]
    columns = [[line["column"], f"{line['effect']:+.3f}"] for line in results["columns"]]
    rows = [
        [f"{line['table']} {line['id']}", f"{line['effect']:+.3f}", _cells(line["cells"])] for line in results["rows"]
    ]
    return [
        f"{results['id']}{when}: {_cell(results['prediction'])}{sure}. Effects are on {results['effect_on']}.",
        _table(["column", "effect"], columns, (0,)),
        _table(["feature", "value", "effect"], features, (0,)),
        _table(["row", "effect", ""], rows, (0, 2)),
    ]


def _cells(cells: dict[str, object]) -> str:
    return _short(", ".join(f"{name} {_cell(cell)}" for name, cell in cells.items() if cell is not None), _ROW_LENGTH)


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
    return _short(text.removesuffix(" 00:00:00"), _CELL_LENGTH)


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
