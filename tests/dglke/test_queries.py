"""`dglke predict` and `emb_sim`, against sorting the whole cross product."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest

from graphmill.dglke import products
from graphmill.dglke.options import PAIR_FORMATS, SIMILARITIES, TRIPLE_FORMATS
from graphmill.models.kge import search
from tests.dglke import reference
from tests.dglke.reference import GAMMA, SHAPES, read_result, save_random, write_lines

LISTS = {"h": [40, 3, 17, 3], "r": [2, 0, 3, 0], "t": [7, 68, 0, 21], "l": [9, 1, 9, 30]}
NAMES = ["007", "nan", '"quoted', "#5", "a, b", "naïve", *(f"entity {at}" for at in range(6, 69))]
RAW = "--raw_data --entity_mfile entities --rel_mfile relations"


@pytest.fixture(autouse=True)
def _lists(splits, monkeypatch):
    monkeypatch.setattr(products, "SLAB_ANSWERS", 200)  # Groups then straddle slabs.
    for letter, ids in LISTS.items():
        write_lines(letter, ids)
    write_lines("entities", (f"{at}\t{name}" for at, name in enumerate(NAMES)))
    write_lines("relations", (f"{at}|likes {at}" for at in range(4)))


def chosen(letters, sizes):
    """The flag for these letters, and the lists that it stands for."""
    files = " ".join(letter for letter in letters if letter != "*")
    lists = [LISTS.get(letter, range(size)) for letter, size in zip(letters, sizes, strict=True)]
    return files and f"--data_files {files}", lists


def check_result(scores, lists, each=None, k=6):
    """Ties may stand in any order, so the scores are compared, and then each row with its own score."""
    _, rows, found = read_result()
    ids, cube = np.array(rows, int), scores[np.ix_(*lists)]
    groups = cube.reshape(1, -1) if each is None else np.moveaxis(cube, each, 0).reshape(len(lists[each]), -1)
    expected = -np.sort(-groups)[:, :k]
    np.testing.assert_allclose(found, expected.ravel(), atol=1e-4)
    np.testing.assert_allclose(found, scores[tuple(ids.T)], atol=1e-4)
    assert all(set(column) <= set(listed) for column, listed in zip(ids.T, lists, strict=True))
    if each is not None:
        assert ids[:, each].tolist() == np.repeat(lists[each], expected.shape[1]).tolist()


@pytest.mark.parametrize("model", SHAPES)
def test_each_model_predicts(dglke, model):
    save_random(model)
    scores, line = reference.all_scores("saved", model), "predict --model_path saved --topK 6"
    assert dglke(f"{line} --format *_r_t --data_files r t").status == 0
    check_result(scores, [range(69), LISTS["r"], LISTS["t"]])
    assert dglke(f"{line} --format h_r_* --data_files h r --score_func logsigmoid").status == 0
    gamma = 0 if model in ("DistMult", "ComplEx", "SimplE", "RESCAL") else GAMMA
    check_result(-np.logaddexp(0, -scores - gamma), [LISTS["h"], LISTS["r"], range(69)])


def test_every_format_and_mode_of_predict(dglke):
    save_random("ComplEx")
    scores = reference.all_scores("saved", "ComplEx")
    for form, (mode, each) in product(
        TRIPLE_FORMATS, [("all", None), ("batch_head", 0), ("batch_rel", 1), ("batch_tail", 2)]
    ):
        files, lists = chosen(form.split("_"), scores.shape)
        assert dglke(f"predict --model_path saved --format {form} {files} --exec_mode {mode} --topK 20").status == 0
        check_result(scores, lists, each, 20)


def test_line_by_line_and_by_name(dglke):
    save_random("TransE")
    heads, tails = [0, 1, 2, 3], [4, 5, 6, 0]
    Path("h").write_bytes('\ufeff007\r\nnan\r\n\r\n"quoted \r\n#5'.encode())
    write_lines("r", (f"likes {at}" for at in LISTS["r"]))
    write_lines("t", (NAMES[at] for at in tails))
    line = f"predict --model_path saved --format h_r_t --data_files h r t --exec_mode triplet_wise {RAW} --topK 3"
    assert dglke(line, "--output", "out.tsv").stdout == "Inference Done\nThe result is saved in out.tsv\n"
    scores = reference.all_scores("saved", "TransE")[heads, LISTS["r"], tails]
    (header, rows, found), order = read_result("out.tsv"), np.argsort(-scores)[:3]
    assert header == ["head", "rel", "tail", "score"]
    assert rows == [[NAMES[heads[at]], f"likes {LISTS['r'][at]}", NAMES[tails[at]]] for at in order]
    np.testing.assert_allclose(found, scores[order], atol=1e-5)


@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_every_format_and_mode_of_emb_sim(dglke, similarity):
    np.save("rows.npy", rows := np.asfortranarray(np.random.default_rng(0).normal(size=(35, 5))))
    dots, squares, differences = rows @ rows.T, np.sum(rows**2, 1), rows[:, None] - rows
    scores = {"dot": dots, "cosine": dots / np.sqrt(np.outer(squares, squares))}
    scores |= {f"l{norm}": -np.linalg.norm(differences, norm, 2) for norm in (1, 2)}
    scores = (scores | {"ext_jaccard": dots / (squares[:, None] + squares - dots)})[similarity]
    line = f"emb_sim --emb_file rows.npy --sim_func {similarity} --topK 6"
    for form, (mode, each) in product(PAIR_FORMATS, [("all", None), ("batch_left", 0)]):
        files, lists = chosen([*form.split("_"), "*"][:2], scores.shape)
        assert dglke(f"{line} --format {form} {files} --exec_mode {mode}").status == 0
        check_result(scores, lists, each)
    assert dglke(f"{line} --format l_r --data_files l r --exec_mode pairwise --json").json["rows"] == 4
    assert read_result()[0] == ["left", "right", "score"]
    np.testing.assert_allclose(read_result()[2], -np.sort(-scores[LISTS["l"], LISTS["r"]]), atol=1e-5)


def test_only_a_slab_of_the_product_is_held(dglke, monkeypatch):
    save_random("DistMult")
    sizes, best = [], search.best_entities
    monkeypatch.setattr(
        search, "best_entities", lambda *given, **more: sizes.append(len(given[1]) * given[2]) or best(*given, **more)
    )
    assert dglke("predict --model_path saved --format *_r_* --data_files r").status == 0
    assert (sum(sizes), max(sizes)) == (69 * 3 * 10, 200)


@pytest.mark.parametrize(
    ("flags", "lines", "message"),
    [
        ("", [1, "", 69], "x, line 3: '69' is not one of the entity ids, 0 to 68"),
        ("", [-1], "'-1' is not one of"),
        ("", ["entity 7"], "add --raw_data"),
        ("", [], "x: is empty"),
        (RAW, ["nan", "entitty 7"], "x, line 2: 'entitty 7' is not a known entity. Did you mean 'entity 7'"),
        ("--raw_data", [1], "needs --entity_mfile"),
        (f"{RAW} --entity_mfile relations", [1], "relations: has 4 names, and the entity table has the rows 0 to 68"),
        ("--format h_r_*", [1], "takes 2 --data_files, not 1"),
        ("--exec_mode triplet_wise", [1], "have 1 and 4 and 69 items"),
        ("--output data", [1], "data: is a folder"),
        ("--output nowhere/x", [1], "cannot be written"),
    ],
)
def test_bad_input_leaves_the_earlier_result(dglke, flags, lines, message):
    save_random("DistMult")
    write_lines("x", lines)
    Path("result.tsv").write_text("earlier")
    assert message in dglke(f"predict --model_path saved --format h_*_* --data_files x {flags}").error
    assert Path("result.tsv").read_text() == "earlier"
