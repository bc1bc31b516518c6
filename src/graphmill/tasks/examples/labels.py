"""A store's labels as a `Target`, once they have been checked."""

from collections.abc import Sequence

import numpy as np

from graphmill.ingest.label_rules import NUMBER
from graphmill.kernels.cpu.jit import Array
from graphmill.sampling.checks import damaged, in_range
from graphmill.store import LABEL, Categories, Graph
from graphmill.support.errors import InputError
from graphmill.tasks.targets import Regression, Target


def read_target(graph: Graph, splits: Sequence[str] = (), *, regression: bool = False) -> Target:
    """The graph's labels, once it is certain that each node of `splits` has one.

    With `regression`, classes that are numbers are taken as those.
    """
    labels = graph.columns.get(LABEL)
    if not isinstance(labels, Categories) and not (
        isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind == "f"
    ):
        raise InputError(
            f"{graph.name}: has no class labels. Import it again with --nodes and --label, or learn from its edges "
            "with --task link or --task embed. For triples, use `graphmill kge train`."
        )
    if isinstance(labels, Categories) and labels.codes.ndim == 1 and len(labels.names) < 2:
        raise InputError(f"{graph.name}: its labels have one class only. Import it again with another --label.")
    for name in splits:
        nodes = graph.splits.get(name)
        if nodes is None or not len(nodes):
            instead = "" if name == "train" else ", or train with --no-eval"
            raise InputError(
                f"{graph.name}: its {name} split is empty. Import it again with {name} nodes in the --split column "
                f"or with --split random{instead}."
            )
        if not in_range(nodes, graph.nodes.count):
            raise damaged(graph, f"the {name} split names a node that does not exist")
        if isinstance(labels, Categories):
            labelled = in_range(labels.codes[nodes].reshape(len(nodes), -1).max(1), max(2, len(labels.names)))
        else:
            labelled = bool(np.isfinite(labels[nodes]).all())
        if not labelled:
            raise InputError(f"{graph.name}: a node of the {name} split has no label. Import it again without it.")
    target = target_of(graph, labels, regression=regression)
    if "train" in splits:
        target.fit(graph.splits["train"])
    return target


def target_of(graph: Graph, labels: Categories | Array, *, regression: bool) -> Target:
    return _as_numbers(graph, labels) if regression and isinstance(labels, Categories) else Target.of(labels)


def _as_numbers(graph: Graph, labels: Categories) -> Target:
    names = [str(name) for name in labels.names.tolist()]
    wrong = [name for name in names if not (NUMBER.fullmatch(name) and abs(float(name)) < 3e38)]
    if wrong or labels.codes.ndim > 1:
        cause = f"the label {wrong[0][:80]!r} is not a number" if wrong else "a node has several labels"
        raise InputError(f"{graph.name}: {cause}, so there is no regression. Import it with --label-kind numbers.")
    return Regression(np.array(names, np.float64), codes=labels.codes)
