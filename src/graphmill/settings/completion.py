"""The flags of `graphmill train` on triples. Nothing heavy is imported: `--help` reads this."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from graphmill.settings.auto import BUDGET
from graphmill.settings.keywords import convert_settings
from graphmill.settings.kge import MODELS, model_name
from graphmill.support.errors import InputError, suggest

FREQUENCY, RECURRENCE, RULES, BLEND = "frequency", "recurrence", "rules", "blend"  # models, besides embeddings
EMBEDDINGS = "embeddings"  # as a value of --model: those that are tried by default


class CompletionSettings(Struct, kw_only=True):
    budget: str = BUDGET
    models: list[str] = []
    metric: Literal["mrr"] = "mrr"
    refit: bool = True
    seed: Annotated[int, Meta(ge=0)] = 0


def make_settings(given: dict[str, Any]) -> CompletionSettings:
    if wrong := sorted(given.keys() - {*CompletionSettings.__struct_fields__}):
        flag = {"table": "for", "keep_columns": "keep-column"}.get(wrong[0], wrong[0].replace("_", "-"))
        raise InputError(f"--{flag}: does not apply to triples. Leave it out.")
    if given.get("metric", "mrr") != "mrr":
        raise InputError(f"--metric {given['metric']}: models of triples are chosen by mrr. Leave it out.")
    settings = convert_settings(given, CompletionSettings, "train")
    settings.models = [*dict.fromkeys(map(_model, settings.models))]
    return settings


def _model(text: str) -> str:
    if text.lower() in (RULES, EMBEDDINGS):
        return text.lower()
    if text.lower().replace("-", "_") not in (*MODELS, "transe", "transel1", "transel2"):
        raise InputError(f"--model {text}: is no model of triples. {suggest(text, (RULES, EMBEDDINGS, *MODELS))}")
    return model_name(text)
