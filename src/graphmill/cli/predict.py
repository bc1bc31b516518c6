"""`graphmill predict`"""

import argparse
from pathlib import Path

from graphmill.cli import completion, kge_queries
from graphmill.cli.command import Commands, Result, add_command, add_verbatim_flag, size, split_name, whole
from graphmill.cli.paths import RUN, STREAM, expect
from graphmill.cli.question import add_file_flags, add_names_flag, add_version_flag, given_flags
from graphmill.cli.ranks import add_rank_flags, is_follower, job_result, rank_flags
from graphmill.settings.gnn import MAX_TOP_K
from graphmill.support.errors import InputError

_OF_TRIPLES = ("head", "relation", "tail", "queries", "ask", "candidate_type")
_OF_OTHERS = ("examples", "at", "ids", "split", "embeddings", "memory", "time_format", "where", "links")


def register(commands: Commands) -> None:
    parser = add_command(commands, "predict", "Write the predictions of any run.", run)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the folder that training wrote, or a stream's")
    add("-o", "--out", type=Path, metavar="FILE", help="ending in .parquet, .csv, .tsv or .csv.gz")
    add("--store", type=Path, metavar="STORE", help="a newer store of the same tables, or the run's if it has moved")
    add("--at", metavar="TIME", help="from what was known then (default: the data's end, or each row's own time)")
    add("--examples", type=Path, metavar="F", help="a table of id and time")
    add("--ids", type=Path, metavar="F", help="only those that this table lists")
    add("--split", type=split_name, metavar="NAME", help="the examples of train, valid or test")
    add("--embeddings", action="store_const", const=True, help="those of the best network, with its own predictions")
    add(
        "-k", "--top-k", type=whole(1, MAX_TOP_K), metavar="K", help="of links or triples: the K likeliest (default 10)"
    )
    add("--candidates", type=Path, metavar="F", help="of links or triples: choose among these ids")
    add("--keep-known", action="store_const", const=True, help="of links or triples: list the store's own too")
    add("--exclude-known", action="store_const", const=True, help="leave those out, even where they may repeat")
    add(
        "--where", action="append", metavar="CONDITION", help="of links: only targets such as category=books or stock>0"
    )
    add("--links", type=Path, metavar="F", help="of links: a table of new ones, whose sources get recommendations")
    add_names_flag(add)
    add_version_flag(add)
    add("--memory", type=size, metavar="SIZE", help="limit on resident memory, such as 2G")
    add_file_flags(add)
    add_verbatim_flag(add)
    add("--force", action="store_true", help="replace FILE")
    add_rank_flags(parser)
    add = parser.add_argument_group("of triples", "Give two parts of a triple, or a file.").add_argument
    for part in _OF_TRIPLES[:3]:
        add(f"--{part}", metavar="NAME", help="as it was imported")
    add("--queries", type=Path, metavar="FILE", help="rows of head, relation and tail, with ? for the answer")
    add("--ask", choices=_OF_TRIPLES[:3], help="the part to find in every row of FILE")
    add(
        "--type",
        dest="candidate_type",
        action="append",
        metavar="NAME",
        help="of the answers (default: the relation's)",
    )


def run(args: argparse.Namespace) -> Result:
    if not is_follower():
        expect(args.run, RUN, STREAM)

    from graphmill.api.jobs import task_of_run
    from graphmill.api.predict import predict
    from graphmill.runtime.run_folder import COMPLETION

    if (task := task_of_run(args.run, args.rank_timeout)) in (COMPLETION, "kge"):
        return completion.predict(args)
    of_triples = task is None and bool(given_flags(args, *_OF_TRIPLES))  # a stream's
    if wrong := given_flags(args, *(_OF_OTHERS if of_triples else _OF_TRIPLES)):
        kind = "a model of triples" if of_triples else "no model of triples"
        raise InputError(
            f"--{next(iter(wrong)).replace('candidate_', '').replace('_', '-')}: {args.run} is {kind}. Leave it out."
        )
    if of_triples:
        usual = {
            "k": args.top_k or 10,
            "type": args.candidate_type,
            "score": None,
            "exclude_known": not args.keep_known,
        }
        return kge_queries.run_predict(argparse.Namespace(**vars(args) | usual))
    if args.out is None:
        raise InputError("the predictions need a file. Add --out, such as --out predictions.csv.")
    results = predict(
        args.run,
        args.out,
        **given_flags(
            args,
            *_OF_OTHERS,
            "store",
            "version",
            "top_k",
            "candidates",
            "keep_known",
            "exclude_known",
            "names",
            "encoding",
            "verbatim",
            "force",
        ),
        **rank_flags(args),
    )
    return job_result(results, f"{results['out']}: {results['rows']:,} predictions in {results['seconds']:.1f} s")
