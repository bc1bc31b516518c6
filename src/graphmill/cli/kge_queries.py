"""`graphmill kge predict`, `similar` and `export`"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphmill.cli.command import Commands, Result, add_command, add_verbatim_flag, whole
from graphmill.cli.import_ import encoding
from graphmill.cli.paths import RUN, STREAM, expect
from graphmill.cli.question import add_names_flag, add_version_flag
from graphmill.settings.kge import EXPORT_FORMATS, SIMILARITIES
from graphmill.support.errors import InputError
from graphmill.support.spreadsheets import Escaper

if TYPE_CHECKING:
    import pyarrow as pa

    from graphmill.kernels.cpu.jit import Array
    from graphmill.prediction.kge.predictor import TriplePredictor
    from graphmill.sources.vocabularies import Vocabulary

MAX_PRINTED = 1_000_000  # rows; a file takes any number
_ROWS_AT_A_TIME = 4_000_000


def register(actions: Commands) -> None:
    parser = add_command(actions, "predict", "List the likeliest heads, relations or tails.", run_predict)
    add_run_flags(parser, or_stream=True)
    add = parser.add_argument_group("the query", "Give two parts of a triple, or a file.").add_argument
    for part in ("head", "relation", "tail"):
        add(f"--{part}", metavar="NAME", help="as it was imported")
    add("--queries", type=Path, metavar="FILE", help="rows of head, relation and tail, with ? for the answer")
    add("--ask", choices=["head", "relation", "tail"], help="the part to find in every row of FILE")
    add("--exclude-known", action="store_true", help="leave out the store's triples, of every split")
    _add_answer_flags(parser)
    add_names_flag(parser.add_argument)

    parser = add_command(actions, "similar", "List the entities or relations most like a given one.", run_similar)
    add_run_flags(parser, or_stream=True)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--entity", action="append", metavar="NAME", help="may be repeated")
    add("--relation", action="append", metavar="NAME", help="may be repeated")
    add("--queries", type=Path, metavar="FILE", help="an entity on each line")
    add("--all", action="store_true", help="every entity")
    parser.add_argument("--similarity", choices=SIMILARITIES, default="cosine", help="l2 and l1 are negated distances")
    _add_answer_flags(parser)

    parser = add_command(actions, "export", "Write a run's embeddings for other tools.", run_export)
    add_run_flags(parser, or_stream=True)
    parser.add_argument(
        "-o", "--out", type=Path, required=True, metavar="DIR", help="or a .parquet file, for the entities alone"
    )
    parser.add_argument("--format", choices=EXPORT_FORMATS, help="npy (the default) comes with id maps")
    add_verbatim_flag(parser.add_argument)
    parser.add_argument("--force", action="store_true", help="replace an earlier export")


def add_run_flags(parser: argparse.ArgumentParser, or_stream: bool = False) -> None:
    folder = "the folder that `kge train` wrote" + ", or a stream's" * or_stream
    parser.add_argument("run", type=Path, metavar="RUN", help=folder)
    parser.add_argument("--store", type=Path, metavar="STORE", help="where the run's store is, if it has moved")
    parser.add_argument("--score", metavar="FILE.py:NAME", help="the run's score function, if it was your own")
    if or_stream:
        add_version_flag(parser.add_argument)


def _add_answer_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the answers").add_argument
    add("-k", "--k", "--top-k", "--top", type=whole(1), default=10, metavar="N", help="for each query (default 10)")
    add("--type", action="append", metavar="NAME", help="only entities of this type; may be repeated")
    add("--candidates", type=Path, metavar="FILE", help="only these names, one on each line")
    add("--encoding", type=encoding, metavar="NAME", help="of the files, if it is not UTF-8")
    add(
        "-o",
        "--out",
        type=Path,
        metavar="FILE",
        help="ending in .parquet, .csv, .tsv or .csv.gz; by default they are printed",
    )
    add_verbatim_flag(add)
    add("--force", action="store_true", help="replace FILE")


def run_predict(args: argparse.Namespace) -> Result:
    import numpy as np

    from graphmill.prediction.kge.display import askable, display_names, with_names
    from graphmill.prediction.kge.predictor import BLANK

    parts = [args.head, args.relation, args.tail]
    if parts.count(None) != (3 if args.queries else 1) or (args.ask and not args.queries):
        raise InputError("give two of --head, --relation and --tail to find the third, or else --queries FILE.")
    predictor = _open(args)
    known = askable(predictor, shown := display_names(predictor, args.names, args.encoding))
    if args.queries:
        from graphmill.prediction.kge.query_files import read_queries

        queries = read_queries(args.queries, known, args.ask, args.encoding)
    else:
        named = zip(parts, known, strict=True)
        queries = np.array([[BLANK if part is None else names.numbers([part])[0] for part, names in named]])
    asks_relation = queries[:, 1] == BLANK
    if (args.type or args.candidates) and asks_relation.any() != asks_relation.all():
        raise InputError(
            f"{args.queries}: asks for entities and for relations, so no one set of candidates fits. Split it."
        )
    among = _among(args, predictor, known[int(asks_relation[0])])
    return _deliver(
        args,
        "predictions",
        queries,
        lambda some, first: with_names(predictor.complete(some, args.k, args.exclude_known, among, first), shown),
    )


def run_similar(args: argparse.Namespace) -> Result:
    import numpy as np

    predictor = _open(args)
    names = predictor.names.relations if args.relation else predictor.names.entities
    if args.queries:
        rows = _read_names(args.queries, names, args.encoding)
    else:
        rows = np.arange(len(names)) if args.all else names.numbers(args.entity or args.relation)
    among = _among(args, predictor, names)
    return _deliver(
        args, "similar", rows, lambda some, first: predictor.similar(names, some, args.k, args.similarity, among, first)
    )


def run_export(args: argparse.Namespace) -> Result:
    from graphmill.prediction.kge.export import export

    predictor, escaper = _open(args), Escaper(args.verbatim)
    files = [*map(str, export(predictor.decoder, predictor.names, args.out, args.format, args.force, escaper))]
    counts = {"entities": len(predictor.names.entities), "relations": len(predictor.names.relations)}
    return Result({"out": str(args.out), "files": files, "escaped": escaper.count, **counts}, "\n".join(files))


def format_rows(rows: list[dict[str, Any]]) -> str:
    """Aligned columns under their names."""
    if not rows:
        return "No candidate is left."
    keys = [key for key in rows[0] if not key.endswith("_name")]
    lines = [keys, *([format_cell(row, key) for key in keys] for row in rows)]
    widths = [min(48, max(map(len, column))) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_cell(row: dict[str, Any], key: str) -> str:
    """An id follows its display name."""
    if key == "known":
        return "known" if row[key] else ""
    if row.get(f"{key}_name") is not None:
        return f"{row[f'{key}_name']} ({row[key]})"
    return f"{row[key]:.4f}" if isinstance(row[key], float) else str(row[key])


def _open(args: argparse.Namespace) -> TriplePredictor:
    expect(args.run, RUN, STREAM)

    from graphmill.prediction.kge.trained_model import open_triples

    return open_triples(args.run, args.store, args.score, args.version)


def _read_names(path: Path, names: Vocabulary, encoding: str | None) -> Array:
    from graphmill.prediction.kge.query_files import read_names

    return read_names(path, names, encoding)


def _among(args: argparse.Namespace, predictor: TriplePredictor, names: Vocabulary) -> Array | None:
    return predictor.among(names, args.candidates and _read_names(args.candidates, names, args.encoding), args.type)


def _deliver(args: argparse.Namespace, key: str, queries: Array, answer: Callable[[Array, int], pa.Table]) -> Result:
    if args.out is None:
        table = answer(queries, 0) if len(queries) == 1 or len(queries) * args.k <= MAX_PRINTED else None
        if table is None or len(table) > MAX_PRINTED:
            raise InputError(
                f"more than {MAX_PRINTED:,} answers are too many to print. Write them to a file with --out."
            )
        shown = table.drop_columns("query") if len(queries) == 1 else table
        return Result(
            {"queries": len(queries), key: table.to_pylist()}, "" if args.json else format_rows(shown.to_pylist())
        )
    from graphmill.runtime.result_files import TableFile

    file = TableFile(
        args.out,
        force=args.force,
        verbatim=args.verbatim,
        inputs=(args.queries, args.candidates, vars(args).get("names")),
    )
    at_a_time = max(1, _ROWS_AT_A_TIME // args.k)
    with file.writing() as write:
        for first in range(0, len(queries), at_a_time):
            write(answer(queries[first : first + at_a_time], first))
    fields = {"queries": len(queries), "rows": file.rows, "escaped": file.escaped, "out": str(args.out)}
    return Result(fields, f"{args.out}: {file.rows:,} answers to {len(queries):,} queries")
