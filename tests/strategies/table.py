"""The manual's table of tasks by source and strategy. `python -m tests.strategies.table` writes it.

A cell is filled only by a test: cases of the conformance suite, or one that `ELSEWHERE` names. For another source,
add a line to `COLUMNS`; for another task, one to `TASKS`.
"""

import re
from importlib import import_module
from pathlib import Path

from tests.strategies.cases import CASES, SEARCHES

PAGE = Path(__file__).parents[2] / "docs/distributed.md"
ALONE, RANKS, PARTS, STREAM = "A store, one process", "A store, ranks", "Parts, ranks", "A stream"

# What the manual calls each strategy.
STRATEGIES = {
    "DataParallel": "examples",
    "SharedNegatives": "examples",
    "Partitioned": "examples",
    "PartitionedPlain": "examples",
    "SplitLayers": "layers",
    "PartitionedStack": "layers",
    "SharedHistory": "history",
    "PartitionedHistory": "history",
    "EstimatorTrainer": "one fit",
}


def _task(case):
    return case.own_settings.get("task") or {"fraud": "edge"}.get(case.store, "node")


def _model(case):
    return case.own_settings.get("model")


SEARCH, RECOMMENDER_SEARCH = "`graphmill train`: graph features, trees, SQL questions", "`graphmill train --task link`"
WHOLE_GRAPHS = "Labels of whole graphs"
TRIPLES, COMPLETION = "Triples: `kge train`", "`graphmill train` on triples"
# By the run's task: a search's row, and what its ranks divide.
SEARCH_ROWS = {
    "auto": (SEARCH, "features"),
    "recommender": (RECOMMENDER_SEARCH, "sources"),
    "graphs": (WHOLE_GRAPHS, "examples"),
    "completion": (COMPLETION, "tables, queries"),
}

# A case counts for the first task that it is of.
TASKS = {
    "Embeddings: `--task embed`, `node2vec`": lambda case: _task(case) == "embed" or _model(case) == "node2vec",
    "Links: `--decoder pair`": lambda case: case.own_settings.get("decoder") == "pair",
    "Links: `lightgcn`, `sasrec`": lambda case: _model(case) in ("lightgcn", "sasrec"),
    "Links, with types, weights or times": lambda case: _task(case) == "link",
    "Labelled edges": lambda case: _task(case) == "edge",
    "Nodes with types, weights or times; `rgcn`": lambda case: case.store in ("typed", "dated", "friends", "amounts"),
    "Nodes: numbers": lambda case: case.store == "numbers",
    "Nodes: several labels": lambda case: case.store == "several",
    "Nodes: classes": lambda case: True,
}
ROWS = [*reversed(TASKS), SEARCH, RECOMMENDER_SEARCH, WHOLE_GRAPHS, TRIPLES, COMPLETION]

# By row and column: the cell, and the test that is its proof.
_KGE = "tests.kge.test_strategies"
ELSEWHERE = {
    (TRIPLES, ALONE): ("yes", f"{_KGE}:test_one_process"),
    (TRIPLES, RANKS): ("tables", f"{_KGE}:test_sharded_on_a_whole_store_and_on_parts"),
    (TRIPLES, PARTS): ("tables", f"{_KGE}:test_sharded_on_a_whole_store_and_on_parts"),
}
_STREAMS = {
    "Nodes: classes": "nodes:test_new_nodes_and_classes_are_learned_and_a_restart_changes_nothing",
    "Nodes: several labels": "labels:test_nodes_take_several_labels",
    "Nodes: numbers": "right_answers:test_prices_are_a_regression",
    "Nodes with types, weights or times; `rgcn`": "databases:test_rows_of_a_database_have_labels_and_links",
    "Labelled edges": "labels:test_a_network_learns_from_each_slice",
    "Links, with types, weights or times": "databases:test_a_typed_graph_keeps_its_types_and_gains_its_catalogue",
    "Links: `lightgcn`, `sasrec`": "links:test_a_run_starts_a_stream_whose_embeddings_learn_from_each_slice",
    SEARCH: "databases:test_a_run_on_a_database_goes_on_with_its_new_rows",
    RECOMMENDER_SEARCH: "links:test_each_slice_is_scored_on_the_lists_that_the_version_before_it_wrote",
    "Links: `--decoder pair`": "networks:test_a_run_with_a_pair_decoder_starts_a_stream_that_scores_its_own_lists",
    "Embeddings: `--task embed`, `node2vec`": "networks:test_embeddings_follow_the_slices_and_keep_their_axes",
    WHOLE_GRAPHS: "networks:test_whole_graphs_are_scored_when_their_labels_come_and_a_network_learns_from_them",
    TRIPLES: "faults:test_two_ranks_publish_what_one_does",
    COMPLETION: "rules:test_rules_and_embeddings_take_in_each_slice_and_answer_for_new_entities",
}
ELSEWHERE |= {(row, STREAM): ("yes", f"tests.stream.test_{test}") for row, test in _STREAMS.items()}


def row_of(case):
    return next(name for name, is_of in TASKS.items() if is_of(case))


def _cases(row):
    return [case for case in CASES.values() if row_of(case) == row]


def _searches(row):
    return [case for case in SEARCHES.values() if SEARCH_ROWS[case.task][0] == row]


def _alone(row):
    """Every case is compared with one process."""
    return ["yes"] * bool(_searches(row) or _cases(row))


def _on_ranks(row, parts):
    if searches := [case for case in _searches(row) if parts in map(bool, case.parts)]:
        return [SEARCH_ROWS[searches[0].task][1]]
    used = {STRATEGIES[case.strategy] for case in _cases(row) if bool(case.parts) == parts}
    used |= {"examples"} if "layers" in used else set()  # Those strategies fall back on it.
    return [name for name in dict.fromkeys(STRATEGIES.values()) if name in used]


# For a row, each gives the words of its cell that come from the conformance suite.
COLUMNS = {
    ALONE: _alone,
    RANKS: lambda row: _on_ranks(row, False),
    PARTS: lambda row: _on_ranks(row, True),
    STREAM: lambda row: [],
}


def _cell(row, column):
    words = COLUMNS[column](row)
    if (row, column) in ELSEWHERE:
        word, test = ELSEWHERE[row, column]
        module, name = test.split(":")
        assert hasattr(import_module(module), name), f"{test} is gone"
        words = [*words, word]
    return ", ".join(words) or "no"


def markdown():
    lines = [["Task", *COLUMNS], ["---"] * (1 + len(COLUMNS))]
    lines += [[row, *(_cell(row, column) for column in COLUMNS)] for row in ROWS]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?m)^\| Task \|.*\n(\|.*\n)*", lambda _: markdown(), PAGE.read_text()))
