"""The files of a knowledge graph, and finding them in a folder by their usual names."""

import re
from dataclasses import dataclass
from pathlib import Path

from graphmill.ingest.array_files import EDGE_NAMES
from graphmill.support.errors import InputError

_STEMS = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}
_PACKED = r"(\.(gz|bz2|xz|zst|zip))?"
_ENDINGS = (
    rf"(\.(txt|tsv|csv|tab|parquet|jsonl|ndjson|feather|arrow|xlsx|nt|nq|ttl|n3|trig|rdf|jsonld|triples|del))?{_PACKED}"
)
_ENTITY_MAPS = (r"entities\.dict", r"entity2id\.(txt|tsv|csv)", r"entity_ids\.del")
_RELATION_MAPS = (r"relations\.dict", r"relation2id\.(txt|tsv|csv)", r"relation_ids\.del")
_ARRAYS = ("src", "indptr", "csc_indptr", "adj_indptr")
_OTHER_LAYOUTS = ("metadata.yaml", "manifest.json", *(f"{name}.npy" for name in (*EDGE_NAMES, *_ARRAYS)))


@dataclass(frozen=True)
class TripleFiles:
    train: Path
    valid: Path | None = None
    test: Path | None = None
    entity_names: Path | None = None
    relation_names: Path | None = None
    types: Path | None = None

    @property
    def is_openke(self) -> bool:
        """Such files hold numbers, in the order head, tail, relation."""
        return self.train.name.lower().startswith("train2id.")


def find_triples(folder: Path) -> TripleFiles | None:
    """None if the folder is not one of triples."""
    if not folder.is_dir() or any((folder / name).exists() for name in _OTHER_LAYOUTS):
        return None
    if (folder / "raw").is_dir():  # OGB's has no file of triples, and PyG's has.
        return find_triples(folder / "raw")
    paths = [path for path in sorted(folder.iterdir()) if path.is_file() or path.suffix == ".parquet"]
    paths = [path for path in paths if not path.name.startswith(".")]

    def find(*patterns: str) -> Path | None:
        for pattern in patterns:
            found = [path for path in paths if re.fullmatch(pattern, path.name, re.IGNORECASE)]
            if len(found) > 1:
                raise InputError(
                    f"{folder}: has both {found[0].name} and {found[1].name}. "
                    "Remove one, or name the files with --triples, --valid and --test."
                )
            if found:
                return found[0]
        return None

    # Where a folder has its triples in several forms, all splits are taken in the same one.
    forms = [rf"(?:{{}})2id\.txt{_PACKED}", r"(?:{})\.del", "(?:{})" + _ENDINGS]
    forms += ["(?:{})[-_.](?:triples?|data|set)" + _ENDINGS, r".*[-_.](?:{})(?=\.)" + _ENDINGS]
    for form in forms:
        if train := find(form.format(_STEMS["train"])):
            valid, test = (find(form.format(_STEMS[name])) for name in ("valid", "test"))
            maps = (find(*(name + _PACKED for name in names)) for names in (_ENTITY_MAPS, _RELATION_MAPS))
            return TripleFiles(train, valid, test, *maps)
    return None
