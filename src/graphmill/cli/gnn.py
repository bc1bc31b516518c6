"""`graphmill gnn train` and `graphmill gnn predict`"""

import argparse
import logging
import re
from pathlib import Path
from typing import Any

from graphmill.cli.command import (
    Commands,
    Result,
    add_command,
    add_group,
    add_verbatim_flag,
    real,
    size,
    size_or_zero,
    split_name,
    whole,
)
from graphmill.cli.gnn_flags import add_model_flags
from graphmill.cli.hardware import add_mode_flag, add_precision_flag
from graphmill.cli.import_ import encoding
from graphmill.cli.paths import PARTITION, RUN, STORE, STREAM, expect, other_uses, quoted
from graphmill.cli.question import add_version_flag
from graphmill.cli.ranks import add_rank_flags, job_result
from graphmill.runtime.modes import CPU_MODE
from graphmill.settings.gnn import MAX_HIDDEN, MAX_LAYERS, MAX_TOP_K, MODEL_NAMES, TASK_NAMES, GnnSettings
from graphmill.settings.gnn_presets import PRESETS
from graphmill.support.memory import format_size
from graphmill.support.threads import MAX_THREADS

_SHARED = "the graph that `graphmill share` holds under NAME"
_MEMORY = "limit on resident memory, such as 2G; features and layers that do not fit stay on disk"
_DIRECT = "read those features past the system's page cache (default: if they are too large for it)"

log = logging.getLogger("graphmill")


def register(commands: Commands) -> None:
    summary = "Train a graph neural network, or predict with one."
    actions = add_group(commands, "gnn", summary)
    _add_train_flags(add_command(actions, "train", "Train a model of nodes, edges or links on a store.", run_train))
    _add_predict_flags(add_command(actions, "predict", "Write a run's predictions or embeddings.", run_predict))


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    share = real("of at least 0 and below 1", lambda value: 0 <= value < 1)
    parser.add_argument(
        "store", type=Path, nargs="?", metavar="STORE", help="what `graphmill import` wrote, or a partition of it"
    )
    parser.add_argument("--graph-name", metavar="NAME", help=f"in place of STORE: {_SHARED}")
    parser.add_argument("--dataset", metavar="NAME", help="in place of both: a shared graph, or else a store")
    parser.add_argument(
        "--num-feats", type=whole(1), metavar="N", help="refuse a graph with another number of features"
    )
    parser.add_argument(
        "-o", "--out", type=Path, metavar="RUN", help="the folder for the model and the log (default ./STORE-run)"
    )
    tasks = "the labels of nodes, as classes or numbers, or of edges; links; embeddings (default: by the labels)"
    parser.add_argument("--task", choices=TASK_NAMES, help=tasks)
    parser.add_argument("--node-type", metavar="NAME", help="whose labels, where several types have them")
    parser.add_argument("--edge-type", metavar="NAME", help="which links or edges, where there are several types")
    parser.add_argument("--resume", action="store_true", help="go on from RUN's checkpoint, with its settings")
    parser.add_argument("--force", action="store_true", help="replace a run that is in RUN")

    defaults = "Each comes from the preset unless it is given. gcn_ns, gcn_cv and graphsage_cv have their own defaults."
    add = parser.add_argument_group("settings", defaults).add_argument
    add("--preset", metavar="NAME", help=f"{', '.join(PRESETS)} (default: by the graph's size and labels)")
    models = f"{', '.join(MODEL_NAMES)}, or one that you have registered (default: the preset's)"
    add("--model", type=model_name, metavar="NAME", help=models)
    layers = "neighbours for each layer, the input layer's first; -1 is all. Repeat it for edge types of their own"
    add("--fanout", type=typed_fanout, action="append", metavar="[TYPE=]N,N", help=layers)
    add("--num-neighbors", type=whole(-1, 2**31 - 1), metavar="N", help="in place of --fanout: N for every layer")
    add("--n-layers", type=whole(0, MAX_LAYERS - 1), metavar="N", help="in place of --fanout: N hidden layers")
    add("--self-loop", action="store_const", const=True, help="count each node among its own neighbours")
    add("--hidden", "--n-hidden", type=whole(1, MAX_HIDDEN), metavar="N", help="the width of the hidden layers")
    add("--dropout", type=share, metavar="P", help="between layers")
    add("--input-dropout", type=share, metavar="P", help="on the features")
    add("--scaling", choices=["none", "rows", "standard"], help="rows sum to 1, or columns are standardised")
    add("--batch-size", type=whole(1), metavar="N", help="examples in a step")
    add("--test-batch-size", type=whole(1), metavar="N", help="where validation runs in batches")
    add("--lr", type=real("above 0", lambda value: value > 0), metavar="X", help="Adam's learning rate")
    add("--weight-decay", type=real("of at least 0", lambda value: value >= 0), metavar="X", help="Adam's L2 penalty")
    add(
        "--class-weights",
        choices=["none", "balanced"],
        help="balanced gives rare classes as much weight as common ones",
    )
    add("--epochs", "--n-epochs", type=whole(1), metavar="N", help="passes over the training examples")
    add("--max-steps", type=whole(1), metavar="N", help="stop after N steps")
    add("--patience", type=whole(0), metavar="N", help="stop after N epochs without a better model; 0 for never")
    add("--metric", metavar="NAME", help="picks the best epoch: one of the results, such as f1, auc, rmse or mrr")
    add("--no-eval", dest="evaluate", action="store_const", const=False, help="skip validation and test")

    add_model_flags(parser)

    add = parser.add_argument_group("resources").add_argument
    add(
        "--num-workers",
        type=whole(0, MAX_THREADS),
        default=0,
        metavar="N",
        help="threads that sample ahead (default 0)",
    )
    add_mode_flag(add)
    add_precision_flag(add)
    add("--num-gpus", type=whole(0), metavar="N", help="DGL's flag: a rank on each of N GPUs; 0 is --mode cpu-cpu")
    add("--memory", type=size, metavar="SIZE", help=_MEMORY)
    add("--direct-io", action="store_const", const=True, help=_DIRECT)
    cache = (
        "the cache of hot rows, 0 for none: of pinned features (default: half of the GPU's free memory), of features "
        "on disk (default: what reading ahead leaves), or on a "
        "partition of other ranks' features (default: a fifth of a rank's own)"
    )
    add("--cache", type=size_or_zero, metavar="SIZE", help=cache)
    add("--profile", action="store_true", help="record a trace for `graphmill profile` and Perfetto")
    add_rank_flags(parser)


