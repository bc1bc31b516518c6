"""`gm.evaluate` and `gm.explain`, for any run."""

import time
from pathlib import Path
from typing import Any

from msgspec import Struct

from graphmill.api.frames import takes_frames
from graphmill.api.jobs import load_sent, opened_together, plugins_to_send, task_of_run
from graphmill.api.results import Evaluation, Explanation
from graphmill.ingest.options import Options
from graphmill.runtime.modes import TIMEOUT
from graphmill.runtime.ranks import Ranks, run_job
from graphmill.runtime.run_folder import AUTO, COMPLETION, GRAPHS, RECOMMENDER, SEARCHES, RunFolder, RunRecord
from graphmill.stream.ledger import is_stream, read_ledger
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes

_OF_NO_LABELS = {RECOMMENDER: "a recommender", COMPLETION: "a model of triples", "kge": "a model of triples"}


@takes_frames
def evaluate(
    run: str | Path,
    *,
    store: str | Path | None = None,
    examples: str | Path | None = None,
    encoding: str | None = None,
    time_format: str | None = None,
    memory: int | str | None = None,
    score: Any = None,
    version: int | None = None,
    procs: int = 1,
    rank_timeout: float = TIMEOUT,
) -> Evaluation:
    """Score a run on labels that it has not learned from: by default, its test.

    Args:
        store: A newer store, a graph or a dict of data frames, whose labels the run has not all seen.
        examples: A table or a file of `id`, `label` and, if the run has them, `time`.
        score: The function that a knowledge-graph run was trained with, if it was one of your own.
        version: Of a stream's folder, by default the latest. It is scored on `examples` or on what came after it.
        procs: Ranks that divide the work.

    Returns:
        What `graphmill eval --json` prints, as a dict that shows itself as a table.
    """
    from graphmill.prediction.opening import refuse_flags

    options, path = Options(encoding=encoding, time_format=time_format), Path(examples) if examples else None
    if is_stream(run := Path(run)):
        from graphmill.prediction.streams.evaluation import evaluate as evaluate_version
        from graphmill.stream.versions import OpenVersion

        refuse_flags(run, "a stream's folder", store=store, score=score, memory=memory, time_format=time_format)
        return Evaluation(evaluate_version(OpenVersion.read(run, version), path, options))
    refuse_flags(run, "no stream's folder", version=version)
    task = task_of_run(run, rank_timeout)
    if task == GRAPHS:
        refuse_flags(run, "a model of whole graphs", score=score, memory=memory)
    if task == "kge" and score is not None:
        from graphmill.prediction.kge.trained_model import load

        refuse_flags(run, "a model of triples", examples=examples)
        return _of_embeddings(run, RunFolder(run).read_record(), load(run, store=store, score=score).evaluate())
    if task in _OF_NO_LABELS:
        refuse_flags(run, _OF_NO_LABELS[task], examples=examples, score=score)
    refuse_flags(run, "no model of triples", score=score)
    files = run, Path(store) if isinstance(store, str) else store, path
    request = _Request(*files, encoding, time_format, as_bytes(memory), plugins_to_send(procs))
    work = _evaluate_search if task in SEARCHES else _evaluate_embeddings if task == "kge" else _evaluate_network
    return Evaluation(run_job(work, request, procs=procs, timeout=rank_timeout))


class _Request(Struct):
    run: Path
    store: Path | None
    examples: Path | None
    encoding: str | None
    time_format: str | None
    memory: int | None
    plugins: list[str]

    def started(self, ranks: Ranks) -> Options:
        load_sent(ranks, self.plugins)
        ranks.require_equal(
            {"whether --examples is given": self.examples is not None, "--memory": self.memory is not None}
        )
        return Options(encoding=self.encoding, time_format=self.time_format)


