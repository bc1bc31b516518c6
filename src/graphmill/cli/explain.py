"""`graphmill explain`"""

import argparse
from pathlib import Path
from typing import Any

from graphmill.cli import completion
from graphmill.cli.command import Commands, Result, add_command, whole
from graphmill.cli.import_ import encoding
from graphmill.cli.paths import RUN, STREAM, expect
from graphmill.cli.question import add_names_flag, add_version_flag, given_flags
from graphmill.cli.train import aligned

_CELL_LENGTH, _ROW_LENGTH = 60, 150
_PARTS = "head", "relation", "tail"


def register(commands: Commands) -> None:
    add = add_command(commands, "explain", "Say what matters to a run, overall or for one id.", run).add_argument
    add("run", type=Path, metavar="RUN", help="the folder that training wrote, or a stream's")
    add("--id", metavar="ID", help="the features and the neighbouring rows behind this one's prediction")
    add("--at", metavar="TIME", help="from what was known then (default: the data's end, or its own time)")
    add("--store", type=Path, metavar="STORE", help="a newer store of the same tables, or the run's if it has moved")
    add("--top", type=whole(1, 10_000), metavar="N", help="lines in each list (default 10)")
    add("--score", metavar="FILE.py:NAME", help="the score function that a knowledge-graph run was trained with")
    add_names_flag(add)
    add("--encoding", type=encoding, metavar="NAME", help="of that table, if it is not UTF-8")
    add_version_flag(add)
    for part in _PARTS:
        add(f"--{part}", metavar="NAME", help="of a triple, whose paths are shown; the third part may be left out")


def run(args: argparse.Namespace) -> Result:
    expect(args.run, RUN, STREAM)

    from graphmill.api.inspect import explain

    results = explain(
        args.run, args.id, **given_flags(args, "at", "store", "top", "score", "names", "encoding", "version", *_PARTS)
    )
    if "paths" in results:
        parts = completion.format_paths(results)
    elif "rules" in results:
        parts = [*_by_relation(results), completion.format_rules(results)]
    elif args.id is None:
        parts = _by_relation(results) if "relations" in results else _overall(results)
    else:
        parts = [*(_of_triple(results) if "triple" in results else _of_one(results)), *_alike(results)]
    return Result(results, "\n\n".join(filter(None, parts)))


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
        else "No column and no type of edge moves the model's answers.",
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
    listed = [
        [
            _cell(line.get("prediction_name") or line["prediction"]),
            f"{line['score']:.3f}",
            _short(" ".join(line["reason"].split()), _ROW_LENGTH),
        ]
        for line in results.get("recommendations", ())
    ]
    return [
        f"{results['id']}{when}: {_cell(results['prediction'])}{sure}. Effects are on {results['effect_on']}.",
        _table(["column", "effect"], columns, (0,)),
        _table(["feature", "value", "effect"], features, (0,)),
        _table(["row", "effect", ""], rows, (0, 2)),
        _table(["recommended", "score", "reason"], listed, (0, 2)),
    ]


def _by_relation(results: dict[str, Any]) -> list[str]:
    names = "mrr", "tail_mrr", "head_mrr", "hits@10"
    rows = [
        [_cell(line["relation"]), f"{line['triples']:,}", *(f"{line[name]:.3f}" for name in names)]
        for line in results["relations"]
    ]
    return [
        f"The commonest relations among {results['examples']:,} {results['split']} triples, with filtered ranks:",
        _table(["relation", "triples", *(name.replace("_", " ") for name in names)], rows, (0,)),
    ]


def _of_triple(results: dict[str, Any]) -> list[str]:
    return [f"{results['id']}: its likeliest new triple is {_joined(results['triple'])}, score {results['score']:.3f}."]


def _alike(results: dict[str, Any]) -> list[str]:
    """Of links and triples. A similarity is the cosine of two embeddings."""
    titles = {"support": "known, and like the prediction", "similar": f"like {_cell(results['id'])}"}
    return [
        _table(
            [title, "similarity"], [[_joined(one), f"{one['similarity']:.3f}"] for one in results.get(key, ())], (0,)
        )
        for key, title in titles.items()
    ]


def _joined(line: dict[str, Any]) -> str:
    return " -> ".join(_cell(value) for name, value in line.items() if name != "similarity")


def _cells(cells: dict[str, object]) -> str:
    return _short(", ".join(f"{name} {_cell(cell)}" for name, cell in cells.items() if cell is not None), _ROW_LENGTH)


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
    return _short(text.removesuffix(" 00:00:00"), _CELL_LENGTH)


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