def _add_predict_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the folder that training wrote, or a stream's")
    add("-o", "--out", type=Path, required=True, metavar="FILE", help="ending in .parquet, .csv, .tsv or .csv.gz")
    add(
        "--embeddings", action="store_true", help="add each node's last hidden layer; of other tasks, write those alone"
    )
    add("--split", type=split_name, metavar="NAME", help="only the nodes or edges of train, valid or test")
    add("--ids", type=Path, metavar="F", help="only the nodes that this table lists")
    add("--node-type", metavar="NAME", help="with --embeddings: only this type")
    add(
        "-k",
        "--top-k",
        type=whole(1, MAX_TOP_K),
        metavar="K",
        help="of a link run: the K likeliest for each (default 10)",
    )
    add("--candidates", type=Path, metavar="F", help="choose among these ids; or with two columns, score these pairs")
    add("--as-of", metavar="COLUMN|TIME|end", help="predict from what was known then (default: as the run was trained)")
    add_version_flag(add)
    add("--encoding", type=encoding, metavar="NAME", help="of those files, if it is not UTF-8")
    add("--keep-known", action="store_true", help="recommend what a node is linked to already, too")
    add(
        "--store",
        type=Path,
        metavar="STORE",
        help="the run's store if it has moved, a partition, or a new store of the same schema",
    )
    add("--graph-name", metavar="NAME", help=f"in place of the run's store: {_SHARED}")
    add("--memory", type=size, metavar="SIZE", help=_MEMORY)
    add("--direct-io", action="store_const", const=True, help=_DIRECT)
    add_verbatim_flag(add)
    add("--force", action="store_true", help="replace FILE")
    add_mode_flag(add)
    add_rank_flags(parser)


def model_name(text: str) -> str:
    name = text.lower().replace("-", "_")
    return {"graphsage": "sage", "r_gcn": "rgcn"}.get(name, name)


def fanout(text: str) -> list[int]:
    parts = re.split(r"\s*,\s*|\s+", text.strip().removeprefix("[").removesuffix("]").strip())
    if len(parts) > MAX_LAYERS or not all(re.fullmatch(r"-1|[0-9]{1,9}", part) for part in parts):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of numbers. Give the neighbours to sample for each layer (at most {MAX_LAYERS}), "
            "such as 10,10,10; -1 takes all."
        )
    return [int(part) for part in parts]


def typed_fanout(text: str) -> tuple[str, list[int]]:
    edge_type, _, counts = text.rpartition("=")
    return edge_type.strip() or "*", fanout(counts)


