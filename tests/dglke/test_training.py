"""`dglke train`: its flags, its input formats, its lines and its files."""

import json
import re
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest

from graphmill.dglke import training
from graphmill.support.threads import thread_count
from tests.dglke import reference
from tests.dglke.reference import DATA, GAMMA, SHAPES, WIDTH, write_lines

SMALL = f"--hidden_dim {WIDTH} -g {GAMMA} --batch_size 128 --neg_sample_size 64 --lr 0.3"
QUICK = f"train {SMALL} --max_step 2"


@pytest.fixture
def tasks(monkeypatch):
    """Those that were trained."""
    seen, loop = [], training.Loop
    monkeypatch.setattr(training, "Loop", lambda task, *rest: seen.append(task) or loop(task, *rest))
    return seen


@pytest.mark.parametrize("model", SHAPES)
def test_a_model_learns_and_its_files_mean_what_they_do_in_dglke(dglke, splits, model):
    doubled = {"RotatE": "-de", "TransR": "-dr"}.get(model, "")
    result = dglke(f"train --model_name {model} {doubled} {SMALL} -adv --max_step 150 --test {DATA} --json").json
    folder = Path(f"ckpts/{model}_kin_0")
    arrays = reference.files(folder, model)[: len(SHAPES[model])]
    assert set(folder.iterdir()) == {folder / "config.json", *arrays}
    assert [(np.load(path).dtype, np.load(path).shape[1]) for path in arrays] == [("f4", n) for n in SHAPES[model]]
    ranks = reference.ranks(reference.all_scores(folder, model), reference.numbered(splits)[0])
    assert result["mrr"] == pytest.approx(np.mean(1 / ranks), abs=0.01)
    assert result["mrr"] > 0.25  # Chance is 0.08.
    config = json.loads((folder / "config.json").read_text())
    assert (config["model"], config["emb_size"]) == (config["model_name"], config["hidden_dim"]) == (model, WIDTH)
    assert (config["dataset"], config["gamma"], config["double_ent"]) == ("kin", GAMMA, model == "RotatE")
    assert (config["max_train_step"], config["emap_file"], config["rmap_file"]) == (
        150,
        "entities.tsv",
        "relations.tsv",
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"loss": "logistic", "temperature": 0, "margin": 0, "regularizer": "l3", "regularization": 256e-6}),
        ("--model DistMult --regularization_coef=1e-3 -rn 2", {"model": "distmult", "regularization": 0.128}),
        ("-adv -a 0.5 --neg_deg_sample -rn 0", {"temperature": 0.5, "in_batch": True, "regularization": 0}),
        ("--loss_genre Hinge -m 2", {"loss": "hinge", "margin": 2}),
        ("--loss_genre Hinge -pw -adv", {"loss": "margin", "margin": 1, "temperature": 0}),
        ("--loss_genre Logistic -pw", {"loss": "pairwise_logistic", "margin": 0}),
        ("--batch_size 100 --neg_sample_size 30", {"batch_size": 120, "chunk_size": 30, "negatives": 30}),
        ("--batch_size 20 --neg_sample_size 30", {"batch_size": 20, "chunk_size": 20, "negatives": 30}),
        ("--model_name RotatE -de", {"dim": 12, "init_scale": 7 / 6, "relation_lr": 0.3 * np.pi * 6 / 7}),
        ("--gpu 0 1 2 --seed 4", {"max_steps": 6, "seed": 4, "reciprocal": False}),
    ],
)
def test_flags_become_settings(dglke, tasks, flags, expected):
    assert dglke(f"{QUICK} {DATA} {flags}").status == 0
    assert {name: getattr(tasks[0].settings, name) for name in expected} == pytest.approx(expected)


def test_lines_are_those_that_scripts_look_for(dglke):
    line = f"train {SMALL} --max_step 25 -log 10 --valid --eval_interval 12 --test {DATA} --gpu -1"
    alone = dglke(line).stdout
    assert re.findall(r"\[proc 0\]\[Train\]\((\d+)/25\) average loss: \d", alone) == ["10", "20"]
    assert len(re.findall(r"\[0\]Valid average MRR: 0\.\d", alone)) == 2
    assert re.findall(r"\[0\]Test average (\S+): \d", alone) == ["MRR", "MR", "HITS@1", "HITS@3", "HITS@10"]
    assert "Save model to ckpts/TransE_kin_0\n" in alone

    several = dglke(line, "--num_proc", 3)
    assert re.findall(r"\((\d+)/25\) average loss", several.stdout) == ["10", "20"]
    assert re.search(r"- Test result -+\nTest average MRR : 0\.\d", several.stdout)
    result = dglke(line, "--num_proc", 3, "--json").json
    assert (result["steps"], [entry["step"] for entry in result["validations"]]) == (75, [12, 24])


def test_hardware_flags(dglke):
    assert "--gpu" not in dglke(f"{QUICK} {DATA} --num_proc 1 --num_thread 1 --gpu -1").stderr
    assert thread_count() == 1
    notices = dglke(f"{QUICK} {DATA} --gpu 0 1 --mix_cpu_gpu --rel_part --async_update --force_sync_interval 9").stderr
    assert "--mode pinned-cuda: PyTorch sees no GPU, so this runs as cpu-cpu" in notices
    assert "--rel_part, --async_update, --force_sync_interval: accepted" in notices


def test_a_folder_is_never_written_over(dglke):
    for _ in range(2):
        assert dglke(f"{QUICK} {DATA} --no_save_emb").status == 0
    Path("ckpts/TransE_kin_0").rmdir()
    assert dglke(f"{QUICK} {DATA} --json").json["model_path"] == "ckpts/TransE_kin_2"


