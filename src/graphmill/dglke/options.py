"""DGL-KE's flags, under its names, and the settings that they stand for. Nothing heavy is imported."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphmill.settings.kge import MAX_CHUNK, MAX_DIM, KgeSettings, make_settings, model_name
from graphmill.support.errors import InputError

MODELS = ("TransE", "TransE_l1", "TransE_l2", "TransR", "RESCAL", "DistMult", "ComplEx", "RotatE", "SimplE")
LOSSES = ("Logsigmoid", "Logistic", "BCE", "Hinge")
TRIPLE_FORMATS = ("h_r_t", "h_r_*", "h_*_t", "*_r_t", "h_*_*", "*_r_*", "*_*_t")
TRIPLE_MODES = {"all": None, "triplet_wise": None, "batch_head": 0, "batch_rel": 1, "batch_tail": 2}
PAIR_FORMATS = ("l_r", "l_*", "*_r", "*")
PAIR_MODES = {"all": None, "pairwise": None, "batch_left": 0}  # For both, the list whose items each get a top K.
SIMILARITIES = {"cosine": "cosine", "l2": "l2", "l1": "l1", "dot": "dot", "ext_jaccard": "jaccard"}
DEFAULT_MODEL, DEFAULT_DATASET, DEFAULT_GAMMA = "TransE", "FB15k", 12.0


@dataclass(frozen=True)
class DataOptions:
    data_path: Path
    dataset: str
    format: str
    data_files: list[str] | None
    delimiter: str
    has_edge_importance: bool = False
    verbatim: bool = False


@dataclass(frozen=True)
class RankingOptions:
    batch_size_eval: int
    neg_sample_size_eval: int
    neg_deg_sample_eval: bool
    eval_percent: float
    no_eval_filter: bool

    def __post_init__(self) -> None:
        if self.neg_deg_sample_eval and not self.no_eval_filter:
            raise InputError("--neg_deg_sample_eval ranks without the filter. Add --no_eval_filter.")
        if self.neg_sample_size_eval == 0:
            raise InputError("--neg_sample_size_eval 0 leaves nothing to rank among. Give more, or -1 for all.")


@dataclass(frozen=True)
class ModelOptions:
    model_name: str
    hidden_dim: int
    gamma: float
    double_ent: bool
    double_rel: bool

    @property
    def kind(self) -> str:
        """The model's name in `graphmill.kge`."""
        return model_name(self.model_name)

    @property
    def init_scale(self) -> float:
        return (self.gamma + 2) / self.hidden_dim

    @property
    def relation_unit(self) -> float:
        """What 1 in a saved relation's row is here. RotatE's rows are saved in half turns times the initial range."""
        return math.pi / self.init_scale if self.kind == "rotate" else 1.0

    def settings(self) -> dict[str, Any]:
        dim, relation_dim = (self.hidden_dim * (1 + double) for double in (self.double_ent, self.double_rel))
        if problem := self._conflict(dim, relation_dim):
            raise InputError(problem)
        shape = {"model": self.kind, "dim": dim, "relation_dim": relation_dim if self.kind == "transr" else None}
        return shape | {"gamma": self.gamma, "reciprocal": False, "init_scale": self.init_scale}

    def _conflict(self, dim: int, relation_dim: int) -> str | None:
        name = self.model_name
        if self.gamma <= -2:
            return f"--gamma {self.gamma:g}: rows start within (gamma + 2) / hidden_dim of 0. Give more than -2."
        if max(dim, relation_dim) > MAX_DIM:
            return f"rows of {max(dim, relation_dim):,} floats exceed the limit of {MAX_DIM:,}. Lower --hidden_dim."
        if self.kind == "rotate" and dim != 2 * relation_dim:
            return "RotatE turns each complex number of an entity by one float of a relation. Give -de, and not -dr."
        if self.kind not in ("rotate", "transr") and dim != relation_dim:
            return f"{name} needs entities and relations of one width. Give both -de and -dr, or neither."
        if self.kind in ("complex", "simple") and dim % 2:
            return f"{name} holds a row as two halves. Give an even --hidden_dim, or add -de -dr."
        return None


@dataclass(frozen=True)
class TrainingOptions:
    max_step: int  # of each process, as are the intervals
    batch_size: int
    neg_sample_size: int
    neg_deg_sample: bool
    lr: float
    neg_adversarial_sampling: bool
    adversarial_temperature: float
    regularization_coef: float
    regularization_norm: int
    loss_genre: str
    pairwise: bool
    margin: float
    num_proc: int
    log_interval: int
    eval_interval: int
    valid: bool
    test: bool
    save_path: Path
    no_save_emb: bool

    @property
    def whole_batch(self) -> int:
        """A batch is a whole number of chunks, each of as many triples as they have negatives."""
        chunk = min(self.neg_sample_size, self.batch_size)
        return -(-self.batch_size // chunk) * chunk

    def settings(self, model: ModelOptions, seed: int) -> KgeSettings:
        shape = model.settings()
        hinge, penalized = self.loss_genre == "Hinge", self.regularization_norm > 0
        if self.pairwise and self.loss_genre not in ("Hinge", "Logistic"):
            raise InputError(f"{self.loss_genre} has no pairwise form. Give --loss_genre Hinge or Logistic with -pw.")
        pointwise, pairwise = ("hinge", "margin") if hinge else ("logistic", "pairwise_logistic")
        adversarial = self.neg_adversarial_sampling and not self.pairwise
        values = {
            "loss": pairwise if self.pairwise else pointwise,
            "margin": self.margin if hinge else 0.0,
            "temperature": self.adversarial_temperature if adversarial else 0.0,
            "regularizer": f"l{self.regularization_norm if penalized else 3}",
            # DGL-KE adds its penalty to the batch's mean loss, and here it is added to the sum.
            "regularization": self.regularization_coef * self.whole_batch if penalized else 0.0,
            "regularize_negatives": True,
            "dropout": 0.0,
            "use_weights": True,
            "negatives": self.neg_sample_size,
            "in_batch": self.neg_deg_sample,
            "self_negatives": False,
            "typed_negatives": 0.0,
            "batch_size": self.whole_batch,
            "chunk_size": min(self.neg_sample_size, self.batch_size, MAX_CHUNK),
            "lr": self.lr,
            "relation_lr": self.lr * model.relation_unit,
            "decay_epochs": 0.0,
            "decay_on_plateau": False,
            "deterministic": False,
            "seed": seed,
            "max_steps": self.max_step * self.num_proc,
            "patience": 0,
            "evaluate": False,
        }
        return make_settings(shape | values)


@dataclass(frozen=True)
class QueryOptions:
    format: str
    data_files: list[str] | None
    raw_data: bool
    exec_mode: str
    top_k: int
    output: Path
    verbatim: bool = False