def run_train(args: argparse.Namespace) -> Result:
    expect(args.store, STORE, PARTITION)
    source = args.store or args.graph_name or args.dataset or "gnn"
    args.out = args.out or Path(f"{Path(source).resolve().name}-run")

    from graphmill.kernels.compiler.ahead import compile_ahead

    if not args.memory:
        compile_ahead("gnn", args.task, args.model, args.precision)  # While PyTorch loads.

    from graphmill.partition.reader import holds_whole_graphs
    from graphmill.training.gnn.train import train

    _use_num_gpus(args)
    names = [
        *(vars(args).keys() & GnnSettings.__struct_fields__),
        "num_neighbors",
        "n_layers",
        "graph_name",
        "dataset",
        "num_feats",
        "preset",
        "resume",
        "force",
        "mode",
        "precision",
        "num_workers",
        "procs",
        "rank_timeout",
        "cache",
        "memory",
        "direct_io",
        "profile",
    ]
    given = {name: getattr(args, name) for name in names}
    given["fanout"] = args.fanout and dict(args.fanout)
    if holds_whole_graphs(args.store):
        from graphmill.api.train import train as train_any
        from graphmill.cli.train import format_results as format_search

        given |= {"model": args.model or "gin"}
        found = train_any(args.store, args.out, **given)
        return job_result(found, f"{format_search(found)}\nNext: graphmill predict {quoted(args.out)} --out FILE.csv")
    results = train(args.store, args.out, **given)
    run = quoted(args.out)
    onwards = f"Next: graphmill gnn predict {run} --out predictions.csv\n{other_uses(run)}"
    return job_result(results, f"{format_results(results)}\n{onwards}")


def _use_num_gpus(args: argparse.Namespace) -> None:
    if args.num_gpus == 0:
        args.mode = args.mode or CPU_MODE
    elif args.num_gpus and args.mode != CPU_MODE:
        import torch

        from graphmill.runtime.ranks import launched_rank

        if (present := torch.cuda.device_count()) < args.num_gpus:
            instead = f"this uses {present}" if present else "this runs on the CPU"
            log.warning(f"--num-gpus {args.num_gpus}: PyTorch sees {present or 'no GPU'}, so {instead}")
        if launched_rank() is None:
            args.procs = max(args.procs, min(args.num_gpus, present))


def describe_model(summary: dict[str, Any]) -> str:
    """A run in a few words, from what `graphmill info` knows of it."""
    model = summary["model"]
    classes = f", {len(model['classes']):,} classes" if model["classes"] else ""
    return f"{model['kind']} run{' on edges' if summary['task'] == 'edge' else ''}{classes}"


def format_results(results: dict[str, Any]) -> str:
    timing = f" ({results['step_ms']:.1f} ms each)" if results["step_ms"] else ""
    best = f"; the best epoch was {results['best_epoch']}" if results["best_epoch"] else ""
    early = ", stopped early" if results["ended_by"] == "patience" else ""
    lines = [f"{results['steps']:,} steps{timing} in {results['train_seconds']:.1f} s{early}{best}"]
    if fetched := results.get("fetched_bytes_per_step"):
        hits = results["cache_hit_rate"]
        cached = "" if hits is None else f"; their caches held {hits:.0%} of the remote rows"
        lines.append(f"the ranks fetched {format_size(fetched)} a step{cached}")
    scores = {
        split: {key.removeprefix(f"{split}_"): value for key, value in results.items() if key.startswith(f"{split}_")}
        for split in ("valid", "test")
    }
    scores |= {f"test, {name.replace('_', ' ')}": metrics for name, metrics in results.get("baselines", {}).items()}
    for split, metrics in scores.items():
        if figures := [f"{name} {value:.4f}" for name, value in metrics.items() if value is not None]:
            lines.append(f"{split}: {', '.join(figures)}")
    return "\n".join(lines)


def run_predict(args: argparse.Namespace) -> Result:
    expect(args.run, RUN, STREAM)

    from graphmill.api.predict import predict

    names = [
        "embeddings",
        "split",
        "ids",
        "node_type",
        "top_k",
        "candidates",
        "keep_known",
        "as_of",
        "version",
        "encoding",
        "store",
        "graph_name",
        "memory",
        "direct_io",
        "verbatim",
        "mode",
        "force",
        "procs",
        "rank_timeout",
    ]
    results = predict(args.run, args.out, **{name: getattr(args, name) for name in names})
    return job_result(results, f"{results['out']}: {results['rows']:,} predictions in {results['seconds']:.1f} s")
