"""Free text as the embeddings of a sentence model that the user names."""

from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.workspace import Array
from graphmill.support.errors import InputError, without_secrets


@lru_cache(maxsize=1)
def load_model(name: str) -> Any:
    """From a folder or the model hub. Its own code is never run, and its weights must be safetensors."""
    try:
        library = import_module("sentence_transformers")
    except ImportError:
        raise InputError(
            f"the text model {name!r} needs sentence-transformers. Install it: pip install 'graphmill[text]'"
        ) from None
    try:
        return library.SentenceTransformer(name, trust_remote_code=False, model_kwargs={"use_safetensors": True})
    except Exception as error:  # The hub, the tokenizer and the weights each have errors of their own.
        cause = without_secrets(str(error).strip().partition("\n")[0]).removesuffix(".")
        raise InputError(
            f"the text model {name!r} cannot be loaded: {cause}. Name a folder or a model of the hub, such as "
            "sentence-transformers/all-MiniLM-L6-v2."
        ) from None


def embedding_width(name: str) -> int:
    return int(_encode(name, ["a"]).shape[1])


def embed(name: str, texts: pa.Array) -> Array:
    """float32 [texts, width] of unit length, with NaN for a blank. A repeated text is embedded once."""
    encoded = texts.dictionary_encode()
    vectors = _encode(name, encoded.dictionary.to_pylist())
    vectors[np.asarray(pc.equal(encoded.dictionary, ""))] = np.nan
    return np.asarray(vectors[encoded.indices.to_numpy()])


def _encode(name: str, texts: list[str]) -> Array:
    return np.asarray(load_model(name).encode(texts, normalize_embeddings=True, show_progress_bar=False), np.float32)