def _evaluate_search(ranks: Ranks, request: _Request) -> dict[str, Any]:
    options = request.started(ranks)
    with opened_together(ranks, request.run, request.store) as (run, store):
        if (record := RunFolder(run).read_record()).task == AUTO:
            from graphmill.prediction.auto.evaluation import evaluate as evaluate_labels
            from graphmill.prediction.auto.predictor import AutoPredictor

            found = evaluate_labels(AutoPredictor(run, store, request.memory, ranks), request.examples, options)
        elif record.task == GRAPHS:
            from graphmill.prediction.graphs.predictor import GraphsPredictor

            found = GraphsPredictor(run, store, ranks).evaluate(request.examples, options)
        elif record.task == RECOMMENDER:
            from graphmill.prediction.links.evaluation import evaluate as evaluate_lists
            from graphmill.prediction.links.predictor import LinkPredictor

            found = evaluate_lists(LinkPredictor(run, store, None, request.memory, ranks))
            found = {**record.results, "period": None, "drift": None, **found, "settings": record.settings}
        else:
            from graphmill.prediction.completion.evaluation import evaluate as evaluate_completion
            from graphmill.training.completion.model import RunModel

            found = evaluate_completion(RunModel(run, store, ranks))
    return found | {"run": str(request.run)}


def _evaluate_embeddings(ranks: Ranks, request: _Request) -> dict[str, Any]:
    from graphmill.tasks.triple_evaluation import EvalOptions
    from graphmill.training.kge.evaluation import EvaluationRequest, evaluate_run

    record = ranks.broadcast_json(None if ranks.rank else RunFolder(request.run).read_record(), RunRecord)
    if ranks.agreed(_is_other_store(record, request.store)):
        return _evaluate_search(ranks, request)
    found = evaluate_run(ranks, EvaluationRequest(request.run, request.store, None, EvalOptions()))
    return _of_embeddings(request.run, record, found)


def _of_embeddings(run: Path, record: RunRecord, found: dict[str, Any]) -> Evaluation:
    return _with_record(run, record, found | {"metric": "mrr", "examples": {"test": found["triples"]}})


def _evaluate_network(ranks: Ranks, request: _Request) -> dict[str, Any]:
    from graphmill.prediction.gnn.evaluation import evaluate as evaluate_network
    from graphmill.prediction.gnn.run_predictor import RunPredictor
    from graphmill.sources.opening import MemoryLimit

    options, started = request.started(ranks), time.monotonic()
    predictor = RunPredictor.open(request.run, request.store, limit=MemoryLimit(request.memory), ranks=ranks)
    found = {"test_accuracy": None, "test_interval": None, **evaluate_network(predictor, request.examples, options)}
    return _with_record(request.run, predictor.record, found | {"eval_seconds": time.monotonic() - started})


def _with_record(run: Path, record: RunRecord, found: dict[str, Any]) -> Evaluation:
    kept = {key: value for key, value in record.results.items() if not key.startswith("test_")}
    results = {"run": str(run), **kept, "period": None, "drift": None, **found, "settings": record.settings}
    return Evaluation(as_only_trial(results, triples=record.task == "kge"))


def _is_other_store(record: RunRecord, store: str | Path | None) -> bool:
    from graphmill.partition import is_partition, open_partition
    from graphmill.store import open_store

    if store is None:
        return False
    return (open_partition(store).graph if is_partition(store) else open_store(store)).digest != record.store.digest


def as_only_trial(results: dict[str, Any], *, triples: bool) -> dict[str, Any]:
    """The results of one model, with the keys that those of a search have."""
    name, figure = results["settings"]["model"], f"valid_{results['settings'].get('metric', 'mrr')}"
    tried = {"model": name, "kind": "embeddings" if triples else "network", figure: results.get(figure)}
    return {"baselines": {}, **results, "model": name, "tried": [tried | {"interval": None}]}


