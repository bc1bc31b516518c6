"""`dglke_predict` and `dglke_emb_sim`: from lists to result.tsv."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from graphmill.dglke.lists import read_list, read_vocabulary
from graphmill.dglke.options import PAIR_MODES, SIMILARITIES, TRIPLE_MODES, QueryOptions
from graphmill.dglke.products import TopCombinations, best_of_lines, best_of_product
from graphmill.dglke.saved import load, load_table
from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge import search
from graphmill.models.kge.scores.base import RELATIONS
from graphmill.ranking.neighbors import Similarity, most_similar
from graphmill.ranking.top_k import TopK
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.sources.triples import Triples, query_keys
from graphmill.sources.vocabularies import Vocabulary
from graphmill.support.errors import InputError
from graphmill.support.files import check_not_an_input, not_ours, replacing, starts_with
from graphmill.support.spreadsheets import Escaper

_HEAD, _RELATION, _TAIL = range(3)
_LINES_AT_A_TIME = 1 << 16


def predict(
    model_path: Path, options: QueryOptions, score_func: str, entity_mfile: Path | None, rel_mfile: Path | None
) -> dict[str, int]:
    """Returns the numbers of rows written and of cells escaped."""
    _check_output(options, entity_mfile, rel_mfile)
    embeddings = load(model_path).embeddings
    entities = _vocabulary("entity", embeddings.entities, entity_mfile, "--entity_mfile", options)
    relations = _vocabulary("relation", embeddings.tables[RELATIONS], rel_mfile, "--rel_mfile", options)
    columns = {"head": entities, "rel": relations, "tail": entities}
    lists, each = _lists(options, options.format.split("_"), columns), TRIPLE_MODES[options.exec_mode]
    asked = max((end for end in (_TAIL, _HEAD) if end != each), key=lambda end: len(lists[end]))

    def best_ends(given: dict[int, Array], among: Array, k: int) -> TopK:
        keys = query_keys(given[_TAIL - asked], given[_RELATION], asked == _HEAD, len(entities))
        return search.best_entities(embeddings, keys, k, among=among)

    def shown(scores: Array) -> Array:
        """Either is monotonic, so the order is settled before it, where nothing has been rounded into a tie."""
        gamma = np.float32(embeddings.model.gamma)
        return np.asarray(-np.logaddexp(np.float32(0), -scores) if score_func == "logsigmoid" else scores - gamma)

    found: Iterable[TopCombinations]
    if options.exec_mode == "triplet_wise":
        _require_same_lengths(lists, options)
        found = [best_of_lines(lists, search.triple_scores(embeddings, Triples(*lists)), options.top_k)]
    else:
        found = best_of_product(lists, asked, each, options.top_k, best_ends)
    return _write(options, columns, (TopCombinations(ids, shown(scores)) for ids, scores in found))


def emb_sim(emb_file: Path, options: QueryOptions, sim_func: str, mfile: Path | None) -> dict[str, int]:
    """Returns the numbers of rows written and of cells escaped."""
    _check_output(options, emb_file, mfile)
    table, similarity = EmbeddingTable(load_table(emb_file)), SIMILARITIES[sim_func]
    names = _vocabulary("embedding", table, mfile, "--mfile", options)
    columns = {"left": names, "right": names}
    letters = ["*", "*"] if options.format == "*" else options.format.split("_")
    lists, each = _lists(options, letters, columns), PAIR_MODES[options.exec_mode]
    asked = int(each is not None or len(lists[1]) >= len(lists[0]))

    def most_alike(given: dict[int, Array], among: Array, k: int) -> TopK:
        return most_similar(table, given[1 - asked], k, similarity, among, itself=True)

    if options.exec_mode != "pairwise":
        return _write(options, columns, best_of_product(lists, asked, each, options.top_k, most_alike))
    _require_same_lengths(lists, options)
    scores = Similarity(table, similarity).pair_scores(*lists)
    return _write(options, columns, [best_of_lines(lists, scores, options.top_k)])


def _vocabulary(what: str, table: EmbeddingTable, path: Path | None, flag: str, options: QueryOptions) -> Vocabulary:
    if options.raw_data and path is None:
        raise InputError(f"--raw_data needs {flag}. Give the map of ids and names, which lies beside the data.")
    return read_vocabulary(what, table.count, path if options.raw_data else None)


def _lists(options: QueryOptions, letters: Sequence[str], columns: dict[str, Vocabulary]) -> list[Array]:
    paths = [Path(name) for name in options.data_files or []]
    listed = [name for name, letter in zip(columns, letters, strict=True) if letter != "*"]
    if len(paths) != len(listed):
        remedy = f"Give a list for each of: {', '.join(listed)}." if listed else "Leave them out."
        raise InputError(f"--format {options.format} takes {len(listed)} --data_files, not {len(paths)}. {remedy}")
    files = dict(zip(listed, paths, strict=True))
    return [
        read_list(files[name], names, options.raw_data) if name in files else np.arange(len(names))
        for name, names in columns.items()
    ]


def _require_same_lengths(lists: list[Array], options: QueryOptions) -> None:
    if len({len(ids) for ids in lists}) > 1:
        raise InputError(
            f"{', '.join(options.data_files or [])}: --exec_mode {options.exec_mode} pairs the lists line by line, and "
            f"they have {' and '.join(f'{len(ids):,}' for ids in lists)} items. Give lists of one length."
        )


def _check_output(options: QueryOptions, *inputs: Path | None) -> None:
    if options.output.is_dir():
        raise InputError(f"{options.output}: is a folder. Give --output a file.")
    if options.output.is_file():
        check_not_an_input(options.output, [*inputs, *map(Path, options.data_files or [])])


def _write(options: QueryOptions, columns: dict[str, Vocabulary], found: Iterable[TopCombinations]) -> dict[str, int]:
    """An earlier result is replaced without a flag, as DGL-KE does, but only by a whole one. No other file is."""
    path, escaper = options.output, Escaper(options.verbatim)
    if path.is_file() and path.stat().st_size and not starts_with(path, rb"(head\trel\ttail|left\tright)\tscore"):
        raise not_ours(path)
    written, is_stream = 0, path.exists() and not path.is_file()
    with (
        nullcontext(path) if is_stream else replacing(path.resolve() if path.is_symlink() else path) as place,
        place.open("w", encoding="utf-8", newline="") as file,
    ):
        file.write("\t".join([*columns, "score"]) + "\n")
        for ids, scores in found:
            for start in range(0, len(ids), _LINES_AT_A_TIME):
                rows = slice(start, start + _LINES_AT_A_TIME)
                named = (names.take(ids[rows, at]) for at, names in enumerate(columns.values()))
                cells = [escaper.column(column).to_pylist() for column in named]
                file.writelines(
                    "\t".join(map(str, row)) + "\n" for row in zip(*cells, scores[rows].tolist(), strict=True)
                )
            written += len(ids)
    escaper.announce(path)
    return {"rows": written, "escaped": escaper.count}
