"""`graphmill dglke train`, `eval`, `predict`, `emb_sim` and `to_run`

Long flags are declared with `-`, which is how `main` hands them on, however they were written.
"""

import argparse
import logging
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from graphmill.cli.command import Commands, Result, add_command, add_group, add_verbatim_flag, real, whole
from graphmill.cli.hardware import add_precision_flag
from graphmill.cli.paths import quoted
from graphmill.dglke import options as known
from graphmill.dglke.options import DataOptions, ModelOptions, QueryOptions, RankingOptions, TrainingOptions
from graphmill.runtime.modes import CPU_MODE, PINNED, RESIDENT
from graphmill.settings.kge import MAX_BATCH, MAX_DIM, MAX_NEGATIVES
from graphmill.support.errors import printable
from graphmill.support.threads import MAX_THREADS, set_threads, thread_count

if TYPE_CHECKING:
    from graphmill.dglke.saved import SavedModel
    from graphmill.runtime.hardware import HardwareRequest

Options = TypeVar("Options")

_WITHOUT_MEANING = ("rel_part", "async_update", "force_sync_interval")
_NUMBER, _POSITIVE = real("", lambda value: True), real("above 0", lambda value: value > 0)
_AT_LEAST_ZERO = real("of at least 0", lambda value: value >= 0)

log = logging.getLogger("graphmill")


def register(commands: Commands) -> None:
    summary = "Run DGL-KE's commands, with its flags, formats and files."
    actions = add_group(commands, "dglke", summary)

    def command(name: str, summary: str, run: Callable[[argparse.Namespace], Result], *adders: Any) -> None:
        parser = add_command(actions, name, summary, run)
        parser.allow_abbrev = True  # DGL-KE's own scripts shorten flags.
        parser.epilog = "Flags may be written with _ for -, and shortened."
        parser.set_defaults(stdout=sys.stdout)  # While a command runs, `sys.stdout` leads to stderr.
        for add_flags in adders:
            add_flags(parser)

    shared = _data_flags, _ranking_flags, _hardware_flags
    command("train", "As dglke_train: train a model, and save it.", run_train, _training_flags, *shared)
    command("eval", "As dglke_eval: rank the test triples.", run_eval, _saved_model_flags, *shared)
    command("predict", "As dglke_predict: list the best triples.", run_predict, _predict_flags)
    command("emb_sim", "As dglke_emb_sim: list the most alike rows.", run_emb_sim, _emb_sim_flags)
    summary = "Make a run for `graphmill kge` and Python of a model that DGL-KE saved."
    command("to_run", summary, run_to_run, _run_flags, _saved_model_flags, _data_flags)


def _data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the data").add_argument
    add("--data-path", type=Path, default="data", metavar="DIR", help="default: data")
    add("--dataset", metavar="NAME", help="FB15k (the default), FB15k-237, wn18, wn18rr, Freebase, or a name for yours")
    add("--format", default="built_in", help="built_in, raw_udd_hrt (names) or udd_hrt (ids), in any column order")
    add("--data-files", nargs="+", metavar="FILE", help="in DIR: [entity map, relation map,] train [, valid, test]")
    add("--delimiter", type=lambda text: text.replace("\\t", "\t"), default="\t", metavar="C", help="default: a tab")


def _training_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--model-name", choices=known.MODELS, default=known.DEFAULT_MODEL, help="TransE (the default) is TransE_l2")
    add("--hidden-dim", type=whole(1, MAX_DIM), default=400, metavar="N", help="default: 400")
    add("-g", "--gamma", type=_NUMBER, default=known.DEFAULT_GAMMA, metavar="X", help="default: 12")
    add("-de", "--double-ent", action="store_true", help="entities have twice N floats")
    add("-dr", "--double-rel", action="store_true", help="relations have twice N floats")

    add = parser.add_argument_group("training").add_argument
    add("--max-step", type=whole(1, 1 << 40), default=80_000, metavar="N", help="for each process (default 80000)")
    add("--batch-size", type=whole(1, MAX_BATCH), default=1024, metavar="N", help="default: 1024")
    add("--neg-sample-size", type=whole(1, MAX_NEGATIVES), default=256, metavar="N", help="default: 256")
    add("--neg-deg-sample", action="store_true", help="add a chunk's own answers to its negatives")
    add("--lr", type=_POSITIVE, default=0.01, metavar="X", help="Adagrad's learning rate (default 0.01)")
    add("-adv", "--neg-adversarial-sampling", action="store_true", help="weigh negatives by their scores")
    add("-a", "--adversarial-temperature", type=_AT_LEAST_ZERO, default=1.0, metavar="X", help="default: 1")
    add("-rc", "--regularization-coef", type=_AT_LEAST_ZERO, default=2e-6, metavar="X", help="default: 2e-6")
    add("-rn", "--regularization-norm", type=whole(0, 9), default=3, metavar="N", help="default: 3")
    add("--loss-genre", choices=known.LOSSES, default="Logsigmoid", help="the first three are one loss")
    add("-pw", "--pairwise", action="store_true", help="Hinge or Logistic of a positive's lead over a negative")
    add("-m", "--margin", type=_NUMBER, default=1.0, metavar="X", help="of Hinge (default 1)")
    add("--has-edge-importance", action="store_true", help="a fourth column weighs each triple")

    add = parser.add_argument_group("the output").add_argument
    add("--save-path", type=Path, default="ckpts", metavar="DIR", help="gets a folder for each run (default ckpts)")
    add("--no-save-emb", action="store_true", help="leave that folder empty")
    add("-log", "--log-interval", type=whole(1), default=1000, metavar="STEPS", help="default: 1000")
    add("--valid", action="store_true", help="rank the validation triples while training")
    add("--eval-interval", type=whole(1), default=10_000, metavar="STEPS", help="default: 10000")
    add("--test", action="store_true", help="rank the test triples at the end")

    add = parser.add_argument_group("accepted, and without meaning here").add_argument
    add("--rel-part", action="store_true", help="has no effect")
    add("--async-update", action="store_true", help="has no effect")
    add("--force-sync-interval", type=int, metavar="STEPS", help="has no effect")
    add_precision_flag(add)


