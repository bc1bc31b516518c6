"""`graphmill kge train` and `graphmill kge eval`"""

import argparse
from pathlib import Path
from typing import Any

from graphmill.cli import kge_queries
from graphmill.cli.command import Commands, Result, add_command, add_group, real, size_or_zero, split_name, whole
from graphmill.cli.hardware import add_mode_flag, add_precision_flag
from graphmill.cli.paths import PARTITION, RUN, STORE, expect, other_uses, quoted
from graphmill.cli.ranks import add_rank_flags, job_result
from graphmill.settings.kge import LOSSES, MAX_BATCH, MAX_CHUNK, MAX_DIM, MAX_NEGATIVES, MODELS, KgeSettings
from graphmill.settings.kge_presets import PRESETS
from graphmill.support.memory import format_size

_METRICS = ("mrr", "mr", "hits@1", "hits@3", "hits@10")


def register(commands: Commands) -> None:
    summary = "Train knowledge-graph embeddings, rank with them, or ask them."
    actions = add_group(commands, "kge", summary)
    _add_train_flags(add_command(actions, "train", "Train embeddings on a store of triples.", run_train))
    _add_eval_flags(add_command(actions, "eval", "Rank held-out triples with a run's model.", run_eval))
    kge_queries.register(actions)


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    number, positive = real("", lambda value: True), real("above 0", lambda value: value > 0)
    at_least_zero, share = (
        real("of at least 0", lambda value: value >= 0),
        real("from 0 to 1", lambda value: 0 <= value <= 1),
    )
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument
    add("store", type=Path, metavar="STORE", help="what `graphmill import --triples` wrote, or a partition of it")
    add("-o", "--out", type=Path, metavar="RUN", help="the folder for the model and the log (default ./STORE-run)")
    add("--preset", metavar="NAME", help=f"settings tuned for a known graph: {', '.join(PRESETS)}")
    add("--warm-start", type=Path, metavar="RUN", help="begin with that run's rows; new names get new ones")
    add("--resume", action="store_true", help="go on from RUN's checkpoint, with its settings")
    add("--force", action="store_true", help="replace a run that is in RUN")

    add = parser.add_argument_group(
        "the model", "Whatever is left out is chosen for the model and the graph."
    ).add_argument
    add("--model", metavar="NAME", help=f"{', '.join(MODELS)}; transe is transe_l2 (default complex)")
    add("--score", metavar="FILE.py:NAME", help="a score function of your own, in PyTorch")
    add("--dim", type=whole(1, MAX_DIM), metavar="N", help="floats an entity")
    add("--relation-dim", type=whole(1, MAX_DIM), metavar="N", help="floats a relation, for transr and --score")
    add("--gamma", type=number, metavar="X", help="a distance model's score is gamma less the distance")
    add("--reciprocal", action=switch, help="separate relation rows for asking heads and tails")
    add("--init-scale", type=positive, metavar="X", help="rows start uniform between -X and X")

    add = parser.add_argument_group("the loss").add_argument
    add("--loss", choices=LOSSES, type=lambda text: text.lower().replace("-", "_"), help="default: by the model")
    add("--margin", type=number, metavar="X", help="by which an answer should lead")
    add("--temperature", type=at_least_zero, metavar="X", help="of self-adversarial weights; 0 weighs all alike")
    add("--regularizer", type=str.lower, metavar="NAME", help="n3, or l1 to l9 for a power of each float")
    add("--regularization", type=at_least_zero, metavar="X", help="its weight, for each example")
    add("--regularize-negatives", action=switch, help="penalise the negatives' rows too")
    add(
        "--dropout",
        type=real("of at least 0 and below 1", lambda value: 0 <= value < 1),
        metavar="P",
        help="on entities",
    )
    add("--use-weights", action=switch, help="weigh triples as the store does (the default)")

    add = parser.add_argument_group("the negatives").add_argument
    add("--negatives", type=negatives, metavar="N|all", help="drawn for each chunk")
    add("--in-batch", action=switch, help="add the chunk's other answers, which come by degree")
    add("--self-negatives", action=switch, help="add the chunk's given ends, so that each query meets its own")
    add("--typed-negatives", type=share, metavar="P", help="the share that is drawn from the answer's type")
    add("--type-constrained", dest="typed_negatives", action="store_const", const=1.0, help="--typed-negatives 1")
    add("--chunk-size", type=whole(1, MAX_CHUNK), metavar="N", help="examples that share negatives")

    add = parser.add_argument_group("the steps").add_argument
    add("--batch-size", type=whole(1, MAX_BATCH), metavar="N", help="examples in a step")
    add("--lr", type=positive, metavar="X", help="Adagrad's learning rate")
    add("--relation-lr", type=positive, metavar="X", help="the same for relations")
    add("--decay-epochs", type=at_least_zero, metavar="N", help="lower the learning rate in a line over N epochs")
    add("--decay-on-plateau", action=switch, help="lower it whenever validation stalls")
    add("--epochs", type=whole(1), metavar="N", help="each asks for both ends of every triple")
    add("--max-steps", type=whole(1), metavar="N", help="stop after N steps")
    add("--deterministic", action=switch, help="the same weights on any number of threads, a little slower")
    add("--log-interval", type=whole(1), metavar="STEPS", help="between notices of the loss")
    add("--eval-interval", type=whole(1), metavar="STEPS", help="between validations")
    add("--patience", type=whole(0), metavar="N", help="stop after N validations without a better model; 0 for never")
    add("--valid-triples", type=whole(1), metavar="N", help="validate on a sample of N triples")
    add("--valid-candidates", type=whole(1), metavar="N", help="and among a sample of N entities")
    add("--no-eval", dest="evaluate", action="store_const", const=False, help="skip validation and test")

    add = parser.add_argument_group("resources").add_argument
    add_mode_flag(add)
    add_precision_flag(add)
    add("--table-dir", type=Path, metavar="DIR", help="keep the tables in mapped files there, not in memory")
    cache = "with several ranks: each one's cache of the others' rows; 0 for none (default: a fifth of its own)"
    add("--cache", type=size_or_zero, metavar="SIZE", help=cache)
    add("--profile", action="store_true", help="record a trace for `graphmill profile` and Perfetto")
    add_rank_flags(parser)


