"""The flags of `graphmill train`. Nothing heavy is imported: `--help` reads this."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from graphmill.settings.gnn import MAX_TOP_K
from graphmill.support.errors import InputError

LOWER_IS_BETTER = ("loss", "rmse", "mae")  # metrics
NEVER = "never"
BUDGET = "5m"
TREES, NETWORKS = "trees", "networks"  # Values of --model, besides a network's name.

_Fraction = Annotated[float, Meta(ge=0, le=1)]


class QuestionFlags(Struct, kw_only=True):
    table: str | None = None  # --for
    examples: str | None = None
    target: str | None = None
    over: str | None = None
    window: str | None = None
    active: str | None = None
    label_delay: str | None = None
    task: Literal["node", "regression", "edge", "link", "embed"] | None = None
    as_of: str | None = None
    split: Literal["random", "time", "last", "given"] | None = None
    split_fractions: tuple[_Fraction, _Fraction, _Fraction] | None = None
    label_kind: Literal["classes", "numbers"] | None = None
    encoding: str | None = None
    time_format: str | None = None

    def check(self) -> None:
        if self.target is not None and self.examples is not None:
            raise InputError("--target makes the examples that --examples gives. Give one of the two.")
        if self.target is not None and not (self.over and self.window):
            raise InputError(
                "--target: needs --over TABLE, whose rows it aggregates, and --window, such as 30d. Add them."
            )
        own = self.target is None and self.examples is None
        stray = {"--over": self.over, "--active": self.active} if self.target is None else {}
        stray |= {"--over": None} if self.task == "link" else {}
        stray |= {"--window": self.window} if own else {}
        if wrong := [flag for flag, value in stray.items() if value is not None]:
            raise InputError(f"{wrong[0]}: applies only with --target. Add that, or leave it out.")
        if not own and (wrong := [name for name in ("as_of", "split", "task") if getattr(self, name)]):
            raise InputError(f"--{wrong[0].replace('_', '-')}: applies only to a store's own labels. Leave it out.")
        if self.split == "last" and self.task != "link":
            raise InputError("--split last: holds out links to predict. Give --task link, or --split time.")
        if (shares := self.split_fractions) and not (shares[0] > 0 < shares[1] and abs(sum(shares) - 1) < 0.011):
            raise InputError(f"--split-fractions {shares}: give three shares that add up to 1, such as 0.8,0.1,0.1.")


class AutoSettings(QuestionFlags, kw_only=True):
    budget: str = BUDGET
    models: list[str] = []
    metric: str | None = None
    positive: str | None = None
    refit: bool = True
    keep_columns: list[str] = []  # as TABLE.COLUMN, though they seem to tell the future
    warm_start: str | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    # Links.
    repeats: bool | None = None
    top_k: Annotated[int, Meta(ge=1, le=MAX_TOP_K)] | None = None