def _saved_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model", "What is left out comes from its config.json.").add_argument
    add("--model-path", type=Path, default="ckpts", metavar="DIR", help="the folder that training saved")
    add("--model-name", choices=known.MODELS, help="default: that of config.json")
    add("-g", "--gamma", type=_NUMBER, metavar="X", help="default: that of config.json")
    add("--hidden-dim", type=whole(1), metavar="N", help="is only compared with the saved arrays")
    add("-de", "--double-ent", action="store_true", help="likewise")
    add("-dr", "--double-rel", action="store_true", help="likewise")
    add("--loss-genre", choices=known.LOSSES, help="has no effect on ranks")


def _ranking_flags(parser: argparse.ArgumentParser) -> None:
    add_verbatim_flag(parser.add_argument)  # for the id maps
    add = parser.add_argument_group("ranking").add_argument
    add("--neg-sample-size-eval", type=int, default=-1, metavar="N", help="candidates (default -1: every entity)")
    add("--neg-deg-sample-eval", action="store_true", help="add a batch's answers to the sampled candidates")
    add("--batch-size-eval", type=whole(1), default=8, metavar="N", help="the size of that batch (default 8)")
    add("--eval-percent", type=_POSITIVE, default=1.0, metavar="P", help="the fraction of triples to rank (default 1)")
    add("--no-eval-filter", action="store_true", help="let other known answers count against an answer")


def _hardware_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hardware", "By default every core is used.").add_argument
    add("--num-proc", type=whole(1, MAX_THREADS), metavar="N", help="times --num-thread gives the threads")
    add("--num-thread", type=whole(1, MAX_THREADS), metavar="N", help="threads for each of --num-proc")
    add("--gpu", type=int, nargs="+", default=[-1], metavar="ID", help="the first is used; -1 is the CPU")
    add("--mix-cpu-gpu", action="store_true", help="with --gpu: keep the entities' rows in host memory")


def _query_flags(parser: argparse.ArgumentParser, formats: tuple[str, ...], modes: dict[str, int | None]) -> None:
    add = parser.add_argument
    add("--format", choices=formats, required=True, help="a letter is a list, and * stands for every id")
    add("--data-files", nargs="+", metavar="FILE", help="the lists, with an id on each line")
    add("--raw-data", action="store_true", help="the lists and the result hold names")
    add(
        "--exec-mode", choices=modes, default="all", help="the best of all combinations, line by line, or for each item"
    )
    add("--topK", dest="top_k", type=whole(1), default=10, metavar="K", help="default: 10")
    add("--output", type=Path, default="result.tsv", metavar="FILE", help="default: result.tsv")
    add_verbatim_flag(add)
    add("--gpu", type=int, nargs=1, default=[-1], metavar="ID", help="the CPU is used instead")


def _predict_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model-path", type=Path, default="ckpts", metavar="DIR", help="the folder that training saved")
    add("--score-func", choices=["none", "logsigmoid"], default="none", help="none leaves gamma out")
    add("--entity-mfile", type=Path, metavar="FILE", help="the entities' ids and names, for --raw-data")
    add("--rel-mfile", type=Path, metavar="FILE", help="the relations'")
    _query_flags(parser, known.TRIPLE_FORMATS, known.TRIPLE_MODES)


def _emb_sim_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--emb-file", type=Path, required=True, metavar="FILE", help="a .npy file with a row for each id")
    add("--sim-func", choices=known.SIMILARITIES, default="cosine", help="l2 and l1 are negated distances")
    add("--mfile", type=Path, metavar="FILE", help="the rows' ids and names, for --raw-data")
    _query_flags(parser, known.PAIR_FORMATS, known.PAIR_MODES)