def _add_eval_flags(parser: argparse.ArgumentParser) -> None:
    kge_queries.add_run_flags(parser)
    add = parser.add_argument
    add("--split", type=split_name, default="test", metavar="NAME", help="test (the default), valid or train")
    add("--raw", action="store_true", help="let other known answers count against an answer")
    add("--triples", type=whole(1), metavar="N", help="rank a sample of N triples")
    add("--candidates", type=whole(1), metavar="N", help="among a sample of N entities")
    add("--same-type", action="store_true", help="only among entities of the answer's type")
    add("--by-relation", action="store_true", help="add the figures of each relation")
    add_mode_flag(add)
    add_rank_flags(parser)


def negatives(text: str) -> int | str:
    return "all" if text.lower() in ("all", "-1") else whole(0, MAX_NEGATIVES)(text)


def run_train(args: argparse.Namespace) -> Result:
    expect(args.store, STORE, PARTITION)

    from graphmill.kernels.compiler.ahead import compile_ahead

    compile_ahead("kge", args.model, args.precision)  # While the rest loads.

    from graphmill.training.kge.train import train

    args.out = args.out or Path(f"{args.store.resolve().name}-run")
    names = ["preset", "score", "warm_start", "table_dir", "resume", "force", "profile", "procs", "rank_timeout"]
    names += ["cache", "mode", "precision", *vars(args).keys() & KgeSettings.__struct_fields__]
    results = train(args.store, args.out, **{name: getattr(args, name) for name in names})
    run = quoted(args.out)
    onwards = f"Next: graphmill kge predict {run} --head H --relation R\n{other_uses(run)}"
    return job_result(results, f"{format_results(results)}\n{onwards}")


def format_results(results: dict[str, Any]) -> str:
    early = ", stopped early" if results["ended_by"] == "patience" else ""
    speed = f"{results['triples_per_second']:,.0f} triples a second"
    lines = [f"{results['steps']:,} steps in {results['train_seconds']:.1f} s ({speed}){early}"]
    if sent := results.get("exchanged_bytes_per_step"):
        lines.append(
            f"the ranks exchanged {format_size(sent)} a step, {results['overlapped_share']:.0%} of it while computing; "
            f"their caches held {results['cache_hit_rate'] or 0:.0%} of the remote rows"
        )
    if results["best_step"]:
        lines.append(f"valid: mrr {results['valid_mrr']:.4f}, at step {results['best_step']:,}")
    if results["mrr"] is not None:
        lines.append(f"test, filtered: {format_ranks(results)}")
    return "\n".join(lines)


def run_eval(args: argparse.Namespace) -> Result:
    expect(args.run, RUN)

    from graphmill.runtime.hardware import HardwareRequest
    from graphmill.runtime.ranks import run_job
    from graphmill.tasks.triple_evaluation import EvalOptions
    from graphmill.training.kge.evaluation import EvaluationRequest, evaluate_run

    options = EvalOptions(
        args.split, not args.raw, args.triples, args.candidates, args.same_type, args.by_relation, args.seed or 0
    )
    request = EvaluationRequest(args.run, args.store, args.score, options, HardwareRequest(args.mode))
    results = run_job(evaluate_run, request, procs=args.procs, timeout=args.rank_timeout)
    among = "entities of their type" if args.same_type else f"{results['candidates']:,} entities"
    lines = [
        f"{results['triples']:,} {args.split} triples among {among}, in {results['eval_seconds']:.1f} s",
        f"{'raw' if args.raw else 'filtered'}: {format_ranks(results)}",
        *(f"  {side}s: {format_ranks(results[side])}" for side in ("tail", "head")),
    ]
    if args.by_relation:
        columns = "triples", "mrr", "tail_mrr", "head_mrr", "hits@1", "hits@10", "relation"
        lines += ["", kge_queries.format_rows([{key: line[key] for key in columns} for line in results["by_relation"]])]
    return job_result(results, "\n".join(lines))


def format_ranks(metrics: dict[str, Any]) -> str:
    return ", ".join(f"{name} {metrics[name]:.{1 if name == 'mr' else 4}f}" for name in _METRICS)
