"""A model's folder, as DGL-KE writes it: config.json and a .npy file for each table."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash
from msgspec import Meta, Struct

from graphmill.dglke.options import DEFAULT_DATASET, DEFAULT_GAMMA, DEFAULT_MODEL, MODELS, ModelOptions
from graphmill.ingest.array_files import load_npy
from graphmill.ingest.tables.values import string_buffers
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.simd import NARROW_PAYS
from graphmill.models.kge.embeddings import Embeddings, table_shapes
from graphmill.models.kge.scores.base import ENTITIES, PROJECTIONS, RELATIONS
from graphmill.models.kge.scores.registry import built_in
from graphmill.settings.kge import make_settings, model_name
from graphmill.sources.triples import KnowledgeGraph
from graphmill.sources.vocabularies import Vocabularies
from graphmill.store.tensors import pieces, row_ranges
from graphmill.support.errors import InputError, suggest
from graphmill.support.files import replacing, write_failed

CONFIG, VERSION = "config.json", 1
_ENDINGS = {ENTITIES: "_entity.npy", RELATIONS: "_relation.npy", PROJECTIONS: "projection.npy"}
_MAX_CONFIG_BYTES = 1 << 20

log = logging.getLogger("graphmill")


class _Config(Struct):
    """What the arrays do not say themselves. Release 0.1.2 writes `model`, and master `model_name`."""

    dataset: str = DEFAULT_DATASET
    model: str | None = None
    model_name: str = DEFAULT_MODEL
    gamma: Annotated[float, Meta(gt=-2, le=1e30)] | None = None
    graphmill_version: int = VERSION
    graphmill_names: str | None = None


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    dataset: str
    options: ModelOptions
    embeddings: Embeddings
    names: str | None = None  # the digest of the numbering, if graphmill trained it on raw data

    def check_fits(self, graph: KnowledgeGraph, is_raw: bool) -> None:
        """Kernels take every number in the data for a row."""
        rows = self.embeddings.entities.count, self.embeddings.tables[RELATIONS].count
        if rows != (graph.entities, graph.relations):
            raise InputError(
                f"{self.folder}: has rows for {rows[0]:,} entities and {rows[1]:,} relations, and the data has "
                f"{graph.entities:,} and {graph.relations:,}. Give the data flags that the model was trained with."
            )
        if is_raw and self.names not in (None, names_digest(graph)):
            raise InputError(
                f"{self.folder}: was trained on data that numbers its names otherwise, since ids follow first "
                "appearance. Give the files that it was trained with, with their lines in the same order."
            )


def names_digest(graph: KnowledgeGraph) -> str:
    digest, names = xxhash.xxh3_128(), Vocabularies.of(graph)
    for vocabulary in names.entities, names.relations:
        for array in string_buffers(vocabulary.text):
            digest.update(array.data)
    return digest.hexdigest()


def new_folder(save_path: Path, model: str, dataset: str) -> Path:
    """Numbered by how many there are. Where DGL-KE would then write over one, this takes the next free number."""
    prefix = f"{model}_{dataset}_"
    try:
        save_path.mkdir(parents=True, exist_ok=True)
        for number in count(sum(entry.name.startswith(prefix) for entry in save_path.iterdir())):
            try:
                (folder := save_path / f"{prefix}{number}").mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise write_failed(save_path, error) from error
    return folder


def save(saved: SavedModel, flags: dict[str, Any], maps: list[str | None]) -> None:
    """No file appears until all are written. config.json has the keys of both release 0.1.2 and master."""
    options = saved.options
    config = {"dataset": saved.dataset, "model": options.model_name, "emb_size": options.hidden_dim}
    config |= {"max_train_step": flags["max_step"], **asdict(options), **flags}
    config |= {"emap_file": maps[0], "emp_file": maps[0], "rmap_file": maps[1], "graphmill_version": VERSION}
    config["graphmill_names"] = saved.names
    with ExitStack() as stack:
        text = msgspec.json.format(msgspec.json.encode(config, enc_hook=str), indent=4)
        stack.enter_context(replacing(saved.folder / CONFIG)).write_bytes(text)
        for name, table in saved.embeddings.tables.items():
            path = stack.enter_context(replacing(_path(saved.folder, saved.dataset, options.model_name, name)))
            scaled = name == RELATIONS and options.relation_unit != 1
            with path.open("wb") as file:
                np.save(file, table.rows / np.float32(options.relation_unit) if scaled else table.rows)


def load(folder: Path, model: str | None = None, dataset: str | None = None, gamma: float | None = None) -> SavedModel:
    """The arguments overrule config.json, which may then be missing. The widths are those of the arrays."""
    config = _read_config(folder, required=not (model or dataset))
    recorded, dataset = config.model or config.model_name, dataset or config.dataset
    if recorded not in MODELS:
        raise InputError(f"{folder / CONFIG}: {recorded!r} is not a model. {suggest(recorded, MODELS)}")
    name = model or recorded
    if not _path(folder, dataset, name, ENTITIES).exists() and model_name(name) == model_name(recorded):
        name = recorded  # TransE and TransE_l2 are one model, with files of two names.
    if not (path := _path(folder, dataset, name, ENTITIES)).exists():
        there = sorted(found.name for found in folder.glob(f"*{_ENDINGS[ENTITIES]}"))
        remedy = f"It has {there[0]}: give that --dataset and --model_name." if there else _look_inside(folder)
        raise InputError(f"{folder}: has no {path.name}. {remedy}")
    tables = [ENTITIES, RELATIONS, *[PROJECTIONS] * (name == "TransR")]
    weights = {table: load_table(_path(folder, dataset, name, table)) for table in tables}
    options = _options(name, _gamma(folder, name, gamma, config.gamma), weights)
    try:
        built = built_in(make_settings(options.settings()))
    except InputError as error:
        raise InputError(f"{path}: its rows of {weights[ENTITIES].shape[1]:,} floats do not fit: {error}") from None
    built.narrow = NARROW_PAYS  # It is only ranked, so that changes no result.
    for table, shape in table_shapes(built, len(weights[ENTITIES]), len(weights[RELATIONS])).items():
        if weights[table].shape != shape:
            raise InputError(
                f"{_path(folder, dataset, name, table)}: has the shape {weights[table].shape}, and {name} with these "
                f"entities needs {shape}. Check that the files are of one model."
            )
    if options.relation_unit != 1:
        weights[RELATIONS] = frozen(weights[RELATIONS] * np.float32(options.relation_unit))
    return SavedModel(folder, dataset, options, Embeddings.of(built, weights), config.graphmill_names)


def load_table(path: Path) -> Array:
    """[rows, floats], mapped if it is float32 as DGL-KE saves it."""
    table = load_npy(path)
    if table.ndim != 2 or table.dtype.kind not in "fiu" or not table.size:
        raise InputError(f"{path}: holds {table.dtype} of shape {table.shape}. Give a row of numbers for each id.")
    with np.errstate(over="ignore"):
        table = frozen(np.ascontiguousarray(table, np.float32))
    for rows, piece in zip(row_ranges(table), pieces(table), strict=True):
        if not (finite := np.isfinite(piece).all(1)).all():
            raise InputError(
                f"{path}, row {rows.start + int(finite.argmin()):,} (counted from 0): holds a number that is not "
                "finite, so nothing can be ranked. Train again with a lower --lr."
            )
    return table


def _path(folder: Path, dataset: str, model: str, table: str) -> Path:
    return folder / f"{dataset}_{model}{_ENDINGS[table]}"


def _options(name: str, gamma: float, weights: dict[str, Array]) -> ModelOptions:
    dim, relation_dim = weights[ENTITIES].shape[1], weights[RELATIONS].shape[1]
    if name == "TransR" and (dim == 2 * relation_dim or relation_dim == 2 * dim):
        return ModelOptions(name, min(dim, relation_dim), gamma, dim > relation_dim, relation_dim > dim)
    halved = name == "RotatE" and dim % 2 == 0
    return ModelOptions(name, dim // 2 if halved else dim, gamma, halved, False)


def _gamma(folder: Path, name: str, given: float | None, recorded: float | None) -> float:
    """Only RotatE's ranks depend on it."""
    gamma = next(value for value in (given, recorded, DEFAULT_GAMMA) if value is not None)
    if name == "RotatE" and recorded is None and given is None:
        raise InputError(
            f"{folder}: records no gamma, on which RotatE's angles depend. Give it with -g, or as `gamma` in {CONFIG}."
        )
    if name == "RotatE" and recorded not in (None, gamma):
        log.warning(f"{folder}: was trained with gamma {recorded:g}, and --gamma {gamma:g} changes RotatE's angles.")
    return gamma


def _read_config(folder: Path, required: bool) -> _Config:
    path = folder / CONFIG
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder}: {cause}. Give --model_path the folder that training saved.")
    if not path.is_file():
        if required and not _path(folder, DEFAULT_DATASET, DEFAULT_MODEL, ENTITIES).exists():
            raise InputError(f"{folder}: has no {CONFIG}. {_look_inside(folder)}")
        return _Config()
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"{path}: is over 1 MiB, so it is not DGL-KE's. Restore it from a copy.")
    try:
        config = msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=_Config)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read: {error}. Restore it from a copy.") from error
    if config.graphmill_version > VERSION:
        raise InputError(f"{path}: has format version {config.graphmill_version}, which is newer. Upgrade graphmill.")
    return config


def _look_inside(folder: Path) -> str:
    """The default --model_path is the folder of all runs, which is none itself."""
    runs = sorted(path.parent for path in folder.glob(f"*/{CONFIG}"))
    return f"Give --model_path the folder of one run{f', such as {runs[-1]}' if runs else ''}."