@pytest.mark.parametrize(
    ("kind", "order", "delimiter"), [("raw_udd", "thr", "|"), ("raw_udd", "rth", ","), ("udd", "htr", " ")]
)
def test_formats_number_as_dglke_does(dglke, tasks, splits, kind, order, delimiter):
    ids, entities, relations = reference.numbered(splits)
    weighted = {row: 1 + at % 3 for at, row in enumerate(ids["train"])}
    rows = zip(splits["train"] if kind == "raw_udd" else ids["train"], weighted.values(), strict=True)
    write_lines("data/x", (delimiter.join(map(str, [*(row["hrt".index(c)] for c in order), w])) for row, w in rows))
    write_lines("data/e", ["anything"] * 70)
    write_lines("data/r", relations)
    files = "x" if kind == "raw_udd" else "e r x"
    line = f"{QUICK} --dataset kin --format {kind}_{order} --has_edge_importance --data_files {files}"
    assert dglke(line, "--delimiter", delimiter).status == 0
    read = tasks[0].chunks.triples
    assert dict(zip(zip(read.heads, read.relations, read.tails, strict=True), read.weights, strict=True)) == weighted
    if kind == "udd":
        assert tasks[0].embeddings.entities.count == 70
    for name, known in [("entities", entities), ("relations", relations)] * (kind == "raw_udd"):
        lines = [f"{number}{delimiter}{text}" for text, number in known.items()]
        assert Path(f"data/{name}.tsv").read_text().splitlines() == lines


@pytest.mark.parametrize("dataset", ["wn18", "Freebase"])
def test_a_built_in_set_is_unpacked_once_and_keeps_its_ids(dglke, tasks, splits, monkeypatch, dataset):
    ids, *maps = reference.numbered(splits)
    monkeypatch.setenv("GRAPHMILL_DATASETS", "cache")
    monkeypatch.setattr("graphmill.ingest.datasets.download", lambda *_: pytest.fail("the archive is in the cache"))
    (cached := Path("cache", dataset, f"{dataset}.zip")).parent.mkdir(parents=True)
    if dataset == "Freebase":
        texts = {f"{name}.txt": [f"{h}\t{t}\t{r}" for h, r, t in rows] for name, rows in ids.items()}
        for name, known in zip(("entity2id.txt", "relation2id.txt"), maps, strict=True):
            texts[name] = [str(len(known)), *(f"{text}\t{number}" for text, number in reversed(known.items()))]
    else:
        texts = {f"{name}.txt": list(map("\t".join, rows[::-1])) for name, rows in splits.items()}
        for name, known in zip(("entities.dict", "relations.dict"), maps, strict=True):
            texts[name] = [f"{number}\t{text}" for text, number in known.items()]
    with zipfile.ZipFile(cached, "w") as archive:
        for name, lines in texts.items():
            archive.writestr(f"{dataset}/{name}", "\n".join(lines) + "\n")
    assert dglke(f"{QUICK} --dataset {dataset} --test").status == 0
    cached.unlink()
    assert dglke(f"{QUICK} --dataset {dataset}").status == 0
    assert {path.name for path in Path("data", dataset).iterdir()} == set(texts)
    read = tasks[1].chunks.triples
    assert set(zip(read.heads, read.relations, read.tails, strict=True)) == set(ids["train"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_name RotatE", "Give -de, and not -dr"),
        ("--model_name ComplEx -de", "both -de and -dr"),
        ("--model_name SimplE --hidden_dim 5", "even --hidden_dim"),
        ("--model_name RotatE -de -g -2", "more than -2"),
        ("-pw", "no pairwise form"),
        ("--neg_deg_sample_eval", "Add --no_eval_filter"),
        ("--format raw_udd_hrr", "Did you mean 'raw_udd_"),
        ("--format built_in --dataset wn18r", "Did you mean 'wn18"),
        ("--delimiter ::", "not one ASCII character"),
        ("--dataset ../kin", "not a path"),
        ("--data_files train.tsv test.tsv", "1 or 3 --data_files, not 2"),
        ("--data_files nothing.tsv", "data/nothing.tsv: does not exist"),
        ("--data_files train.tsv --test", "no test triples"),
        ("--format udd_hrt --data_files valid.tsv valid.tsv train.tsv", "train.tsv, line 1"),
        ("--has_edge_importance", "train.tsv"),
        ("--model_name DistMult --lr 1e30 --max_step 20", "not a finite number"),
    ],
)
def test_bad_flags_and_data_leave_no_folder(dglke, flags, message):
    assert message in dglke(f"{QUICK} {DATA} {flags}").error
    assert not list(Path().glob("ckpts/*"))


def test_maps_do_not_replace_triples(dglke):
    before = Path("data/train.tsv").rename("data/relations.tsv").read_text()
    assert "holds triples" in dglke(f"{QUICK} {DATA} --data_files relations.tsv").stderr
    assert Path("data/relations.tsv").read_text() == before
    assert Path("ckpts/TransE_kin_0/entities.tsv").exists()


def test_a_stopped_run_saves_what_it_has(dglke, monkeypatch):
    monkeypatch.setattr(training._ReportingTrainer, "_report_loss", lambda _: signal.raise_signal(signal.SIGTERM))
    outcome = dglke(f"train {SMALL} {DATA} -log 3")
    assert outcome.status == 128 + signal.SIGTERM
    assert "the model so far is in ckpts/TransE_kin_0" in outcome.stderr
    assert 3 <= json.loads(Path("ckpts/TransE_kin_0/config.json").read_text())["max_train_step"] <= 6
