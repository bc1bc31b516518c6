"""What decides a knowledge-graph model's weights. Nothing heavy is imported: `--help` reads this."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from graphmill.settings.keywords import convert_settings
from graphmill.support.errors import InputError, suggest

MAX_DIM, MAX_NEGATIVES, MAX_BATCH, MAX_CHUNK = 16_384, 1 << 20, 1 << 22, 16_384

ModelName = Literal["transe_l1", "transe_l2", "transr", "rescal", "distmult", "complex", "rotate", "simple", "custom"]
LossName = Literal["logistic", "softmax", "margin", "hinge", "pairwise_logistic"]
MODELS, LOSSES = get_args(ModelName)[:-1], get_args(LossName)
SIMILARITIES, EXPORT_FORMATS = ("cosine", "dot", "l2", "l1", "jaccard"), ("npy", "parquet")

_Positive = Annotated[int, Meta(ge=1, le=2**62)]
_Width = Annotated[int, Meta(ge=1, le=MAX_DIM)]
_Real = Annotated[float, Meta(ge=-1e30, le=1e30)]
_AtLeastZero = Annotated[float, Meta(ge=0, le=1e30)]
_AboveZero = Annotated[float, Meta(gt=0, le=1e30)]


class KgeSettings(Struct, kw_only=True, frozen=True):
    """docs/kge.md describes each. Those that a user leaves out come from training/kge/defaults.py, not from here."""

    model: ModelName = "complex"
    dim: _Width = 256  # floats an entity
    relation_dim: _Width | None = None  # for TransR and for a custom score; by default `dim`
    gamma: _Real = 0.0
    reciprocal: bool = False
    init_scale: _AboveZero = 0.01

    loss: LossName = "softmax"
    margin: _Real = 0.0
    temperature: _AtLeastZero = 0.0
    regularizer: Annotated[str, Meta(pattern=r"^(n3|l[1-9])$")] = "n3"
    regularization: _AtLeastZero = 0.0
    regularize_negatives: bool = False
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    use_weights: bool = True

    negatives: Annotated[int, Meta(ge=0, le=MAX_NEGATIVES)] | Literal["all"] = 256
    in_batch: bool = False
    self_negatives: bool = False
    typed_negatives: Annotated[float, Meta(ge=0, le=1)] = 0.0
    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH)] = 1024
    chunk_size: Annotated[int, Meta(ge=1, le=MAX_CHUNK)] = 256

    lr: _AboveZero = 0.1
    relation_lr: _AboveZero | None = None  # by default `lr`
    decay_epochs: _AtLeastZero = 0.0  # over which the learning rate falls in a line; 0 for not at all
    decay_on_plateau: bool = False
    plateau_steps: _Positive = 1  # the fewest over which validation is judged to have stalled
    stop_on_plateau: bool = False
    deterministic: bool = False
    seed: Annotated[int, Meta(ge=0)] = 0

    epochs: _Positive = 100
    epochs_given: bool = False  # Epochs that only a default gave do not cut `max_steps` short.
    max_steps: _Positive | None = None
    patience: Annotated[int, Meta(ge=0)] = 3
    eval_interval: _Positive | None = None  # steps; by default an epoch's
    log_interval: _Positive | None = None
    valid_triples: _Positive | None = None  # the size of the sample that validation ranks; None for all
    valid_candidates: _Positive | None = None
    evaluate: bool = True


MAY_CHANGE_ON_RESUME = (
    "epochs",
    "epochs_given",
    "max_steps",
    "patience",
    "log_interval",
    "deterministic",
    "decay_epochs",
)
_WITHOUT_FLAGS = ("epochs_given", "plateau_steps", "stop_on_plateau")


def model_name(text: str) -> str:
    """As any library spells it. Plain TransE is the Euclidean one, as in DGL-KE."""
    name = text.lower().replace("-", "_")
    name = {"transe": "transe_l2", "transel1": "transe_l1", "transel2": "transe_l2"}.get(name, name)
    if name not in get_args(ModelName):
        raise InputError(f"{text!r} is not a model. {suggest(name, MODELS)}")
    return name


def make_settings(values: dict[str, Any]) -> KgeSettings:
    settings = convert_settings(values, KgeSettings, "kge train")
    if problem := _conflict(settings):
        raise InputError(problem)
    return settings


def _conflict(settings: KgeSettings) -> str | None:
    if settings.model in ("complex", "rotate", "simple") and settings.dim % 2:
        return (
            f"{settings.model} holds an entity as two halves, so --dim {settings.dim} cannot be used. Give an even one."
        )
    if settings.relation_dim not in (None, settings.dim) and settings.model not in ("transr", "custom"):
        return f"{settings.model} takes its relations' width from --dim. Leave --relation-dim out."
    if settings.negatives == 0 and not (settings.in_batch or settings.self_negatives):
        return "--negatives 0 leaves nothing to learn from. Give more, or add --in-batch."
    if settings.negatives == "all" and (settings.in_batch or settings.self_negatives or settings.typed_negatives):
        return "--negatives all takes every entity already. Give a number, or leave the other kinds of negatives out."
    return None


def as_flags(values: dict[str, Any]) -> str:
    """Settings as they are written on the command line."""
    words = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if name == "evaluate":
            words += [] if value else ["--no-eval"]
        elif isinstance(value, bool) and name not in _WITHOUT_FLAGS:
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None and name not in _WITHOUT_FLAGS:
            words.append(f"--{flag} {value:g}" if isinstance(value, float) else f"--{flag} {value}")
    return " ".join(words)