@takes_frames
def explain(
    run: str | Path,
    id: object = None,
    *,
    at: object = None,
    store: str | Path | None = None,
    top: int = 10,
    names: str | Path | None = None,
    encoding: str | None = None,
    head: object = None,
    relation: object = None,
    tail: object = None,
    score: Any = None,
    version: int | None = None,
) -> Explanation:
    """What matters to a run: overall, for one `id`, or for a triple of `head`, `relation` and `tail`.

    Args:
        at: The time as of which the id is judged.
        store: A newer store, a graph or a dict of data frames.
        top: The length of each list.

    Returns:
        What `graphmill explain --json` prints, as a dict that shows itself as a table.
    """
    from graphmill.prediction.opening import published, refuse_flags

    if not isinstance(top, int) or top < 1:
        raise InputError(f"the top {top!r} cannot be listed. Give a whole number of at least 1.")
    if is_stream(run := Path(run)) and read_ledger(run).task is None:
        from graphmill.api import streams

        others = {"head": head, "relation": relation, "tail": tail, "names": names, "score": score}
        refuse_flags(run, "a stream's folder", at=at, store=store, **others)
        return Explanation(streams.explain(run, version, id, top))
    if is_stream(run) and read_ledger(run).task == COMPLETION:
        from graphmill.api import completion

        return Explanation(
            completion.explain(run, id, (head, relation, tail), at, store, top, names, encoding, version)
        )
    if (current := published(run, version, at, store=store)) is None:
        refuse_flags(run, "no stream's folder", version=version)
    record = current.record if current else RunFolder(run).read_record()
    by_paths = any(one is not None for one in (head, relation, tail, names))
    if record.task == COMPLETION or (record.task == "kge" and (by_paths or _is_other_store(record, store))):
        from graphmill.api import completion

        refuse_flags(run, "explained by its paths", score=score)
        return Explanation(completion.explain(run, id, (head, relation, tail), at, store, top, names, encoding))
    if record.task == RECOMMENDER:
        from graphmill.prediction.links import explanation as of_links
        from graphmill.prediction.links.predictor import LinkPredictor

        refuse_flags(run, "a recommender", head=head, relation=relation, tail=tail, score=score)
        (lists := current or LinkPredictor(run, store, at)).read_names(names, encoding)
        found = (
            of_links.explain_overall(lists, top)
            if id is None
            else of_links.explain_one(lists, lists.sources.numbers([id]), top)
        )
        when = {} if id is None or at is None else {"time": str(at)}
        return Explanation({"run": str(run), "model": record.results["model"], **found, **when})
    refuse_flags(run, "no model of triples", head=head, relation=relation, tail=tail, names=names)
    if record.task == "kge":
        from graphmill.prediction.kge import explanation as of_triples
        from graphmill.prediction.kge.predictor import TriplePredictor

        refuse_flags(run, "a model of triples", at=at)
        triples = TriplePredictor.of_run(run, Path(store) if store else None, score)
        found = of_triples.explain_overall(triples, top) if id is None else of_triples.explain_one(triples, id, top)
        return Explanation({"run": str(run), "model": record.settings["model"], **found})
    refuse_flags(run, "no model of triples", score=score)
    if record.task == GRAPHS:
        from graphmill.prediction.graphs import explanation as of_graphs
        from graphmill.prediction.graphs.predictor import GraphsPredictor

        refuse_flags(run, "a model of whole graphs", at=at)
        graphs = current or GraphsPredictor(run, store)
        if id is None:
            return Explanation(of_graphs.explain_overall(graphs, top) | {"run": str(run)})
        return Explanation(of_graphs.explain_one(graphs, int(graphs.index.numbers([id])[0]), top) | {"run": str(run)})
    if record.task == AUTO:
        from graphmill.prediction.auto.explanation import explain_one, explain_overall
        from graphmill.prediction.auto.predictor import AutoPredictor

        predictor = current or AutoPredictor(run, store)
        found = explain_overall(predictor, at, top) if id is None else explain_one(predictor, id, at, top)
        return Explanation(found | {"run": str(run)})
    from graphmill.prediction.gnn import explanation
    from graphmill.prediction.gnn.run_predictor import RunPredictor

    network = current or RunPredictor.open(run, store, as_of=at)
    found = explanation.explain_overall(network, top) if id is None else explanation.explain_one(network, id, top)
    when = {} if id is None or at is None else {"time": str(at)}
    return Explanation({"run": str(run), "model": record.settings["model"], **found, **when})
