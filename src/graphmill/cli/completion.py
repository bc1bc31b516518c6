"""What the commands print of a search on triples."""

from __future__ import annotations

import argparse
from typing import Any

from graphmill.cli import kge, kge_queries
from graphmill.cli.command import Result
from graphmill.cli.question import given_flags
from graphmill.cli.ranks import job_result, rank_flags
from graphmill.support.errors import InputError
from graphmill.training.auto.summary import format_figure

_PARTS = "head", "relation", "tail"
_FLAGS = *_PARTS, "queries", "ask", "ids", "split", "at", "examples", "embeddings", "memory", "store", "top_k"
_OF_ANSWERS = "candidates", "candidate_type", "keep_known", "exclude_known", "names"


def predict(args: argparse.Namespace) -> Result:
    from graphmill.api.predict import predict as predict_any

    if args.out is None and (args.embeddings or not given_flags(args, *_PARTS, "queries", "ids")):
        raise InputError("give two of --head, --relation and --tail; or for the answers of all, add --out FILE.")
    flags = given_flags(args, *_FLAGS, *_OF_ANSWERS, "encoding", "time_format", "verbatim", "force", "version")
    found = predict_any(args.run, args.out, **flags, **rank_flags(args))
    if args.out is not None:
        return job_result(found, f"{found['out']}: {found['rows']:,} predictions in {found['seconds']:.1f} s")
    if len(found) > kge_queries.MAX_PRINTED:
        raise InputError(f"{len(found):,} answers are too many to print. Write them to a file with --out.")
    rows = [
        row | {"time": str(row["time"]).removesuffix(" 00:00:00")} if hasattr(row.get("time"), "date") else row
        for row in found.to_pylist()
    ]
    wanted = {"id": False, "prediction": False, "query": args.queries, "known": any(row["known"] for row in rows)}
    shown = [{key: cell for key, cell in row.items() if wanted.get(key, True)} for row in rows]
    queries = len({row.get("query", row.get("id")) for row in rows})
    return job_result({"queries": queries, "predictions": rows}, "" if args.json else kge_queries.format_rows(shown))


def format_test(results: dict[str, Any]) -> str:
    if results["mrr"] is None:
        return "There are no test triples."
    lines = [f"{results['split']}, filtered: {kge.format_ranks(results)}"]
    lines += [
        f"{results['split']}, {name}: mrr {format_figure(own['mrr'])}" for name, own in results["baselines"].items()
    ]
    return "\n".join(lines)


def format_run(summary: dict[str, Any]) -> list[str]:
    """The lines above its results."""
    model, results = summary["model"], summary["results"]
    search, sizes = model["search"], f"{model['entities']:,} entities, {model['relations']:,} relations"
    lines = [f"{summary['path']}: {summary['status']} search on triples{' with times' * search['timed']}, {sizes}"]
    lines.append(summary["store_problem"] or f"store: {summary['store']['path']}")
    if not results:
        planned = ["rules"] * search["plan"]["rules"] + [trial["name"] for trial in search["plan"]["embeddings"]]
        return [*lines, f"planned: {', '.join(planned)}. `graphmill train --resume` goes on with it."]
    lines.append(f"path rules: {results['rules']:,}")
    return lines + [f"embeddings: those of {search['best_embedding']}"] * bool(search["best_embedding"])


def format_rules(results: dict[str, Any]) -> str:
    lines = [f"{line['confidence']:10.3f}  {line['support']:7,}  {line['rule']}" for line in results["rules"]]
    return "\n".join(["confidence  support  rule", *lines]) if lines else ""


def format_paths(results: dict[str, Any]) -> list[str]:
    when = f" at {results['time']}" if "time" in results else ""
    known = "is known. It has" if results["known"] else "has"
    head = f"{_fact(results['triple'])}{when} {known} rank {results['rank']:,}, and score {results['score']:.3f}."
    parts = [
        f"{line['rule']}\n  confidence {line['confidence']:.3f}, support {line['support']:,}"
        + f", one of {line['instances']:,} paths" * (line["instances"] > 1)
        + "".join(f"\n    {_fact(fact)}" for fact in line["path"])
        for line in results["paths"]
    ]
    return [head, *(parts or ["No rule supports it."])]


def _fact(fact: dict[str, Any]) -> str:
    when = (
        f", on {fact['time']}" + f" and {fact['times'] - 1:,} times before" * (fact["times"] > 1)
        if "times" in fact
        else ""
    )
    return " -> ".join(kge_queries.format_cell(fact, part) for part in _PARTS) + when
