"""The data flags: from `built_in`, `raw_udd_*` or `udd_*` files to a store, and the id maps that DGL-KE leaves."""

import filecmp
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from graphmill.dglke.options import DataOptions
from graphmill.ingest.array_files import require_file
from graphmill.ingest.datasets import DATASETS, fetch_triples, holds_triples
from graphmill.ingest.options import Options
from graphmill.ingest.triples.files import import_triples, read_files
from graphmill.ingest.triples.folders import TripleFiles, find_triples
from graphmill.ingest.workspace import write_store
from graphmill.sources.triples import KnowledgeGraph
from graphmill.sources.vocabularies import Vocabularies
from graphmill.store import open_store
from graphmill.support.errors import InputError, suggest
from graphmill.support.files import not_ours, replacing, starts_with
from graphmill.support.spreadsheets import Escaper

MAPS = "entities.tsv", "relations.tsv"
_ORDERS = ("hrt", "htr", "rht", "rth", "thr", "trh")
_FORMATS = ("built_in", *(f"{kind}_{order}" for kind in ("raw_udd", "udd") for order in _ORDERS))
_NAMES_AT_A_TIME = 1 << 16

log = logging.getLogger("graphmill")


@dataclass(frozen=True)
class DataFiles:
    options: DataOptions
    files: TripleFiles

    @classmethod
    def find(cls, options: DataOptions) -> "DataFiles":
        if options.format not in _FORMATS:
            raise InputError(f"--format {options.format}: is not a format. {suggest(options.format, _FORMATS)}")
        if not options.dataset or re.search(r"[/\\\0]", options.dataset):
            raise InputError(f"--dataset {options.dataset!r}: becomes part of file names. Give a name, not a path.")
        if not re.fullmatch(r"[\x01-\t\x0b\x0c\x0e-\x7f]", options.delimiter):
            raise InputError(
                f"--delimiter {options.delimiter!r}: is not one ASCII character. Replace it in the files with a tab."
            )
        return cls(options, _built_in(options) if options.format == "built_in" else _users_files(options))

    @property
    def is_raw(self) -> bool:
        return self.options.format.startswith("raw")

    @property
    def map_names(self) -> list[str | None]:
        """As config.json has them."""
        if self.options.format == "built_in":
            return [path.name if path else None for path in (self.files.entity_names, self.files.relation_names)]
        return [*MAPS] if self.is_raw else [*(self.options.data_files or [])[:2]]

    def require(self, split: str) -> None:
        if getattr(self.files, split) is None:
            remedy = "Give --data_files a training, a validation and a test file"
            remedy = f"Put {split}.txt beside it" if self.options.format == "built_in" else remedy
            raise InputError(f"{self.files.train}: comes with no {split} triples to rank. {remedy}.")

    def _import(self, store: Path) -> KnowledgeGraph:
        options = self.options
        if options.format != "built_in":
            columns = options.format[-3:] + "w" * options.has_edge_importance
            import_triples(store, self.files, columns=columns, delimiter=options.delimiter, numbered=not self.is_raw)
        elif options.dataset == "Freebase":  # Its maps begin with a count, which only the ordinary reader knows.
            layout = Options(columns="htr", numbered=True)
            write_store(store, partial(read_files, self.files, layout), memory=None, force=False)
        else:
            import_triples(store, self.files)
        return KnowledgeGraph(open_store(store))

    @contextmanager
    def opened(self) -> Iterator[KnowledgeGraph]:
        """In a store that lasts as long as the block."""
        with tempfile.TemporaryDirectory(prefix="graphmill-", ignore_cleanup_errors=True) as scratch:
            graph = self._import(Path(scratch, "store"))
            graph.name = str(self.files.train)
            yield graph

    def leave_maps(self, graph: KnowledgeGraph, otherwise: Path | None = None) -> int:
        """Names get their numbers anew on every load, so the maps are written each time, beside the data.

        Returns the number of names that were escaped.
        """
        if not self.is_raw:
            return 0
        try:
            return self._write_maps(graph, self.options.data_path)
        except InputError as error:
            log.warning(f"{error} The id maps {f'go to {otherwise}' if otherwise else 'are not written'}.")
            return self._write_maps(graph, otherwise) if otherwise else 0

    def _write_maps(self, graph: KnowledgeGraph, folder: Path) -> int:
        names, delimiter, escaper = Vocabularies.of(graph), self.options.delimiter, Escaper(self.options.verbatim)
        for path in (folder / name for name in MAPS):
            if path.exists() and any(given and path.samefile(given) for given in astuple(self.files)):
                raise InputError(f"{path}: holds triples, so it is not replaced.")
            if path.exists() and not starts_with(path, rb"0\W"):
                raise not_ours(path)
        for name, vocabulary in zip(MAPS, (names.entities, names.relations), strict=True):
            with replacing(folder / name) as path:
                with path.open("w", encoding="utf-8", newline="") as file:
                    for start in range(0, len(vocabulary), _NAMES_AT_A_TIME):
                        numbers = np.arange(start, min(start + _NAMES_AT_A_TIME, len(vocabulary)))
                        texts = escaper.column(vocabulary.take(numbers)).to_pylist()
                        file.writelines(f"{at}{delimiter}{text}\n" for at, text in enumerate(texts, start))
                _keep_other_map(folder / name, path)
        escaper.announce(folder)
        return escaper.count


def _keep_other_map(old: Path, new: Path) -> None:
    """A model that was trained on other data has its names there, and nowhere else."""
    if not old.exists() or filecmp.cmp(old, new, shallow=False):
        return
    places = (old.with_suffix(f".{number}{old.suffix}") for number in count(1))
    old.replace(kept := next(at for at in places if not at.exists() or filecmp.cmp(old, at, shallow=False)))
    log.warning(f"{old}: numbered other data, and is now {kept.name}. Give that to the models that were trained on it.")


def _users_files(options: DataOptions) -> TripleFiles:
    paths = [options.data_path / name for name in options.data_files or []]
    maps = 0 if options.format.startswith("raw") else 2
    if len(paths) - maps not in (1, 3):
        first = "the entity map, the relation map, then " if maps else ""
        raise InputError(
            f"--format {options.format} takes {maps + 1} or {maps + 3} --data_files, not {len(paths)}. "
            f"Give {first}the training file, and if you have them the validation and the test file."
        )
    for path in paths:
        require_file(path)
    parts = dict(zip(("train", "valid", "test"), paths[maps:], strict=False))
    return TripleFiles(**parts, **dict(zip(("entity_names", "relation_names"), paths[:maps], strict=False)))


def _built_in(options: DataOptions) -> TripleFiles:
    folder, known = options.data_path / options.dataset, list(filter(holds_triples, DATASETS))
    if options.data_files:
        log.warning("--data_files are not read, since --format is built_in. For your own files, give raw_udd_hrt.")
    if options.has_edge_importance:
        log.warning("--has_edge_importance has no effect, since the built-in sets have no weights.")
    if not folder.exists():
        if options.dataset not in known:
            raise InputError(
                f"{folder}: does not exist, and {options.dataset!r} is not a set that can be downloaded. "
                f"{suggest(options.dataset, known)} For your own files, give --format and --data_files."
            )
        options.data_path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".graphmill-", dir=options.data_path) as scratch:
            fetch_triples(options.dataset, Path(scratch, options.dataset))[0].rename(folder)
    if (files := find_triples(folder)) is None:
        raise InputError(f"{folder}: has no train.txt. Put the set's files there, or remove it to download them.")
    return files
