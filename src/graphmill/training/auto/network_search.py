"""Which networks to try, and for how many steps. Times are predicted from the data's size, so that a run repeats."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphmill.models.gnn.known_labels import FOLDS
from graphmill.models.registry import find_model, is_estimator
from graphmill.settings.gnn import MEAN_MODELS
from graphmill.settings.gnn_presets import mean_model_values, preset_values
from graphmill.sources.edge_rows import row_type
from graphmill.sources.message_graph import telling_types
from graphmill.store import FEATURES, Graph, SparseMatrix
from graphmill.store.edge_types import reverse_type
from graphmill.support.errors import InputError
from graphmill.support.memory import machine_memory
from graphmill.training.auto.problem import Problem, Trial
from graphmill.training.gnn.defaults import FEW_LABELS, choose_preset, is_large
from graphmill.training.gnn.model_choice import own_model_values

VALIDATE_EVERY, VALIDATE_ON = "validate_every", "validate_on"  # Beside a trial's flags: steps, and examples at most.

_QUICK_SHARE, _TIMED_SHARE = 0.25, 0.15
_MOST_CLASSES = 256  # whose labels are input
_USUAL_EPOCHS = {"few-labels": 300, "small": 40, "large": 10}  # until patience ends
_SPARSE_DEGREE = 16  # Up to this mean degree, many hops still reach a neighbourhood, and not the whole graph.
_COPIED_EDGE_BYTES = 64  # at the peak of putting edges in time order, or of adding their reverses

# Seconds on two cores: of a multiplication with its addition, of a float that an edge carries, of a float in a pass
# over rows, of an edge that is drawn and numbered, and of a layer's calls for one type.
_PRODUCT, _MESSAGE, _PASS, _DRAW, _CALLS = 2.5e-11, 1.2e-10, 1e-9, 3e-8, 4e-4


class _Relation(NamedTuple):
    source: str
    target: str
    edges: float


@dataclass(frozen=True)
class _Shape:
    """The sizes of the graph that carries the messages."""

    nodes: dict[str, int]
    widths: dict[str, float]  # of a node's features; of sparse ones, the entries
    relations: list[_Relation]

    @classmethod
    def of(cls, problem: Problem, flags: dict[str, Any]) -> "_Shape":
        graph, subject = problem.graph, problem.subject
        nodes, relations = {kind: one.count for kind, one in graph.node_sets.items()}, []
        widths = {kind: _width(one.columns.get(FEATURES)) for kind, one in graph.node_sets.items()}
        for name, edges in graph.edge_sets.items():
            relations.append(_Relation(edges.source_type, edges.target_type, len(edges.sources)))
            if flags.get("reverse_edges") and reverse_type(graph, name) is None:
                relations.append(_Relation(edges.target_type, edges.source_type, len(edges.sources)))
        labelled = subject.name if subject.kind == "edge" and flags.get("known_labels") else None
        for name in telling_types(graph, "temporal" in flags, labelled) if flags.get("edge_rows") else ():
            edges, kind = graph.edge_sets[name], row_type(name)
            nodes[kind], widths[kind] = len(edges.sources), _width(edges.columns.get(FEATURES))
            for end in edges.source_type, edges.target_type:
                relations += [_Relation(kind, end, nodes[kind]), _Relation(end, kind, nodes[kind])]
        return cls(nodes, widths, relations)

    def cost(self, flags: dict[str, Any], seeds: dict[str, float] | None, moments: int = 1) -> tuple[float, float]:
        """The seconds and the bytes of a forward pass from `seeds` by type, or with None over the whole graph."""
        hidden, encodes, fanout = flags["hidden"], flags.get("encode_columns", False), flags["fanout"]
        rows = {kind: float(count if seeds is None else seeds.get(kind, 0)) for kind, count in self.nodes.items()}
        seconds, floats, attention = 0.0, 0.0, 6 if flags.get("model") in ("gat", "gatv2") else 1
        for at, count in reversed(list(enumerate(fanout))):
            widths = self.widths if at == 0 and not encodes else dict.fromkeys(rows, hidden)
            reached = dict(rows)
            for kind, own in rows.items():
                seconds += bool(own) * _CALLS + own * hidden * (_PRODUCT * widths[kind] + _PASS * (4 if encodes else 1))
                floats += 6 * own * hidden
            for source, target, edges in self.relations:
                degree = edges / max(1, self.nodes[target])
                drawn = rows[target] * (
                    degree if count < 0 or seeds is None else min(count, 2 * degree, max(degree, 1) ** 2)
                )
                seconds += drawn * (
                    _MESSAGE * attention * min(widths[source], 2 * hidden) + _DRAW * (seeds is not None)
                )
                seconds += rows[target] * _PRODUCT * widths[source] * hidden
                floats += rows[target] * min(widths[source], 2 * hidden)
                reached[source] += drawn
            if seeds is not None:  # Draws of one node at one time share a row.
                room = {kind: max(1, count * moments) for kind, count in self.nodes.items()}
                rows = {kind: max(rows[kind], -room[kind] * math.expm1(-reached[kind] / room[kind])) for kind in rows}
        for kind, own in rows.items() if encodes else ():
            into = sum(one.target == kind and one.edges > self.nodes[kind] for one in self.relations)
            width = self.widths[kind] + 16 * (self.widths[kind] <= 64) * min(self.widths[kind], 8) + 24 * into + 16
            seconds += own * ((width + hidden) * _PASS + width * hidden * _PRODUCT)
            floats += 2 * own * (width + hidden)
        return seconds, 4 * floats


def plan_networks(problem: Problem, seconds: float, models: Sequence[str] = ()) -> list[Trial]:
    """The best bet first. Of `models`, if the user named any, the first is tried however short the time is."""
    if not problem.graph.num_edges:
        if models:
            raise InputError(f"{problem.graph.name}: has no edges, which --model {models[0]} needs. Leave it out.")
        return []
    named: Sequence[str | None] = models
    candidates = [candidate for model in named or [None] for candidate in _candidates(problem, model)]
    if missing := [model for model in models if not any(one.flags.get("model") == model for one in candidates)]:
        raise InputError(f"--model {missing[0]}: does not suit these examples, or the memory. Try --model sage.")
    trials: list[Trial] = []
    for at, candidate in enumerate(candidates):
        left = seconds - sum(trial.seconds for trial in trials)
        is_needed = bool(models) and not any(one.settings.get("model") == candidate.flags["model"] for one in trials)
        # The others that are to follow get their least, as long as this one keeps half.
        kept = sum(one.seconds(one.least_steps) for one in candidates[at + 1 :] if models or one.is_default)
        allowed = max(left - kept, left / 2)
        if not (candidate.is_default or (is_large(problem.graph) and problem.examples.times is None)):
            # A small graph should be quick, and with times trees tend to win. So they leave most of the time unused.
            share = seconds * (_QUICK_SHARE if problem.examples.times is None else _TIMED_SHARE)
            if is_needed or all("encode_columns" not in one.settings for one in trials):
                share = max(share, 1.001 * candidate.seconds(candidate.least_steps))
            elif problem.examples.times is None:
                share -= seconds - left
            allowed = min(allowed, share)
        if trial := candidate.trial(allowed, is_needed):
            trials.append(trial)
    return trials


@dataclass(frozen=True)
class _Candidate:
    name: str
    flags: dict[str, Any]
    steps: int  # that it should have
    least_steps: int
    step_seconds: float  # with its share of validation
    other_seconds: float  # of getting ready, and of the last validation
    validate_on: int | None = None
    steps_per_epoch: int = 1

    @property
    def is_default(self) -> bool:
        return "encode_columns" not in self.flags

    def seconds(self, steps: int) -> float:
        return self.other_seconds + steps * self.step_seconds

    def trial(self, seconds: float, is_needed: bool) -> Trial | None:
        affordable = int((seconds - self.other_seconds) / self.step_seconds)
        if affordable < self.least_steps and not is_needed:
            return None
        steps, settings = max(1, min(self.steps, affordable)), dict(self.flags)
        if not self.is_default:
            settings |= {"epochs": 1, "max_steps": steps, VALIDATE_EVERY: math.ceil(steps / _validations(self.flags))}
        elif steps < self.steps:
            settings |= {"epochs_given": True, "max_steps": steps}
        if self.is_default and steps < 5 * self.steps_per_epoch:
            settings[VALIDATE_EVERY] = math.ceil(steps / 5)
        settings |= {VALIDATE_ON: self.validate_on} if self.validate_on else {}
        return Trial(self.name, "network", settings, min(max(seconds, 0), math.floor(10 * self.seconds(steps)) / 10))


def _validations(flags: dict[str, Any]) -> int:
    """With times, the score on one later period swings from step to step. Its peak would flatter the network beside
    the trees, and no refit would find it again. So there the network is taken as its learning rate ends."""
    return 1 if "temporal" in flags else 12


def _candidates(problem: Problem, model: str | None) -> Iterator[_Candidate]:
    graph, train = problem.graph, len(problem.splits["train"])
    is_plain = problem.subject.kind == "node" and problem.examples.times is None
    default = [_default(problem, model)] if is_plain and model != "node2vec" else []
    if model in (*MEAN_MODELS, "node2vec") or (model and is_estimator(model)):
        yield from default
        return
    own = graph.node_sets[problem.subject.name].columns.get(FEATURES) if is_plain else None
    # With few labels and many words, or with many features on a large graph, an encoder has nothing to add.
    if own is not None and own.shape[1] > 64 and (train < FEW_LABELS or is_large(graph)):  # type: ignore[union-attr]
        yield from default
        return
    room = (problem.memory or machine_memory()) // 2
    fixed = own_model_values({"model": model or "sage"})
    shapes = _architectures(problem, model)
    tuned = [one for name, flags in shapes if (one := _tuned(problem, name, flags | fixed, room))]
    yield from [*tuned[:1], *default, *tuned[1:]]


def _architectures(problem: Problem, model: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """After Platonov and others (2023), and Luo, Shi and Wu (2024): skip connections, a norm, and depth."""
    graph, subject, timed = problem.graph, problem.subject, problem.examples.times is not None
    name, train = model or "sage", len(problem.splits["train"])
    takes_types = find_model(name)[1] is not None
    if not takes_types and (len(graph.node_sets) > 1 or len(graph.edge_sets) > 1):
        return
    reads_labels = problem.labels is not None and problem.target.classes <= _MOST_CLASSES
    reads_labels &= takes_types or subject.kind == "node"
    telling = telling_types(graph, timed, subject.name if subject.kind == "edge" and reads_labels else None)
    flags: dict[str, Any] = {
        "model": name,
        "encode_columns": True,
        "bins": int(np.clip(math.isqrt(train) // 4, 2, 16)),
        "known_labels": reads_labels,
        "reverse_edges": not is_large(graph) or subject.kind == "edge",
        "edge_rows": bool(telling) and takes_types,
        "learn_rows": "none",
        "residual": True,
        "norm": "layer",
        "lr_schedule": "linear",
        "lr": 0.005,
        "weight_decay": 0.0,
        "dropout": 0.2,
        "input_dropout": 0.1,
        "hidden": 32,
        "batch_size": min(512, math.ceil(train / FOLDS)),
        "patience": 5,
    }
    if timed:
        flags |= {"temporal": "recent", "batch_size": min(256, flags["batch_size"])}
        # Rows refer to one row each, so a second hop is cheap in a database. Among edges of one type it multiplies.
        for fanout in ([16], [2, 8]) if flags["edge_rows"] else ([4, 16], [2, 4, 8]):
            yield f"{name}-{len(fanout)}", flags | {"fanout": fanout}
        return
    has_features = any(FEATURES in nodes.columns for nodes in graph.node_sets.values())
    if subject.kind == "edge" or is_large(graph):
        yield f"{name}-2", flags | {"fanout": [10, 15], "hidden": 64}
        if subject.kind == "edge" and not has_features:
            yield f"{name}-2-rows", flags | {"fanout": [10, 15], "learn_rows": "featureless", "embedding_lr": 0.02}
        return
    flags |= {"norm": "batch", "lr": 0.01, "batch_size": math.ceil(train / FOLDS)}
    shallow = f"{name}-4", flags | {"fanout": [-1] * 4, "dropout": 0.3, "input_dropout": 0.2}
    deep = f"{name}-8", flags | {"fanout": [-1] * 8, "dropout": 0.1, "input_dropout": 0.0}
    if graph.num_edges <= _SPARSE_DEGREE * graph.num_nodes and max(_widths(graph)) <= 64:
        yield from (deep, shallow)
    else:
        yield shallow
        yield f"{name}-6", flags | {"fanout": [-1] * 6, "hidden": 64, "dropout": 0.4, "input_dropout": 0.3}


def _tuned(problem: Problem, name: str, flags: dict[str, Any], room: int) -> _Candidate | None:
    graph, subject, times = problem.graph, problem.subject, problem.examples.times
    shape, batch = _Shape.of(problem, flags), flags["batch_size"]
    train, valid = problem.splits["train"], len(problem.splits["valid"])
    edges = sum(one.edges for one in shape.relations)
    copied = edges if times is not None or flags["reverse_edges"] or flags["edge_rows"] else 0
    ready = 0.3 + copied * (2e-7 if times is not None else 3e-8)
    if set(flags["fanout"]) == {-1}:
        forward, size = shape.cost(flags, None)
        if size + copied * _COPIED_EDGE_BYTES > room:
            return None
        return _Candidate(name, flags, 320, 100, 2.6 * forward, ready + 14 * forward)
    ends = [subject.name] if subject.kind == "node" else _ends(graph, subject.name)
    moments = 1 if times is None else min(batch, len(np.unique(times[train])))
    forward, size = shape.cost(flags, {kind: batch * ends.count(kind) for kind in ends}, moments)
    whole, held = (0.0, 0.0) if times is not None else shape.cost(flags | {"fanout": [-1] * len(flags["fanout"])}, None)
    if size + held / 8 + copied * _COPIED_EDGE_BYTES > room:
        return None
    per_epoch = math.ceil(len(train) / batch)
    steps, watched = int(np.clip(15 * per_epoch, 150, 3000)), min(valid, 8 * batch)
    on_samples = times is not None or is_large(graph)
    validation = _validations(flags) * (forward * watched / batch if on_samples else whole) + (
        whole or forward * valid / batch
    )
    return _Candidate(
        name, flags, steps, min(steps, 100), 2.2 * forward, ready + validation, watched if on_samples else None
    )


def _default(problem: Problem, model: str | None) -> _Candidate:
    """That of `gnn train`, which chooses its own settings."""
    graph, train, valid = problem.graph, len(problem.splits["train"]), len(problem.splits["valid"])
    preset, flags = choose_preset(graph, train), {"model": model} if model else {}
    values: dict[str, Any] = (
        mean_model_values(model) if model and model in MEAN_MODELS else preset_values(preset)
    ) | flags
    shape, batch = _Shape.of(problem, {}), min(train, values["batch_size"])
    forward, whole = shape.cost(values, {problem.subject.name: batch})[0], shape.cost(values, None)[0]
    per_epoch, name = math.ceil(train / batch), f"{model or 'network'}-default"
    if model and is_estimator(model):
        return _Candidate(model, flags, 1, 1, whole, whole, steps_per_epoch=0)
    watched = min(valid, 8 * batch) if is_large(graph) else None
    validation = forward * watched / batch if watched else whole
    backward = 0.2 if watched else 1  # Most of a large sample is in the first layer, whose input needs no gradient.
    steps, other = _USUAL_EPOCHS[preset] * per_epoch, 0.3 + whole + (5 * validation if watched else 0)
    return _Candidate(
        name,
        flags,
        steps,
        min(steps, 50) if watched else steps,
        (1 + backward) * forward + validation / per_epoch,
        other,
        watched,
        per_epoch,
    )


def _ends(graph: Graph, name: str) -> list[str]:
    return [graph.edge_sets[name].source_type, graph.edge_sets[name].target_type]


def _widths(graph: Graph) -> list[int]:
    tables: list[Any] = [nodes.columns.get(FEATURES) for nodes in graph.node_sets.values()]
    return [0 if table is None else table.shape[1] for table in tables]


def _width(table: Any) -> float:
    if isinstance(table, SparseMatrix):
        return len(table.values) / max(1, len(table))
    return 16 if table is None else math.prod(table.shape[1:])