def _run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--out", type=Path, required=True, metavar="RUN", help="gets the model and a store of the data"
    )
    parser.add_argument("--force", action="store_true", help="replace a run that is in RUN")


def run_train(args: argparse.Namespace) -> Result:
    from graphmill.dglke.evaluation import metric_lines
    from graphmill.dglke.training import train

    def say(text: str) -> None:
        print(printable(text), file=sys.stderr if args.json else args.stdout, flush=True)

    hardware_request = _use_hardware(args)
    args.dataset = known.DEFAULT_DATASET if args.dataset is None else args.dataset
    data, model = _pick(DataOptions, args), _pick(ModelOptions, args)
    results = train(
        data, model, _pick(TrainingOptions, args), _pick(RankingOptions, args), args.seed or 0, say, hardware_request
    )
    if not args.test:
        return Result(results, "", silent=not args.json)
    lines = metric_lines(results, "Test", args.num_proc, " :")
    return Result(results, "\n".join([*lines, f"testing takes {results['eval_seconds']:.3f} seconds"]))


def run_eval(args: argparse.Namespace) -> Result:
    from graphmill.dglke.data import DataFiles
    from graphmill.dglke.evaluation import evaluate, metric_lines

    hardware_request = _use_hardware(args)
    ranking, saved = _pick(RankingOptions, args), _load(args)
    results = evaluate(saved, DataFiles.find(_pick(DataOptions, args)), ranking, args.seed or 0, hardware_request)
    lines = metric_lines(results, "Test", args.num_proc)
    return Result(results, "\n".join([*lines, f"Test takes {results['eval_seconds']:.3f} seconds"]))


def run_predict(args: argparse.Namespace) -> Result:
    from graphmill.dglke.queries import predict

    _without_gpu(args)
    options = _pick(QueryOptions, args)
    return _written(args, predict(args.model_path, options, args.score_func, args.entity_mfile, args.rel_mfile))


def run_emb_sim(args: argparse.Namespace) -> Result:
    from graphmill.dglke.queries import emb_sim

    _without_gpu(args)
    return _written(args, emb_sim(args.emb_file, _pick(QueryOptions, args), args.sim_func, args.mfile))


def run_to_run(args: argparse.Namespace) -> Result:
    from graphmill.dglke.conversion import to_run
    from graphmill.dglke.data import DataFiles

    saved = _load(args)
    results = to_run(saved, DataFiles.find(_pick(DataOptions, args)), args.out, args.force)
    counts = f"{results['entities']:,} entities and {results['relations']:,} relations"
    return Result(
        results, f"{args.out}: {counts}\nNext: graphmill kge predict {quoted(args.out)} --head H --relation R"
    )


def _pick(options: type[Options], args: argparse.Namespace) -> Options:
    names = [field.name for field in fields(options)]  # type: ignore[arg-type]
    return options(**{name: getattr(args, name) for name in names if name in args})


def _load(args: argparse.Namespace) -> "SavedModel":
    from graphmill.dglke.saved import load

    saved = load(args.model_path, args.model_name, args.dataset, args.gamma)
    args.dataset, width = saved.dataset, saved.embeddings.entities.width
    if args.hidden_dim and (given := args.hidden_dim * (1 + args.double_ent)) != width:
        log.warning(f"{saved.folder}: its entities have {width:,} floats, which is used, and the flags say {given:,}.")
    return saved


def _written(args: argparse.Namespace, counts: dict[str, int]) -> Result:
    return Result({"out": str(args.output), **counts}, f"Inference Done\nThe result is saved in {args.output}")


def _use_hardware(args: argparse.Namespace) -> "HardwareRequest":
    """Set the threads, and `num_proc` to the number of processes that DGL-KE would run."""
    from graphmill.runtime.hardware import HardwareRequest

    gpus, precision = [number for number in args.gpu if number >= 0], vars(args).get("precision")
    asked = (args.num_proc or args.num_thread) and (args.num_proc or 1) * (args.num_thread or 1)
    if not gpus and asked and not args.threads:
        if asked > thread_count():
            log.info(f"--num_proc and --num_thread ask for {asked} threads, and there are cores for {thread_count()}")
        set_threads(min(asked, thread_count()))
    args.num_proc = max(args.num_proc or 1, len(args.gpu))
    if idle := [f"--{name}" for name in _WITHOUT_MEANING if getattr(args, name, None)]:
        log.info(f"{', '.join(idle)}: accepted, and without meaning here, where threads share one model in memory")
    if not gpus:
        return HardwareRequest(CPU_MODE, precision)
    mode = PINNED if args.mix_cpu_gpu else RESIDENT
    log.info(f"--gpu stands for --mode {mode}, on GPU {gpus[0]} alone")
    return HardwareRequest(mode, precision, gpus[0])


def _without_gpu(args: argparse.Namespace) -> None:
    if max(args.gpu) >= 0:
        log.warning("--gpu: queries run on the CPU here, so its cores are used instead")
