"""DGL-KE's files and arithmetic, from the description of its formats, in plain PyTorch."""

import json
from pathlib import Path

import numpy as np
import torch

from graphmill.settings.kge import model_name
from tests.triples import plain_score

DATA = "--dataset kin --format raw_udd_hrt --data_files train.tsv valid.tsv test.tsv"
ENTITIES, RELATIONS, WIDTH, GAMMA = 69, 4, 6, 5.0
SHAPES = {  # entity, relation and projection widths
    **dict.fromkeys(["TransE", "TransE_l1", "DistMult", "ComplEx", "SimplE"], (WIDTH, WIDTH)),
    "RotatE": (2 * WIDTH, WIDTH),
    "RESCAL": (WIDTH, WIDTH**2),
    "TransR": (WIDTH, 2 * WIDTH, 2 * WIDTH**2),
}


def files(folder, model):
    return [Path(folder, f"kin_{model}{end}.npy") for end in ("_entity", "_relation", "projection")]


def save_random(model, master=False):
    """As DGL-KE would have saved it, in ./saved."""
    Path("saved").mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for path, rows, width in zip(files("saved", model), (ENTITIES, RELATIONS, RELATIONS), SHAPES[model], strict=False):
        np.save(path, random.normal(size=(rows, width)).astype(np.float32))
    config = {"model_name": model, "hidden_dim": WIDTH} if master else {"model": model, "emb_size": WIDTH}
    config |= {"dataset": "kin", "gamma": GAMMA, "double_ent": model == "RotatE", "double_rel": model == "TransR"}
    Path("saved/config.json").write_text(json.dumps(config))


def all_scores(folder, model):
    """[heads, relations, tails], without gamma."""
    entities, relations, *more = (
        torch.tensor(np.load(path)).double() for path in files(folder, model) if path.exists()
    )
    if model == "RotatE":
        relations = relations * np.pi / ((GAMMA + 2) / WIDTH)
    operands = entities[:, None, None], relations[:, None], entities, *(table[:, None] for table in more)
    return plain_score(model_name(model), *operands).numpy()


def numbered(splits):
    """Ids follow first appearance, head before tail. Returns the splits, and the two maps."""
    entities, relations, ids = {}, {}, {}
    for name, rows in splits.items():
        ids[name] = [
            tuple(
                known.setdefault(part, len(known))
                for part, known in zip(row, (entities, relations, entities), strict=True)
            )
            for row in rows
        ]
    return ids, entities, relations


def ranks(scores, ids, filtered=True):
    known, found = np.zeros(scores.shape, bool), []
    known[tuple(np.concatenate(list(ids.values())).T)] = filtered
    for h, r, t in ids["test"]:
        for rivals in np.s_[h, r, :], np.s_[:, r, t]:
            found.append(1 + np.sum((scores[rivals] > scores[h, r, t]) & ~known[rivals]))
    return np.array(found)


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def read_result(path="result.tsv"):
    header, *rows = (line.split("\t") for line in Path(path).read_text().splitlines())
    return header, [row[:-1] for row in rows], np.array([float(row[-1]) for row in rows])
