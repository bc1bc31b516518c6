"""What decides a run's weights. Nothing heavy is imported: `--help` reads this."""

import shlex
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from graphmill.settings.keywords import convert_settings, given_keywords
from graphmill.support.errors import InputError

MAX_LAYERS, MAX_HIDDEN, MAX_TOP_K, MAX_NEGATIVES, MAX_WALK = 64, 16_384, 10_000, 65_536, 1000
MAX_BINS, MAX_SEQUENCE = 256, 1000
HISTORY_MODELS = ("gcn_cv", "graphsage_cv")
MEAN_MODELS = ("gcn_ns", *HISTORY_MODELS)
ATTENTION_MODELS, TYPED_MODELS = ("gat", "gatv2"), ("sage", "rgcn")
RECOMMENDERS = ("lightgcn", "sasrec")
MODEL_NAMES = ("sage", "gcn", *ATTENTION_MODELS, "gin", "rgcn", "node2vec", *RECOMMENDERS, *MEAN_MODELS)
OWN_TIME, END = "time", "end"  # Values of `as_of`, besides a column's name and a time.
LINK_TASKS = ("link", "embed")
TASK_NAMES = ("node", "regression", "edge", *LINK_TASKS)

_Positive = Annotated[int, Meta(ge=1)]
_Share = Annotated[float, Meta(ge=0, lt=1)]
_Width = Annotated[int, Meta(ge=1, le=MAX_HIDDEN)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Bias = Annotated[float, Meta(ge=1e-9, le=1e9)]
_Fanout = Annotated[list[Annotated[int, Meta(ge=-1, lt=2**31)]], Meta(min_length=1, max_length=MAX_LAYERS)]


class GnnSettings(Struct, kw_only=True, frozen=True):
    """The defaults are those of GraphBolt's example for large graphs."""

    model: str = "sage"  # one of `MODEL_NAMES`, or a name in the registry
    fanout: _Fanout = msgspec.field(default_factory=lambda: [10, 10, 10])  # a number for each layer that samples
    hidden: _Width = 256
    dropout: _Share = 0.5
    input_dropout: _Share = 0.0
    scaling: Literal["none", "rows", "standard"] = "none"
    self_loop: bool = False
    batch_size: _Positive = 1024
    test_batch_size: _Positive | None = None  # None for `batch_size`
    lr: Annotated[float, Meta(gt=0, le=1e30)] = 1e-3
    weight_decay: Annotated[float, Meta(ge=0, le=1e30)] = 5e-4
    class_weights: Literal["none", "balanced"] = "none"
    epochs: _Positive = 10
    epochs_given: bool = False  # Epochs that only a preset gave do not cut `max_steps` short.
    max_steps: _Positive | None = None
    patience: Annotated[int, Meta(ge=0)] = 10
    metric: str = "accuracy"
    evaluate: bool = True
    seed: Annotated[int, Meta(ge=0)] = 0
    # What is predicted.
    task: Literal["node", "regression", "edge", "link", "embed"] = "node"
    node_type: str | None = None
    edge_type: str | None = None
    positive: str | None = None  # of two classes; None for the second
    as_of: str | None = None  # when the labels hold; None where there are no times
    edge_features: bool | None = None  # whether a node reads those of its edges
    # The sampler.
    type_fanout: dict[str, _Fanout] = {}  # by edge type, in place of `fanout`
    sampler: Literal["uniform", "labor"] = "uniform"
    replace: bool = False
    weighted: bool = False
    temporal: Literal["uniform", "recent"] | None = None
    # The layers.
    aggregation: Literal["mean", "sum", "max"] = "mean"
    edge_weights: bool = False
    residual: bool = False
    norm: Literal["layer", "batch"] | None = None
    heads: _Width = 4
    attention_dropout: _Share = 0.0
    bases: _Width | None = None
    # What a node's input is made of.
    encode_columns: bool = False
    bins: Annotated[int, Meta(ge=1, le=MAX_BINS)] = 16
    known_labels: bool = False
    reverse_edges: bool = False
    edge_rows: bool = False
    lr_schedule: Literal["constant", "linear"] = "constant"
    # Embedding tables.
    learn_rows: Literal["featureless", "all", "none"] = "featureless"
    embedding_dim: _Width = 64
    embedding_lr: Annotated[float, Meta(ge=0, le=1e30)] = 0.05
    # Edges and links.
    split: Literal["random", "time", "last", "given"] | None = None
    split_fractions: tuple[_Fraction, _Fraction, _Fraction] = (0.85, 0.05, 0.1)
    negatives: Annotated[int, Meta(ge=1, le=MAX_NEGATIVES)] = 256
    loss: Literal["softmax", "logistic"] = "softmax"
    recency: Annotated[float, Meta(ge=0, le=100)] = 0.0
    repeats: bool | None = None
    top_k: Annotated[int, Meta(ge=1, le=MAX_TOP_K)] = 10
    temperature: Annotated[float, Meta(ge=0.01, le=100)] = 0.1
    decoder: Literal["dot", "pair"] = "dot"
    # node2vec.
    walk_length: Annotated[int, Meta(ge=1, le=MAX_WALK)] = 20
    window: Annotated[int, Meta(ge=1, le=MAX_WALK)] = 5
    p: _Bias = 1.0
    q: _Bias = 1.0

    @property
    def is_classic(self) -> bool:
        """Whether the sample is uniform, and each layer a fixed sum of it and a product."""
        return self.model in ("sage", "gcn", *MEAN_MODELS) and not changed(self, _SAMPLING + _LAYERS)

    @property
    def infers_on_samples(self) -> bool:
        """All neighbours are not what such a model knows: it would see the future, or edges that it never drew."""
        skips_edges = any(0 in counts for counts in (self.fanout, *self.type_fanout.values()))
        return self.model not in ("node2vec", *MEAN_MODELS) and bool(self.temporal or self.weighted or skips_edges)

    @property
    def is_full_batch(self) -> bool:
        """Whether a step runs the layers on the whole graph. Over all neighbours, a batch would reach most of it."""
        everything = set(self.fanout) == {-1} and not changed(self, _SAMPLING)
        return self.encode_columns and everything and self.task in ("node", "regression")

    @property
    def reads_degrees(self) -> bool:
        """Its layers may read the neighbours' degrees, as a GCN does."""
        return self.model not in ("sage", "gin", *TYPED_MODELS, *ATTENTION_MODELS)

    @property
    def is_strict(self) -> bool:
        """An example at its own time sees what is strictly earlier. One as of another time sees that time too."""
        return self.as_of in (None, OWN_TIME)

    @property
    def layers(self) -> int:
        return len(self.fanout) + (self.model in HISTORY_MODELS)  # Their first layer is precomputed.


_DEFAULTS = msgspec.structs.asdict(GnnSettings())
_ALWAYS_SHOWN = GnnSettings.__struct_fields__[: GnnSettings.__struct_fields__.index("task")]
_SAMPLING = ("type_fanout", "sampler", "replace", "weighted", "temporal")
_LAYERS = ("aggregation", "edge_weights", "residual", "norm")
_WITH_ENCODED_COLUMNS = ("bins", "known_labels", "reverse_edges", "edge_rows", "lr_schedule")
_GRAPH_MODELS = ("sage", "gcn", *ATTENTION_MODELS, "gin", "rgcn")
_LINK_MODELS = (*_GRAPH_MODELS, *RECOMMENDERS)
# Settings, and the values of another with which alone they may leave their defaults.
_APPLY = (
    (("heads", "attention_dropout"), "model", ATTENTION_MODELS),
    (("aggregation",), "model", ("sage",)),
    (("edge_weights",), "model", ("sage", "gcn", "gin")),
    (("bases",), "model", ("rgcn",)),
    (("walk_length", "window", "p", "q"), "model", ("node2vec",)),
    (("residual", "norm", "type_fanout", "sampler", "replace", "temporal", "loss"), "model", _GRAPH_MODELS),
    (("recency",), "model", _LINK_MODELS),
    (("temperature",), "model", RECOMMENDERS),
    (("decoder",), "task", ("link",)),
    (("encode_columns",), "model", _GRAPH_MODELS),
    (("encode_columns",), "task", ("node", "regression", "edge")),
    (("node_type",), "task", ("node", "regression")),
    (("class_weights", "positive"), "task", ("node", "edge")),
    (("edge_type", "split", "split_fractions"), "task", ("edge", *LINK_TASKS)),
    (("negatives", "loss", "recency", "repeats", "top_k"), "task", LINK_TASKS),
)

MAY_CHANGE_ON_RESUME = ("epochs", "epochs_given", "max_steps", "patience", "test_batch_size")
_OTHER_NAMES = {"n_epochs": "epochs", "n_hidden": "hidden"}


def changed(settings: GnnSettings, names: Iterable[str]) -> list[str]:
    """Those of `names` that are off their defaults."""
    return [name for name in names if not _is_default(name, getattr(settings, name))]


def _is_default(name: str, value: Any) -> bool:
    return bool((tuple(value) if isinstance(value, list) else value) == _DEFAULTS.get(name))


def given_values(keywords: dict[str, Any]) -> dict[str, Any]:
    """The settings that a caller gave, each under its own name."""
    given = given_keywords(keywords)
    if isinstance(given.get("fanout"), Mapping):  # "*" stands for the edge types that are not named.
        typed = dict(given.pop("fanout"))
        given |= {"fanout": typed.pop("*")} if "*" in typed else {}
        given |= {"type_fanout": typed} if typed else {}
    given |= {name: str(given[name]) for name in ("positive", "as_of") if name in given}
    for other, name in _OTHER_NAMES.items():
        if other in given and given.setdefault(name, given[other]) != given.pop(other):
            raise InputError(f"{other} is another name for {name}, and the two differ. Give one.")
    return given | ({"epochs_given": True} if "epochs" in given else {})


def with_fanout(given: dict[str, Any], rest: dict[str, Any]) -> dict[str, Any]:
    """`given`, with `num_neighbors` and `n_layers` turned into a fanout. What they leave open comes from `rest`."""
    given = dict(given)
    neighbors, hidden_layers = given.pop("num_neighbors", None), given.pop("n_layers", None)
    if neighbors is None and hidden_layers is None:
        typed = given.get("type_fanout")
        own = next(iter(typed.values()), None) if isinstance(typed, dict) else None
        if "fanout" not in given and isinstance(own, list | tuple) and own:
            given["fanout"] = ([rest["fanout"][0]] * len(own) + rest["fanout"])[-len(own) :]
        return given
    if "fanout" in given:
        raise InputError("--fanout says what --num-neighbors and --n-layers say. Give either it or them.")
    model, fanout = given.get("model", rest["model"]), rest["fanout"]
    if hidden_layers is not None:
        least = int(model in HISTORY_MODELS)
        if not (isinstance(hidden_layers, int) and least <= hidden_layers < MAX_LAYERS):
            raise InputError(
                f"{model} cannot have {hidden_layers!r} hidden layers. Give --n-layers {least} to {MAX_LAYERS - 1}."
            )
        hops = sampled_hops(model, hidden_layers)
        fanout = ([fanout[0]] * hops + fanout)[-hops:]
    return given | {"fanout": fanout if neighbors is None else [neighbors] * len(fanout)}


def sampled_hops(model: str, hidden_layers: int) -> int:
    return hidden_layers + (model not in HISTORY_MODELS)


def make_settings(values: dict[str, Any]) -> GnnSettings:
    settings = convert_settings(values, GnnSettings, "gnn train")
    _check_together(settings)
    return settings


def _check_together(settings: GnnSettings) -> None:
    if settings.model in RECOMMENDERS:
        _check_recommender(settings)
    for names, other, allowed in _APPLY:
        is_own_model = allowed in (_GRAPH_MODELS, _LINK_MODELS) and settings.model not in MODEL_NAMES
        if getattr(settings, other) not in allowed and not is_own_model and (wrong := changed(settings, names)):
            flag = as_flags({wrong[0]: getattr(settings, wrong[0])})
            raise InputError(f"{flag}: applies only with --{other} {' or '.join(allowed)}. Leave it out.")
    needing = changed(settings, _WITH_ENCODED_COLUMNS) + ["learn_rows"] * (settings.learn_rows == "none")
    if needing and not settings.encode_columns:
        flag = as_flags({needing[0]: getattr(settings, needing[0])})
        raise InputError(f"{flag}: applies only with --encode-columns. Give that too, or leave it out.")
    if settings.known_labels and settings.task == "edge" and not settings.edge_rows:
        raise InputError("--known-labels: those of edges reach a node through --edge-rows. Give that too.")
    if settings.model == "node2vec" and settings.task not in LINK_TASKS:
        raise InputError("--model node2vec: learns from the edges alone. Give --task embed or --task link.")
    if settings.temporal == "recent" and (random := changed(settings, ("replace", "weighted", "sampler"))):
        flag = as_flags({random[0]: getattr(settings, random[0])})
        raise InputError(f"{flag}: --temporal recent draws nothing at random. Give --temporal uniform.")
    if settings.sampler == "labor" and settings.replace:
        raise InputError("--replace: LABOR draws without replacement. Leave it out, or give --sampler uniform.")
    if settings.model in ATTENTION_MODELS and settings.hidden % settings.heads:
        raise InputError(f"--hidden {settings.hidden}: is shared by {settings.heads} --heads. Give a multiple of that.")
    if any(len(counts) != len(settings.fanout) for counts in settings.type_fanout.values()):
        raise InputError("--fanout: its lists differ in length. Give every edge type a number for each layer.")
    if settings.split == "last" and settings.task not in LINK_TASKS:
        raise InputError("--split last: holds out links to predict. Give --task link, or --split time.")
    if not (settings.split_fractions[0] > 0 and abs(sum(settings.split_fractions) - 1) < 0.011):
        raise InputError(f"{settings.split_fractions} are not three shares that add up to 1, such as 0.8,0.1,0.1.")


def _check_recommender(settings: GnnSettings) -> None:
    model, counts = settings.model, set(settings.fanout)
    if settings.task not in LINK_TASKS:
        raise InputError(f"--model {model}: learns from links alone. Give --task link.")
    unused = changed(settings, ("weighted", "embedding_dim", "input_dropout"))
    if unused := unused + ["dropout"] * (model == "lightgcn" and settings.dropout > 0):
        raise InputError(
            f"{as_flags({unused[0]: getattr(settings, unused[0])})}: {model} has no such option. Leave it out."
        )
    if model == "lightgcn" and counts != {-1}:
        raise InputError("--fanout: lightgcn takes all neighbours. Give -1 for each layer, as in --fanout=-1,-1.")
    if model == "sasrec" and not (len(counts) == 1 and 1 <= min(counts) <= MAX_SEQUENCE):
        raise InputError(f"--fanout: sasrec reads 1 to {MAX_SEQUENCE:,} latest links, as many in each layer. Try 50.")


def as_flags(values: dict[str, Any]) -> str:
    """Settings as they are written on the command line. The rarer ones only where they are off their defaults."""
    words = []
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        if value is None or name == "epochs_given" or (name not in _ALWAYS_SHOWN and _is_default(name, value)):
            continue
        if name == "evaluate":
            words += [] if value else ["--no-eval"]
        elif name == "type_fanout":
            words += [word for kind, counts in value.items() for word in ("--fanout", f"{kind}={_listed(counts)}")]
        elif isinstance(value, bool):
            words += [flag] if value else [f"--no-{flag[2:]}"] if _DEFAULTS[name] is None else []
        else:
            words += [flag, _listed(value) if isinstance(value, list | tuple) else str(value)]
    return shlex.join(words)


def _listed(numbers: Iterable[float]) -> str:
    return ",".join(map(str, numbers))


def check_top_k(k: object) -> None:
    if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= int(k) <= MAX_TOP_K:
        raise InputError(f"the best {k!r} cannot be listed. Give a whole number from 1 to {MAX_TOP_K:,}.")
